//! The engine: the backend that executes queues where no NIC does. All groups of a process that use one GPU,
//! or host memory, share one engine.
//!
//! | Thread | Work |
//! |---|---|
//! | the engine kernel | Executes GPU queues into mapped memory; copies and adds for the host |
//! | `genever-engine` | The dispatcher: executes all other WQEs, drives one stream to each peer, and polls the doorbell |
//! | `genever-stream` | One for each TCP stream that carries stripes of long transfers |
//! | `genever-launch` | Launches the kernel |
//! | `genever-rescue` | Takes the kernel's place when that cannot start |
//! | `genever-revoke` | Drops the mappings of windows that their owners revoke |
//!
//! Locks are taken in this order: published, the window table, dispatcher, a thread's connections.

mod backend;
mod bulk;
mod check;
mod copy_queue;
mod cpu;
mod directory;
mod dispatcher;
mod executor;
mod extended;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod gates;
mod idle;
mod launcher;
mod link;
mod main_stream;
mod nic;
mod progress;
mod queue_set;
mod revoke;
mod ring;
mod route;
pub(crate) mod stream;
mod verbs;
mod view;
mod watch;
mod words;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use backend::{EngineBackend, EngineGroup};
use copy_queue::CopyQueue;
use directory::Published;
use dispatcher::{Dispatcher, Routing};
use genever_telemetry::trace;
use launcher::KernelLauncher;
pub(crate) use link::{Destination, EngineLink};
use parking_lot::Mutex;
use progress::ProgressThread;
use queue_set::{QueueStates, Rings};
use revoke::{Notice, Revocations};
use stream::{Connection, Staging};
pub(crate) use verbs::{ProvenVerbs, probe_verbs};
use watch::Watches;

use crate::bootstrap::Bootstrap;
use crate::error::{Fault, Result};
use crate::memory::{MemoryKind, Space};
use crate::ranks::{Member, Peer};
use crate::runtime::{PerProcess, Poller, Thread, idle_backoff};
use crate::settings::Settings;
use crate::socket::Accepted;
use crate::window::WindowRegistry;

/// How long a closing group may take to send its last acknowledgements, on all threads together.
const LINGER: Duration = Duration::from_secs(1);

/// An engine and its threads.
#[derive(Debug)]
struct Engine {
    /// The threads are dropped first, so that they are joined before anything else goes.
    revocations: Revocations,
    threads: Vec<Thread>,
    watches: Watches,
    core: Arc<Core>,
}

/// What the threads share. Dropping the launcher waits for its kernels, so it and the copy queues that hold
/// it come before the memory that those kernels read.
#[derive(Debug)]
struct Core {
    threads: Vec<ProgressThread>,
    /// On a GPU.
    launcher: Option<Arc<KernelLauncher>>,
    published: Mutex<Published>,
    dispatcher: Mutex<Dispatcher>,
    windows: Arc<WindowRegistry>,
    fault: Arc<Fault>,
}

impl Engine {
    /// Returns the process's engine for the space of `windows`. It starts one if there is none.
    fn shared(windows: &Arc<WindowRegistry>, settings: &Settings) -> Result<Arc<Self>> {
        static ENGINES: PerProcess<Engine> = PerProcess::new();
        ENGINES.get(
            |engine| Arc::ptr_eq(&engine.core.windows, windows),
            || Self::start(windows, settings.stream_threads()),
        )
    }

    fn start(windows: &Arc<WindowRegistry>, streams: usize) -> Result<Self> {
        let _step = trace::step("starting the engine");
        let space = &windows.space;
        let fault = windows.fault.clone();
        let pollers = (0..=streams).map(|_| Poller::new().map(Arc::new));
        let pollers: Vec<_> = pollers.collect::<Result<_>>()?;
        let launcher = space
            .context()
            .map(|context| KernelLauncher::new(space, context, pollers[0].clone(), &fault))
            .transpose()?
            .map(Arc::new);
        let thread = |(index, poller)| -> Result<_> {
            let copy_queue = CopyQueue::new(launcher.clone(), index, fault.clone());
            Ok(ProgressThread::new(copy_queue, Staging::new(space)?, poller))
        };
        let core = Arc::new(Core {
            threads: pollers.into_iter().enumerate().map(thread).collect::<Result<_>>()?,
            launcher,
            published: Mutex::default(),
            dispatcher: Mutex::default(),
            windows: windows.clone(),
            fault,
        });
        core.publish(|_| {})?;
        let mut engine = Self {
            revocations: Revocations::default(),
            threads: Vec::new(),
            watches: Watches::new(&core)?,
            core,
        };
        for index in 0..=streams {
            let core = engine.core.clone();
            let name = if index == 0 { "genever-engine" } else { "genever-stream" };
            engine.threads.push(Thread::spawn(name, core.fault.clone(), move || core.run(index))?);
        }
        Ok(engine)
    }

    fn space(&self) -> &Space {
        self.core.space()
    }

    /// Returns the engine's first fault, after which it executes nothing.
    fn check(&self) -> Result<()> {
        self.core.fault.check()
    }

    /// On a GPU: the address of the doorbell that kernels ring.
    fn gpu_doorbell(&self) -> Option<u64> {
        self.core.launcher.as_ref().map(|launcher| launcher.control().doorbell.as_ptr() as u64)
    }

    /// Tells the dispatcher that a CPU thread has posted.
    fn wake(&self) {
        self.core.threads[0].poller.wake();
    }

    /// Has the kernel launched, for work that is about to come.
    fn prepare(&self) {
        if let Some(launcher) = &self.core.launcher {
            launcher.launch_ahead();
        }
    }

    /// Exchanges gates with the `peers` whose engines may add to the same GPU memory as this one. Every rank
    /// of the group must call this.
    fn exchange_gates(
        &self,
        member: Member,
        peers: &[Peer],
        bootstrap: &mut Bootstrap,
    ) -> Result<()> {
        let result = match &self.core.launcher {
            Some(launcher) => launcher.gates().exchange(member, peers, bootstrap),
            None => Ok(()),
        };
        bootstrap.end_round();
        if let Err(error) = &result {
            bootstrap.abort_handle().raise(format!("rank {}: {error}", member.rank));
        }
        result
    }

    fn add_group(&self, routing: &Arc<Routing>) {
        self.core.dispatcher.lock().add_group(routing);
    }

    /// Forgets a group that has no windows or queues left, and closes its connections.
    fn remove_group(&self, member: Member) {
        self.core.dispatcher.lock().remove_group(member);
        self.acknowledge(member);
        for thread in &self.core.threads {
            self.core.fail_on_error(thread.connections.lock().close(member));
        }
        if let Some(launcher) = &self.core.launcher {
            launcher.gates().remove_group(member);
        }
    }

    /// Acknowledges what has been applied for the group's peers, and closes nothing.
    fn acknowledge(&self, member: Member) {
        let windows = self.core.windows.table.read();
        let due = Instant::now() + LINGER;
        for thread in &self.core.threads {
            self.core.fail_on_error(thread.connections.lock().acknowledge(member, &windows, due));
        }
    }

    /// Takes a connection that a peer has opened. It never blocks.
    fn hand_over(&self, connection: Connection) {
        self.core.thread_for(&connection).hand_over(connection);
    }

    /// Takes a peer's notice that it revokes a window. It never blocks.
    fn revoke(&self, group: &Routing, socket: Accepted) -> Result<()> {
        let fault = group.abort.fault().clone();
        self.revocations.push(&self.core, Notice { member: group.member, fault, socket })
    }

    fn add_queues(&self, member: Member, rings: Rings) -> Result<()> {
        let states = rings.states.clone();
        let launcher = self.core.launcher.as_ref().filter(|_| states.kind() == MemoryKind::Gpu);
        if let Some(launcher) = launcher {
            launcher.cpu().add_queues(self.space(), &rings)?;
        }
        let bytes = self.watches.add_queues(&self.core, member, &rings);
        self.core.dispatcher.lock().add_queues(member, rings, bytes);
        match states.kind() {
            MemoryKind::Gpu => self.core.publish(|sets| sets.push(states)),
            MemoryKind::Host => Ok(()),
        }
    }

    /// When this returns, nothing reads or writes the set's memory.
    fn remove_queues(&self, states: &Arc<QueueStates>) {
        self.watches.remove_queues(states);
        self.core.dispatcher.lock().remove_queues(states);
        if let Some(launcher) = &self.core.launcher {
            launcher.cpu().remove_queues(states);
        }
        let removed = self.core.publish(|sets| sets.retain(|set| !Arc::ptr_eq(set, states)));
        self.core.fail_on_error(removed);
    }

    fn publish_windows(&self) -> Result<()> {
        self.core.publish(|_| {})
    }

    fn quiesce_windows(&self) {
        self.core.quiesce_windows();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.core.threads.iter().for_each(|thread| thread.poller.stop());
    }
}

impl Core {
    fn space(&self) -> &Space {
        &self.windows.space
    }

    fn poller(&self, thread: usize) -> Arc<Poller> {
        self.threads[thread].poller.clone()
    }

    /// Fails the engine if a step of closing failed. That stops its threads, and with them new launches.
    fn fail_on_error(&self, result: Result<()>) {
        if let Err(error) = result {
            self.fault.raise(error);
        }
    }

    /// Waits until no kernel and no copy works from an earlier state of the window table.
    fn quiesce_windows(&self) {
        self.fail_on_error(self.publish(|_| {}));
        for thread in &self.threads {
            let copy_queue = &mut thread.connections.lock().copy_queue;
            self.fail_on_error(copy_queue.wait(copy_queue.ticket()));
        }
    }

    /// Changes the list of GPU queues, and tells the kernel of it and of the current windows.
    fn publish(&self, change: impl FnOnce(&mut Vec<Arc<QueueStates>>)) -> Result<()> {
        let Some(launcher) = &self.launcher else { return Ok(()) };
        let mut published = self.published.lock();
        change(&mut published.sets);
        let windows = self.windows.table.read().for_gpu();
        published.update(self.space(), launcher, &windows, &self.fault)
    }

    /// Returns the thread that drives a connection. A peer may have more stream threads than this rank.
    fn thread_for(&self, connection: &Connection) -> &ProgressThread {
        let streams = self.threads.len() - 1;
        &self.threads[connection.number().checked_sub(1).map_or(0, |bulk| bulk % streams + 1)]
    }

    /// Runs progress thread `index` until the engine stops.
    fn run(&self, index: usize) -> Result<()> {
        let ProgressThread { connections, poller, .. } = &self.threads[index];
        if index == 0 {
            return poller.run(idle_backoff, || self.dispatch());
        }
        poller.run(
            |_| Duration::MAX,
            || {
                self.fault.check()?;
                let windows = self.windows.table.read();
                connections.lock().poll(&windows)
            },
        )
    }

    /// Makes one pass over the queues and the dispatcher's own connections. Returns true if there is work.
    fn dispatch(&self) -> Result<bool> {
        self.fault.check()?;
        let windows = self.windows.table.read();
        let mut dispatcher = self.dispatcher.lock();
        let mut connections = self.threads[0].connections.lock();
        let moved = dispatcher.poll(self, &windows, &mut connections.copy_queue)?
            | connections.poll(&windows)?;
        drop(connections);
        for connection in dispatcher.opened.drain(..) {
            let thread = self.thread_for(&connection);
            thread.connections.lock().adopt(connection)?;
            thread.poller.wake();
        }
        drop((dispatcher, windows));
        let Some(launcher) = &self.launcher else { return Ok(moved) };
        launcher.gates().watch();
        // The kernel can hand over work at any moment while it runs.
        let kernel_runs = launcher.poll();
        if kernel_runs && !moved {
            std::thread::yield_now();
        }
        Ok(moved || kernel_runs)
    }
}

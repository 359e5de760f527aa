//! The engine: what executes queues where no NIC does. All groups of a process that use one GPU, or
//! host memory, share one.
//!
//! | Thread | Work |
//! |---|---|
//! | the engine kernel | Executes GPU queues into mapped memory; copies and adds for the host |
//! | `genever-engine` | Executes all other WQEs, drives lane 0 and watches the kernel's doorbell |
//! | `genever-stream` | One for each bulk lane: the stripes of long TCP transfers |
//! | `genever-launch` | Launches the kernel |
//! | `genever-rescue` | Takes the kernel's place when that cannot start |
//!
//! Locks are taken in this order: published, windows, dispatcher, a lane.

mod bulk;
mod check;
mod cpu;
mod directory;
mod dispatcher;
mod executor;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod gates;
mod keeper;
mod lane;
mod mapping;
mod mover;
mod parting;
mod route;
mod view;
mod watch;
mod words;

use std::sync::{Arc, Weak};
use std::time::Duration;

use directory::Published;
use dispatcher::Dispatcher;
pub(crate) use dispatcher::Routing;
use genever_telemetry::trace;
use keeper::Keeper;
use lane::Lane;
pub(crate) use mover::Mover;
use parking_lot::{Mutex, RwLock};
use watch::Watches;

use crate::error::{Error, Fault, Result};
use crate::group::{Member, Peer};
use crate::memory::{MemoryKind, Space};
use crate::queue::{QueueStates, Rings};
use crate::rendezvous::Switchboard;
use crate::settings::Settings;
use crate::stream::{Connection, Staging};
use crate::threads::{Poller, Thread};
use crate::window::{Entry, WindowTable};

/// How long the dispatcher sleeps after `idle` without work. Nothing wakes it when a kernel posts, so
/// this is the latency of the first operation after a pause, traded against the cost of idling.
pub(crate) fn nap(idle: Duration) -> Duration {
    Duration::from_micros(match idle.as_millis() {
        0..10 => 20,
        10..500 => 150,
        500..2000 => 1000,
        // A wake-up costs about 20 us in a virtual machine, so one a millisecond takes 2% of a core.
        _ => 4000,
    })
}

/// An engine and its threads.
#[derive(Debug)]
pub(crate) struct Engine {
    /// First, so that they are joined before anything else goes.
    threads: Vec<Thread>,
    watches: Watches,
    core: Arc<Core>,
}

/// What the threads share. The keeper waits for its kernels as the last lane or this drops it, and so
/// comes before the memory that they read.
#[derive(Debug)]
struct Core {
    lanes: Vec<LaneShared>,
    keeper: Option<Arc<Keeper>>,
    published: Mutex<Published>,
    windows: RwLock<WindowTable>,
    dispatcher: Mutex<Dispatcher>,
    space: Space,
    fault: Arc<Fault>,
}

#[derive(Debug)]
struct LaneShared {
    lane: Mutex<Lane>,
    poller: Arc<Poller>,
}

impl Engine {
    /// The process's engine for `space`, started if it has none.
    pub fn shared(space: &Space, settings: &Settings) -> Result<Arc<Self>> {
        static ENGINES: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());
        settings.trace.as_deref().map_or(Ok(()), trace::start).map_err(Error::Usage)?;
        let gpu = |space: &Space| space.context().map(|context| context.gpu());
        let mut engines = ENGINES.lock();
        engines.retain(|engine| engine.strong_count() > 0);
        let fits = |engine: &Arc<Self>| gpu(engine.space()) == gpu(space) && engine.check().is_ok();
        if let Some(engine) = engines.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(engine);
        }
        let engine = Arc::new(Self::start(space, settings.streams())?);
        engines.push(Arc::downgrade(&engine));
        Ok(engine)
    }

    fn start(space: &Space, bulk_lanes: usize) -> Result<Self> {
        let _step = trace::step("starting the engine");
        let fault = Arc::new(Fault::default());
        let pollers = (0..=bulk_lanes).map(|_| Poller::new().map(Arc::new));
        let pollers: Vec<_> = pollers.collect::<Result<_>>()?;
        let keeper = space
            .context()
            .map(|context| Keeper::new(space, context, pollers[0].clone(), &fault).map(Arc::new))
            .transpose()?;
        let lane = |(index, poller): (usize, Arc<Poller>)| -> Result<_> {
            let mover = Mover::new(keeper.clone(), index, fault.clone());
            Ok(LaneShared {
                lane: Mutex::new(Lane::new(mover, Staging::new(space)?, poller.clone())),
                poller,
            })
        };
        let core = Arc::new(Core {
            lanes: pollers.into_iter().enumerate().map(lane).collect::<Result<_>>()?,
            keeper,
            published: Mutex::default(),
            windows: RwLock::default(),
            dispatcher: Mutex::default(),
            space: space.clone(),
            fault,
        });
        core.publish(|_| {})?;
        let mut engine = Self { threads: Vec::new(), watches: Watches::new(&core)?, core };
        for index in 0..=bulk_lanes {
            let (core, name) =
                (engine.core.clone(), if index == 0 { "genever-engine" } else { "genever-stream" });
            engine.threads.push(Thread::spawn(name, core.fault.clone(), move || core.run(index))?);
        }
        Ok(engine)
    }

    pub fn space(&self) -> &Space {
        &self.core.space
    }

    /// The engine's first fault, after which it executes nothing.
    pub fn check(&self) -> Result<()> {
        self.core.fault.check()
    }

    /// Where kernels ring, on a GPU.
    pub fn gpu_doorbell(&self) -> Option<u64> {
        self.core.keeper.as_ref().map(|keeper| keeper.control().doorbell.as_ptr() as u64)
    }

    /// Tells the dispatcher that a CPU thread has posted.
    pub fn wake(&self) {
        self.core.lanes[0].poller.wake();
    }

    /// Has the kernel launched, for work that is about to come.
    pub fn prepare(&self) {
        self.core.keeper.iter().for_each(|keeper| keeper.launch_ahead());
    }

    /// Exchanges gates with the `peers` whose engines may add to the same GPU memory as this one. Every rank
    /// of the group must call this.
    pub fn meet(&self, member: Member, peers: &[Peer], board: &mut Switchboard) -> Result<()> {
        let keeper = self.core.keeper.as_ref();
        let met = keeper.map_or(Ok(()), |keeper| keeper.gates().exchange(member, peers, board));
        board.end_round();
        met.inspect_err(|error| board.alert().raise(format!("rank {}: {error}", member.rank)))
    }

    pub fn add_group(&self, routing: &Arc<Routing>) {
        self.watches.add_group(routing);
        self.core.dispatcher.lock().add_group(routing);
    }

    /// Forgets a group that has no windows or queues left, and closes its connections.
    pub fn remove_group(&self, member: Member) {
        self.watches.remove_group(member);
        self.core.dispatcher.lock().remove_group(member);
        self.acknowledge(member);
        for shared in &self.core.lanes {
            self.core.survive(shared.lane.lock().close(member));
        }
        self.core.keeper.iter().for_each(|keeper| keeper.gates().remove_group(member));
    }

    /// A function that takes the connections which peers open. If it cannot, the peer sees them close.
    pub fn adopter(&self) -> impl Fn(Result<Connection>) + Send + use<> {
        let core = self.core.clone();
        move |connection| {
            if let Err(error) = connection.and_then(|connection| core.adopt(connection)) {
                tracing::warn!("a peer's connection is lost: {error}");
            }
        }
    }

    pub fn add_queues(&self, member: Member, rings: Rings) -> Result<()> {
        let states = rings.states.clone();
        if let Some(keeper) = self.core.keeper.as_ref().filter(|_| states.kind() == MemoryKind::Gpu)
        {
            keeper.cpu().add_queues(&self.core.space, &rings)?;
        }
        let bytes = self.watches.add_queues(&self.core, member, &rings);
        self.core.dispatcher.lock().add_queues(member, rings, bytes);
        match states.kind() {
            MemoryKind::Gpu => self.core.publish(|sets| sets.push(states)),
            MemoryKind::Host => Ok(()),
        }
    }

    /// When this returns, nothing reads or writes the set's memory.
    pub fn remove_queues(&self, states: &Arc<QueueStates>) {
        self.watches.remove_queues(states);
        self.core.dispatcher.lock().remove_queues(states);
        self.core.keeper.iter().for_each(|keeper| keeper.cpu().remove_queues(states));
        self.core.survive(self.core.publish(|sets| sets.retain(|set| !Arc::ptr_eq(set, states))));
    }

    pub fn reserve_window(&self) -> Result<u32> {
        self.core.windows.write().reserve()
    }

    pub fn fill_window(&self, key: u32, entry: Entry) -> Result<()> {
        self.core.windows.write().fill(key, entry);
        self.core.publish(|_| {})
    }

    /// When this returns, the engine no longer touches the window's memory.
    pub fn release_window(&self, key: u32) {
        self.core.windows.write().release(key);
        self.core.catch_up();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.core.lanes.iter().for_each(|shared| shared.poller.stop());
    }
}

impl Core {
    fn poller(&self, lane: usize) -> Arc<Poller> {
        self.lanes[lane].poller.clone()
    }

    /// Fails the engine if a step of closing failed. That stops its threads, and with them new launches.
    fn survive(&self, result: Result<()>) {
        if let Err(error) = result {
            self.fault.raise(error);
        }
    }

    /// Waits until nothing goes by an earlier state of the windows.
    fn catch_up(&self) {
        self.survive(self.publish(|_| {}));
        for shared in &self.lanes {
            let mover = &mut shared.lane.lock().mover;
            self.survive(mover.wait(mover.ticket()));
        }
    }

    /// Changes the list of GPU queues, and tells the kernel of it and of the current windows.
    fn publish(&self, change: impl FnOnce(&mut Vec<Arc<QueueStates>>)) -> Result<()> {
        let Some(keeper) = &self.keeper else { return Ok(()) };
        let mut published = self.published.lock();
        change(&mut published.sets);
        let windows = self.windows.read().for_gpu();
        published.update(&self.space, keeper, &windows, &self.fault)
    }

    /// Gives a connection to its lane. A peer may have more bulk lanes than we do.
    fn adopt(&self, connection: Connection) -> Result<()> {
        let index =
            connection.lane().checked_sub(1).map_or(0, |bulk| bulk % (self.lanes.len() - 1) + 1);
        self.lanes[index].lane.lock().adopt(connection)?;
        self.lanes[index].poller.wake();
        Ok(())
    }

    /// The thread of lane `index`.
    fn run(&self, index: usize) -> Result<()> {
        let LaneShared { lane, poller } = &self.lanes[index];
        if index == 0 {
            return poller.run(nap, || self.dispatch());
        }
        poller.run(
            |_| Duration::MAX,
            || {
                self.fault.check()?;
                let windows = self.windows.read();
                lane.lock().poll(&windows)
            },
        )
    }

    /// One pass over the queues and lane 0.
    fn dispatch(&self) -> Result<bool> {
        self.fault.check()?;
        let windows = self.windows.read();
        let mut dispatcher = self.dispatcher.lock();
        let mut lane = self.lanes[0].lane.lock();
        let moved = dispatcher.poll(self, &windows, &mut lane.mover)? | lane.poll(&windows)?;
        drop(lane);
        dispatcher.opened.drain(..).try_for_each(|connection| self.adopt(connection))?;
        drop((dispatcher, windows));
        self.keeper.iter().for_each(|keeper| keeper.gates().watch());
        // The kernel can hand over work at any moment while it runs.
        let kernel_runs = self.keeper.as_ref().is_some_and(|keeper| keeper.tend());
        if kernel_runs && !moved {
            std::thread::yield_now();
        }
        Ok(moved || kernel_runs)
    }
}

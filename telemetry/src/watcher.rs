//! The thread that looks for stalls, answers `genever top` and samples the timeline's counters.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::hub::{Registry, log_reports};
use crate::identity::identity;
use crate::socket::Server;
use crate::stall::Trigger;
use crate::status::Process;
use crate::tally::Tally;
use crate::trace::Tracks;

const TICK: Duration = Duration::from_secs(1);
const TICK_WHILE_TRACING: Duration = Duration::from_millis(100);
/// How often the queues of a busy GPU are read when nobody asks.
const REFRESH_INTERVAL: Duration = Duration::from_secs(3);
/// How long an answer or a report waits for such a read.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(200);

/// Dropping it ends the thread.
pub struct Watcher {
    thread: Option<JoinHandle<()>>,
    shared: Arc<Shared>,
}

struct Shared {
    registry: Arc<Mutex<Registry>>,
    identity: Process,
    started: Instant,
    wake_fd: OwnedFd,
    stop: AtomicBool,
}

impl Watcher {
    pub fn start(registry: Arc<Mutex<Registry>>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            registry,
            identity: identity(),
            started: Instant::now(),
            wake_fd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            stop: AtomicBool::new(false),
        });
        let theirs = shared.clone();
        let server = Server::new();
        let builder = std::thread::Builder::new().name("genever-watch".to_owned());
        Ok(Self { thread: Some(builder.spawn(move || theirs.run(server))?), shared })
    }

    pub fn wake(&self) {
        // Fails only when the counter is full, which wakes the thread too.
        let _ = rustix::io::write(&self.shared.wake_fd, &1u64.to_ne_bytes());
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.wake();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::warn!("internal error: thread genever-watch panicked");
        }
    }
}

impl Shared {
    fn run(&self, mut server: Server) {
        let mut tracks = None;
        let mut due = Instant::now();
        while !self.stop.load(Ordering::Acquire) {
            self.report_aborts();
            if Instant::now() >= due {
                tracks = tracks.or_else(Tracks::new);
                self.inspect(Trigger::Periodic, |_| true);
                match &mut tracks {
                    Some(tracks) => tracks.sample(&self.snapshot(true)),
                    None => self.refresh(REFRESH_INTERVAL, Duration::ZERO),
                }
                due = Instant::now() + if tracks.is_some() { TICK_WHILE_TRACING } else { TICK };
            }
            server.serve(self.wake_fd.as_fd(), due, |detailed| self.snapshot(detailed));
            let _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
        }
        if let Some(tracks) = &mut tracks {
            tracks.sample(&self.snapshot(true));
        }
    }

    fn refresh(&self, interval: Duration, timeout: Duration) {
        let reads: Vec<_> = (self.registry.lock().sources.values_mut())
            .filter_map(|source| source.refresh(interval))
            .collect();
        for read in reads {
            read.wait(timeout);
        }
    }

    /// Inspects the sources whose group is `wanted`.
    fn inspect(&self, trigger: Trigger, wanted: impl Fn(Option<u32>) -> bool) {
        let reports: Vec<_> = {
            let Registry { sources, base, .. } = &mut *self.registry.lock();
            let sources = sources.values_mut().filter(|source| wanted(source.group()));
            sources.flat_map(|source| source.inspect(trigger, base)).collect()
        };
        log_reports(&reports);
    }

    fn report_aborts(&self) {
        let aborted = self.registry.lock().aborted.clone();
        if !aborted.is_empty() {
            self.refresh(Duration::ZERO, REFRESH_TIMEOUT);
            self.inspect(Trigger::Abort, |group| group.is_some_and(|it| aborted.contains(&it)));
            self.registry.lock().aborted.retain(|group| !aborted.contains(group));
        }
    }

    fn snapshot(&self, detailed: bool) -> Process {
        self.refresh(Duration::ZERO, REFRESH_TIMEOUT);
        let registry = self.registry.lock();
        let mut tally = Tally::clone(&registry.base);
        tally.detailed = detailed;
        registry.sources.values().for_each(|source| source.count(&mut tally));
        drop(registry);
        let seconds = self.started.elapsed().as_secs_f64();
        tally.into_snapshot(Process { seconds, ..self.identity.clone() })
    }
}

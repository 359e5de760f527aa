//! Service threads: each runs one kind of background work for all groups and connections of the process.
//!
//! A [`Task`] runs when one of its descriptors has an event, when it is woken, or at the time that it asked
//! for. A thread starts with its first task and ends with its last.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;
use tracing::Span;

use super::thread::contain_panic;
use super::{Interest, PerProcess, Poller, Subscription, Thread, is_forked};
use crate::error::{Fault, Result};

/// The thread for tasks that wait for no peer and no driver: the bootstrap trees, reconnecting
/// the net table's streams, and the requests of RDMA failover.
pub(crate) const CONTROL: ServiceName = ServiceName("genever-control");
/// The thread for tasks that call an RDMA driver, which can block for seconds. They never wait for a peer
/// or call CUDA.
pub(crate) const RDMA: ServiceName = ServiceName("genever-rdma");

/// Names a service thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ServiceName(&'static str);

/// Background work that shares a thread.
pub(crate) trait Task: Send {
    /// Does what can be done now, which may be nothing. Returns when it must run again even without an
    /// event. An error ends the task.
    fn run(&mut self, now: Instant) -> Result<Option<Instant>>;
}

/// Returns the first multiple of `period` after `now`. Periodic tasks that use it share their wake-ups.
pub(crate) fn next_tick(now: Instant, period: Duration) -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let past_tick = now.saturating_duration_since(*START).as_nanos() % period.as_nanos();
    now + period - Duration::from_nanos(past_tick as u64)
}

struct Slot {
    /// The thread holds this lock while it runs the task.
    task: Mutex<Option<Box<dyn Task>>>,
    fault: Arc<Fault>,
    span: Span,
}

/// What a service thread shares with its tasks' owners.
struct Shared {
    poller: Arc<Poller>,
    slots: Mutex<Slab<Arc<Slot>>>,
    /// The keys of the tasks that have been woken.
    woken: Mutex<Vec<usize>>,
}

impl Shared {
    fn new() -> Result<Arc<Self>> {
        let poller = Arc::new(Poller::new()?);
        Ok(Arc::new(Self { poller, slots: Mutex::default(), woken: Mutex::default() }))
    }

    fn run(&self, thread: &str) {
        let mut timers = BTreeMap::new();
        self.poller.run_on_events(|| {
            let mut ready = std::mem::take(&mut *self.woken.lock());
            self.poller.collect(|key| ready.push(key));
            let now = Instant::now();
            ready.extend(timers.iter().filter(|&(_, &due)| due <= now).map(|(&key, _)| key));
            ready.sort_unstable();
            ready.dedup();
            for key in ready {
                match self.run_task(key, thread) {
                    Some(due) => timers.insert(key, due),
                    None => timers.remove(&key),
                };
            }
            timers.values().min().copied()
        });
    }

    fn run_task(&self, key: usize, thread: &str) -> Option<Instant> {
        let slot = self.slots.lock().get(key)?.clone();
        let _entered = slot.span.enter();
        let mut task = slot.task.lock();
        let running = task.as_mut()?;
        contain_panic(thread, || running.run(Instant::now())).unwrap_or_else(|error| {
            slot.fault.raise(error);
            *task = None;
            None
        })
    }
}

struct Service {
    name: ServiceName,
    shared: Arc<Shared>,
    _thread: Thread,
}

impl Service {
    fn start(name: ServiceName) -> Result<Self> {
        let shared = Shared::new()?;
        let theirs = shared.clone();
        // The thread has no errors of its own: those of a task go to that task's fault.
        let thread = Thread::spawn(name.0, Arc::default(), move || {
            theirs.run(name.0);
            Ok(())
        })?;
        Ok(Self { name, shared, _thread: thread })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.poller.stop();
    }
}

/// Makes a task run. Once the task has ended it may wake another, which is harmless.
#[derive(Clone)]
pub(crate) struct Waker {
    shared: Arc<Shared>,
    key: usize,
}

impl Waker {
    /// A waker that belongs to no task.
    #[cfg(test)]
    pub fn unattached() -> Self {
        Self { shared: Shared::new().unwrap(), key: 0 }
    }

    pub fn wake(&self) {
        self.shared.woken.lock().push(self.key);
        self.shared.poller.wake();
    }

    /// Returns a subscription whose descriptors make the task run.
    pub fn subscription(&self, interest: Interest) -> Subscription {
        Subscription::new(&self.shared.poller, self.key, interest)
    }
}

impl std::fmt::Debug for Waker {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Waker({})", self.key)
    }
}

/// Owns a task on a service thread. Dropping it stops the task.
pub(crate) struct TaskHandle {
    slot: Arc<Slot>,
    waker: Waker,
    _service: Arc<Service>,
}

impl TaskHandle {
    /// Reserves a place for a task, so that the task can be built with its own [`Waker`]. The task's error
    /// or panic is raised as `fault`, and it logs in `span`.
    pub fn new(name: ServiceName, fault: Arc<Fault>, span: Span) -> Result<Self> {
        static SERVICES: PerProcess<Service> = PerProcess::new();
        let service = SERVICES.get(|service| service.name == name, || Service::start(name))?;
        let slot = Arc::new(Slot { task: Mutex::default(), fault, span });
        let key = service.shared.slots.lock().insert(slot.clone());
        Ok(Self { slot, waker: Waker { shared: service.shared.clone(), key }, _service: service })
    }

    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    pub fn fault(&self) -> &Fault {
        &self.slot.fault
    }

    /// Installs the task, and has it run for the first time.
    pub fn start(&self, task: impl Task + 'static) {
        *self.slot.task.lock() = Some(Box::new(task));
        self.waker.wake();
    }

    /// Waits for a run that is under way, and drops the task on the calling thread.
    pub fn stop(&self) {
        let task = self.slot.task.lock().take();
        drop(task);
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        // A forked child may have inherited the locks in any state.
        if !is_forked() {
            self.stop();
            self.waker.shared.slots.lock().remove(self.waker.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(90);

    impl<F: FnMut(Instant) -> Option<Instant> + Send> Task for F {
        fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
            Ok(self(now))
        }
    }

    /// Starts a task that reports the time of each run, and then calls `then`.
    fn reporting(
        mut then: impl FnMut(Instant) -> Option<Instant> + Send + 'static,
    ) -> (TaskHandle, Receiver<Instant>) {
        let handle = TaskHandle::new(ServiceName("test"), Arc::default(), Span::none()).unwrap();
        let (report, runs) = channel();
        handle.start(move |now| {
            report.send(now).unwrap();
            then(now)
        });
        (handle, runs)
    }

    #[test]
    fn a_task_runs_when_woken_at_its_time_and_on_an_event() {
        let mut delay = Some(Duration::from_millis(5));
        let (handle, runs) = reporting(move |now| Some(now + delay.take()?));
        let next = || runs.recv_timeout(TIMEOUT).unwrap();
        next();
        next();
        let woken = Instant::now();
        handle.waker().wake();
        while next() < woken {}
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        handle.waker().subscription(Interest::Readable).add(&ours).unwrap();
        let written = Instant::now();
        theirs.write_all(&[1]).unwrap();
        while next() < written {}
        drop(handle);
        runs.try_iter().for_each(drop);
        assert_eq!(runs.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
    }

    #[test]
    fn a_panic_ends_only_its_own_task() {
        let (healthy, runs) = reporting(|_| None);
        let (faulty, last_run) = reporting(|_| panic!("on purpose"));
        last_run.iter().for_each(drop);
        let error = faulty.fault().check().unwrap_err();
        assert_eq!(error.to_string(), "internal error: thread test panicked: on purpose");
        let woken = Instant::now();
        healthy.waker().wake();
        while runs.recv_timeout(TIMEOUT).unwrap() < woken {}
        assert_eq!(healthy.fault().check(), Ok(()));
    }
}

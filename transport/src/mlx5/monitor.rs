//! Noticing that a queue pair has failed, since kernels discard error completions.
//!
//! The card's events say which queue pair to ask the firmware about. Neither needs a CUDA call: the application
//! may well be blocking its context, behind the very kernel that the failure has left waiting. A driver without
//! events leaves the monitor to ask about all queue pairs in turn.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use genever_mlx5::{ErrorEvents, Hca};
use parking_lot::Mutex;
use tracing::Span;

use super::pairs::QueuePairs;
use crate::bootstrap::Setup;
use crate::error::{Error, Result};
use crate::runtime::{RDMA, Task, TaskHandle, Thread, next_tick};
use crate::verbs::MONITOR_PERIOD;

/// The most queries for one group in one period. Firmware commands are slow, and the whole host shares them.
const MAX_QUERIES: usize = 16;
/// The card changes a queue pair's state and writes its completions in no known order, so the completions
/// are read this much later.
const READ_DELAY: Duration = Duration::from_millis(20);
/// How long the completions may take to read before the failure is reported without them.
const READ_TIMEOUT: Duration = Duration::from_millis(300);

/// A set, and what is known of its health.
pub(super) struct Watched {
    pub set: Arc<QueuePairs>,
    /// The cookie of its first queue pair's events, if it has events. The others' follow.
    first_cookie: Option<u64>,
    /// The positions that are queried in turn: those that events have named, or all without events.
    suspects: VecDeque<usize>,
    has_failed: bool,
}

impl Watched {
    /// Takes those of `cookies` that name its queue pairs.
    fn claim(&mut self, cookies: &mut Vec<u64>) {
        let Some(first) = self.first_cookie else { return };
        let own = first..first + self.set.pairs.len() as u64;
        let claimed = cookies.extract_if(.., |cookie| own.contains(cookie));
        self.suspects.extend(claimed.map(|cookie| (cookie - first) as usize));
    }

    /// Makes at most `queries` queries, and returns the position of the set's first queue pair in error.
    fn find_failure(&mut self, queries: usize) -> Option<usize> {
        if self.has_failed {
            return None;
        }
        for _ in 0..queries.min(self.suspects.len()) {
            // An event may come before the change of state, so a suspect that works stays one.
            let position = self.suspects[0];
            self.suspects.rotate_left(1);
            // Busy firmware may refuse a query, which without an event says nothing of the queue pair.
            if !self.set.pairs[position].is_working().unwrap_or(self.first_cookie.is_none()) {
                self.has_failed = true;
                return Some(position);
            }
        }
        None
    }
}

/// Watches the queue pairs of one group, on the RDMA thread.
pub(super) struct Monitor {
    sets: Arc<Mutex<Vec<Watched>>>,
    /// All sets share one channel, which costs a descriptor.
    events: Option<Arc<ErrorEvents>>,
    next_cookie: AtomicU64,
    _task: TaskHandle,
}

impl Monitor {
    pub fn start(setup: &Setup, hca: &Arc<Hca>) -> Result<Self> {
        let sets = Arc::new(Mutex::new(Vec::new()));
        let events = ErrorEvents::new(hca).inspect_err(report_polling).ok().map(Arc::new);
        let span = setup.span.clone();
        let task = TaskHandle::new(RDMA, setup.abort_handle().fault().clone(), span.clone())?;
        task.start(QueryPairs {
            sets: sets.clone(),
            events: events.clone(),
            unclaimed: Vec::new(),
            next_round: Instant::now(),
            reads: Vec::new(),
            span,
        });
        Ok(Self { sets, events, next_cookie: AtomicU64::new(0), _task: task })
    }

    /// Asks for the error events of a set to which nothing has been posted.
    pub fn prepare(&self, set: Arc<QueuePairs>) -> Watched {
        let first = self.next_cookie.fetch_add(set.pairs.len() as u64, Ordering::Relaxed);
        let first_cookie = self.events.as_ref().and_then(|events| {
            let watch = |(cookie, pair)| events.watch(pair, cookie);
            let watched = (first..).zip(&set.pairs).try_for_each(watch);
            watched.inspect_err(report_polling).ok().map(|()| first)
        });
        let suspects = (0..if first_cookie.is_some() { 0 } else { set.pairs.len() }).collect();
        Watched { set, first_cookie, suspects, has_failed: false }
    }

    pub fn add(&self, watched: Watched) {
        self.sets.lock().push(watched);
    }

    pub fn remove(&self, set: &Arc<QueuePairs>) {
        self.sets.lock().retain(|watched| !Arc::ptr_eq(&watched.set, set));
    }
}

fn report_polling(error: &genever_mlx5::Error) {
    tracing::info!("the firmware is polled for failures: {error}");
}

struct QueryPairs {
    sets: Arc<Mutex<Vec<Watched>>>,
    events: Option<Arc<ErrorEvents>>,
    /// The cookies of events whose sets are still being connected, or have closed.
    unclaimed: Vec<u64>,
    next_round: Instant,
    reads: Vec<CompletionRead>,
    span: Span,
}

impl Task for QueryPairs {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        if now >= self.next_round {
            let mut sets = self.sets.lock();
            sets.iter().for_each(|watched| watched.set.watch_strays());
            self.unclaimed.extend(std::iter::from_fn(|| self.events.as_ref()?.poll()));
            sets.iter_mut().for_each(|watched| watched.claim(&mut self.unclaimed));
            let queries = MAX_QUERIES.div_ceil(sets.len().max(1));
            let find =
                |watched: &mut Watched| Some((watched.set.clone(), watched.find_failure(queries)?));
            let failed: Vec<_> = sets.iter_mut().filter_map(find).collect();
            drop(sets);
            for (set, position) in failed {
                self.reads.push(CompletionRead::start(set, position, self.span.clone())?);
            }
            self.next_round = next_tick(Instant::now(), MONITOR_PERIOD);
        }
        let reads = self.reads.iter_mut().filter_map(|read| read.poll(now));
        Ok(reads.chain([self.next_round]).min())
    }
}

/// Reads why a queue pair has failed and reports it, on a thread of its own: a copy from GPU memory may block.
struct CompletionRead {
    /// Until the read has ended or timed out: the set, and the queue pair's position in it.
    awaited: Option<(Weak<QueuePairs>, usize)>,
    due: Instant,
    /// It disconnects when the read has ended.
    running: Receiver<()>,
    _thread: Thread,
}

impl CompletionRead {
    fn start(set: Arc<QueuePairs>, position: usize, span: Span) -> Result<Self> {
        let (while_running, running) = channel();
        let theirs = set.clone();
        let read = move || {
            let (_entered, _while_running) = (span.enter(), while_running);
            std::thread::sleep(READ_DELAY);
            if !theirs.report_failures(&theirs.read_progress()?) {
                theirs.report_without_cause(position);
            }
            Ok(())
        };
        let thread = Thread::spawn("genever-cqes", set.abort.fault().clone(), read)?;
        let due = Instant::now() + READ_TIMEOUT;
        Ok(Self { awaited: Some((Arc::downgrade(&set), position)), due, running, _thread: thread })
    }

    /// Reports the failure without its cause if the read is overdue. Returns when to call this again.
    fn poll(&mut self, now: Instant) -> Option<Instant> {
        if self.running.try_recv() == Err(TryRecvError::Disconnected) {
            self.awaited = None;
        } else if let Some((set, position)) = self.awaited.take_if(|_| now >= self.due)
            && let Some(set) = set.upgrade()
        {
            set.fault.raise(Error::Remote(format!(
                "{}: the queue pair is in error, and its completions cannot be read from GPU memory now",
                set.name(position)
            )));
        }
        self.awaited.as_ref().map(|_| self.due)
    }
}

//! Noticing that a queue pair has failed, since kernels discard error completions.
//!
//! The monitor asks the firmware, which needs no CUDA call: the application may well be blocking its
//! context, behind the very kernel that the failure has left waiting.

use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::Span;

use super::pairs::QueuePairs;
use crate::bootstrap::Setup;
use crate::error::{Error, Result};
use crate::runtime::{RDMA, Task, TaskHandle, Thread, next_tick};
use crate::verbs::MONITOR_PERIOD;

/// Each queue pair is queried once in this many periods.
const PERIODS_PER_ROUND: usize = 3;
/// The most queries for one set in one period. Firmware commands are slow and shared, so a round over a very
/// large set takes longer instead.
const MAX_QUERIES: usize = 256;
/// The card changes a queue pair's state and writes its completions in no known order, so the completions
/// are read this much later.
const READ_DELAY: Duration = Duration::from_millis(20);
/// How long the completions may take to read before the failure is reported without them.
const READ_TIMEOUT: Duration = Duration::from_millis(300);

/// A set, and the next of its queue pairs to query. That is `None` once the set has failed.
type Watched = (Arc<QueuePairs>, Option<usize>);

/// Watches the queue pairs of one group, on the RDMA thread.
pub(super) struct Monitor {
    sets: Arc<Mutex<Vec<Watched>>>,
    _task: TaskHandle,
}

impl Monitor {
    pub fn start(setup: &Setup) -> Result<Self> {
        let sets = Arc::new(Mutex::new(Vec::new()));
        let span = setup.span.clone();
        let task = TaskHandle::new(RDMA, setup.abort_handle().fault().clone(), span.clone())?;
        task.start(QueryPairs {
            sets: sets.clone(),
            next_round: Instant::now(),
            reads: Vec::new(),
            span,
        });
        Ok(Self { sets, _task: task })
    }

    pub fn add(&self, set: &Arc<QueuePairs>) {
        self.sets.lock().push((set.clone(), Some(0)));
    }

    pub fn remove(&self, set: &Arc<QueuePairs>) {
        self.sets.lock().retain(|(other, _)| !Arc::ptr_eq(other, set));
    }
}

struct QueryPairs {
    sets: Arc<Mutex<Vec<Watched>>>,
    next_round: Instant,
    reads: Vec<CompletionRead>,
    span: Span,
}

impl Task for QueryPairs {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        if now >= self.next_round {
            self.sets.lock().iter().for_each(|(set, _)| set.watch_strays());
            let failed: Vec<_> = self.sets.lock().iter_mut().filter_map(find_failure).collect();
            for (set, position) in failed {
                self.reads.push(CompletionRead::start(set, position, self.span.clone())?);
            }
            self.next_round = next_tick(Instant::now(), MONITOR_PERIOD);
        }
        let reads = self.reads.iter_mut().filter_map(|read| read.poll(now));
        Ok(reads.chain([self.next_round]).min())
    }
}

/// Queries the next few queue pairs, and returns one that is in error.
fn find_failure((set, next): &mut Watched) -> Option<(Arc<QueuePairs>, usize)> {
    let (first, count) = (next.take()?, set.pairs.len());
    let queries = count.div_ceil(PERIODS_PER_ROUND).min(MAX_QUERIES);
    for position in (first..first + queries).map(|position| position % count) {
        match set.pairs[position].is_working() {
            Ok(true) => {}
            Ok(false) => return Some((set.clone(), position)),
            Err(error) => {
                set.abort.raise(format!("{}: {error}", set.name(position)));
                return None;
            }
        }
    }
    *next = Some((first + queries) % count);
    None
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

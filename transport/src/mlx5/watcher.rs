//! Noticing that a queue pair has failed, since kernels discard error completions.
//!
//! The watcher asks the firmware, which needs no CUDA call: the application may well be blocking its
//! context, behind the very kernel that the failure has left waiting.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use genever_rdma::Nic;
use parking_lot::Mutex;

use super::set::Set;
use crate::error::{Error, Result};
use crate::rendezvous::Alert;
use crate::threads::Thread;

const TICK: Duration = Duration::from_millis(150);
/// Each queue pair is asked about once in so many ticks.
const ROUND: usize = 3;
/// Firmware commands are slow and shared, so a very large set takes longer instead.
const MAX_QUERIES: usize = 256;
/// The card changes a queue pair's state and writes its completions in no known order.
const SETTLING: Duration = Duration::from_millis(20);
/// How long the completions may take to read before the failure is reported without them.
const READ_PATIENCE: Duration = Duration::from_millis(300);

/// A set, and the next of its queues to ask about, until it has failed.
type Watched = (Arc<Set>, Option<usize>);

pub(super) struct Watcher {
    sets: Arc<Mutex<Vec<Watched>>>,
    /// Dropping it stops the thread.
    _running: Sender<()>,
    _thread: Thread,
}

impl Watcher {
    pub fn start(nic: Arc<Nic>, rank: usize, alert: Alert) -> Result<Self> {
        let (sets, (running, stopped)) = (Arc::new(Mutex::new(Vec::<Watched>::new())), channel());
        let (watched, fault) = (sets.clone(), alert.fault());
        let work = move || {
            let mut readers = Vec::new();
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                if let Some(error) = nic.fault() {
                    alert.raise(format!("rank {rank} has lost its RDMA port: {error}"));
                }
                watched.lock().iter().for_each(|(set, _)| set.watch_strays());
                let failed: Vec<_> = watched.lock().iter_mut().filter_map(find_failure).collect();
                for (set, place) in failed {
                    readers.push(explain(set, place)?);
                }
            }
            Ok(())
        };
        Ok(Self { sets, _running: running, _thread: Thread::spawn("genever-mlx5", fault, work)? })
    }

    pub fn add(&self, set: &Arc<Set>) {
        self.sets.lock().push((set.clone(), Some(0)));
    }

    pub fn remove(&self, set: &Arc<Set>) {
        self.sets.lock().retain(|(other, _)| !Arc::ptr_eq(other, set));
    }

    pub fn sets(&self) -> Vec<Arc<Set>> {
        self.sets.lock().iter().map(|(set, _)| set.clone()).collect()
    }
}

/// Asks about the next few queue pairs.
fn find_failure((set, next): &mut Watched) -> Option<(Arc<Set>, usize)> {
    let (first, count) = (next.take()?, set.pairs.len());
    let queries = count.div_ceil(ROUND).min(MAX_QUERIES);
    for place in (first..first + queries).map(|place| place % count) {
        match set.pairs[place].is_working() {
            Ok(true) => {}
            Ok(false) => return Some((set.clone(), place)),
            Err(error) => {
                set.alert.raise(format!("{}: {error}", set.name(place)));
                return None;
            }
        }
    }
    *next = Some((first + queries) % count);
    None
}

/// Reports a failure. Its cause is read by a thread that may block, which is returned.
fn explain(set: Arc<Set>, place: usize) -> Result<Thread> {
    let (reader, (done, outcome)) = (set.clone(), channel());
    let read = move || {
        std::thread::sleep(SETTLING);
        if !reader.report_failures(&reader.survey()?) {
            reader.report_bystander(place);
        }
        // The watcher may have given up.
        let _ = done.send(());
        Ok(())
    };
    let thread = Thread::spawn("genever-mlx5", set.alert.fault(), read)?;
    if outcome.recv_timeout(READ_PATIENCE).is_err() {
        set.fault.raise(Error::Remote(format!(
            "{}: the queue pair is in error, and its completions cannot be read from GPU memory now",
            set.name(place)
        )));
    }
    Ok(thread)
}

//! The threads that set shadows up. Each communicator has its own, since one thread of the application may be
//! driving several ranks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use genever_gin_abi::nccl::Status;
use genever_kernels::{Postponement, release_postponed};
use genever_transport::{Error, Result};
use parking_lot::Mutex;

use super::bootstrap::{Bootstrap, POLL, SAME_ON_ALL};
use super::nccl::Comm;
use super::shadow::Shadow;
use crate::edge::entry;
use crate::process::process;

/// For each running thread: the communicator that it polls, and the flag that aborts it.
static RUNNING: Mutex<Vec<(Comm, Arc<AtomicBool>)>> = Mutex::new(Vec::new());
/// Whether the application has ever sent or received. A call may then be waiting for what a peer does only after
/// a set-up, so freeing memory, which waits for that call, is left until a communicator is destroyed.
pub static HAS_TRANSFERS: AtomicBool = AtomicBool::new(false);

/// Removes its entry from [`RUNNING`] when it is dropped.
struct RunningGuard(Arc<AtomicBool>);

impl Drop for RunningGuard {
    fn drop(&mut self) {
        RUNNING.lock().retain(|(_, stop)| !Arc::ptr_eq(stop, &self.0));
    }
}

/// Returns true if a set-up thread is still using `comm`.
pub fn is_running(comm: Comm) -> bool {
    RUNNING.lock().iter().any(|&(polled, _)| polled == comm)
}

/// Waits until no set-up thread uses `comm`. With `abort`, it first tells those threads to give up.
pub fn wait_for(comm: Comm, abort: bool) {
    if abort {
        for (_, stop) in RUNNING.lock().iter().filter(|&&(polled, _)| polled == comm) {
            stop.store(true, Ordering::Relaxed);
        }
    }
    while is_running(comm) {
        std::thread::sleep(POLL);
    }
}

/// Starts a thread that uses `polled`. `work` gets the flag that aborts it.
pub fn spawn(
    polled: Comm,
    work: impl FnOnce(&AtomicBool) -> Status + Send + 'static,
) -> Result<JoinHandle<Status>> {
    let guard = RunningGuard(Arc::default());
    RUNNING.lock().push((polled, guard.0.clone()));
    let run = move || {
        let (guard, postponement) = (guard, Postponement::begin());
        let status = work(&guard.0);
        drop((guard, postponement));
        if status == Status::SUCCESS && !HAS_TRANSFERS.load(Ordering::Relaxed) {
            release_postponed();
        }
        status
    };
    let thread = std::thread::Builder::new().name("genever-connect".to_owned()).spawn(run);
    thread.map_err(|error| Error::System(format!("starting a thread failed: {error}")))
}

/// Waits for the threads, and returns the first failure.
pub fn join(threads: Vec<JoinHandle<Status>>) -> Status {
    let statuses: Vec<_> = threads.into_iter().flat_map(JoinHandle::join).collect();
    statuses.into_iter().find(|&status| status != Status::SUCCESS).unwrap_or(Status::SUCCESS)
}

/// Sets up communicators ahead of their first collective, and returns the first failure.
///
/// Like NCCL, which connects at that call, it waits for the other ranks however long they take.
pub fn before_first_call(shadows: impl IntoIterator<Item = Arc<Shadow>>) -> Result<Status> {
    let settings = &process()?.settings;
    let start = |shadow: Arc<Shadow>| {
        spawn(shadow.comm, move |stop| {
            let bootstrap = Bootstrap::new(shadow.comm, settings, stop, false);
            let status = entry("preloading", || shadow.set_up(&bootstrap));
            if status != Status::SUCCESS {
                shadow.fail_set_up(status);
            }
            status
        })
    };
    let (threads, start) =
        (shadows.into_iter().map(start).collect::<Result<Vec<_>>>()?, Instant::now());
    while !threads.iter().all(JoinHandle::is_finished) {
        if start.elapsed() > settings.timeout {
            tracing::warn!(
                "a communicator's first collective has waited {:?} for the other ranks, and goes on waiting; \
                 if they have made the call, {SAME_ON_ALL}",
                settings.timeout
            );
            break;
        }
        std::thread::sleep(POLL);
    }
    Ok(join(threads))
}

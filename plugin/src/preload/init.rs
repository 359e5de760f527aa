//! Setting up Genever's side of a communicator that NCCL is initializing.
//!
//! A thread waits until NCCL has finished, and then runs the [`Bootstrap`]. For a blocking
//! communicator, the call that created it joins that thread. A non-blocking communicator reports
//! `ncclInProgress` until the thread has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use genever_gin_abi::nccl::Status;
use genever_transport::{Error, Result};
use parking_lot::Mutex;

use super::bootstrap::{Bootstrap, POLL};
use super::config::Config;
use super::nccl::{self, Comm, IN_PROGRESS};
use super::shadow::Shadow;
use crate::edge::entry;
use crate::process::process;

/// A communicator that NCCL has been asked to create, and that has no shadow yet.
pub struct PendingInit {
    /// Where NCCL stores the communicator. It may do so after any call has returned, so the word is
    /// never freed.
    pub created: &'static AtomicUsize,
    /// The application's output pointer, if NCCL had not stored the communicator when its call
    /// returned.
    pub output: Option<usize>,
    /// The communicator whose state shows when NCCL has finished: the parent, or the new one
    /// itself.
    pub polled: Comm,
    pub config: Config,
}

/// For each running set-up thread: the communicator that it polls, and the flag that aborts it.
static RUNNING: Mutex<Vec<(Comm, Arc<AtomicBool>)>> = Mutex::new(Vec::new());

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

/// Starts a set-up thread for each communicator. Unless NCCL is still initializing one of them in
/// the background, it joins the threads and returns the first failure.
pub fn start_all(inits: Vec<PendingInit>) -> Result<Status> {
    // SAFETY: the call that made or split the communicator has not returned.
    let unfinished =
        |pending: &PendingInit| unsafe { nccl::state(pending.polled) } == Ok(IN_PROGRESS);
    let in_background = inits.iter().any(unfinished);
    let start = |pending: PendingInit| {
        let guard = RunningGuard(Arc::default());
        RUNNING.lock().push((pending.polled, guard.0.clone()));
        let work = move || {
            let guard = guard;
            let status = entry("preloading", || pending.run(&guard.0));
            pending.publish(status);
            status
        };
        let thread = std::thread::Builder::new().name("genever-connect".to_owned()).spawn(work);
        thread.map_err(|error| Error::System(format!("starting a thread failed: {error}")))
    };
    let threads = inits.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let statuses: Vec<_> =
        threads.into_iter().filter(|_| !in_background).flat_map(JoinHandle::join).collect();
    Ok(statuses.into_iter().find(|&status| status != Status::SUCCESS).unwrap_or(Status::SUCCESS))
}

impl PendingInit {
    fn comm(&self) -> Comm {
        Comm(self.created.load(Ordering::Acquire))
    }

    /// Waits for NCCL, then connects and adds the shadow. After an error, NCCL cannot use the
    /// communicator either.
    fn run(&self, stop: &AtomicBool) -> Result<()> {
        let settings = &process()?.settings;
        // The parent's state is ignored: a parent that is being shrunk has often failed, while its
        // child works.
        let waited = Bootstrap::new(self.polled, settings, stop).wait_until_ready();
        let comm = self.comm();
        // NCCL reports its own failures, and a rank that a split leaves out has no communicator.
        let bootstrap = Bootstrap::new(comm, settings, stop);
        if waited.is_err()
            || comm == Comm::default()
            || bootstrap.wait_until_ready() != Ok(Status::SUCCESS)
        {
            return Ok(());
        }
        let (rank, ranks) = (bootstrap.query(nccl::user_rank)?, bootstrap.query(nccl::count)?);
        // NCCL serves a lone rank with at most a copy.
        if ranks > 1 {
            // By now NCCL has copied its files of settings into the environment.
            let config = self.config.overridden(|name| std::env::var(name).ok());
            Shadow::add(comm, config, rank, ranks, bootstrap.connect(rank, ranks, config)?);
        }
        Ok(())
    }

    /// Stores the communicator at the application's pointer. This comes last, because PyTorch uses
    /// a child communicator as soon as it sees the pointer.
    fn publish(&self, status: Status) {
        if status != Status::SUCCESS && self.comm() != Comm::default() {
            Shadow::add_failed(self.comm(), status);
        }
        if let Some(address) = self.output {
            // SAFETY: by NCCL's API contract, the application keeps its pointer valid until the
            // call has finished.
            unsafe { AtomicUsize::from_ptr(address as *mut usize) }
                .store(self.comm().0, Ordering::Release);
        }
    }
}

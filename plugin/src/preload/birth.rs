//! Attending a communicator that NCCL is making.
//!
//! A thread waits for NCCL, and then runs the [`Bootstrap`]. The call that made a blocking communicator
//! waits for the thread. A non-blocking one stays `ncclInProgress` until it has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use genever_gin_abi::nccl::Status;
use genever_transport::{Error, Result};
use parking_lot::Mutex;

use super::bootstrap::{Bootstrap, POLL};
use super::nccl::{self, Comm, IN_PROGRESS};
use super::shadow::Shadow;
use crate::edge::entry;
use crate::process::process;

/// A communicator that NCCL has been asked for.
pub struct Birth {
    /// Where NCCL puts it. It may do so after any call has returned, so the word is never freed.
    pub made: &'static AtomicUsize,
    /// Where the application wants it, if NCCL has not given it yet.
    pub wanted_at: Option<usize>,
    /// Whose state tells when NCCL has finished: a parent's, or its own.
    pub watched: Comm,
}

/// The watched communicator of each running thread, and its order to give up.
static ATTENDED: Mutex<Vec<(Comm, Arc<AtomicBool>)>> = Mutex::new(Vec::new());

/// An entry of [`ATTENDED`].
struct Attendance(Arc<AtomicBool>);

impl Drop for Attendance {
    fn drop(&mut self) {
        ATTENDED.lock().retain(|(_, stop)| !Arc::ptr_eq(stop, &self.0));
    }
}

/// Whether one of our threads is still using the communicator.
pub fn is_attended(comm: Comm) -> bool {
    ATTENDED.lock().iter().any(|&(watched, _)| watched == comm)
}

/// Waits until none is, and with `abort` tells them to give up.
pub fn settle(comm: Comm, abort: bool) {
    for (_, stop) in ATTENDED.lock().iter().filter(|&&(watched, _)| abort && watched == comm) {
        stop.store(true, Ordering::Relaxed);
    }
    while is_attended(comm) {
        std::thread::sleep(POLL);
    }
}

/// Starts a thread for each birth, and waits for them unless NCCL is itself still at work. Returns the
/// first failure of those that it has waited for.
pub fn attend(births: Vec<Birth>) -> Result<Status> {
    // SAFETY: the call that made or split the communicator has not returned.
    let unfinished = |birth: &Birth| unsafe { nccl::state(birth.watched) } == Ok(IN_PROGRESS);
    let in_background = births.iter().any(unfinished);
    let start = |birth: Birth| {
        let attendance = Attendance(Arc::default());
        ATTENDED.lock().push((birth.watched, attendance.0.clone()));
        let work = move || {
            let attendance = attendance;
            let status = entry("preloading", || birth.run(&attendance.0));
            birth.hand_over(status);
            status
        };
        let thread = std::thread::Builder::new().name("genever-connect".to_owned()).spawn(work);
        thread.map_err(|error| Error::System(format!("starting a thread failed: {error}")))
    };
    let threads = births.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let ended: Vec<_> =
        threads.into_iter().filter(|_| !in_background).flat_map(JoinHandle::join).collect();
    Ok(ended.into_iter().find(|&status| status != Status::SUCCESS).unwrap_or(Status::SUCCESS))
}

impl Birth {
    fn comm(&self) -> Comm {
        Comm(self.made.load(Ordering::Acquire))
    }

    /// An error means that the communicator is of no use to NCCL either.
    fn run(&self, stop: &AtomicBool) -> Result<()> {
        let settings = &process()?.settings;
        // A parent that is shrunk has often failed, which says nothing of its child.
        let waited = Bootstrap::new(self.watched, settings, stop).finished();
        let comm = self.comm();
        // NCCL reports its own failures, and a rank that a split leaves out has no communicator.
        let bootstrap = Bootstrap::new(comm, settings, stop);
        if waited.is_err() || comm == Comm::default() || bootstrap.finished() != Ok(Status::SUCCESS)
        {
            return Ok(());
        }
        let (rank, ranks) = (bootstrap.ask(nccl::user_rank)?, bootstrap.ask(nccl::count)?);
        Shadow::add(comm, rank, ranks, bootstrap.connect(rank, ranks)?);
        Ok(())
    }

    /// Lets the application have the communicator. PyTorch uses a child as soon as it sees the pointer.
    fn hand_over(&self, status: Status) {
        if status != Status::SUCCESS && self.comm() != Comm::default() {
            Shadow::add_failed(self.comm(), status);
        }
        if let Some(address) = self.wanted_at {
            // SAFETY: NCCL's terms: the application keeps the place until the call has finished.
            unsafe { AtomicUsize::from_ptr(address as *mut usize) }
                .store(self.comm().0, Ordering::Release);
        }
    }
}

//! Adding a shadow to a communicator that NCCL is initializing.
//!
//! A thread waits until NCCL has finished, and then adds the shadow. For a blocking
//! communicator, the call that created it joins that thread. A non-blocking communicator reports
//! `ncclInProgress` until the thread has ended.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use genever_gin_abi::nccl::Status;
use genever_kernels::Resident;
use genever_transport::{DropIn, Result};

use super::bootstrap::Bootstrap;
use super::config::Config;
use super::nccl::{self, Comm, IN_PROGRESS};
use super::set_up;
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

/// Starts a set-up thread for each communicator. Unless NCCL is still initializing one of them in
/// the background, it joins the threads and returns the first failure.
pub fn start_all(inits: Vec<PendingInit>) -> Result<Status> {
    // SAFETY: the call that made or split the communicator has not returned.
    let unfinished =
        |pending: &PendingInit| unsafe { nccl::state(pending.polled) } == Ok(IN_PROGRESS);
    let in_background = inits.iter().any(unfinished);
    let start = |pending: PendingInit| {
        set_up::spawn(pending.polled, move |stop| {
            let status = entry("preloading", || pending.run(stop));
            pending.publish(status);
            status
        })
    };
    let threads = inits.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    Ok(if in_background { Status::SUCCESS } else { set_up::join(threads) })
}

impl PendingInit {
    fn comm(&self) -> Comm {
        Comm(self.created.load(Ordering::Acquire))
    }

    /// Waits for NCCL, then adds the shadow. After an error, NCCL cannot use the
    /// communicator either.
    fn run(&self, stop: &AtomicBool) -> Result<()> {
        let settings = &process()?.settings;
        // The parent's state is ignored: a parent that is being shrunk has often failed, while its
        // child works.
        let waited = Bootstrap::new(self.polled, settings, stop, true).wait_until_ready();
        let comm = self.comm();
        // NCCL reports its own failures, and a rank that a split leaves out has no communicator.
        let bootstrap = Bootstrap::new(comm, settings, stop, true);
        if waited.is_err()
            || comm == Comm::default()
            || bootstrap.wait_until_ready() != Ok(Status::SUCCESS)
        {
            return Ok(());
        }
        let (rank, ranks) = (bootstrap.query(nccl::user_rank)?, bootstrap.query(nccl::count)?);
        // NCCL serves a lone rank with at most a copy.
        if ranks == 1 {
            return Ok(());
        }
        // By now NCCL has copied its files of settings into the environment.
        let config = self.config.overridden(|name| std::env::var(name).ok());
        // No receive is pending at a process's first communicator, so loading cannot wait for one. The set-up
        // reports a failure.
        let context = bootstrap.context().ok().filter(|it| it.gpu().check_support().is_ok());
        let shadow =
            Shadow::add(comm, config, rank, ranks, context.and_then(|it| Resident::load(it).ok()));
        // Under `always` even a first send must be served, and a non-blocking call must not wait for the peers.
        if settings.drop_in != DropIn::Auto || !config.is_blocking || config.wants_no_sms {
            shadow.set_up(&bootstrap)?;
        }
        Ok(())
    }

    /// Stores the communicator at the application's pointer. This comes last, because PyTorch uses
    /// a child communicator as soon as it sees the pointer.
    fn publish(&self, status: Status) {
        if status != Status::SUCCESS && self.comm() != Comm::default() {
            let add = || Shadow::add(self.comm(), self.config, 0, 0, None);
            Shadow::find(self.comm()).unwrap_or_else(add).fail_set_up(status);
        }
        if let Some(address) = self.output {
            // SAFETY: by NCCL's API contract, the application keeps its pointer valid until the
            // call has finished.
            unsafe { AtomicUsize::from_ptr(address as *mut usize) }
                .store(self.comm().0, Ordering::Release);
        }
    }
}

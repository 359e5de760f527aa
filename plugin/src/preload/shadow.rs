//! What Genever keeps beside each of NCCL's communicators.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use genever_collectives::tuning::Gains;
use genever_collectives::{Call, Collective, Communicator, Monitor, RawStream, Registration};
use genever_gin_abi::nccl::Status;
use genever_telemetry::{Calls, Outcome, trace};
use genever_transport::{Error, Result};
use parking_lot::{Mutex, RwLock};

use super::nccl::{self, Comm};
use crate::edge::entry;

static SHADOWS: RwLock<BTreeMap<Comm, Arc<Shadow>>> = RwLock::new(BTreeMap::new());

/// Which of the calls that can be served are.
#[derive(Debug, PartialEq, Eq)]
pub enum Policy {
    Always,
    Where(Gains),
}

/// A buffer that NCCL has been asked to make a window of.
pub struct Window {
    pub address: u64,
    pub bytes: u64,
    /// Where NCCL puts its handle.
    pub handle_at: usize,
}

pub struct Shadow {
    pub comm: Comm,
    rank: usize,
    ranks: usize,
    /// `None` if NCCL keeps every call.
    service: Option<Service>,
    failure: OnceLock<Status>,
    served: AtomicU64,
    /// Calls that went to NCCL for their type or operation, and for any other reason.
    unsupported: AtomicU64,
    declined: AtomicU64,
    passed_on: Calls,
}

struct Service {
    policy: Policy,
    /// Whether NCCL has been asked for a symmetric window.
    has_windows: AtomicBool,
    monitor: Monitor,
    communicator: Mutex<Communicator>,
    /// By NCCL's handle.
    windows: Mutex<BTreeMap<usize, Registration>>,
}

impl Service {
    fn wants(&self, call: &Call) -> bool {
        match &self.policy {
            Policy::Always => true,
            // Between windows NCCL has other kernels than those that were measured.
            Policy::Where(gains) => !self.has_windows.load(Ordering::Relaxed) && gains.covers(call),
        }
    }
}

impl Shadow {
    pub fn add(comm: Comm, rank: usize, ranks: usize, served: Option<(Communicator, Policy)>) {
        SHADOWS.write().insert(comm, Arc::new(Self::new(comm, rank, ranks, served)));
    }

    /// For a communicator whose set-up has left it out of step with its peers.
    pub fn add_failed(comm: Comm, status: Status) {
        let shadow = Self::new(comm, 0, 0, None);
        shadow.failure.get_or_init(|| status);
        SHADOWS.write().insert(comm, Arc::new(shadow));
    }

    /// The status of [`Shadow::add_failed`].
    pub fn failed_set_up(&self) -> Option<Status> {
        self.failure.get().copied().filter(|_| self.service.is_none())
    }

    fn new(comm: Comm, rank: usize, ranks: usize, served: Option<(Communicator, Policy)>) -> Self {
        let service = served.map(|(communicator, policy)| Service {
            policy,
            has_windows: AtomicBool::new(false),
            monitor: communicator.monitor(),
            communicator: Mutex::new(communicator),
            windows: Mutex::default(),
        });
        let [served, unsupported, declined] = [0; 3].map(AtomicU64::new);
        let (failure, passed_on) =
            (OnceLock::new(), Calls::new(Outcome::PassedOn, &Collective::NAMES));
        Self { comm, rank, ranks, service, failure, served, unsupported, declined, passed_on }
    }

    /// `None` also when NCCL calls itself, which is none of our business.
    pub fn find(comm: Comm) -> Option<Arc<Self>> {
        if nccl::is_reentering() { None } else { SHADOWS.read().get(&comm).cloned() }
    }

    pub fn remove(comm: Comm) -> Option<Arc<Self>> {
        SHADOWS.write().remove(&comm)
    }

    /// Decides on a call and counts it. `None` stands for a type or an operation that Genever lacks. A
    /// call with bad arguments goes to NCCL, which refuses it in its own words.
    pub fn accept(&self, call: Option<Call>) -> Option<Call> {
        let wanted = |call: &Call| {
            self.service.as_ref().is_some_and(|service| service.wants(call))
                && call.check(self.rank, self.ranks).is_ok()
        };
        let accepted = call.filter(wanted);
        let counter = match (call, accepted) {
            (None, _) => &self.unsupported,
            (_, None) => &self.declined,
            _ => &self.served,
        };
        counter.fetch_add(1, Ordering::Relaxed);
        accepted
    }

    /// Counts a call that goes to NCCL. Its place on the timeline ends when the result is dropped.
    pub fn pass_on(&self, call: &Call) -> trace::Span {
        let size = call.size(self.ranks);
        self.passed_on.count(call.collective as usize, size);
        trace::span("collective passed on to NCCL", Some(size))
    }

    /// # Safety
    /// NCCL's terms for the call, which [`Shadow::accept`] must have returned.
    pub unsafe fn launch(&self, call: &Call, stream: RawStream) -> Result<()> {
        let service = self
            .service
            .as_ref()
            .ok_or_else(|| Error::Internal("a call was not accepted".to_owned()))?;
        // SAFETY: passed on to the caller.
        unsafe { service.communicator.lock().enqueue(call, stream) }
    }

    /// The asynchronous error, which is logged once. Never waits.
    pub fn state(&self) -> Status {
        if let Some(Err(error)) = self.service.as_ref().map(|service| service.monitor.check()) {
            self.failure.get_or_init(|| entry("a collective", || Err(error)));
        }
        self.failure.get().copied().unwrap_or(Status::SUCCESS)
    }

    pub fn abort(&self) {
        self.service.iter().for_each(|service| service.monitor.abort());
    }

    /// Registers what NCCL has made a window of on every rank. Any other buffer is staged.
    pub fn register(&self, window: &Window) {
        let Some(service) = &self.service else { return };
        service.has_windows.store(true, Ordering::Relaxed);
        if service.policy != Policy::Always {
            return;
        }
        // SAFETY: the registering call has not returned, and NCCL writes no handle once it has finished.
        let handle = unsafe {
            let finished = nccl::state(self.comm) == Ok(Status::SUCCESS);
            if finished { *(window.handle_at as *const usize) } else { 0 }
        };
        // Without a handle, nothing would tell us when the memory goes.
        let made = if handle == 0 {
            Err(Error::Usage("NCCL has not made a window".to_owned()))
        } else {
            Ok(())
        };
        let mut communicator = service.communicator.lock();
        let registered =
            communicator.group().agree("following NCCL's window", made).and_then(|()| {
                // SAFETY: NCCL's terms: the memory stays until it is deregistered.
                unsafe { communicator.register(window.address, window.bytes) }
            });
        let (rank, bytes) = (self.rank, window.bytes);
        match registered {
            Ok(registration) => {
                service.windows.lock().insert(handle, registration);
                tracing::info!(
                    "rank {rank}: collectives in a window of {bytes} bytes skip the staging copies"
                );
            }
            Err(error) => tracing::info!(
                "rank {rank}: collectives in a buffer of {bytes} bytes are staged: {error}"
            ),
        }
    }

    pub fn deregister(&self, handle: usize) {
        let Some(service) = &self.service else { return };
        if let Some(registration) = service.windows.lock().remove(&handle) {
            // The window is gone even so, and the fault is for `ncclCommGetAsyncError` to report.
            let _ = service.communicator.lock().deregister(registration);
        }
    }
}

impl Drop for Shadow {
    fn drop(&mut self) {
        if self.failed_set_up().is_some() {
            return;
        }
        let [served, unsupported, declined] =
            [&mut self.served, &mut self.unsupported, &mut self.declined]
                .map(|count| *count.get_mut());
        tracing::info!(
            "rank {} of {} served {served} collectives and passed {} to NCCL, {unsupported} for their type or operation",
            self.rank,
            self.ranks,
            unsupported + declined
        );
    }
}

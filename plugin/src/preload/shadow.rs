//! The shadow: the state that Genever keeps for each of NCCL's communicators.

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

/// The span of a log line about `comm`. It names the communicator by its `ncclComm_t`, as NCCL's log does.
///
/// Enter it only around the line itself: the transport's lines have spans of their own.
pub fn log_span(comm: Comm, rank: usize) -> tracing::Span {
    tracing::info_span!("drop_in", comm = format_args!("{:#x}", comm.0), rank)
}

/// Which calls Genever serves, among those that it supports.
#[derive(Debug, PartialEq, Eq)]
pub enum Policy {
    Always,
    Where(Gains),
}

/// A buffer that NCCL has been asked to make a window of.
pub struct Window {
    pub address: u64,
    pub bytes: u64,
    /// The address at which NCCL stores the window's handle.
    pub handle_at: usize,
}

/// Genever's state for one of NCCL's communicators.
pub struct Shadow {
    pub comm: Comm,
    rank: usize,
    ranks: usize,
    /// `None` if every call is passed on to NCCL.
    service: Option<Service>,
    failure: OnceLock<Status>,
    served: AtomicU64,
    /// Calls that were passed on because Genever lacks their type or operation.
    unsupported: AtomicU64,
    /// Calls that were passed on for any other reason.
    declined: AtomicU64,
    passed_on: Calls,
}

struct Service {
    policy: Policy,
    /// Whether NCCL has been asked for a symmetric window.
    has_windows: AtomicBool,
    monitor: Monitor,
    communicator: Mutex<Communicator>,
    /// The registered windows, by NCCL's handle.
    windows: Mutex<BTreeMap<usize, Registration>>,
}

impl Service {
    fn wants(&self, call: &Call) -> bool {
        match &self.policy {
            Policy::Always => true,
            // On windows, NCCL runs other kernels than those that the tuning table measured.
            Policy::Where(gains) => !self.has_windows.load(Ordering::Relaxed) && gains.covers(call),
        }
    }
}

impl Shadow {
    pub fn add(comm: Comm, rank: usize, ranks: usize, served: Option<(Communicator, Policy)>) {
        SHADOWS.write().insert(comm, Arc::new(Self::new(comm, rank, ranks, served)));
    }

    /// Adds a shadow that fails every collective with `status`. It is for a communicator whose
    /// set-up failed during an `ncclAllGather`, which leaves it out of step with its peers.
    pub fn add_failed(comm: Comm, status: Status) {
        let shadow = Self::new(comm, 0, 0, None);
        shadow.failure.get_or_init(|| status);
        SHADOWS.write().insert(comm, Arc::new(shadow));
    }

    /// Returns the status that [`Shadow::add_failed`] was given, if it created this shadow.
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
        let failure = OnceLock::new();
        let passed_on = Calls::new(Outcome::PassedOn, &Collective::NAMES);
        Self { comm, rank, ranks, service, failure, served, unsupported, declined, passed_on }
    }

    /// Returns the shadow of `comm`. It returns `None` inside a call from NCCL to itself, which is
    /// not intercepted.
    pub fn find(comm: Comm) -> Option<Arc<Self>> {
        if nccl::is_reentering() { None } else { SHADOWS.read().get(&comm).cloned() }
    }

    pub fn remove(comm: Comm) -> Option<Arc<Self>> {
        SHADOWS.write().remove(&comm)
    }

    /// Counts a call, and returns it if Genever will serve it. Pass `None` for a type or an
    /// operation that Genever lacks. A call with bad arguments is passed on, so that NCCL reports
    /// its own error.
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

    /// Counts a call that goes to NCCL. Its span in the trace ends when the result is dropped.
    pub fn pass_on(&self, call: &Call) -> trace::Span {
        let size = call.size(self.ranks);
        self.passed_on.count(call.collective as usize, size);
        trace::span("collective passed on to NCCL", Some(size))
    }

    /// # Safety
    /// The caller must follow NCCL's API contract for the call, which [`Shadow::accept`] must have
    /// returned.
    pub unsafe fn launch(&self, call: &Call, stream: RawStream) -> Result<()> {
        let service = self
            .service
            .as_ref()
            .ok_or_else(|| Error::Internal("a call was not accepted".to_owned()))?;
        // SAFETY: passed on to the caller.
        unsafe { service.communicator.lock().enqueue(call, stream) }
    }

    /// Returns the communicator's asynchronous error, and logs it the first time. It never waits.
    pub fn state(&self) -> Status {
        if let Some(Err(error)) = self.service.as_ref().map(|service| service.monitor.check()) {
            self.failure.get_or_init(|| entry("a collective", || Err(error)));
        }
        self.failure.get().copied().unwrap_or(Status::SUCCESS)
    }

    pub fn abort(&self) {
        if let Some(service) = &self.service {
            service.monitor.abort();
        }
    }

    /// Registers a buffer with Genever, if NCCL has made a window of it on every rank. Otherwise,
    /// collectives on the buffer are staged.
    pub fn register(&self, window: &Window) {
        let Some(service) = &self.service else { return };
        service.has_windows.store(true, Ordering::Relaxed);
        if service.policy != Policy::Always {
            return;
        }
        // SAFETY: the registering call has not returned, and NCCL writes no handle once it has finished.
        let handle = unsafe {
            let is_ready = nccl::state(self.comm) == Ok(Status::SUCCESS);
            if is_ready { *(window.handle_at as *const usize) } else { 0 }
        };
        // Without a handle, nothing would tell us when the memory is deregistered.
        let has_window = if handle == 0 {
            Err(Error::Usage("NCCL has not made a window".to_owned()))
        } else {
            Ok(())
        };
        let mut communicator = service.communicator.lock();
        let registered =
            communicator.group().agree("following NCCL's window", has_window).and_then(|()| {
                // SAFETY: by NCCL's API contract, the memory stays until it is deregistered.
                unsafe { communicator.register(window.address, window.bytes) }
            });
        let bytes = window.bytes;
        let _span = log_span(self.comm, self.rank).entered();
        match registered {
            Ok(registration) => {
                service.windows.lock().insert(handle, registration);
                tracing::info!("collectives in a window of {bytes} bytes skip the staging copies");
            }
            Err(error) => {
                tracing::info!("collectives in a buffer of {bytes} bytes are staged: {error}")
            }
        }
    }

    pub fn deregister(&self, handle: usize) {
        let Some(service) = &self.service else { return };
        if let Some(registration) = service.windows.lock().remove(&handle) {
            // The window is removed even after an error, which `ncclCommGetAsyncError` will report.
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

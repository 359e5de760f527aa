//! The shadow: the state that Genever keeps for each of NCCL's communicators.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use genever_collectives::{RawStream, Request};
use genever_gin_abi::nccl::Status;
use genever_kernels::Resident;
use genever_telemetry::{Calls, Outcome, Watch, show_verdict, trace};
use genever_transport::{Error, Result};
use parking_lot::RwLock;

use super::bootstrap::Bootstrap;
use super::config::Config;
use super::decide::Decision;
use super::nccl::{self, Comm, IN_PROGRESS};
use super::service::{Policy, Service};
use crate::edge::entry;

static SHADOWS: RwLock<BTreeMap<Comm, Arc<Shadow>>> = RwLock::new(BTreeMap::new());

/// The span of a log line about `comm`. It names the communicator by its `ncclComm_t`, as NCCL's log does.
///
/// Enter it only around the line itself: the transport's lines have spans of their own.
pub fn log_span(comm: Comm, rank: usize) -> tracing::Span {
    tracing::info_span!("drop_in", comm = format_args!("{:#x}", comm.0), rank)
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
    pub config: Config,
    rank: usize,
    ranks: usize,
    /// Of its set-up. Without a service, every call is passed on to NCCL.
    outcome: OnceLock<(Option<Service>, Watch)>,
    /// Whether NCCL has been asked for a symmetric window.
    has_windows: AtomicBool,
    failure: OnceLock<Status>,
    served: AtomicU64,
    /// Calls that were passed on because Genever lacks their type or operation.
    unsupported: AtomicU64,
    /// Calls that were passed on for any other reason.
    declined: AtomicU64,
    passed_on: Calls,
    _resident: Option<Resident>,
}

impl Shadow {
    /// Adds a shadow that passes every call on, until it is [set up](Shadow::set_up).
    pub fn add(
        comm: Comm,
        config: Config,
        rank: usize,
        ranks: usize,
        resident: Option<Resident>,
    ) -> Arc<Self> {
        let [served, unsupported, declined] = [0; 3].map(AtomicU64::new);
        let shadow = Arc::new(Self {
            comm,
            config,
            rank,
            ranks,
            outcome: OnceLock::new(),
            has_windows: AtomicBool::new(false),
            failure: OnceLock::new(),
            served,
            unsupported,
            declined,
            passed_on: Calls::new(Outcome::PassedOn, &Request::NAMES),
            _resident: resident,
        });
        SHADOWS.write().insert(comm, shadow.clone());
        shadow
    }

    /// Decides what is served. Every rank must call this.
    pub fn set_up(&self, bootstrap: &Bootstrap) -> Result<()> {
        let Decision { service, sentence } =
            Decision::make(bootstrap, self.rank, self.ranks, self.config)?;
        log_span(self.comm, self.rank)
            .in_scope(|| tracing::info!(ranks = self.ranks, "{sentence}"));
        let verdict = show_verdict(format!("{} ranks: {sentence}", self.ranks));
        self.outcome.get_or_init(|| (service, verdict));
        Ok(())
    }

    /// Returns true if its next collective must set it up first. With windows, `auto` would serve nothing.
    pub fn awaits_set_up(&self) -> bool {
        self.outcome.get().is_none() && !self.has_windows.load(Ordering::Relaxed)
    }

    /// Fails every later call with `status`. A set-up that has failed during a call to NCCL leaves the communicator
    /// out of step with its peers.
    pub fn fail_set_up(&self, status: Status) {
        self.failure.get_or_init(|| status);
    }

    /// Returns the status that [`Shadow::fail_set_up`] was given.
    pub fn failed_set_up(&self) -> Option<Status> {
        self.failure.get().copied().filter(|_| self.outcome.get().is_none())
    }

    /// Returns the shadow of `comm`. It returns `None` inside a call from NCCL to itself, which is
    /// not intercepted.
    pub fn find(comm: Comm) -> Option<Arc<Self>> {
        if nccl::is_reentering() { None } else { SHADOWS.read().get(&comm).cloned() }
    }

    pub fn remove(comm: Comm) -> Option<Arc<Self>> {
        SHADOWS.write().remove(&comm)
    }

    pub fn serves_any(&self) -> bool {
        self.serving().is_some()
    }

    fn serving(&self) -> Option<&Service> {
        self.outcome.get()?.0.as_ref()
    }

    fn service(&self) -> Result<&Service> {
        self.serving().ok_or_else(|| Error::Internal("a call was not accepted".to_owned()))
    }

    /// Counts a call, and returns true if Genever will serve it. A call with bad arguments is passed on, so that
    /// NCCL reports its own error.
    pub fn accept(&self, request: &Request, is_supported: bool) -> bool {
        let is_accepted = is_supported
            && self.serving().is_some_and(|service| {
                service.wants(request, self.has_windows.load(Ordering::Relaxed))
            })
            && request.check(self.rank, self.ranks).is_ok();
        let counter = match (is_supported, is_accepted) {
            (false, _) => &self.unsupported,
            (_, false) => &self.declined,
            _ => &self.served,
        };
        counter.fetch_add(1, Ordering::Relaxed);
        is_accepted
    }

    /// Counts a call that goes to NCCL. Its span in the trace ends when the result is dropped.
    pub fn count_passed_on(&self, request: &Request) -> trace::Span {
        let size = request.size(self.ranks);
        self.passed_on.count(request.kind(), size);
        trace::span("collective passed on to NCCL", Some(size))
    }

    /// Launches accepted requests. If NCCL has a share in their group, [`Shadow::join`] must follow its launch.
    ///
    /// # Safety
    /// Here and below: the caller must follow NCCL's API contract for the calls.
    pub unsafe fn launch(
        &self,
        requests: &[Request],
        streams: &[RawStream],
        is_shared: bool,
    ) -> Result<()> {
        let service = self.service()?;
        service.join_late()?;
        let mut communicator = service.communicator.lock();
        // SAFETY: passed on to the caller.
        unsafe {
            match is_shared {
                true => communicator.enqueue_shared_group(requests, streams),
                false => communicator.enqueue_group(requests, streams),
            }
        }
    }

    /// Makes `streams`, and all later calls, wait for both shares of a group. `status` is that of NCCL's call.
    pub unsafe fn join(&self, streams: &[RawStream], status: Option<Status>) -> Result<()> {
        let service = self.service()?;
        service.unjoined.lock().extend(streams);
        if status == Some(IN_PROGRESS) && !self.config.is_blocking {
            Ok(())
        } else {
            service.join_late()
        }
    }

    /// Calls `real`, which has NCCL launch on `stream`, in the order of this communicator's calls.
    pub unsafe fn in_order(
        &self,
        stream: RawStream,
        real: impl FnOnce() -> Result<Status>,
    ) -> Result<Status> {
        let service = self.service()?;
        service.join_late()?;
        // SAFETY: passed on to the caller.
        let status = unsafe { service.communicator.lock().in_order(stream, real)?? };
        if status == IN_PROGRESS {
            service.unjoined.lock().push(stream);
        }
        Ok(status)
    }

    /// Waits for the kernels. A non-blocking communicator returns `ncclInProgress` instead, until they have ended.
    pub fn finalize(&self) -> Result<Option<Status>> {
        let Some(service) = self.serving() else { return Ok(None) };
        let communicator = service.communicator.lock();
        if self.config.is_blocking || communicator.is_idle()? {
            // A failure is the communicator's state, and does not keep it from being finalized.
            let _ = communicator.wait();
            return Ok(None);
        }
        service.is_finalizing.store(true, Ordering::Relaxed);
        Ok(Some(IN_PROGRESS))
    }

    /// Returns the communicator's state, and logs an error the first time. `of_nccl` returns NCCL's. It never waits
    /// for a kernel.
    pub fn state(&self, of_nccl: impl FnOnce() -> Result<Status>) -> Result<Status> {
        // This is read first, so that NCCL's state is not older than the call that has left the streams.
        let is_unjoined =
            self.serving().is_some_and(|it| it.unjoined.try_lock().is_none_or(|it| !it.is_empty()));
        let state = of_nccl()?;
        if state != Status::SUCCESS {
            return Ok(state);
        }
        if let Some(service) = self.serving() {
            if is_unjoined && !self.config.is_blocking {
                service.join_late()?;
            }
            if let Err(error) = service.monitor.check() {
                self.failure.get_or_init(|| entry("a collective", || Err(error)));
            } else if service.is_finalizing.load(Ordering::Relaxed)
                && !service.communicator.lock().is_idle()?
            {
                return Ok(IN_PROGRESS);
            }
        }
        Ok(self.failure.get().copied().unwrap_or(Status::SUCCESS))
    }

    pub fn abort(&self) {
        if let Some(service) = self.serving() {
            service.monitor.abort();
        }
    }

    /// Registers a buffer with Genever, if NCCL has made a window of it on every rank. Otherwise,
    /// collectives on the buffer are staged.
    pub fn register(&self, window: &Window) {
        self.has_windows.store(true, Ordering::Relaxed);
        let Some(service) = self.serving() else { return };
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
        let Some(service) = self.serving() else { return };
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

//! Queues for an application's own kernels, which use `genever.cuh`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use genever_kernels::channel::{ABORTED, BARRIER_SIGNALS, Failure, Handle as DeviceHandle};

use super::{Group, Queues};
use crate::error::{Error, Result};
use crate::memory::{Buffer, MemoryKind};
use crate::queue::{Connecting, Peers, QueueOptions, RingMemory, Writers};

/// What an [`Endpoint`] has.
#[derive(Clone, Copy, Debug)]
pub struct EndpointOptions {
    /// Contexts, each with a queue to every rank and a barrier.
    pub contexts: usize,
    /// Signals in each context.
    pub signals: usize,
    /// How long a kernel's wait may take. `None` takes `GENEVER_TIMEOUT`.
    pub timeout: Option<Duration>,
}

impl Default for EndpointOptions {
    fn default() -> Self {
        Self { contexts: 1, signals: 0, timeout: None }
    }
}

/// Queues for kernels that use `genever.cuh`, and the status that their waits leave.
#[derive(Debug)]
pub struct Endpoint {
    queues: Queues,
    status: Buffer,
    handle: DeviceHandle,
    /// Whether kernels reach some peer only through the queues, and not by storing to its memory.
    uses_queues: bool,
    rings: RingMemory,
}

impl Endpoint {
    /// Creates the queues. Every rank of the group must call this, with the same counts.
    pub fn new(group: &Group, options: &EndpointOptions) -> Result<Self> {
        Self::create(group, options, &Peers::All, RingMemory::Gpu, true)
    }

    /// As [`Endpoint::new`], for kernels in which each signal has one sender, which uses one context for it.
    /// The CPU can then add to their signals exactly, and so serve the queues when the engine kernel cannot start.
    pub fn with_sole_senders(group: &Group, options: &EndpointOptions) -> Result<Self> {
        Self::with_sole_senders_to(group, options, &Peers::All, RingMemory::Gpu)
    }

    /// As [`Endpoint::with_sole_senders`], with queues to `peers` only, whose rings lie in `rings`.
    pub fn with_sole_senders_to(
        group: &Group,
        options: &EndpointOptions,
        peers: &Peers,
        rings: RingMemory,
    ) -> Result<Self> {
        Self::create(group, options, peers, rings, false)
    }

    fn create(
        group: &Group,
        options: &EndpointOptions,
        peers: &Peers,
        rings: RingMemory,
        shares_signals: bool,
    ) -> Result<Self> {
        let status = match group.space().kind() {
            MemoryKind::Gpu => group.space().allocate_pinned(size_of::<u64>()),
            MemoryKind::Host => Err(Error::Usage(
                "the device API needs a GPU, and this rank has none or GENEVER_MEMORY=host"
                    .to_owned(),
            )),
        };
        let status = group.agree("creating an endpoint", status)?;
        let EndpointOptions { contexts, signals, timeout } = *options;
        let all_signals = signals.saturating_add(BARRIER_SIGNALS);
        let queues = Queues::for_writers(
            group,
            &QueueOptions { contexts, signals: all_signals, ..Default::default() },
            peers,
            Writers::Header { shares_signals, rings },
            Connecting::AtOnce,
        )?;
        let timeout = timeout.unwrap_or(group.settings().timeout);
        let handle = DeviceHandle {
            queues: queues.device_handle(),
            status: status.address(),
            timeout_ns: timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            contexts: contexts as u32,
            signals: signals as u32,
            rank: group.rank() as u32,
            ranks: group.ranks() as u32,
        };
        let has_remote =
            |&peer: &usize| peer != group.rank() && !group.0.ranks.peers[peer].is_direct();
        let uses_queues = queues.peers().iter().any(has_remote);
        Ok(Self { queues, status, handle, uses_queues, rings })
    }

    /// Has the engine kernel launched now if some peer can be reached only through it, or for pinned rings wakes
    /// the dispatcher. Call this before launching a kernel that will put to all peers, which then does not wait.
    pub fn prepare(&self) {
        if self.uses_queues {
            self.queues.group.0.backend.prepare(self.rings);
        }
    }

    /// What kernels receive. It is valid as long as the endpoint.
    pub fn device_handle(&self) -> DeviceHandle {
        self.handle
    }

    fn status(&self) -> &AtomicU64 {
        // SAFETY: the buffer is one aligned word of host memory, which kernels access atomically.
        unsafe { &*(self.status.address() as *const AtomicU64) }
    }

    /// Ends every wait of every kernel, now and later.
    pub fn abort(&self) {
        // An earlier failure ends them as well, and says more.
        let ended =
            self.status().compare_exchange(0, ABORTED, Ordering::Relaxed, Ordering::Relaxed);
        if ended.is_ok() {
            genever_telemetry::report_abort(self.queues.group.0.ranks.member.group);
        }
    }

    /// Waits until the kernels that use this endpoint have ended. After a fault it ends their waits.
    pub fn supervise(&self, mut have_ended: impl FnMut() -> Result<bool>) -> Result<()> {
        while !have_ended()? {
            if self.check().is_err() {
                self.abort();
            }
            std::thread::yield_now();
        }
        self.check()
    }

    /// The first fault of the queues or their group, or else why a kernel gave up.
    pub fn check(&self) -> Result<()> {
        self.queues.check()?;
        let Some(failure) = Failure::of_status(self.status().load(Ordering::Relaxed)) else {
            return Ok(());
        };
        let kind = if failure.is_misuse() { Error::Usage } else { Error::Remote };
        Err(kind(format!("rank {}: {failure}", self.handle.rank)))
    }
}

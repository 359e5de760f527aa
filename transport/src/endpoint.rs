//! What an application's own kernels stand on: queues for `genever.cuh`, and memory for windows.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use genever_kernels::channel::{ABORTED, BARRIER_SIGNALS, Failure, Handle as DeviceHandle};
use genever_kernels::engine::DIRECT;

use crate::mlx5::Writers;
use crate::{
    Buffer, Error, Group, Handle, Listener, MemoryKind, Peers, QueueOptions, Queues, Result,
    Settings, Space, Window, devices,
};

impl Group {
    /// Connects as `rank`. `all_gather` must return every rank's bytes, one after the other, by any
    /// means that the application has. Gives up when `aborted` returns true.
    pub fn join(
        rank: usize,
        space: &Space,
        settings: &Settings,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let listener = devices(settings).and_then(|all| Listener::new(&all[rank % all.len()]));
        // A rank that cannot listen still takes part, so that the others do not wait for it.
        let mine = listener.as_ref().map_or([0; _], |listener| listener.handle().to_bytes());
        let all = all_gather(&mine)?;
        let listener = listener?;
        let read = |(rank, bytes): (usize, &[u8])| {
            if bytes.iter().all(|&byte| byte == 0) {
                return Err(Error::Remote(format!("rank {rank} could not start to listen")));
            }
            Handle::from_bytes(bytes)
        };
        let handles = all.chunks(mine.len()).enumerate().map(read).collect::<Result<Vec<_>>>()?;
        Self::connect(listener, &handles, rank, space, settings, aborted)
    }

    /// Allocates `length` zeroed bytes and registers them, with strict ordering, so that any word can
    /// serve as a signal. Every rank must call this.
    pub fn allocate_window(&self, length: usize) -> Result<OwnedWindow> {
        let memory = self.agree("allocating a window", self.space().allocate(length))?;
        // SAFETY: the memory is dropped after the window.
        let window =
            unsafe { self.register_with(memory.address(), length as u64, memory.kind(), true)? };
        Ok(OwnedWindow { window, memory })
    }
}

/// A window with its memory.
#[derive(Debug)]
pub struct OwnedWindow {
    /// First, so that peers lose access before the memory is freed.
    window: Window,
    memory: Buffer,
}

impl OwnedWindow {
    /// The registration.
    pub fn window(&self) -> &Window {
        &self.window
    }

    /// This rank's part.
    pub fn memory(&self) -> &Buffer {
        &self.memory
    }
}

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
    needs_engine: bool,
}

impl Endpoint {
    /// Creates the queues. Every rank of the group must call this, with the same counts.
    pub fn new(group: &Group, options: &EndpointOptions) -> Result<Self> {
        Self::create(group, options, true)
    }

    /// The same, for kernels in which each signal has one sender, which uses one context for it. The CPU can
    /// then add to their signals exactly, and so serve the queues when the engine kernel cannot start.
    pub fn with_sole_senders(group: &Group, options: &EndpointOptions) -> Result<Self> {
        Self::create(group, options, false)
    }

    fn create(group: &Group, options: &EndpointOptions, shares_signals: bool) -> Result<Self> {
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
            &Peers::All,
            Writers::Header { shares_signals },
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
        let is_direct = |peer| group.engine_flags(Some(peer)) & DIRECT == DIRECT;
        let needs_engine = group.card_fabric().is_none() && !(0..group.ranks()).all(is_direct);
        Ok(Self { queues, status, handle, needs_engine })
    }

    /// Has the engine kernel launched now if some peer can be reached only through it. Call this before
    /// launching a kernel that will put to all peers, which then does not wait for that launch.
    pub fn prepare(&self) {
        if self.needs_engine {
            self.queues.group().engine().prepare();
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
            genever_telemetry::report_abort(self.queues.group().id());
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

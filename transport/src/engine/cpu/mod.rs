//! The CPU in the engine kernel's place, for when that cannot start.
//!
//! It does the kernel's two jobs through the copy engines: it relays the queues' WQEs to the dispatcher and
//! completes them, and it executes the host's commands. It runs as the kernel does, for a while at a time.
//! Between runs all state is where the kernel keeps it, so either can go on from the other.
//!
//! Only one of them runs. The CPU sets `cpu_serves` and then looks for a kernel; a kernel announces its
//! start and then waits for `cpu_serves` to be zero.

mod commands;
mod relay;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::time::{Duration, Instant};

use commands::Commands;
pub(super) use commands::{CommandKind, CommandKinds};
use genever_kernels::engine::Control;
use genever_kernels::{Context, CopyEngines, SCRATCH_BYTES};
use parking_lot::{Mutex, MutexGuard};
use relay::Relay;

use super::gates::Gates;
use crate::engine::queue_set::{QueueStates, Rings};
use crate::error::Result;
use crate::memory::{Buffer, Space};

/// How long a run goes on without work.
const LINGER: Duration = Duration::from_millis(1);
/// The queues' state in GPU memory, which those who drain or watch them read, is at most this old.
const LIFETIME: Duration = Duration::from_millis(50);

/// Serves the queues through the copy engines. All its memory is allocated ahead, since the
/// application may block allocation when it is needed.
#[derive(Debug)]
pub(super) struct CpuService {
    work: Mutex<(Relay, Commands)>,
    /// Set by a thread that waits for `work`, to end the current run.
    is_wanted: AtomicBool,
    /// How many sets of queues have kernels that add to peers' memory by themselves. No gate stops those.
    direct_adders: AtomicUsize,
    runs: AtomicU64,
    pub kinds: CommandKinds,
    gpu_scratch: Buffer,
    pinned_scratch: Buffer,
}

impl CpuService {
    pub fn new(space: &Space) -> Result<Self> {
        Ok(Self {
            work: Mutex::new((Relay::default(), Commands::new(space)?)),
            is_wanted: AtomicBool::new(false),
            direct_adders: AtomicUsize::new(0),
            runs: AtomicU64::new(0),
            kinds: CommandKinds::default(),
            gpu_scratch: space.allocate_private(SCRATCH_BYTES)?,
            pinned_scratch: space.allocate_pinned(SCRATCH_BYTES)?,
        })
    }

    /// # Safety
    /// The result must not outlive `self`.
    pub unsafe fn open(&self, context: &Arc<Context>) -> Result<CopyEngines> {
        let (gpu, pinned) = (self.gpu_scratch.address(), self.pinned_scratch.address());
        // SAFETY: both buffers have the size, and the caller keeps them.
        Ok(unsafe { CopyEngines::new(context, gpu, pinned)? })
    }

    fn between_runs(&self) -> MutexGuard<'_, (Relay, Commands)> {
        self.is_wanted.store(true, Ordering::Relaxed);
        self.work.lock()
    }

    pub fn add_queues(&self, space: &Space, rings: &Rings) -> Result<()> {
        let set = relay::Set::new(space, rings)?;
        let mut work = self.between_runs();
        self.direct_adders.fetch_add(rings.states.adds_directly.into(), Ordering::Relaxed);
        work.0.add(set);
        Ok(())
    }

    /// When this returns, the CPU no longer touches the set's memory.
    pub fn remove_queues(&self, states: &Arc<QueueStates>) {
        if self.between_runs().0.remove(states) {
            self.direct_adders.fetch_sub(states.adds_directly.into(), Ordering::Relaxed);
        }
    }

    /// Whether the CPU's adds would be exact.
    pub fn may_serve(&self) -> bool {
        self.direct_adders.load(Ordering::Relaxed) == 0
    }

    /// How many runs have started.
    pub fn runs(&self) -> u64 {
        self.runs.load(Ordering::Acquire)
    }

    /// Serves until there is no work or `must_end`, which is asked before each pass and must say whether a
    /// kernel has started. Leaves the doorbell clear only if no work is left.
    pub fn run(
        &self,
        copies: &mut CopyEngines,
        control: &Control,
        gates: &Gates,
        must_end: impl Fn() -> bool,
    ) -> Result<()> {
        let mut work = self.work.lock();
        let (relay, commands) = &mut *work;
        control.cpu_serves.store(1, Ordering::SeqCst);
        // Whoever sees this count and then finds `cpu_serves` clear knows that the run has ended.
        self.runs.fetch_add(1, Ordering::AcqRel);
        fence(Ordering::SeqCst);
        relay.begin();
        let (start, mut last_work) = (Instant::now(), Instant::now());
        let is_idle = loop {
            let is_wanted = self.is_wanted.swap(false, Ordering::Relaxed);
            if must_end() || is_wanted || !self.may_serve() || start.elapsed() > LIFETIME {
                break false;
            }
            // Commands come first, since a kernel is most likely waiting for one of them.
            if commands.serve(copies, control, &self.kinds, gates)?
                || relay.pass(copies, control)?
            {
                last_work = Instant::now();
            } else if last_work.elapsed() > LINGER {
                break true;
            } else {
                std::thread::yield_now();
            }
        };
        relay.end(copies)?;
        // The host does not ring while the CPU serves. This pairs with the fence in `KernelLauncher::ring`.
        control.cpu_serves.store(0, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        if !is_idle || relay.has_news() || Commands::are_waiting(control) {
            control.doorbell.store(1, Ordering::Release);
        }
        MutexGuard::unlock_fair(work);
        Ok(())
    }
}

//! Launching the engine kernel whenever the GPU's queues have work.
//!
//! The engine kernel is launched in the application's context, where it shares the GPU with the
//! application's kernels. But while one of those waits for a signal, the kernel may be unable to start:
//! they may hold every SM, `cudaFree` and lazy kernel loads stop every launch, and a launch can queue behind
//! a kernel that cannot start. So the thread that launches may get stuck, and a second one then rescues
//! the work.

mod launches;
mod rescue;
mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::time::{Duration, Instant};

use genever_kernels::engine::{
    AtomicCommand, BOARD_BYTES, COMMAND_RINGS, COMMANDS_PER_RING, Control,
};
use genever_kernels::{Context, GPU_MEMORY, MappedRegister, PINNED_MEMORY};
use launches::Launches;
use parking_lot::Mutex;
use status::Clocks;
pub(super) use status::LaunchStatus;

use super::cpu::CpuService;
use super::gates::Gates;
use crate::error::{Fault, Result};
use crate::memory::{Buffer, Space};
use crate::runtime::{Poller, Thread};
use crate::settings::Linger;

/// The two contexts, and the threads that call them.
const PRIMARY: usize = 0;
const PRIVATE: usize = 1;
/// How long a launch may stay unstarted before the work is rescued.
const LAUNCH_TIMEOUT: Duration = Duration::from_micros(100);
/// The longer wait before the first rescue, which creates a context. That takes most of a second, and memory.
const FIRST_LAUNCH_TIMEOUT: Duration = Duration::from_millis(50);

/// For each slot of the command rings, the rest of its command if that is an atomic.
type AtomicCommands = [[AtomicCommand; COMMANDS_PER_RING]; COMMAND_RINGS];

/// Makes sure that a kernel or the CPU serves the queues whenever their doorbell is set.
#[derive(Debug)]
pub(super) struct KernelLauncher {
    /// Dropped first, because the threads wait for their kernels, which use the shared memory.
    threads: [Thread; 2],
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    control: Buffer,
    atomics: Buffer,
    board: Buffer,
    /// This engine's gate as kernels reach it. It is dropped before `gates`, which owns its page.
    gate: MappedRegister,
    gates: Gates,
    cpu: CpuService,
    linger: Linger,
    dispatcher: Arc<Poller>,
    /// How many launches in the application's context have been asked for.
    asked: AtomicU64,
    /// How many of those have been made.
    launched: AtomicU64,
    needs_rescue: AtomicBool,
    has_rescued: AtomicBool,
    observed: Mutex<Observed>,
    /// When a kernel last had a backlog.
    last_backlog: Mutex<Option<Instant>>,
    /// How often workers have been found to have made copies.
    worker_shifts: AtomicU64,
    clocks: Clocks,
    stop: AtomicBool,
}

/// What [`Shared::poll`] remembers.
#[derive(Debug)]
struct Observed {
    /// When the last launch in the application's context was asked for.
    asked: Instant,
    kernels: [Kernel; 2],
}

/// How many launches of the engine kernel have started and ended in one context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Kernel {
    started: u64,
    ended: u64,
}

impl Kernel {
    fn runs(self) -> bool {
        self.started > self.ended
    }
}

impl Shared {
    fn control(&self) -> &Control {
        // SAFETY: the buffer is zeroed, aligned host memory of that size, and holds only atomics.
        unsafe { &*(self.control.address() as *const Control) }
    }

    fn kernel(&self, index: usize) -> Kernel {
        let ended = self.control().ended[index].load(Ordering::Acquire);
        Kernel { ended, started: self.control().started[index].load(Ordering::Acquire) }
    }

    fn kernel_runs(&self) -> bool {
        self.kernel(PRIMARY).runs() || self.kernel(PRIVATE).runs()
    }

    fn cpu_serves(&self) -> bool {
        self.control().cpu_serves.load(Ordering::Acquire) != 0
    }

    fn is_rung(&self) -> bool {
        self.control().doorbell.load(Ordering::Acquire) != 0
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Acquire)
    }

    /// Whether the engine is still to be kept ready after something that happened at `time`.
    fn is_recent(&self, time: Option<Instant>) -> bool {
        time.is_some_and(|time| time.elapsed() < self.linger.thread)
    }

    /// Asks for a launch or a rescue if one is needed, and has `wake` wake the thread with that index.
    /// Never blocks. Returns whether anything serves the queues, or should.
    fn poll(&self, wake: impl Fn(usize)) -> bool {
        let Some(mut observed) = self.observed.try_lock() else {
            return self.is_rung() || self.kernel_runs() || self.cpu_serves();
        };
        let control = self.control();
        let wanted = [&control.movers_wanted, &control.workers_wanted];
        let needs_help = wanted.iter().any(|flag| flag.load(Ordering::Relaxed) != 0);
        for index in [PRIMARY, PRIVATE] {
            let kernel = self.kernel(index);
            let before = std::mem::replace(&mut observed.kernels[index], kernel);
            if kernel != before {
                self.clocks.note_kernel(index, kernel.runs());
            }
            if kernel.ended != before.ended || kernel.runs() && needs_help {
                wake(index);
            }
        }
        if observed.kernels.iter().any(|kernel| kernel.runs()) || self.cpu_serves() {
            return true;
        }
        if !self.is_rung() {
            return false;
        }
        let has_rescued = self.has_rescued.load(Ordering::Relaxed);
        let timeout = if has_rescued { LAUNCH_TIMEOUT } else { FIRST_LAUNCH_TIMEOUT };
        if self.ask_for_launch(&mut observed) {
            wake(PRIMARY);
        } else if !self.kernel_runs() && observed.asked.elapsed() > timeout {
            self.needs_rescue.store(true, Ordering::Release);
            wake(PRIVATE);
        }
        true
    }

    /// Polls the doorbell once, for a thread that spins between bursts of work.
    fn spin(&self) {
        if self.is_rung() {
            self.poll(|_| {});
        }
        std::thread::yield_now();
    }

    /// Asks for a launch in the application's context. Returns false if an earlier one has not ended.
    fn ask_for_launch(&self, observed: &mut Observed) -> bool {
        let ended = self.kernel(PRIMARY).ended;
        let is_free = self.asked.load(Ordering::Relaxed) == ended;
        if is_free {
            observed.asked = Instant::now();
            self.asked.store(ended + 1, Ordering::Release);
        }
        is_free
    }

    /// The thread that launches in the application's context.
    fn launch_on_demand(&self, mut launches: Launches) -> Result<()> {
        while !self.is_stopped() {
            if launches.count() < self.asked.load(Ordering::Acquire) {
                launches.launch(self)?;
                self.launched.store(launches.count(), Ordering::Release);
            } else if launches.is_outstanding(self) {
                launches.serve_requests(self)?;
            } else if launches.lingers(self) {
                self.spin();
            } else {
                std::thread::park();
            }
        }
        Ok(())
    }
}

impl KernelLauncher {
    /// The `dispatcher` is woken whenever something begins to serve the queues.
    pub fn new(
        space: &Space,
        context: &Arc<Context>,
        dispatcher: Arc<Poller>,
        fault: &Arc<Fault>,
    ) -> Result<Self> {
        let gates = Gates::new()?;
        let shared = Arc::new(Shared {
            control: space.allocate_pinned(size_of::<Control>())?,
            atomics: space.allocate_pinned(size_of::<AtomicCommands>())?,
            board: space.allocate_private(BOARD_BYTES)?,
            // SAFETY: the order of the fields drops it first.
            gate: unsafe { gates.map_for_kernels(context)? },
            cpu: CpuService::new(space)?,
            linger: Linger::from_environment()?,
            dispatcher,
            asked: AtomicU64::new(0),
            launched: AtomicU64::new(0),
            needs_rescue: AtomicBool::new(false),
            has_rescued: AtomicBool::new(false),
            observed: Mutex::new(Observed { asked: Instant::now(), kernels: Default::default() }),
            last_backlog: Mutex::default(),
            worker_shifts: AtomicU64::new(0),
            clocks: Clocks::default(),
            stop: AtomicBool::new(false),
            gates,
        });
        let (launches, theirs) = (Launches::new(&shared, context, PRIMARY)?, shared.clone());
        let launch = move || theirs.launch_on_demand(launches);
        let (context, theirs) = (context.clone(), shared.clone());
        let rescue = move || rescue::on_demand(&theirs, &context);
        let first = Thread::spawn("genever-launch", fault.clone(), launch)?;
        let second = Thread::spawn("genever-rescue", fault.clone(), rescue);
        let second = second.inspect_err(|_| shared.stop.store(true, Ordering::Release))?;
        Ok(Self { threads: [first, second], shared })
    }

    pub fn control(&self) -> &Control {
        self.shared.control()
    }

    pub fn atomics(&self) -> &AtomicCommands {
        // SAFETY: the buffer is zeroed, aligned host memory of that size, whose words in use are atomics.
        unsafe { &*(self.shared.atomics.address() as *const AtomicCommands) }
    }

    pub fn cpu(&self) -> &CpuService {
        &self.shared.cpu
    }

    pub fn gates(&self) -> &Gates {
        &self.shared.gates
    }

    /// Tells whatever serves the queues of work that the host has just published.
    pub fn ring(&self) {
        // Pairs with the fences that follow the kernel's clearing of the doorbell and the CPU's clearing
        // of `cpu_serves`: either they see the work, or we see the word clear.
        fence(Ordering::SeqCst);
        if !self.shared.is_rung() && !self.shared.cpu_serves() {
            self.control().doorbell.store(1, Ordering::Release);
        }
        self.poll();
    }

    /// Has the kernel launched though there is no work yet. It waits briefly for the launch, so that the
    /// caller's next one comes after it where both share a hardware queue.
    pub fn launch_ahead(&self) {
        let shared = &*self.shared;
        if shared.kernel_runs() || !shared.ask_for_launch(&mut shared.observed.lock()) {
            return;
        }
        self.threads[PRIMARY].unpark();
        let (start, asked) = (Instant::now(), shared.asked.load(Ordering::Relaxed));
        while shared.launched.load(Ordering::Acquire) < asked && start.elapsed() < LAUNCH_TIMEOUT {
            std::thread::yield_now();
        }
    }

    /// Whether a kernel is running.
    pub fn is_running(&self) -> bool {
        self.shared.kernel_runs()
    }

    pub fn status(&self) -> LaunchStatus {
        LaunchStatus(self.shared.clone())
    }

    /// Asks for a launch or a rescue if one is needed. Never blocks. Returns whether anything serves the
    /// queues, or should.
    pub fn poll(&self) -> bool {
        self.shared.poll(|index| self.threads[index].unpark())
    }
}

impl Drop for KernelLauncher {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        let [primary, private, cpu] = self.status().runs();
        tracing::info!(
            "the engine kernel was launched {primary} times, and {private} times from the private context; \
             workers joined it {} times; the CPU took its place {cpu} times",
            self.shared.worker_shifts.load(Ordering::Relaxed)
                + self.control().workers_used.load(Ordering::Relaxed)
        );
        let [gpu, pinned] =
            [&GPU_MEMORY, &PINNED_MEMORY].map(|gauge| gauge.most().div_ceil(1 << 20));
        tracing::info!(
            "the process has held at most {gpu} MiB of GPU memory and {pinned} MiB of pinned memory"
        );
    }
}

//! Keeping the engine kernel running while there is work.
//!
//! The kernel is launched in the application's context, where it shares the GPU with the
//! application's kernels. But while one of those waits for a signal, the application can block that
//! context: `cudaFree` and lazy kernel loads stop every launch, and a launch can queue behind a
//! kernel that cannot start. So each context has a thread that may get stuck, and when the first
//! launch stays unstarted the second thread launches the same kernel from a private context. That
//! one takes turns with the application on the GPU, which is slow but always moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::time::{Duration, Instant};

use genever_kernels::engine::{BOARD_BYTES, Control, Launcher};
use genever_kernels::{Context, GPU_MEMORY, PINNED_MEMORY};
use genever_telemetry::trace::{self, Moment};
use parking_lot::Mutex;

use crate::error::{Fault, Result};
use crate::memory::{Buffer, Space};
use crate::settings::Linger;
use crate::threads::{Poller, Thread};

const PRIMARY: usize = 0;
const PRIVATE: usize = 1;
/// How long a launch may stay unstarted before the private context takes over.
const PATIENCE: Duration = Duration::from_millis(2);
/// The same before that context exists, since creating it takes time and about 500 MiB.
const FIRST_PATIENCE: Duration = Duration::from_millis(50);
/// How often a launcher asks whether its context is still sound while a kernel is out.
const HEALTH_POLL: Duration = Duration::from_millis(100);

/// Launches the engine kernel when its doorbell is set.
#[derive(Debug)]
pub(super) struct Keeper {
    /// First: the threads wait for their kernels, which use the shared memory.
    launchers: [Thread; 2],
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Times {
    /// Of the last launch in the application's context.
    asked: Instant,
    /// How many of those launches the launching thread knows to have ended.
    ended: u64,
    /// For the trace: when the running kernel was first seen, and which it is.
    running: Option<(Moment, [u64; 2])>,
}

impl Times {
    /// Shows the kernels' runs. `running` numbers the launch that runs in each context, or is 0.
    fn trace(&mut self, running: [u64; 2]) {
        if let Some((start, ran)) = self.running.take_if(|(_, ran)| *ran != running) {
            let is_private = ran[PRIMARY] == 0;
            start.until_now(
                if is_private { "private engine kernel" } else { "engine kernel" },
                None,
            );
        }
        if self.running.is_none() && running != [0; 2] {
            self.running = Moment::now().map(|now| (now, running));
        }
    }
}

/// A look at the kernels from the host, which needs no CUDA call and keeps no thread alive.
#[derive(Clone, Debug)]
pub(super) struct Lookout(Arc<Shared>);

impl Lookout {
    /// How many launches have started in each context.
    pub fn started(&self) -> [u64; 2] {
        [PRIMARY, PRIVATE].map(|index| self.0.state(index).1)
    }

    pub fn is_running(&self) -> bool {
        self.0.is_running()
    }

    pub fn is_rung(&self) -> bool {
        self.0.control().doorbell.load(Ordering::Acquire) != 0
    }

    pub fn has_private_context(&self) -> bool {
        self.0.has_private_context.load(Ordering::Relaxed)
    }
}

#[derive(Debug)]
struct Shared {
    control: Buffer,
    board: Buffer,
    /// How many launches each thread has been asked for.
    asked: [AtomicU64; 2],
    times: Mutex<Times>,
    linger: Linger,
    has_private_context: AtomicBool,
    stop: AtomicBool,
}

impl Shared {
    fn control(&self) -> &Control {
        // SAFETY: the buffer is zeroed, aligned host memory of that size, and holds only atomics.
        unsafe { &*(self.control.address() as *const Control) }
    }

    /// Whether the kernel of launcher `index` is running, and how many of its launches have started.
    fn state(&self, index: usize) -> (bool, u64) {
        let ended = self.control().ended[index].load(Ordering::Acquire);
        let started = self.control().started[index].load(Ordering::Acquire);
        (started > ended, started)
    }

    fn is_running(&self) -> bool {
        self.state(PRIMARY).0 || self.state(PRIVATE).0
    }

    fn launcher(&self, context: &Arc<Context>, index: usize) -> Result<Launcher> {
        // SAFETY: each launcher is dropped by a thread that holds `self`. The engine publishes a
        // directory before the doorbell can ring, and frees nothing that a running kernel can see.
        let launcher =
            unsafe { Launcher::new(context, index, self.control.address(), self.board.address())? };
        Ok(launcher.with_linger(self.linger.kernel))
    }

    /// Launches in the application's context until told to stop, and wakes the `dispatcher` each time.
    fn launch_primary(&self, launcher: &Launcher, dispatcher: &Poller) -> Result<()> {
        let control = self.control();
        let take = |flag: &AtomicU64| {
            let is_set = flag.load(Ordering::Relaxed) != 0;
            if is_set {
                flag.store(0, Ordering::Relaxed);
            }
            is_set
        };
        let is_recent =
            |time: Option<Instant>| time.is_some_and(|it| it.elapsed() < self.linger.thread);
        let (mut launched, mut last_run, mut last_backlog) = (0, None, None);
        while !self.stop.load(Ordering::Acquire) {
            if take(&control.workers_used) {
                last_backlog = Some(Instant::now());
            }
            if launched < self.asked[PRIMARY].load(Ordering::Acquire) {
                let _span = trace::span("launch the engine", None);
                launcher.launch_engine()?;
                launched += 1;
                // The next step of a job is probably like its last.
                if is_recent(last_backlog) {
                    launcher.launch_workers()?;
                }
                dispatcher.wake();
                last_run = Some(Instant::now());
            } else if take(&control.workers_wanted) {
                let _span = trace::span("launch the workers", None);
                launcher.launch_workers()?;
                last_backlog = Some(Instant::now());
            } else if take(&control.movers_wanted) {
                let _span = trace::span("launch the movers", None);
                launcher.launch_movers()?;
            } else if launched != control.ended[PRIMARY].load(Ordering::Acquire) {
                let since = Instant::now();
                std::thread::park_timeout(HEALTH_POLL);
                if since.elapsed() >= HEALTH_POLL {
                    launcher.is_idle()?;
                }
                last_run = Some(Instant::now());
            } else if is_recent(last_run) {
                self.tend(|_| {});
                std::thread::yield_now();
            } else {
                std::thread::park();
            }
        }
        Ok(())
    }

    /// Asks for a launch if one is needed, and has `wake` wake the thread with that index. Never blocks.
    /// Returns whether a kernel runs or should.
    fn tend(&self, wake: impl Fn(usize)) -> bool {
        let Some(mut times) = self.times.try_lock() else { return true };
        let control = self.control();
        let [(primary_runs, primary_started), (private_runs, private_started)] =
            [PRIMARY, PRIVATE].map(|index| self.state(index));
        times.trace([
            primary_started * u64::from(primary_runs),
            private_started * u64::from(private_runs),
        ]);
        let ended = primary_started - u64::from(primary_runs);
        let wanted = [&control.movers_wanted, &control.workers_wanted];
        if std::mem::replace(&mut times.ended, ended) != ended
            || wanted.iter().any(|flag| flag.load(Ordering::Relaxed) != 0)
        {
            wake(PRIMARY);
        }
        if primary_runs || private_runs {
            return true;
        }
        if control.doorbell.load(Ordering::Acquire) == 0 {
            return false;
        }
        let ask = |index: usize, started: u64| {
            let free = self.asked[index].load(Ordering::Relaxed) == started;
            if free {
                self.asked[index].store(started + 1, Ordering::Release);
                wake(index);
            }
            free
        };
        let patience = if self.has_private_context.load(Ordering::Relaxed) {
            PATIENCE
        } else {
            FIRST_PATIENCE
        };
        if ask(PRIMARY, primary_started) {
            times.asked = Instant::now();
        } else if times.asked.elapsed() > patience {
            ask(PRIVATE, private_started);
        }
        true
    }

    /// Makes the launches that thread `index` is asked for, until told to stop.
    fn launch_on_demand(
        &self,
        index: usize,
        mut launcher: impl FnMut() -> Result<Arc<Launcher>>,
    ) -> Result<()> {
        let mut launched = 0;
        while !self.stop.load(Ordering::Acquire) {
            if launched < self.asked[index].load(Ordering::Acquire) {
                let _span = trace::span("launch the engine", None);
                launcher()?.launch_engine()?;
                launched += 1;
            } else if launched == self.control().ended[index].load(Ordering::Acquire) {
                std::thread::park();
            } else {
                let since = Instant::now();
                std::thread::park_timeout(HEALTH_POLL);
                if since.elapsed() >= HEALTH_POLL {
                    launcher()?.is_idle()?;
                }
            }
        }
        Ok(())
    }
}

impl Keeper {
    pub fn new(
        space: &Space,
        context: &Arc<Context>,
        dispatcher: Arc<Poller>,
        fault: &Arc<Fault>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            control: space.allocate_pinned(size_of::<Control>())?,
            board: space.allocate_private(BOARD_BYTES)?,
            asked: Default::default(),
            times: Mutex::new(Times { asked: Instant::now(), ended: 0, running: None }),
            linger: Linger::from_environment()?,
            has_private_context: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        let (primary, theirs) = (shared.launcher(context, PRIMARY)?, shared.clone());
        let launch_primary = move || theirs.launch_primary(&{ primary }, &dispatcher);
        let (gpu, theirs) = (context.gpu(), shared.clone());
        let launch_private = move || {
            let mut private: Option<Arc<Launcher>> = None;
            theirs.launch_on_demand(PRIVATE, || {
                if let Some(launcher) = &private {
                    return Ok(launcher.clone());
                }
                log::info!("the application's CUDA context holds up the engine kernel; creating a private one");
                let _step = trace::step("creating a private CUDA context");
                let launcher = Arc::new(theirs.launcher(&gpu.private_context()?, PRIVATE)?);
                theirs.has_private_context.store(true, Ordering::Relaxed);
                Ok(private.insert(launcher).clone())
            })
        };
        let first = Thread::spawn("genever-launch", fault.clone(), launch_primary)?;
        let second = Thread::spawn("genever-rescue", fault.clone(), launch_private);
        let second = second.inspect_err(|_| shared.stop.store(true, Ordering::Release))?;
        Ok(Self { launchers: [first, second], shared })
    }

    pub fn control(&self) -> &Control {
        self.shared.control()
    }

    /// Tells the kernel of work that the host has just published.
    pub fn ring(&self) {
        // Pairs with the fence that follows the kernel's clearing of the doorbell: either it sees
        // the work, or we see the doorbell clear.
        fence(Ordering::SeqCst);
        let doorbell = &self.control().doorbell;
        if doorbell.load(Ordering::Relaxed) == 0 {
            doorbell.store(1, Ordering::Release);
        }
        self.tend();
    }

    /// Whether a kernel is running.
    pub fn is_running(&self) -> bool {
        self.shared.is_running()
    }

    pub fn lookout(&self) -> Lookout {
        Lookout(self.shared.clone())
    }

    /// Asks for a launch if one is needed. Never blocks. Returns whether a kernel runs or should.
    pub fn tend(&self) -> bool {
        self.shared.tend(|index| self.launchers[index].unpark())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        let [primary, private] =
            self.shared.asked.each_ref().map(|asked| asked.load(Ordering::Relaxed));
        log::info!(
            "the engine kernel was launched {primary} times, and {private} times from the private context"
        );
        let [gpu, pinned] =
            [&GPU_MEMORY, &PINNED_MEMORY].map(|gauge| gauge.most().div_ceil(1 << 20));
        log::info!(
            "the process has held at most {gpu} MiB of GPU memory and {pinned} MiB of pinned memory"
        );
    }
}

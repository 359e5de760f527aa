//! The launcher's state for telemetry: its runs, and the time on slow paths.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_telemetry::SlowPaths;
use genever_telemetry::trace::Moment;
use parking_lot::Mutex;

use super::{PRIMARY, PRIVATE, Shared};

/// A CPU that has not made a pass for this long is stuck in the driver.
const STUCK: Duration = Duration::from_secs(1);

/// Which means of rescue have turned out to be available.
#[derive(Clone, Copy, Debug)]
pub(super) struct Means {
    pub private_context: bool,
    pub copy_engines: bool,
}

#[derive(Debug, Default)]
struct Stopwatch {
    total: Duration,
    since: Option<Instant>,
}

impl Stopwatch {
    fn read(&self) -> Duration {
        self.total + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn set(&mut self, runs: bool) {
        *self = Self { total: self.read(), since: runs.then(Instant::now) };
    }
}

#[derive(Debug, Default)]
pub(super) struct Clocks(Mutex<Times>);

#[derive(Debug, Default)]
struct Times {
    cpu: Stopwatch,
    private_kernel: Stopwatch,
    last_pass: Option<Instant>,
    means: Option<Means>,
    /// For the trace: when the kernel that runs in each context was first observed.
    running: [Option<Moment>; 2],
}

impl Clocks {
    pub fn note_kernel(&self, index: usize, runs: bool) {
        let mut times = self.0.lock();
        if let Some(start) =
            std::mem::replace(&mut times.running[index], Moment::now().filter(|_| runs))
        {
            start.until_now(["engine kernel", "private engine kernel"][index], None);
        }
        if index == PRIVATE {
            times.private_kernel.set(runs);
        }
    }

    pub fn note_cpu(&self, serves: bool) {
        self.0.lock().cpu.set(serves);
    }

    pub fn note_pass(&self) {
        self.0.lock().last_pass = Some(Instant::now());
    }

    pub fn note_means(&self, means: Means) {
        self.0.lock().means = Some(means);
    }

    pub fn slow_paths(&self) -> SlowPaths {
        let (times, mut paths) = (self.0.lock(), SlowPaths::default());
        (paths.cpu, paths.private_kernel) = (times.cpu.read(), times.private_kernel.read());
        paths
    }
}

/// Reads the launcher's state. It makes no CUDA call and keeps no thread alive.
#[derive(Clone, Debug)]
pub(in crate::engine) struct LaunchStatus(pub(super) Arc<Shared>);

impl LaunchStatus {
    /// How many runs have started: of the kernel in each context, and of the CPU in its place.
    pub fn runs(&self) -> [u64; 3] {
        [self.0.kernel(PRIMARY).started, self.0.kernel(PRIVATE).started, self.0.cpu.runs()]
    }

    /// Whether a kernel or the CPU serves the queues.
    pub fn is_running(&self) -> bool {
        self.0.kernel_runs() || self.0.cpu_serves()
    }

    pub fn is_rung(&self) -> bool {
        self.0.is_rung()
    }

    /// Returns true if there is work and neither a kernel nor the CPU serves it.
    pub fn is_awaited(&self) -> bool {
        let cpu_moves = self.0.clocks.0.lock().last_pass.is_some_and(|time| time.elapsed() < STUCK);
        (self.is_rung() || self.0.cpu_serves()) && !self.0.kernel_runs() && !cpu_moves
    }

    pub fn slow_paths(&self) -> SlowPaths {
        self.0.clocks.slow_paths()
    }

    /// Why the CPU does not serve the queues in the kernel's place.
    pub fn obstacle(&self) -> &'static str {
        match self.0.clocks.0.lock().means {
            None => {
                "A private context, from which the CPU would serve the queues, has not been created in that time"
            }
            Some(_) if !self.0.cpu.may_serve() => {
                "The CPU may not serve the queues, because kernels that use genever.cuh add to signals directly"
            }
            Some(Means { private_context: false, .. }) => {
                "There was no memory for a private context, and the application blocks the CPU's copies in its own"
            }
            Some(Means { copy_engines: false, .. }) => {
                "The CPU cannot serve the queues with this driver"
            }
            Some(_) => "The copies with which the CPU serves the queues do not end either",
        }
    }
}

//! Launching the engine kernel and its helpers in one context.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use genever_kernels::Context;
use genever_kernels::engine::Launcher;
use genever_telemetry::trace;

use super::Shared;
use crate::error::Result;

/// How often a thread asks whether its context is still sound while a launch is outstanding.
const HEALTH_POLL: Duration = Duration::from_millis(100);

/// The launches in one CUDA context. Dropping it waits for their kernels.
pub(super) struct Launches {
    launcher: Launcher,
    index: usize,
    count: u64,
    last_launch: Instant,
    /// When a launch was last outstanding.
    last_run: Option<Instant>,
    /// Whether the last launch came soon after the run before it, as in the steps of a busy job.
    is_busy: bool,
}

/// Clears a flag of the kernel's, and returns whether it was set.
fn take(flag: &AtomicU64) -> bool {
    let is_set = flag.load(Ordering::Relaxed) != 0;
    if is_set {
        flag.store(0, Ordering::Relaxed);
    }
    is_set
}

impl Launches {
    /// The result must be dropped before `shared`.
    pub fn new(shared: &Shared, context: &Arc<Context>, index: usize) -> Result<Self> {
        let (control, board) = (shared.control.address(), shared.board.address());
        // SAFETY: each launcher is dropped by a thread that holds `shared`. The engine publishes a
        // directory before the doorbell can ring, and frees nothing that a running kernel can see.
        let launcher = unsafe {
            Launcher::new(context, index, control, board)?.with_gate(shared.gate.address())
        };
        let launcher = launcher.with_linger(shared.linger.kernel);
        Ok(Self {
            launcher,
            index,
            count: 0,
            last_launch: Instant::now(),
            last_run: None,
            is_busy: false,
        })
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether the next launch is worth spinning for.
    pub fn lingers(&self, shared: &Shared) -> bool {
        self.is_busy && shared.is_recent(self.last_run)
    }

    /// Whether a launch has not ended.
    pub fn is_outstanding(&self, shared: &Shared) -> bool {
        shared.kernel(self.index).ended < self.count
    }

    /// For how long the last launch has been unable to start.
    pub fn delay(&self, shared: &Shared) -> Option<Duration> {
        (shared.kernel(self.index).started < self.count).then(|| self.last_launch.elapsed())
    }

    /// Launches the engine kernel. This blocks while the application blocks the context.
    pub fn launch(&mut self, shared: &Shared) -> Result<()> {
        let _span = trace::span("launch the engine", None);
        // The next step of a job is probably like its last.
        if shared.is_recent(*shared.last_backlog.lock()) {
            self.launcher.launch_engine_with_workers()?;
        } else {
            self.launcher.launch_engine()?;
        }
        shared.dispatcher.wake();
        self.is_busy = shared.is_recent(self.last_run);
        let now = Instant::now();
        (self.count, self.last_launch, self.last_run) = (self.count + 1, now, Some(now));
        Ok(())
    }

    /// Launches the workers or the copy kernel if the running kernel asks for them, or sleeps until woken.
    pub fn serve_requests(&mut self, shared: &Shared) -> Result<()> {
        let (control, runs) = (shared.control(), shared.kernel(self.index).runs());
        let mut has_backlog = false;
        if runs && take(&control.workers_wanted) {
            let _span = trace::span("launch the workers", None);
            self.launcher.launch_workers()?;
            has_backlog = true;
        } else if runs && take(&control.movers_wanted) {
            let _span = trace::span("launch the copy kernel", None);
            self.launcher.launch_movers()?;
        } else {
            let since = Instant::now();
            std::thread::park_timeout(HEALTH_POLL);
            if since.elapsed() >= HEALTH_POLL {
                self.launcher.is_idle()?;
            }
        }
        self.last_run = Some(Instant::now());
        let is_over = !self.is_outstanding(shared);
        if take(&control.workers_used) {
            shared.worker_shifts.fetch_add(1, Ordering::Relaxed);
            has_backlog = true;
        }
        if has_backlog | (is_over && take(&control.workers_wanted)) {
            *shared.last_backlog.lock() = self.last_run;
        }
        Ok(())
    }
}

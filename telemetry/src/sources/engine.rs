//! The engine kernel's launches, and the time that work spends on slow paths.

use std::time::{Duration, Instant};

use super::Source;
use crate::hub::{Hub, Watch};
use crate::stall::{StallDetector, Trigger};
use crate::tally::Tally;

/// The launch state of one GPU's engine kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launches {
    /// Launches that have started in the application's context.
    pub primary: u64,
    /// Launches that have started in the private context.
    pub private: u64,
    /// Whether there is work and no kernel runs.
    pub awaited: bool,
}

/// The time that an engine has spent on each slow path so far.
///
/// To make one, start from [`SlowPaths::default`] and assign to its fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SlowPaths {
    /// The time in which the CPU served the queues through the copy engines, because the engine
    /// kernel could not start.
    pub cpu: Duration,
    /// The time in which an engine kernel ran in the private context.
    pub private_kernel: Duration,
}

/// Whatever launches an engine kernel. No method may block.
pub trait Engine: Send + 'static {
    /// The kernel's launch state.
    fn launches(&self) -> Launches;

    /// Why the kernel may be unable to start, and what to do about it.
    fn obstacle(&self) -> String;

    /// Returns the totals so far, which are zero by default. They should include a period that has
    /// not ended yet, because `genever top` takes each interval's share from their growth.
    fn slow_paths(&self) -> SlowPaths {
        SlowPaths::default()
    }
}

/// Counts the launches and slow paths on the GPU with this UUID, and reports a kernel that cannot start.
pub fn watch_engine(gpu: String, engine: impl Engine) -> Watch {
    Hub::shared().watch(Watched { gpu, engine, detector: StallDetector::default() })
}

struct Watched<E> {
    gpu: String,
    engine: E,
    detector: StallDetector,
}

impl<E: Engine> Source for Watched<E> {
    fn count(&self, tally: &mut Tally) {
        let launches = self.engine.launches();
        let (stalls, stalled) = self.detector.stalls();
        let (sums, times) = tally.engines.entry(self.gpu.clone()).or_default();
        sums.gpu.clone_from(&self.gpu);
        sums.launches += launches.primary;
        sums.private_launches += launches.private;
        sums.stalls += stalls;
        sums.stalled += stalled;
        let SlowPaths { cpu, private_kernel } = self.engine.slow_paths();
        times.cpu = times.cpu.saturating_add(cpu);
        times.private_kernel = times.private_kernel.saturating_add(private_kernel);
    }

    fn inspect(&mut self, trigger: Trigger, base: &Tally) -> Vec<String> {
        let Launches { primary, private, awaited } = self.engine.launches();
        // A doorbell that is set at the moment of closing is normal, so only periodic checks report
        // one.
        let waiting_at = (awaited && trigger == Trigger::Periodic).then_some(primary + private);
        let now = Instant::now();
        let event = self.detector.observe(waiting_at, now..now, trigger);
        let report = |event| {
            let rank = base.groups.values().next().map(|group| format!("rank {}: ", group.rank));
            format!(
                "{}{event}: the engine kernel cannot start on {}, though work is posted. {}",
                rank.unwrap_or_default(),
                self.gpu,
                self.engine.obstacle()
            )
        };
        event.map(report).into_iter().collect()
    }
}

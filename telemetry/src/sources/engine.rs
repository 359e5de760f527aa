//! The engine kernel's launches.

use std::time::Instant;

use super::Source;
use crate::hub::{Hub, Watch};
use crate::stall::{Occasion, Progress};
use crate::tally::Tally;

/// How the engine kernel of one GPU stands.
#[derive(Clone, Copy, Debug)]
pub struct Launches {
    /// Launches that have started in the application's context.
    pub primary: u64,
    /// Launches that have started in the private context.
    pub private: u64,
    /// Whether there is work and no kernel runs.
    pub awaited: bool,
}

/// Whatever launches an engine kernel. No method may block.
pub trait Engine: Send + 'static {
    /// How it stands.
    fn launches(&self) -> Launches;

    /// Why the kernel may be unable to start, and what to do about it.
    fn obstacle(&self) -> String;
}

/// Counts the launches on the GPU with this UUID, and reports a kernel that cannot start.
pub fn watch_engine(gpu: String, engine: impl Engine) -> Watch {
    Hub::shared().watch(Watched { gpu, engine, progress: Progress::default() })
}

struct Watched<E> {
    gpu: String,
    engine: E,
    progress: Progress,
}

impl<E: Engine> Source for Watched<E> {
    fn count(&self, tally: &mut Tally) {
        let (launches, (stalls, stalled)) = (self.engine.launches(), self.progress.stalls());
        let sums = tally.engines.entry(self.gpu.clone()).or_default();
        sums.gpu.clone_from(&self.gpu);
        sums.launches += launches.primary;
        sums.private_launches += launches.private;
        sums.stalls += stalls;
        sums.stalled += stalled;
    }

    fn inspect(&mut self, occasion: Occasion, base: &Tally) -> Vec<String> {
        let Launches { primary, private, awaited } = self.engine.launches();
        // A doorbell may well be set at the moment of closing.
        let waiting_at = (awaited && occasion == Occasion::Routine).then_some(primary + private);
        let now = Instant::now();
        let event = self.progress.observe(waiting_at, now..now, occasion);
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

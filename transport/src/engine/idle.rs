//! Sparing an idle dispatcher the scan of its queues, whose cost would grow with their number.
//!
//! Work reaches a queue in one of three ways, and each leaves a trace that is cheap to look at:
//!
//! | Who posts | Trace |
//! |---|---|
//! | A `Poster` | It wakes the dispatcher |
//! | A kernel, to a ring in host memory | It rings the set's doorbell, after it has written the queue's record |
//! | A kernel, to a ring in GPU memory | A run of the engine kernel, or of the CPU in its place, hands the WQEs over |

use super::Core;

/// Up to this many queues are always scanned. A record shows work a little earlier than the doorbell does, and
/// scanning more queues than this takes longer than that.
const ALWAYS_SCANNED: usize = 256;

/// The counts that change when work may have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Traces {
    sleep_period: usize,
    runs: [u64; 3],
}

impl Traces {
    /// Returns `None` if the dispatcher is awake, or if something may be handing WQEs over now.
    fn read(core: &Core) -> Option<Self> {
        let sleep_period = core.threads[0].poller.sleep_period()?;
        let Some(launcher) = &core.launcher else {
            return Some(Self { sleep_period, runs: [0; 3] });
        };
        let status = launcher.status();
        // The runs are counted first, so that all of them have ended if none is under way.
        let runs = status.runs();
        (!status.is_running()).then_some(Self { sleep_period, runs })
    }
}

/// Decides which passes of the dispatcher scan the queues.
#[derive(Debug, Default)]
pub(super) struct IdleCheck {
    /// The traces before the last scan, unless that found a queue with work.
    before_empty_scan: Option<Traces>,
}

impl IdleCheck {
    /// Returns false if no queue can have work. `take_doorbells` must clear the doorbells of all sets, and
    /// return true if any was rung.
    pub fn must_scan(
        &mut self,
        core: &Core,
        queues: usize,
        take_doorbells: impl FnOnce() -> bool,
    ) -> bool {
        let traces = if queues > ALWAYS_SCANNED { Traces::read(core) } else { None };
        let before = std::mem::replace(&mut self.before_empty_scan, traces);
        traces.is_none() || take_doorbells() || before != traces
    }

    /// Notes that the scan has found a queue with WQEs posted or in flight.
    pub fn note_work(&mut self) {
        self.before_empty_scan = None;
    }
}

//! Sets of send queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Source;
use crate::hub::{Hub, Watch};
use crate::refresh::Refresh;
use crate::stall::{StallDetector, Trigger};
use crate::status::{Counts, Queue};
use crate::tally::Tally;

/// The most stalled queues of a set that are logged at once. One lost peer can stop thousands.
const MAX_REPORTS: usize = 32;

/// The state of one queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueState {
    /// The rank that it leads to. For a companion, that of the queue whose completions it counts.
    pub peer: usize,
    /// Its GIN context.
    pub context: usize,
    /// The number that logs name it by.
    pub number: u32,
    /// Whether it only counts another queue's completions.
    pub companion: bool,
    /// WQEs that have been posted.
    pub posted: u64,
    /// WQEs that have succeeded.
    pub completed: u64,
    /// Their payload, or 0 if that is not known.
    pub bytes: u64,
    /// Whether it has failed. The queue's executor logs a failure, so it is not reported as a
    /// stall.
    pub failed: bool,
    /// When this state was read, if that was not just now. A stall is measured only up to this
    /// time.
    pub as_of: Option<Instant>,
}

/// A set of queues. Only [`Queues::refresh`] may block or call CUDA.
pub trait Queues: Send + Sync + 'static {
    /// The number of queues, which never changes.
    fn count(&self) -> usize;

    /// The state of queue `index`.
    fn state(&self, index: usize) -> QueueState;

    /// Describes WQE `wqe` of queue `index`, which is its oldest incomplete one.
    fn describe(&self, index: usize, wqe: u64) -> Option<String>;

    /// Whether [`QueueState::bytes`] is known. A set whose executor alone sees the lengths returns false.
    fn counts_bytes(&self) -> bool {
        true
    }

    /// Whether [`Queues::refresh`] could change any state. An idle set should return false.
    fn is_stale(&self) -> bool {
        false
    }

    /// Copies from GPU memory what the other methods need. It runs on a thread of its own: every few
    /// seconds, when someone asks for counts, and on closing. Nothing waits long for it.
    fn refresh(&self) {}
}

/// Counts the queues under group `group` and reports their stalls. Dropping the watch reports
/// incomplete work, and lets go of `queues`; only a refresh that is blocked keeps them longer.
pub fn watch_queues(group: u32, queues: Arc<dyn Queues>) -> Watch {
    let detectors = vec![StallDetector::default(); queues.count()];
    Hub::shared().watch(Set { group, queues, detectors, refresh: None })
}

struct Set {
    group: u32,
    queues: Arc<dyn Queues>,
    detectors: Vec<StallDetector>,
    refresh: Option<Refresh>,
}

impl QueueState {
    fn in_flight(&self) -> u64 {
        if self.failed { 0 } else { self.posted.saturating_sub(self.completed) }
    }
}

impl Source for Set {
    fn count(&self, tally: &mut Tally) {
        let is_blocked = self.refresh.as_ref().is_some_and(|read| !read.wait(Duration::ZERO));
        let bytes_unmeasured = is_blocked || !self.queues.counts_bytes();
        for (index, detector) in self.detectors.iter().enumerate() {
            let state = self.queues.state(index);
            let (stalls, stalled) = detector.stalls();
            let QueueState { peer, context, number, companion, .. } = state;
            let counts = Counts {
                operations: state.completed,
                bytes: state.bytes,
                in_flight: state.in_flight(),
                errors: state.failed.into(),
                reconnects: 0,
                stalls,
                stalled,
            };
            if counts == Counts::default() {
                continue;
            }
            // A companion's work never leaves this rank, so only its errors and stalls count toward
            // the peer.
            let faults_only = Counts { operations: 0, bytes: 0, in_flight: 0, ..counts };
            *tally.peers.entry((self.group, peer)).or_default() +=
                if companion { faults_only } else { counts };
            if bytes_unmeasured {
                tally.unmeasured.insert((self.group, peer));
            }
            let queue = Queue { peer, context, number, companion, counts, bytes_unmeasured };
            tally.list_queue(self.group, queue);
        }
    }

    fn inspect(&mut self, trigger: Trigger, base: &Tally) -> Vec<String> {
        let Some(group_info) = base.groups.get(&self.group) else { return Vec::new() };
        let rank = group_info.rank;
        let now = Instant::now();
        let mut reports = Vec::new();
        let mut unreported = 0;
        for (index, detector) in self.detectors.iter_mut().enumerate() {
            let state = self.queues.state(index);
            let QueueState { peer, context, number, posted, completed, .. } = state;
            let waiting_at = (state.in_flight() > 0).then_some(completed);
            let Some(event) =
                detector.observe(waiting_at, state.as_of.unwrap_or(now)..now, trigger)
            else {
                continue;
            };
            if reports.len() == MAX_REPORTS {
                unreported += 1;
                continue;
            }
            let link = (group_info.link)(peer);
            let role = if state.companion { "companion " } else { "" };
            let oldest = self.queues.describe(index, completed);
            reports.push(format!(
                "rank {rank}, peer {peer} ({link}), context {context}, {role}queue {number:#x}: {event}: \
                 {posted} posted, {completed} completed; the oldest is WQE {completed}: {}",
                oldest.as_deref().unwrap_or("it is in GPU memory, and could not be read")
            ));
        }
        if unreported > 0 {
            reports.push(format!("rank {rank}: the same goes for {unreported} more queues"));
        }
        reports
    }

    fn refresh(&mut self, interval: Duration) -> Option<Refresh> {
        let is_due = |last: &Refresh| last.age() >= interval && last.wait(Duration::ZERO);
        if self.refresh.as_ref().is_none_or(is_due) && self.queues.is_stale() {
            let queues = self.queues.clone();
            self.refresh = Refresh::start(move || queues.refresh());
        }
        self.refresh.clone()
    }

    fn group(&self) -> Option<u32> {
        Some(self.group)
    }
}

//! Sets of send queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Source;
use crate::hub::{Hub, Watch};
use crate::refresh::Refresh;
use crate::stall::{Occasion, Progress};
use crate::status::{Counts, Queue};
use crate::tally::Tally;

/// One lost peer can stop thousands of queues. So many of a set are logged at once.
const MAX_REPORTS: usize = 32;

/// How one queue stands.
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
    /// Whether it has failed. That is logged by whoever executes it, and is no stall.
    pub failed: bool,
    /// When this was last known to be true, if that is not now. Old news makes no stall.
    pub as_of: Option<Instant>,
}

/// A set of queues. Only [`Queues::refresh`] may block or call CUDA.
pub trait Queues: Send + Sync + 'static {
    /// How many there are. It never changes.
    fn count(&self) -> usize;

    /// How queue `index` stands.
    fn state(&self, index: usize) -> QueueState;

    /// Describes WQE `wqe` of queue `index`, which is its oldest incomplete one.
    fn describe(&self, index: usize, wqe: u64) -> Option<String>;

    /// Whether a refresh could bring news. An idle set should say no.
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
    let progress = vec![Progress::default(); queues.count()];
    Hub::shared().watch(Set { group, queues, progress, refresh: None })
}

struct Set {
    group: u32,
    queues: Arc<dyn Queues>,
    progress: Vec<Progress>,
    refresh: Option<Refresh>,
}

impl QueueState {
    fn in_flight(&self) -> u64 {
        if self.failed { 0 } else { self.posted.saturating_sub(self.completed) }
    }
}

impl Source for Set {
    fn count(&self, tally: &mut Tally) {
        for (index, progress) in self.progress.iter().enumerate() {
            let (state, (stalls, stalled)) = (self.queues.state(index), progress.stalls());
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
            // A companion's work never leaves this rank.
            let troubles = Counts { operations: 0, bytes: 0, in_flight: 0, ..counts };
            *tally.peers.entry((self.group, peer)).or_default() +=
                if companion { troubles } else { counts };
            tally.list_queue(self.group, Queue { peer, context, number, companion, counts });
        }
    }

    fn inspect(&mut self, occasion: Occasion, base: &Tally) -> Vec<String> {
        let Some(members) = base.groups.get(&self.group) else { return Vec::new() };
        let (rank, now) = (members.rank, Instant::now());
        let (mut reports, mut unreported) = (Vec::new(), 0);
        for (index, progress) in self.progress.iter_mut().enumerate() {
            let state = self.queues.state(index);
            let QueueState { peer, context, number, posted, completed, .. } = state;
            let waiting_at = (state.in_flight() > 0).then_some(completed);
            let Some(event) =
                progress.observe(waiting_at, state.as_of.unwrap_or(now)..now, occasion)
            else {
                continue;
            };
            if reports.len() == MAX_REPORTS {
                unreported += 1;
                continue;
            }
            let link = (members.link)(peer);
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

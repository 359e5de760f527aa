//! What a rank owes its peers as it closes a window or a queue, or exits without closing.

use std::sync::atomic::Ordering;
use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use genever_kernels::engine::FAILED;
use parking_lot::Mutex;

use super::Group;
use crate::error::Result;
use crate::mlx5;
use crate::queue::{QueueStates, posted};
use crate::rendezvous::{LastWords, Recaller};

/// Posted work is given up when it has not moved for this long and its window or queue is closing.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
/// The longest that one group holds up an exit. The application may have left its GPU blocked.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Parting {
    recaller: Recaller,
    last_words: OnceLock<LastWords>,
    gave_up: Mutex<Option<Instant>>,
}

impl Parting {
    /// Whether to give up work that last moved at `since`. Once some has been, the rest has had its
    /// time too: an abort must not take the patience again for every window.
    fn gives_up(&self, since: Instant) -> bool {
        let mut gave_up = self.gave_up.lock();
        let is_stuck = gave_up.is_some_and(|time| since < time + DRAIN_PATIENCE);
        let is_over = since.elapsed() > DRAIN_PATIENCE / if is_stuck { 50 } else { 1 };
        if is_over {
            *gave_up = Some(Instant::now());
        }
        is_over
    }
}

impl Group {
    /// Waits for what is posted to the group's queues now. A kernel may end before its last signal
    /// has left, and the peer still needs it.
    pub(crate) fn drain(&self) {
        let sets = self.0.sets.lock().clone();
        sets.iter().for_each(|states| self.drain_set(states));
        for set in self.card_fabric().map(mlx5::Fabric::sets).unwrap_or_default() {
            self.drain_while(set.unfinished());
        }
    }

    pub(super) fn drain_set(&self, states: &QueueStates) {
        let Ok(queues) = states.read() else { return };
        let ends: Vec<_> = queues.iter().map(posted).collect();
        self.drain_while(|| {
            let queues = states.read()?;
            let live = queues.iter().zip(&ends).filter(|(queue, _)| queue.state != FAILED);
            Ok(live.map(|(queue, end)| end.saturating_sub(queue.completed)).sum())
        });
    }

    /// Waits while `unfinished` counts work requests, and either their number falls or their bytes move.
    pub(crate) fn drain_while(&self, mut unfinished: impl FnMut() -> Result<u64>) {
        let (mut least_left, mut last_pulse, mut since) = (u64::MAX, 0, Instant::now());
        while self.check().is_ok() {
            let Ok(left) = unfinished() else { return };
            let pulse = self.0.routing.pulse.load(Ordering::Relaxed);
            if left == 0 {
                return;
            } else if left < least_left || pulse != last_pulse {
                (least_left, last_pulse, since) = (left.min(least_left), pulse, Instant::now());
            } else if self.0.parting.gives_up(since) {
                return tracing::warn!(
                    "rank {} closes a window or a queue with {left} work requests incomplete",
                    self.rank()
                );
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Ends the access of the local peers that have mapped this rank's part of a window.
    pub(crate) fn recall(&self, key: u32) {
        let peers = self.local_peers().map(|peer| self.handle(peer));
        self.0.parting.recaller.recall(self.rank(), key, peers);
    }

    /// Has an exit with status 0 deliver what is posted and acknowledge what has come, as closing
    /// does: a program may end as soon as its own last wait is over.
    pub(super) fn finish_at_exit(&self) {
        let group = Arc::downgrade(&self.0);
        let words = move |status| {
            let Some(group) = group.upgrade().map(Self).filter(|_| status == 0) else { return };
            let (busy, finished) = channel::<()>();
            let _ = std::thread::Builder::new().name("genever-exit".to_owned()).spawn(move || {
                group.drain();
                group.engine().acknowledge(group.0.routing.member);
                group.0.log_traffic();
                drop(busy);
            });
            let _ = finished.recv_timeout(EXIT_PATIENCE);
        };
        self.0.parting.last_words.get_or_init(|| LastWords::new(words));
    }
}

//! A set as `genever top` and the stall reports see it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use genever_telemetry::{QueueState, Queues};
use parking_lot::Mutex;

use super::progress::Progress;
use super::set::Set;

/// Each takes a copy from GPU memory, and no more than so many stalls are logged at once.
const MAX_DESCRIBED: usize = 32;

pub(super) struct View {
    set: Arc<Set>,
    reading: Mutex<Reading>,
}

struct Reading {
    taken: Instant,
    queues: Vec<Progress>,
    /// The oldest WQE of the queues that had work waiting.
    oldest: HashMap<usize, String>,
}

impl View {
    pub fn new(set: Arc<Set>) -> Self {
        let queues = vec![Progress::default(); set.queues.len()];
        Self {
            set,
            reading: Mutex::new(Reading { taken: Instant::now(), queues, oldest: HashMap::new() }),
        }
    }
}

impl Queues for View {
    fn count(&self) -> usize {
        self.set.queues.len()
    }

    fn state(&self, place: usize) -> QueueState {
        let (reading, (peer, context, companion)) =
            (self.reading.lock(), self.set.shape.locate(place));
        let Progress { posted, completed, failure } = reading.queues[place];
        let (number, failed, as_of) =
            (self.set.queues[place].number, failure.is_some(), Some(reading.taken));
        QueueState { peer, context, number, companion, posted, completed, bytes: 0, failed, as_of }
    }

    fn describe(&self, place: usize, wqe: u64) -> Option<String> {
        let reading = self.reading.lock();
        reading.oldest.get(&place).filter(|_| reading.queues[place].completed == wqe).cloned()
    }

    /// Kernels post without the host's knowing.
    fn is_stale(&self) -> bool {
        true
    }

    fn refresh(&self) {
        let taken = Instant::now();
        // A context that is lost has no progress to show.
        let Ok(queues) = self.set.survey() else { return };
        // In a very large set this can be sooner than the watcher's round.
        self.set.report_failures(&queues);
        let waiting = queues
            .iter()
            .enumerate()
            .filter(|(_, it)| it.completed < it.posted)
            .take(MAX_DESCRIBED);
        let describe = |(place, it): (usize, &Progress)| {
            Some((place, self.set.describe(place, it.completed).ok()?))
        };
        let oldest = waiting.filter_map(describe).collect();
        *self.reading.lock() = Reading { taken, queues, oldest };
    }
}

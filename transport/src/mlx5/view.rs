//! A set as `genever top` and the stall reports see it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use genever_telemetry::{QueueState, Queues};
use parking_lot::Mutex;

use super::pairs::QueuePairs;
use super::progress::PairState;

/// The most WQEs that one refresh describes. Each takes a copy from GPU memory.
const MAX_DESCRIBED: usize = 32;

pub(super) struct QueueView {
    set: Arc<QueuePairs>,
    reading: Mutex<Reading>,
}

struct Reading {
    taken: Instant,
    queues: Vec<PairState>,
    /// The oldest WQE of the queues that had work waiting.
    oldest: HashMap<usize, String>,
}

impl QueueView {
    pub fn new(set: Arc<QueuePairs>) -> Self {
        let queues = vec![PairState::default(); set.queues.len()];
        Self {
            set,
            reading: Mutex::new(Reading { taken: Instant::now(), queues, oldest: HashMap::new() }),
        }
    }
}

impl Queues for QueueView {
    fn count(&self) -> usize {
        self.set.queues.len()
    }

    fn state(&self, position: usize) -> QueueState {
        let (reading, (peer, context, companion)) =
            (self.reading.lock(), self.set.shape.locate(position));
        let PairState { posted, completed, failure } = reading.queues[position];
        let (number, failed, as_of) =
            (self.set.queues[position].number, failure.is_some(), Some(reading.taken));
        QueueState { peer, context, number, companion, posted, completed, bytes: 0, failed, as_of }
    }

    fn describe(&self, position: usize, wqe: u64) -> Option<String> {
        let reading = self.reading.lock();
        reading.oldest.get(&position).filter(|_| reading.queues[position].completed == wqe).cloned()
    }

    /// Only the card sees the lengths of requests.
    fn counts_bytes(&self) -> bool {
        false
    }

    /// The reading is always stale, since kernels post without telling the host.
    fn is_stale(&self) -> bool {
        true
    }

    fn refresh(&self) {
        let taken = Instant::now();
        // A context that is lost has no progress to show.
        let Ok(queues) = self.set.read_progress() else { return };
        // In a very large set this can find a failure before the monitor does.
        self.set.report_failures(&queues);
        let waiting = queues
            .iter()
            .enumerate()
            .filter(|(_, it)| it.completed < it.posted)
            .take(MAX_DESCRIBED);
        let describe = |(position, it): (usize, &PairState)| {
            Some((position, self.set.describe(position, it.completed).ok()?))
        };
        let oldest = waiting.filter_map(describe).collect();
        *self.reading.lock() = Reading { taken, queues, oldest };
    }
}

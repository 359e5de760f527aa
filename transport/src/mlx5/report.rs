//! Putting a set's queues and failures into words.

use genever_gin_abi::mlx5::SLOT_BYTES;

use super::pairs::QueuePairs;
use super::progress::PairState;
use crate::error::{Error, Result};
use crate::wqe::{describe, slot_address};

impl QueuePairs {
    /// Reports the first failure, preferring one that has a cause of its own. Returns whether there is any.
    pub(super) fn report_failures(&self, all: &[PairState]) -> bool {
        let failed = all
            .iter()
            .enumerate()
            .filter_map(|(position, it)| Some((position, it.completed, it.failure?)));
        let Some((position, index, syndrome)) =
            failed.min_by_key(|(_, _, syndrome)| syndrome.is_flushed())
        else {
            return false;
        };
        if syndrome.is_flushed() {
            self.report_without_cause(position);
            return true;
        }
        let request =
            self.describe(position, index).unwrap_or_else(|error| format!("unreadable: {error}"));
        let text = format!("{}: WQE {index} ({request}) failed: {syndrome}", self.name(position));
        if syndrome.is_misuse() {
            self.fault.raise(Error::Usage(text))
        } else {
            let outage = self.nic.explain(&text);
            self.abort.raise(outage.map_or(text, |outage| format!("rank {}, {outage}", self.rank)))
        }
        true
    }

    /// Reports a queue pair that has failed though none of its own requests did.
    pub(super) fn report_without_cause(&self, position: usize) {
        self.fault.raise(Error::Remote(format!(
            "{}: the queue pair is in error, and its completions show no cause; if the card has refused a \
             request of the peer, the peer's log says why",
            self.name(position)
        )));
    }

    pub(super) fn name(&self, position: usize) -> String {
        let ((peer, context, companion), number) =
            (self.shape.locate(position), self.queues[position].number);
        let role = if companion { "companion " } else { "" };
        format!(
            "rank {}, peer {peer} (mlx5), context {context}, {role}queue {number:#x}",
            self.rank
        )
    }

    /// Reads WQE `index` of a queue, and puts it into words.
    pub(super) fn describe(&self, position: usize, index: u64) -> Result<String> {
        let queue = &self.queues[position];
        let mut slot = [0; SLOT_BYTES];
        self.rings.read(slot_address(queue.requests, queue.depth, index), &mut slot)?;
        Ok(describe(&slot, queue.number, index))
    }
}

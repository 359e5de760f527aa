//! How many queues a set has, and which is which.

use std::sync::Arc;

use genever_gin_abi::mlx5::SLOT_BYTES;
use genever_rdma::TrafficClass;

use super::QueueOptions;
use crate::error::{Error, Result};

/// This is NCCL's own default depth.
const DEFAULT_DEPTH: usize = 128;
/// A put with a signal takes two slots and a counter two more; longer puts take one for each GiB.
const MIN_DEPTH: usize = 16;
/// The doorbell record has 16 bits, and must tell a full ring from an empty one.
const MAX_DEPTH: usize = 32_768;
const MAX_CONTEXTS: usize = 4096;
/// Device code computes the index of a signal or counter in 32 bits, across all contexts.
const MAX_VALUES: usize = 1 << 30;
const MAX_RING_BYTES: usize = 4 << 30;

/// The counts that follow from checked options.
///
/// A queue's *position* is its index in the set. Main queues come first, by context and then by peer, and
/// companions follow in the same order.
#[derive(Clone, Debug)]
pub(crate) struct QueueShape {
    pub ranks: usize,
    /// The ranks that each context has a queue to, in rising order.
    pub peers: Arc<[usize]>,
    pub contexts: usize,
    pub depth: usize,
    pub has_companions: bool,
    pub class: TrafficClass,
}

impl QueueShape {
    /// Checks `options` against the limits.
    pub fn new(
        options: &QueueOptions,
        ranks: usize,
        peers: Arc<[usize]>,
        class: TrafficClass,
    ) -> Result<Self> {
        let QueueOptions { contexts, signals, counters, depth, .. } = *options;
        let limit = |what: &str, value: usize, least: usize, most: usize| {
            if (least..=most).contains(&value) {
                return Ok(());
            }
            Err(Error::Usage(format!(
                "{value} is not a valid {what}: the range is {least} to {most}"
            )))
        };
        limit("number of contexts", contexts, 1, MAX_CONTEXTS)?;
        limit("queue depth", depth, 0, MAX_DEPTH)?;
        limit("number of signals", signals, 0, MAX_VALUES / contexts)?;
        limit("number of counters", counters, 0, MAX_VALUES / contexts)?;
        let depth =
            if depth == 0 { DEFAULT_DEPTH } else { depth.max(MIN_DEPTH).next_power_of_two() };
        let shape = Self { ranks, peers, contexts, depth, has_companions: counters > 0, class };
        if shape.queues() * depth * 2 * SLOT_BYTES > MAX_RING_BYTES {
            return Err(Error::Usage(format!(
                "{} queues of depth {depth} need more than {} GiB: ask for fewer contexts, fewer peers or less depth",
                shape.queues(),
                MAX_RING_BYTES >> 30
            )));
        }
        Ok(shape)
    }

    /// Returns the main queues to `peer` as a set of their own, which no kernel indexes by rank.
    pub fn toward(&self, peer: usize) -> Self {
        Self { ranks: 1, peers: [peer].into(), has_companions: false, ..*self }
    }

    pub fn main_queues(&self) -> usize {
        self.contexts * self.peers.len()
    }

    /// Main queues and companions.
    pub fn queues(&self) -> usize {
        self.main_queues() * if self.has_companions { 2 } else { 1 }
    }

    pub fn addresses_all(&self) -> bool {
        self.peers.len() == self.ranks
    }

    /// The position of the main queue to `peer`, if there is one.
    pub fn position(&self, context: usize, peer: usize) -> Option<usize> {
        if context >= self.contexts || peer >= self.ranks {
            return None;
        }
        let column =
            if self.addresses_all() { peer } else { self.peers.binary_search(&peer).ok()? };
        Some(context * self.peers.len() + column)
    }

    /// The peer and the context of a queue, and whether it is a companion. A companion has those of its
    /// main queue.
    pub fn locate(&self, position: usize) -> (usize, usize, bool) {
        let (width, main) = (self.peers.len(), self.main_queues());
        (self.peers[position % width], position % main / width, position >= main)
    }
}

//! Choosing a schedule. Only what all ranks know alike may decide.

use crate::{Algorithm, Call, Collective};

/// Up to here every rank may talk to every other.
const MAX_MESH_RANKS: usize = 32;
/// Up to here a root sends to every rank itself.
const MAX_STAR_RANKS: usize = 8;

/// How the ranks reach one another.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    pub ranks: usize,
    /// Whether every rank's kernels can store to every other rank's memory.
    pub mapped: bool,
}

impl Fabric {
    /// Stores need many blocks to fill the link. A queue needs few, and prefers long messages.
    pub fn most_lanes(&self) -> usize {
        if self.mapped { 32 } else { 8 }
    }

    /// One load for each thread of a block, or a message that outweighs its cost on a queue.
    pub fn least_piece(&self) -> usize {
        if self.mapped { 8 << 10 } else { 128 << 10 }
    }

    /// Below this, staging costs less than asking whether a peer's output is free.
    pub fn least_registered_bytes(&self) -> usize {
        4 * self.least_piece()
    }

    pub fn algorithm(&self, call: &Call) -> Algorithm {
        // What a rank sends in one shot. Up to the limit that costs less than a second hop.
        let sent = call.bytes().saturating_mul(self.ranks - 1);
        let short = sent <= if self.mapped { 1 << 20 } else { 128 << 10 };
        call.algorithm.unwrap_or(match call.collective {
            Collective::AllReduce if self.ranks > MAX_MESH_RANKS => Algorithm::Tree,
            // Through a queue, reading costs a round trip that writing does not.
            Collective::AllReduce | Collective::ReduceScatter if !short && self.mapped => {
                Algorithm::Pull
            }
            Collective::AllReduce if !short => Algorithm::TwoShot,
            Collective::Broadcast if self.ranks > MAX_MESH_RANKS => Algorithm::Tree,
            Collective::Broadcast if self.ranks > MAX_STAR_RANKS && !short => Algorithm::Tree,
            _ => Algorithm::OneShot,
        })
    }
}

//! Choosing a schedule. The choice may depend only on what is the same on all ranks.

use crate::{Algorithm, Call, Collective};

/// The largest job in which every rank may talk to every other.
const MAX_MESH_RANKS: usize = 32;
/// The largest job in which the root of a long broadcast sends to every rank itself.
const MAX_STAR_RANKS: usize = 8;

/// How the ranks reach one another.
#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub ranks: usize,
    /// Whether every rank's kernels can store to every other rank's memory.
    pub mapped: bool,
}

impl Topology {
    /// The most channels. Direct stores need many blocks to fill the link, while a queue needs few
    /// and is faster with long messages.
    pub fn max_channels(&self) -> usize {
        if self.mapped { 32 } else { 8 }
    }

    /// The shortest piece that is worth a channel. For direct stores it is one load for each thread
    /// of a block. For a queue it is a message that is long enough to outweigh the cost of posting
    /// it.
    pub fn min_piece_bytes(&self) -> usize {
        if self.mapped { 8 << 10 } else { 128 << 10 }
    }

    /// The shortest call that uses registered buffers directly. Below this, staging costs less than
    /// waiting for a peer to signal that its output is free.
    pub fn min_registered_bytes(&self) -> usize {
        4 * self.min_piece_bytes()
    }

    pub fn algorithm(&self, call: &Call) -> Algorithm {
        // The bytes that a rank would send with the one-shot algorithm. Up to the limit, sending
        // them costs less than a second hop.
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

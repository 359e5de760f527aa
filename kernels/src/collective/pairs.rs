//! What the kernel of `cuda/pairs.cu` is told. It runs sends and receives.

use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::Region;
use crate::channel::Handle;

/// The slots of a lane.
pub const PAIR_SLOTS: usize = 8;
/// The bytes of a lane before its slots. Its second word counts the slots that the peer has emptied.
pub const PAIR_COUNTER_BYTES: usize = 128;
/// The most lanes that one block serves.
pub const LANES_OF_A_BLOCK: usize = 64;
/// The most transfers that fit in the kernel's argument.
pub const INLINE_TRANSFERS: usize = 88;

/// What a [`Transfer`] does.
#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromZeros, IntoBytes, Immutable)]
#[non_exhaustive]
pub enum Direction {
    /// Sends the buffer to the peer.
    Send = 0,
    /// Receives it from the peer.
    Receive,
    /// Copies it to the target. The peer is this rank.
    Copy,
}

/// One message. Those with one peer and direction form a list, and run in its order.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
#[non_exhaustive]
pub struct Transfer {
    /// The application's bytes.
    pub buffer: u64,
    /// Where a copy goes.
    pub target: u64,
    /// Their length.
    pub bytes: u64,
    /// The index of the next of its list, or 0.
    pub next: u32,
    /// The other rank.
    pub peer: u16,
    /// The index of the peer's lanes in this rank's area.
    pub link: u16,
    /// The index of this rank's lanes in the peer's area.
    pub their_link: u16,
    /// What to do.
    pub direction: Direction,
    unused: u32,
}

/// What the transfers of a launch have in common.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[non_exhaustive]
pub struct PairJob {
    /// The queues.
    pub device: Handle,
    /// The area for mapped peers, which must start zeroed. It holds the lanes of each link.
    pub stored: Region,
    /// The area for all other peers. It may be the same.
    pub posted: Region,
    /// Points to two zeroed `u64` for each lane of each link: the pieces that it has sent and received.
    pub counts: u64,
    /// Points to the transfers if there are more than [`INLINE_TRANSFERS`], and is otherwise 0.
    pub overflow: u64,
    /// The size of a slot: a multiple of 16.
    pub slot_bytes: u32,
    /// The lanes of each link.
    pub lanes: u32,
    /// How many of those the longest transfer reaches.
    pub used_lanes: u32,
    /// How many lists there are. Their heads are the first transfers.
    pub lists: u32,
}

impl PairJob {
    /// A job with these areas, and nothing else yet.
    pub fn new(device: Handle, stored: Region, posted: Region) -> Self {
        Self {
            device,
            stored,
            posted,
            counts: 0,
            overflow: 0,
            slot_bytes: 0,
            lanes: 0,
            used_lanes: 0,
            lists: 0,
        }
    }
}

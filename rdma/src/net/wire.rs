//! The two kinds of control data on a net connection: the clear-to-send message and the end of a
//! stripe.

use zerocopy::little_endian::{I32, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{MAX_GROUP, MAX_RECEIVES};
use crate::settings::MAX_QUEUE_PAIRS;
use crate::{MAX_MEMBERS, MAX_TRANSFER};

/// A clear-to-send (CTS) message, which describes a posted receive to the sender. Only the header
/// and the first `count` targets are sent.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ClearToSend {
    pub slot: U16,
    pub count: U16,
    pub targets: [Target; MAX_GROUP],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Target {
    pub address: U64,
    pub len: U32,
    /// The key with each port of the receiver's NIC.
    pub rkeys: [U32; MAX_MEMBERS],
    pub tag: I32,
    /// What the receiver calls the buffer.
    pub number: U32,
}

impl ClearToSend {
    pub fn wire_len(&self) -> usize {
        std::mem::offset_of!(Self, targets) + usize::from(self.count.get()) * size_of::<Target>()
    }
}

/// A stripe is whole blocks in plain writes, which switches may route adaptively, and then a tail
/// of at most one block in a write with an immediate value, which they may not.
pub(super) const BLOCK: u32 = 8192;

/// The immediate value that ends a stripe. The tail's size comes with the completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct StripeEnd {
    /// The receive (5 bits).
    pub slot: usize,
    /// The buffer in its group (3 bits).
    pub buffer: usize,
    /// How many stripes the message has (7 bits, less one).
    pub stripes: usize,
    /// How many blocks precede the tail (17 bits).
    pub blocks: u32,
}

const _: () = assert!(MAX_RECEIVES == 1 << 5 && MAX_GROUP == 1 << 3 && MAX_QUEUE_PAIRS == 1 << 7);
const _: () = assert!((MAX_TRANSFER - 1) / (BLOCK as usize) < 1 << 17);

impl From<StripeEnd> for u32 {
    fn from(end: StripeEnd) -> Self {
        (end.slot | end.buffer << 5 | (end.stripes - 1) << 8) as u32 | end.blocks << 15
    }
}

impl From<u32> for StripeEnd {
    fn from(bits: u32) -> Self {
        let field = |shift: u32, width: u32| (bits >> shift & ((1 << width) - 1)) as usize;
        Self {
            slot: field(0, 5),
            buffer: field(5, 3),
            stripes: field(8, 7) + 1,
            blocks: bits >> 15,
        }
    }
}

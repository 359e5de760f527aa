//! Work requests (WQEs) in the mlx5 format: writing them, decoding them, and putting them into words.

mod atomic;
mod builder;
mod decode;
mod describe;
mod error;
mod extended;

pub(crate) use atomic::AtomicOperation;
pub use atomic::{Atomic, Width};
pub(crate) use builder::{AtomicSlot, Slot, WqeBuilder};
pub(crate) use decode::{MAX_INLINE, Operation, Request, decode};
pub(crate) use describe::describe;
pub(crate) use error::{AccessError, Side, WqeError, WqeResult};
pub(crate) use extended::{Dialect, Extended, MAX_LONG_INLINE, decode_extended};
use genever_gin_abi::mlx5::SLOT_BYTES;

/// A byte of a window, on whichever rank an operation names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "WindowOffset")]
pub struct Place {
    pub(crate) key: u32,
    pub(crate) offset: u64,
}

impl Place {
    /// Returns the place `bytes` further on. An offset that would overflow saturates, and so fails every check.
    pub(crate) fn after(self, bytes: u64) -> Self {
        Self { offset: self.offset.saturating_add(bytes), ..self }
    }
}

/// Returns where entry `index` lies in a ring of `depth` slots, which is a power of two.
#[inline(always)]
pub(crate) fn slot_address(ring: u64, depth: u32, index: u64) -> u64 {
    ring + (index & u64::from(depth - 1)) * SLOT_BYTES as u64
}

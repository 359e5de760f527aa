//! The atomics through which threads hand bytes over. In tests they are those of `model`, which lets
//! loom run the real code.

#[cfg(test)]
pub(crate) mod model;

#[cfg(not(test))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(test)]
pub(crate) use model::{AtomicU32, AtomicU64, fence, reads, writes};

/// Announces a plain read of bytes that are handed over.
#[cfg(not(test))]
pub(crate) fn reads(_start: *const u8, _length: usize) {}

/// Announces a plain write of bytes that are handed over.
#[cfg(not(test))]
pub(crate) fn writes(_start: *const u8, _length: usize) {}

//! Writing into a window with the CPU.
//!
//! Programs poll the words that a put delivers, and clear them. `memcpy` may write a word in parts, and
//! covers odd lengths with stores that overlap, which would write a cleared word again.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

use crate::wqe::Atomic;

/// Applies an atomic after all earlier stores of the thread, and returns the word's old value.
///
/// # Safety
/// `word` must be valid host memory, and aligned to the atomic's width.
pub(super) unsafe fn apply(word: u64, atomic: Atomic) -> u64 {
    let (set, fetch) = (Ordering::AcqRel, Ordering::Acquire);
    // SAFETY: passed on to the caller.
    let (Ok(old) | Err(old)) = unsafe {
        if atomic.is_wide() {
            AtomicU64::from_ptr(word as _).fetch_update(set, fetch, |old| Some(atomic.apply(old)))
        } else {
            let change = |old: u32| Some(atomic.apply(old.into()) as u32);
            let outcome = AtomicU32::from_ptr(word as _).fetch_update(set, fetch, change);
            outcome.map(u64::from).map_err(u64::from)
        }
    };
    old
}

/// Copies `length` bytes, after all earlier stores of the thread. Each aligned word of 4 or 8 bytes is
/// written once, by one store. The ranges may overlap.
///
/// # Safety
/// Both ranges must be valid host memory.
#[inline(always)]
pub(super) unsafe fn copy(source: u64, target: u64, length: u64) {
    fence(Ordering::Release);
    // SAFETY: passed on to the caller.
    unsafe {
        if length == 8 && target.is_multiple_of(8) {
            copy_piece(source, target, 8);
        } else {
            copy_pieces(source, target, length);
        }
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_pieces(source: u64, target: u64, length: u64) {
    // SAFETY: passed on to the caller. Every piece lies in the ranges, and starts aligned to its size.
    unsafe {
        if target > source && target - source < length {
            let mut end = length;
            while end > 0 {
                let size = piece_size(target + end, end);
                end -= size;
                copy_piece(source + end, target + end, size);
            }
            return;
        }
        let mut at = 0;
        while at < length {
            let size = piece_size(target + at, length - at);
            let pieces = if size == 8 { (length - at) / 8 } else { 1 };
            for _ in 0..pieces {
                copy_piece(source + at, target + at, size);
                at += size;
            }
        }
    }
}

/// The longest piece of at most `left` bytes that is aligned if it starts or ends at `address`.
#[inline(always)]
fn piece_size(address: u64, left: u64) -> u64 {
    [8, 4].into_iter().find(|&size| address.is_multiple_of(size) && left >= size).unwrap_or(1)
}

/// # Safety
/// Both must point to `size` bytes, to which `target` is aligned.
#[inline(always)]
unsafe fn copy_piece(source: u64, target: u64, size: u64) {
    // SAFETY: passed on to the caller.
    unsafe {
        match size {
            8 => AtomicU64::from_ptr(target as _)
                .store((source as *const u64).read_unaligned(), Ordering::Relaxed),
            4 => AtomicU32::from_ptr(target as _)
                .store((source as *const u32).read_unaligned(), Ordering::Relaxed),
            _ => AtomicU8::from_ptr(target as _).store(*(source as *const u8), Ordering::Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_overlap_and_alignment_gives_the_bytes_of_memmove() {
        for (from, to, length) in
            (0..24).flat_map(|from| (0..24).flat_map(move |to| (0..40).map(move |n| (from, to, n))))
        {
            let mut memory: Vec<u8> = (0..64).collect();
            let mut expected = memory.clone();
            expected.copy_within(from..from + length, to);
            let start = memory.as_mut_ptr() as u64;
            // SAFETY: both ranges lie in the vector.
            unsafe { copy(start + from as u64, start + to as u64, length as u64) };
            assert_eq!(memory, expected, "{length} bytes from {from} to {to}");
        }
    }
}

//! Atomics on a word of 4 or 8 bytes, with the meaning that mlx5's masked atomics have.

use genever_kernels::engine::{ATOMIC_COMPARES, ATOMIC_IS_WIDE};

use super::Place;

/// The size of the word that an [`Atomic`] works on. The word must be aligned to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Width {
    /// 4 bytes.
    U32,
    /// 8 bytes.
    U64,
}

/// A change to a word that nothing can divide. Operands are cut to the word's width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// [`ATOMIC_COMPARES`] and [`ATOMIC_IS_WIDE`].
    pub(crate) form: u8,
    /// The addend or the new value, the expected value, and the masks of those two.
    pub(crate) operands: [u64; 4],
}

impl Atomic {
    pub(crate) const FORMS: u8 = ATOMIC_COMPARES | ATOMIC_IS_WIDE;

    /// Adds to each field of the word. A bit of `boundaries` is the top bit of a field, and passes no carry on.
    pub fn masked_add(width: Width, addend: u64, boundaries: u64) -> Self {
        Self::new(0, width, [addend, 0, boundaries, 0])
    }

    /// Sets the bits of `value_mask` from `value`, if the bits of `expected_mask` are those of `expected`.
    pub fn masked_compare_swap(
        width: Width,
        (expected, expected_mask): (u64, u64),
        (value, value_mask): (u64, u64),
    ) -> Self {
        Self::new(ATOMIC_COMPARES, width, [value, expected, value_mask, expected_mask])
    }

    /// Adds, and wraps on overflow.
    pub fn add(width: Width, addend: u64) -> Self {
        Self::masked_add(width, addend, 0)
    }

    /// Leaves the word as it is.
    pub fn fetch(width: Width) -> Self {
        Self::add(width, 0)
    }

    /// Inverts `bits`.
    pub fn xor(width: Width, bits: u64) -> Self {
        Self::masked_add(width, bits, u64::MAX)
    }

    /// Clears all but `bits`.
    pub fn and(width: Width, bits: u64) -> Self {
        Self::masked_compare_swap(width, (0, 0), (0, !bits))
    }

    /// Sets `bits`.
    pub fn or(width: Width, bits: u64) -> Self {
        Self::masked_compare_swap(width, (0, 0), (bits, bits))
    }

    /// Replaces the word.
    pub fn swap(width: Width, value: u64) -> Self {
        Self::masked_compare_swap(width, (0, 0), (value, u64::MAX))
    }

    /// Replaces the word if it is `expected`.
    pub fn compare_swap(width: Width, expected: u64, value: u64) -> Self {
        Self::masked_compare_swap(width, (expected, u64::MAX), (value, u64::MAX))
    }

    /// Returns the word's old value, given the bytes at the place of the result. As on a ConnectX, a result
    /// of 4 bytes is big-endian and one of 8 bytes is in the host's order.
    pub fn fetched(self, result: [u8; 8]) -> u64 {
        if self.is_wide() { u64::from_ne_bytes(result) } else { u64::from_be_bytes(result) >> 32 }
    }

    /// The inverse of [`Atomic::fetched`]. The result is the first [`Atomic::bytes`] of these.
    pub(crate) fn result(self, old: u64) -> [u8; 8] {
        if self.is_wide() { old.to_ne_bytes() } else { (old << 32).to_be_bytes() }
    }

    fn new(form: u8, width: Width, operands: [u64; 4]) -> Self {
        let form = form | if width == Width::U64 { ATOMIC_IS_WIDE } else { 0 };
        Self::of_form(form, operands)
    }

    /// Makes an atomic of untrusted parts.
    pub(crate) fn of_form(form: u8, operands: [u64; 4]) -> Self {
        let uncut = Self { form: form & Self::FORMS, operands };
        Self { operands: operands.map(|operand| uncut.cut(operand)), ..uncut }
    }

    pub(crate) fn is_wide(self) -> bool {
        self.form & ATOMIC_IS_WIDE != 0
    }

    pub(crate) fn compares(self) -> bool {
        self.form & ATOMIC_COMPARES != 0
    }

    /// Returns true if it is an add or a compare-and-swap of a whole 64-bit word, which any RDMA NIC has.
    pub(crate) fn is_standard(self) -> bool {
        let mask = if self.compares() { u64::MAX } else { 0 };
        self.is_wide() && self.operands[2..] == [mask; 2]
    }

    pub(crate) fn bytes(self) -> u32 {
        if self.is_wide() { 8 } else { 4 }
    }

    fn cut(self, value: u64) -> u64 {
        if self.is_wide() { value } else { value & u64::from(u32::MAX) }
    }

    /// Returns what the word becomes. `kernels/cuda/engine/atomic.cuh` computes the same.
    pub(crate) fn apply(self, old: u64) -> u64 {
        let [value, expected, mask, expected_mask] = self.operands;
        if !self.compares() {
            self.cut((old & !mask).wrapping_add(value & !mask) ^ ((old ^ value) & mask))
        } else if (old ^ expected) & expected_mask == 0 {
            (old & !mask) | (value & mask)
        } else {
            old
        }
    }
}

/// An atomic with its word and the place of its result. It is packed so that it does not make every
/// [`Operation`](super::Operation) longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed)]
pub(crate) struct AtomicOperation {
    /// The atomic's form, and [`AtomicOperation::FETCHES`].
    form: u8,
    result_offset: [u8; 6],
    operands: [u64; 4],
    offset: u64,
    key: u32,
    result_key: u32,
}

impl AtomicOperation {
    const FETCHES: u8 = 0x80;
    /// No window is this long, so a greater offset still fails its check when it is cut down to this.
    const MAX_RESULT_OFFSET: u64 = (1 << 48) - 1;

    pub fn new(atomic: Atomic, remote: Place, result: Option<Place>) -> Self {
        let Place { key: result_key, offset } = result.unwrap_or_default();
        let [result_offset @ .., _, _] = offset.min(Self::MAX_RESULT_OFFSET).to_le_bytes();
        Self {
            form: atomic.form | if result.is_some() { Self::FETCHES } else { 0 },
            result_offset,
            operands: atomic.operands,
            offset: remote.offset,
            key: remote.key,
            result_key,
        }
    }

    pub fn atomic(&self) -> Atomic {
        Atomic { form: self.form & Atomic::FORMS, operands: self.operands }
    }

    pub fn remote(&self) -> Place {
        Place { key: self.key, offset: self.offset }
    }

    /// Where on this rank the word's old value goes, unless it is discarded.
    pub fn result(&self) -> Option<Place> {
        let mut offset = [0; 8];
        offset[..6].copy_from_slice(&self.result_offset);
        let place = Place { key: self.result_key, offset: u64::from_le_bytes(offset) };
        (self.form & Self::FETCHES != 0).then_some(place)
    }

    pub fn with_remote_key(self, key: u32) -> Self {
        Self { key, ..self }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn the_named_atomics_are_plain_arithmetic(old: u64, value: u64, other: u64) {
            for (width, all) in [(Width::U32, 0xffff_ffff), (Width::U64, u64::MAX)] {
                let old = old & all;
                for (atomic, expected) in [
                    (Atomic::add(width, value), old.wrapping_add(value)),
                    (Atomic::fetch(width), old),
                    (Atomic::xor(width, value), old ^ value),
                    (Atomic::and(width, value), old & value),
                    (Atomic::or(width, value), old | value),
                    (Atomic::swap(width, value), value),
                    (Atomic::compare_swap(width, old, value), value),
                    (Atomic::compare_swap(width, old ^ (other | 1), value), old),
                ] {
                    prop_assert_eq!(atomic.apply(old), expected & all);
                }
            }
        }

        #[test]
        fn no_carry_leaves_a_field(old: [u8; 8], addend: [u8; 8]) {
            let atomic = Atomic::masked_add(Width::U64, u64::from_le_bytes(addend), 0x8080_8080_8080_8080);
            let sums: [u8; 8] = std::array::from_fn(|at| old[at].wrapping_add(addend[at]));
            prop_assert_eq!(atomic.apply(u64::from_le_bytes(old)).to_le_bytes(), sums);
        }
    }
}

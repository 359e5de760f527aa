//! How an all-reduce divides its vector. Stripes proceed independently, and each rank sums one part
//! of each stripe.

use std::ops::Range;

/// The most stripes, and so blocks of the kernel.
pub const MAX_STRIPES: usize = 32;
/// A further stripe pays only if its parts have this many elements.
const MIN_PART: usize = 16 << 10;
/// The kernel sums whole groups of this many elements.
const GROUP: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub count: usize,
    pub ranks: usize,
    pub stripes: usize,
    /// Elements in each part but the last few, which may be shorter or empty.
    pub part: usize,
}

impl Plan {
    pub fn new(count: usize, ranks: usize, most_stripes: usize) -> Self {
        let stripes = (count / (ranks * MIN_PART)).clamp(1, most_stripes);
        Self {
            count,
            ranks,
            stripes,
            part: count.div_ceil(stripes * ranks).next_multiple_of(GROUP),
        }
    }

    /// The elements of the first stripe that `owner` sums.
    pub fn part_of(&self, owner: usize) -> Range<usize> {
        let start = owner * self.part;
        start..self.count.clamp(start, start + self.part)
    }
}

/// Byte offsets in the window. The scratch vector receives rank `r`'s terms where part `r` would be.
#[derive(Clone, Copy, Debug)]
pub struct Vectors {
    pub input: usize,
    pub output: usize,
    pub scratch: usize,
}

impl Vectors {
    /// Leaves room for the padding of any plan of up to `capacity` elements.
    pub fn new(capacity: usize, ranks: usize) -> Self {
        let bytes =
            (size_of::<f32>() * (capacity + MAX_STRIPES * ranks * GROUP)).next_multiple_of(4096);
        Self { input: 0, output: bytes, scratch: 2 * bytes }
    }

    pub fn bytes(&self) -> usize {
        3 * self.output
    }
}

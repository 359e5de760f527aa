//! What the fuzz targets call. Each function panics if the code under test does anything but what a
//! plain model of it does.

use crate::memory::MemoryKind;
use crate::window::{Entry, Part, WindowTable};

/// Decodes, checks and executes WQEs.
pub fn wqes(bytes: &[u8]) {
    crate::engine::fuzzing::wqes(Input(bytes));
}

/// Feeds one of the parsers of what peers send. The first byte says which.
pub fn wire(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.below(8) {
        0 | 1 => crate::engine::stream::fuzzing::target_hears_anything(input),
        2 | 3 => crate::engine::stream::fuzzing::both_ends_outlive_breaks(input),
        4 => crate::net::fuzzing::receiver_hears_anything(input),
        5 if input.skip_mark() => crate::net::fuzzing::a_stream_outlives_moves(input),
        5 => crate::net::fuzzing::replay_buffer_keeps_the_stream(input),
        6 if input.0.first() >= Some(&0xc0) => crate::socket::fuzzing::paths_hear_anything(input),
        6 => crate::socket::fuzzing::listener_hears_anything(input),
        _ if input.skip_mark() => crate::socket::fuzzing::connections_follow_the_paths(input),
        _ => crate::bootstrap::fuzzing::tree_hears_anything(input),
    }
}

/// A fuzzer's bytes. Zeros follow their end.
pub(crate) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap_or_default()
    }

    /// Takes the next byte if it is 0xff, which chooses a slow target. Returns true if it is.
    fn skip_mark(&mut self) -> bool {
        self.0.strip_prefix(&[0xff]).map(|rest| self.0 = rest).is_some()
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        let bytes = self.take(N);
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        let wide = limit > 256;
        (if wide { u16::from_le_bytes(self.array()).into() } else { self.array::<1>()[0] as usize })
            % limit
    }
}

/// The number in `bytes`, most significant first.
pub(crate) fn number<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> u64 {
    bytes.into_iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Memory with windows in it. All of it is compared with the model's, so the gaps serve as guards.
pub(crate) struct Arena {
    memory: *mut [u64],
    pub windows: WindowTable,
    /// The valid keys, with each rank's bytes.
    parts: Vec<(u32, [std::ops::Range<usize>; 2])>,
    is_staging: bool,
}

impl Arena {
    pub const BYTES: usize = 4096;
    /// The keys of the group's two windows.
    pub const KEYS: [u32; 2] = [0x2_0000, 0x1_0001];

    /// Also has a window of another group, and one that is gone. No byte is 0.
    pub fn new(group: u32) -> Self {
        Self::with_staging(group, false)
    }

    /// As [`Arena::new`], and says whether the windows are staging windows.
    pub fn with_staging(group: u32, is_staging: bool) -> Self {
        let words = (0..Self::BYTES as u64 / 8)
            .map(|at| at.wrapping_mul(0x9e37_79b9_7f4a_7c15) | (u64::MAX / 255));
        let memory = Box::into_raw(words.collect::<Box<[u64]>>());
        let mut arena =
            Self { memory, windows: WindowTable::default(), parts: Vec::new(), is_staging };
        let gone = arena.register(group, [0..64, 0..64]);
        arena.windows.release(gone);
        // Some are not aligned, and ranks' sizes differ.
        for parts in [[64..1064, 1128..1928], [2003..2803, 2868..3869]] {
            let key = arena.register(group, parts.clone());
            arena.parts.push((key, parts));
        }
        arena.register(group + 1, [3936..4000, 4000..4064]);
        assert!(arena.parts.iter().map(|(key, _)| *key).eq(Self::KEYS));
        arena
    }

    fn register(&mut self, group: u32, ranges: [std::ops::Range<usize>; 2]) -> u32 {
        let key = self.windows.reserve().unwrap();
        let part = |range: std::ops::Range<usize>| {
            let (base, length) =
                (self.memory.expose_provenance() + range.start, range.len() as u64);
            let (base, kind) = (base as u64, MemoryKind::Host);
            Part {
                key,
                length,
                base,
                mapped: Some(base),
                kind,
                rkey: None,
                is_staging: self.is_staging,
            }
        };
        let parts = ranges.map(part).into();
        self.windows.fill(key, Entry { group, parts, views: 0, region: None });
        key
    }

    /// The model's lookup: where in the arena these bytes of `rank` start, if it has them all.
    pub fn find(&self, rank: usize, key: u64, offset: u64, length: u64) -> Option<usize> {
        let (_, ranges) = self.parts.iter().find(|(its_key, _)| u64::from(*its_key) == key)?;
        let fits = u128::from(offset) + u128::from(length) <= ranges[rank].len() as u128;
        fits.then(|| ranges[rank].start + offset as usize)
    }

    /// The address at which a window of `rank` starts, or 0 if there is none with that key.
    pub fn origin(&self, rank: usize, key: u64) -> u64 {
        self.find(rank, key, 0, 0).map_or(0, |start| (self.memory.addr() + start) as u64)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is the arena's, and nothing else uses it while the arena is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.memory.cast(), Self::BYTES) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: `new` made it from a box.
        drop(unsafe { Box::from_raw(self.memory) });
    }
}

/// The model's atomic on a little-endian word of 4 or 8 `bytes`. Returns its result, which for 4 is big-endian.
pub(crate) fn update(
    memory: &mut [u8],
    at: usize,
    bytes: usize,
    change: impl FnOnce(u64) -> u64,
) -> Vec<u8> {
    let word = &mut memory[at..][..bytes];
    let mut result = word.to_vec();
    word.copy_from_slice(&change(number(result.iter().rev())).to_le_bytes()[..bytes]);
    if bytes == 4 {
        result.reverse();
    }
    result
}

/// The model's masked add, a bit at a time.
pub(crate) fn masked_add(old: u64, addend: u64, boundaries: u64) -> u64 {
    let (mut sum, mut carry) = (0, 0);
    for bit in 0..64 {
        let column = (old >> bit & 1) + (addend >> bit & 1) + carry;
        sum |= (column & 1) << bit;
        carry = if boundaries >> bit & 1 == 1 { 0 } else { column >> 1 };
    }
    sum
}

/// The model's masked compare-and-swap, with the operands in the order of a WQE.
pub(crate) fn masked_swap(old: u64, [swap, compare, swap_mask, compare_mask]: [u64; 4]) -> u64 {
    if old & compare_mask == compare & compare_mask {
        old ^ ((old ^ swap) & swap_mask)
    } else {
        old
    }
}

/// A device on the loopback interface.
pub(crate) fn loopback() -> &'static (crate::Device, crate::Settings) {
    static LOOPBACK: std::sync::LazyLock<(crate::Device, crate::Settings)> =
        std::sync::LazyLock::new(|| {
            let variables = [("NCCL_SOCKET_IFNAME", "lo"), ("GENEVER_LINK", "tcp")];
            let settings = crate::Settings::from_variables(
                variables.map(|(name, value)| (name.into(), value.into())),
            )
            .unwrap();
            (crate::devices(&settings).unwrap().remove(0), settings)
        });
    &LOOPBACK
}

#[test]
fn the_seeds_pass() {
    for (name, target) in [("wqes", wqes as fn(&[u8])), ("wire", wire)] {
        let folder = format!("{}/../fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
        let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let replay = |path| {
            println!("{path:?}");
            target(&std::fs::read(path).unwrap());
        };
        assert!(paths.map(replay).count() > 10);
    }
}

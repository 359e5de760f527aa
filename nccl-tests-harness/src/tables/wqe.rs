//! The WQEs that NCCL's device code writes.
//!
//! Numbers and offsets are spelled out here as NCCL's headers have them, and not taken from `gin-abi`,
//! so that one misreading cannot pass on both sides.

/// Device code leaves reserved bytes and the tail of a slot as they were.
const JUNK: u8 = 0xd7;
const LONGEST_PIECE: usize = 1 << 30;

/// A byte of a registered region.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// The region's key.
    pub key: u32,
    /// The distance from its start.
    pub offset: u64,
}

/// A work request before it has a slot. The fields are public, so that a test can corrupt them.
#[derive(Clone, Copy, Debug)]
pub struct Wqe {
    /// `MLX5_OPCODE_*`.
    pub opcode: u8,
    /// `opmod`.
    pub modifier: u8,
    /// `ds`: the length in 16-byte segments.
    pub segments: u8,
    /// The bytes that it puts or gets.
    pub(super) payload: u64,
    slot: [u8; 64],
}

impl Wqe {
    fn new(opcode: u8, segments: u8, payload: usize) -> Self {
        Self { opcode, modifier: 0, segments, payload: payload as u64, slot: [JUNK; 64] }
    }

    fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self.slot[at..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn remote(self, place: Place) -> Self {
        self.with(16, &place.offset.to_be_bytes()).with(24, &place.key.to_be_bytes())
    }

    fn data(self, at: usize, place: Place, length: usize) -> Self {
        self.with(at, &u32::try_from(length).unwrap().to_be_bytes())
            .with(at + 4, &place.key.to_be_bytes())
            .with(at + 8, &place.offset.to_be_bytes())
    }

    /// NOP.
    pub fn nop() -> Self {
        Self::new(0x00, 1, 0)
    }

    /// RDMA_WRITE.
    pub fn write(local: Place, remote: Place, length: usize) -> Self {
        Self::new(0x08, 3, length).remote(remote).data(32, local, length)
    }

    /// RDMA_WRITE of inline bytes: `putValue`.
    pub fn inline(bytes: &[u8], remote: Place) -> Self {
        let length = 0x8000_0000 | bytes.len() as u32;
        Self::new(0x08, 3, bytes.len())
            .remote(remote)
            .with(32, &length.to_be_bytes())
            .with(36, bytes)
    }

    /// RDMA_READ.
    pub fn read(local: Place, remote: Place, length: usize) -> Self {
        Self { opcode: 0x10, ..Self::write(local, remote, length) }
    }

    /// ATOMIC_FA, whose result goes to `sink`.
    pub fn add(remote: Place, addend: u64, sink: Place) -> Self {
        Self::new(0x12, 4, 0).remote(remote).with(32, &addend.to_be_bytes()).data(48, sink, 8)
    }

    /// WAIT for WQE `index` of the queue whose completion queue has that `number`.
    pub fn wait(number: u32, index: u64) -> Self {
        Self::new(0x0f, 2, 0)
            .with(24, &(index as u32).to_be_bytes())
            .with(28, &number.to_be_bytes())
    }

    /// DUMP.
    pub fn dump(sink: Place) -> Self {
        Self::new(0x23, 2, 0).data(16, sink, 1)
    }

    /// A put or a get of any length, as `piece` makes them: a NOP if it is empty, and split at 1 GiB.
    pub fn transfer(
        piece: fn(Place, Place, usize) -> Self,
        local: Place,
        remote: Place,
        length: usize,
    ) -> Vec<Self> {
        let piece = |done: usize| {
            let [local, remote] =
                [local, remote].map(|place| Place { offset: place.offset + done as u64, ..place });
            piece(local, remote, (length - done).min(LONGEST_PIECE))
        };
        if length == 0 {
            return vec![Self::nop()];
        }
        (0..length).step_by(LONGEST_PIECE).map(piece).collect()
    }

    /// The slot's bytes, given the second word of the control segment.
    pub(super) fn encode(self, index: u64, queue_and_segments: [u8; 4]) -> [u8; 64] {
        let [.., high, low] = index.to_be_bytes();
        self.with(0, &[self.modifier, high, low, self.opcode])
            .with(4, &queue_and_segments)
            .with(11, &[0x08])
            .slot
    }
}

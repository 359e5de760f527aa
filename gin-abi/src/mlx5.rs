//! mlx5 work requests (WQEs) and completions (CQEs), as far as GIN uses them.
//!
//! A WQE is a run of 16-byte segments. GIN gives each WQE one 64-byte slot of the send ring, and
//! leaves reserved bytes and the unused tail of the slot uninitialised. NVSHMEM also writes WQEs that
//! go on in the next slots.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of a ring slot, for WQEs and CQEs alike.
pub const SLOT_BYTES: usize = 64;
/// The size of a WQE segment.
pub const SEGMENT_BYTES: usize = 16;
/// The most bytes that one WQE moves. Device code splits longer transfers.
pub const MAX_TRANSFER: u64 = 1 << 30;
/// `MLX5_INLINE_SEG`: marks a data segment whose bytes follow its length.
pub const INLINE: u32 = 0x8000_0000;
/// `MLX5_INVALID_LKEY`: a key that no region has.
pub const INVALID_KEY: u32 = 0x100;
/// `MLX5_WQE_CTRL_CQ_UPDATE`: the WQE wants a completion.
pub const COMPLETION_WANTED: u8 = 0x08;
/// `MLX5_WQE_CTRL_FENCE`: the WQE starts only when the reads and atomics before it have completed.
pub const FENCE: u8 = 0x80;

/// [`ControlSegment::modifier`] of a masked atomic of 4 bytes.
pub const MASKED_4_BYTES: u8 = 8;
/// [`ControlSegment::modifier`] of a masked atomic of 8 bytes.
pub const MASKED_8_BYTES: u8 = 9;

/// `MLX5_OPCODE_*`.
pub mod opcode {
    /// Does nothing: a put or get of no bytes.
    pub const NOP: u8 = 0x00;
    /// A put.
    pub const RDMA_WRITE: u8 = 0x08;
    /// Holds its queue until another queue has completed a given WQE.
    pub const WAIT: u8 = 0x0f;
    /// A get.
    pub const RDMA_READ: u8 = 0x10;
    /// A 64-bit compare-and-swap.
    pub const ATOMIC_CS: u8 = 0x11;
    /// A 64-bit fetch-add: a signal or a counter.
    pub const ATOMIC_FA: u8 = 0x12;
    /// A compare-and-swap of some bits of a word, whose width is the WQE's modifier.
    pub const ATOMIC_MASKED_CS: u8 = 0x14;
    /// A fetch-add to each field of a word, whose width is the WQE's modifier.
    pub const ATOMIC_MASKED_FA: u8 = 0x15;
    /// Reads a local byte, which makes earlier gets visible.
    pub const DUMP: u8 = 0x23;
}

/// `MLX5_CQE_SYNDROME_*`: why a completion is an error.
pub mod syndrome {
    /// A length is out of bounds.
    pub const LOCAL_LENGTH: u8 = 0x01;
    /// The WQE is malformed.
    pub const LOCAL_OPERATION: u8 = 0x02;
    /// The local key or range is wrong.
    pub const LOCAL_PROTECTION: u8 = 0x04;
    /// An earlier WQE failed the queue.
    pub const FLUSHED: u8 = 0x05;
    /// The request is not one that the peer can serve, such as an unaligned fetch-add.
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    /// The remote key or range is wrong.
    pub const REMOTE_ACCESS: u8 = 0x13;
    /// The peer does not answer.
    pub const RETRIES_EXCEEDED: u8 = 0x15;
}

/// `MLX5_CQE_REQ`, in the high nibble of [`Completion::op_own`]: success.
pub const CQE_SUCCESS: u8 = 0;
/// `MLX5_CQE_REQ_ERR`, in the high nibble of [`Completion::op_own`].
pub const CQE_ERROR: u8 = 13;
/// [`Completion::op_own`] of a slot that was never written. A zeroed slot would read as complete.
pub const CQE_EMPTY: u8 = 0xf1;

/// Where in [`Completion::reserved`] an error has the vendor's syndrome.
pub const VENDOR_SYNDROME: usize = 54;

/// The first segment of every WQE (`mlx5_wqe_ctrl_seg`).
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct ControlSegment {
    /// `opmod`.
    pub modifier: u8,
    /// The low 16 bits of the WQE's index.
    pub index: U16,
    /// One of [`opcode`].
    pub opcode: u8,
    /// `qpn_ds`: the queue's number above the WQE's length in segments (8 bits).
    pub queue_and_segments: U32,
    /// Uninitialised.
    pub reserved: [u8; 3],
    /// `fm_ce_se`.
    pub flags: u8,
    /// Unused by GIN.
    pub immediate: U32,
}

/// Where an RDMA operation lands (`mlx5_wqe_raddr_seg`).
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct RemoteSegment {
    /// An offset, since GIN's regions are zero-based.
    pub address: U64,
    /// `rkey`.
    pub key: U32,
    /// Uninitialised.
    pub reserved: [u8; 4],
}

/// A local buffer (`mlx5_wqe_data_seg`), or with [`INLINE`] in `length` the bytes themselves.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct DataSegment {
    /// `byte_count`.
    pub length: U32,
    /// `lkey`.
    pub key: U32,
    /// An offset, since GIN's regions are zero-based.
    pub address: U64,
}

/// The operands of an atomic (`mlx5_wqe_atomic_seg`).
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct AtomicSegment {
    /// `swap_add`.
    pub addend: U64,
    /// Unused by a fetch-add.
    pub compare: U64,
}

/// What a WAIT waits for (`mlx5_wqe_wait_seg`).
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct WaitSegment {
    /// Uninitialised.
    pub reserved: [u8; 8],
    /// `max_index`: the low 32 bits of the awaited WQE's index.
    pub index: U32,
    /// `qpn_cqn`: the number of that WQE's completion queue.
    pub queue: U32,
}

/// A CQE, with the fields that successes (`mlx5_cqe64`) and errors (`mlx5_err_cqe`) give a sender.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Completion {
    /// Of use to receivers only.
    pub reserved: [u8; 55],
    /// One of [`syndrome`], in an error.
    pub syndrome: u8,
    /// The WQE's opcode above the queue's number (24 bits).
    pub opcode_and_queue: U32,
    /// The low 16 bits of the WQE's index.
    pub wqe_counter: U16,
    /// Unused.
    pub signature: u8,
    /// The kind of completion (high nibble) and the parity of the ring's lap (bit 0).
    pub op_own: u8,
}

const _: () = {
    assert!(
        size_of::<ControlSegment>() == SEGMENT_BYTES && size_of::<RemoteSegment>() == SEGMENT_BYTES
    );
    assert!(
        size_of::<DataSegment>() == SEGMENT_BYTES && size_of::<AtomicSegment>() == SEGMENT_BYTES
    );
    assert!(size_of::<WaitSegment>() == SEGMENT_BYTES && size_of::<Completion>() == SLOT_BYTES);
};

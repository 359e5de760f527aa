//! The structures that NCCL's GDA-KI device code reads and writes.
//!
//! Pointers are `u64` here because they usually point into GPU memory. Keys are stored big-endian:
//! kernels copy them into WQEs unswapped.
//!
//! | Kernels built with | Queue | Context |
//! |---|---|---|
//! | 2.28.7 to 2.29.7 | [`QueueV0`] | the first [`CONTEXT_V1_BYTES`] of [`Context`] |
//! | 2.30.3, 2.30.4 | [`QueueV1`] | the same |
//! | 2.30.7 and later | [`QueueV1`] | [`Context`] |

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// `nic_handler`: the kernel writes the doorbell, then the doorbell record, then the doorbell again.
pub const HANDLER_GPU_DOORBELL: u32 = 2;
/// `nic_handler`: the kernel raises a 64-bit word of host memory to the next free index, and a CPU rings.
pub const HANDLER_CPU: u32 = 1;
/// `nic_handler`, from 2.29.7: the kernel writes the doorbell once, and no record.
pub const HANDLER_GPU_RECORDLESS: u32 = 10;
/// `mem_type`: the rings are in GPU memory.
pub const MEMORY_GPU: u32 = 2;

/// The signals or the counters of one context (`ncclGinGdakiGlobalGPUBufferTable`).
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Table {
    /// Points to this context's 64-bit values.
    pub buffer: u64,
    /// Points to one key for each rank.
    pub rkeys: u64,
    /// The local key.
    pub lkey: U32,
    /// How many values of the registered region precede `buffer`. Padding before 2.29.7.
    pub offset: u32,
}

/// `ncclGinGdakiGPUContext`.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Context {
    /// Points to one queue for each peer.
    pub gdqp: u64,
    /// Points to one queue to this rank for each peer; it counts the main queue's completions.
    pub companion_gdqp: u64,
    /// The counters.
    pub counters_table: Table,
    /// The signals.
    pub signals_table: Table,
    /// The key of the 8 bytes that receive the results of fetch-adds. Nothing reads them.
    pub sink_buffer_lkey: U32,
    /// From 2.32: 0 makes kernels skip the flush after a get.
    pub use_mcst: u8,
    /// Zero.
    pub reserved: [u8; 3],
    /// Points to a zeroed `u64` for each peer.
    pub last_issued_get: u64,
    /// Points to a zeroed `u64` for each peer.
    pub last_visible_get: u64,
}

/// The stride of the context array before backend version 2.
pub const CONTEXT_V1_BYTES: usize = core::mem::offset_of!(Context, last_issued_get);

/// A registered window (`ncclGinGdakiMemHandle`).
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Window {
    /// Points to one key for each rank.
    pub rkeys: u64,
    /// The local key, the same toward every peer.
    pub lkey: U32,
    /// Zero.
    pub reserved: u32,
}

/// The start of `doca_gpu_dev_verbs_qp`, which all releases share.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct QueueHead {
    /// Slots before this index are reserved.
    pub sq_rsvd_index: u64,
    /// Slots before this index are written.
    pub sq_ready_index: u64,
    /// Slots before this index have been announced by a doorbell.
    pub sq_wqe_pi: u64,
    /// The queue's number.
    pub sq_num: u32,
    /// The number, shifted left by 8.
    pub sq_num_shift8: u32,
}

/// The part of `doca_gpu_dev_verbs_qp` from `sq_wqe_daddr` to `cq_sq`, which all releases share.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct QueueRings {
    /// Points to the send ring.
    pub sq_wqe_daddr: u64,
    /// Points to the doorbell record: the low 16 bits of the next free index, as a big-endian `u32`.
    pub sq_dbrec: u64,
    /// Points to the 8-byte doorbell.
    pub sq_db: u64,
    /// The receive queue, which GIN does not use. Genever's own header reads the first two.
    pub reserved: [u64; 9],
    /// The completion queue.
    pub cq_sq: CompletionQueue,
}

/// `doca_gpu_dev_verbs_cq`, without the padding that 2.30.3 appended.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct CompletionQueue {
    /// Points to the completion ring.
    pub cqe_daddr: u64,
    /// The number by which a WAIT names this queue.
    pub cq_num: u32,
    /// Slots in the ring: a power of two.
    pub cqe_num: u32,
    /// Points to a doorbell record that kernels never write.
    pub dbrec: u64,
    /// Completions before this index have been seen.
    pub cqe_ci: u64,
    /// `cqe_num - 1`.
    pub cqe_mask: u32,
    /// 64.
    pub cqe_size: u8,
    /// From 2.31.2: 0 is a ring with one CQE for each WQE.
    pub cq_type: u8,
    /// Zero.
    pub reserved: [u8; 2],
    /// Zero.
    pub cqe_rsvd: u64,
    /// [`MEMORY_GPU`].
    pub mem_type: u32,
    /// Zero.
    pub padding: u32,
}

/// `doca_gpu_dev_verbs_qp` up to 2.29.7.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct QueueV0 {
    /// Indices and the queue's number.
    pub head: QueueHead,
    /// The second word of a control segment, for WQEs of 0 to 4 segments.
    pub sq_num_shift8_be: [U32; 5],
    /// Held while a thread rings the doorbell.
    pub sq_lock: u32,
    /// Slots in the send ring: a power of two.
    pub sq_wqe_num: u16,
    /// `sq_wqe_num - 1`.
    pub sq_wqe_mask: u16,
    /// Zero.
    pub padding: u32,
    /// Rings and doorbells.
    pub rings: QueueRings,
    /// Unused.
    pub reserved: [u64; 7],
    /// [`HANDLER_GPU_DOORBELL`].
    pub nic_handler: u32,
    /// [`MEMORY_GPU`].
    pub mem_type: u32,
}

/// `doca_gpu_dev_verbs_qp` from 2.30.3.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct QueueV1 {
    /// Indices and the queue's number.
    pub head: QueueHead,
    /// The second word of a control segment, for WQEs of 0 to 5 segments.
    pub sq_num_shift8_be: [U32; 6],
    /// Held while a thread rings the doorbell.
    pub sq_lock: u32,
    /// Slots in the send ring: a power of two.
    pub sq_wqe_num: u16,
    /// `sq_wqe_num - 1`.
    pub sq_wqe_mask: u16,
    /// Rings and doorbells.
    pub rings: QueueRings,
    /// Unused.
    pub reserved: [u64; 9],
    /// [`HANDLER_GPU_DOORBELL`].
    pub nic_handler: u32,
    /// [`MEMORY_GPU`].
    pub mem_type: u32,
}

const _: () = {
    assert!(size_of::<Context>() == 88 && CONTEXT_V1_BYTES == 72);
    assert!(size_of::<QueueV0>() == 280 && size_of::<QueueV1>() == 296);
};

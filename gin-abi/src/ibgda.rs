//! The structures that NVSHMEM's GPU-initiated (IBGDA) device code reads and writes.
//!
//! As in [`device`](crate::device), pointers are `u64` and keys are big-endian. Fields that are called
//! `padding` or `reserved` are zero.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// `qp_type` of a reliable connection, whose WQEs have no address vector.
pub const QUEUE_TYPE_RC: u32 = 3;
/// The values of a `map_type` by their names in NVSHMEM's variables: what picks a thread's queue.
pub const MAP_TYPES: [(&str, u32); 3] = [("cta", 0), ("sm", 1), ("warp", 2)];
/// The least depth of a queue, on which device code relies.
pub const MIN_DEPTH: usize = 128;
/// The greatest depth.
pub const MAX_DEPTH: usize = 32_768;
/// The size of a slot for fetched values: 8 bytes for each thread of a warp.
pub const FETCH_SLOT_BYTES: usize = 256;
/// How many lkeys, and how many rkeys, lie in [`State`] itself.
pub const CONSTANT_KEYS: usize = 64;

/// The `version` of a structure `T`.
pub const fn version<T>() -> u32 {
    (1 << 16) + size_of::<T>() as u32
}

/// `nvshmemi_ibgda_device_cq_t`: a collapsed completion queue.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct CompletionQueue {
    /// See [`version`].
    pub version: u32,
    /// [`QUEUE_TYPE_RC`].
    pub qp_type: u32,
    /// Points to a doorbell record that kernels never write.
    pub dbrec: u64,
    /// Points to the one CQE.
    pub cqe: u64,
    /// Points to [`Indices::prod_idx`].
    pub prod_idx: u64,
    /// Points to [`Indices::cons_idx`].
    pub cons_idx: u64,
    /// Points to [`Indices::resv_head`].
    pub resv_head: u64,
    /// Points to [`Indices::ready_head`].
    pub ready_head: u64,
    /// Its number.
    pub cqn: u32,
    /// The most WQEs that can be outstanding.
    pub ncqes: u32,
    /// The number of its send queue.
    pub qpn: u32,
    /// Zero.
    pub padding: u32,
}

/// `nvshmemi_ibgda_device_qp_management_t`: what kernels keep of a queue. All but `version` start at 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Indices {
    /// See [`version`].
    pub version: u32,
    /// Held while a thread rings the doorbell.
    pub post_send_lock: u32,
    /// Slots before this index are reserved.
    pub resv_head: u64,
    /// Slots before this index are written.
    pub ready_head: u64,
    /// Slots before this index have been announced by a doorbell.
    pub prod_idx: u64,
    /// Slots before this index are known to be complete.
    pub cons_idx: u64,
    /// The indices of gets and of fetch slots, and padding.
    pub others: [u64; 7],
}

/// `nvshmemi_ibgda_device_qp_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Queue {
    /// See [`version`].
    pub version: u32,
    /// [`QUEUE_TYPE_RC`].
    pub qp_type: u32,
    /// Its number.
    pub qpn: u32,
    /// Which of the rank's NICs it is on.
    pub dev_idx: u32,
    /// The number of fetch slots: a power of two.
    pub nslots: u32,
    /// Zero.
    pub padding: u32,
    /// Points to a slot for unwanted results, which the fetch slots follow.
    pub buf: u64,
    /// The local key of `buf`.
    pub lkey: U32,
    /// Its remote key.
    pub rkey: U32,
    /// Slots in the send ring: a power of two.
    pub nwqes: u16,
    /// Zero.
    pub reserved: [u16; 3],
    /// Points to the send ring.
    pub wqe: u64,
    /// Points to the send word of the doorbell record.
    pub dbrec: u64,
    /// Points to the 8-byte doorbell.
    pub bf: u64,
    /// Points to its [`CompletionQueue`].
    pub cq: u64,
    /// Points to [`Indices::prod_idx`].
    pub prod_idx: u64,
    /// Its indices.
    pub mvars: Indices,
}

/// `nvshmemi_ibgda_device_local_only_mhandle_t`: a node in the list of registered buffers outside the heap.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct LocalBuffer {
    /// See [`version`].
    pub version: u32,
    /// 1 if the buffer is in host memory.
    pub is_sysmem_scope: u8,
    /// Zero.
    pub padding: [u8; 3],
    /// The address of its first byte.
    pub start: u64,
    /// The address of its last byte.
    pub end: u64,
    /// Points to the next node, or is 0.
    pub next: u64,
    /// Its key on each NIC.
    pub lkeys: [U32; 15],
    /// Zero.
    pub reserved: u32,
}

/// `nvshmemi_ibgda_device_key_t`: the key of one chunk of the heap.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Key {
    /// The key.
    pub key: U32,
    /// Zero.
    pub padding: u32,
    /// Where the registration ends: an address for an lkey, and an offset in the heap for an rkey.
    pub next_addr: u64,
}

/// `nvshmemi_ibgda_device_state_t`, which kernels find in constant memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct State {
    /// NVSHMEM sets this.
    pub version: u32,
    /// The queues in `dcis` that blocks share. A rank reaches itself through those.
    pub num_shared_dcis: u32,
    /// The queues in `dcis` that belong to one block each.
    pub num_exclusive_dcis: u32,
    /// One of [`MAP_TYPES`].
    pub dci_map_type: u32,
    /// The address vectors of each rank. Kernels divide by this even if they use none.
    pub ndcts_per_pe: u32,
    /// The bytes in `qp_group_switches`.
    pub num_qp_groups: u32,
    /// Not 0.
    pub num_dct_groups: u32,
    /// The queues to each rank.
    pub num_rc_per_pe: u32,
    /// One of [`MAP_TYPES`].
    pub rc_map_type: u32,
    /// Kernels ring at least once for so many slots: a power of two.
    pub num_requests_in_batch: u32,
    /// The size of a chunk of the heap.
    pub log2_cumem_granularity: u64,
    /// The NICs of each rank.
    pub num_devices_initialized: u32,
    /// 1 if the rings are in GPU memory.
    pub nic_buf_on_gpumem: u8,
    /// With 1, a warp writes its adjacent elements in one WQE.
    pub support_half_av_seg: u8,
    /// 1 if data is visible once its WQE is complete. With 0, kernels flush through a DC queue.
    pub may_skip_cst: u8,
    /// With 1, kernels leave the doorbell to the CPU.
    pub use_async_postsend: u8,
    /// The first lkeys, by chunk.
    pub constant_lkeys: [Key; CONSTANT_KEYS],
    /// The first rkeys, by chunk and then by rank.
    pub constant_rkeys: [Key; CONSTANT_KEYS],
    /// Address vectors, which only DC queues use.
    pub constant_dcts: [[u8; 48]; 128],
    /// Points to zeroed counters, by which threads take turns among the queues.
    pub qp_group_switches: u64,
    /// Points to the completion queues.
    pub cqs: u64,
    /// Points to the queues for ranks that have none in `rcs`.
    pub dcis: u64,
    /// Points to the queues: in 3.4.5 by rank and then by index, and in 3.5 by index and then by rank.
    pub rcs: u64,
    /// Points to the first [`LocalBuffer`], or is 0.
    pub local_only_mhandle_head: u64,
    /// Points to further address vectors.
    pub dcts: u64,
    /// Points to the further lkeys.
    pub lkeys: u64,
    /// Points to the further rkeys.
    pub rkeys: u64,
    /// From 3.5: the queues to each rank that calls without a queue handle use. Zero before that.
    pub num_default_rc_per_pe: u32,
    /// Zero.
    pub reserved: [u32; 17],
}

const _: () = {
    assert!(size_of::<CompletionQueue>() == 72 && size_of::<Queue>() == 184);
    assert!(size_of::<LocalBuffer>() == 96 && size_of::<State>() == 8384);
};

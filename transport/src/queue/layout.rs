//! Describing queues to NCCL's device code, in the layout of each release.

use genever_gin_abi::device::{
    CONTEXT_V1_BYTES, CompletionQueue, Context, HANDLER_CPU, HANDLER_GPU_DOORBELL,
    HANDLER_GPU_RECORDLESS, MEMORY_GPU, QueueHead, QueueRings, QueueV0, QueueV1,
};
use genever_gin_abi::mlx5::SLOT_BYTES;
use zerocopy::big_endian::U32;
use zerocopy::{FromZeros, IntoBytes, transmute};

use crate::error::{Error, Result};

/// The device structures that an application's kernels were compiled against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// NCCL 2.28.7 to 2.29.7.
    V0,
    /// NCCL 2.30.3 and 2.30.4: backend version 1.
    V1,
    /// NCCL 2.30.7 and later, and Genever's own kernels: backend version 2.
    V2,
}

/// Who executes a queue, and how it learns of new WQEs: `Way` in `queue.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Way {
    #[default]
    Engine,
    Record,
    Recordless,
    BlueFlame,
    Assisted,
    Direct,
}

/// One queue, as those who post to it see it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Description {
    pub number: u32,
    pub completion_number: u32,
    pub depth: u32,
    pub requests: u64,
    pub completions: u64,
    /// Points to the send word of the doorbell record.
    pub record: u64,
    pub doorbell: u64,
    pub way: Way,
    /// For BlueFlame: the size of half a register, and the word by which its writers take turns.
    pub half_bytes: u32,
    pub register_state: u64,
    /// For the direct way: points to the counts of operations and of bytes.
    pub tally: u64,
}

impl Layout {
    /// The layout that NCCL names by `backendVersion`.
    pub fn of_backend_version(version: i32) -> Result<Self> {
        match version {
            1 => Ok(Self::V1),
            2 => Ok(Self::V2),
            _ => Err(Error::Usage(format!(
                "the application's kernels use GDA-KI backend version {version}; this Genever knows 1 and 2"
            ))),
        }
    }

    pub(super) fn context_bytes(self) -> usize {
        if self == Self::V2 { size_of::<Context>() } else { CONTEXT_V1_BYTES }
    }

    pub(super) fn queue_bytes(self) -> usize {
        if self == Self::V0 { size_of::<QueueV0>() } else { size_of::<QueueV1>() }
    }

    /// Writes what kernels need to post to `queue`.
    pub(super) fn describe_queue(self, queue: &Description, out: &mut [u8]) {
        let head = QueueHead {
            sq_num: queue.number,
            sq_num_shift8: queue.number << 8,
            ..QueueHead::new_zeroed()
        };
        let with_segments = |segments: usize| U32::new(queue.number << 8 | segments as u32);
        let (sq_wqe_num, sq_wqe_mask) = (queue.depth as u16, (queue.depth - 1) as u16);
        let mut reserved = [0; 9];
        reserved[0] = transmute!([queue.way as u32, queue.half_bytes]);
        reserved[1] = queue.register_state;
        reserved[2] = queue.tally;
        let rings = QueueRings {
            sq_wqe_daddr: queue.requests,
            sq_dbrec: queue.record,
            sq_db: queue.doorbell,
            reserved,
            cq_sq: CompletionQueue {
                cqe_daddr: queue.completions,
                cq_num: queue.completion_number,
                cqe_num: queue.depth,
                cqe_mask: queue.depth - 1,
                cqe_size: SLOT_BYTES as u8,
                mem_type: MEMORY_GPU,
                ..CompletionQueue::new_zeroed()
            },
        };
        let nic_handler = match queue.way {
            // The engine polls the record, which only this handler writes, and the host the doorbell.
            Way::Engine | Way::Direct | Way::Record | Way::BlueFlame => HANDLER_GPU_DOORBELL,
            Way::Recordless => HANDLER_GPU_RECORDLESS,
            Way::Assisted => HANDLER_CPU,
        };
        let mem_type = MEMORY_GPU;
        macro_rules! fill {
            ($layout:ident) => {{
                let sq_num_shift8_be = std::array::from_fn(with_segments);
                let rest = $layout::new_zeroed();
                let described = $layout {
                    head,
                    sq_num_shift8_be,
                    sq_wqe_num,
                    sq_wqe_mask,
                    rings,
                    nic_handler,
                    mem_type,
                    ..rest
                };
                out.copy_from_slice(described.as_bytes())
            }};
        }
        if self == Self::V0 { fill!(QueueV0) } else { fill!(QueueV1) }
    }
}

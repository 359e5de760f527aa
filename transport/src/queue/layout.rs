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

/// How the executor of a queue learns of new WQEs. The values are those of `Way` in `queue.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum DoorbellMode {
    /// The engine polls the doorbell record.
    #[default]
    Engine,
    /// The poster writes the doorbell record, and then the UAR.
    Record,
    /// The poster writes only the UAR.
    Recordless,
    /// As `Record`, and a lone WQE is written to the UAR whole.
    BlueFlame,
    /// The poster writes a word in host memory, and the doorbell proxy rings the card.
    Assisted,
    /// As `Engine`, and Genever's own kernels may skip the queue and store to the mapped peer.
    Direct,
}

/// What a kernel or a CPU thread needs to post to one queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueInfo {
    pub number: u32,
    pub completion_number: u32,
    pub depth: u32,
    pub requests: u64,
    pub completions: u64,
    /// Points to the send word of the doorbell record.
    pub record: u64,
    pub doorbell: u64,
    pub mode: DoorbellMode,
    /// For BlueFlame: the size of half a register.
    pub half_bytes: u32,
    /// For BlueFlame: points to the lock word by which writers take turns.
    pub register_state: u64,
    /// For [`DoorbellMode::Direct`]: points to the counts of operations and of bytes.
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
    pub(super) fn describe_queue(self, queue: &QueueInfo, out: &mut [u8]) {
        let head = QueueHead {
            sq_num: queue.number,
            sq_num_shift8: queue.number << 8,
            ..QueueHead::new_zeroed()
        };
        let with_segments = |segments: usize| U32::new(queue.number << 8 | segments as u32);
        let (sq_wqe_num, sq_wqe_mask) = (queue.depth as u16, (queue.depth - 1) as u16);
        let mut reserved = [0; 9];
        reserved[0] = transmute!([queue.mode as u32, queue.half_bytes]);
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
        let nic_handler = match queue.mode {
            // The engine needs this handler, the only one that writes both the record and the doorbell.
            DoorbellMode::Engine
            | DoorbellMode::Direct
            | DoorbellMode::Record
            | DoorbellMode::BlueFlame => HANDLER_GPU_DOORBELL,
            DoorbellMode::Recordless => HANDLER_GPU_RECORDLESS,
            DoorbellMode::Assisted => HANDLER_CPU,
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

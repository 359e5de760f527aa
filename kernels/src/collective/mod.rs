//! The kernels of the collectives. This file has the form in which that of `cuda/collective.cu` reads a schedule.

mod launcher;
mod pairs;
mod short;

pub(crate) use launcher::Kernels;
pub use launcher::{Batch, Launcher};
pub use pairs::{
    Direction, INLINE_TRANSFERS, LANES_OF_A_BLOCK, PAIR_COUNTER_BYTES, PAIR_SLOTS, PairJob,
    Transfer,
};
pub use short::{
    SHORT_CALLS, SHORT_PIECE_BYTES, SHORT_RANKS, ShortCall, ShortJob, short_channel_bytes,
};
use zerocopy::{Immutable, IntoBytes};

use crate::channel::Handle;

const THREADS: u32 = 512;

/// The `via` of a send that is not staged and carries no signal. The next signal to its peer covers it.
pub const SILENT: u32 = 4 << 28 | 1;

/// One step of a schedule: a copy, a term of a reduction, a send or a wait. A span is encoded with
/// its area in the top four bits, and its index below them.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Step {
    /// The rank that is sent to, fetched from or waited for.
    pub peer: u32,
    /// The part whose length applies.
    pub part: u32,
    /// The span that is read.
    pub from: u32,
    /// The span that is written.
    pub to: u32,
    /// The span where a send is staged. A term has one only if it is fetched.
    pub via: u32,
}

/// How many steps of each kind come next, in this order.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Phase {
    /// Waits, each for another peer.
    pub waits: u32,
    /// Terms of one reduction.
    pub terms: u32,
    /// Local copies.
    pub copies: u32,
    /// Sends, each to another peer unless they are [`SILENT`].
    pub sends: u32,
    /// What all the sends have in common.
    pub sharing: Sharing,
}

/// What all sends of a phase have in common, so that it is read only once for all mapped peers.
#[repr(u32)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub enum Sharing {
    /// The sends differ.
    Nothing,
    /// They have one source.
    Source,
    /// They carry the result of the phase's reduction.
    Result,
}

/// The input, the output or the scratch memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
pub struct Region {
    /// Where part 0 is, or would be.
    pub base: u64,
    /// The device handle of the window that holds it, or 0.
    pub window: u64,
    /// Where `base` lies in the window.
    pub offset: u64,
    /// Points to each rank's address of the window in this process: 0 for a rank behind a queue.
    pub mapped: u64,
}

/// One call.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Job {
    /// The queues.
    pub device: Handle,
    /// The input, the output and the scratch memory.
    pub regions: [Region; 3],
    /// Points to the phases, which their steps follow.
    pub program: u64,
    /// The length of all parts together.
    pub total_bytes: u64,
    /// The distance between parts.
    pub part_bytes: u64,
    /// How much of each part a round takes: a multiple of 16.
    pub piece_bytes: u64,
    /// The distance between slots.
    pub slot_bytes: u64,
    /// The length of one round's slots.
    pub half_bytes: u64,
    /// The size of each channel's scratch memory: two halves and [`counter_bytes`]. A channel is
    /// one block.
    pub lane_bytes: u64,
    /// The number of phases.
    pub phase_count: u32,
    /// The number of steps.
    pub step_count: u32,
    /// How many times wider than an element a partial result is.
    pub widening: u32,
    /// An `ncclDataType_t`.
    pub datatype: u32,
    /// An `ncclRedOp_t`.
    pub operation: u32,
    /// Not zero if the application's buffers are registered. Only then does the kernel fetch from
    /// peers, and flush before it ends.
    pub registered: u32,
}

/// What a [`Job`] cannot say: that some slots lie apart from the others, and that pieces take several
/// programs in turn.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[non_exhaustive]
pub struct Extension {
    /// The window of the *queue slots*, and of the counters to which queues add. It is divided as the
    /// job's scratch memory is, and may be that same window.
    pub queue_region: Region,
    /// Where the queue slots start within a half.
    pub slots_at: u64,
    /// The distance between queue slots.
    pub slot_bytes: u64,
    /// The length of a half in that window.
    pub half_bytes: u64,
    /// The size of each channel's part of that window.
    pub channel_bytes: u64,
    /// Slots from this number on are the queue slots.
    pub first_queue_slot: u32,
    /// How many programs follow one another, each with the job's counts of phases and steps.
    pub variants: u32,
    /// If pieces are at most this long, the copies of a phase run side by side, and so must not depend on
    /// one another.
    pub short_bytes: u32,
    unused: u32,
}

impl Extension {
    /// The extension that adds nothing to `job`.
    pub fn plain(job: &Job) -> Self {
        Self {
            queue_region: job.regions[2],
            slots_at: 0,
            slot_bytes: job.slot_bytes,
            half_bytes: job.half_bytes,
            channel_bytes: job.lane_bytes,
            first_queue_slot: 0,
            variants: 1,
            short_bytes: 0,
            unused: 0,
        }
    }
}

/// The kernel's argument.
#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Launch {
    job: Job,
    extension: Extension,
}

const _: () =
    assert!(size_of::<Step>() == 20 && size_of::<Phase>() == 20 && size_of::<Job>() == 216);

/// The bytes of scratch memory in which each channel counts its rounds and messages.
pub fn counter_bytes(ranks: usize) -> usize {
    size_of::<u64>() * (1 + 3 * ranks)
}

//! The kernel of `cuda/collective.cu`, which runs a schedule, and the form in which it reads one.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use crate::channel::Handle;
use crate::launch::{Kernel, Module, ptx};
use crate::launch_order::LaunchOrder;
use crate::{Context, RawStream, Result};

const THREADS: u32 = 512;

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
    /// Sends, each to another peer.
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

/// The kernel's argument.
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

const _: () =
    assert!(size_of::<Step>() == 20 && size_of::<Phase>() == 20 && size_of::<Job>() == 216);

/// The bytes of scratch memory in which each channel counts its rounds and messages.
pub fn counter_bytes(ranks: usize) -> usize {
    size_of::<u64>() * (1 + 2 * ranks)
}

/// Launches the kernel, one launch after the other. Dropping it waits for them.
#[derive(Debug)]
pub struct Launcher {
    /// Declared first, so that dropping it waits for the launches before the module is unloaded.
    launch_order: LaunchOrder,
    kernel: Kernel,
}

impl Launcher {
    /// Loads the kernel into `context`.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let kernel =
            Module::load(context, ptx!("collective.ptx"))?.kernel(c"genever_collective")?;
        Ok(Self { launch_order: LaunchOrder::new(context)?, kernel })
    }

    /// Queues a job on `stream`, which may be capturing a graph.
    ///
    /// # Safety
    /// The stream must exist, and all that the job names must be valid whenever the kernel runs.
    pub unsafe fn launch(&mut self, stream: RawStream, blocks: u32, job: &Job) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.launch_order
                .enqueue(stream, |stream| self.kernel.launch(stream, blocks, THREADS, job))
        }
    }

    /// Whether every launch has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.launch_order.is_idle()
    }
}

//! The all-reduce kernel of `cuda/all_reduce.cu`.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use crate::channel::Handle;
use crate::launch::{Kernel, Module, ptx};
use crate::{Context, Result, Stream};

const THREADS: u32 = 512;
/// Each block counts arrivals of the scatter, arrivals of the gather, and its own rounds.
pub const SIGNALS_PER_BLOCK: usize = 3;

/// The kernel's argument.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Parameters {
    /// The queues.
    pub handle: Handle,
    /// The device handle of the window that holds all three vectors.
    pub window: u64,
    /// Where that window starts.
    pub base: u64,
    /// The input's offset in bytes.
    pub input: u64,
    /// The output's offset in bytes.
    pub output: u64,
    /// The offset of room for the peers' parts, in bytes.
    pub scratch: u64,
    /// Elements to sum.
    pub count: u64,
    /// Elements that one rank sums for one block: a multiple of 4.
    pub part: u64,
}

const _: () = assert!(size_of::<Parameters>() == 96);

/// The loaded kernel.
#[derive(Debug)]
pub struct AllReduce(Kernel);

impl AllReduce {
    /// Loads the kernel into `context`.
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        Module::load(context, ptx!("all_reduce.ptx"))?.kernel(c"genever_all_reduce").map(Self)
    }

    /// Queues one all-reduce.
    ///
    /// # Safety
    /// Each vector must have room for `blocks * ranks * part` elements, every context must have
    /// [`SIGNALS_PER_BLOCK`] signals for each block, and all must outlive the kernel.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        blocks: u32,
        parameters: &Parameters,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the parameters.
        unsafe { self.0.launch(stream, blocks, THREADS, parameters) }
    }
}

//! The kernel of `cuda/probe.cu`, which posts a write and an add to a ConnectX queue.

use std::sync::Arc;

use zerocopy::big_endian::U32;
use zerocopy::{Immutable, IntoBytes};

use crate::channel::Handle;
use crate::driver::cuda;
use crate::launch::{Kernel, Module, ptx};
use crate::{Context, Result, Stream};

/// The kernel's argument. `source`, `landing` and `counter` are offsets in memory regions.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Probe {
    /// Of this, only the status and the timeout are read.
    pub device: Handle,
    /// Points to the description of a queue that nothing has used.
    pub queue: u64,
    /// Where the write reads, on this rank.
    pub source: u64,
    /// The target of the write, on the peer.
    pub landing: u64,
    /// The peer's word that is added to.
    pub counter: u64,
    /// What is added.
    pub addend: u64,
    /// The length of the write.
    pub bytes: u32,
    /// The key of `source`.
    pub local_key: U32,
    /// The key of `landing` and `counter`.
    pub remote_key: U32,
    /// The key of the 8 bytes that take the add's result.
    pub sink_key: U32,
}

/// The loaded kernel.
#[derive(Debug)]
pub struct Prober {
    stream: Stream,
    kernel: Kernel,
    context: Arc<Context>,
}

pub(crate) fn load(context: &Arc<Context>) -> Result<Kernel> {
    Module::shared(context, ptx!("probe.ptx"))?.kernel(c"genever_probe")
}

impl Prober {
    /// Loads the kernel into `context`.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let kernel = load(context)?;
        Ok(Self { stream: Stream::new(context)?, kernel, context: context.clone() })
    }

    /// Returns when the kernel has posted.
    ///
    /// # Safety
    /// All that `probe` points to must be valid.
    pub unsafe fn post(&self, probe: &Probe) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.kernel.launch(self.stream.raw(), 1, 1, probe)? };
        // SAFETY: the stream lives as long as `self`.
        self.context.enter(|| unsafe { cuda!(cuStreamSynchronize(self.stream.raw().raw())) })
    }
}

//! The kernels of `cuda/packets.cu`, which check and echo packets for `genever bench packets`.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::Handle;
use crate::launch::{Kernel, Module, ptx};
use crate::{Context, Result, Stream};

/// The checking kernel's argument.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct PacketCheck {
    /// The port.
    pub port: Handle,
    /// Points to three words, to which the kernel adds as it ends: the packets, the wrong ones among them, and
    /// the sum of their first words.
    pub totals: u64,
    /// Each 8-byte word of a packet must exceed the one before it by this.
    pub step: u64,
    /// The length that each packet must have, at least 8.
    pub bytes: u32,
    /// Zero.
    pub unused: u32,
}

/// Launches the kernels, which run until their port is aborted. Dropping it waits for them.
#[derive(Debug)]
pub struct Launcher {
    /// Declared first, so that dropping it waits for the launches before the module is unloaded.
    stream: Stream,
    check: Kernel,
    echo: Kernel,
}

impl Launcher {
    /// Loads the kernels into `context`.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let module = Module::load(context, ptx!("packets.ptx"))?;
        Ok(Self {
            stream: Stream::new(context)?,
            check: module.kernel(c"genever_check_packets")?,
            echo: module.kernel(c"genever_echo_packets")?,
        })
    }

    /// Starts to check packets, with a block for each queue.
    ///
    /// # Safety
    /// The port and the totals must be valid until the kernel ends.
    pub unsafe fn check(&self, check: &PacketCheck) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.check.launch(self.stream.raw(), check.port.queues, 512, check) }
    }

    /// Starts to send packets back, with a warp for each queue.
    ///
    /// # Safety
    /// The port must be valid until the kernel ends.
    pub unsafe fn echo(&self, port: &Handle) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.echo.launch(self.stream.raw(), port.queues, 32, port) }
    }

    /// Waits until every launch has ended.
    pub fn finish(&self) -> Result<()> {
        self.stream.wait()
    }
}

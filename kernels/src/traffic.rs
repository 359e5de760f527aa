//! The kernels of `cuda/traffic.cu`, which put to one peer for `genever bench`.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use crate::channel::Handle;
use crate::launch::{Kernel, Module, ptx};
use crate::{Context, Result, Stream};

/// The most puts that a context posts at once: one from each lane of a warp.
pub const MAX_WIDTH: usize = 32;

/// The kernels' argument.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Traffic {
    /// The queues, with one signal.
    pub device: Handle,
    /// The device handle of a window that starts with the sources.
    pub window: u64,
    /// Where the targets start in it.
    pub target: u64,
    /// The length of each put.
    pub bytes: u64,
    /// Round trips, or how often each context posts `width` puts.
    pub rounds: u64,
    /// The signal's value at the start.
    pub signalled: u64,
    /// The other rank.
    pub peer: u32,
    /// Whether this rank sends first.
    pub leads: u32,
    /// Puts in a round, each with a source and a target of its own. Below [`MAX_WIDTH`], each round is flushed.
    pub width: u32,
    /// Zero.
    pub unused: u32,
}

const _: () = assert!(size_of::<Traffic>() == 96);

/// Launches the kernels. Dropping it waits for them.
#[derive(Debug)]
pub struct Launcher {
    /// Declared first, so that dropping it waits for the launches before the module is unloaded.
    stream: Stream,
    ping_pong: Kernel,
    puts: Kernel,
}

impl Launcher {
    /// Loads the kernels into `context`.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let module = Module::load(context, ptx!("traffic.ptx"))?;
        Ok(Self {
            stream: Stream::new(context)?,
            ping_pong: module.kernel(c"genever_ping_pong")?,
            puts: module.kernel(c"genever_stream")?,
        })
    }

    /// Starts round trips of a put with a signal.
    ///
    /// # Safety
    /// The queues and the window must be valid until the kernel ends.
    pub unsafe fn ping_pong(&self, traffic: &Traffic) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.ping_pong.launch(self.stream.raw(), 1, 1, traffic) }
    }

    /// Starts puts on every context.
    ///
    /// # Safety
    /// As for [`Launcher::ping_pong`].
    pub unsafe fn stream(&self, traffic: &Traffic) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.puts.launch(self.stream.raw(), traffic.device.contexts, MAX_WIDTH as u32, traffic)
        }
    }

    /// Whether every launch has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.stream.is_idle()
    }
}

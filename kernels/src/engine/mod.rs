//! The engine kernel, which executes send queues and the host's copies, and the copy kernel, which
//! helps it with long copies. The engine kernel's extra blocks are its workers. The copy kernel is
//! called "movers" in its entry point and in the public names here.

mod state;

use std::sync::Arc;
use std::time::Duration;

pub use state::*;

use crate::launch::{Kernel, Module, ptx};
use crate::{Context, Result, Stream};

const ENGINE_THREADS: u32 = 256;
const COPY_KERNEL_THREADS: u32 = 512;
/// The most workers. Each copies about 30 GB/s, and takes an SM away from kernels that need a whole
/// one.
const WORKER_BLOCKS: u32 = 24;
/// The default for how long a kernel keeps running without work. `cudaDeviceSynchronize` waits this
/// much longer.
pub const LINGER: Duration = Duration::from_micros(300);
/// How long a busy engine kernel runs before it exits, so that a peer's traffic cannot block
/// `cudaFree` for ever.
pub const LIFETIME: Duration = Duration::from_millis(250);

/// Launches the engine's kernels in one context. Dropping it waits for them.
#[derive(Debug)]
pub struct Launcher {
    // The streams come first: they wait for the kernels before the module is unloaded.
    engine_stream: Stream,
    worker_stream: Stream,
    copy_stream: Stream,
    engine: Kernel,
    copy_kernel: Kernel,
    worker_blocks: u32,
    copy_blocks: u32,
    parameters: Parameters,
}

/// Returns the engine kernel and the copy kernel.
pub(crate) fn load(context: &Arc<Context>) -> Result<[Kernel; 2]> {
    let module = Module::shared(context, ptx!("engine.ptx"))?;
    Ok([module.kernel(c"genever_engine")?, module.kernel(c"genever_movers")?])
}

impl Launcher {
    /// Loads the kernels. They count their launches under `index` in the control block.
    ///
    /// # Safety
    /// `control` must point to a pinned [`Control`] and `board` to [`BOARD_BYTES`] of VMM memory.
    /// Both must outlive the launcher, and all that the control block leads to must be valid
    /// while an engine can see it.
    pub unsafe fn new(
        context: &Arc<Context>,
        index: usize,
        control: u64,
        board: u64,
    ) -> Result<Self> {
        let [engine, copy_kernel] = load(context)?;
        Ok(Self {
            engine_stream: Stream::reserved(context)?,
            worker_stream: Stream::reserved(context)?,
            copy_stream: Stream::reserved(context)?,
            engine,
            copy_kernel,
            worker_blocks: WORKER_BLOCKS.min(context.usable_sms()?),
            copy_blocks: context.usable_sms()?.div_ceil(2),
            parameters: Parameters {
                control,
                board,
                gate: control + OPEN_GATE,
                linger_ns: LINGER.as_nanos() as u64,
                lifetime_ns: LIFETIME.as_nanos() as u64,
                launcher: index as u32,
                first_block: 0,
            },
        })
    }

    /// Makes the engine obey the [`Gate`] at the address `gate`.
    ///
    /// # Safety
    /// The gate must be in memory that kernels can reach, and outlive the launcher.
    pub unsafe fn with_gate(mut self, gate: u64) -> Self {
        self.parameters.gate = gate;
        self
    }

    /// Sets how long the kernels keep running without work.
    pub fn with_linger(mut self, linger: Duration) -> Self {
        self.parameters.linger_ns = linger.min(LIFETIME).as_nanos() as u64;
        self
    }

    /// Launches the engine. The call blocks while the application blocks the context.
    pub fn launch_engine(&self) -> Result<()> {
        // SAFETY: the caller of `new` vouches for the parameters.
        unsafe { self.engine.launch(self.engine_stream.raw(), 1, ENGINE_THREADS, &self.parameters) }
    }

    /// Launches the engine and its workers as one grid. Unlike a second launch, which may share a hardware
    /// queue with kernels of the application, the workers then cannot be held up behind those.
    pub fn launch_engine_with_workers(&self) -> Result<()> {
        let stream = self.engine_stream.raw();
        let blocks = 1 + self.worker_blocks;
        // SAFETY: the caller of `new` vouches for the parameters.
        unsafe { self.engine.launch(stream, blocks, ENGINE_THREADS, &self.parameters) }
    }

    /// Launches the workers, unless an earlier launch has not ended.
    pub fn launch_workers(&self) -> Result<()> {
        if !self.worker_stream.is_idle()? {
            return Ok(());
        }
        let stream = self.worker_stream.raw();
        let parameters = Parameters { first_block: 1, ..self.parameters };
        // SAFETY: the caller of `new` vouches for the parameters.
        unsafe { self.engine.launch(stream, self.worker_blocks, ENGINE_THREADS, &parameters) }
    }

    /// Launches the copy kernel, unless an earlier launch has not ended.
    #[doc(alias = "launch_copy_kernel")]
    pub fn launch_movers(&self) -> Result<()> {
        if !self.copy_stream.is_idle()? {
            return Ok(());
        }
        // SAFETY: the caller of `new` vouches for the parameters.
        unsafe {
            self.copy_kernel.launch(
                self.copy_stream.raw(),
                self.copy_blocks,
                COPY_KERNEL_THREADS,
                &self.parameters,
            )
        }
    }

    /// Whether every launched engine has ended. An error means that the context is lost.
    pub fn is_idle(&self) -> Result<bool> {
        self.engine_stream.is_idle()
    }
}

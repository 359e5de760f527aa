//! Launching the kernels of one communicator, in the order of its calls.

use std::sync::Arc;

use zerocopy::{Immutable, IntoBytes};

use super::{
    Extension, INLINE_TRANSFERS, Job, Launch, PairJob, SHORT_CALLS, ShortCall, ShortJob, THREADS,
    Transfer,
};
use crate::launch::{Kernel, Module, ptx};
use crate::launch_order::LaunchOrder;
use crate::{Context, Error, RawStream, Result};

/// The most bytes of a kernel's argument.
const ARGUMENT_BYTES: usize = 4096;
const _: () =
    assert!(size_of::<ShortJob>() + SHORT_CALLS * size_of::<ShortCall>() <= ARGUMENT_BYTES);
const _: () =
    assert!(size_of::<PairJob>() + INLINE_TRANSFERS * size_of::<Transfer>() <= ARGUMENT_BYTES);

#[derive(Debug)]
pub(crate) struct Kernels {
    schedule: Kernel,
    /// For one short call, and for several.
    short: [Kernel; 2],
    pairs: Kernel,
}

impl Kernels {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let short = Module::shared(context, ptx!("short.ptx"))?;
        Ok(Self {
            schedule: Module::shared(context, ptx!("collective.ptx"))?
                .kernel(c"genever_collective")?,
            short: [
                short.kernel(c"genever_collective_short")?,
                short.kernel(c"genever_collective_shorts")?,
            ],
            pairs: Module::shared(context, ptx!("pairs.ptx"))?.kernel(c"genever_pairs")?,
        })
    }
}

/// Launches the kernels, one launch after the other. Dropping it waits for them.
#[derive(Debug)]
pub struct Launcher {
    /// Declared first, so that dropping it waits for the launches before the modules are unloaded.
    launch_order: LaunchOrder,
    kernels: Kernels,
}

impl Launcher {
    /// Loads the kernels into `context`, unless another launcher has them there.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let kernels = Kernels::load(context)?;
        Ok(Self { launch_order: LaunchOrder::new(context)?, kernels })
    }

    /// Queues a job on `stream`, which may be capturing a graph.
    ///
    /// # Safety
    /// The stream must exist, and all that the job names must be valid whenever the kernel runs.
    pub unsafe fn launch(&mut self, stream: RawStream, blocks: u32, job: &Job) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.batch(&[stream], |batch| batch.schedule(blocks, job, &Extension::plain(job)))
        }
    }

    /// Calls `work` to launch kernels. They wait for this launcher's earlier ones and for all `streams`, which
    /// then wait for them. There must be at least one stream.
    ///
    /// # Safety
    /// The streams must exist, and be all in one capture or in none.
    pub unsafe fn batch<E: From<Error>>(
        &mut self,
        streams: &[RawStream],
        work: impl FnOnce(&mut Batch) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let Self { launch_order, kernels } = self;
        // SAFETY: passed on to the caller.
        unsafe {
            launch_order
                .enqueue(streams, |order, stream| work(&mut Batch { kernels, order, stream }))?
        }
    }

    /// Calls `work` to launch kernels on the branch of the last batch. It does nothing if that has none.
    pub fn on_branch<E: From<Error>>(
        &mut self,
        work: impl FnOnce(&mut Batch) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let Self { launch_order, kernels } = self;
        launch_order
            .on_branch(|order, stream| work(&mut Batch { kernels, order, stream }))?
            .unwrap_or(Ok(()))
    }

    /// Makes `stream` wait for the launches so far, ahead of work that others will queue there.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn before_foreign_work(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch_order.hold(stream) }
    }

    /// Makes later launches wait for what `stream` holds now.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn after_foreign_work(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch_order.follow(stream) }
    }

    /// Whether every launch has ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.launch_order.is_idle()
    }
}

/// Launches the kernels of one [`Launcher::batch`], one after the other.
///
/// Each method is unsafe, because all that its arguments name must be valid whenever the kernel runs.
#[derive(Debug)]
pub struct Batch<'a> {
    kernels: &'a Kernels,
    order: &'a mut LaunchOrder,
    stream: RawStream,
}

impl Batch<'_> {
    /// Launches the kernel that runs a schedule.
    ///
    /// # Safety
    /// See [`Batch`].
    pub unsafe fn schedule(&self, blocks: u32, job: &Job, extension: &Extension) -> Result<()> {
        let launch = Launch { job: *job, extension: *extension };
        // SAFETY: passed on to the caller.
        unsafe { self.kernels.schedule.launch(self.stream, blocks, THREADS, &launch) }
    }

    /// Launches from 1 to [`SHORT_CALLS`] short calls.
    ///
    /// # Safety
    /// See [`Batch`].
    pub unsafe fn short(&self, blocks: u32, job: &ShortJob, calls: &[ShortCall]) -> Result<()> {
        let job = ShortJob { count: calls.len() as u32, ..*job };
        // SAFETY: passed on to the caller.
        unsafe {
            self.with_list(&self.kernels.short[usize::from(calls.len() > 1)], blocks, &job, calls)
        }
    }

    /// Launches at most [`INLINE_TRANSFERS`] transfers, or those of the job's overflow.
    ///
    /// # Safety
    /// See [`Batch`].
    pub unsafe fn pairs(&self, blocks: u32, job: &PairJob, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.with_list(&self.kernels.pairs, blocks, job, transfers) }
    }

    /// Ends the batch with a branch, which [`Launcher::on_branch`] launches to. The batch's streams wait for it only
    /// from the launcher's next batch, so kernels that others queue on them meanwhile run beside it.
    pub fn branch_off(&mut self) -> Result<()> {
        // SAFETY: the batch's stream exists as long as the batch.
        unsafe { self.order.branch_from(self.stream) }
    }

    /// Returns true if the launches go into a graph, and so may run any number of times.
    pub fn is_captured(&self) -> bool {
        self.order.is_capturing()
    }

    /// Launches a kernel whose argument is `job` and then an array that starts with `list`.
    unsafe fn with_list<J, T>(
        &self,
        kernel: &Kernel,
        blocks: u32,
        job: &J,
        list: &[T],
    ) -> Result<()>
    where
        J: IntoBytes + Immutable,
        T: IntoBytes + Immutable,
    {
        let mut argument = [0u64; ARGUMENT_BYTES / size_of::<u64>()];
        let (head, tail) = argument.as_mut_bytes().split_at_mut(size_of::<J>());
        head.copy_from_slice(job.as_bytes());
        tail[..size_of_val(list)].copy_from_slice(list.as_bytes());
        // SAFETY: the driver copies only the kernel's own size of the argument. The caller vouches for the rest.
        unsafe { kernel.launch(self.stream, blocks, THREADS, &argument) }
    }
}

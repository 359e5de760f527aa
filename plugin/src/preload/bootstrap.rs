//! Connecting a Genever communicator beside one of NCCL's, whose `ncclAllGather` carries the addresses.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genever_collectives::tuning::{DataPath, Placement, Table};
use genever_collectives::{Communicator, Options};
use genever_gin_abi::nccl::Status;
use genever_kernels::{Context, Stream};
use genever_transport::{DropIn, Error, Group, Result, Settings, Space};

use super::config::Config;
use super::nccl::{self, Comm, IN_PROGRESS, Pointer};
use super::shadow::{Policy, log_span};
use super::support;

pub const POLL: Duration = Duration::from_micros(200);

/// Sets up Genever's side of `comm`. Only this thread uses `comm` meanwhile, and `comm` outlives
/// the thread.
pub struct Bootstrap<'a> {
    comm: Comm,
    settings: &'a Settings,
    stop: &'a AtomicBool,
    /// True while the other ranks are in, or are about to enter, an `ncclAllGather` that this rank
    /// has not finished. Giving up then is fatal: NCCL would match the application's first
    /// collective with it.
    peers_are_waiting: Cell<bool>,
}

impl<'a> Bootstrap<'a> {
    pub fn new(comm: Comm, settings: &'a Settings, stop: &'a AtomicBool) -> Self {
        Self { comm, settings, stop, peers_are_waiting: Cell::new(false) }
    }

    fn sleep_unless_aborted(&self) -> Result<()> {
        std::thread::sleep(POLL);
        match self.stop.load(Ordering::Relaxed) {
            true => Err(Error::Remote("the communicator was aborted".to_owned())),
            false => Ok(()),
        }
    }

    /// Waits until the communicator's state is no longer `ncclInProgress`, and returns that state.
    pub fn wait_until_ready(&self) -> Result<Status> {
        loop {
            // SAFETY: the communicator is alive.
            match unsafe { nccl::state(self.comm)? } {
                IN_PROGRESS => self.sleep_unless_aborted()?,
                state => return Ok(state),
            }
        }
    }

    /// Takes the status of a call to NCCL, waits for the call to finish, and turns a failure into
    /// an error.
    fn complete(&self, status: Status) -> Result<()> {
        match if nccl::is_ok_or_in_progress(status) { self.wait_until_ready()? } else { status } {
            Status::SUCCESS => Ok(()),
            Status(code) => Err(Error::Remote(format!("a call to NCCL failed with status {code}"))),
        }
    }

    /// Reads a number from NCCL with a getter such as `ncclCommCount`.
    pub fn query(&self, getter: unsafe fn(Comm, *mut c_int) -> Result<Status>) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the communicator is alive, and the output is a local.
        self.complete(unsafe { getter(self.comm, &mut value)? })?;
        Ok(value as usize)
    }

    /// Connects Genever's communicator. Returns `None` if the collectives are left to NCCL. An
    /// error means that NCCL's communicator is out of step with its peers, and cannot be used.
    pub fn connect(
        &self,
        rank: usize,
        ranks: usize,
        config: Config,
    ) -> Result<Option<(Communicator, Policy)>> {
        if config.wants_no_sms {
            let _span = log_span(self.comm, rank).entered();
            tracing::info!(
                ranks,
                "NCCL keeps the collectives, since the communicator's CTA policy is ZERO"
            );
            return Ok(None);
        }
        match self.attempt(rank, ranks, config.max_blocks) {
            Ok(Some(served)) => return Ok(Some(served)),
            Ok(None) => {
                let _span = log_span(self.comm, rank).entered();
                tracing::info!(
                    ranks,
                    "NCCL keeps the collectives, since none was measured faster on such a job \
                     (see `genever tune`)"
                );
            }
            Err(error) if self.peers_are_waiting.get() => return Err(error),
            Err(error) => {
                tracing::warn!("rank {rank} of {ranks} leaves its collectives to NCCL: {error}")
            }
        }
        Ok(None)
    }

    /// Returns `None` if the policy is `auto` and no collective was measured faster on such a job.
    fn attempt(
        &self,
        rank: usize,
        ranks: usize,
        max_blocks: u32,
    ) -> Result<Option<(Communicator, Policy)>> {
        let is_auto = self.settings.drop_in == DropIn::Auto;
        let tuning = self.settings.tuning.as_deref();
        // The built-in table covers only a few job sizes. Any other job can decide without
        // communicating.
        if is_auto && tuning.is_none() && !Table::in_force(None)?.has_gains(|it| it.ranks == ranks)
        {
            return Ok(None);
        }
        self.peers_are_waiting.set(true);
        let context = Context::primary_of_any_gpu(self.query(nccl::device)?)?;
        let gpu = context.gpu();
        let space = Space::in_context(context)?;
        let all_gather = |mine: &[u8]| self.all_gather(&space, rank, ranks, mine);
        support::agree(gpu, all_gather)?;
        self.peers_are_waiting.set(true);
        // A rank that cannot reserve its SMs or read its table still takes part, to tell the others.
        let reserved = gpu.reserve(self.settings.sms).map_err(Error::from);
        let join = || {
            self.peers_are_waiting.set(true);
            let aborted = || self.stop.load(Ordering::Relaxed);
            let group = Group::join(rank, &space, self.settings, all_gather, &aborted)?;
            group.agree("reserving SMs", reserved)?;
            // As under NCCL, a kernel waits for a slow rank until the communicator is aborted.
            let mut options = Options::new(Duration::MAX);
            options.max_blocks = max_blocks;
            Communicator::with_options(&group, &options)
        };
        if !is_auto {
            return Ok(Some((join()?, Policy::Always)));
        }
        let table = Table::in_force(tuning);
        let placement = Placement::of(gpu, table.as_ref().map_or(0, Table::digest), all_gather);
        let table = table?;
        let Some(placement) = placement?.filter(|ours| table.has_gains(|it| it == ours)) else {
            return Ok(None);
        };
        let communicator = join()?;
        let gains = table.gains(&placement, &DataPath::of(&communicator)?);
        Ok(gains.map(|gains| (communicator, Policy::Where(gains))))
    }

    fn all_gather(&self, space: &Space, rank: usize, ranks: usize, mine: &[u8]) -> Result<Vec<u8>> {
        let context =
            space.context().ok_or_else(|| Error::Internal("a GPU without a context".to_owned()))?;
        let mut all = vec![0; ranks * mine.len()];
        let stream = Stream::new(context)?;
        // An old GPU has no virtual memory management. NCCL's kernels reach pinned memory too.
        let buffer =
            space.allocate_private(all.len()).or_else(|_| space.allocate_pinned(all.len()))?;
        buffer.write(rank * mine.len(), mine)?;
        let output = buffer.address() as Pointer;
        let raw = stream.raw();
        let input = output.wrapping_byte_add(rank * mine.len());
        // After a failure NCCL's kernel may still be running, so the stream and the buffer are then
        // leaked.
        let held = ManuallyDrop::new((stream, buffer));
        // Without a current context, NCCL would create one on GPU 0.
        let queued = context.enter(|| {
            // SAFETY: the buffer has room for every rank, and it and the stream outlive the kernel.
            Ok(unsafe { nccl::all_gather(input, output, mine.len(), nccl::BYTE, self.comm, raw) })
        });
        self.complete(queued??)?;
        let start = Instant::now();
        while !held.0.is_idle()? {
            self.sleep_unless_aborted()?;
            self.complete(Status::SUCCESS)?;
            if start.elapsed() > self.settings.timeout {
                return Err(Error::Remote(
                    "not all ranks answered in time: LD_PRELOAD, GENEVER_COLLECTIVES and GENEVER_TUNING must be the same on all".to_owned(),
                ));
            }
        }
        ManuallyDrop::into_inner(held).1.read(0, &mut all)?;
        self.peers_are_waiting.set(false);
        Ok(all)
    }
}

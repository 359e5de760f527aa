//! Connecting a Genever communicator beside one of NCCL's, whose `ncclAllGather` carries the addresses.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genever_collectives::Communicator;
use genever_collectives::tuning::{Placement, Route, Table};
use genever_gin_abi::nccl::Status;
use genever_kernels::{Gpu, Stream};
use genever_transport::{DropIn, Error, Group, Result, Settings, Space};

use super::nccl::{self, Comm, IN_PROGRESS, Pointer};
use super::shadow::Policy;

pub const POLL: Duration = Duration::from_micros(200);

/// A communicator that only this thread uses for now, and that lives until the thread ends.
pub struct Bootstrap<'a> {
    comm: Comm,
    settings: &'a Settings,
    stop: &'a AtomicBool,
    /// Whether the other ranks are in an `ncclAllGather` that this one has not finished, or soon will be.
    /// The application's first collective would then be taken for it.
    is_awaited: Cell<bool>,
}

impl<'a> Bootstrap<'a> {
    pub fn new(comm: Comm, settings: &'a Settings, stop: &'a AtomicBool) -> Self {
        Self { comm, settings, stop, is_awaited: Cell::new(false) }
    }

    fn pause(&self) -> Result<()> {
        std::thread::sleep(POLL);
        match self.stop.load(Ordering::Relaxed) {
            true => Err(Error::Remote("the communicator was aborted".to_owned())),
            false => Ok(()),
        }
    }

    /// The communicator's state, once NCCL is no longer at work on it.
    pub fn finished(&self) -> Result<Status> {
        loop {
            // SAFETY: the communicator lives.
            match unsafe { nccl::state(self.comm)? } {
                IN_PROGRESS => self.pause()?,
                state => return Ok(state),
            }
        }
    }

    fn require(&self, status: Status) -> Result<()> {
        match if nccl::went_well(status) { self.finished()? } else { status } {
            Status::SUCCESS => Ok(()),
            Status(code) => Err(Error::Remote(format!("a call to NCCL failed with status {code}"))),
        }
    }

    pub fn ask(&self, getter: unsafe fn(Comm, *mut c_int) -> Result<Status>) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the communicator lives, and the output is a local.
        self.require(unsafe { getter(self.comm, &mut value)? })?;
        Ok(value as usize)
    }

    /// `None` if NCCL keeps the calls. An error leaves NCCL's communicator out of step with its peers.
    pub fn connect(&self, rank: usize, ranks: usize) -> Result<Option<(Communicator, Policy)>> {
        match self.attempt(rank, ranks) {
            Ok(Some(served)) => return Ok(Some(served)),
            Ok(None) => tracing::info!(
                "rank {rank} of {ranks}: NCCL keeps the collectives, since none was measured faster on such a job \
                 (see `genever tune`)"
            ),
            Err(error) if self.is_awaited.get() => return Err(error),
            Err(error) => {
                tracing::warn!("rank {rank} of {ranks} leaves its collectives to NCCL: {error}")
            }
        }
        Ok(None)
    }

    /// `None` if `auto` has nothing to gain.
    fn attempt(&self, rank: usize, ranks: usize) -> Result<Option<(Communicator, Policy)>> {
        let (is_auto, tuning) =
            (self.settings.drop_in == DropIn::Auto, self.settings.tuning.as_deref());
        // Most jobs are of no size that is built in, and need not ask each other anything.
        if is_auto && tuning.is_none() && !Table::in_force(None)?.has_gains(|it| it.ranks == ranks)
        {
            return Ok(None);
        }
        self.is_awaited.set(true);
        let gpu = Gpu::new(self.ask(nccl::device)?)?;
        // A rank that cannot reserve its SMs or read its table still takes part, to tell the others.
        let reserved = gpu.reserve(self.settings.sms).map_err(Error::from);
        let space = Space::gpu(gpu)?;
        let all_gather = |mine: &[u8]| self.all_gather(&space, rank, ranks, mine);
        let join = || {
            self.is_awaited.set(true);
            let aborted = || self.stop.load(Ordering::Relaxed);
            let group = Group::join(rank, &space, self.settings, all_gather, &aborted)?;
            group.agree("reserving SMs", reserved)?;
            // As under NCCL, a kernel waits for a slow rank until the communicator is aborted.
            Communicator::new(&group, Duration::MAX)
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
        let gains = table.gains(&placement, &Route::of(&communicator)?);
        Ok(gains.map(|gains| (communicator, Policy::Where(gains))))
    }

    fn all_gather(&self, space: &Space, rank: usize, ranks: usize, mine: &[u8]) -> Result<Vec<u8>> {
        let context =
            space.context().ok_or_else(|| Error::Internal("a GPU without a context".to_owned()))?;
        let mut all = vec![0; ranks * mine.len()];
        let (stream, buffer) = (Stream::new(context)?, space.allocate_private(all.len())?);
        buffer.write(rank * mine.len(), mine)?;
        let (output, raw) = (buffer.address() as Pointer, stream.raw());
        let input = output.wrapping_byte_add(rank * mine.len());
        // After a failure NCCL's kernel may still be running, so both are then left to it.
        let held = ManuallyDrop::new((stream, buffer));
        // Without a current context, NCCL would create one on GPU 0.
        let queued = context.enter(|| {
            // SAFETY: the buffer has room for every rank, and it and the stream outlive the kernel.
            Ok(unsafe { nccl::all_gather(input, output, mine.len(), nccl::BYTE, self.comm, raw) })
        });
        self.require(queued??)?;
        let start = Instant::now();
        while !held.0.is_idle()? {
            self.pause()?;
            self.require(Status::SUCCESS)?;
            if start.elapsed() > self.settings.timeout {
                return Err(Error::Remote(
                    "not all ranks answered in time: LD_PRELOAD, GENEVER_COLLECTIVES and GENEVER_TUNING must be the same on all".to_owned(),
                ));
            }
        }
        ManuallyDrop::into_inner(held).1.read(0, &mut all)?;
        self.is_awaited.set(false);
        Ok(all)
    }
}

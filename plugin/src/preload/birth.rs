//! Connecting a Genever communicator beside one that NCCL is making.
//!
//! A thread waits for NCCL, and exchanges addresses with `ncclAllGather`. The call that made a blocking
//! communicator waits for the thread. A non-blocking one stays `ncclInProgress` until it has ended.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use genever_collectives::Communicator;
use genever_collectives::tuning::{Placement, Route, Table};
use genever_gin_abi::nccl::Status;
use genever_kernels::{Gpu, Stream};
use genever_transport::{DropIn, Error, Group, Result, Settings, Space};
use parking_lot::Mutex;

use super::nccl::{self, Comm, IN_PROGRESS, Pointer};
use super::shadow::{Policy, Shadow};
use crate::edge::entry;
use crate::process::process;

const POLL: Duration = Duration::from_micros(200);

/// A communicator that NCCL has been asked for.
pub struct Birth {
    /// Where NCCL puts it. It may do so after any call has returned, so the word is never freed.
    pub made: &'static AtomicUsize,
    /// Where the application wants it, if NCCL has not given it yet.
    pub wanted_at: Option<usize>,
    /// Whose state tells when NCCL has finished: a parent's, or its own.
    pub watched: Comm,
}

/// The watched communicator of each running thread, and its order to give up.
static ATTENDED: Mutex<Vec<(Comm, Arc<AtomicBool>)>> = Mutex::new(Vec::new());

/// An entry of [`ATTENDED`].
struct Attendance(Arc<AtomicBool>);

impl Drop for Attendance {
    fn drop(&mut self) {
        ATTENDED.lock().retain(|(_, stop)| !Arc::ptr_eq(stop, &self.0));
    }
}

/// Whether one of our threads is still using the communicator.
pub fn is_attended(comm: Comm) -> bool {
    ATTENDED.lock().iter().any(|&(watched, _)| watched == comm)
}

/// Waits until none is, and with `abort` tells them to give up.
pub fn settle(comm: Comm, abort: bool) {
    for (_, stop) in ATTENDED.lock().iter().filter(|&&(watched, _)| abort && watched == comm) {
        stop.store(true, Ordering::Relaxed);
    }
    while is_attended(comm) {
        std::thread::sleep(POLL);
    }
}

/// Starts a thread for each birth, and waits for them unless NCCL is itself still at work.
pub fn attend(births: Vec<Birth>) -> Result<()> {
    // SAFETY: the call that made or split the communicator has not returned.
    let unfinished = |birth: &Birth| unsafe { nccl::state(birth.watched) } == Ok(IN_PROGRESS);
    let in_background = births.iter().any(unfinished);
    let start = |birth: Birth| {
        let attendance = Attendance(Arc::default());
        ATTENDED.lock().push((birth.watched, attendance.0.clone()));
        let work = move || {
            let attendance = attendance;
            // An error is logged, and leaves the communicator to NCCL.
            let _ = entry("preloading", || birth.run(&attendance.0));
        };
        let thread = std::thread::Builder::new().name("genever-connect".to_owned()).spawn(work);
        thread.map_err(|error| Error::System(format!("starting a thread failed: {error}")))
    };
    let threads = births.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    threads.into_iter().filter(|_| !in_background).for_each(|thread| drop(thread.join()));
    Ok(())
}

impl Birth {
    fn run(&self, stop: &AtomicBool) -> Result<()> {
        let settings = &process()?.settings;
        // A parent that is shrunk has often failed, which says nothing of its child.
        let waited = Bootstrap { comm: self.watched, settings, stop }.finished();
        let comm = Comm(self.made.load(Ordering::Acquire));
        if let Some(address) = self.wanted_at {
            // SAFETY: NCCL's terms: the application keeps the place until the call has finished.
            unsafe { AtomicUsize::from_ptr(address as *mut usize) }
                .store(comm.0, Ordering::Release);
        }
        // NCCL reports its own failures, and a rank that a split leaves out has no communicator.
        let bootstrap = Bootstrap { comm, settings, stop };
        if waited.is_err() || comm == Comm::default() || bootstrap.finished() != Ok(Status::SUCCESS)
        {
            return Ok(());
        }
        let (rank, ranks) = (bootstrap.ask(nccl::user_rank)?, bootstrap.ask(nccl::count)?);
        let served = bootstrap.connect(rank, ranks).unwrap_or_else(|error| {
            log::warn!("rank {rank} of {ranks} leaves its collectives to NCCL: {error}");
            None
        });
        Shadow::add(comm, rank, ranks, served);
        Ok(())
    }
}

/// A communicator that only this thread uses for now, and that lives until the thread ends.
struct Bootstrap<'a> {
    comm: Comm,
    settings: &'a Settings,
    stop: &'a AtomicBool,
}

impl Bootstrap<'_> {
    fn pause(&self) -> Result<()> {
        std::thread::sleep(POLL);
        match self.stop.load(Ordering::Relaxed) {
            true => Err(Error::Remote("the communicator was aborted".to_owned())),
            false => Ok(()),
        }
    }

    /// The communicator's state, once NCCL is no longer at work on it.
    fn finished(&self) -> Result<Status> {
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

    fn ask(&self, getter: unsafe fn(Comm, *mut c_int) -> Result<Status>) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the communicator lives, and the output is a local.
        self.require(unsafe { getter(self.comm, &mut value)? })?;
        Ok(value as usize)
    }

    /// `None` if `auto` has nothing to gain.
    fn connect(&self, rank: usize, ranks: usize) -> Result<Option<(Communicator, Policy)>> {
        let gpu = Gpu::new(self.ask(nccl::device)?)?;
        let space = Space::reserving(gpu, self.settings)?;
        let all_gather = |mine: &[u8]| self.all_gather(&space, rank, ranks, mine);
        let join = || {
            let aborted = || self.stop.load(Ordering::Relaxed);
            let group = Group::join(rank, &space, self.settings, all_gather, &aborted)?;
            // As under NCCL, a kernel waits for a slow rank until the communicator is aborted.
            Communicator::new(&group, Duration::MAX)
        };
        if self.settings.drop_in != DropIn::Auto {
            return Ok(Some((join()?, Policy::Always)));
        }
        if let Some((table, placement)) = self.prospects(gpu, ranks, all_gather)? {
            let communicator = join()?;
            if let Some(gains) = table.gains(&placement, &Route::of(&communicator)?) {
                return Ok(Some((communicator, Policy::Where(gains))));
            }
        }
        log::info!(
            "rank {rank} of {ranks}: NCCL keeps the collectives, since none was measured faster on such a job \
             (see `genever tune`)"
        );
        Ok(None)
    }

    /// The table and the ranks' placement, if the table promises any gain there.
    fn prospects(
        &self,
        gpu: Gpu,
        ranks: usize,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Option<(Table, Placement)>> {
        let table = Table::in_force(self.settings.tuning.as_deref());
        // Most jobs are of no size that is built in, and need not ask each other anything.
        if self.settings.tuning.is_none() && !table.clone()?.has_gains(|it| it.ranks == ranks) {
            return Ok(None);
        }
        // A rank that cannot read its table still takes part, so that the others do not wait for it.
        let placement = Placement::of(gpu, table.as_ref().map_or(0, Table::digest), all_gather);
        let table = table?;
        let placement = placement?.filter(|ours| table.has_gains(|it| it == ours));
        Ok(placement.map(|placement| (table, placement)))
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
        Ok(all)
    }
}

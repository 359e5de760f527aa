//! The calls that Genever makes itself on one of NCCL's communicators, while it sets up its own beside that.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genever_collectives::tuning::Reference;
use genever_collectives::{Call, Collective};
use genever_gin_abi::nccl::Status;
use genever_kernels::{Context, Stream};
use genever_transport::{Error, Result, Settings, Space};

use super::nccl::{self, Comm, IN_PROGRESS, Pointer};

pub const POLL: Duration = Duration::from_micros(200);
/// A wait sleeps only after this long, so that NCCL's calls can be timed.
const SPIN: Duration = Duration::from_millis(50);

/// Only its thread uses `comm` meanwhile, and `comm` outlives the thread.
pub struct Bootstrap<'a> {
    pub comm: Comm,
    pub settings: &'a Settings,
    stop: &'a AtomicBool,
    space: OnceCell<Space>,
    /// True while the other ranks are in, or are about to enter, a call that this rank has not finished. Giving up
    /// then is fatal: NCCL would match the application's next collective with it.
    peers_are_waiting: Cell<bool>,
    /// Whether the other ranks are known to be in the set-up too. Until then they may take any time.
    have_met: Cell<bool>,
}

impl<'a> Bootstrap<'a> {
    /// `have_met` says whether all ranks have just made the communicator.
    pub fn new(comm: Comm, settings: &'a Settings, stop: &'a AtomicBool, have_met: bool) -> Self {
        let (space, peers_are_waiting) = (OnceCell::new(), Cell::new(false));
        Self { comm, settings, stop, space, peers_are_waiting, have_met: have_met.into() }
    }

    pub fn is_aborted(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Notes that the other ranks count on this one for a further call.
    pub fn expect_a_call(&self) {
        self.peers_are_waiting.set(true);
    }

    /// Pauses in a wait that began at `start`.
    fn pause(&self, start: Instant) -> Result<()> {
        if start.elapsed() < SPIN {
            std::thread::yield_now()
        } else {
            std::thread::sleep(POLL)
        }
        match self.is_aborted() {
            true => Err(Error::Remote("the communicator was aborted".to_owned())),
            false => Ok(()),
        }
    }

    /// Waits until the communicator's state is no longer `ncclInProgress`, and returns that state.
    pub fn wait_until_ready(&self) -> Result<Status> {
        let start = Instant::now();
        loop {
            // SAFETY: the communicator is alive.
            match unsafe { nccl::state(self.comm)? } {
                IN_PROGRESS => self.pause(start)?,
                state => return Ok(state),
            }
        }
    }

    /// Takes the status of a call to NCCL, waits for the call to finish, and turns a failure into
    /// an error.
    fn complete(&self, status: Status) -> Result<()> {
        match if status == IN_PROGRESS { self.wait_until_ready()? } else { status } {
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

    /// The memory of the communicator's GPU.
    pub fn space(&self) -> Result<&Space> {
        if let Some(space) = self.space.get() {
            return Ok(space);
        }
        let space = Space::in_context(Context::primary_of_any_gpu(self.query(nccl::device)?)?)?;
        Ok(self.space.get_or_init(|| space))
    }

    pub fn context(&self) -> Result<&Arc<Context>> {
        let context = self.space()?.context();
        context.ok_or_else(|| Error::Internal("a GPU without a context".to_owned()))
    }

    /// Has `enqueue` call NCCL so many `times`, and waits for `stream`. The peers still count on this rank afterwards.
    fn run_on(
        &self,
        stream: &Stream,
        times: usize,
        enqueue: impl Fn() -> Result<Status>,
    ) -> Result<()> {
        self.expect_a_call();
        // Without a current context, NCCL would create one on GPU 0.
        self.context()?.enter(|| Ok((0..times).try_for_each(|_| self.complete(enqueue()?))))??;
        let start = Instant::now();
        while !stream.is_idle()? {
            self.pause(start)?;
            self.complete(IN_PROGRESS)?;
            if self.have_met.get() && start.elapsed() > self.settings.timeout {
                return Err(Error::Remote(format!(
                    "not all ranks answered in time: {SAME_ON_ALL}"
                )));
            }
        }
        self.have_met.set(true);
        Ok(())
    }
}

/// The likely cause when ranks do not meet.
pub const SAME_ON_ALL: &str =
    "LD_PRELOAD, GENEVER_COLLECTIVES and GENEVER_TUNING must be the same on all";

impl Reference for Bootstrap<'_> {
    fn has(&self, collective: Collective) -> bool {
        collective != Collective::AllToAll || nccl::has("pncclAlltoAll")
    }

    fn is_out_of_step(&self) -> bool {
        self.peers_are_waiting.get()
    }

    unsafe fn run(&self, call: &Call, times: usize, stream: &Stream) -> Result<()> {
        let (input, output, count) = (call.input as Pointer, call.output as Pointer, call.count);
        let (datatype, op, root) =
            (call.datatype as c_int, call.operation as c_int, call.root as c_int);
        let (comm, raw) = (self.comm, stream.raw());
        // SAFETY: passed on to the caller.
        self.run_on(stream, times, || unsafe {
            match call.collective {
                Collective::AllReduce => {
                    nccl::all_reduce(input, output, count, datatype, op, comm, raw)
                }
                Collective::ReduceScatter => {
                    nccl::reduce_scatter(input, output, count, datatype, op, comm, raw)
                }
                Collective::AllGather => {
                    nccl::all_gather(input, output, count, datatype, comm, raw)
                }
                Collective::AllToAll => nccl::all_to_all(input, output, count, datatype, comm, raw),
                Collective::Broadcast => {
                    nccl::broadcast(input, output, count, datatype, root, comm, raw)
                }
            }
        })
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>> {
        self.expect_a_call();
        let (rank, space) = (self.query(nccl::user_rank)?, self.space()?);
        let mut all = vec![0; self.query(nccl::count)? * mine.len()];
        let stream = Stream::new(self.context()?)?;
        // An old GPU has no virtual memory management. NCCL's kernels reach pinned memory too.
        let buffer =
            space.allocate_private(all.len()).or_else(|_| space.allocate_pinned(all.len()))?;
        buffer.write(rank * mine.len(), mine)?;
        let output = buffer.address() as Pointer;
        let input = output.wrapping_byte_add(rank * mine.len());
        // SAFETY: the buffer has room for every rank, and it and the stream outlive the kernel.
        let gathered = self.run_on(&stream, 1, || unsafe {
            nccl::all_gather(input, output, mine.len(), nccl::BYTE, self.comm, stream.raw())
        });
        if let Err(error) = gathered {
            // NCCL's kernel may still be running.
            std::mem::forget((stream, buffer));
            return Err(error);
        }
        buffer.read(0, &mut all)?;
        self.peers_are_waiting.set(false);
        Ok(all)
    }
}

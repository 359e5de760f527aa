//! Calling the real NCCL, by its `pnccl` names.
//!
//! Of several [copies](loaded), the drop-in serves the one that makes the first communicator. It passes every
//! call for another straight on.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use genever_gin_abi::nccl::Status;
use genever_kernels::RawStream;
use genever_transport::Result;

use super::loaded::{self, Nccl};

/// `ncclInProgress`.
pub const IN_PROGRESS: Status = Status(7);
/// `ncclUint8`.
pub const BYTE: c_int = 1;

/// `ncclComm_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Comm(pub usize);

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

/// A buffer, a window or a structure that only NCCL looks into.
pub type Pointer = *mut c_void;

/// The copy of NCCL whose communicators get shadows.
static SERVED: OnceLock<&Nccl> = OnceLock::new();

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
    /// The copy that this thread's current entry point was called for. Genever's own threads have none.
    static TARGET: Cell<Option<&'static Nccl>> = const { Cell::new(None) };
}

/// Directs this thread's calls to the copy of NCCL that the caller of an entry point means, until it is dropped.
pub struct Target(Option<&'static Nccl>);

impl Target {
    pub fn of_caller() -> Result<Self> {
        let nccl = if INSIDE.get() { target()? } else { loaded::for_caller()? };
        Ok(Self(TARGET.replace(Some(nccl))))
    }

    /// For a call that is known to mean the copy that is served.
    pub fn served() -> Result<Self> {
        SERVED.get().map_or_else(Self::of_caller, |&nccl| Ok(Self(TARGET.replace(Some(nccl)))))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        TARGET.set(self.0);
    }
}

fn target() -> Result<&'static Nccl> {
    TARGET.get().or(SERVED.get().copied()).map_or_else(loaded::for_caller, Ok)
}

/// Returns true if the current call is for the copy that is served. The first copy to ask becomes that.
pub fn claim() -> Result<bool> {
    let nccl = target()?;
    let served = *SERVED.get_or_init(|| nccl);
    if served != nccl {
        tracing::info!(
            "the NCCL in {} keeps its collectives, since Genever serves the one in {}",
            nccl.path.display(),
            served.path.display()
        );
    }
    Ok(served == nccl)
}

/// Returns true if the current call must go straight on. Either NCCL is calling one of its own entry points,
/// which the dynamic linker has bound to ours, or the call is for a copy that is not served.
pub fn is_reentering() -> bool {
    INSIDE.get() || TARGET.get().zip(SERVED.get()).is_some_and(|(nccl, &served)| nccl != served)
}

/// One of NCCL's functions, whose pointer has the type `F`.
pub struct Function<F> {
    name: &'static str,
    /// Its pointer in the copy that was called first.
    first: OnceLock<(&'static Nccl, F)>,
}

impl<F: Copy> Function<F> {
    /// `name` starts with `pnccl`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, first: OnceLock::new() }
    }

    /// Runs `call` with the function of the current call's copy.
    ///
    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn call<T>(&self, call: impl FnOnce(F) -> T) -> Result<T> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        let nccl = target()?;
        let function = match self.first.get() {
            Some(&(first, function)) if first == nccl => function,
            _ => {
                // SAFETY: passed on to the caller.
                let function = unsafe { std::mem::transmute_copy(&nccl.function(self.name)?) };
                self.first.get_or_init(|| (nccl, function));
                function
            }
        };
        let outer = INSIDE.replace(true);
        let result = call(function);
        INSIDE.set(outer);
        Ok(result)
    }
}

macro_rules! functions {
    ($($name:ident = $symbol:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As `nccl.h` says.
        #[allow(clippy::too_many_arguments, reason = "they are NCCL's")]
        pub unsafe fn $name($($argument: $type),*) -> Result<Status> {
            static REAL: Function<unsafe extern "C" fn($($type),*) -> Status> =
                Function::new(stringify!($symbol));
            // SAFETY: the type is that of `nccl.h`, and the rest is passed on to the caller.
            unsafe { REAL.call(|real| real($($argument),*)) }
        }
    )*};
}

functions! {
    init_rank = pncclCommInitRank(comm: *mut Comm, ranks: c_int, id: UniqueId, rank: c_int);
    init_rank_config = pncclCommInitRankConfig(
        comm: *mut Comm, ranks: c_int, id: UniqueId, rank: c_int, config: Pointer);
    init_rank_scalable = pncclCommInitRankScalable(
        comm: *mut Comm, ranks: c_int, rank: c_int, id_count: c_int, ids: Pointer, config: Pointer);
    init_all = pncclCommInitAll(comms: *mut Comm, count: c_int, devices: Pointer);
    split = pncclCommSplit(parent: Comm, color: c_int, key: c_int, comm: *mut Comm, config: Pointer);
    shrink = pncclCommShrink(
        parent: Comm, excluded: Pointer, count: c_int, comm: *mut Comm, config: Pointer, flags: c_int);
    grow = pncclCommGrow(
        parent: Comm, ranks: c_int, id: Pointer, rank: c_int, comm: *mut Comm, config: Pointer);
    finalize = pncclCommFinalize(comm: Comm);
    destroy = pncclCommDestroy(comm: Comm);
    abort = pncclCommAbort(comm: Comm);
    revoke = pncclCommRevoke(comm: Comm, flags: c_int);
    get_async_error = pncclCommGetAsyncError(comm: Comm, error: *mut Status);
    version = pncclGetVersion(version: *mut c_int);
    count = pncclCommCount(comm: Comm, ranks: *mut c_int);
    user_rank = pncclCommUserRank(comm: Comm, rank: *mut c_int);
    device = pncclCommCuDevice(comm: Comm, device: *mut c_int);
    window_register = pncclCommWindowRegister(
        comm: Comm, buffer: Pointer, bytes: usize, window: *mut Pointer, flags: c_int);
    window_deregister = pncclCommWindowDeregister(comm: Comm, window: Pointer);
    group_start = pncclGroupStart();
    group_end = pncclGroupEnd();
    group_simulate_end = pncclGroupSimulateEnd(info: Pointer);
    all_reduce = pncclAllReduce(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, op: c_int, comm: Comm, stream: RawStream);
    reduce_scatter = pncclReduceScatter(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, op: c_int, comm: Comm, stream: RawStream);
    reduce = pncclReduce(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, op: c_int, root: c_int, comm: Comm,
        stream: RawStream);
    send = pncclSend(input: Pointer, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: RawStream);
    receive = pncclRecv(output: Pointer, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: RawStream);
    all_gather = pncclAllGather(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, comm: Comm, stream: RawStream);
    all_to_all = pncclAlltoAll(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, comm: Comm, stream: RawStream);
    broadcast = pncclBroadcast(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, root: c_int, comm: Comm, stream: RawStream);
}

/// Returns true if this release of NCCL has the function, whose name starts with `pnccl`.
pub fn has(name: &str) -> bool {
    target().and_then(|nccl| nccl.function(name)).is_ok()
}

/// Returns true if NCCL has finished the call successfully, or is still working on it.
pub fn is_ok_or_in_progress(status: Status) -> bool {
    status == Status::SUCCESS || status == IN_PROGRESS
}

/// A communicator's state, as `ncclCommGetAsyncError` gives it.
///
/// # Safety
/// The communicator must exist.
pub unsafe fn state(comm: Comm) -> Result<Status> {
    // NCCL completes a finished asynchronous job inside this call without taking a lock, and
    // several of our threads may poll the same parent.
    static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock();
    let mut state = Status::SUCCESS;
    // SAFETY: passed on to the caller.
    let status = unsafe { get_async_error(comm, &mut state)? };
    Ok(if status == Status::SUCCESS { state } else { status })
}

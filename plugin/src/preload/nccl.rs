//! The real NCCL, by its `pnccl` names.
//!
//! PyTorch loads NCCL locally, where `dlsym(RTLD_NEXT)` does not look, so it is found by its file name.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use genever_gin_abi::nccl::Status;
use genever_kernels::RawStream;
use genever_transport::{Error, Result};
use libloading::os::unix::{Library, RTLD_LAZY};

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

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether NCCL is calling one of its own entry points, which the dynamic linker has bound to ours.
pub fn is_reentering() -> bool {
    INSIDE.get()
}

/// # Safety
/// `F` must be the function's type.
unsafe fn find<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the library is loaded already, so no initialiser runs.
    let library = unsafe { Library::open(Some("libnccl.so.2"), RTLD_LAZY | libc::RTLD_NOLOAD) };
    let library = library.map_err(|_| {
        Error::Usage("the program calls NCCL, but has not loaded libnccl.so.2".to_owned())
    })?;
    // SAFETY: passed on to the caller.
    let function = unsafe { library.get::<F>(name.as_bytes()) }.map(|function| *function);
    // Leaking this reference to the library keeps the function mapped.
    std::mem::forget(library);
    function.map_err(|_| Error::Usage(format!("this release of NCCL has no {}", &name[1..])))
}

macro_rules! functions {
    ($($name:ident = $symbol:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As `nccl.h` says.
        pub unsafe fn $name($($argument: $type),*) -> Result<Status> {
            static FUNCTION: OnceLock<unsafe extern "C" fn($($type),*) -> Status> = OnceLock::new();
            let function = match FUNCTION.get() {
                Some(function) => function,
                None => {
                    // SAFETY: the type is that of `nccl.h`.
                    let found = unsafe { find(stringify!($symbol))? };
                    FUNCTION.get_or_init(|| found)
                }
            };
            let outer = INSIDE.replace(true);
            // SAFETY: passed on to the caller.
            let status = unsafe { function($($argument),*) };
            INSIDE.set(outer);
            Ok(status)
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
    destroy = pncclCommDestroy(comm: Comm);
    abort = pncclCommAbort(comm: Comm);
    revoke = pncclCommRevoke(comm: Comm, flags: c_int);
    get_async_error = pncclCommGetAsyncError(comm: Comm, error: *mut Status);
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
    all_gather = pncclAllGather(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, comm: Comm, stream: RawStream);
    all_to_all = pncclAlltoAll(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, comm: Comm, stream: RawStream);
    broadcast = pncclBroadcast(
        input: Pointer, output: Pointer, count: usize, datatype: c_int, root: c_int, comm: Comm, stream: RawStream);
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

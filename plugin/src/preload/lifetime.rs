//! The entry points that create, query and destroy communicators and their windows.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use genever_gin_abi::nccl::Status;
use genever_transport::{DropIn, Result};

use super::config::Config;
use super::group::{DeferredOp, run_or_defer};
use super::init::PendingInit;
use super::nccl::{self, Comm, IN_PROGRESS, Pointer, UniqueId};
use super::shadow::{Shadow, Window};
use super::{intercept, set_up};
use crate::edge::inputs;
use crate::process::process;

/// `NCCL_SHRINK_ABORT`.
const SHRINK_ABORT: c_int = 1;
/// `NCCL_REVOKE_DEFAULT`.
const REVOKE_DEFAULT: c_int = 0;
/// `NCCL_WIN_COLL_SYMMETRIC`: the application promises the same offsets on every rank.
const WINDOW_SYMMETRIC: c_int = 1;

/// Returns true if new communicators get a [`Shadow`]. A bad setting fails the call that creates
/// one.
fn is_active() -> Result<bool> {
    let settings = &process()?.settings;
    let is_wanted = settings.drop_in != DropIn::Never && !settings.host_memory;
    Ok(is_wanted && nccl::claim()? && !nccl::is_reentering())
}

/// Allocates the word that [`PendingInit::created`] points to.
fn leak_slot(comm: Comm) -> &'static AtomicUsize {
    Box::leak(Box::new(AtomicUsize::new(comm.0)))
}

/// Creates a communicator by calling `real`, which is NCCL's function, and then sets up its shadow.
///
/// NCCL may write the child of a `parent` only after the call has returned, and the application
/// must not see the child before it has its shadow. So NCCL writes to a word of ours, not to
/// `output`.
///
/// # Safety
/// The caller must follow NCCL's API contract: `output` is null, or stays valid until the
/// communicator has been created.
unsafe fn create_comm(
    name: &str,
    (parent, config): (Comm, Pointer),
    output: *mut Comm,
    real: impl FnOnce(*mut Comm) -> Result<Status>,
) -> Status {
    intercept(name, || {
        if !is_active()? || output.is_null() {
            return real(output);
        }
        let created = leak_slot(Comm::default());
        let status = real(created.as_ptr().cast())?;
        let comm = Comm(created.load(Ordering::Acquire));
        // SAFETY: passed on to the caller.
        unsafe { output.write(comm) };
        // SAFETY: passed on to the caller.
        let config = unsafe { Config::read(config) };
        let config = config.or_else(|| Some(Shadow::find(parent)?.config)).unwrap_or_default();
        let pending = match comm == Comm::default() {
            true => PendingInit { created, output: Some(output as usize), polled: parent, config },
            false => PendingInit { created, output: None, polled: comm, config },
        };
        run_or_defer(status, [DeferredOp::Connect(pending)])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    comm: *mut Comm,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_comm("ncclCommInitRank", (Comm::default(), std::ptr::null_mut()), comm, |at| {
            nccl::init_rank(at, ranks, id, rank)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut Comm,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
    config: Pointer,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_comm("ncclCommInitRankConfig", (Comm::default(), config), comm, |at| {
            nccl::init_rank_config(at, ranks, id, rank, config)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: *mut Comm,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Pointer,
    config: Pointer,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_comm("ncclCommInitRankScalable", (Comm::default(), config), comm, |at| {
            nccl::init_rank_scalable(at, ranks, rank, id_count, ids, config)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(comms: *mut Comm, count: c_int, devices: Pointer) -> Status {
    intercept("ncclCommInitAll", || {
        let active = is_active()?;
        // SAFETY: the caller follows NCCL's API contract.
        let status = unsafe { nccl::init_all(comms, count, devices)? };
        if !active || !nccl::is_ok_or_in_progress(status) {
            return Ok(status);
        }
        // SAFETY: NCCL has accepted the count, and filled as many places.
        let created = unsafe { inputs(comms, count as usize, "list of communicators")? };
        let connect = |&comm| {
            DeferredOp::Connect(PendingInit {
                created: leak_slot(comm),
                output: None,
                polled: comm,
                config: Config::default(),
            })
        };
        run_or_defer(status, created.iter().map(connect))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    parent: Comm,
    color: c_int,
    key: c_int,
    comm: *mut Comm,
    config: Pointer,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_comm("ncclCommSplit", (parent, config), comm, |at| {
            nccl::split(parent, color, key, at, config)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    parent: Comm,
    excluded: Pointer,
    count: c_int,
    comm: *mut Comm,
    config: Pointer,
    flags: c_int,
) -> Status {
    if flags & SHRINK_ABORT != 0
        && let Some(shadow) = Shadow::find(parent)
    {
        shadow.abort();
    }
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_comm("ncclCommShrink", (parent, config), comm, |at| {
            nccl::shrink(parent, excluded, count, at, config, flags)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGrow(
    parent: Comm,
    ranks: c_int,
    id: Pointer,
    rank: c_int,
    comm: *mut Comm,
    config: Pointer,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_comm("ncclCommGrow", (parent, config), comm, |at| {
            nccl::grow(parent, ranks, id, rank, at, config)
        })
    }
}

/// Removes a communicator's shadow, calls `real`, which is NCCL's function, and then frees the
/// shadow.
fn end_comm(name: &str, comm: Comm, abort: bool, real: impl FnOnce() -> Result<Status>) -> Status {
    intercept(name, || {
        if nccl::is_reentering() {
            return real();
        }
        set_up::wait_for(comm, abort);
        let shadow = Shadow::remove(comm);
        if abort && let Some(shadow) = &shadow {
            shadow.abort();
        }
        run_or_defer(real()?, shadow.map(DeferredOp::Release))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommFinalize(comm: Comm) -> Status {
    intercept("ncclCommFinalize", || {
        // SAFETY: the caller follows NCCL's API contract.
        run_or_defer(unsafe { nccl::finalize(comm)? }, Shadow::find(comm).map(DeferredOp::Finalize))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    end_comm("ncclCommDestroy", comm, false, || unsafe { nccl::destroy(comm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    end_comm("ncclCommAbort", comm, true, || unsafe { nccl::abort(comm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRevoke(comm: Comm, flags: c_int) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    let real = || unsafe { nccl::revoke(comm, flags) };
    match flags {
        REVOKE_DEFAULT => end_comm("ncclCommRevoke", comm, true, real),
        // NCCL refuses any other flags, and the communicator stays usable.
        _ => intercept("ncclCommRevoke", real),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, error: *mut Status) -> Status {
    intercept("ncclCommGetAsyncError", || {
        // SAFETY: the caller follows NCCL's API contract.
        let Some(state) = (unsafe { error.as_mut() }).filter(|_| !nccl::is_reentering()) else {
            // SAFETY: the caller follows NCCL's API contract.
            return unsafe { nccl::get_async_error(comm, error) };
        };
        // A blocking communicator never reports `ncclInProgress`, also while its first collective sets it up.
        let is_blocking = || Shadow::find(comm).is_some_and(|it| it.config.is_blocking);
        if set_up::is_running(comm) && !is_blocking() {
            *state = IN_PROGRESS;
            return Ok(Status::SUCCESS);
        }
        let mut status = Status::SUCCESS;
        let mut of_nccl = || {
            // SAFETY: the caller follows NCCL's API contract.
            status = unsafe { nccl::get_async_error(comm, state)? };
            Ok(*state)
        };
        *state = match Shadow::find(comm) {
            Some(shadow) => shadow.state(of_nccl)?,
            None => of_nccl()?,
        };
        Ok(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: Comm,
    buffer: Pointer,
    bytes: usize,
    handle: *mut Pointer,
    flags: c_int,
) -> Status {
    intercept("ncclCommWindowRegister", || {
        // SAFETY: the caller follows NCCL's API contract.
        let status = unsafe { nccl::window_register(comm, buffer, bytes, handle, flags)? };
        let window =
            Window { address: buffer as u64, bytes: bytes as u64, handle_at: handle as usize };
        let shadow = Shadow::find(comm).filter(|_| flags & WINDOW_SYMMETRIC != 0);
        run_or_defer(status, shadow.map(|shadow| DeferredOp::Register(shadow, window)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowDeregister(comm: Comm, handle: Pointer) -> Status {
    intercept("ncclCommWindowDeregister", || {
        if let Some(shadow) = Shadow::find(comm) {
            shadow.deregister(handle as usize);
        }
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { nccl::window_deregister(comm, handle) }
    })
}

//! The entry points that make, watch and end communicators and their windows.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};

use genever_gin_abi::nccl::Status;
use genever_transport::{DropIn, Result};

use super::birth::{self, Birth};
use super::group::{Sequel, follow};
use super::intercept;
use super::nccl::{self, Comm, IN_PROGRESS, Pointer, UniqueId};
use super::shadow::{Shadow, Window};
use crate::edge::inputs;
use crate::logger;
use crate::process::process;

/// `NCCL_SHRINK_ABORT`.
const SHRINK_ABORT: c_int = 1;
/// `NCCL_REVOKE_DEFAULT`.
const REVOKE_DEFAULT: c_int = 0;
/// `NCCL_WIN_COLL_SYMMETRIC`: the application promises the same offsets on every rank.
const WINDOW_SYMMETRIC: c_int = 1;

/// Whether new communicators get a shadow. A bad setting fails the call that would make one.
fn is_active() -> Result<bool> {
    logger::install(None);
    let settings = &process()?.settings;
    Ok(settings.drop_in != DropIn::Never && !settings.host_memory && !nccl::is_reentering())
}

fn word(comm: Comm) -> &'static AtomicUsize {
    Box::leak(Box::new(AtomicUsize::new(comm.0)))
}

/// Has `real` make a communicator, perhaps from a parent. A child may appear only after the call has
/// returned, and the application must not see it before it has its shadow.
///
/// # Safety
/// NCCL's terms: `wanted_at` is null, or stays valid until the communicator is there.
unsafe fn make(
    name: &str,
    parent: Comm,
    wanted_at: *mut Comm,
    real: impl FnOnce(*mut Comm) -> Result<Status>,
) -> Status {
    intercept(name, || {
        if !is_active()? || wanted_at.is_null() {
            return real(wanted_at);
        }
        let made = word(Comm::default());
        let status = real(made.as_ptr().cast())?;
        let comm = Comm(made.load(Ordering::Acquire));
        // SAFETY: passed on to the caller.
        unsafe { wanted_at.write(comm) };
        let birth = match comm == Comm::default() {
            true => Birth { made, wanted_at: Some(wanted_at as usize), watched: parent },
            false => Birth { made, wanted_at: None, watched: comm },
        };
        follow(status, [Sequel::Connect(birth)])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    comm: *mut Comm,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
) -> Status {
    // SAFETY: NCCL's terms.
    unsafe {
        make("ncclCommInitRank", Comm::default(), comm, |at| nccl::init_rank(at, ranks, id, rank))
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
    // SAFETY: NCCL's terms.
    unsafe {
        make("ncclCommInitRankConfig", Comm::default(), comm, |at| {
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
    // SAFETY: NCCL's terms.
    unsafe {
        make("ncclCommInitRankScalable", Comm::default(), comm, |at| {
            nccl::init_rank_scalable(at, ranks, rank, id_count, ids, config)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(comms: *mut Comm, count: c_int, devices: Pointer) -> Status {
    intercept("ncclCommInitAll", || {
        let active = is_active()?;
        // SAFETY: NCCL's terms.
        let status = unsafe { nccl::init_all(comms, count, devices)? };
        if !active || !nccl::went_well(status) {
            return Ok(status);
        }
        // SAFETY: NCCL has accepted the count, and filled as many places.
        let made = unsafe { inputs(comms, count as usize, "list of communicators")? };
        let birth =
            |&comm| Sequel::Connect(Birth { made: word(comm), wanted_at: None, watched: comm });
        follow(status, made.iter().map(birth))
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
    // SAFETY: NCCL's terms.
    unsafe { make("ncclCommSplit", parent, comm, |at| nccl::split(parent, color, key, at, config)) }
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
    if flags & SHRINK_ABORT != 0 {
        Shadow::find(parent).iter().for_each(|shadow| shadow.abort());
    }
    // SAFETY: NCCL's terms.
    unsafe {
        make("ncclCommShrink", parent, comm, |at| {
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
    // SAFETY: NCCL's terms.
    unsafe {
        make("ncclCommGrow", parent, comm, |at| nccl::grow(parent, ranks, id, rank, at, config))
    }
}

/// Takes a communicator's shadow away, and frees it after `real`.
fn end(name: &str, comm: Comm, abort: bool, real: impl FnOnce() -> Result<Status>) -> Status {
    intercept(name, || {
        if nccl::is_reentering() {
            return real();
        }
        birth::settle(comm, abort);
        let shadow = Shadow::remove(comm);
        shadow.iter().filter(|_| abort).for_each(|shadow| shadow.abort());
        follow(real()?, shadow.map(Sequel::Release))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    // SAFETY: NCCL's terms.
    end("ncclCommDestroy", comm, false, || unsafe { nccl::destroy(comm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    // SAFETY: NCCL's terms.
    end("ncclCommAbort", comm, true, || unsafe { nccl::abort(comm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRevoke(comm: Comm, flags: c_int) -> Status {
    // SAFETY: NCCL's terms.
    let real = || unsafe { nccl::revoke(comm, flags) };
    match flags {
        REVOKE_DEFAULT => end("ncclCommRevoke", comm, true, real),
        // NCCL refuses these, and the communicator lives on.
        _ => intercept("ncclCommRevoke", real),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, error: *mut Status) -> Status {
    intercept("ncclCommGetAsyncError", || {
        // SAFETY: NCCL's terms.
        let Some(state) = (unsafe { error.as_mut() }).filter(|_| !nccl::is_reentering()) else {
            // SAFETY: NCCL's terms.
            return unsafe { nccl::get_async_error(comm, error) };
        };
        if birth::is_attended(comm) {
            *state = IN_PROGRESS;
            return Ok(Status::SUCCESS);
        }
        // SAFETY: NCCL's terms.
        let status = unsafe { nccl::get_async_error(comm, state)? };
        if let Some(shadow) = Shadow::find(comm).filter(|_| *state == Status::SUCCESS) {
            *state = shadow.state();
        }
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
        // SAFETY: NCCL's terms.
        let status = unsafe { nccl::window_register(comm, buffer, bytes, handle, flags)? };
        let window =
            Window { address: buffer as u64, bytes: bytes as u64, handle_at: handle as usize };
        let shadow = Shadow::find(comm).filter(|_| flags & WINDOW_SYMMETRIC != 0);
        follow(status, shadow.map(|shadow| Sequel::Register(shadow, window)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowDeregister(comm: Comm, handle: Pointer) -> Status {
    intercept("ncclCommWindowDeregister", || {
        Shadow::find(comm).iter().for_each(|shadow| shadow.deregister(handle as usize));
        // SAFETY: NCCL's terms.
        unsafe { nccl::window_deregister(comm, handle) }
    })
}

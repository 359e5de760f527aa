//! `ncclGroupStart` and `ncclGroupEnd`: inside a group, Genever's work is deferred to the group's
//! end, as NCCL's is.
//!
//! [`calls`] launches the collectives. Work that needs the peers (connecting, and registering windows)
//! comes after NCCL's share. It runs on one thread for each communicator, because the calling thread may
//! be driving several ranks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use genever_gin_abi::nccl::Status;
use genever_transport::{Error, Result};

use super::init::{self, PendingInit};
use super::nccl::{self, Pointer};
use super::shadow::{Shadow, Window};
use super::{calls, held, intercept};

/// Work that Genever does after NCCL has done its part of a call.
pub enum DeferredOp {
    Connect(PendingInit),
    Register(Arc<Shadow>, Window),
    Finalize(Arc<Shadow>),
    /// Drops a shadow. Freeing GPU memory waits for the device, so NCCL must have ended its kernels
    /// first.
    Release(Arc<Shadow>),
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static DEFERRED_OPS: RefCell<Vec<DeferredOp>> = const { RefCell::new(Vec::new()) };
}

/// Returns true between the outermost `ncclGroupStart` and its `ncclGroupEnd`.
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Runs `ops` now, or at the end of the group, unless `status` says that NCCL's part of the call
/// failed.
pub fn run_or_defer(status: Status, ops: impl IntoIterator<Item = DeferredOp>) -> Result<Status> {
    if !is_open() {
        return run_ops(status, ops);
    }
    if nccl::is_ok_or_in_progress(status) {
        DEFERRED_OPS.with_borrow_mut(|waiting| waiting.extend(ops));
    }
    Ok(status)
}

fn run_ops(mut status: Status, ops: impl IntoIterator<Item = DeferredOp>) -> Result<Status> {
    if !nccl::is_ok_or_in_progress(status) {
        return Ok(status);
    }
    let mut inits = Vec::new();
    let mut windows = BTreeMap::<_, (_, Vec<_>)>::new();
    for op in ops {
        match op {
            DeferredOp::Connect(pending) => inits.push(pending),
            DeferredOp::Register(shadow, window) => {
                windows.entry(shadow.comm).or_insert((shadow, Vec::new())).1.push(window);
            }
            DeferredOp::Finalize(shadow) => status = shadow.finalize()?.unwrap_or(status),
            DeferredOp::Release(shadow) => {
                drop(shadow);
                genever_kernels::release_postponed();
            }
        }
    }
    let connected = init::start_all(inits)?;
    if connected != Status::SUCCESS {
        return Ok(connected);
    }
    if !windows.is_empty() {
        std::thread::scope(|scope| {
            windows.values().try_for_each(|(shadow, windows)| {
                let register = || windows.iter().for_each(|window| shadow.register(window));
                std::thread::Builder::new().spawn_scoped(scope, register).map(drop)
            })
        })
        .map_err(|error| Error::System(format!("starting a thread failed: {error}")))?;
    }
    Ok(status)
}

fn is_outermost() -> bool {
    !nccl::is_reentering() && DEPTH.get() == 1
}

/// Leaves one level of nested groups. Returns true if it was the outermost.
fn leave_group() -> bool {
    !nccl::is_reentering() && DEPTH.replace(DEPTH.get().saturating_sub(1)) == 1
}

/// Takes this thread's deferred work. If its thread-local storage is already destroyed, there was
/// none.
fn take_deferred_ops() -> Vec<DeferredOp> {
    DEFERRED_OPS.try_with(RefCell::take).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    intercept("ncclGroupStart", || {
        // SAFETY: the function has no preconditions.
        let status = unsafe { nccl::group_start()? };
        DEPTH.set(DEPTH.get() + usize::from(!nccl::is_reentering()));
        Ok(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupEnd() -> Status {
    intercept("ncclGroupEnd", || {
        let released = match is_outermost() {
            // SAFETY: here and below, the caller follows NCCL's API contract.
            true => unsafe { held::release(true) },
            false => Ok(Status::SUCCESS),
        };
        if !leave_group() {
            // SAFETY: see above.
            return unsafe { nccl::group_end() };
        }
        let real = || {
            // SAFETY: see above.
            run_ops(unsafe { nccl::group_end()? }, take_deferred_ops())
        };
        // SAFETY: see above.
        let ended = unsafe { calls::end_group(true, real) };
        if matches!(released, Ok(Status::SUCCESS)) { ended } else { released }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(info: Pointer) -> Status {
    intercept("ncclGroupSimulateEnd", || {
        // SAFETY: the caller follows NCCL's API contract.
        let real = || unsafe { nccl::group_simulate_end(info) };
        if is_outermost() {
            // SAFETY: the caller follows NCCL's API contract. NCCL reports a bad call again at the group's end.
            let _ = unsafe { held::release(false) };
        }
        if !leave_group() {
            return real();
        }
        // SAFETY: no call is launched.
        unsafe { calls::end_group(false, || run_ops(real()?, take_deferred_ops())) }
    })
}

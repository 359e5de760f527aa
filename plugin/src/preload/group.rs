//! `ncclGroupStart` and `ncclGroupEnd`: inside a group, Genever's work is deferred to the group's
//! end, as NCCL's is.
//!
//! Our collectives are launched before NCCL's share of the group, just as NCCL runs a group's
//! collectives before its sends and receives. Work that needs the peers (connecting, and
//! registering windows) comes after NCCL's share. It runs on one thread for each communicator,
//! because the calling thread may be driving several ranks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use genever_collectives::{Call, RawStream};
use genever_gin_abi::nccl::Status;
use genever_transport::{Error, Result};

use super::init::{self, PendingInit};
use super::intercept;
use super::nccl::{self, Pointer};
use super::shadow::{Shadow, Window};

/// Work that Genever does after NCCL has done its part of a call.
pub enum DeferredOp {
    Connect(PendingInit),
    Register(Arc<Shadow>, Window),
    /// Drops a shadow. Freeing GPU memory waits for the device, so NCCL must have ended its kernels
    /// first.
    Release(#[expect(dead_code, reason = "dropping it is the point")] Arc<Shadow>),
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static CALLS: RefCell<Vec<(Arc<Shadow>, Call, RawStream)>> = const { RefCell::new(Vec::new()) };
    static DEFERRED_OPS: RefCell<Vec<DeferredOp>> = const { RefCell::new(Vec::new()) };
}

/// Launches a call, now or at the end of the group.
///
/// # Safety
/// The caller must follow NCCL's API contract for the call.
pub unsafe fn launch(shadow: Arc<Shadow>, call: Call, stream: RawStream) -> Result<()> {
    if DEPTH.get() == 0 {
        // SAFETY: passed on to the caller.
        return unsafe { shadow.launch(&call, stream) };
    }
    CALLS.with_borrow_mut(|calls| calls.push((shadow, call, stream)));
    Ok(())
}

/// Runs `ops` now, or at the end of the group, unless `status` says that NCCL's part of the call
/// failed.
pub fn run_or_defer(status: Status, ops: impl IntoIterator<Item = DeferredOp>) -> Result<Status> {
    if DEPTH.get() == 0 {
        return run_ops(status, ops);
    }
    if nccl::is_ok_or_in_progress(status) {
        DEFERRED_OPS.with_borrow_mut(|waiting| waiting.extend(ops));
    }
    Ok(status)
}

fn run_ops(status: Status, ops: impl IntoIterator<Item = DeferredOp>) -> Result<Status> {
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
            DeferredOp::Release(_) => {}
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
        if !leave_group() {
            // SAFETY: the caller follows NCCL's API contract.
            return unsafe { nccl::group_end() };
        }
        // Draining keeps the list's memory for the next group.
        let launched = CALLS.try_with(|calls| {
            // SAFETY: NCCL's API contract keeps each call's arguments valid until its group has
            // ended.
            calls
                .borrow_mut()
                .drain(..)
                .try_for_each(|(shadow, call, stream)| unsafe { shadow.launch(&call, stream) })
        });
        // SAFETY: the caller follows NCCL's API contract.
        let status = run_ops(unsafe { nccl::group_end()? }, take_deferred_ops());
        launched.unwrap_or(Ok(())).and(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(info: Pointer) -> Status {
    intercept("ncclGroupSimulateEnd", || {
        let outermost = leave_group();
        if outermost {
            CALLS.with_borrow_mut(Vec::clear);
        }
        // SAFETY: the caller follows NCCL's API contract.
        let status = unsafe { nccl::group_simulate_end(info)? };
        if outermost { run_ops(status, take_deferred_ops()) } else { Ok(status) }
    })
}

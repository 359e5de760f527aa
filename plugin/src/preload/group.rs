//! `ncclGroupStart` and `ncclGroupEnd`: within a group our work waits for its end, as NCCL's does.
//!
//! Our collectives are launched before NCCL's share of the group, just as NCCL runs a group's collectives
//! before its sends and receives. What needs the peers comes after, in one thread for each communicator,
//! since this thread may be playing several ranks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use genever_collectives::{Call, RawStream};
use genever_gin_abi::nccl::Status;
use genever_transport::{Error, Result};

use super::birth::{self, Birth};
use super::intercept;
use super::nccl::{self, Pointer};
use super::shadow::{Shadow, Window};

/// What follows NCCL's part of a call.
pub enum Sequel {
    Connect(Birth),
    Register(Arc<Shadow>, Window),
    /// Freeing GPU memory waits for the device, so NCCL must have ended its kernels first.
    Release(#[expect(dead_code, reason = "dropping it is the point")] Arc<Shadow>),
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static CALLS: RefCell<Vec<(Arc<Shadow>, Call, RawStream)>> = const { RefCell::new(Vec::new()) };
    static SEQUELS: RefCell<Vec<Sequel>> = const { RefCell::new(Vec::new()) };
}

/// Launches a call, now or at the end of the group.
///
/// # Safety
/// NCCL's terms for the call.
pub unsafe fn launch(shadow: Arc<Shadow>, call: Call, stream: RawStream) -> Result<()> {
    if DEPTH.get() == 0 {
        // SAFETY: passed on to the caller.
        return unsafe { shadow.launch(&call, stream) };
    }
    CALLS.with_borrow_mut(|calls| calls.push((shadow, call, stream)));
    Ok(())
}

/// Follows up a call for which NCCL returned `status`, now or at the end of the group.
pub fn follow(status: Status, sequels: impl IntoIterator<Item = Sequel>) -> Result<Status> {
    if DEPTH.get() == 0 {
        return finish(status, sequels);
    }
    if nccl::went_well(status) {
        SEQUELS.with_borrow_mut(|waiting| waiting.extend(sequels));
    }
    Ok(status)
}

fn finish(status: Status, sequels: impl IntoIterator<Item = Sequel>) -> Result<Status> {
    if !nccl::went_well(status) {
        return Ok(status);
    }
    let (mut births, mut windows) = (Vec::new(), BTreeMap::<_, (_, Vec<_>)>::new());
    for sequel in sequels {
        match sequel {
            Sequel::Connect(birth) => births.push(birth),
            Sequel::Register(shadow, window) => {
                windows.entry(shadow.comm).or_insert((shadow, Vec::new())).1.push(window);
            }
            Sequel::Release(_) => {}
        }
    }
    let connected = birth::attend(births)?;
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

/// Leaves one level of groups, and says whether that was the outermost.
fn leave() -> bool {
    !nccl::is_reentering() && DEPTH.replace(DEPTH.get().saturating_sub(1)) == 1
}

/// A thread that is ending may have lost its lists, and then had nothing in them.
fn take_sequels() -> Vec<Sequel> {
    SEQUELS.try_with(RefCell::take).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    intercept("ncclGroupStart", || {
        // SAFETY: it has no terms.
        let status = unsafe { nccl::group_start()? };
        DEPTH.set(DEPTH.get() + usize::from(!nccl::is_reentering()));
        Ok(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupEnd() -> Status {
    intercept("ncclGroupEnd", || {
        if !leave() {
            // SAFETY: NCCL's terms.
            return unsafe { nccl::group_end() };
        }
        // Draining keeps the list's memory for the next group.
        let launched = CALLS.try_with(|calls| {
            // SAFETY: NCCL's terms for each call hold until its group has ended.
            calls
                .borrow_mut()
                .drain(..)
                .try_for_each(|(shadow, call, stream)| unsafe { shadow.launch(&call, stream) })
        });
        // SAFETY: NCCL's terms.
        let status = finish(unsafe { nccl::group_end()? }, take_sequels());
        launched.unwrap_or(Ok(())).and(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(info: Pointer) -> Status {
    intercept("ncclGroupSimulateEnd", || {
        let outermost = leave();
        if outermost {
            CALLS.with_borrow_mut(Vec::clear);
        }
        // SAFETY: NCCL's terms.
        let status = unsafe { nccl::group_simulate_end(info)? };
        if outermost { finish(status, take_sequels()) } else { Ok(status) }
    })
}

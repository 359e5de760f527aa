//! Holding a group's calls back from NCCL, while one of their communicators may have to be set up first.
//!
//! The set-up calls NCCL on that communicator, so none of the group's calls on it may have reached NCCL. Whether the
//! group has a collective shows only at its end. All later calls are held too, so that they keep their order.

use std::cell::RefCell;
use std::sync::Arc;

use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use super::collectives::Asked;
use super::shadow::Shadow;
use super::{calls, nccl, set_up};

thread_local! {
    static HELD: RefCell<Vec<(Asked, Option<Arc<Shadow>>)>> = const { RefCell::new(Vec::new()) };
}

/// Holds a call of the open group if that is needed, and returns whether it is.
pub fn hold(asked: Asked, shadow: &Option<Arc<Shadow>>) -> bool {
    HELD.with_borrow_mut(|held| {
        let is_needed = !held.is_empty() || shadow.as_ref().is_some_and(|it| it.awaits_set_up());
        if is_needed {
            held.push((asked, shadow.clone()));
        }
        is_needed
    })
}

/// Makes the held calls within the open group, and returns the first failure. With `sets_up`, their communicators
/// are set up first.
///
/// # Safety
/// By NCCL's API contract, each call's arguments must still be valid.
pub unsafe fn release(sets_up: bool) -> Result<Status> {
    // If the thread's storage is already destroyed, there were no calls.
    let mut held = HELD.try_with(RefCell::take).unwrap_or_default();
    let mut first_used: Vec<Arc<Shadow>> = Vec::new();
    for (asked, shadow) in held.iter().filter(|_| sets_up) {
        // SAFETY: passed on to the caller.
        let shadow = shadow.as_ref().filter(|it| unsafe { asked.starts_set_up(it) });
        if let Some(shadow) =
            shadow.filter(|it| !first_used.iter().any(|other| other.comm == it.comm))
        {
            first_used.push(shadow.clone());
        }
    }
    let mut outcome = Ok(Status::SUCCESS);
    if !first_used.is_empty() {
        // A call that the drop-in does not see, such as `ncclGather`, may have tied the communicator to this
        // thread's group. Ending that frees it, and is harmless if it holds nothing else.
        // SAFETY: passed on to the caller.
        let paused = calls::group_is_empty().then(|| unsafe { nccl::group_end() }).transpose()?;
        outcome = match paused {
            Some(status) if !nccl::is_ok_or_in_progress(status) => Ok(status),
            _ => set_up::before_first_call(first_used),
        };
        if paused.is_some() {
            // SAFETY: the function has no preconditions.
            let _ = unsafe { nccl::group_start()? };
        }
    }
    for (asked, shadow) in held.drain(..) {
        // SAFETY: passed on to the caller.
        let status = unsafe { asked.make(shadow) };
        if matches!(outcome, Ok(Status::SUCCESS)) {
            outcome = status.map(|it| if it == nccl::IN_PROGRESS { Status::SUCCESS } else { it });
        }
    }
    let _ = HELD.try_with(|kept| kept.replace(held));
    outcome
}

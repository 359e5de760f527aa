//! Running a communicator's calls: at once, or at the end of their group.
//!
//! As in NCCL, the calls of one communicator in a group wait for all their streams, and hold them all. Our
//! collectives come before NCCL's share of the group, just as NCCL runs a group's collectives before its sends
//! and receives. Our sends and receives are launched after that share and run beside it, since either may wait for
//! the other.

use std::cell::RefCell;
use std::sync::Arc;

use genever_collectives::{RawStream, Request};
use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use super::group;
use super::shadow::Shadow;

/// One communicator's share of a group.
#[derive(Default)]
struct Share {
    /// `None` once the group has ended. The lists then keep their memory for the next.
    shadow: Option<Arc<Shadow>>,
    requests: Vec<Request>,
    /// The streams of all its calls, also of those that NCCL keeps.
    streams: Vec<RawStream>,
}

/// The calls of a thread's open group.
#[derive(Default)]
pub struct Calls {
    shares: Vec<Share>,
    /// Whether any call has gone to NCCL.
    is_shared: bool,
}

thread_local! {
    static CALLS: RefCell<Calls> = RefCell::default();
}

/// Launches a request, now or at the end of the group.
///
/// # Safety
/// The caller must follow NCCL's API contract for the call.
pub unsafe fn serve(shadow: Arc<Shadow>, request: Request, stream: RawStream) -> Result<()> {
    if !group::is_open() {
        // SAFETY: passed on to the caller.
        return unsafe { shadow.launch(&[request], &[stream], false) };
    }
    CALLS.with_borrow_mut(|calls| calls.share_of(shadow, stream).requests.push(request));
    Ok(())
}

/// Calls `real`, which is NCCL's function, and keeps its work in order with the communicator's served calls.
///
/// # Safety
/// As for [`serve`].
pub unsafe fn pass_on(
    shadow: Option<Arc<Shadow>>,
    stream: RawStream,
    real: impl FnOnce() -> Result<Status>,
) -> Result<Status> {
    let shadow = shadow.filter(|shadow| shadow.serves_any());
    if !group::is_open() {
        return match shadow {
            // SAFETY: passed on to the caller.
            Some(shadow) => unsafe { shadow.in_order(stream, real) },
            None => real(),
        };
    }
    CALLS.with_borrow_mut(|calls| {
        calls.is_shared = true;
        if let Some(shadow) = shadow {
            calls.share_of(shadow, stream);
        }
    });
    real()
}

/// Returns true if the open group has no call yet that the drop-in knows of.
pub fn group_is_empty() -> bool {
    CALLS.with_borrow(|calls| !calls.is_shared && calls.shares.iter().all(|it| it.shadow.is_none()))
}

/// Launches the group's calls around `real`, which ends NCCL's group. Without `launches` it only forgets them.
///
/// # Safety
/// By NCCL's API contract, each call's arguments must still be valid.
pub unsafe fn end_group(launches: bool, real: impl FnOnce() -> Result<Status>) -> Result<Status> {
    // If the thread's storage is already destroyed, there were no calls.
    let mut calls = CALLS.try_with(RefCell::take).unwrap_or_default();
    let shares = || {
        calls
            .shares
            .iter()
            .filter(|_| launches)
            .map_while(|share| Some((share.shadow.as_ref()?, share)))
    };
    let mut outcome = Ok(());
    for (shadow, share) in shares() {
        // SAFETY: passed on to the caller.
        outcome =
            outcome.and(unsafe { shadow.launch(&share.requests, &share.streams, calls.is_shared) });
    }
    let status = real();
    for (shadow, share) in shares().filter(|_| calls.is_shared) {
        // SAFETY: passed on to the caller.
        outcome =
            outcome.and(unsafe { shadow.join(&share.streams, status.as_ref().ok().copied()) });
    }
    calls.clear();
    let _ = CALLS.try_with(|kept| kept.replace(calls));
    outcome.and(status)
}

impl Calls {
    /// Returns the communicator's share, with `stream` among its streams.
    fn share_of(&mut self, shadow: Arc<Shadow>, stream: RawStream) -> &mut Share {
        let fits =
            |share: &Share| share.shadow.as_ref().is_none_or(|its| Arc::ptr_eq(its, &shadow));
        let index = self.shares.iter().position(fits).unwrap_or(self.shares.len());
        if index == self.shares.len() {
            self.shares.push(Share::default());
        }
        let share = &mut self.shares[index];
        share.shadow = Some(shadow);
        if !share.streams.contains(&stream) {
            share.streams.push(stream);
        }
        share
    }

    fn clear(&mut self) {
        self.is_shared = false;
        for share in &mut self.shares {
            share.shadow = None;
            share.requests.clear();
            share.streams.clear();
        }
    }
}

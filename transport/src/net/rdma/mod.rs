//! Messages over RDMA, on a connection that outlives its path. See `docs/failover.md`.
//!
//! A connection runs over one *leg* at a time. When either end finds its leg in trouble, the sender makes another,
//! while the NIC goes on retrying. Only then does the receiver halt the old one. It posts the buffers that are still
//! empty again, and names them to the sender, which repeats just their messages.
//!
//! | Module | Job | Runs on |
//! |---|---|---|
//! | `sends`, `receives` | One end's requests, and noticing trouble | The caller's thread |
//! | `mover` | The sender's choice of a path, and its new legs | The RDMA thread, as NCCL may not be calling |
//! | `follower` | The receiver's new legs, and asking for one | The same |

mod follower;
mod mover;
mod receives;
mod sends;

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use follower::Receiving;
use genever_rdma::{Buffer, MAX_REQUESTS, Nic, Region, WeakRegion};
pub(super) use mover::Sending;
use rustix::process::{Resource, getrlimit};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};
use crate::runtime::Waker;
use crate::topology::{MAX_PORTS, Port};
use crate::verbs::Trouble;

/// How often an end that waits looks for trouble.
const LOOK_PERIOD: Duration = Duration::from_millis(1);
/// A leg whose peer has acknowledged nothing for this long is in trouble.
const SILENCE: Duration = Duration::from_secs(1);
/// Trouble that has not been seen again for this long is over.
const TROUBLE_LASTS: Duration = Duration::from_millis(2500);

/// What the receiver tells the sender of each new leg.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub(super) struct Confirmation {
    leg: U32,
    fails_over: u8,
    /// The names of the NICs that it has for the paths, padded with zeros.
    nics: [[u8; 64]; MAX_PORTS],
    /// The numbers of the buffers that have been posted and are not complete.
    empty_count: U32,
    empty: [U32; MAX_REQUESTS],
}

/// Returns an end's NIC for each path: its own, the ports of which that is merged, and then the ports that stand by.
fn nics_of_paths(own: &Arc<Nic>, port: &Port) -> Vec<Arc<Nic>> {
    let is_other = |nic: &&Arc<Nic>| !own.ports().iter().any(|it| Arc::ptr_eq(it, nic));
    let standbys = port.spares.iter().map(|spare| &spare.nic).filter(is_other);
    std::iter::once(own).chain(own.members()).chain(standbys).take(MAX_PORTS).cloned().collect()
}

fn is_down(nic: &Arc<Nic>) -> bool {
    nic.ports().iter().any(|port| port.fault().is_some())
}

/// Returns a copy of a dma-buf's descriptor, with which another port can register the memory later. The upper half of
/// the process's descriptors is left to others.
pub(super) fn copy_descriptor(descriptor: BorrowedFd) -> Option<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptor.try_clone_to_owned().ok().filter(|copy| (copy.as_raw_fd() as u64) < limit / 2)
}

/// A buffer that may have to be posted again. It must not keep its region: once that is gone, its addresses may be reused.
#[derive(Clone)]
struct Kept {
    address: u64,
    len: usize,
    tag: i32,
    region: Option<WeakRegion>,
}

impl Kept {
    fn new(&Buffer { address, len, tag, region }: &Buffer) -> Self {
        Self { address, len, tag, region: region.map(Region::downgrade) }
    }

    fn region(&self) -> Result<Option<Region>> {
        let gone =
            || Error::Usage("a buffer was deregistered in the middle of a transfer".to_owned());
        self.region.as_ref().map(|region| region.upgrade().ok_or_else(gone)).transpose()
    }

    fn buffer<'a>(&self, region: Option<&'a Region>) -> Buffer<'a> {
        Buffer { address: self.address, len: self.len, tag: self.tag, region }
    }
}

/// Returns a buffer's region on `nic`.
///
/// # Safety
/// The result must not outlive the buffer's own region.
unsafe fn region_on(nic: &Arc<Nic>, buffer: &Buffer) -> genever_rdma::Result<Option<Region>> {
    // SAFETY: passed on to the caller.
    buffer.region.map(|region| unsafe { region.on(nic) }).transpose()
}

/// What one end knows of its leg's health.
struct Condition {
    fails_over: bool,
    /// Why the leg carries nothing more.
    broken: Option<genever_rdma::Error>,
    /// Why the whole connection does not.
    failure: Option<Error>,
    /// The latest trouble, and when it was seen.
    trouble: Option<(Trouble, Instant)>,
    looked: Instant,
    task: Waker,
}

impl Condition {
    fn new(fails_over: bool, task: Waker) -> Self {
        Self {
            fails_over,
            broken: None,
            failure: None,
            trouble: None,
            looked: Instant::now(),
            task,
        }
    }

    /// Returns true if the leg may be used, or else the connection's failure if it has one.
    fn is_usable(&self) -> Result<bool> {
        self.failure.clone().map_or(Ok(self.broken.is_none()), Err)
    }

    /// Turns an error that another leg can get around into "not now".
    fn absorb<T>(&mut self, outcome: genever_rdma::Result<Option<T>>) -> Result<Option<T>> {
        match outcome {
            Err(error) if self.fails_over && error.is_outage() => {
                self.broken.get_or_insert(error);
                Ok(None)
            }
            // The other end must not wait for a new leg.
            Err(error) if !matches!(error, genever_rdma::Error::Request { .. }) => {
                self.task.wake();
                Err(self.failure.get_or_insert(error.into()).clone())
            }
            outcome => Ok(outcome?),
        }
    }

    /// Returns the time, if an end that waits should look for trouble now.
    fn is_time_to_look(&mut self) -> Option<Instant> {
        let now =
            self.fails_over.then(Instant::now).filter(|&now| now >= self.looked + LOOK_PERIOD)?;
        self.looked = now;
        Some(now)
    }

    /// Records what a look has found, and wakes the task if that is new.
    fn record(&mut self, nic: &Arc<Nic>, is_silent: bool, now: Instant) {
        let found = match self.broken {
            Some(_) => Some(Trouble::Broken),
            None if is_down(nic) => Some(Trouble::PortDown),
            None => is_silent.then_some(Trouble::Silence),
        };
        if found != lasting(self.trouble, now) {
            self.task.wake();
        }
        self.trouble = found.map(|trouble| (trouble, now));
    }

    fn start_afresh(&mut self) {
        (self.broken, self.trouble) = (None, None);
    }

    /// Fails the connection, since no other leg can be had.
    fn give_up(&mut self, obstacle: &dyn std::fmt::Display) {
        let cause = self
            .broken
            .as_ref()
            .map_or("the peer's end has failed".to_owned(), ToString::to_string);
        self.failure = Some(Error::Remote(format!(
            "{cause}; its traffic cannot move to another path: {obstacle}"
        )));
    }
}

fn lasting(trouble: Option<(Trouble, Instant)>, now: Instant) -> Option<Trouble> {
    trouble.filter(|&(_, seen)| now < seen + TROUBLE_LASTS).map(|(trouble, _)| trouble)
}

//! The ranks of a connected group, and the means to act together with them.

mod link;

pub(crate) use link::Peer;
pub use link::{Link, StepDown};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::{AbortHandle, Bootstrap};
use crate::error::Result;

/// Identifies one rank of one group within the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    /// Tells the group from the others of this process. It is never 0.
    pub group: u32,
    pub rank: usize,
}

/// The part of a group that is the same for every backend. Dropping it leaves the group.
pub(crate) struct Ranks {
    pub member: Member,
    /// By rank, this one included.
    pub peers: Vec<Peer>,
    pub abort: AbortHandle,
    bootstrap: Mutex<Bootstrap>,
}

impl Ranks {
    pub fn new(member: Member, peers: Vec<Peer>, bootstrap: Bootstrap) -> Self {
        let abort = bootstrap.abort_handle().clone();
        Self { member, peers, abort, bootstrap: Mutex::new(bootstrap) }
    }

    /// The other ranks whose engines map this rank's GPU memory, as its engine maps theirs.
    pub fn mapped_peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| peer.rank != self.member.rank && peer.is_mapped())
    }

    /// Gives every rank every rank's value. If any rank brings an error, all get it.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        self.bootstrap().all_gather(step, mine, &|| false)
    }

    /// Waits for all ranks, and returns `mine` only if each has a success.
    pub fn agree<T>(&self, step: &str, mine: Result<T>) -> Result<T> {
        self.all_gather(step, mine.as_ref().map(drop).map_err(Clone::clone))?;
        mine
    }

    /// Locks the bootstrap network, for several steps that no other thread may come between.
    pub fn bootstrap(&self) -> MutexGuard<'_, Bootstrap> {
        self.bootstrap.lock()
    }
}

//! The ranks of a connected group, and the means to act together with them.

mod link;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use link::Peer;
pub use link::{Link, StepDown};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::{AbortHandle, Bootstrap};
use crate::error::Result;
use crate::queue::Peers;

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
        self.bootstrap().agree(step, mine, &|| false)
    }

    /// Gives each listed rank its value, and returns the values for this rank by their senders. If any rank
    /// brings an error, all get it.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        mine: Result<Vec<(usize, T)>>,
    ) -> Result<BTreeMap<usize, T>> {
        let address = |(peer, value): (usize, T)| (peer, self.peers[peer].handle, value);
        let addressed = mine.map(|values| values.into_iter().map(address).collect());
        self.bootstrap().exchange(step, addressed)
    }

    /// Returns, in rising order, the ranks that this one addresses and those that address it. Every rank must
    /// call this, with its checked peers.
    pub fn mutual_peers(&self, step: &str, mine: Result<Peers>) -> Result<Arc<[usize]>> {
        // A list may be as long as the group, so only the ranks on it hear of it.
        let rule = |peers: &Peers| (!matches!(peers, Peers::List(_))).then(|| peers.clone());
        let rules = self.all_gather(step, mine.as_ref().map(rule).map_err(Clone::clone))?;
        let (mine, rank) = (mine?, self.member.rank);
        let mut listers = BTreeMap::new();
        if rules.contains(&None) {
            let list = if let Peers::List(list) = &mine { &list[..] } else { &[] };
            listers = self.exchange(step, Ok(list.iter().map(|&peer| (peer, ())).collect()))?;
        }
        let is_mutual = |&peer: &usize| {
            mine.includes(rank, peer)
                || listers.contains_key(&peer)
                || rules[peer].as_ref().is_some_and(|theirs| theirs.includes(peer, rank))
        };
        Ok((0..rules.len()).filter(is_mutual).collect())
    }

    /// Locks the bootstrap network, for several steps that no other thread may come between.
    pub fn bootstrap(&self) -> MutexGuard<'_, Bootstrap> {
        self.bootstrap.lock()
    }
}

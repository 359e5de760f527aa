//! The cards' keys for each window, for those who post from the CPU.

use std::collections::HashMap;
use std::sync::Arc;

use genever_rdma::{MemoryOrdering, ZeroBasedRegion};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::window::{Miss, Place};

/// One rank's part of a window, as cards name it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Reach {
    pub key: u32,
    /// What its first byte is called.
    pub start: u64,
    length: u64,
    relaxed: bool,
}

impl Reach {
    pub fn of(region: &ZeroBasedRegion, length: u64) -> Self {
        let relaxed = region.ordering() == MemoryOrdering::Relaxed;
        Self { key: region.remote_key(), start: region.start(), length, relaxed }
    }

    fn at(self, offset: u64, length: u64) -> Result<Place, Miss> {
        match offset.checked_add(length) {
            Some(end) if end <= self.length => {
                Ok(Place { key: self.key, offset: self.start + offset })
            }
            _ => Err(Miss::Range(self.length)),
        }
    }
}

struct Keys {
    local: u32,
    parts: Vec<Reach>,
}

/// The windows of a group, by the keys of their [`Place`]s.
#[derive(Clone)]
pub(crate) struct Regions {
    rank: usize,
    windows: Arc<RwLock<HashMap<u32, Keys>>>,
}

/// A window's region. Dropping it ends all access.
pub(crate) struct Registration {
    key: u32,
    region: ZeroBasedRegion,
    regions: Regions,
}

impl Regions {
    pub(super) fn new(rank: usize) -> Self {
        Self { rank, windows: Arc::default() }
    }

    pub fn add(&self, key: u32, region: ZeroBasedRegion, parts: Vec<Reach>) -> Registration {
        self.windows.write().insert(key, Keys { local: region.local_key(), parts });
        Registration { key, region, regions: self.clone() }
    }

    /// Checks the local and the remote end of a transfer, and gives them the cards' keys.
    pub fn transfer(
        &self,
        peer: usize,
        (local, remote, length): (Place, Place, u64),
    ) -> Result<(Place, Place, u64)> {
        let own = |keys: &Keys| Reach { key: keys.local, ..keys.parts[self.rank] };
        let near = self
            .find(local, length, own)
            .map_err(|miss| self.refusal(peer, "local", local, length, miss))?;
        let far = self.find(remote, length, |keys| keys.parts[peer]);
        Ok((near, far.map_err(|miss| self.refusal(peer, "remote", remote, length, miss))?, length))
    }

    /// The same for a word that is added to. Also says whether its region has relaxed ordering.
    pub fn word(&self, peer: usize, place: Place) -> Result<(Place, bool)> {
        let mut relaxed = false;
        let word = self.find(place, 8, |keys| {
            relaxed = keys.parts[peer].relaxed;
            keys.parts[peer]
        });
        let aligned = |word: Place| {
            word.offset.is_multiple_of(8).then_some((word, relaxed)).ok_or(Miss::Alignment)
        };
        word.and_then(aligned).map_err(|miss| self.refusal(peer, "remote", place, 8, miss))
    }

    fn find(
        &self,
        place: Place,
        length: u64,
        part: impl FnOnce(&Keys) -> Reach,
    ) -> Result<Place, Miss> {
        self.windows.read().get(&place.key).map(part).ok_or(Miss::Key)?.at(place.offset, length)
    }

    fn refusal(
        &self,
        peer: usize,
        side: &str,
        Place { key, offset }: Place,
        length: u64,
        miss: Miss,
    ) -> Error {
        Error::Usage(format!(
            "rank {}, peer {peer} (mlx5): a request names {length} bytes at {side} offset {offset} of key {key:#x}, but {miss}",
            self.rank
        ))
    }
}

impl Registration {
    pub fn local_key(&self) -> u32 {
        self.region.local_key()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.regions.windows.write().remove(&self.key);
    }
}

impl std::fmt::Debug for Registration {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Registration({:#x})", self.local_key())
    }
}

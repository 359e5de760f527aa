//! A window's registration with an RDMA NIC, and the keys that come of it.

use genever_gin_abi::mlx5::INVALID_KEY;
use genever_rdma::{MemoryOrdering, Region, RemoteRegion, ZeroBasedRegion};
use serde::{Deserialize, Serialize};
use zerocopy::transmute;

use crate::topology::MAX_PORTS;

/// This rank's part of a window, registered with its NIC. Dropping it ends the NIC's access.
pub(crate) enum NicRegion {
    /// For verbs that the engine posts, which name bytes by address. It has a region on the rank's own port, and
    /// then either none or one on each port that shares the traffic.
    Verbs(Vec<Region>),
    /// For WQEs that a ConnectX reads from the queues, which name bytes by offset.
    ZeroBased(ZeroBasedRegion),
}

/// How a peer's NIC names one rank's part of a window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum RemoteKey {
    /// The bytes of a [`RemoteRegion`], and its keys on the ports that share the traffic if it is registered
    /// with those.
    Verbs([u8; size_of::<RemoteRegion>()], Option<[u32; MAX_PORTS - 1]>),
    ZeroBased(ZeroBasedKey),
}

/// An lkey or rkey of a region that WQEs address from the start of its first page.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ZeroBasedKey {
    pub key: u32,
    /// The offset that WQEs give the part's first byte.
    pub start: u32,
    /// Whether the NIC may reorder its PCIe writes to the region.
    pub is_relaxed: bool,
}

impl ZeroBasedKey {
    fn new(key: u32, region: &ZeroBasedRegion) -> Self {
        let is_relaxed = region.ordering() == MemoryOrdering::Relaxed;
        Self { key, start: region.start() as u32, is_relaxed }
    }

    /// Returns the key for kernels. They count from 0, so they cannot name a part that starts within a page.
    pub fn for_kernels(self) -> u32 {
        if self.start == 0 { self.key } else { INVALID_KEY }
    }
}

impl NicRegion {
    pub fn remote_key(&self) -> RemoteKey {
        match self {
            Self::Verbs(regions) => {
                let key = |spare: usize| regions.get(spare + 1).map_or(0, |it| it.remote().key());
                let keys = (regions.len() > 1).then(|| std::array::from_fn(key));
                RemoteKey::Verbs(transmute!(regions[0].remote()), keys)
            }
            Self::ZeroBased(region) => {
                RemoteKey::ZeroBased(ZeroBasedKey::new(region.remote_key(), region))
            }
        }
    }

    /// Returns the lkey, if WQEs must carry it.
    pub fn zero_based_key(&self) -> Option<ZeroBasedKey> {
        match self {
            Self::Verbs(_) => None,
            Self::ZeroBased(region) => Some(ZeroBasedKey::new(region.local_key(), region)),
        }
    }
}

impl RemoteKey {
    /// Returns the rkey, if WQEs must carry it.
    pub fn zero_based_key(self) -> Option<ZeroBasedKey> {
        match self {
            Self::Verbs(..) => None,
            Self::ZeroBased(key) => Some(key),
        }
    }
}

//! Which ranks a set of queues addresses.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The ranks that a set has queues to. A rank always has queues to itself, and ranks keep the numbers
/// that they have in the group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Peers {
    /// Every rank of the group.
    #[default]
    All,
    /// The ranks whose distance from this one is a multiple of the stride. A stride of 0, or one that
    /// does not divide the number of ranks, names no such team and stands for every rank.
    Stride(usize),
    /// These ranks, in any order.
    List(Vec<usize>),
}

impl Peers {
    /// Checks the peers against a group of `ranks`, and returns the form that [`Peers::includes`] needs.
    pub(crate) fn checked(&self, ranks: usize) -> Result<Self> {
        match self {
            Self::Stride(stride) if *stride > 1 && ranks.is_multiple_of(*stride) => {
                Ok(self.clone())
            }
            Self::All | Self::Stride(_) => Ok(Self::All),
            Self::List(list) => {
                if let Some(peer) = list.iter().find(|&&peer| peer >= ranks) {
                    return Err(Error::Usage(format!(
                        "the list of peers names rank {peer}, but the group has {ranks} ranks"
                    )));
                }
                let mut list = list.clone();
                list.sort_unstable();
                list.dedup();
                Ok(if list.len() == ranks { Self::All } else { Self::List(list) })
            }
        }
    }

    /// Whether `rank`, whose checked peers these are, addresses `peer`.
    pub(crate) fn includes(&self, rank: usize, peer: usize) -> bool {
        match self {
            Self::All => true,
            Self::Stride(stride) => rank % stride == peer % stride,
            Self::List(list) => rank == peer || list.binary_search(&peer).is_ok(),
        }
    }
}

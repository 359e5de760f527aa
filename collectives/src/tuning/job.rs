//! Describing the kind of job for which a measurement is valid. Every rank computes the same
//! description.

use std::collections::BTreeSet;

use genever_kernels::Gpu;
use genever_transport::{Error, Group, Result};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Communicator;

/// Where the ranks run, which is known before they connect.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    /// The number of ranks.
    pub ranks: usize,
    /// The number of hosts.
    pub hosts: usize,
    /// The number of GPUs, which is less than that of ranks if they share.
    pub gpus: usize,
    /// The GPUs' product name.
    pub gpu: String,
    /// Whether the ranks run under MPS.
    pub mps: bool,
}

/// What each rank contributes to the all-gather from which a [`Placement`] is computed.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RankInfo {
    host: [u8; 36],
    gpu: [u8; 16],
    model: [u8; 64],
    mps: u8,
    table: [u8; 8],
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

impl Placement {
    /// `None` if the ranks differ in their GPUs' model or in MPS, and an error if they differ in the
    /// `digest` of their tables. `all_gather` returns every rank's bytes, one after the other.
    pub fn of(
        gpu: Gpu,
        digest: u64,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Option<Self>> {
        // Identify the host by Linux's boot id, which containers share although their host names
        // differ.
        let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let name = gpu.name()?;
        let mps = gpu.is_under_mps();
        let mine = RankInfo {
            host: padded(&host),
            gpu: gpu.uuid()?,
            model: padded(&name),
            mps: mps.into(),
            table: digest.to_le_bytes(),
        };
        let all = all_gather(mine.as_bytes())?;
        let all = <[RankInfo]>::ref_from_bytes(&all)
            .map_err(|error| Error::Internal(error.to_string()))?;
        if let Some(rank) = all.iter().position(|info| info.table != all[0].table) {
            return Err(Error::Usage(format!(
                "GENEVER_TUNING holds another table on rank {rank} than on rank 0"
            )));
        }
        let placement = Self {
            ranks: all.len(),
            hosts: BTreeSet::from_iter(all.iter().map(|info| info.host)).len(),
            gpus: BTreeSet::from_iter(all.iter().map(|info| info.gpu)).len(),
            gpu: name,
            mps,
        };
        Ok(all
            .iter()
            .all(|info| (info.model, info.mps) == (mine.model, mine.mps))
            .then_some(placement))
    }
}

/// How a communicator moves its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[doc(alias = "Route")]
pub struct DataPath {
    /// The links between the ranks, as [`links`] names them.
    pub link: String,
    /// Whether kernels store straight to all peers.
    pub mapped: bool,
    /// The number of channels, which is how many blocks a call can use.
    pub lanes: usize,
    /// The scratch memory that all channels together may use.
    pub scratch_bytes: usize,
}

impl DataPath {
    /// Describes `communicator`. Every rank must call this.
    pub fn of(communicator: &Communicator) -> Result<Self> {
        Ok(Self {
            link: links(communicator.group())?,
            mapped: communicator.is_mapped(),
            lanes: communicator.lanes(),
            scratch_bytes: communicator.scratch_limit(),
        })
    }

    /// Returns true if a measurement of one holds for the other. Release 0.1.0 stored the scratch memory
    /// that was in use, which is up to two cache lines a channel below the limit. It also had at most 8
    /// channels toward peers that are not mapped.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let channels = |it: &Self| if it.mapped { it.lanes } else { it.lanes.min(8) };
        (&self.link, self.mapped, channels(self)) == (&other.link, other.mapped, channels(other))
            && self.scratch_bytes.abs_diff(other.scratch_bytes) <= self.lanes.saturating_mul(256)
    }
}

/// The links of all ranks, such as `local+tcp`. Every rank must call this.
pub fn links(group: &Group) -> Result<String> {
    let mine: Vec<_> = group.links().map(|link| link.to_string()).collect();
    let all = BTreeSet::from_iter(group.all_gather("comparing links", mine)?.into_iter().flatten());
    Ok(Vec::from_iter(all).join("+"))
}

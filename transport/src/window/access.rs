//! Deciding which ranks of a host may map each other's memory, once for each group.
//!
//! Two ranks on host memory always may. Two on GPUs may if NCCL would use peer access between those, and if
//! a checked write then proves it. The outcome is the same on both.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::sync::OnceLock;

use genever_kernels::{Distance, Gpu, PeerPath};

use super::Subset;
use super::proof::prove;
use super::share::{MappablePeer, log_unmapped};
use crate::bootstrap::Setup;
use crate::error::Result;
use crate::memory::Space;
use crate::settings::P2pSetting;
use crate::socket::Handle;

/// Another rank of this rank's host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostPeer {
    pub rank: usize,
    pub handle: Handle,
    /// The UUID of its GPU.
    pub gpu: Option<[u8; 16]>,
    /// Whether its local socket answers, over which memory is passed.
    pub is_reachable: bool,
}

/// A rank with which this one may exchange mappings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub peer: MappablePeer,
    /// Whether this GPU's atomics hold on that rank's memory.
    pub has_atomics: bool,
}

/// A group's decision. It is made at its first use, so a group that maps nothing pays nothing.
#[derive(Debug)]
pub(crate) struct PeerAccess {
    host_peers: Vec<HostPeer>,
    setting: P2pSetting,
    grants: OnceLock<Vec<Grant>>,
}

impl PeerAccess {
    pub fn new(host_peers: Vec<HostPeer>, setting: P2pSetting) -> Self {
        Self { host_peers, setting, grants: OnceLock::new() }
    }

    pub fn has_host_peers(&self) -> bool {
        !self.host_peers.is_empty()
    }

    /// Returns the ranks with which this one may exchange mappings. Every rank must call this.
    pub fn grants(&self, setup: &mut Setup, space: &Space) -> Result<&[Grant]> {
        if let Some(grants) = self.grants.get() {
            return Ok(grants);
        }
        let allowed = self.allowed(space);
        let ranks = |grants: &Vec<Grant>| {
            let candidates = self.host_peers.iter().map(|peer| peer.rank);
            Subset::new(candidates, |rank| grants.iter().any(|it| it.peer.rank == rank))
        };
        let mine = allowed.as_ref().map(ranks).map_err(Clone::clone);
        let all = setup.all_gather("comparing peer access", mine)?;
        let (mut grants, rank) = (allowed?, setup.rank);
        for refused in grants.extract_if(.., |it| !all[it.peer.rank].contains(rank)) {
            log_unmapped(
                refused.peer.rank,
                &"that rank allows no peer access, and its log says why",
            );
        }
        let on_gpus = space.context().map_or(&[][..], |_| &grants);
        let peers: Vec<_> = on_gpus.iter().map(|grant| grant.peer).collect();
        let unproven = prove(setup, space, &peers, all.len())?;
        grants.retain(|grant| !unproven.contains(&grant.peer.rank));
        Ok(self.grants.get_or_init(|| grants))
    }

    /// Returns the ranks that this one has no reason to refuse, and logs the reasons for the others.
    fn allowed(&self, space: &Space) -> Result<Vec<Grant>> {
        let gpu = space.context().map(|context| context.gpu());
        let mut peers = Vec::new();
        for peer in &self.host_peers {
            if !peer.is_reachable {
                let cause = "it has this rank's NCCL_HOSTID, but another machine, network namespace or user";
                log_unmapped(peer.rank, &cause);
            } else if peer.gpu.is_some() != gpu.is_some() {
                log_unmapped(peer.rank, &"only one of the two ranks uses a GPU");
            } else {
                peers.push(peer);
            }
        }
        let grant = |peer: &HostPeer, has_atomics| {
            let peer =
                MappablePeer { rank: peer.rank, handle: peer.handle, maps_host_segments: true };
            Grant { peer, has_atomics }
        };
        let Some(gpu) = gpu else {
            return Ok(peers.into_iter().map(|peer| grant(peer, false)).collect());
        };
        let uuids: Vec<_> = peers.iter().filter_map(|peer| peer.gpu).collect();
        let default_level = default_level(self.count_gpus(gpu)?, has_amd_cpu);
        let mut grants = Vec::new();
        for (peer, path) in peers.into_iter().zip(gpu.paths_to(&uuids)?) {
            match refusal(self.setting, default_level, &path) {
                Some(cause) => log_unmapped(peer.rank, &cause),
                None => grants.push(grant(peer, path.has_atomics)),
            }
        }
        Ok(grants)
    }

    /// Returns how many GPUs the group uses on this host.
    fn count_gpus(&self, own: Gpu) -> Result<usize> {
        let others = self.host_peers.iter().filter_map(|peer| peer.gpu);
        Ok(others.chain([own.uuid()?]).collect::<HashSet<_>>().len())
    }
}

/// NCCL's default keeps peer access off the CPU's host bridges, except between two GPUs on an AMD CPU.
fn default_level(gpus: usize, has_amd_cpu: impl FnOnce() -> bool) -> Distance {
    if gpus <= 2 && has_amd_cpu() { Distance::Sys } else { Distance::Pxb }
}

fn has_amd_cpu() -> bool {
    let Ok(file) = std::fs::File::open("/proc/cpuinfo") else { return false };
    let first_cpu = BufReader::new(file).lines().map_while(Result::ok);
    let vendor = first_cpu.take_while(|it| !it.is_empty()).find(|it| it.starts_with("vendor_id"));
    vendor.is_some_and(|line| line.ends_with("AuthenticAMD"))
}

/// Returns why there must be no peer access over `path`, if so.
fn refusal(setting: P2pSetting, default_level: Distance, path: &PeerPath) -> Option<String> {
    let (level, origin) = match setting {
        P2pSetting::Disabled => return Some("NCCL_P2P_DISABLE is 1".to_owned()),
        P2pSetting::Level(Distance::Loc) => return Some("NCCL_P2P_LEVEL is LOC".to_owned()),
        P2pSetting::Level(level) => (level, ""),
        P2pSetting::Default => (default_level, " by default"),
    };
    match &path.distance {
        _ if path.is_unsupported => {
            Some("NVML says that the two GPUs have no peer access".to_owned())
        }
        Ok(distance) if *distance > level => Some(format!(
            "the path to its GPU is {distance}, and NCCL_P2P_LEVEL is {level}{origin}"
        )),
        Err(error) if level < Distance::Sys => Some(format!(
            "NVML cannot tell the path to its GPU ({error}), and NCCL_P2P_LEVEL is {level}{origin}"
        )),
        Ok(_) | Err(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_gpus_on_an_amd_cpu_cross_host_bridges_by_default() {
        let cases = [(2, true), (3, true), (2, false)];
        let levels = cases.map(|(gpus, is_amd)| default_level(gpus, || is_amd));
        assert_eq!(levels, [Distance::Sys, Distance::Pxb, Distance::Pxb]);
    }
}

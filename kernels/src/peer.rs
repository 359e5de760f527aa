//! What lies between two GPUs of a host.

use std::cell::LazyCell;

use cudarc::driver::sys::CUdevice_P2PAttribute;

use crate::driver::{Result, cuda, gpu_count};
use crate::gpu::Gpu;
use crate::nvml::{Capability, Nvml, TOPOLOGY_MULTIPLE, TOPOLOGY_NODE, TOPOLOGY_SINGLE};

/// How far apart two GPUs are, from the nearest to the farthest. It displays as NCCL's path type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Distance {
    /// `LOC`: they are the same GPU.
    Loc,
    /// `NVL`: NVLink joins them.
    Nvl,
    /// `PIX`: they are on one PCIe switch.
    Pix,
    /// `PXB`: several PCIe switches lie between them.
    Pxb,
    /// `PHB`: the path goes through a CPU.
    Phb,
    /// `SYS`: the path goes between NUMA nodes.
    Sys,
}

impl std::fmt::Display for Distance {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Loc => "LOC",
            Self::Nvl => "NVL",
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Sys => "SYS",
        })
    }
}

/// The path from one GPU to another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerPath {
    /// Its length, or why that is unknown.
    pub distance: Result<Distance>,
    /// True if NVML says that the first GPU cannot read or cannot write the second's memory.
    pub is_unsupported: bool,
    /// Whether the first GPU's atomics on the second's memory are atomic against the second's own.
    pub has_atomics: bool,
}

impl Gpu {
    /// Returns the path to each of the GPUs `uuids` of this host, which need not be visible to this process.
    pub fn paths_to(self, uuids: &[[u8; 16]]) -> Result<Vec<PeerPath>> {
        let (own, nvml) = (self.uuid()?, LazyCell::new(Nvml::open));
        let path = |&uuid: &[u8; 16]| {
            if uuid == own {
                let distance = Ok(Distance::Loc);
                return Ok(PeerPath { distance, is_unsupported: false, has_atomics: true });
            }
            let native = self.native_atomics_on(uuid)?;
            let known = nvml.as_ref().map_err(Clone::clone).and_then(|it| ask(it, own, uuid));
            Ok(match known {
                Ok(path) => PeerPath { has_atomics: native.unwrap_or(path.has_atomics), ..path },
                Err(error) => {
                    // Without NVML, native atomics are the only sign of NVLink.
                    let has_atomics = native == Some(true);
                    let distance = if has_atomics { Ok(Distance::Nvl) } else { Err(error) };
                    PeerPath { distance, is_unsupported: false, has_atomics }
                }
            })
        };
        uuids.iter().map(path).collect()
    }

    /// Whether this GPU's atomics on the memory of the GPU `uuid` are atomic against that GPU's own.
    /// They are over NVLink, and usually not over PCIe.
    pub fn has_atomics_on(self, uuid: [u8; 16]) -> Result<bool> {
        Ok(self.paths_to(&[uuid])?.iter().all(|path| path.has_atomics))
    }

    /// Returns CUDA's answer for another GPU, or `None` if this process cannot see that GPU.
    fn native_atomics_on(self, uuid: [u8; 16]) -> Result<Option<bool>> {
        for index in 0..gpu_count()? {
            let peer = Self::new(index)?;
            if peer.uuid()? == uuid {
                let attribute =
                    CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
                let mut native = 0;
                // SAFETY: the output is a local.
                unsafe { cuda!(cuDeviceGetP2PAttribute(&mut native, attribute, self.0, peer.0))? };
                return Ok(Some(native != 0));
            }
        }
        Ok(None)
    }
}

fn ask(nvml: &Nvml, from: [u8; 16], to: [u8; 16]) -> Result<PeerPath> {
    let (from, to) = (nvml.device(from)?, nvml.device(to)?);
    // A query fails where the driver cannot tell, which is neither a yes nor a no.
    let answer = |capability| nvml.has(from, to, capability).ok();
    let is_unsupported = [Capability::Read, Capability::Write].map(answer).contains(&Some(false));
    if answer(Capability::NvLink) == Some(true) {
        let has_atomics = answer(Capability::Atomics) == Some(true);
        return Ok(PeerPath { distance: Ok(Distance::Nvl), is_unsupported, has_atomics });
    }
    let distance = match nvml.topology_level(from, to)? {
        level if level <= TOPOLOGY_SINGLE => Distance::Pix,
        level if level <= TOPOLOGY_MULTIPLE => Distance::Pxb,
        level if level <= TOPOLOGY_NODE => Distance::Phb,
        _ => Distance::Sys,
    };
    Ok(PeerPath { distance: Ok(distance), is_unsupported, has_atomics: false })
}

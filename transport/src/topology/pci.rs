//! Where devices are on PCIe, as sysfs shows it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Where Linux mounts sysfs.
pub(super) const SYSFS: &str = "/sys";

const NVIDIA: u32 = 0x10de;
/// PCI base classes, which are the top byte of a 24-bit class code.
const NETWORK_CONTROLLER: u32 = 0x02;
const DISPLAY_CONTROLLER: u32 = 0x03;

/// The devices of a host that matter to the choice of a NIC, in order of PCI address.
///
/// sysfs lists them all, whatever `CUDA_VISIBLE_DEVICES` or a container hides from this process.
#[derive(Debug, Default)]
pub(super) struct PciTree {
    pub gpus: Vec<PciDevice>,
    pub nics: Vec<PciDevice>,
}

impl PciTree {
    /// Reads the sysfs that is mounted at `sysfs`. The tree is empty if that shows no PCI bus.
    pub fn read(sysfs: &Path) -> Self {
        let entries = std::fs::read_dir(sysfs.join("bus/pci/devices")).into_iter().flatten();
        let mut folders: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        folders.sort();
        let mut tree = Self::default();
        for folder in folders {
            let list = match hexadecimal(&folder, "class") >> 16 {
                DISPLAY_CONTROLLER if hexadecimal(&folder, "vendor") == NVIDIA => &mut tree.gpus,
                NETWORK_CONTROLLER => &mut tree.nics,
                _ => continue,
            };
            let is_virtual_function = folder.join("physfn").exists();
            if !is_virtual_function {
                list.extend(PciDevice::read(&folder));
            }
        }
        tree
    }
}

/// A physical PCI function.
#[derive(Clone, Debug)]
pub(super) struct PciDevice {
    /// Such as `0000:1b:00.0`.
    pub address: String,
    /// Its vendor, device and class codes.
    pub model: [u32; 3],
    /// Its folder under `/sys/devices`. These folders nest as the bridges do.
    folder: PathBuf,
    numa_node: Option<u32>,
}

impl PciDevice {
    /// Reads the function that `folder` is or lies below. An SR-IOV virtual function stands for its
    /// physical function, whose cable it shares. Returns `None` for a device that is not on PCI.
    pub fn read(folder: &Path) -> Option<Self> {
        let folder =
            folder.join("physfn").canonicalize().or_else(|_| folder.canonicalize()).ok()?;
        let folder = folder.ancestors().find(|it| it.file_name().is_some_and(is_address))?;
        Some(Self {
            address: folder.file_name()?.to_str()?.to_owned(),
            model: ["vendor", "device", "class"].map(|file| hexadecimal(folder, file)),
            folder: folder.to_owned(),
            numa_node: read_text(folder, "numa_node").and_then(|text| text.parse().ok()),
        })
    }

    /// Returns the address without the function's number. The functions of a card share its PCIe link.
    pub fn card(&self) -> &str {
        self.address.split_once('.').map_or(&self.address, |(card, _)| card)
    }

    pub fn distance(&self, other: &Self) -> Distance {
        if self.numa_node.zip(other.numa_node).is_some_and(|(ours, theirs)| ours != theirs) {
            return Distance::System;
        }
        let (ours, theirs) = (self.path_from_host_bridge(), other.path_from_host_bridge());
        match ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count() {
            0 => Distance::Node,
            1 => Distance::HostBridge,
            // Below a switch come its downstream port and the device.
            shared if ours.len().max(theirs.len()) <= shared + 2 => Distance::Switch,
            _ => Distance::Switches,
        }
    }

    fn path_from_host_bridge(&self) -> Vec<&OsStr> {
        let is_host_bridge = |part: &&OsStr| {
            part.to_str().is_some_and(|name| name.starts_with("pci") && name.contains(':'))
        };
        self.folder.iter().skip_while(|part| !is_host_bridge(part)).collect()
    }
}

/// What lies between two PCI devices, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Distance {
    /// One PCIe switch.
    #[serde(rename = "PIX")]
    Switch,
    /// Several PCIe switches.
    #[serde(rename = "PXB")]
    Switches,
    /// A host bridge.
    #[serde(rename = "PHB")]
    HostBridge,
    /// Two host bridges of one NUMA node.
    #[serde(rename = "NODE")]
    Node,
    /// The link between two NUMA nodes.
    #[serde(rename = "SYS")]
    System,
}

impl std::fmt::Display for Distance {
    /// Ends with the name that `nvidia-smi topo` uses.
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Switch => "on the same PCIe switch (PIX)",
            Self::Switches => "across PCIe switches (PXB)",
            Self::HostBridge => "through a host bridge (PHB)",
            Self::Node => "between host bridges of one NUMA node (NODE)",
            Self::System => "on another NUMA node (SYS)",
        })
    }
}

fn is_address(name: &OsStr) -> bool {
    let fields: Vec<_> = name.to_str().unwrap_or_default().split([':', '.']).collect();
    matches!(fields[..], [_, bus, slot, function] if [bus, slot, function].map(str::len) == [2, 2, 1])
}

/// Returns the trimmed text of a sysfs attribute.
pub(super) fn read_text(folder: &Path, file: &str) -> Option<String> {
    Some(std::fs::read_to_string(folder.join(file)).ok()?.trim().to_owned())
}

/// Returns 0 if the attribute cannot be read.
fn hexadecimal(folder: &Path, file: &str) -> u32 {
    let text = read_text(folder, file).unwrap_or_default();
    u32::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0)
}

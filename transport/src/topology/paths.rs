//! The interfaces over which a rank's TCP paths may lead, and which of them may carry traffic together.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::host::Host;
use super::interface::{Interface, host_ports};
use super::pci::{PciTree, read_text};

/// One of this host's interfaces, as the start or the end of paths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PathInterface {
    pub name: String,
    /// Its address, with the length of its subnet's prefix.
    pub subnet: IpNet,
    /// Its place among the host's interfaces, by name. Where subnets do not tell which of a peer's interfaces
    /// it leads to, it is paired with the one in the same place.
    pub position: usize,
    /// The addresses of the interfaces that may share its traffic. The others only stand by.
    pub partners: Vec<IpAddr>,
}

impl PathInterface {
    pub fn address(&self) -> IpAddr {
        self.subnet.addr()
    }

    /// Returns true if `other` may carry a share of this interface's traffic, or is this one.
    pub fn shares_with(&self, other: &Self) -> bool {
        self == other || self.partners.contains(&other.address())
    }
}

/// Describes the interfaces with these names and subnets. A lone one needs no paths, and is left out.
pub(super) fn describe(sysfs: &Path, mut found: Vec<(String, IpNet)>) -> Vec<PathInterface> {
    if found.len() < 2 {
        return Vec::new();
    }
    found.sort();
    let interfaces: Vec<_> = found.iter().map(|(name, _)| Interface::read(sysfs, name)).collect();
    let tree = PciTree { nics: Vec::new(), ..PciTree::read(sysfs) };
    let host = Host::new(tree, host_ports(&interfaces));
    let kind = |Interface { name, speed_mbps, has_real_speed, .. }: &Interface| {
        (read_text(&sysfs.join("class/net").join(name), "type"), *speed_mbps, *has_real_speed)
    };
    let kinds: Vec<_> = interfaces.iter().map(kind).collect();
    let port = |index: usize| host.ports.iter().position(|port| port.name == found[index].0);
    // An interface that is nearer to any GPU than this one is that GPU's rail, or is far from this one's GPU.
    let is_as_near = |own: usize, other: usize| {
        let both: Vec<_> = [own, other].into_iter().filter_map(port).collect();
        host.gpus.iter().all(|gpu| host.nearest(Some(gpu), &both) == both)
    };
    let describe = |(position, (name, subnet)): (usize, &(String, IpNet))| {
        let is_partner = |&other: &usize| {
            other != position && kinds[other] == kinds[position] && is_as_near(position, other)
        };
        let partners = (0..found.len()).filter(is_partner).map(|it| found[it].1.addr()).collect();
        PathInterface { name: name.clone(), subnet: *subnet, position, partners }
    };
    found.iter().enumerate().map(describe).collect()
}

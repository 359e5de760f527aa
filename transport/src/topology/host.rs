//! Which of a host's ports are meant for the GPUs, and the rail of each.
//!
//! Hosts that are built alike must come to the same numbers without talking to each other. So both answers
//! rest on how the host is built, and a port that is down, slow or hidden keeps its place.

use std::collections::BTreeSet;

use super::pci::{Distance, PciDevice, PciTree};

/// An RDMA port, or on a host without any a network interface.
#[derive(Clone, Debug)]
pub(super) struct HostPort {
    /// The name of its [`Device`](super::Device).
    pub name: String,
    /// Its number on its PCI function.
    pub number: u8,
    pub place: Option<PciDevice>,
    pub is_infiniband: bool,
    /// It is 0 while the link is down.
    pub speed_mbps: u32,
    pub state: State,
    pub cabling: Cabling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Usable,
    /// It is down, has no address, or is hidden from this process.
    Unusable,
    /// The settings rule it out.
    Excluded,
}

/// What the user or the fabric says of where a port leads.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cabling {
    pub rail: Option<usize>,
    pub plane: Option<u16>,
    /// An InfiniBand subnet to which no router leads.
    pub closed_subnet: Option<u16>,
}

impl HostPort {
    /// Names the card that it is on.
    pub fn card(&self) -> &str {
        self.place.as_ref().map_or(&self.name, PciDevice::card)
    }

    /// Names its physical port, which several virtual functions may share.
    fn cable(&self) -> (&str, u8) {
        (self.place.as_ref().map_or(&self.name, |place| &place.address), self.number)
    }

    fn kind(&self) -> (bool, Option<[u32; 3]>) {
        (self.is_infiniband, self.place.as_ref().map(|place| place.model))
    }

    /// Returns its distance from `gpu`, if sysfs shows both.
    pub fn distance(&self, gpu: Option<&PciDevice>) -> Option<Distance> {
        Some(gpu?.distance(self.place.as_ref()?))
    }
}

/// A host's GPUs and ports, both in order of PCI address. At least one port is usable.
#[derive(Debug)]
pub(super) struct Host {
    pub gpus: Vec<PciDevice>,
    pub ports: Vec<HostPort>,
    /// The indices of the compute ports among those that the settings allow. At least one is usable.
    pub compute: Vec<usize>,
}

impl Host {
    pub fn new(tree: PciTree, mut ports: Vec<HostPort>) -> Self {
        ports.extend(hidden_ports(&tree, &ports));
        ports.sort_by_cached_key(|port| {
            let address = port.place.as_ref().map(|place| place.address.clone());
            (address.is_none(), address)
        });
        let mut host = Self { gpus: tree.gpus, ports, compute: Vec::new() };
        host.compute = host.compute_ports(|state| state != State::Excluded);
        if host.usable_compute_ports().next().is_none() {
            host.compute = host.compute_ports(|state| state == State::Usable);
        }
        host
    }

    /// Returns the indices of the ports that ranks may take.
    pub fn usable_compute_ports(&self) -> impl Iterator<Item = usize> {
        self.compute.iter().copied().filter(|&port| self.ports[port].state == State::Usable)
    }

    /// Returns the compute ports among those whose state `counts`: the ports of the main fabric that are
    /// nearest to some GPU.
    fn compute_ports(&self, counts: impl Fn(State) -> bool) -> Vec<usize> {
        let counted: Vec<_> =
            (0..self.ports.len()).filter(|&port| counts(self.ports[port].state)).collect();
        let fabric = self.main_fabric(&counted);
        if self.gpus.is_empty() {
            return fabric;
        }
        let nearest = self.gpus.iter().flat_map(|gpu| self.nearest(Some(gpu), &fabric));
        nearest.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Groups the ports by link layer and rated speed, and returns the group whose cards have the most
    /// bandwidth. A port is rated at the speed of the fastest port of its kind, since its own link may be
    /// down or degraded.
    fn main_fabric(&self, among: &[usize]) -> Vec<usize> {
        let ports = || among.iter().map(|&port| &self.ports[port]);
        let rate = |port: &HostPort| {
            let alike = ports().filter(|other| other.kind() == port.kind());
            (alike.map(|other| other.speed_mbps).max().unwrap_or(0), port.is_infiniband)
        };
        let groups: Vec<_> = ports().map(rate).collect();
        let members = |group: (u32, bool)| {
            among.iter().zip(&groups).filter(move |(_, its)| **its == group).map(|(&port, _)| port)
        };
        let bandwidth = |group: (u32, bool)| {
            let cards: BTreeSet<_> = members(group).map(|port| self.ports[port].card()).collect();
            cards.len() as u64 * u64::from(group.0)
        };
        let main = groups.iter().copied().max_by_key(|&group| (bandwidth(group), group));
        main.into_iter().flat_map(members).collect()
    }

    /// Returns a key that orders ports by their distance from `gpu`. As in NCCL, all host bridges of one NUMA
    /// node are equally near. A port that sysfs does not place is the farthest.
    pub fn cost(&self, gpu: Option<&PciDevice>, port: usize) -> (bool, Option<Distance>) {
        match self.ports[port].distance(gpu) {
            Some(Distance::Node) => (false, Some(Distance::HostBridge)),
            distance => (distance.is_none(), distance),
        }
    }

    /// Returns those of `among` that are nearest to `gpu`.
    pub fn nearest(&self, gpu: Option<&PciDevice>, among: &[usize]) -> Vec<usize> {
        let cost = |port: usize| self.cost(gpu, port);
        let least = among.iter().map(|&port| cost(port)).min();
        among.iter().copied().filter(|&port| Some(cost(port)) == least).collect()
    }

    /// Returns each port's rail. Unless the user names it, the compute ports are numbered in PCI order, and
    /// then the others. Excluded ports count, since each process of a host may exclude different ones.
    pub fn rails(&self) -> Vec<usize> {
        let mut cables = Vec::new();
        for port in self.compute_ports(|_| true).into_iter().chain(0..self.ports.len()) {
            let cable = self.ports[port].cable();
            if !cables.contains(&cable) {
                cables.push(cable);
            }
        }
        let named = self.ports.iter().filter_map(|port| port.cabling.rail);
        let first_unnamed = named.max().map_or(0, |last| last + 1);
        let rail = |port: &HostPort| {
            let before = cables.iter().take_while(|&&cable| cable != port.cable()).count();
            port.cabling.rail.unwrap_or(first_unnamed + before)
        };
        self.ports.iter().map(rail).collect()
    }

    /// Returns false if the compute ports lie in different planes, or in InfiniBand subnets that no router
    /// joins. RoCE subnets show nothing, because a routed fabric gives each port its own.
    pub fn rails_may_meet(&self) -> bool {
        let is_uniform = |label: fn(Cabling) -> Option<u16>| {
            let cablings = self.usable_compute_ports().map(|port| self.ports[port].cabling);
            cablings.filter_map(label).collect::<BTreeSet<_>>().len() <= 1
        };
        is_uniform(|it| it.plane) && is_uniform(|it| it.closed_subnet)
    }
}

/// Returns the ports of the NICs that are of the same model as a listed one, but are not listed themselves.
/// A container may have been given only some NICs, or the driver may have given up on one.
fn hidden_ports(tree: &PciTree, listed: &[HostPort]) -> Vec<HostPort> {
    let placed = || listed.iter().filter_map(|port| Some((port, port.place.as_ref()?)));
    let mut hidden = Vec::new();
    for nic in &tree.nics {
        if placed().any(|(_, place)| place.address == nic.address) {
            continue;
        }
        let twins = placed().filter(|(_, place)| place.model == nic.model);
        let ports: BTreeSet<_> = twins.map(|(twin, _)| (twin.number, twin.is_infiniband)).collect();
        hidden.extend(ports.into_iter().map(|(number, is_infiniband)| HostPort {
            name: nic.address.clone(),
            number,
            place: Some(nic.clone()),
            is_infiniband,
            speed_mbps: 0,
            state: State::Unusable,
            cabling: Cabling::default(),
        }));
    }
    hidden
}

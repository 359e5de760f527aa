//! This host's network interfaces, and which of them the settings select.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use if_addrs::IfAddr;
use ipnet::IpNet;

use super::host::{Cabling, HostPort, State};
use super::pci::{PciDevice, read_text};
use crate::error::{During, Error, Result};
use crate::settings::{Settings, Variables};

/// What NCCL assumes of an interface that states no speed.
const DEFAULT_SPEED_MBPS: u32 = 10_000;
/// Bridges that have the same address on every host, so that it is not routable, though it looks so. NCCL too
/// takes them only if there is no other interface, not even a link-local one.
const HOST_ONLY: &[&str] = &["docker", "virbr"];
/// Interfaces whose addresses seldom lead here from another host. NCCL does not single them out.
const SELDOM_ROUTED: &[&str] =
    &["cni", "podman", "lxcbr", "lxdbr", "kube-", "nodelocaldns", "dummy"];
/// Interfaces that mostly lead to containers, but may be the way out.
const VIRTUAL: &[&str] = &["veth", "br-", "flannel", "cali", "cilium"];

/// The index of the interface in use, if its address is a link-local one of IPv6.
static LINK_SCOPE: AtomicU32 = AtomicU32::new(0);

/// Gives a peer's link-local address this host's interface index, since the peer's means nothing here.
pub(crate) fn with_local_scope(mut address: SocketAddr) -> SocketAddr {
    if let (SocketAddr::V6(address), scope @ 1..) =
        (&mut address, LINK_SCOPE.load(Ordering::Relaxed))
    {
        address.set_scope_id(scope);
    }
    address
}

/// What sysfs says of an interface.
#[derive(Debug)]
pub(super) struct Interface {
    pub name: String,
    /// Its device's folder, if it is hardware.
    pub pci_path: Option<PathBuf>,
    pub speed_mbps: u32,
    /// Whether it is hardware, or a bond or VLAN on other interfaces. Tunnels and veth pairs state a speed
    /// that means nothing.
    pub has_real_speed: bool,
}

impl Interface {
    pub fn read(sysfs: &Path, name: &str) -> Self {
        let folder = sysfs.join("class/net").join(name);
        let speed = read_text(&folder, "speed").and_then(|text| text.parse().ok());
        let pci_path = folder.join("device").canonicalize().ok();
        let mut entries = std::fs::read_dir(&folder).into_iter().flatten().flatten();
        let is_stacked = entries.any(|it| it.file_name().to_string_lossy().starts_with("lower_"));
        Self {
            name: name.to_owned(),
            has_real_speed: pci_path.is_some() || is_stacked,
            pci_path,
            speed_mbps: speed.filter(|&speed| speed > 0).unwrap_or(DEFAULT_SPEED_MBPS),
        }
    }

    /// Returns its speed for comparisons, which is 0 if it has no real one.
    fn real_speed_mbps(&self) -> u32 {
        if self.has_real_speed { self.speed_mbps } else { 0 }
    }
}

/// Returns how much an interface's name speaks against its leading to other hosts. Less is better.
fn doubt(name: &str) -> [bool; 3] {
    [HOST_ONLY, SELDOM_ROUTED, VIRTUAL].map(|list| list.iter().any(|it| name.starts_with(it)))
}

/// Describes selected interfaces for the choice among them. Those that lead to containers or nowhere are
/// ruled out if there is a better one.
pub(super) fn host_ports(interfaces: &[Interface]) -> Vec<HostPort> {
    let least = interfaces.iter().map(|it| doubt(&it.name)).min();
    let describe = |interface: &Interface| HostPort {
        name: interface.name.clone(),
        number: 1,
        place: interface.pci_path.as_deref().and_then(PciDevice::read),
        is_infiniband: interface.name.starts_with("ib"),
        speed_mbps: interface.real_speed_mbps(),
        state: if Some(doubt(&interface.name)) == least { State::Usable } else { State::Excluded },
        cabling: Cabling::default(),
    };
    interfaces.iter().map(describe).collect()
}

/// The interfaces that the settings select.
pub(super) struct Selection {
    /// The names and addresses of those that are devices, the best first. There is at least one.
    pub devices: Vec<(String, SocketAddr)>,
    /// The names and subnets of those over which paths may lead.
    pub for_paths: Vec<(String, IpNet)>,
}

/// Returns the interfaces that `settings` select.
///
/// Speed counts only if the interface `carries_data`. Beside RDMA ports it carries only the set-up, and
/// the fastest interfaces are then those of the rails, which may not reach every host.
pub(super) fn selected(sysfs: &Path, settings: &Settings, carries_data: bool) -> Result<Selection> {
    let interfaces = if_addrs::get_if_addrs().during("listing the network interfaces")?;
    let candidates =
        interfaces.iter().filter(|interface| interface.is_oper_up() || interface.is_loopback());
    let candidates = candidates.map(|interface| {
        let address = match interface.ip() {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, 0, 0, interface.index.unwrap_or(0)).into()
            }
            ip => SocketAddr::new(ip, 0),
        };
        (interface.name.clone(), address)
    });
    let near_root = settings.interfaces.is_none().then(|| near_root(&interfaces));
    let speed = |name: &str| {
        if carries_data { Interface::read(sysfs, name).real_speed_mbps() } else { 0 }
    };
    let chosen = select(candidates.collect(), &near_root.unwrap_or_default(), speed, settings)?;
    let source = settings.interfaces.as_ref().map(|list| format!("by NCCL_SOCKET_IFNAME={list}"));
    tracing::info!(
        "ranks meet over the interface {} at {}, {}",
        chosen[0].0,
        chosen[0].1.ip(),
        source.as_deref().unwrap_or("the best one")
    );
    if let SocketAddr::V6(address) = chosen[0].1 {
        LINK_SCOPE.store(address.scope_id(), Ordering::Relaxed);
    }
    let with_subnet = |(name, address): &(String, SocketAddr)| {
        let interface = interfaces.iter().find(|it| it.name == *name && it.ip() == address.ip())?;
        Some((name.clone(), subnet(interface)?))
    };
    let for_paths = for_paths(&chosen, settings).filter_map(with_subnet).collect();
    Ok(Selection { devices: devices(chosen, settings), for_paths })
}

/// Returns those of the `chosen` interfaces that are offered as devices.
fn devices(
    mut chosen: Vec<(String, SocketAddr)>,
    settings: &Settings,
) -> Vec<(String, SocketAddr)> {
    if settings.interfaces.is_none() {
        chosen.truncate(1);
    }
    chosen
}

/// Returns those of the `chosen` interfaces over which paths may lead. One that seems to lead to containers
/// counts only if it is the best, or if the user has chosen none of a better kind.
fn for_paths<'a>(
    chosen: &'a [(String, SocketAddr)],
    settings: &Settings,
) -> impl Iterator<Item = &'a (String, SocketAddr)> {
    let best = &chosen[0].0;
    let most = if settings.interfaces.is_some() { doubt(best) } else { [false; 3] };
    chosen.iter().filter(move |(name, _)| name == best || doubt(name) <= most)
}

fn subnet(interface: &if_addrs::Interface) -> Option<IpNet> {
    let length = match &interface.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    IpNet::new(interface.ip(), length).ok()
}

/// This host's addresses in the subnet of `NCCL_COMM_ID`, where NCCL's ranks meet.
fn near_root(interfaces: &[if_addrs::Interface]) -> Vec<IpAddr> {
    let variables = Variables::read();
    let root = variables.get("NCCL_COMM_ID").and_then(|root| root.to_socket_addrs().ok()?.next());
    let leads_there = |interface: &&if_addrs::Interface| {
        subnet(interface).zip(root).is_some_and(|(subnet, root)| subnet.contains(&root.ip()))
    };
    interfaces.iter().filter(leads_there).map(if_addrs::Interface::ip).collect()
}

/// Picks one address of each interface to use, from those of all interfaces that are up. Among
/// interfaces that are otherwise alike, the one with the highest `speed` comes first.
fn select(
    mut found: Vec<(String, SocketAddr)>,
    near_root: &[IpAddr],
    speed: impl Fn(&str) -> u32,
    settings: &Settings,
) -> Result<Vec<(String, SocketAddr)>> {
    let all: Vec<_> =
        found.iter().map(|(name, address)| format!("{name} ({})", address.ip())).collect();
    found.retain(|(name, address)| {
        settings.ipv6.is_none_or(|ipv6| ipv6 == address.is_ipv6())
            && settings.interfaces.as_deref().is_none_or(|filter| matches(filter, name))
    });
    found.sort_by_cached_key(|(name, address)| {
        let is_near = near_root.contains(&address.ip());
        let has = |prefixes: &[&str]| !is_near && prefixes.iter().any(|it| name.starts_with(it));
        let reach = (name == "lo" && !is_near, has(HOST_ONLY), is_link_local(address));
        let kind = (
            !name.starts_with("ib"),
            !is_near,
            has(SELDOM_ROUTED),
            has(VIRTUAL),
            address.is_ipv6(),
        );
        (reach, kind, Reverse(speed(name)))
    });
    // Peers must be able to reach every device, so all share the best one's kind of address.
    let Some(best) = found.first().map(|(_, address)| (address.is_ipv6(), is_link_local(address)))
    else {
        return Err(Error::Usage(format!(
            "no interface that is up fits NCCL_SOCKET_IFNAME={} and NCCL_SOCKET_FAMILY; this host has: {}",
            settings.interfaces.as_deref().unwrap_or(""),
            all.join(", ")
        )));
    };
    let mut chosen: Vec<(String, SocketAddr)> = Vec::new();
    for (name, address) in found {
        let usable = (address.is_ipv6(), is_link_local(&address)) == best
            && (chosen.is_empty() || name != "lo");
        if usable && chosen.iter().all(|(other, _)| *other != name) {
            chosen.push((name, address));
        }
    }
    // A link-local address does not say which of several interfaces leads to it.
    if best.1 {
        chosen.truncate(1);
    }
    Ok(chosen)
}

/// A link-local address often leads only to the server's management controller, so any other is preferred.
fn is_link_local(address: &SocketAddr) -> bool {
    match address.ip() {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// Applies `NCCL_SOCKET_IFNAME`.
fn matches(filter: &str, name: &str) -> bool {
    let (exclude, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    // NCCL lets a port follow a name, and ignores it.
    let entries = filter.split(',').filter_map(|entry| entry.split(':').next());
    let mut entries = entries.map(str::trim).filter(|entry| !entry.is_empty()).peekable();
    let fits = |entry| if exact { name == entry } else { name.starts_with(entry) };
    // In NCCL, a list without a name stands for all.
    exclude != (entries.peek().is_none() || entries.any(fits))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(filter: Option<&str>, ipv6: Option<bool>) -> Result<Vec<String>> {
        let host = [
            ("lo", "127.0.0.1"),
            ("docker0", "192.0.2.1"),
            ("veth12", "192.0.2.9"),
            ("cali0", "192.0.2.17"),
            ("usb0", "169.254.3.1"),
            ("eth1", "fe80::1"),
            ("eth1", "2001:db8::1"),
            ("eth1", "198.51.100.1"),
            ("eth10", "198.51.100.2"),
        ];
        let found =
            host.map(|(name, ip)| (name.to_owned(), SocketAddr::new(ip.parse().unwrap(), 0)));
        let settings =
            Settings { interfaces: filter.map(str::to_owned), ipv6, ..Settings::default() };
        Ok(devices(select(found.into(), &[], |_| 0, &settings)?, &settings)
            .iter()
            .map(|(name, at)| format!("{name} {}", at.ip()))
            .collect())
    }

    #[test]
    fn the_default_passes_over_container_interfaces() {
        assert_eq!(chosen(None, None).unwrap(), ["eth1 198.51.100.1"]);
    }

    fn best(host: &[(&str, &str)], near_root: &[&str]) -> String {
        let found = host
            .iter()
            .map(|&(name, ip)| (name.to_owned(), SocketAddr::new(ip.parse().unwrap(), 0)));
        let near_root: Vec<_> = near_root.iter().map(|ip| ip.parse().unwrap()).collect();
        let speed = |name: &str| if name.ends_with("fast") { 100_000 } else { 1000 };
        select(found.collect(), &near_root, speed, &Settings::default()).unwrap().remove(0).0
    }

    #[test]
    fn a_routable_interface_beats_a_link_local_one() {
        let host = [
            ("lo", "127.0.0.1"),
            ("ib0", "fe80::1"),
            ("eno1", "169.254.3.1"),
            ("br-ex", "192.0.2.1"),
        ];
        assert_eq!(best(&host, &[]), "br-ex");
        for name in ["dummy0", "cni0", "podman0", "veth0"] {
            assert_eq!(best(&[host[0], host[1], host[2], (name, "198.51.100.1")], &[]), name);
        }
        assert_eq!(best(&[("dummy0", "198.51.100.1"), host[3]], &[]), "br-ex");
    }

    /// NCCL's order is `ib`, then `^docker,lo,virbr` whatever the address, and only then those three.
    #[test]
    fn the_bridges_that_nccl_takes_last_are_not_routable() {
        for bridge in ["docker0", "virbr0"] {
            assert_eq!(best(&[(bridge, "172.17.0.1"), ("eno1", "fe80::1")], &[]), "eno1");
        }
    }

    #[test]
    fn the_subnet_of_the_root_comes_after_infiniband_only() {
        let host = [("eno1", "192.0.2.1"), ("br-ex", "198.51.100.1"), ("ib0", "203.0.113.1")];
        assert_eq!(best(&host[..2], &["198.51.100.1"]), "br-ex");
        assert_eq!(best(&host, &["198.51.100.1"]), "ib0");
    }

    #[test]
    fn speed_decides_only_among_interfaces_that_peers_can_reach() {
        let (slow, fast) = (("eno1", "192.0.2.1"), ("ensfast", "198.51.100.1"));
        assert_eq!(best(&[slow, fast], &[]), "ensfast");
        assert_eq!(best(&[slow, fast], &["192.0.2.1"]), "eno1");
        assert_eq!(best(&[("ensfast", "169.254.3.1"), ("dockerfast", fast.1), slow], &[]), "eno1");
    }

    #[test]
    fn ipv6_prefers_a_routable_address() {
        assert_eq!(chosen(None, Some(true)).unwrap(), ["eth1 2001:db8::1"]);
    }

    #[test]
    fn filters_have_nccls_meaning() {
        assert_eq!(
            chosen(Some("eth1"), None).unwrap(),
            ["eth1 198.51.100.1", "eth10 198.51.100.2"]
        );
        assert_eq!(chosen(Some("=eth1"), None).unwrap(), ["eth1 198.51.100.1"]);
        assert_eq!(chosen(Some("^eth, docker,cali,usb"), None).unwrap(), ["veth12 192.0.2.9"]);
        assert_eq!(chosen(Some("eth10:1"), None).unwrap(), ["eth10 198.51.100.2"]);
        assert_eq!(
            chosen(Some("^=eth1,docker0,veth12,cali0"), None).unwrap(),
            ["eth10 198.51.100.2"]
        );
        assert_eq!(chosen(Some("lo"), None).unwrap(), ["lo 127.0.0.1"]);
        assert_eq!(chosen(Some("=,"), None).unwrap()[0], "eth1 198.51.100.1");
    }

    #[test]
    fn a_filter_that_fits_nothing_lists_the_interfaces() {
        let message = chosen(Some("ens"), None).unwrap_err().to_string();
        assert!(
            message.contains("NCCL_SOCKET_IFNAME=ens") && message.contains("eth10 (198.51.100.2)")
        );
    }
}

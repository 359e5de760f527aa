//! Which of this host's interfaces leads to which of a peer's.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use socket2::Socket;

use super::addresses::PeerInterface;
use crate::topology::PathInterface;

/// Where a path starts and ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub interface: String,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Whether it carries traffic beside the first path. Otherwise it stands by.
    pub shares: bool,
}

impl Route {
    /// Makes a new socket leave by the route's interface, whatever the routing table prefers.
    pub fn bind(&self, socket: &Socket) -> io::Result<()> {
        // Before Linux 5.7 this needs a privilege. The source address alone still serves on separate subnets.
        match socket.bind_device(Some(self.interface.as_bytes())) {
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
        // Without this option, each connection would take a port of its own from the host.
        let (option, on) = (libc::IP_BIND_ADDRESS_NO_PORT, 1 as libc::c_int);
        let (value, size) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
        // SAFETY: the call reads one `int`.
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, option, value, size) };
        socket.bind(&SocketAddr::new(self.source, 0).into())
    }
}

impl std::fmt::Display for Route {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "the path from {} to {}", self.interface, self.destination)
    }
}

/// Gives each of a peer's interfaces one of `ours`: one in its subnet, or else one that a router may lead on
/// from. Among several, the one in the same position wins. The first route leads to the peer's first interface.
///
/// Returns nothing if there would be only one route, or if the peer is on this host.
pub(super) fn pair(ours: &[PathInterface], theirs: &[PeerInterface]) -> Vec<Route> {
    let is_ours = |peer: &PeerInterface| ours.iter().any(|it| it.address() == peer.address);
    if theirs.first().is_none_or(is_ours) {
        return Vec::new();
    }
    let mut chosen: Vec<Option<&PathInterface>> = vec![None; theirs.len()];
    for (same_subnet, same_position) in [(true, true), (true, false), (false, true), (false, false)]
    {
        for (index, peer) in theirs.iter().enumerate().filter(|(_, peer)| !is_ours(peer)) {
            let fits = |it: &&PathInterface| {
                !chosen.contains(&Some(it))
                    && it.address().is_ipv6() == peer.address.is_ipv6()
                    && (!same_subnet || it.subnet.contains(&peer.address))
                    && (!same_position || it.position == peer.position)
            };
            chosen[index] = chosen[index].or(ours.iter().find(fits));
        }
    }
    let Some(first) = chosen[0] else { return Vec::new() };
    let route = |(own, peer): (&Option<&PathInterface>, &PeerInterface)| {
        own.map(|own| Route {
            interface: own.name.clone(),
            source: own.address(),
            destination: peer.address,
            shares: own == first || peer.shares && first.shares_with(own),
        })
    };
    let routes: Vec<_> = chosen.iter().zip(theirs).filter_map(route).collect();
    if routes.len() < 2 { Vec::new() } else { routes }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All of `ours` are partners. Each of `theirs` has its address and its position, and shares unless it is
    /// in position 9.
    fn routes(ours: &[&str], theirs: &[(&str, usize)]) -> Vec<String> {
        let subnets: Vec<ipnet::IpNet> = ours.iter().map(|it| it.parse().unwrap()).collect();
        let own = |(position, &subnet)| PathInterface {
            name: format!("eth{position}"),
            subnet,
            position,
            partners: subnets.iter().map(ipnet::IpNet::addr).collect(),
        };
        let peer = |&(address, position): &(&str, usize)| PeerInterface {
            address: address.parse().unwrap(),
            position,
            shares: position != 9,
        };
        let ours: Vec<_> = subnets.iter().enumerate().map(own).collect();
        let show = |it: Route| format!("{} {} {}", it.interface, it.destination, it.shares);
        pair(&ours, &theirs.iter().map(peer).collect::<Vec<_>>()).into_iter().map(show).collect()
    }

    #[test]
    fn subnets_decide_before_positions() {
        assert_eq!(
            routes(&["192.0.2.1/24", "198.51.100.1/24"], &[("198.51.100.2", 0), ("192.0.2.2", 9)]),
            ["eth1 198.51.100.2 true", "eth0 192.0.2.2 false"]
        );
    }

    #[test]
    fn positions_decide_on_a_shared_subnet_and_across_routers() {
        for ours in [["192.0.2.1/24", "192.0.2.11/24"], ["203.0.113.0/31", "203.0.113.2/31"]] {
            assert_eq!(
                routes(&ours, &[("192.0.2.12", 1), ("192.0.2.2", 0), ("192.0.2.22", 2)]),
                ["eth1 192.0.2.12 true", "eth0 192.0.2.2 true"]
            );
        }
    }

    #[test]
    fn an_address_of_this_host_is_no_path() {
        let ours = ["192.0.2.1/24", "198.51.100.1/24"];
        assert_eq!(routes(&ours, &[("192.0.2.1", 0), ("198.51.100.1", 1)]), [""; 0]);
        assert_eq!(routes(&ours, &[("192.0.2.2", 0), ("198.51.100.1", 1)]), [""; 0]);
    }
}

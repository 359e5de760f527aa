//! Converting between socket addresses and the form that kernels see.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use genever_kernels::port::Address;

pub fn for_kernels(address: SocketAddr) -> Address {
    let (ip, scope) = match address {
        SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), 0),
        SocketAddr::V6(address) => (*address.ip(), address.scope_id()),
    };
    Address { bytes: ip.octets(), scope, port: address.port().into() }
}

/// A number that is no port becomes port 0, to which Linux refuses to send.
pub fn for_sockets(address: Address) -> SocketAddr {
    let port = u16::try_from(address.port).unwrap_or(0);
    match Ipv6Addr::from(address.bytes).to_canonical() {
        IpAddr::V4(ip) => (ip, port).into(),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, address.scope).into(),
    }
}

//! The addresses at which a listener takes paths, as its handle names them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::MAX_PATHS;
use crate::runtime::keep_from_children;
use crate::socket::listener::BACKLOG;
use crate::topology::PathInterface;

/// In an address's flags: the listener has it.
const PRESENT: u8 = 0x80;
/// In an address's flags: it may share the traffic of the first.
const SHARES: u8 = 0x40;
/// The rest of the flags is the interface's position.
const POSITION: u8 = 0x3f;
/// How many ports are tried, since one that is free at the first address may be taken at another.
const PORT_ATTEMPTS: usize = 16;

/// The part of a handle that names paths. It is all zeros on a host with one interface. It is `pub` only
/// because the traits that a handle derives name its fields' types.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
pub struct PathAddresses {
    /// The same at every address.
    port: U16,
    flags: [u8; MAX_PATHS],
    /// The first address is the handle's own.
    others: [[u8; 16]; MAX_PATHS - 1],
}

/// One of a peer's interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerInterface {
    pub address: IpAddr,
    pub position: usize,
    pub shares: bool,
}

impl PathAddresses {
    pub(crate) fn port(&self) -> u16 {
        self.port.get()
    }

    /// Returns the interfaces in the order of preference. `first` is the handle's own address.
    pub(crate) fn interfaces(&self, first: IpAddr) -> Vec<PeerInterface> {
        let others = self.others.iter().map(|&octets| Ipv6Addr::from(octets).to_canonical());
        let all = std::iter::once(first).chain(others).zip(self.flags);
        let describe = |(address, flags): (IpAddr, u8)| PeerInterface {
            address,
            position: (flags & POSITION).into(),
            shares: flags & SHARES != 0,
        };
        all.take_while(|(_, flags)| flags & PRESENT != 0).map(describe).collect()
    }
}

/// Returns the 16 bytes that stand for an address of either family.
pub(super) fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// Listens for paths at the interface with the address `own`, at its partners, and then at those that follow
/// it. Returns no socket if there is no other interface.
pub(crate) fn listen_on_paths(
    all: &[PathInterface],
    own: IpAddr,
) -> io::Result<(PathAddresses, Vec<Socket>)> {
    let Some(own) = all.iter().find(|it| it.address() == own) else {
        return Ok(Default::default());
    };
    let mut order: Vec<_> = all.iter().collect();
    order.sort_by_key(|it| (*it != own, !own.shares_with(it), it.position < own.position));
    let mut outcome = listen_at_one_port(&order, all);
    for _ in 1..PORT_ATTEMPTS {
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
            outcome = listen_at_one_port(&order, all);
        }
    }
    outcome
}

fn listen_at_one_port(
    order: &[&PathInterface],
    all: &[PathInterface],
) -> io::Result<(PathAddresses, Vec<Socket>)> {
    let (mut addresses, mut sockets, mut count) = (PathAddresses::default(), Vec::new(), 0);
    for &interface in order {
        let socket = match listen(SocketAddr::new(interface.address(), addresses.port()), None) {
            // The interface has lost its address since it was listed.
            Err(error) if count > 0 && error.kind() == ErrorKind::AddrNotAvailable => continue,
            other => other?,
        };
        let address = socket.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable)?;
        if all.iter().any(|other| other != interface && other.subnet.contains(&address.ip())) {
            match listen_beside(&socket, address, &interface.name) {
                Ok(bound) => sockets.push(bound),
                Err(error) => {
                    tracing::info!(
                        "replies may leave by another interface than {}: {error}",
                        interface.name
                    );
                }
            }
        }
        sockets.push(socket);
        let shares = if order[0].shares_with(interface) { SHARES } else { 0 };
        addresses.port = address.port().into();
        addresses.flags[count] = PRESENT | shares | interface.position as u8 & POSITION;
        if count > 0 {
            addresses.others[count - 1] = octets(address.ip());
        }
        count += 1;
        if count == MAX_PATHS {
            break;
        }
    }
    Ok((addresses, sockets))
}

/// On a shared subnet, Linux sends every reply through the first interface, unless the listener is bound to
/// its own. But a bound listener refuses callers that arrive on another interface, which would look like a
/// dead process. So `unbound` stays, and this adds a bound one, which Linux prefers where it fits.
fn listen_beside(unbound: &Socket, address: SocketAddr, interface: &str) -> io::Result<Socket> {
    unbound.set_reuse_port(true)?;
    let bound = listen(address, Some(interface));
    // While the option is set, Linux takes the first listener that fits, and not the best.
    unbound.set_reuse_port(false)?;
    bound.and_then(|bound| bound.set_reuse_port(false).map(|()| bound))
}

fn listen(address: SocketAddr, interface: Option<&str>) -> io::Result<Socket> {
    let domain = Domain::for_address(address);
    let socket = keep_from_children(|| Socket::new(domain, Type::STREAM.nonblocking(), None))?;
    if let Some(interface) = interface {
        socket.bind_device(Some(interface.as_bytes()))?;
        socket.set_reuse_port(true)?;
    }
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

//! UDP sockets as a source of packets.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use genever_kernels::port::Address;
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};
use zerocopy::{FromBytes, FromZeros};

use crate::inbox::{Arrival, Inbox};
use crate::socket::{self, blank, failed, set_option};
use crate::{Error, PortOptions, Result, address};

/// The most messages in one call.
const BATCH: usize = 64;
/// The buffers of one call together take no more than this, so that they stay in the core's cache.
const BATCH_BYTES: usize = 1 << 20;
/// With GRO, a message holds several datagrams of one flow and length, in up to so many bytes.
const GRO_BYTES: usize = 64 << 10;

/// The sockets of a port's queues.
pub struct Bound {
    pub sockets: Vec<Socket>,
    pub address: SocketAddr,
    /// The buffer that Linux has granted each.
    pub socket_bytes: usize,
}

pub fn bind(mut address: SocketAddr, options: &PortOptions) -> Result<Bound> {
    let mut sockets = Vec::new();
    for queue in 0..options.queues {
        let socket = configure(address, options)?;
        // The first socket shares its address only after it has bound it. So it fails if another has the
        // address, and does not take a part of that one's traffic.
        let share = || socket.set_reuse_port(true).map_err(failed("setting SO_REUSEPORT"));
        if queue > 0 {
            share()?;
        }
        socket.bind(&address.into()).map_err(|error| bind_error(address, &error))?;
        if options.queues > 1 {
            share()?;
        }
        let bound = socket.local_addr().map_err(failed("reading a socket's address"))?;
        address = bound.as_socket().unwrap_or(address);
        sockets.push(socket);
    }
    // Linux reports twice the size, since it charges its own bookkeeping to the buffer.
    let socket_bytes = sockets[0].recv_buffer_size().map_err(failed("reading SO_RCVBUF"))? / 2;
    let wanted = options.socket_bytes;
    if socket_bytes < wanted {
        tracing::warn!(
            "port {address} has a socket buffer of {socket_bytes} bytes and not {wanted}, so a burst may be \
             dropped. Raise the limit: sysctl -w net.core.rmem_max={wanted}"
        );
    }
    Ok(Bound { sockets, address, socket_bytes })
}

fn bind_error(address: SocketAddr, error: &io::Error) -> Error {
    let remedy = match error.raw_os_error() {
        Some(libc::EACCES) => "; take a port from 1024, or grant CAP_NET_BIND_SERVICE",
        Some(libc::EADDRINUSE) => "; `ss -uanp` shows who has it",
        Some(libc::EADDRNOTAVAIL) => "; `ip address` lists this host's addresses",
        Some(libc::EINVAL) if address.is_ipv6() => "; a link-local address needs an interface",
        _ => "",
    };
    Error::System(format!("binding UDP {address} failed: {error}{remedy}"))
}

fn configure(address: SocketAddr, options: &PortOptions) -> Result<Socket> {
    let socket = socket::open(Domain::for_address(address), Type::DGRAM)
        .map_err(failed(format_args!("opening a socket for {address}")))?;
    let mut index = 0;
    if let Some(name) = &options.interface {
        index = socket::interface_index(&socket, name)?;
        socket
            .bind_device(Some(name.as_bytes()))
            .map_err(failed(format_args!("binding {name}")))?;
    }
    // By default a socket also gets the groups that others have joined, and one for `::` gets IPv4.
    if address.is_ipv4() {
        socket.set_multicast_all_v4(false).map_err(failed("clearing IP_MULTICAST_ALL"))?;
    } else {
        socket.set_only_v6(true).map_err(failed("setting IPV6_V6ONLY"))?;
        // Only the wildcard needs this option, which came with Linux 4.20.
        if address.ip().is_unspecified() {
            socket.set_multicast_all_v6(false).map_err(failed("clearing IPV6_MULTICAST_ALL"))?;
        }
    }
    if address.ip().is_multicast() {
        // Every subscriber on this host gets its own copy.
        socket.set_reuse_address(true).map_err(failed("setting SO_REUSEADDR"))?;
        let joined = match address.ip() {
            IpAddr::V4(group) => {
                socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(index))
            }
            IpAddr::V6(group) => socket.join_multicast_v6(&group, index),
        };
        let remedy = if index == 0 { "; name an interface" } else { "" };
        joined.map_err(|error| {
            Error::System(format!("joining group {} failed: {error}{remedy}", address.ip()))
        })?;
    }
    // Only `CAP_NET_ADMIN` may pass the system's limit.
    let bytes = options.socket_bytes;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, bytes as i32)
        .or_else(|_| socket.set_recv_buffer_size(bytes))
        .map_err(failed("setting SO_RCVBUF"))?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)
        .map_err(failed("setting SO_TIMESTAMPNS"))?;
    if options.gro {
        set_option(&socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1)
            .map_err(failed("setting UDP_GRO, which needs Linux 5.0,"))?;
    }
    Ok(socket)
}

/// What Linux writes beside a message's bytes.
#[derive(Clone, Copy, FromBytes)]
#[repr(C, align(8))]
struct Envelope {
    /// Has room for a time and a segment size.
    control: [u8; 64],
    /// A `sockaddr_in` or a `sockaddr_in6`.
    name: [u8; 32],
}

impl Envelope {
    fn source(&self) -> Address {
        let name = (&raw const self.name).cast::<libc::sockaddr_in6>();
        // SAFETY: the name is aligned, and long enough for either structure, which hold only integers.
        let (v4, v6) = unsafe { (name.cast::<libc::sockaddr_in>().read(), name.read()) };
        let port = u16::from_be(v4.sin_port);
        if i32::from(v4.sin_family) == libc::AF_INET {
            return address::for_kernels((v4.sin_addr.s_addr.to_ne_bytes(), port).into());
        }
        Address { bytes: v6.sin6_addr.s6_addr, scope: v6.sin6_scope_id, port: port.into() }
    }
}

/// Returns a message's time of arrival, and the length of its datagrams if it has several.
fn time_and_segment(mut control: &[u8]) -> (u64, Option<usize>) {
    #[derive(FromBytes)]
    #[repr(C)]
    struct ControlHeader {
        length: usize,
        level: i32,
        kind: i32,
    }
    let (mut time_ns, mut segment) = (0, None);
    while let Ok((header, data)) = ControlHeader::read_from_prefix(control) {
        match (header.level, header.kind) {
            (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                let ([seconds, nanoseconds], _) =
                    <[u64; 2]>::read_from_prefix(data).unwrap_or_default();
                time_ns = seconds.wrapping_mul(1_000_000_000).wrapping_add(nanoseconds);
            }
            (libc::IPPROTO_UDP, libc::UDP_GRO) => {
                segment = u32::read_from_prefix(data).ok().map(|(size, _)| size as usize);
            }
            _ => {}
        }
        let next = header.length.max(1).next_multiple_of(size_of::<usize>());
        control = control.get(next..).unwrap_or_default();
    }
    (time_ns, segment.filter(|&size| size > 0))
}

/// The buffers into which one queue receives.
pub struct Datagrams {
    bytes: Vec<u8>,
    message_bytes: usize,
    envelopes: [Envelope; BATCH],
}

impl Datagrams {
    pub fn new(options: &PortOptions) -> Self {
        let message_bytes = if options.gro { GRO_BYTES } else { options.max_bytes as usize };
        let bytes = vec![0; message_bytes * BATCH.min(BATCH_BYTES / message_bytes)];
        Self { bytes, message_bytes, envelopes: FromZeros::new_zeroed() }
    }

    /// Moves one batch from `socket` to `inbox`. Returns false if there was none.
    pub fn receive(&mut self, socket: &Socket, inbox: &mut Inbox) -> Result<bool> {
        let mut messages = [blank::<libc::mmsghdr>(); BATCH];
        let mut buffers = [blank::<libc::iovec>(); BATCH];
        let room = (self.bytes.len() / self.message_bytes) as u32;
        let places = self.bytes.chunks_exact_mut(self.message_bytes).zip(&mut self.envelopes);
        for ((message, buffer), (bytes, envelope)) in
            messages.iter_mut().zip(&mut buffers).zip(places)
        {
            *buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
            let message = &mut message.msg_hdr;
            message.msg_iov = buffer;
            message.msg_iovlen = 1;
            message.msg_name = envelope.name.as_mut_ptr().cast();
            message.msg_namelen = envelope.name.len() as u32;
            message.msg_control = envelope.control.as_mut_ptr().cast();
            message.msg_controllen = envelope.control.len();
        }
        let (list, no_timeout) = (messages.as_mut_ptr(), std::ptr::null_mut());
        // With `MSG_TRUNC`, a message's length is the whole one, even if its buffer is shorter.
        // SAFETY: the first `room` messages point to buffers of the lengths that they give.
        let count =
            unsafe { libc::recvmmsg(socket.as_raw_fd(), list, room, libc::MSG_TRUNC, no_timeout) };
        let Ok(count) = usize::try_from(count) else {
            let error = io::Error::last_os_error();
            return match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(false),
                _ => Err(failed("receiving")(error)),
            };
        };
        inbox.reclaim()?;
        let places = self.bytes.chunks_exact(self.message_bytes).zip(&self.envelopes);
        for (message, (bytes, envelope)) in messages[..count].iter().zip(places) {
            let control = envelope.control.get(..message.msg_hdr.msg_controllen);
            let (time_ns, segment) = time_and_segment(control.unwrap_or_default());
            let source = envelope.source();
            // An empty datagram is a packet too.
            let total = message.msg_len as usize;
            let segment = segment.unwrap_or(total.max(1));
            for start in (0..total.max(1)).step_by(segment) {
                let end = total.min(start + segment);
                let arrival = Arrival { time_ns, source, full_length: (end - start) as u32 };
                inbox.push(arrival, &[&bytes[start.min(bytes.len())..end.min(bytes.len())]]);
            }
        }
        Ok(count > 0)
    }
}

//! A listener's address, and connecting to it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::HANDLE_BYTES;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use subtle::ConstantTimeEq;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::paths::{PathAddresses, Route};
use super::send_some;
use crate::error::{During, Error, Fault, Result};
use crate::runtime::keep_from_children;
use crate::topology::with_local_scope;

const MAGIC: [u8; 8] = *b"Genever\0";
/// The version of the wire protocol. It rises with every change to what ranks send each other.
const PROTOCOL: u32 = 8;
/// A local listener accepts at once unless its process is stopped and its backlog full.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between attempts to pass a descriptor. Nothing announces that there is room again.
const PASS_RETRY: Duration = Duration::from_millis(2);

/// All that a peer needs to connect to a [`Listener`](super::Listener). It grants access to the
/// group's windows, so it should travel only between the ranks.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Handle {
    magic: [u8; 8],
    protocol: U32,
    pub(super) secret: [u8; 16],
    /// The name of the local socket. Other users can list such names, so it differs from the secret.
    name: [u8; 16],
    ip: [u8; 16],
    scope: U32,
    port: U16,
    pub(super) user: U32,
    pub(super) paths: PathAddresses,
}

const _: () = assert!(size_of::<Handle>() <= HANDLE_BYTES);

impl Handle {
    pub(crate) fn new(address: SocketAddr) -> Result<Self> {
        let mut random = [[0; 16]; 2];
        // Reads of up to 256 bytes are never short.
        rustix::rand::getrandom(random.as_mut_bytes(), rustix::rand::GetRandomFlags::empty())
            .during("drawing a secret")?;
        let (ip, scope) = match address {
            SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(address) => (*address.ip(), address.scope_id()),
        };
        let [secret, name] = random;
        let (ip, scope, port) = (ip.octets(), scope.into(), address.port().into());
        let user = rustix::process::geteuid().as_raw().into();
        let (protocol, paths) = (PROTOCOL.into(), PathAddresses::default());
        Ok(Self { magic: MAGIC, protocol, secret, name, ip, scope, port, user, paths })
    }

    /// Returns the handle with the addresses at which its listener takes paths.
    pub(super) fn with_paths(self, paths: PathAddresses) -> Self {
        Self { paths, ..self }
    }

    /// The handle as NCCL carries it.
    pub fn to_bytes(&self) -> [u8; HANDLE_BYTES] {
        let mut bytes = [0; HANDLE_BYTES];
        bytes[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        bytes
    }

    /// Returns the handle as it works from another host, where the local socket cannot be reached. Its user id
    /// is invalid too, because locality is cached for each pair of address and user.
    pub fn as_if_remote(self) -> Self {
        Self { name: [0; 16], user: u32::MAX.into(), ..self }
    }

    /// Reads what [`Handle::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match Self::read_from_prefix(bytes) {
            Ok((handle, _)) if handle.magic == MAGIC && handle.protocol == PROTOCOL => Ok(handle),
            Ok((handle, _)) if handle.magic == MAGIC => Err(Error::Usage(format!(
                "a peer speaks Genever's protocol {} and this rank protocol {PROTOCOL}: \
                 install the same release on every host",
                handle.protocol
            ))),
            _ => Err(Error::Usage(
                "a peer's handle is not Genever's: load the plugin on every rank".to_owned(),
            )),
        }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        let ip: IpAddr = Ipv6Addr::from(self.ip).to_canonical();
        let mut address = SocketAddr::new(ip, self.port.get());
        if let SocketAddr::V6(address) = &mut address {
            address.set_scope_id(self.scope.get());
        }
        address
    }

    /// An abstract socket: it needs no file, and only this network namespace can reach it.
    pub(crate) fn local_address(&self) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0genever-{:032x}", u128::from_le_bytes(self.name)))
    }

    /// Compares in constant time, so that timing does not reveal the secret.
    pub(super) fn has_secret(&self, secret: &[u8]) -> bool {
        secret.ct_eq(&self.secret).into()
    }

    pub(crate) fn hello(&self, purpose: Purpose, from: usize, number: u32) -> Hello {
        Hello { secret: self.secret, purpose, from: (from as u32).into(), number: number.into() }
    }

    /// Connects over the local socket. Fails unless the listener is this user's, on this host.
    pub(crate) fn reach_locally(&self) -> io::Result<Socket> {
        let socket = keep_from_children(|| Socket::new(Domain::UNIX, Type::STREAM, None))?;
        socket.set_write_timeout(Some(LOCAL_TIMEOUT))?;
        socket.connect(&self.local_address()?)?;
        require_same_user(&socket)?;
        Ok(socket)
    }

    /// Connects over the local socket, and sends the greeting. The socket blocks.
    pub(crate) fn greet_locally(&self, hello: Hello) -> io::Result<Socket> {
        let socket = self.reach_locally()?;
        send_greeting(&socket, hello, &mut SendAncillaryBuffer::default())?;
        Ok(socket)
    }

    /// Passes `descriptor` along with a local greeting. The socket does not block.
    ///
    /// All processes of an ordinary user together may have only `ulimit -n` descriptors in flight. Ranks take
    /// theirs at once, so this waits for room: for up to `timeout`, and until their group has a `fault`.
    pub(crate) fn pass(
        &self,
        hello: Hello,
        descriptor: BorrowedFd,
        timeout: Duration,
        fault: &Fault,
    ) -> io::Result<Socket> {
        let (socket, descriptors, start) = (self.reach_locally()?, [descriptor], Instant::now());
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut room);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        loop {
            match send_greeting(&socket, hello, &mut ancillary) {
                Err(Errno::TOOMANYREFS) if start.elapsed() < timeout && fault.check().is_ok() => {
                    std::thread::sleep(PASS_RETRY);
                }
                Err(Errno::TOOMANYREFS) => {
                    return Err(io::Error::other(format!(
                        "this user's processes have had too many descriptors in flight for {:.1?}: \
                         continue any that are stopped, or raise ulimit -n",
                        start.elapsed()
                    )));
                }
                sent => break sent?,
            }
        }
        socket.set_nonblocking(true)?;
        Ok(socket)
    }
}

/// A few bytes on a new socket are sent whole or not at all.
fn send_greeting(
    socket: &Socket,
    hello: Hello,
    ancillary: &mut SendAncillaryBuffer,
) -> Result<(), Errno> {
    let greeting = [IoSlice::new(hello.as_bytes())];
    let send = || rustix::net::sendmsg(socket, &greeting, ancillary, SendFlags::NOSIGNAL);
    rustix::io::retry_on_intr(send).map(drop)
}

impl std::fmt::Debug for Handle {
    /// Leaves the secret out.
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Handle({})", self.address())
    }
}

pub(super) fn require_same_user(socket: &Socket) -> io::Result<()> {
    if !genever_telemetry::is_same_user(socket) {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "the peer runs as another user",
        ));
    }
    Ok(())
}

/// Makes a TCP connection fail once the peer's host has been silent for nearly `timeout`, whether or
/// not anything is being sent. Linux counts in whole seconds, and needs at least two.
pub(crate) fn notice_silence(socket: &Socket, timeout: Duration) {
    let interval = Duration::from_secs((timeout.as_secs() / 10).clamp(1, 3600));
    let user_timeout = timeout.saturating_sub(interval).max(interval);
    // The user timeout overrides the count.
    let probes = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(8);
    let result = socket.set_tcp_keepalive(&probes);
    if let Err(error) = result.and_then(|()| socket.set_tcp_user_timeout(Some(user_timeout))) {
        tracing::info!("a silent host may go unnoticed, since TCP keep-alive failed: {error}");
    }
}

/// What a connection is for, and with it what [`Hello::number`] means.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
pub(crate) enum Purpose {
    /// A child's connection to its parent in the bootstrap tree, or the parent's liveness probe.
    Tree = 1,
    /// Brings the descriptor of a window's segment. The number gives its round and its index in that.
    Window = 2,
    /// Carries queues' operations, or brings shared memory that does. The number is the stream.
    Stream = 3,
    /// Carries two-sided messages. The number is the stream, and `from` how many there are.
    Messages = 4,
    /// Exchanges the addresses of an RDMA connection for queues' operations.
    RdmaQueue = 5,
    /// Exchanges the addresses of an RDMA byte stream.
    RdmaStream = 6,
    /// Exchanges the addresses of an RDMA connection for two-sided messages.
    RdmaMessages = 7,
    /// Brings what a rank tells this one alone at a step of set-up.
    Exchange = 8,
    /// Asks for the queue pairs of a ConnectX that are made on demand.
    QueuePairs = 9,
    /// Shows whether a path works. The listener passes it to the process's monitor of paths.
    Path = 10,
    /// Halts an RDMA connection whose path has failed, or tells of a port that is down.
    RdmaFailover = 11,
    /// Takes the place of an RDMA byte stream.
    StreamOverTcp = 12,
    /// Revokes a window that was passed. The number is its owner's key.
    Revoke = 16,
    /// Revokes a window that was mapped for stores. The number is its owner's key.
    RevokeStores = 17,
    /// Brings the cause of a group's failure where the bootstrap tree cannot.
    Notice = 18,
}

/// The first bytes of every connection.
#[repr(C)]
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
pub(crate) struct Hello {
    pub(super) secret: [u8; 16],
    pub purpose: Purpose,
    pub from: U32,
    pub number: U32,
}

/// A TCP connection that is being opened and greeted without blocking.
pub(crate) struct Dial {
    pub socket: Socket,
    hello: Hello,
    sent: usize,
}

impl Dial {
    /// Without a `route`, the connection goes to the handle's own address, as the routing table leads it.
    pub fn start(handle: &Handle, route: Option<&Route>, hello: Hello) -> io::Result<Self> {
        let address = match route {
            Some(route) => SocketAddr::new(route.destination, handle.paths.port()),
            None => with_local_scope(handle.address()),
        };
        let domain = Domain::for_address(address);
        let socket = keep_from_children(|| Socket::new(domain, Type::STREAM.nonblocking(), None))?;
        socket.set_tcp_nodelay(true)?;
        route.map_or(Ok(()), |route| route.bind(&socket))?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(Errno::INPROGRESS.raw_os_error()) => {
                Err(error)
            }
            _ => Ok(Self { socket, hello, sent: 0 }),
        }
    }

    /// Returns true once the greeting is sent, so that the socket can be used.
    pub fn poll(&mut self) -> io::Result<bool> {
        let rest = &self.hello.as_bytes()[self.sent..];
        if !rest.is_empty() {
            self.sent += send_some(&self.socket, &[IoSlice::new(rest)])?;
        }
        Ok(self.sent == size_of::<Hello>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_survive_the_trip() {
        for address in ["127.0.0.1:9", "[::1]:65535", "[fe80::1%3]:80"] {
            let address = address.parse().unwrap();
            let bytes = Handle::new(address).unwrap().to_bytes();
            assert_eq!(Handle::from_bytes(&bytes).unwrap().address(), address);
        }
    }

    #[test]
    fn another_protocol_is_refused_by_number() {
        let mut bytes = Handle::new("127.0.0.1:9".parse().unwrap()).unwrap().to_bytes();
        bytes[8] = 77;
        assert!(
            Handle::from_bytes(&bytes)
                .unwrap_err()
                .to_string()
                .contains(&format!("protocol 77 and this rank protocol {PROTOCOL}"))
        );
        assert!(Handle::from_bytes(&[0; 128]).unwrap_err().to_string().contains("not Genever's"));
    }
}

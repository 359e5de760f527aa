//! Accepting connections, and turning away those that do not know the secret.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use socket2::{Domain, SockAddr, Socket, Type};
use zerocopy::TryFromBytes;

use super::fork::keep_from_children;
use super::handle::{Handle, Hello, require_same_user};
use crate::device::Device;
use crate::error::{During, Error, Result};
use crate::verbs::Port;

/// The most connections that have not greeted yet. Beyond it the oldest is closed; a real peer
/// greets as it connects.
const MAX_STRANGERS: usize = 256;
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 16_384;

/// Listens on one interface, and on a socket that only this host can reach.
pub struct Listener {
    handle: Handle,
    port: Option<Port>,
    tcp: Socket,
    local: Socket,
    strangers: VecDeque<Stranger>,
}

/// A non-blocking connection that has proved that it holds the handle.
pub(crate) struct Arrival {
    pub hello: Hello,
    pub socket: Socket,
    /// What a local peer passed with its greeting.
    pub descriptor: Option<OwnedFd>,
}

struct Stranger {
    socket: Socket,
    greeting: [u8; size_of::<Hello>()],
    received: usize,
    descriptor: Option<OwnedFd>,
}

impl Listener {
    /// Starts to listen on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let listen = |domain, address: &SockAddr| -> io::Result<Socket> {
            let socket =
                keep_from_children(|| Socket::new(domain, Type::STREAM.nonblocking(), None))?;
            socket.bind(address)?;
            socket.listen(BACKLOG)?;
            Ok(socket)
        };
        let what = format!("listening on {} ({})", device.name, device.address.ip());
        let tcp =
            listen(Domain::for_address(device.address), &device.address.into()).during(&what)?;
        // Accepted connections inherit this.
        tcp.set_tcp_nodelay(true).during(&what)?;
        let bound = tcp.local_addr().during(&what)?.as_socket();
        let handle =
            Handle::new(bound.ok_or_else(|| Error::Internal(format!("{what} gave no address")))?)?;
        let local = handle.local_address().and_then(|address| listen(Domain::UNIX, &address));
        Ok(Self {
            handle,
            port: device.port.clone(),
            tcp,
            local: local.during("listening on a local socket")?,
            strangers: VecDeque::new(),
        })
    }

    /// What peers need to connect.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The RDMA port of the listener's device.
    pub(crate) fn port(&self) -> Option<&Port> {
        self.port.as_ref()
    }

    /// The sockets whose readability means that [`Listener::poll`] has work.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = &Socket> {
        [&self.tcp, &self.local]
            .into_iter()
            .chain(self.strangers.iter().map(|stranger| &stranger.socket))
    }

    /// The connections that have finished their greeting since the last call. Never blocks.
    pub(crate) fn poll(&mut self) -> Result<Vec<Arrival>> {
        let mut arrivals = Vec::new();
        for stranger in std::mem::take(&mut self.strangers) {
            self.hear(stranger, &mut arrivals);
        }
        for is_local in [false, true] {
            for _ in 0..MAX_STRANGERS / 2 {
                let socket = match accept(if is_local { &self.local } else { &self.tcp }) {
                    Ok(Some(socket)) => socket,
                    Ok(None) => break,
                    // Strangers must not use up the descriptors that a peer needs.
                    Err(_) if self.strangers.pop_front().is_some() => continue,
                    Err(_) if !arrivals.is_empty() => break,
                    Err(error) => return Err(error),
                };
                if !is_local || require_same_user(&socket).is_ok() {
                    let greeting = [0; size_of::<Hello>()];
                    self.hear(
                        Stranger { socket, greeting, received: 0, descriptor: None },
                        &mut arrivals,
                    );
                }
            }
        }
        Ok(arrivals)
    }

    fn hear(&mut self, mut stranger: Stranger, arrivals: &mut Vec<Arrival>) {
        match stranger.read() {
            Ok(false) => {
                if self.strangers.len() == MAX_STRANGERS {
                    self.strangers.pop_front();
                }
                self.strangers.push_back(stranger);
            }
            Ok(true) if knows(&self.handle.secret, &stranger.greeting) => {
                let Stranger { socket, descriptor, greeting, .. } = stranger;
                arrivals.extend(Hello::try_read_from_bytes(&greeting).map(|hello| Arrival {
                    hello,
                    socket,
                    descriptor,
                }));
            }
            Ok(true) | Err(_) => {}
        }
    }
}

fn accept(listener: &Socket) -> Result<Option<Socket>> {
    let flags = rustix::net::SocketFlags::CLOEXEC | rustix::net::SocketFlags::NONBLOCK;
    // Without a free descriptor, accepting fails even if nobody is there.
    let has_caller = || {
        let (mut ready, now) = ([PollFd::new(listener, PollFlags::IN)], Timespec::default());
        rustix::event::poll(&mut ready, Some(&now)) == Ok(1)
    };
    let is_full = |error: &io::Error| {
        matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
    };
    match keep_from_children(|| Ok(rustix::net::accept_with(listener, flags)?.into())) {
        Ok(socket) => Ok(Some(socket)),
        Err(error) if is_full(&error) && has_caller() => Err(error).during("accepting a peer"),
        // No connection, or one that failed before it was accepted.
        Err(_) => Ok(None),
    }
}

/// Compares in a time that does not depend on where the difference is.
fn knows(secret: &[u8; 16], greeting: &[u8]) -> bool {
    secret
        .iter()
        .zip(greeting)
        .fold(0, |difference, (a, b)| std::hint::black_box(difference | (a ^ b)))
        == 0
}

impl Stranger {
    /// Whether the greeting is whole. Reads nothing beyond it.
    fn read(&mut self) -> io::Result<bool> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut room);
        let mut rest = [IoSliceMut::new(&mut self.greeting[self.received..])];
        match rustix::net::recvmsg(&self.socket, &mut rest, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        {
            Ok(message) if message.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(message) => self.received += message.bytes,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptor = descriptors.last();
            }
        }
        Ok(self.received == self.greeting.len())
    }
}

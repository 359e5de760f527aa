//! Accepting connections, and turning away those that do not know the secret.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use socket2::{Domain, SockAddr, Socket, Type};
use zerocopy::TryFromBytes;

use super::handle::{Handle, Hello, Purpose, require_same_user};
use super::paths::{Monitor, listen_on_paths};
use crate::error::{During, Error, Result};
use crate::runtime::{Subscription, is_forked, keep_from_children};
use crate::topology::{Device, Port};

/// The most connections that have not greeted yet. Beyond it the oldest is closed; a real peer
/// greets as it connects.
const MAX_PENDING: usize = 256;
/// Linux lowers this to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 16_384;

/// Listens on one interface, on those of its further paths, and on a socket that only this host can reach.
pub struct Listener {
    handle: Handle,
    port: Option<Port>,
    /// The socket at the handle's own address, and then those of the paths.
    tcp: Vec<Socket>,
    monitor: Option<Arc<Monitor>>,
    local: Socket,
    pending: VecDeque<PendingAccept>,
    subscription: Option<Subscription>,
}

/// A non-blocking connection that has proved that it holds the handle.
pub(crate) struct Accepted {
    pub hello: Hello,
    pub socket: Socket,
    /// What a local peer passed with its greeting.
    pub descriptor: Option<OwnedFd>,
}

/// A connection that has not finished its greeting.
struct PendingAccept {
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
        let (addresses, on_paths) =
            listen_on_paths(&device.interfaces, device.address.ip()).during(&what)?;
        let monitor = (!on_paths.is_empty()).then(|| Monitor::shared(&device.interfaces));
        Ok(Self {
            handle: handle.with_paths(addresses),
            port: device.port.clone(),
            tcp: std::iter::once(tcp).chain(on_paths).collect(),
            monitor: monitor.transpose()?,
            local: local.during("listening on a local socket")?,
            pending: VecDeque::new(),
            subscription: None,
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

    /// Reports to `subscription` whenever [`Listener::poll`] has work.
    pub(crate) fn subscribe(&mut self, subscription: Subscription) -> Result<()> {
        self.subscription = Some(subscription.clone());
        self.sockets().try_for_each(|socket| subscription.add(socket))
    }

    /// Ends the reports that [`Listener::subscribe`] has begun.
    pub(crate) fn unsubscribe_all(&mut self) {
        self.sockets().for_each(|socket| self.unsubscribe(socket));
        self.subscription = None;
    }

    fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.tcp.iter().chain([&self.local]).chain(self.pending.iter().map(|it| &it.socket))
    }

    fn unsubscribe(&self, socket: &Socket) {
        if let Some(subscription) = &self.subscription {
            subscription.remove(socket);
        }
    }

    /// Closes the oldest connection that has not greeted. Returns false if there is none.
    fn evict(&mut self) -> bool {
        let Some(oldest) = self.pending.pop_front() else { return false };
        self.unsubscribe(&oldest.socket);
        true
    }

    /// Returns the connections that have finished their greeting since the last call. Never blocks.
    pub(crate) fn poll(&mut self) -> Result<Vec<Accepted>> {
        let handle = self.handle;
        self.poll_for(&|secret| handle.has_secret(secret))
    }

    /// As [`Listener::poll`], for the callers whose secret `admits` accepts.
    pub(super) fn poll_for(&mut self, admits: &dyn Fn(&[u8]) -> bool) -> Result<Vec<Accepted>> {
        let mut arrivals = Vec::new();
        for pending in std::mem::take(&mut self.pending) {
            self.read_greeting(pending, admits, &mut arrivals)?;
        }
        for index in 0..=self.tcp.len() {
            let is_local = index == self.tcp.len();
            for _ in 0..MAX_PENDING / 2 {
                let socket = match accept(self.tcp.get(index).unwrap_or(&self.local)) {
                    Ok(Some(socket)) => socket,
                    Ok(None) => break,
                    // Connections that never greet must not use up the descriptors that a peer needs.
                    Err(_) if self.evict() => continue,
                    Err(_) if !arrivals.is_empty() => break,
                    Err(error) => return Err(error),
                };
                if !is_local || require_same_user(&socket).is_ok() {
                    let greeting = [0; size_of::<Hello>()];
                    self.read_greeting(
                        PendingAccept { socket, greeting, received: 0, descriptor: None },
                        admits,
                        &mut arrivals,
                    )?;
                }
            }
        }
        Ok(arrivals)
    }

    fn read_greeting(
        &mut self,
        mut pending: PendingAccept,
        admits: &dyn Fn(&[u8]) -> bool,
        arrivals: &mut Vec<Accepted>,
    ) -> Result<()> {
        let is_whole = pending.read();
        if matches!(is_whole, Ok(false)) {
            if self.pending.len() == MAX_PENDING {
                self.evict();
            }
            if let Some(subscription) = &self.subscription {
                subscription.add(&pending.socket)?;
            }
            self.pending.push_back(pending);
            return Ok(());
        }
        let PendingAccept { socket, descriptor, greeting, .. } = pending;
        self.unsubscribe(&socket);
        if is_whole.is_ok()
            && admits(&greeting[..self.handle.secret.len()])
            && let Ok(hello) = Hello::try_read_from_bytes(&greeting)
        {
            match &self.monitor {
                Some(monitor) if hello.purpose == Purpose::Path => monitor.hold(socket),
                _ => arrivals.push(Accepted { hello, socket, descriptor }),
            }
        }
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A forked child shares its parent's epoll instance, and must leave it alone.
        if !is_forked() {
            self.unsubscribe_all();
        }
    }
}

fn accept(listener: &Socket) -> Result<Option<Socket>> {
    let flags = rustix::net::SocketFlags::CLOEXEC | rustix::net::SocketFlags::NONBLOCK;
    // Without a free descriptor, `accept` fails even if no connection waits.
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

impl PendingAccept {
    /// Reads more of the greeting and nothing beyond it. Returns true once it is whole.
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

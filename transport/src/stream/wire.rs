//! Byte streams that never block.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::Socket;

use crate::rendezvous::Dial;

/// A reliable, ordered, full-duplex byte stream. Moving no bytes means "not now"; its end is an error.
pub(super) trait Wire: Send {
    /// The socket whose events concern the wire.
    fn socket(&self) -> Option<BorrowedFd<'_>>;

    /// Whether the wire is connected. Only then may it be used.
    fn is_ready(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// `signalled` is set whenever the socket has an event. The wire clears it when it has dealt with all.
    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize>;

    /// Whether dropping the wire now would lose bytes that it has taken.
    fn holds_bytes(&mut self) -> bool {
        false
    }
}

/// Sends what the socket takes now. A closed peer is an error, never a signal.
pub(crate) fn send_some(socket: &Socket, parts: &[IoSlice]) -> io::Result<usize> {
    match rustix::net::sendmsg(
        socket,
        parts,
        &mut SendAncillaryBuffer::default(),
        SendFlags::NOSIGNAL,
    ) {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        result => Ok(result?),
    }
}

/// Receives what the socket has now into `room`, which is not empty.
pub(crate) fn receive_some(socket: &Socket, room: &mut [u8]) -> io::Result<usize> {
    match rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut *room, RecvFlags::empty())) {
        Ok((0, _)) => {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"))
        }
        Ok((received, _)) => Ok(received),
        Err(Errno::AGAIN) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

fn receive_if_signalled(
    socket: &Socket,
    room: &mut [u8],
    signalled: &mut bool,
) -> io::Result<usize> {
    let received = if *signalled { receive_some(socket, room)? } else { 0 };
    *signalled = received > 0;
    Ok(received)
}

/// An accepted TCP connection.
impl Wire for Socket {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        send_some(self, &[IoSlice::new(bytes)])
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize> {
        receive_if_signalled(self, room, signalled)
    }
}

/// A TCP connection that this rank opened.
impl Wire for Dial {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn is_ready(&mut self) -> io::Result<bool> {
        self.poll()
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Wire::send(&mut self.socket, bytes)
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize> {
        receive_if_signalled(&self.socket, room, signalled)
    }
}

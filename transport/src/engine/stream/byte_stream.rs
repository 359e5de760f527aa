//! The interface of a byte stream. The engine's stream protocol can carry every operation over one.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use crate::socket::ReconnectingSocket;

/// A reliable, ordered, full-duplex byte stream. Moving no bytes means "not now"; its end is an error.
pub(super) trait ByteStream: Send {
    /// The socket whose events concern the stream, if it keeps the same one for its whole life.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The stream as a TCP connection, which can break and reconnect.
    fn reconnecting(&mut self) -> Option<&mut ReconnectingSocket> {
        None
    }

    /// Returns true once the stream is connected. Only then may it be used.
    fn is_ready(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// As [`ByteStream::send`], for the concatenation of `parts`. The first is not empty.
    fn send_parts(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.send(&parts[0])
    }

    /// `signalled` is set whenever the socket has an event. The stream clears it when it has dealt with all.
    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize>;

    /// Whether dropping the stream now would lose bytes that it has taken.
    fn holds_bytes(&mut self) -> bool {
        false
    }
}

/// A TCP connection. It moves no bytes while it is down, and its end is no error.
impl ByteStream for ReconnectingSocket {
    fn reconnecting(&mut self) -> Option<&mut ReconnectingSocket> {
        Some(self)
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(&[IoSlice::new(bytes)])
    }

    fn send_parts(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.send(parts)
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize> {
        let received = if *signalled { self.receive(room)? } else { 0 };
        *signalled = received > 0;
        Ok(received)
    }
}

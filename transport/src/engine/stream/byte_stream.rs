//! The interface of a byte stream. The engine's stream protocol can carry every operation over one.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use super::legs::Leg;
use crate::error::Result;
use crate::runtime::Subscription;
use crate::socket::{ReconnectingSocket, ResumeToken};

/// A reliable, ordered, full-duplex byte stream. Moving no bytes means "not now". Unless the stream can resume, its
/// end is an error.
pub(super) trait ByteStream: Send {
    /// The socket whose events concern the stream, if it keeps the same one for its whole life.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Has the stream's events reported to `subscription`.
    fn subscribe(&mut self, subscription: &Subscription) -> Result<()> {
        self.socket().map_or(Ok(()), |socket| subscription.add(socket))
    }

    /// The stream as a TCP connection, which can break and reconnect.
    fn reconnecting(&mut self) -> Option<&mut ReconnectingSocket> {
        None
    }

    /// At the target of a stream that has legs: those that the initiator has made, and not used yet.
    fn offered_legs(&mut self) -> Option<&mut Vec<Leg>> {
        None
    }

    /// Returns true if bytes move only after [`ByteStream::resume`]. `is_needed` tells whether this end waits for
    /// the other.
    fn is_down(&mut self, _is_needed: &dyn Fn() -> bool) -> io::Result<bool> {
        Ok(false)
    }

    /// Takes a step toward going on. Once the ends have exchanged their tokens, this returns the peer's.
    fn resume(&mut self, _mine: &ResumeToken, _is_needed: bool) -> io::Result<Option<ResumeToken>> {
        Ok(None)
    }

    /// Ends the connection of a stream that can resume.
    fn hang_up(&mut self) {}

    /// Returns true if there is neither a connection nor an attempt at one.
    fn is_idle(&self) -> bool {
        false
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
    fn subscribe(&mut self, subscription: &Subscription) -> Result<()> {
        self.subscribe_with_timer(subscription.clone())
    }

    fn reconnecting(&mut self) -> Option<&mut ReconnectingSocket> {
        Some(self)
    }

    fn is_down(&mut self, _: &dyn Fn() -> bool) -> io::Result<bool> {
        Ok(!self.is_open())
    }

    fn resume(&mut self, mine: &ResumeToken, is_needed: bool) -> io::Result<Option<ResumeToken>> {
        if is_needed || !self.is_idle() { self.reconnect(mine) } else { Ok(None) }
    }

    fn hang_up(&mut self) {
        self.close();
    }

    fn is_idle(&self) -> bool {
        self.is_idle()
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

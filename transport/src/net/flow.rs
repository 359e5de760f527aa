//! One stream of a connection, which outlives the TCP connections that carry it.
//!
//! Bytes go one way, and the receiver's counts of them go the other. After a break the receiver's note
//! holds its count, and the sender goes on from there. The sender's note says where it listens: a
//! receiver whose line is down knocks there, to tell a sender that is slow from one that is gone.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::splice::Splicers;
use crate::rendezvous::{Handle, Purpose};
use crate::stream::{Callee, Line, Note};

/// The most bytes of short messages that a sender keeps. A receiver's kernel takes as many unasked,
/// so a sender that closes need not wait for a slow one.
pub(super) const COPIED_BYTES: usize = 64 << 10;
/// Room beyond that, for the sizes of the messages that are not copied.
pub(super) const SPARE_BYTES: usize = 256;
/// The count of a receiver that is closing has this bit.
const CLOSING: u64 = 1 << 63;
/// Half of the shortest time for which Linux delays an ACK.
const QUIET_RENEWAL: Duration = Duration::from_millis(20);

pub(super) struct Flow {
    pub line: Line,
    stream: usize,
    /// Where the sender listens.
    sender: Option<Handle>,
    /// Only a sender has one.
    pub backlog: Option<Backlog>,
    /// The receiver's count.
    received: u64,
    /// Whether the receiver has said that it is closing.
    is_over: bool,
    /// As much of the next count as the sender has read.
    count: arrayvec::ArrayVec<u8, 8>,
    /// When the receiver last asked its kernel to delay ACKs.
    quieted: Option<Instant>,
}

impl Flow {
    pub fn outgoing(line: Line, stream: usize, listener: Handle) -> Self {
        let backlog = Backlog::new(if stream == 0 { COPIED_BYTES + SPARE_BYTES } else { 0 });
        let mut flow = Self::incoming(line, stream);
        (flow.sender, flow.backlog) = (Some(listener), Some(backlog));
        flow
    }

    pub fn incoming(line: Line, stream: usize) -> Self {
        Self {
            line,
            stream,
            sender: None,
            backlog: None,
            received: 0,
            is_over: false,
            count: Default::default(),
            quieted: None,
        }
    }

    pub fn sender(&self) -> Option<Handle> {
        self.sender
    }

    /// Takes a step toward an open line. `release` gets the requests of pieces that have arrived.
    pub fn mend(&mut self, release: &dyn Fn(usize)) -> io::Result<()> {
        if self.line.is_open() || self.is_over {
            return Ok(());
        }
        let mut mine: Note = [0; _];
        match self.sender.filter(|_| self.backlog.is_some()) {
            Some(listener) => mine = listener.to_bytes(),
            None => mine[..8].copy_from_slice(&self.received.to_le_bytes()),
        }
        let Some(theirs) = self.line.mend(&mine)? else { return Ok(()) };
        if let Some(backlog) = &mut self.backlog {
            let position = u64::from_le_bytes(std::array::from_fn(|at| theirs[at]));
            self.count.clear();
            backlog.sent = position;
            return backlog.acknowledge(position, release).then_some(()).ok_or_else(miscounted);
        }
        let handle = Handle::from_bytes(&theirs).map_err(io::Error::other)?;
        let number = self.stream as u8;
        self.line.knock_at(Callee { handle, purpose: Purpose::Messages, from: 0, number });
        self.sender = Some(handle);
        Ok(())
    }

    /// Makes one attempt at what has not been sent. Returns whether bytes moved.
    pub fn send(&mut self, splicers: Option<&Splicers>) -> io::Result<bool> {
        let Some(backlog) = &mut self.backlog else { return Ok(false) };
        if self.is_over && backlog.acknowledged < backlog.end {
            return Err(io::Error::other("the peer closed the connection"));
        }
        if backlog.sent == backlog.end {
            return Ok(false);
        }
        let runs = backlog.unsent();
        let sent = match splicers {
            Some(splicers) => self.line.send_with(|socket| {
                // SAFETY: lent bytes stay as they are until they are acknowledged, or the flow is dropped.
                unsafe { splicers.send(socket, &runs, |run| backlog.is_lent(run)) }
            })?,
            None => self.line.send(&runs)?,
        };
        drop(runs);
        backlog.sent += sent as u64;
        Ok(sent > 0)
    }

    /// Reads the receiver's counts, which is also how a sender learns of a break. Returns whether there
    /// were any.
    pub fn hear(&mut self, release: &dyn Fn(usize)) -> io::Result<bool> {
        let Some(backlog) = &mut self.backlog else { return Ok(false) };
        let mut bytes = [0; 512];
        let received = self.line.receive(&mut bytes)?;
        for &byte in &bytes[..received] {
            self.count.push(byte);
            if self.count.is_full() {
                let count = self.count.take().into_inner().map_or(0, u64::from_le_bytes);
                let position = count & !CLOSING;
                if position > backlog.sent || !backlog.acknowledge(position, release) {
                    return Err(miscounted());
                }
                self.is_over |= count & CLOSING != 0;
            }
        }
        Ok(received > 0)
    }

    /// Whether a sender has work that only time can help with: a line to mend, or bytes to send.
    pub fn is_behind(&self) -> bool {
        let has_unsent = self.backlog.as_ref().is_some_and(|it| it.sent < it.end);
        !self.is_over && (has_unsent || !self.line.is_open())
    }

    /// Whether the receiver's host lacks anything, which closing the socket might then lose.
    pub fn is_undelivered(&self) -> bool {
        let Some(backlog) = self.backlog.as_ref().filter(|it| it.acknowledged < it.end) else {
            return false;
        };
        let Some(socket) = self.line.socket().filter(|_| self.line.is_open()) else { return true };
        let mut in_flight: libc::c_int = 0;
        // SAFETY: the request writes one `int`. If it fails, nothing is known to be in flight.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut in_flight) };
        backlog.sent < backlog.end || in_flight > 0
    }

    /// Call this ahead of a message. On a connection that carries data one way, Linux sends an ACK for
    /// each short segment, inside the `recv` that the application is waiting for. With this it answers
    /// every second one, until a delayed ACK falls due.
    pub fn expect(&mut self) {
        let now = Instant::now();
        if self.quieted.is_none_or(|at| now - at > QUIET_RENEWAL) {
            self.quieted = Some(now);
            // A failure only costs speed.
            self.line.socket().map(|socket| socket.set_tcp_quickack(false));
        }
    }

    /// Receives what has come into `room`, which is not empty.
    pub fn receive(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let received = self.line.receive(room)?;
        self.received += received as u64;
        self.mend(&|_| {})?;
        Ok(received)
    }

    /// Tells the sender the count.
    pub fn acknowledge(&mut self) -> io::Result<()> {
        self.line.send_whole(&self.received.to_le_bytes())
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        match (&self.backlog, self.line.socket()) {
            // Without this the sender would dial again, and be refused.
            (None, _) => _ = self.line.send_whole(&(self.received | CLOSING).to_le_bytes()),
            // After an orderly close the kernel would go on sending from buffers that are no longer ours.
            (Some(backlog), Some(socket)) if backlog.has_lent_pieces() => {
                _ = socket.set_linger(Some(Duration::ZERO));
            }
            _ => {}
        }
    }
}

fn miscounted() -> io::Error {
    io::Error::other("the peer counts bytes that make no sense")
}

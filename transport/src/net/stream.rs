//! One stream of a connection, which outlives the TCP connections that carry it.
//!
//! Bytes go one way, and the receiver's counts of them go the other. After a break the receiver's resume
//! token holds its count, and the sender goes on from there. The sender's token says where it listens. A
//! receiver whose connection is down probes that listener, to tell a slow sender from one that is gone.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use super::replay::ReplayBuffer;
use super::splice::Splicers;
use crate::socket::{DialTarget, Handle, Purpose, ReconnectingSocket, ResumeToken};

/// The most bytes of short messages that a sender keeps. The receiver's socket buffer holds as many,
/// so a sender that closes need not wait for a slow one.
pub(super) const COPIED_BYTES: usize = 64 << 10;
/// Room beyond that, for the sizes of the messages that are not copied.
pub(super) const SPARE_BYTES: usize = 256;
/// The count of a receiver that is closing has this bit.
const CLOSING: u64 = 1 << 63;
/// Half of the shortest time for which Linux delays an ACK.
const QUIET_RENEWAL: Duration = Duration::from_millis(20);
/// A receiver that has a piece for a stream probes the sender if the stream has not connected after this long.
const FIRST_PROBE: Duration = Duration::from_secs(1);

pub(super) struct Stream {
    pub socket: ReconnectingSocket,
    index: usize,
    /// Where the sender listens.
    sender: Option<Handle>,
    /// The bytes that may have to be sent again. Only a sender has them.
    pub replay: Option<ReplayBuffer>,
    /// The receiver's count.
    received: u64,
    /// Whether the receiver has said that it is closing.
    is_over: bool,
    /// As much of the next count as the sender has read.
    count: arrayvec::ArrayVec<u8, 8>,
    /// When the receiver last asked Linux to delay ACKs.
    quieted: Option<Instant>,
}

impl Stream {
    pub fn outgoing(socket: ReconnectingSocket, index: usize, listener: Handle) -> Self {
        let replay = ReplayBuffer::new(if index == 0 { COPIED_BYTES + SPARE_BYTES } else { 0 });
        let mut stream = Self::incoming(socket, index);
        (stream.sender, stream.replay) = (Some(listener), Some(replay));
        stream
    }

    pub fn incoming(socket: ReconnectingSocket, index: usize) -> Self {
        Self {
            socket,
            index,
            sender: None,
            replay: None,
            received: 0,
            is_over: false,
            count: Default::default(),
            quieted: None,
        }
    }

    pub fn sender(&self) -> Option<Handle> {
        self.sender
    }

    /// Prepares a receiver's stream that connects only with its first piece. Its sender listens at `sender`.
    pub fn expect(&mut self, sender: Handle) {
        self.socket.delay_first_probe(FIRST_PROBE);
        self.set_sender(sender);
    }

    fn set_sender(&mut self, handle: Handle) {
        let number = self.index as u8;
        self.socket.probe_at(DialTarget { handle, purpose: Purpose::Messages, from: 0, number });
        self.sender = Some(handle);
    }

    /// Whether this is a sender's stream for pieces that has had none, and so needs no connection.
    fn is_unused(&self) -> bool {
        self.index > 0 && self.replay.as_ref().is_some_and(|replay| replay.end == 0)
    }

    /// Takes a step toward an open connection. `release` gets the requests of pieces that have arrived.
    pub fn reconnect(&mut self, release: &dyn Fn(usize)) -> io::Result<()> {
        if self.socket.is_open() || self.is_over || self.is_unused() {
            return Ok(());
        }
        let mut mine: ResumeToken = [0; _];
        match self.sender.filter(|_| self.replay.is_some()) {
            Some(listener) => mine = listener.to_bytes(),
            None => mine[..8].copy_from_slice(&self.received.to_le_bytes()),
        }
        let Some(theirs) = self.socket.reconnect(&mine)? else { return Ok(()) };
        if let Some(replay) = &mut self.replay {
            let position = u64::from_le_bytes(std::array::from_fn(|at| theirs[at]));
            self.count.clear();
            replay.sent = position;
            return replay.acknowledge(position, release).then_some(()).ok_or_else(miscounted);
        }
        self.set_sender(Handle::from_bytes(&theirs).map_err(io::Error::other)?);
        Ok(())
    }

    /// Makes one attempt at what has not been sent. Returns whether bytes moved.
    pub fn send(&mut self, splicers: Option<&Splicers>) -> io::Result<bool> {
        let Some(replay) = &mut self.replay else { return Ok(false) };
        if self.is_over && replay.acknowledged < replay.end {
            return Err(io::Error::other("the peer closed the connection"));
        }
        if replay.sent == replay.end {
            return Ok(false);
        }
        let runs = replay.unsent();
        let sent = match splicers {
            Some(splicers) => self.socket.send_with(|socket| {
                // SAFETY: lent bytes stay as they are until they are acknowledged, or the stream is dropped.
                unsafe { splicers.send(socket, &runs, |run| replay.is_lent(run)) }
            })?,
            None => self.socket.send(&runs)?,
        };
        drop(runs);
        replay.sent += sent as u64;
        Ok(sent > 0)
    }

    /// Reads the receiver's counts, which is also how a sender learns of a break. Returns whether there
    /// were any.
    pub fn read_acks(&mut self, release: &dyn Fn(usize)) -> io::Result<bool> {
        let Some(replay) = &mut self.replay else { return Ok(false) };
        let mut bytes = [0; 512];
        let received = self.socket.receive(&mut bytes)?;
        for &byte in &bytes[..received] {
            self.count.push(byte);
            if self.count.is_full() {
                let count = self.count.take().into_inner().map_or(0, u64::from_le_bytes);
                let position = count & !CLOSING;
                if position > replay.sent || !replay.acknowledge(position, release) {
                    return Err(miscounted());
                }
                self.is_over |= count & CLOSING != 0;
            }
        }
        Ok(received > 0)
    }

    /// Whether a sender has work that only time can help with: a reconnection, or bytes to send.
    pub fn is_behind(&self) -> bool {
        let has_unsent = self.replay.as_ref().is_some_and(|it| it.sent < it.end);
        !self.is_over && (has_unsent || !self.socket.is_open() && !self.is_unused())
    }

    /// Whether the receiver's host lacks anything, which closing the socket might then lose.
    pub fn is_undelivered(&self) -> bool {
        let Some(replay) = self.replay.as_ref().filter(|it| it.acknowledged < it.end) else {
            return false;
        };
        let Some(socket) = self.socket.socket().filter(|_| self.socket.is_open()) else {
            return true;
        };
        let mut in_flight: libc::c_int = 0;
        // SAFETY: the request writes one `int`. If it fails, nothing is known to be in flight.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut in_flight) };
        replay.sent < replay.end || in_flight > 0
    }

    /// Call this ahead of a message. On a connection that carries data one way, Linux sends an ACK for
    /// each short segment, inside the `recv` that the application is waiting for. With this it answers
    /// every second one, until a delayed ACK falls due.
    pub fn delay_acks(&mut self) {
        let now = Instant::now();
        if self.quieted.is_none_or(|at| now - at > QUIET_RENEWAL) {
            self.quieted = Some(now);
            // A failure only costs speed.
            self.socket.socket().map(|socket| socket.set_tcp_quickack(false));
        }
    }

    /// Receives what has come into `room`, which is not empty.
    pub fn receive(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let received = self.socket.receive(room)?;
        self.received += received as u64;
        self.reconnect(&|_| {})?;
        Ok(received)
    }

    /// Tells the sender the count.
    pub fn acknowledge(&mut self) -> io::Result<()> {
        self.socket.send_whole(&self.received.to_le_bytes())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        match (&self.replay, self.socket.socket()) {
            // Without this the sender would dial again, and be refused.
            (None, _) => _ = self.socket.send_whole(&(self.received | CLOSING).to_le_bytes()),
            // After an orderly close Linux would go on sending from buffers that are no longer ours.
            (Some(replay), Some(socket)) if replay.has_lent_pieces() => {
                _ = socket.set_linger(Some(Duration::ZERO));
            }
            _ => {}
        }
    }
}

fn miscounted() -> io::Error {
    io::Error::other("the peer counts bytes that make no sense")
}

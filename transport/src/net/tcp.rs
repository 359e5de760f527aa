//! Messages over TCP.
//!
//! Stream 0 belongs to the calling thread and carries each message's size and first piece, so a short
//! message costs one system call on each side and no hand-over. A long one is cut into equal pieces,
//! and stripe threads carry the others on the other streams. Each of those connects with its first piece.
//!
//! A sender must be able to send again what a broken connection has lost. It keeps a copy of a short
//! message, which is done once the socket has it. Any other stays in its buffer, and is done when the
//! receiver has acknowledged it.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::MAX_REQUESTS;

use super::MAX_MESSAGE_BYTES;
use super::reconnect::Reconnect;
use super::replay::Piece;
use super::shared::{Direction, Shared};
use super::stream::{COPIED_BYTES, SPARE_BYTES, Stream};
use super::stripes::{SharedStream, StripeThreads};
use crate::error::{Error, Result};
use crate::runtime::{CONTROL, TaskHandle};
use crate::socket::ListenerSlot;

const HEADER_BYTES: usize = 4;
/// In a header, beside the size: the sender wants to hear when the message has arrived.
const ACKNOWLEDGE: u32 = 1 << 31;
/// The longest message that a sender copies.
const SHORT_BYTES: usize = 16 << 10;
/// A shorter piece would cost more to hand to a stripe thread than to send.
const MIN_PIECE_BYTES: usize = 16 << 10;
/// A receiver reads this far ahead, to get a size and a short message in one call.
const LOOKAHEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, Default)]
struct Request {
    in_use: bool,
    address: u64,
    /// The buffer's length until a receive knows its message's.
    size: usize,
    /// Bytes of stream 0 that have been moved, the header included. For a send it only shows progress.
    moved: usize,
    header: [u8; HEADER_BYTES],
    /// Where a send's part of stream 0 ends.
    end: u64,
    /// Whether stream 0 has done its part.
    finished: bool,
}

pub(super) struct Messages {
    threads: Arc<StripeThreads>,
    /// Reconnects the streams while the application makes no call.
    reconnect: TaskHandle,
    /// By stream.
    streams: Vec<Arc<SharedStream>>,
    shared: Arc<Shared>,
    requests: [Request; MAX_REQUESTS],
    /// No request from this id on has been in use.
    used: usize,
    /// Requests whose part on stream 0 is not finished, oldest first.
    order: VecDeque<usize>,
    lookahead: Lookahead,
    /// Where the last message ends that asked to be acknowledged.
    asked: u64,
}

impl Messages {
    pub fn new(
        threads: Arc<StripeThreads>,
        direction: Direction,
        peer: String,
        listener: ListenerSlot,
        streams: Vec<Stream>,
    ) -> Result<Self> {
        let reconnect = TaskHandle::new(CONTROL, Arc::default(), tracing::Span::none())?;
        let shared = Arc::new(Shared::new(direction, peer, reconnect.waker()));
        let streams: Vec<_> = streams.into_iter().map(SharedStream::new).map(Arc::new).collect();
        reconnect.start(Reconnect::new(listener, &streams, &shared)?);
        let messages = Self {
            threads,
            reconnect,
            streams,
            shared,
            requests: Default::default(),
            order: VecDeque::with_capacity(MAX_REQUESTS),
            lookahead: Lookahead { bytes: vec![0; LOOKAHEAD_BYTES], unread: 0..0 },
            asked: 0,
            used: 0,
        };
        for (index, stream) in messages.streams.iter().enumerate().skip(1) {
            messages.threads.attach(index, stream, &messages.shared)?;
        }
        Ok(messages)
    }

    pub fn direction(&self) -> Direction {
        self.shared.direction
    }

    pub fn peer(&self) -> &str {
        &self.shared.peer
    }

    /// Sends `size` bytes, or receives at most that many.
    ///
    /// # Safety
    /// The bytes must be host memory that stays valid until the request is done or `self` dropped.
    pub unsafe fn post(&mut self, address: u64, size: usize) -> Result<Option<usize>> {
        self.check()?;
        let sends = self.shared.direction == Direction::Send;
        if sends && size > MAX_MESSAGE_BYTES {
            return Err(Error::Usage(format!(
                "a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}"
            )));
        }
        let Some(id) = self.requests.iter().position(|request| !request.in_use) else {
            return Ok(None);
        };
        self.requests[id] = Request { address, size, ..Request::default() };
        // SAFETY: passed on to the caller.
        if sends && !unsafe { self.queue(id) } {
            return self.check().map(|()| None);
        }
        self.requests[id].in_use = true;
        self.used = self.used.max(id + 1);
        self.order.push_back(id);
        if sends {
            self.share_out(id);
            self.advance();
        } else {
            self.streams[0].state.lock().delay_acks();
        }
        Ok(Some(id))
    }

    pub fn test(&mut self, id: usize) -> Result<Option<usize>> {
        self.advance();
        let Request { finished, size, .. } = self.requests[id];
        if !finished || self.shared.has_pieces(id) {
            return self.check().map(|()| None);
        }
        self.requests[id].in_use = false;
        Ok(Some(size))
    }

    /// If a transfer has begun and not ended: a number, never 0, that changes as it goes on, and its size.
    pub fn under_way(&self) -> Option<(u64, usize)> {
        let has_begun = |(id, request): &(usize, &Request)| {
            let has_pieces = self.shared.has_pieces(*id);
            request.in_use && (has_pieces || !request.finished && request.moved > 0)
        };
        let begun = self.requests[..self.used].iter().enumerate().filter(has_begun);
        let (_, oldest) = begun.min_by_key(|(_, request)| request.end)?;
        Some((1 + oldest.moved as u64, oldest.size))
    }

    fn check(&self) -> Result<()> {
        self.shared.check()?;
        self.reconnect.fault().check()?;
        self.threads.check()
    }

    /// The bytes of a message of `size` that stream `index` carries.
    fn piece(&self, size: usize, index: usize) -> Range<usize> {
        let pieces = (size / MIN_PIECE_BYTES).clamp(1, self.streams.len());
        let length = size.div_ceil(pieces).next_multiple_of(4096);
        size.min(index * length)..size.min((index + 1) * length)
    }

    /// The part of a request that stream `index` carries, once its size is known.
    fn part(&self, request: usize, index: usize) -> Piece {
        let Request { address, size, .. } = self.requests[request];
        let range = self.piece(size, index);
        Piece { address: address + range.start as u64, length: range.len(), request }
    }

    /// Gives the stripe threads their pieces of a message whose size is known.
    fn share_out(&self, request: usize) {
        for (index, stream) in self.streams.iter().enumerate().skip(1) {
            let piece = self.part(request, index);
            if piece.length == 0 {
                return;
            }
            self.shared.lend(request);
            self.threads.push(index, stream, piece);
        }
    }

    /// Adds a send's header and first piece to stream 0. Returns false if there is no room.
    ///
    /// # Safety
    /// As for [`Messages::post`].
    unsafe fn queue(&mut self, id: usize) -> bool {
        let (piece, size) = (self.part(id, 0), self.requests[id].size);
        let mut state = self.streams[0].state.lock();
        let copied = |state: &Stream| state.replay.as_ref().map_or(0, |it| it.copied_bytes());
        let wanted = HEADER_BYTES + if size <= SHORT_BYTES { size } else { 0 };
        if copied(&state) + wanted > COPIED_BYTES {
            self.read_acks(&mut state);
        }
        let is_copied = size == 0 || size <= SHORT_BYTES && copied(&state) + wanted <= COPIED_BYTES;
        let has_room = copied(&state) + HEADER_BYTES <= COPIED_BYTES + SPARE_BYTES;
        let Some(replay) = state.replay.as_mut().filter(|_| has_room) else { return false };
        let end = replay.end + (HEADER_BYTES + piece.length) as u64;
        let asks = !is_copied || end - self.asked >= COPIED_BYTES as u64 / 2;
        replay.copy(&(size as u32 | if asks { ACKNOWLEDGE } else { 0 }).to_le_bytes());
        if is_copied {
            // SAFETY: passed on to the caller.
            replay.copy(unsafe { piece.bytes() });
        } else {
            self.shared.lend(id);
            // SAFETY: the request is not done before the piece is released.
            unsafe { replay.lend(piece) };
        }
        (self.requests[id].end, self.asked) = (end, if asks { end } else { self.asked });
        true
    }

    /// Reads a sender's acknowledgements on stream 0.
    fn read_acks(&self, state: &mut Stream) {
        let was_open = state.socket.is_open();
        if let Err(error) = state.read_acks(&|id| self.shared.release(id)) {
            self.shared.fail(error);
        } else if was_open && !state.socket.is_open() {
            self.shared.reconnect.wake();
        }
    }

    /// Works on stream 0 until its socket has to wait.
    fn advance(&mut self) {
        if self.shared.check().is_ok() {
            let result = match self.shared.direction {
                Direction::Send => self.send(),
                Direction::Receive => self.receive_all(),
            };
            result.unwrap_or_else(|error| self.shared.fail(error));
        }
    }

    fn send(&mut self) -> io::Result<()> {
        let mut state = self.streams[0].state.lock();
        // Bytes that have only just left cannot have been acknowledged.
        if state.replay.as_ref().is_some_and(|it| it.awaits_acknowledgement()) {
            self.read_acks(&mut state);
        }
        let result = state.send(Some(&self.threads.splicers));
        let sent = state.replay.as_ref().map_or(0, |it| it.sent);
        while let Some(&id) = self.order.front().filter(|&&id| self.requests[id].end <= sent) {
            self.requests[id].finished = true;
            self.order.pop_front();
        }
        if let Some(&id) = self.order.front() {
            self.requests[id].moved = sent as usize;
        }
        result.map(drop)
    }

    fn receive_all(&mut self) -> io::Result<()> {
        while let Some(&id) = self.order.front()
            && self.receive(id)?
        {
            self.requests[id].finished = true;
            self.order.pop_front();
        }
        Ok(())
    }

    /// Returns whether the request's part is finished.
    fn receive(&mut self, id: usize) -> io::Result<bool> {
        let (mut state, request) = (self.streams[0].state.lock(), &mut self.requests[id]);
        if request.moved < HEADER_BYTES {
            request.moved +=
                self.lookahead.read(&mut state, &mut request.header[request.moved..])?;
            if request.moved < HEADER_BYTES {
                return Ok(false);
            }
            let size = (u32::from_le_bytes(request.header) & !ACKNOWLEDGE) as usize;
            if size > request.size.min(MAX_MESSAGE_BYTES) {
                self.shared.end(Error::Usage(format!(
                    "{} sent {size} bytes into a buffer of {}: the ranks disagree on a call's size or on NCCL's settings",
                    self.shared.peer, request.size
                )));
                return Ok(false);
            }
            request.size = size;
            self.share_out(id);
        }
        let piece = self.part(id, 0);
        let Request { moved, header, .. } = &mut self.requests[id];
        let rest = piece.after(*moved - HEADER_BYTES);
        if rest.length > 0 {
            // SAFETY: the caller of `post` vouches for the buffer, and the size fits it.
            *moved += self.lookahead.read(&mut state, unsafe { rest.room() })?;
        }
        let is_finished = *moved == HEADER_BYTES + piece.length;
        if is_finished && u32::from_le_bytes(*header) & ACKNOWLEDGE != 0 {
            state.acknowledge()?;
        }
        Ok(is_finished)
    }

    /// Waits until the short messages that count as done have reached the receiver's host. An acknowledgement
    /// that met a closed socket would reset the connection, and discard what is still on its way.
    fn linger(&self) {
        let start = Instant::now();
        let timeout = &self.threads.linger;
        while self.check().is_ok() && self.streams[0].state.lock().is_undelivered() {
            if timeout.has_expired(start) {
                return tracing::warn!(
                    "closing before the last messages have reached {}",
                    self.peer()
                );
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        if !self.requests.iter().any(|request| request.in_use) {
            self.linger();
        }
        self.reconnect.stop();
        for (index, stream) in self.streams.iter().enumerate().skip(1) {
            self.threads.detach(index, stream);
        }
    }
}

#[derive(Debug)]
struct Lookahead {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Lookahead {
    fn read(&mut self, state: &mut Stream, room: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            if room.len() >= self.bytes.len() {
                return state.receive(room);
            }
            self.unread = 0..state.receive(&mut self.bytes)?;
        }
        let length = room.len().min(self.unread.len());
        room[..length].copy_from_slice(&self.bytes[self.unread.start..][..length]);
        self.unread.start += length;
        Ok(length)
    }
}

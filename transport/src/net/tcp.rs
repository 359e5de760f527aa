//! Messages over TCP.
//!
//! Stream 0 belongs to the calling thread and carries each message's size and first piece, so a short
//! message costs one system call on each side and no hand-over. A long one is cut into equal pieces,
//! and workers carry the others on the other streams.
//!
//! A sender must be able to send again what a broken connection has lost. It keeps a copy of a short
//! message, which is done once the kernel has it. Any other stays in its buffer, and is done when the
//! receiver has acknowledged it.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::MAX_REQUESTS;

use super::MAX_MESSAGE_BYTES;
use super::backlog::Piece;
use super::flow::{COPIED_BYTES, Flow, SPARE_BYTES};
use super::minder::Minder;
use super::progress::{Direction, Progress};
use super::workers::{Strand, Workers};
use crate::error::{Error, Result};
use crate::rendezvous::Listener;

const HEADER_BYTES: usize = 4;
/// In a header, beside the size: the sender wants to hear when the message has arrived.
const ACKNOWLEDGE: u32 = 1 << 31;
/// The longest message that a sender copies.
const SHORT_BYTES: usize = 16 << 10;
/// How long a closing sender waits for its last messages to reach the receiver's host.
const FAREWELL: Duration = Duration::from_secs(2);
/// A shorter piece would cost more to hand to a worker than to send.
const MIN_PIECE_BYTES: usize = 16 << 10;
/// A receiver reads this far ahead, to get a size and a short message in one call.
const LOOKAHEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, Default)]
struct Request {
    in_use: bool,
    address: u64,
    /// The buffer's length until a receive knows its message's.
    size: usize,
    /// Bytes of stream 0 that have been moved, the header included. For a send it is only a sign of life.
    moved: usize,
    header: [u8; HEADER_BYTES],
    /// Where a send's part of stream 0 ends.
    end: u64,
    /// Whether stream 0 has done its part.
    finished: bool,
}

pub(super) struct Messages {
    workers: Arc<Workers>,
    minder: Arc<Minder>,
    /// The minder's key.
    ward: usize,
    /// By stream.
    strands: Vec<Arc<Strand>>,
    progress: Arc<Progress>,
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
        workers: Arc<Workers>,
        minder: Arc<Minder>,
        direction: Direction,
        peer: String,
        listener: Listener,
        flows: Vec<Flow>,
    ) -> Result<Self> {
        let progress = Arc::new(Progress::new(direction, peer, minder.events.clone()));
        let strands: Vec<_> = flows.into_iter().map(Strand::new).map(Arc::new).collect();
        let messages = Self {
            workers,
            ward: minder.add(listener, &strands, &progress),
            minder,
            strands,
            progress,
            requests: Default::default(),
            order: VecDeque::with_capacity(MAX_REQUESTS),
            lookahead: Lookahead { bytes: vec![0; LOOKAHEAD_BYTES], unread: 0..0 },
            asked: 0,
            used: 0,
        };
        for (stream, strand) in messages.strands.iter().enumerate().skip(1) {
            messages.workers.hire(stream, strand, &messages.progress)?;
        }
        Ok(messages)
    }

    pub fn direction(&self) -> Direction {
        self.progress.direction
    }

    pub fn peer(&self) -> &str {
        &self.progress.peer
    }

    /// Sends `size` bytes, or receives at most that many.
    ///
    /// # Safety
    /// The bytes must be host memory that stays valid until the request is done or `self` dropped.
    pub unsafe fn post(&mut self, address: u64, size: usize) -> Result<Option<usize>> {
        self.check()?;
        let sends = self.progress.direction == Direction::Send;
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
            self.strands[0].flow.lock().expect();
        }
        Ok(Some(id))
    }

    pub fn test(&mut self, id: usize) -> Result<Option<usize>> {
        self.advance();
        let Request { finished, size, .. } = self.requests[id];
        if !finished || self.progress.has_pieces(id) {
            return self.check().map(|()| None);
        }
        self.requests[id].in_use = false;
        Ok(Some(size))
    }

    /// If a transfer has begun and not ended: a number, never 0, that changes as it goes on, and its size.
    pub fn under_way(&self) -> Option<(u64, usize)> {
        let has_begun = |(id, request): &(usize, &Request)| {
            let has_pieces = self.progress.has_pieces(*id);
            request.in_use && (has_pieces || !request.finished && request.moved > 0)
        };
        let begun = self.requests[..self.used].iter().enumerate().filter(has_begun);
        let (_, oldest) = begun.min_by_key(|(_, request)| request.end)?;
        Some((1 + oldest.moved as u64, oldest.size))
    }

    fn check(&self) -> Result<()> {
        self.progress.check()?;
        self.minder.check()?;
        self.workers.check()
    }

    /// The bytes of a message of `size` that stream `index` carries.
    fn piece(&self, size: usize, index: usize) -> Range<usize> {
        let pieces = (size / MIN_PIECE_BYTES).clamp(1, self.strands.len());
        let length = size.div_ceil(pieces).next_multiple_of(4096);
        size.min(index * length)..size.min((index + 1) * length)
    }

    /// The part of a request that `stream` carries, once its size is known.
    fn part(&self, request: usize, stream: usize) -> Piece {
        let Request { address, size, .. } = self.requests[request];
        let range = self.piece(size, stream);
        Piece { address: address + range.start as u64, length: range.len(), request }
    }

    /// Gives the workers their pieces of a message whose size is known.
    fn share_out(&self, request: usize) {
        for (stream, strand) in self.strands.iter().enumerate().skip(1) {
            let piece = self.part(request, stream);
            if piece.length == 0 {
                return;
            }
            self.progress.lend(request);
            self.workers.push(stream, strand, piece);
        }
    }

    /// Adds a send's header and first piece to stream 0. Returns false if there is no room.
    ///
    /// # Safety
    /// As for [`Messages::post`].
    unsafe fn queue(&mut self, id: usize) -> bool {
        let (piece, size) = (self.part(id, 0), self.requests[id].size);
        let mut flow = self.strands[0].flow.lock();
        let copied = |flow: &Flow| flow.backlog.as_ref().map_or(0, |it| it.copied_bytes());
        let wanted = HEADER_BYTES + if size <= SHORT_BYTES { size } else { 0 };
        if copied(&flow) + wanted > COPIED_BYTES {
            self.hear(&mut flow);
        }
        let is_copied = size == 0 || size <= SHORT_BYTES && copied(&flow) + wanted <= COPIED_BYTES;
        let has_room = copied(&flow) + HEADER_BYTES <= COPIED_BYTES + SPARE_BYTES;
        let Some(backlog) = flow.backlog.as_mut().filter(|_| has_room) else { return false };
        let end = backlog.end + (HEADER_BYTES + piece.length) as u64;
        let asks = !is_copied || end - self.asked >= COPIED_BYTES as u64 / 2;
        backlog.copy(&(size as u32 | if asks { ACKNOWLEDGE } else { 0 }).to_le_bytes());
        if is_copied {
            // SAFETY: passed on to the caller.
            backlog.copy(unsafe { piece.bytes() });
        } else {
            self.progress.lend(id);
            // SAFETY: the request is not done before the piece is released.
            unsafe { backlog.lend(piece) };
        }
        (self.requests[id].end, self.asked) = (end, if asks { end } else { self.asked });
        true
    }

    /// Reads a sender's acknowledgements on stream 0.
    fn hear(&self, flow: &mut Flow) {
        let was_open = flow.line.is_open();
        if let Err(error) = flow.hear(&|id| self.progress.release(id)) {
            self.progress.fail(error);
        } else if was_open && !flow.line.is_open() {
            self.minder.events.ring();
        }
    }

    /// Works on stream 0 until its socket has to wait.
    fn advance(&mut self) {
        if self.progress.check().is_ok() {
            let result = match self.progress.direction {
                Direction::Send => self.send(),
                Direction::Receive => self.receive_all(),
            };
            result.unwrap_or_else(|error| self.progress.fail(error));
        }
    }

    fn send(&mut self) -> io::Result<()> {
        let mut flow = self.strands[0].flow.lock();
        // Bytes that have only just left cannot have been acknowledged.
        if flow.backlog.as_ref().is_some_and(|it| it.awaits_acknowledgement()) {
            self.hear(&mut flow);
        }
        let result = flow.send(Some(&self.workers.splicers));
        let sent = flow.backlog.as_ref().map_or(0, |it| it.sent);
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
        let (mut flow, request) = (self.strands[0].flow.lock(), &mut self.requests[id]);
        if request.moved < HEADER_BYTES {
            request.moved +=
                self.lookahead.read(&mut flow, &mut request.header[request.moved..])?;
            if request.moved < HEADER_BYTES {
                return Ok(false);
            }
            let size = (u32::from_le_bytes(request.header) & !ACKNOWLEDGE) as usize;
            if size > request.size.min(MAX_MESSAGE_BYTES) {
                self.progress.end(Error::Usage(format!(
                    "{} sent {size} bytes into a buffer of {}: the ranks disagree on a call's size or on NCCL's settings",
                    self.progress.peer, request.size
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
            *moved += self.lookahead.read(&mut flow, unsafe { rest.room() })?;
        }
        let is_finished = *moved == HEADER_BYTES + piece.length;
        if is_finished && u32::from_le_bytes(*header) & ACKNOWLEDGE != 0 {
            flow.acknowledge()?;
        }
        Ok(is_finished)
    }

    /// Waits for the copies of messages that are done. An acknowledgement that met a closed socket
    /// would reset the connection, and with it what is still on its way.
    fn linger(&self) {
        let start = Instant::now();
        // An abort closes many connections to a silent host, and must not wait for each.
        let is_patient = self.minder.gave_up.lock().is_none_or(|at| start - at > FAREWELL);
        while self.check().is_ok() && self.strands[0].flow.lock().is_undelivered() {
            if !is_patient || start.elapsed() > FAREWELL {
                *self.minder.gave_up.lock() = Some(Instant::now());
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
        self.minder.remove(self.ward);
        for (stream, strand) in self.strands.iter().enumerate().skip(1) {
            self.workers.dismiss(stream, strand);
        }
    }
}

#[derive(Debug)]
struct Lookahead {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Lookahead {
    fn read(&mut self, flow: &mut Flow, room: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            if room.len() >= self.bytes.len() {
                return flow.receive(room);
            }
            self.unread = 0..flow.receive(&mut self.bytes)?;
        }
        let length = room.len().min(self.unread.len());
        room[..length].copy_from_slice(&self.bytes[self.unread.start..][..length]);
        self.unread.start += length;
        Ok(length)
    }
}

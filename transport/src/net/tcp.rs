//! Messages over TCP.
//!
//! Stream 0 belongs to the calling thread and carries each message's size and first piece, so a short
//! message costs one system call on each side and no hand-over. A long one is cut into equal pieces,
//! and workers carry the others on the other streams.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use genever_gin_abi::nccl::MAX_REQUESTS;
use socket2::Socket;

use super::MAX_MESSAGE_BYTES;
use super::workers::{Piece, Strand, Workers};
use crate::error::{Error, Fault, Result};
use crate::stream::{receive_some, send_some};

const HEADER_BYTES: usize = 4;
/// A shorter piece would cost more to hand to a worker than to send.
const MIN_PIECE_BYTES: usize = 64 << 10;
/// A receiver reads this far ahead, to get a size and a short message in one call.
const LOOKAHEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// What a connection shares with its workers.
#[derive(Debug)]
pub(super) struct Progress {
    pub direction: Direction,
    peer: String,
    /// For each request, the pieces that workers have yet to finish.
    pub pieces_left: [AtomicUsize; MAX_REQUESTS],
    fault: Fault,
}

impl Progress {
    pub fn fail(&self, error: io::Error) {
        let way = if self.direction == Direction::Send { "to" } else { "from" };
        self.fault
            .note(Error::Remote(format!("the connection {way} {} failed: {error}", self.peer)));
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Request {
    in_use: bool,
    address: u64,
    /// The buffer's length until a receive knows its message's.
    size: usize,
    /// Bytes of stream 0 that have been moved, the header included.
    moved: usize,
    header: [u8; HEADER_BYTES],
    /// Whether stream 0 has done its part.
    finished: bool,
}

#[derive(Debug)]
pub(super) struct Messages {
    workers: Arc<Workers>,
    socket: Socket,
    strands: Vec<Arc<Strand>>,
    progress: Arc<Progress>,
    requests: [Request; MAX_REQUESTS],
    /// Requests whose part on stream 0 is not finished, oldest first.
    order: VecDeque<usize>,
    lookahead: Lookahead,
}

impl Messages {
    pub fn new(
        workers: Arc<Workers>,
        direction: Direction,
        mut sockets: Vec<Socket>,
    ) -> Result<Self> {
        let socket = sockets.remove(0);
        let peer = socket.peer_addr().ok().and_then(|address| address.as_socket());
        let peer = peer.map_or_else(|| "a peer".to_owned(), |address| address.to_string());
        let progress = Arc::new(Progress {
            direction,
            peer,
            pieces_left: Default::default(),
            fault: Fault::default(),
        });
        let mut messages = Self {
            workers,
            socket,
            strands: Vec::new(),
            progress,
            requests: Default::default(),
            order: VecDeque::with_capacity(MAX_REQUESTS),
            lookahead: Lookahead { bytes: vec![0; LOOKAHEAD_BYTES], unread: 0..0 },
        };
        for (index, socket) in sockets.into_iter().enumerate() {
            messages.strands.push(messages.workers.hire(
                index,
                socket,
                messages.progress.clone(),
            )?);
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
        let header = (size as u32).to_le_bytes();
        self.requests[id] = Request { in_use: true, address, size, header, ..Request::default() };
        self.order.push_back(id);
        if sends {
            self.share_out(id);
            self.advance();
        }
        Ok(Some(id))
    }

    pub fn test(&mut self, id: usize) -> Result<Option<usize>> {
        self.advance();
        let Request { finished, size, .. } = self.requests[id];
        if !finished || self.progress.pieces_left[id].load(Ordering::Acquire) != 0 {
            return self.check().map(|()| None);
        }
        self.requests[id].in_use = false;
        Ok(Some(size))
    }

    fn check(&self) -> Result<()> {
        self.progress.fault.check()?;
        self.workers.check()
    }

    /// The bytes of a message of `size` that stream `index` carries.
    fn piece(&self, size: usize, index: usize) -> Range<usize> {
        let pieces = (size / MIN_PIECE_BYTES).clamp(1, self.strands.len() + 1);
        let length = size.div_ceil(pieces).next_multiple_of(4096);
        size.min(index * length)..size.min((index + 1) * length)
    }

    /// Gives the workers their pieces of a message whose size is known.
    fn share_out(&self, request: usize) {
        let Request { address, size, .. } = self.requests[request];
        for (index, strand) in self.strands.iter().enumerate() {
            let range = self.piece(size, index + 1);
            if !range.is_empty() {
                self.progress.pieces_left[request].fetch_add(1, Ordering::Relaxed);
                strand.push(Piece {
                    address: address + range.start as u64,
                    length: range.len(),
                    request,
                });
            }
        }
    }

    /// Works on stream 0 until its socket has to wait.
    fn advance(&mut self) {
        while let Some(&id) = self.order.front().filter(|_| self.progress.fault.check().is_ok()) {
            let step = match self.progress.direction {
                Direction::Send => self.send(id),
                Direction::Receive => self.receive(id),
            };
            match step {
                Ok(true) => self.requests[id].finished = true,
                Ok(false) => return,
                Err(error) => return self.progress.fail(error),
            }
            self.order.pop_front();
        }
    }

    /// Returns whether the request's part is finished.
    fn send(&mut self, id: usize) -> io::Result<bool> {
        let length = self.piece(self.requests[id].size, 0).end;
        let Request { address, moved, header, .. } = &mut self.requests[id];
        let done = moved.saturating_sub(HEADER_BYTES);
        // SAFETY: the caller of `post` vouches for the buffer.
        let rest = unsafe {
            Piece { address: *address + done as u64, length: length - done, request: id }.bytes()
        };
        *moved += send_some(
            &self.socket,
            &[IoSlice::new(&header[HEADER_BYTES.min(*moved)..]), IoSlice::new(rest)],
        )?;
        Ok(*moved == HEADER_BYTES + length)
    }

    /// Returns whether the request's part is finished.
    fn receive(&mut self, id: usize) -> io::Result<bool> {
        let request = &mut self.requests[id];
        if request.moved < HEADER_BYTES {
            request.moved +=
                self.lookahead.read(&self.socket, &mut request.header[request.moved..])?;
            if request.moved < HEADER_BYTES {
                return Ok(false);
            }
            let size = u32::from_le_bytes(request.header) as usize;
            if size > request.size.min(MAX_MESSAGE_BYTES) {
                self.progress.fault.note(Error::Usage(format!(
                    "{} sent {size} bytes into a buffer of {}: the ranks disagree on a call's size or on NCCL's settings",
                    self.progress.peer, request.size
                )));
                return Ok(false);
            }
            request.size = size;
            self.share_out(id);
        }
        let length = self.piece(self.requests[id].size, 0).end;
        let Request { address, moved, .. } = &mut self.requests[id];
        let done = *moved - HEADER_BYTES;
        if done < length {
            // SAFETY: the caller of `post` vouches for the buffer, and the size fits it.
            let rest = unsafe {
                Piece { address: *address + done as u64, length: length - done, request: id }.room()
            };
            *moved += self.lookahead.read(&self.socket, rest)?;
        }
        Ok(*moved == HEADER_BYTES + length)
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.strands.iter().for_each(|strand| self.workers.dismiss(strand));
    }
}

#[derive(Debug)]
struct Lookahead {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Lookahead {
    fn read(&mut self, socket: &Socket, room: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            if room.len() >= self.bytes.len() {
                return receive_some(socket, room);
            }
            self.unread = 0..receive_some(socket, &mut self.bytes)?;
        }
        let length = room.len().min(self.unread.len());
        room[..length].copy_from_slice(&self.bytes[self.unread.start..][..length]);
        self.unread.start += length;
        Ok(length)
    }
}

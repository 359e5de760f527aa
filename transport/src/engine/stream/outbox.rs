//! Writing a stream: packing frames and payloads into staging blocks, and sending those. A long piece of
//! host memory is sent from where it lies.

use std::io::IoSlice;

use arrayvec::ArrayVec;

use super::byte_stream::ByteStream;
use super::connection::{Resources, StreamError};
use super::frame::{ALIGNMENT, DIRECT_BYTES, Frame, HEADER_BYTES, Payload};
use super::staging::{BLOCK_BYTES, Block, Staging};
use crate::memory::MemoryKind;
use crate::ranks::Member;
use crate::window::WindowTable;
use crate::wqe::Place;

/// The most bytes that a frame brings along itself.
const MAX_INLINE: usize = 2 * ALIGNMENT;

/// What follows a header.
#[derive(Debug, Default)]
pub(super) enum Body {
    #[default]
    None,
    Inline(ArrayVec<u8, MAX_INLINE>),
    Memory(Payload),
}

impl Body {
    /// The rest from `done` bytes into its span, if there is any.
    pub fn rest_from(self, done: u64) -> Option<Self> {
        match self {
            Self::None => None,
            Self::Inline(bytes) => {
                let rest = bytes.get(done as usize..).filter(|rest| !rest.is_empty())?;
                Some(Self::Inline(rest.iter().copied().collect()))
            }
            Self::Memory(payload) => payload.rest_from(done).map(Self::Memory),
        }
    }
}

/// Where a stream's frames come from.
pub(super) trait Writer {
    fn has_frames(&self) -> bool;
    fn next_frame(&mut self) -> Option<(Frame, Body)>;
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// One block is filled while the one before it is sent.
    sends: ArrayVec<SendBlock, 2>,
    /// What is left of the last frame.
    body: Body,
}

#[derive(Debug)]
struct SendBlock {
    block: Block,
    length: usize,
    insert: Option<Insert>,
    /// Of the block's bytes and the insert's together.
    sent: usize,
    /// The copy queue's ticket from which the block is filled.
    ready_at: u64,
}

/// Bytes of a window that the stream carries after the first `at` bytes of a block. Both numbers are
/// multiples of 16, so what follows stays aligned.
#[derive(Clone, Copy, Debug)]
struct Insert {
    at: usize,
    place: Place,
    length: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && matches!(self.body, Body::None)
    }

    /// An outbox whose stream begins with the rest of a frame.
    pub fn starting_with(body: Body) -> Self {
        Self { sends: ArrayVec::new(), body }
    }

    /// Fills and sends at most one block each. Returns whether anything moved.
    pub fn poll(
        &mut self,
        stream: &mut dyn ByteStream,
        member: Member,
        writer: &mut impl Writer,
        resources: &mut Resources,
    ) -> Result<bool, StreamError> {
        let mut moved = false;
        if !self.sends.is_full()
            && (!matches!(self.body, Body::None) || writer.has_frames())
            && let Some(block) = resources.staging.for_sending.pop()
        {
            self.sends.push(SendBlock { block, length: 0, insert: None, sent: 0, ready_at: 0 });
            self.fill(member, writer, resources)?;
            resources.copy_queue.commit();
            moved = true;
        }
        if let Some(send) =
            self.sends.first_mut().filter(|send| send.ready_at <= resources.copy_queue.reached())
        {
            let sent = match send.insert {
                // SAFETY: the kernel has finished filling the block.
                None => stream.send(unsafe { send.block.bytes(send.sent..send.length) })?,
                Some(insert) => send.send_with(insert, stream, member, resources.windows)?,
            };
            send.sent += sent;
            moved |= sent > 0;
            if send.sent == send.length + send.insert.map_or(0, |insert| insert.length) {
                resources.staging.for_sending.push(self.sends.remove(0).block);
            }
        }
        Ok(moved)
    }

    fn fill(
        &mut self,
        member: Member,
        writer: &mut impl Writer,
        resources: &mut Resources,
    ) -> Result<(), StreamError> {
        let Some(send) = self.sends.last_mut() else { return Ok(()) };
        let ticket = resources.copy_queue.ticket();
        self.body = send.pack(std::mem::take(&mut self.body), member, resources)?;
        while matches!(self.body, Body::None)
            && BLOCK_BYTES - send.length >= HEADER_BYTES + MAX_INLINE
            && let Some((frame, body)) = writer.next_frame()
        {
            send.append(&frame.encode());
            if let rest @ Body::Memory(_) = send.pack(body, member, resources)? {
                self.body = rest;
            }
        }
        if resources.copy_queue.ticket() != ticket {
            send.ready_at = resources.copy_queue.ticket();
        }
        Ok(())
    }

    /// Returns the blocks, which the kernel must have finished with.
    pub fn dispose(self, staging: &mut Staging) {
        staging.for_sending.extend(self.sends.into_iter().map(|send| send.block));
    }
}

impl SendBlock {
    /// Adds as much of `body` as fits, and returns the rest. Inlined, a short body stays in registers.
    #[inline(always)]
    fn pack(
        &mut self,
        body: Body,
        member: Member,
        resources: &mut Resources,
    ) -> Result<Body, StreamError> {
        match body {
            Body::None => {}
            Body::Inline(bytes) => self.append(&bytes),
            Body::Memory(mut payload) => {
                if let Some(piece) = payload.long_piece(DIRECT_BYTES)
                    && !self.take_direct(&mut payload, piece, member, resources.windows)
                {
                    return Ok(Body::Memory(payload));
                }
                while let Some((place, length)) = payload.take(BLOCK_BYTES - self.length) {
                    let source = resources
                        .windows
                        .own(member.group, member.rank, place, length as u64)
                        .map_err(StreamError::deregistered)?;
                    let target = self.block.address(self.length);
                    // SAFETY: the block is pinned, and it and the window outlast the copy queue's work on them.
                    unsafe { resources.copy_queue.stage(source, target, length as u64)? };
                    self.length += length;
                }
                if !payload.is_finished() {
                    return Ok(Body::Memory(payload));
                }
            }
        }
        self.pad();
        Ok(Body::None)
    }

    /// Makes the payload's next piece the block's insert, if it lies in host memory. Returns false if it, or
    /// the piece after it, must wait for the next block.
    #[inline(never)]
    fn take_direct(
        &mut self,
        payload: &mut Payload,
        (place, length): (Place, usize),
        member: Member,
        windows: &WindowTable,
    ) -> bool {
        let source = windows.own(member.group, member.rank, place, length as u64);
        if !source.is_ok_and(|source| source.kind == MemoryKind::Host) {
            return true;
        } else if self.insert.is_some() {
            return false;
        }
        let length = length / ALIGNMENT * ALIGNMENT;
        self.insert = Some(Insert { at: self.length, place, length });
        payload.take(length);
        payload.long_piece(DIRECT_BYTES).is_none()
    }

    /// Sends more of the block, whose filling has finished, and of its insert.
    fn send_with(
        &mut self,
        insert: Insert,
        stream: &mut dyn ByteStream,
        member: Member,
        windows: &WindowTable,
    ) -> Result<usize, StreamError> {
        let source = windows.own(member.group, member.rank, insert.place, insert.length as u64);
        let source = source.map_err(StreamError::deregistered)?.at as *const u8;
        // SAFETY: the kernel has finished with the block. The window is host memory that stays while its table
        // is locked, and its owner leaves the source of a transfer alone.
        let (block, inserted) = unsafe {
            (self.block.bytes(0..self.length), std::slice::from_raw_parts(source, insert.length))
        };
        let mut parts = [&block[..insert.at], inserted, &block[insert.at..]].map(IoSlice::new);
        let mut parts = &mut parts[..];
        IoSlice::advance_slices(&mut parts, self.sent);
        Ok(stream.send_parts(parts)?)
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) {
        // SAFETY: the kernel writes only before `length`.
        unsafe { self.block.bytes(self.length..self.length + bytes.len()) }.copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Pads with zeros, since the block may hold another communicator's bytes.
    fn pad(&mut self) {
        match self.length.next_multiple_of(ALIGNMENT) - self.length {
            0 => {}
            // What an 8-byte value needs. A constant length takes no call.
            8 => self.append(&[0; 8]),
            other => self.append(&[0; ALIGNMENT][..other]),
        }
    }
}

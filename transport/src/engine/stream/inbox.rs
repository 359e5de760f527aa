//! Reading a stream: cutting it into frames, and placing payloads. A long piece for a staging window is
//! received where it belongs.

use super::byte_stream::ByteStream;
use super::connection::{Resources, StreamError};
use super::frame::{ALIGNMENT, DIRECT_BYTES, Frame, HEADER_BYTES, Payload};
use super::staging::{BLOCK_BYTES, Block};
use crate::engine::CopyQueue;
use crate::ranks::Member;
use crate::window::WindowTable;
use crate::wqe::AccessError;

/// How much is read into a block while long pieces for a staging window are coming. What the block does not
/// take of the next one needs no copy.
const PEEK_BYTES: usize = if super::HAS_TEST_SIZES { 96 } else { 4 << 10 };

/// What the frames of a stream mean.
pub(super) trait Reader {
    /// Takes a frame. If a payload follows, says where it goes.
    fn frame(
        &mut self,
        frame: Frame,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<Option<Payload>, StreamError>;

    /// The payload has been handed to the copy queue.
    fn payload_placed(&mut self);

    /// Whether the rest of the stream is to be dropped unread.
    fn is_discarding(&self) -> bool;
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// What has come and cannot be used yet: the start of a header, of 16 payload bytes, or of a word of
    /// the target. It begins at a multiple of 16 in the stream, which keeps payloads aligned.
    carried: arrayvec::ArrayVec<u8, HEADER_BYTES>,
    /// How many of the carried bytes have been placed already.
    placed: usize,
    payload: Option<Payload>,
    /// Whether the latest payloads were long pieces for a staging window.
    expects_direct: bool,
    pub signalled: bool,
}

impl Inbox {
    /// How far the payload that is being placed has got.
    pub fn within(&self) -> Option<u64> {
        self.payload.as_ref().map(Payload::done)
    }

    /// Prepares for a stream that goes on after the last byte that was placed.
    pub fn rewind(&mut self) {
        self.carried.clear();
        self.placed = 0;
        self.signalled = true;
    }

    /// Reads at most one block. Returns whether there was anything.
    pub fn poll(
        &mut self,
        stream: &mut dyn ByteStream,
        member: Member,
        reader: &mut impl Reader,
        resources: &mut Resources,
    ) -> Result<bool, StreamError> {
        let Resources { copy_queue, staging, windows } = resources;
        if self.payload.is_some()
            && let Some(moved) = self.receive_direct(stream, member, reader, windows)?
        {
            return Ok(moved);
        }
        let reached = copy_queue.reached();
        let Some((block, busy_until)) =
            staging.for_receiving.iter_mut().find(|(_, ticket)| *ticket <= reached)
        else {
            return Ok(false);
        };
        // SAFETY: the kernel has finished with the block.
        let bytes =
            unsafe { block.bytes(0..if self.expects_direct { PEEK_BYTES } else { BLOCK_BYTES }) };
        let (start, room) = bytes.split_at_mut(self.carried.len());
        let received = stream.receive(room, &mut self.signalled)?;
        self.expects_direct &= received < room.len();
        if received == 0 || reader.is_discarding() {
            return Ok(received > 0);
        }
        start.copy_from_slice(&self.carried);
        let (filled, ticket) = (start.len() + received, copy_queue.ticket());
        let parsed =
            self.parse(block, filled - filled % ALIGNMENT, member, reader, copy_queue, windows);
        if copy_queue.ticket() != ticket {
            *busy_until = copy_queue.ticket();
            copy_queue.commit();
        }
        let used = parsed?;
        self.placed = used % ALIGNMENT;
        let at = used - self.placed;
        self.carried.clear();
        if !reader.is_discarding() {
            // SAFETY: the kernel only reads.
            self.carried.extend(unsafe { block.bytes(at..filled) }.iter().copied());
        }
        Ok(true)
    }

    /// Receives more of the payload into its window. Returns whether there was anything, or `None` unless the
    /// next piece is a long one for a staging window.
    #[inline(never)]
    fn receive_direct(
        &mut self,
        stream: &mut dyn ByteStream,
        member: Member,
        reader: &mut impl Reader,
        windows: &WindowTable,
    ) -> Result<Option<bool>, StreamError> {
        let Some(payload) = &mut self.payload else { return Ok(None) };
        // An earlier call has stopped within 16 bytes, which this one must complete.
        let is_begun = self.placed > 0 && self.placed == self.carried.len();
        let Some((place, length)) = payload.long_piece(if is_begun { 1 } else { DIRECT_BYTES })
        else {
            return Ok(None);
        };
        let Some(target) = windows.staging(member.group, member.rank, place, length as u64) else {
            return if is_begun {
                Err(StreamError::deregistered(AccessError::Key))
            } else {
                Ok(None)
            };
        };
        // Stopping at a multiple of 16 in the stream leaves the end of the payload to `parse`.
        let length = (self.placed + length) / ALIGNMENT * ALIGNMENT - self.placed;
        // SAFETY: the window is host memory that stays while its table is locked, and nobody reads a staging
        // window before the signal that follows.
        let target = unsafe { std::slice::from_raw_parts_mut(target as *mut u8, length) };
        let (start, room) = target.split_at_mut(self.carried.len() - self.placed);
        start.copy_from_slice(&self.carried[self.placed..]);
        let received =
            if room.is_empty() { 0 } else { stream.receive(room, &mut self.signalled)? };
        let done = start.len() + received;
        payload.take(done);
        self.placed = (self.placed + done) % ALIGNMENT;
        self.carried = std::iter::repeat_n(0, self.placed).collect();
        self.expects_direct = true;
        if payload.is_finished() {
            self.payload = None;
            reader.payload_placed();
        }
        Ok(Some(done > 0))
    }

    /// Works through the first `end` bytes of `block`, and returns how many it has used.
    fn parse(
        &mut self,
        block: &mut Block,
        end: usize,
        member: Member,
        reader: &mut impl Reader,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<usize, StreamError> {
        // A local variable lets a short payload stay in registers.
        let (mut at, mut next) = (self.placed, self.payload.take());
        loop {
            if let Some(mut payload) = next {
                while let Some((place, length)) = payload.take(end - at) {
                    let target = windows
                        .own(member.group, member.rank, place, length as u64)
                        .map_err(StreamError::deregistered)?;
                    // A word that has only begun to come waits for its rest, so that it lands whole.
                    let is_cut = at + length == end && !payload.is_finished();
                    let begun = if is_cut { (target.at as usize + length) % 8 } else { 0 };
                    let whole = length.saturating_sub(begun);
                    if whole > 0 {
                        // SAFETY: the block is pinned, and it and the window outlast the copy queue's work on them.
                        unsafe { copy_queue.copy(block.address(at), target, whole as u64)? };
                    }
                    at += whole;
                    if whole < length {
                        payload.return_to(place.after(whole as u64));
                        break;
                    }
                }
                if !payload.is_finished() {
                    self.payload = Some(payload);
                    return Ok(at);
                }
                at = at.next_multiple_of(ALIGNMENT);
                reader.payload_placed();
            }
            if end - at < HEADER_BYTES || reader.is_discarding() {
                return Ok(at);
            }
            let mut header = [0; HEADER_BYTES];
            // SAFETY: the kernel only reads, and only before `at`.
            header.copy_from_slice(unsafe { block.bytes(at..at + HEADER_BYTES) });
            at += HEADER_BYTES;
            let Some(frame) = Frame::decode(header) else { return Err(StreamError::BAD_FRAME) };
            next = reader.frame(frame, copy_queue, windows)?;
            if let Some((place, length)) = next.and_then(|payload| payload.long_piece(DIRECT_BYTES))
            {
                self.expects_direct =
                    windows.staging(member.group, member.rank, place, length as u64).is_some();
            }
        }
    }
}

//! Checking and applying a peer's operations, and answering them.

use std::collections::VecDeque;
use std::sync::Arc;

use genever_rdma::RemoteRegion;

use super::{Completions, word};
use crate::engine::CopyQueue;
use crate::engine::stream::connection::StreamError;
use crate::engine::stream::frame::{Frame, Payload, Position, Span, Stripes};
use crate::engine::stream::inbox::Reader;
use crate::engine::stream::operations::WINDOW;
use crate::engine::stream::outbox::{Body, Writer};
use crate::error::Result;
use crate::memory::Address;
use crate::ranks::Member;
use crate::verbs::PassiveEnds;
use crate::window::WindowTable;
use crate::wqe::{AccessError, Atomic, Place};

/// The end that applies operations to its own memory.
#[derive(Debug)]
pub(in crate::engine::stream) struct Target {
    member: Member,
    peer: usize,
    /// The context of its log lines.
    pub span: tracing::Span,
    /// The replies to the latest gets and atomics that fetch, oldest first. The initiator has all before them.
    gets: VecDeque<Reply>,
    /// How many gets came before those.
    forgotten: u64,
    /// How many of those have had their data sent.
    answered: usize,
    applied: Completions,
    acknowledged: u64,
    refusal: Rejection,
    /// From the latest `Masks` frame.
    masks: [u64; 2],
    /// Set if peers' NICs add to this rank's signals too.
    nic_adds: Option<Arc<PassiveEnds>>,
}

/// The data that a `Data` frame brings.
#[derive(Clone, Copy, Debug)]
enum Reply {
    /// These bytes, as they are when the frame is made.
    Memory(Span),
    /// The first `length` of these bytes, which are an atomic's result.
    Fetched { bytes: [u8; 8], length: u8 },
}

/// After a refusal nothing is applied, since a later signal would vouch for bytes that never landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rejection {
    None,
    Unsent(Span),
    Sent(Span),
}

impl Target {
    pub fn new(member: Member, peer: usize, span: tracing::Span) -> Self {
        let gets = VecDeque::with_capacity(WINDOW);
        Self {
            member,
            peer,
            span,
            gets,
            forgotten: 0,
            answered: 0,
            applied: Completions::default(),
            acknowledged: 0,
            refusal: Rejection::None,
            masks: [0; 2],
            nic_adds: None,
        }
    }

    /// Returns this target, with adds that are atomic against those which come through `nic_adds`.
    pub fn beside(self, nic_adds: Option<Arc<PassiveEnds>>) -> Self {
        Self { nic_adds, ..self }
    }

    /// Adds to the aligned word at `place`, which is at `address`, after all earlier operations.
    #[inline(always)]
    fn add(
        &self,
        (place, address): (Place, Address),
        addend: u64,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<()> {
        // SAFETY: the value is aligned, and its window outlasts the copy queue's work on it.
        let add = |copy_queue: &mut CopyQueue| unsafe { copy_queue.add_to_own(address, addend) };
        let Some((nic_adds, region)) = self.nic_for(place, windows) else { return add(copy_queue) };
        copy_queue.wait(copy_queue.ticket())?;
        nic_adds.add((&region, place.offset), addend, || {
            add(copy_queue)?;
            copy_queue.wait(copy_queue.ticket())
        })
    }

    /// If peers' NICs can add to the 64-bit word at `place`, returns their ends and the word's region.
    #[inline(always)]
    fn nic_for(&self, place: Place, windows: &WindowTable) -> Option<(&PassiveEnds, RemoteRegion)> {
        let nic_adds = self.nic_adds.as_deref()?;
        let part = windows.part(self.member.group, self.member.rank, place, 8).ok()?;
        Some((nic_adds, part.region(0)?))
    }

    /// Takes an atomic, whose masks have come before it.
    #[inline(never)]
    fn take_atomic(
        &mut self,
        place: Place,
        (form, [value, expected]): (u8, [u64; 2]),
        fetches: bool,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<()> {
        let atomic = Atomic::of_form(form, [value, expected, self.masks[0], self.masks[1]]);
        let span = word(place, atomic);
        let own = windows.own(self.member.group, self.member.rank, place, span.length);
        match own.and_then(|own| AccessError::check_alignment(own.at, span.length).map(|()| own)) {
            Err(miss) => self.refuse(span, miss),
            Ok(address) => {
                let old = self.apply((place, address), atomic, fetches, copy_queue, windows)?;
                if let Some(old) = old.filter(|_| fetches) {
                    let (bytes, length) = (atomic.result(old), span.length as u8);
                    self.keep(Reply::Fetched { bytes, length });
                }
                self.applied.handed_over += 1;
            }
        }
        Ok(())
    }

    /// Applies an atomic to the aligned word at `place`, which is at `address`, after all earlier operations.
    /// Returns the word's old value at least if it `fetches`.
    fn apply(
        &self,
        (place, address): (Place, Address),
        atomic: Atomic,
        fetches: bool,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<Option<u64>> {
        // SAFETY: the word is aligned, and its window is locked.
        let fetch = |copy_queue: &mut CopyQueue| unsafe { copy_queue.fetch(address, atomic) };
        // NICs add only to words of 8 bytes.
        match self.nic_for(place, windows).filter(|_| atomic.is_wide()) {
            Some((nic_adds, region)) => {
                copy_queue.wait(copy_queue.ticket())?;
                let change = |old| atomic.apply(old);
                nic_adds.update((&region, place.offset), change, || fetch(copy_queue)).map(Some)
            }
            None if fetches => fetch(copy_queue).map(Some),
            // SAFETY: the word is aligned, and its window outlasts the copy queue's work on it.
            None => unsafe { copy_queue.atomic(address, atomic, None) }.map(|()| None),
        }
    }

    /// Returns false if more replies are owed than any initiator asks for at once.
    #[inline(always)]
    fn can_reply(&self) -> bool {
        self.gets.len() - self.answered < WINDOW
    }

    /// Queues a reply, and forgets the oldest if the initiator must have it.
    #[inline(always)]
    fn keep(&mut self, reply: Reply) {
        if self.gets.len() == WINDOW {
            self.gets.pop_front();
            (self.forgotten, self.answered) = (self.forgotten + 1, self.answered - 1);
        }
        self.gets.push_back(reply);
    }

    /// Notes what has taken effect. Returns whether there is more to acknowledge.
    pub fn settle(&mut self, copy_queue: &CopyQueue) -> bool {
        self.applied.advance(copy_queue)
    }

    /// Whether something has been received but not answered.
    pub fn owes_reply(&self) -> bool {
        self.acknowledged != self.applied.handed_over || self.has_frames()
    }

    pub fn received(&self) -> u64 {
        self.applied.handed_over
    }

    /// Goes back to where the initiator has got. Returns what it lacks of the frame there.
    pub fn rewind(&mut self, Position { count, within }: Position) -> Result<Body, StreamError> {
        let answered = count.checked_sub(self.forgotten).ok_or(StreamError::BAD_RESUME)?;
        if answered.saturating_add(within.is_some().into()) > self.gets.len() as u64 {
            return Err(StreamError::BAD_RESUME);
        }
        // The last acknowledgement and the refusal may have been lost too.
        (self.answered, self.acknowledged) = (answered as usize, 0);
        if let Rejection::Sent(span) = self.refusal {
            self.refusal = Rejection::Unsent(span);
        }
        let Some(done) = within else { return Ok(Body::None) };
        self.next_frame().and_then(|(_, body)| body.rest_from(done)).ok_or(StreamError::BAD_RESUME)
    }

    #[cold]
    fn refuse(&mut self, span: Span, miss: AccessError) {
        let Span { place, length, .. } = span;
        tracing::warn!(
            parent: &self.span,
            "rank {} refuses rank {} access to {length} bytes at offset {} of key {:#x}: {miss}",
            self.member.rank,
            self.peer,
            place.offset,
            place.key
        );
        self.refusal = Rejection::Unsent(span);
    }
}

impl Reader for Target {
    #[inline(always)]
    fn frame(
        &mut self,
        frame: Frame,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<Option<Payload>, StreamError> {
        let span = match frame {
            Frame::Put(span) => span,
            Frame::Get(span) if self.can_reply() => span,
            Frame::Add { place, .. } => Span { place, length: 8, stripes: Stripes::ALL },
            Frame::Masks(masks) => {
                self.masks = masks;
                return Ok(None);
            }
            Frame::Atomic { place, form, operands, fetches } if !fetches || self.can_reply() => {
                self.take_atomic(place, (form, operands), fetches, copy_queue, windows)?;
                return Ok(None);
            }
            _ => return Err(StreamError::BAD_FRAME),
        };
        let mut own = windows.own(self.member.group, self.member.rank, span.place, span.length);
        if matches!(frame, Frame::Add { .. })
            && own.is_ok_and(|address| !address.at.is_multiple_of(8))
        {
            own = Err(AccessError::Alignment);
        }
        match (own, frame) {
            (Err(miss), _) => self.refuse(span, miss),
            (Ok(address), Frame::Add { addend, .. }) => {
                self.add((span.place, address), addend, copy_queue, windows)?;
                self.applied.handed_over += 1;
            }
            (Ok(_), Frame::Get(_)) => {
                self.keep(Reply::Memory(span));
                self.applied.handed_over += 1;
            }
            (Ok(_), _) => return Ok(Some(Payload::new(span.place, span))),
        }
        Ok(None)
    }

    fn payload_placed(&mut self) {
        self.applied.handed_over += 1;
    }

    fn is_discarding(&self) -> bool {
        self.refusal != Rejection::None
    }
}

impl Writer for Target {
    fn has_frames(&self) -> bool {
        let can_refuse = matches!(self.refusal, Rejection::Unsent(_))
            && self.acknowledged == self.applied.handed_over;
        self.answered < self.gets.len() || self.acknowledged != self.applied.settled || can_refuse
    }

    /// Data comes first, so that an acknowledgement covers only gets that have been answered.
    fn next_frame(&mut self) -> Option<(Frame, Body)> {
        if let Some(&reply) = self.gets.get(self.answered) {
            self.answered += 1;
            let body = match reply {
                Reply::Memory(span) => Body::Memory(Payload::new(span.place, span)),
                Reply::Fetched { bytes, length } => {
                    Body::Inline(bytes.into_iter().take(length.into()).collect())
                }
            };
            return Some((Frame::Data, body));
        }
        if self.acknowledged != self.applied.settled {
            self.acknowledged = self.applied.settled;
            return Some((Frame::Completed(self.acknowledged), Body::None));
        }
        match self.refusal {
            Rejection::Unsent(span) if self.has_frames() => {
                self.refusal = Rejection::Sent(span);
                Some((Frame::Refused(span), Body::None))
            }
            _ => None,
        }
    }
}

//! The two ends of a stream's protocol, without I/O and staging.

use std::collections::VecDeque;
use std::sync::Arc;

use genever_rdma::RemoteRegion;

use super::connection::StreamError;
use super::frame::{Frame, Payload, Position, Span, Stripes};
use super::inbox::Reader;
use super::operations::{OperationReceiver, WINDOW};
use super::outbox::{Body, Writer};
use crate::engine::CopyQueue;
use crate::error::Result;
use crate::memory::Address;
use crate::ranks::Member;
use crate::verbs::PassiveEnds;
use crate::window::WindowTable;
use crate::wqe::{AccessError, Atomic, AtomicOperation, Operation, Place};

/// Counts the operations that have been handed to the copy queue, and how many of them have taken effect.
#[derive(Debug, Default)]
struct Completions {
    handed_over: u64,
    /// An earlier `handed_over` and the copy queue's ticket at that time.
    awaited: (u64, u64),
    settled: u64,
}

impl Completions {
    /// Returns whether `settled` rose.
    fn advance(&mut self, copy_queue: &CopyQueue) -> bool {
        if self.settled == self.handed_over {
            return false;
        }
        if self.awaited.0 == self.settled {
            self.awaited = (self.handed_over, copy_queue.ticket());
        }
        let done = self.awaited.1 <= copy_queue.reached();
        if done {
            self.settled = self.awaited.0;
        }
        done
    }
}

/// The bytes that an atomic works on.
fn word(place: Place, atomic: Atomic) -> Span {
    Span { place, length: atomic.bytes().into(), stripes: Stripes::ALL }
}

/// The end that sends operations.
#[derive(Debug)]
pub(super) struct Initiator {
    /// Holds the operations that are not acknowledged.
    pub operations: OperationReceiver,
    /// How many operations have been sent at least once.
    taken: u64,
    /// How many operations the target has had, or will have once the stream delivers.
    sent: u64,
    /// The gets whose data has not begun to come: each one's index among the operations, and where
    /// its data goes. An atomic that fetches counts as a get.
    gets: VecDeque<(u64, Payload)>,
    /// The gets whose data is whole.
    answered: u64,
    completions: Completions,
}

impl Initiator {
    pub fn new(operations: OperationReceiver) -> Self {
        Self {
            operations,
            taken: 0,
            sent: 0,
            answered: 0,
            gets: VecDeque::with_capacity(WINDOW),
            completions: Completions::default(),
        }
    }

    /// Reports completions whose data is in place. Returns whether there were any.
    pub fn settle(&mut self, copy_queue: &CopyQueue) -> bool {
        let rose = self.completions.advance(copy_queue);
        if rose {
            self.operations.complete(self.completions.settled);
        }
        rose
    }

    pub fn received(&self) -> u64 {
        self.answered
    }

    /// Whether a get has been sent whose data has not begun to come.
    pub fn awaits_data(&self) -> bool {
        !self.gets.is_empty()
    }

    /// Whether nothing waits for the peer.
    pub fn is_idle(&self) -> bool {
        self.operations.held() == 0
    }

    /// Goes back to where the target has got. Returns what it lacks of the frame there.
    pub fn rewind(&mut self, Position { count, within }: Position) -> Result<Body, StreamError> {
        let first = self.completions.handed_over;
        if count < first || count.saturating_add(within.is_some().into()) > self.taken {
            return Err(StreamError::BAD_RESUME);
        }
        self.sent = count;
        let Some(done) = within else { return Ok(Body::None) };
        self.next_frame().and_then(|(_, body)| body.rest_from(done)).ok_or(StreamError::BAD_RESUME)
    }

    /// Returns the two frames of the atomic that is being sent. The second travels as the body of the first.
    #[inline(never)]
    fn atomic_frames(&mut self, operation: AtomicOperation, is_new: bool) -> (Frame, Body) {
        let (atomic, place, result) = (operation.atomic(), operation.remote(), operation.result());
        if let Some(result) = result.filter(|_| is_new) {
            self.gets.push_back((self.sent - 1, Payload::new(result, word(place, atomic))));
        }
        let Atomic { form, operands: [value, expected, masks @ ..] } = atomic;
        let frame =
            Frame::Atomic { place, form, operands: [value, expected], fetches: result.is_some() };
        (Frame::Masks(masks), Body::Inline(frame.encode().into()))
    }

    /// Whether the target can have finished `count` operations. It answers gets before it counts them.
    fn is_plausible(&self, count: u64) -> bool {
        (self.completions.handed_over..=self.sent).contains(&count)
            && self.gets.front().is_none_or(|&(get, _)| get >= count)
    }
}

impl Writer for Initiator {
    fn has_frames(&self) -> bool {
        self.sent - self.completions.handed_over < self.operations.held() as u64
    }

    #[inline(always)]
    fn next_frame(&mut self) -> Option<(Frame, Body)> {
        let (operation, stripes) =
            self.operations.get((self.sent - self.completions.handed_over) as usize)?;
        let is_new = self.sent == self.taken;
        self.taken += u64::from(is_new);
        let span = Span { place: operation.remote(), length: operation.length(), stripes };
        self.sent += 1;
        Some(match operation {
            Operation::Put { local, .. } => {
                (Frame::Put(span), Body::Memory(Payload::new(local, span)))
            }
            Operation::PutInline { bytes, length, .. } => {
                (Frame::Put(span), Body::Inline(bytes.into_iter().take(length as usize).collect()))
            }
            Operation::Get { local, .. } => {
                if is_new {
                    self.gets.push_back((self.sent - 1, Payload::new(local, span)));
                }
                (Frame::Get(span), Body::None)
            }
            Operation::Add { remote, addend } => (Frame::Add { place: remote, addend }, Body::None),
            Operation::Atomic(operation) => self.atomic_frames(operation, is_new),
        })
    }
}

impl Reader for Initiator {
    fn frame(
        &mut self,
        frame: Frame,
        _: &mut CopyQueue,
        _: &WindowTable,
    ) -> Result<Option<Payload>, StreamError> {
        match frame {
            Frame::Data => Ok(Some(self.gets.pop_front().ok_or(StreamError::BAD_FRAME)?.1)),
            Frame::Completed(count) if self.is_plausible(count) => {
                self.operations.forget((count - self.completions.handed_over) as usize);
                self.completions.handed_over = count;
                Ok(None)
            }
            Frame::Refused(span) => Err(StreamError::Refused(span)),
            _ => Err(StreamError::BAD_FRAME),
        }
    }

    fn payload_placed(&mut self) {
        self.answered += 1;
    }

    fn is_discarding(&self) -> bool {
        false
    }
}

/// The end that applies operations to its own memory.
#[derive(Debug)]
pub(super) struct Target {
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

    /// Takes one of the two frames of an atomic, and refuses any other frame.
    #[inline(never)]
    fn atomic_frame(
        &mut self,
        frame: Frame,
        copy_queue: &mut CopyQueue,
        windows: &WindowTable,
    ) -> Result<(), StreamError> {
        let (place, form, [value, expected], fetches) = match frame {
            Frame::Masks(masks) => {
                self.masks = masks;
                return Ok(());
            }
            Frame::Atomic { place, form, operands, fetches } if !fetches || self.can_reply() => {
                (place, form, operands, fetches)
            }
            _ => return Err(StreamError::BAD_FRAME),
        };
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
            other => return self.atomic_frame(other, copy_queue, windows).map(|()| None),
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

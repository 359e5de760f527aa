//! The two ends of a stream's protocol, without I/O and staging.

use std::collections::VecDeque;
use std::sync::Arc;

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
use crate::wqe::{AccessError, Operation, Place};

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
    /// its data goes.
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
    /// The latest gets, oldest first. The initiator has the data of all before them.
    gets: VecDeque<Span>,
    /// How many gets came before those.
    forgotten: u64,
    /// How many of those have had their data sent.
    answered: usize,
    applied: Completions,
    acknowledged: u64,
    refusal: Rejection,
    /// Set if peers' NICs add to this rank's signals too.
    nic_adds: Option<Arc<PassiveEnds>>,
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
        let Some(nic_adds) = &self.nic_adds else { return add(copy_queue) };
        let part = windows.part(self.member.group, self.member.rank, place, 8);
        let Some(region) = part.ok().and_then(|part| part.region(0)) else {
            return add(copy_queue);
        };
        copy_queue.wait(copy_queue.ticket())?;
        nic_adds.add((&region, place.offset), addend, || {
            add(copy_queue)?;
            copy_queue.wait(copy_queue.ticket())
        })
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
            Frame::Get(span) if self.gets.len() - self.answered < WINDOW => span,
            Frame::Add { place, .. } => Span { place, length: 8, stripes: Stripes::ALL },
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
                if self.gets.len() == WINDOW {
                    self.gets.pop_front();
                    (self.forgotten, self.answered) = (self.forgotten + 1, self.answered - 1);
                }
                self.gets.push_back(span);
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
        if let Some(&span) = self.gets.get(self.answered) {
            self.answered += 1;
            return Some((Frame::Data, Body::Memory(Payload::new(span.place, span))));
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

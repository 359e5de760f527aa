//! The two ends of a stream's protocol, apart from wires and staging.

use std::collections::VecDeque;

use super::channel::{Outlet, WINDOW};
use super::connection::Broken;
use super::frame::{Frame, Payload, Position, Span, Stripes};
use super::inbox::Reader;
use super::outbox::{Body, Writer};
use crate::engine::Mover;
use crate::group::Member;
use crate::queue::Operation;
use crate::window::{Miss, WindowTable};

/// Follows a count of operations that have been handed to the mover with the count of those that
/// have taken effect.
#[derive(Debug, Default)]
struct Settling {
    handed_over: u64,
    /// An earlier `handed_over` and the mover's ticket at that time.
    awaited: (u64, u64),
    settled: u64,
}

impl Settling {
    /// Returns whether `settled` rose.
    fn advance(&mut self, mover: &Mover) -> bool {
        if self.settled == self.handed_over {
            return false;
        }
        if self.awaited.0 == self.settled {
            self.awaited = (self.handed_over, mover.ticket());
        }
        let done = self.awaited.1 <= mover.reached();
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
    pub outlet: Outlet,
    /// How many operations have been sent at least once.
    taken: u64,
    /// How many operations the target has had, or will have once the wire delivers.
    sent: u64,
    /// The gets whose data has not begun to come: each one's place among the operations, and where
    /// its data goes.
    gets: VecDeque<(u64, Payload)>,
    /// The gets whose data is whole.
    answered: u64,
    completions: Settling,
}

impl Initiator {
    pub fn new(outlet: Outlet) -> Self {
        Self {
            outlet,
            taken: 0,
            sent: 0,
            answered: 0,
            gets: VecDeque::with_capacity(WINDOW),
            completions: Settling::default(),
        }
    }

    /// Reports completions whose data is in place. Returns whether there were any.
    pub fn settle(&mut self, mover: &Mover) -> bool {
        let rose = self.completions.advance(mover);
        if rose {
            self.outlet.complete(self.completions.settled);
        }
        rose
    }

    pub fn received(&self) -> u64 {
        self.answered
    }

    /// Whether nothing waits for the peer.
    pub fn is_idle(&self) -> bool {
        self.outlet.held() == 0
    }

    /// Goes back to where the target has got. Returns what it lacks of the frame there.
    pub fn rewind(&mut self, Position { count, within }: Position) -> Result<Body, Broken> {
        let first = self.completions.handed_over;
        if count < first || count.saturating_add(within.is_some().into()) > self.taken {
            return Err(Broken::ASTRAY);
        }
        self.sent = count;
        let Some(done) = within else { return Ok(Body::None) };
        self.next_frame().and_then(|(_, body)| body.rest_from(done)).ok_or(Broken::ASTRAY)
    }

    /// Whether the target can have finished `count` operations. It answers gets before it counts them.
    fn is_plausible(&self, count: u64) -> bool {
        (self.completions.handed_over..=self.sent).contains(&count)
            && self.gets.front().is_none_or(|&(get, _)| get >= count)
    }
}

impl Writer for Initiator {
    fn has_frames(&self) -> bool {
        self.sent - self.completions.handed_over < self.outlet.held() as u64
    }

    #[inline(always)]
    fn next_frame(&mut self) -> Option<(Frame, Body)> {
        let (operation, stripes) =
            self.outlet.get((self.sent - self.completions.handed_over) as usize)?;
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
        _: &mut Mover,
        _: &WindowTable,
    ) -> Result<Option<Payload>, Broken> {
        match frame {
            Frame::Data => Ok(Some(self.gets.pop_front().ok_or(Broken::GARBLED)?.1)),
            Frame::Completed(count) if self.is_plausible(count) => {
                self.outlet.forget((count - self.completions.handed_over) as usize);
                self.completions.handed_over = count;
                Ok(None)
            }
            Frame::Refused(Span { place, length, .. }) => Err(Broken::Refused(format!(
                "{length} bytes at offset {} of its key {:#x}: it has deregistered that window",
                place.offset, place.key
            ))),
            _ => Err(Broken::GARBLED),
        }
    }

    fn payload_placed(&mut self) {
        self.answered += 1;
    }

    fn is_deaf(&self) -> bool {
        false
    }
}

/// The end that applies operations to its own memory.
#[derive(Debug)]
pub(super) struct Target {
    member: Member,
    peer: usize,
    /// The latest gets, oldest first. The initiator has the data of all before them.
    gets: VecDeque<Span>,
    /// How many gets came before those.
    forgotten: u64,
    /// How many of those have had their data sent.
    answered: usize,
    applied: Settling,
    acknowledged: u64,
    refusal: Refusal,
}

/// After a refusal nothing is applied, since a later signal would vouch for bytes that never landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Refusal {
    None,
    Unsent(Span),
    Sent(Span),
}

impl Target {
    pub fn new(member: Member, peer: usize) -> Self {
        let gets = VecDeque::with_capacity(WINDOW);
        Self {
            member,
            peer,
            gets,
            forgotten: 0,
            answered: 0,
            applied: Settling::default(),
            acknowledged: 0,
            refusal: Refusal::None,
        }
    }

    /// Notes what has taken effect. Returns whether there is more to acknowledge.
    pub fn settle(&mut self, mover: &Mover) -> bool {
        self.applied.advance(mover)
    }

    /// Whether something has been received but not answered.
    pub fn owes_reply(&self) -> bool {
        self.acknowledged != self.applied.handed_over || self.has_frames()
    }

    pub fn received(&self) -> u64 {
        self.applied.handed_over
    }

    /// Goes back to where the initiator has got. Returns what it lacks of the frame there.
    pub fn rewind(&mut self, Position { count, within }: Position) -> Result<Body, Broken> {
        let answered = count.checked_sub(self.forgotten).ok_or(Broken::ASTRAY)?;
        if answered.saturating_add(within.is_some().into()) > self.gets.len() as u64 {
            return Err(Broken::ASTRAY);
        }
        // The last acknowledgement and the refusal may have been lost too.
        (self.answered, self.acknowledged) = (answered as usize, 0);
        if let Refusal::Sent(span) = self.refusal {
            self.refusal = Refusal::Unsent(span);
        }
        let Some(done) = within else { return Ok(Body::None) };
        self.next_frame().and_then(|(_, body)| body.rest_from(done)).ok_or(Broken::ASTRAY)
    }

    #[cold]
    fn refuse(&mut self, span: Span, miss: Miss) {
        let Span { place, length, .. } = span;
        tracing::warn!(
            "rank {} refuses rank {} access to {length} bytes at offset {} of key {:#x}: {miss}",
            self.member.rank,
            self.peer,
            place.offset,
            place.key
        );
        self.refusal = Refusal::Unsent(span);
    }
}

impl Reader for Target {
    #[inline(always)]
    fn frame(
        &mut self,
        frame: Frame,
        mover: &mut Mover,
        windows: &WindowTable,
    ) -> Result<Option<Payload>, Broken> {
        let span = match frame {
            Frame::Put(span) => span,
            Frame::Get(span) if self.gets.len() - self.answered < WINDOW => span,
            Frame::Add { place, .. } => Span { place, length: 8, stripes: Stripes::ALL },
            _ => return Err(Broken::GARBLED),
        };
        let mut own = windows.own(self.member.group, self.member.rank, span.place, span.length);
        if matches!(frame, Frame::Add { .. })
            && own.is_ok_and(|address| !address.at.is_multiple_of(8))
        {
            own = Err(Miss::Alignment);
        }
        match (own, frame) {
            (Err(miss), _) => self.refuse(span, miss),
            (Ok(address), Frame::Add { addend, .. }) => {
                // SAFETY: the value is aligned, and its window outlasts the mover's work on it.
                unsafe { mover.add_to_own(address, addend)? };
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

    fn is_deaf(&self) -> bool {
        self.refusal != Refusal::None
    }
}

impl Writer for Target {
    fn has_frames(&self) -> bool {
        let can_refuse = matches!(self.refusal, Refusal::Unsent(_))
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
            Refusal::Unsent(span) if self.has_frames() => {
                self.refusal = Refusal::Sent(span);
                Some((Frame::Refused(span), Body::None))
            }
            _ => None,
        }
    }
}

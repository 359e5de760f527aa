//! The two ends of a stream's protocol, apart from wires and staging.

use std::collections::VecDeque;
use std::sync::Arc;

use super::channel::{Channel, WINDOW};
use super::connection::Broken;
use super::frame::{Frame, Payload, Span, Stripes};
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
    pub channel: Arc<Channel>,
    stripes: Stripes,
    sent: u64,
    /// Where the unanswered gets go, oldest first.
    gets: VecDeque<Payload>,
    completions: Settling,
}

impl Initiator {
    pub fn new(channel: Arc<Channel>, stripes: Stripes) -> Self {
        Self {
            channel,
            stripes,
            sent: 0,
            gets: VecDeque::with_capacity(WINDOW),
            completions: Settling::default(),
        }
    }

    /// Reports completions whose data is in place. Returns whether there were any.
    pub fn settle(&mut self, mover: &Mover) -> bool {
        let rose = self.completions.advance(mover);
        if rose {
            self.channel.complete(self.completions.settled);
        }
        rose
    }
}

impl Writer for Initiator {
    fn has_frames(&self) -> bool {
        !self.channel.operations.is_empty()
    }

    fn next_frame(&mut self) -> Option<(Frame, Body)> {
        let mut operation = self.channel.operations.pop()?;
        let span =
            Span { place: *operation.remote(), length: operation.length(), stripes: self.stripes };
        self.sent += 1;
        Some(match operation {
            Operation::Put { local, .. } => {
                (Frame::Put(span), Body::Memory(Payload::new(local, span)))
            }
            Operation::PutInline { bytes, length, .. } => {
                (Frame::Put(span), Body::Inline(bytes.into_iter().take(length as usize).collect()))
            }
            Operation::Get { local, .. } => {
                self.gets.push_back(Payload::new(local, span));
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
            Frame::Data => self.gets.pop_front().ok_or(Broken::GARBLED).map(Some),
            Frame::Completed(count)
                if (self.completions.handed_over..=self.sent).contains(&count) =>
            {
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

    fn payload_placed(&mut self) {}

    fn is_deaf(&self) -> bool {
        false
    }
}

/// The end that applies operations to its own memory.
#[derive(Debug)]
pub(super) struct Target {
    member: Member,
    peer: usize,
    /// Gets whose data has not been sent, oldest first.
    gets: VecDeque<Span>,
    applied: Settling,
    acknowledged: u64,
    refusal: Refusal,
}

/// After a refusal nothing is applied, since a later signal would vouch for bytes that never landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Refusal {
    None,
    Unsent(Span),
    Sent,
}

impl Target {
    pub fn new(member: Member, peer: usize) -> Self {
        let gets = VecDeque::with_capacity(WINDOW);
        Self {
            member,
            peer,
            gets,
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

    #[cold]
    fn refuse(&mut self, span: Span, miss: Miss) {
        let Span { place, length, .. } = span;
        log::warn!(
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
    fn frame(
        &mut self,
        frame: Frame,
        mover: &mut Mover,
        windows: &WindowTable,
    ) -> Result<Option<Payload>, Broken> {
        let span = match frame {
            Frame::Put(span) => span,
            Frame::Get(span) if self.gets.len() < WINDOW => span,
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
                unsafe { mover.add(address, addend)? };
                self.applied.handed_over += 1;
            }
            (Ok(_), Frame::Get(_)) => {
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
        !self.gets.is_empty() || self.acknowledged != self.applied.settled || can_refuse
    }

    /// Data comes first, so that an acknowledgement covers only gets that have been answered.
    fn next_frame(&mut self) -> Option<(Frame, Body)> {
        if let Some(span) = self.gets.pop_front() {
            return Some((Frame::Data, Body::Memory(Payload::new(span.place, span))));
        }
        if self.acknowledged != self.applied.settled {
            self.acknowledged = self.applied.settled;
            return Some((Frame::Completed(self.acknowledged), Body::None));
        }
        match self.refusal {
            Refusal::Unsent(span) if self.has_frames() => {
                self.refusal = Refusal::Sent;
                Some((Frame::Refused(span), Body::None))
            }
            _ => None,
        }
    }
}

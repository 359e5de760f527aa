//! Sending operations, and taking their replies and acknowledgements.

use std::collections::VecDeque;

use super::{Completions, word};
use crate::engine::CopyQueue;
use crate::engine::stream::connection::StreamError;
use crate::engine::stream::frame::{Frame, HEADER_BYTES, Payload, Position, Span};
use crate::engine::stream::inbox::Reader;
use crate::engine::stream::operations::{OperationReceiver, WINDOW};
use crate::engine::stream::outbox::{Body, Writer};
use crate::error::Result;
use crate::window::WindowTable;
use crate::wqe::{Atomic, AtomicOperation, Operation};

/// The end that sends operations.
#[derive(Debug)]
pub(in crate::engine::stream) struct Initiator {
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

    /// Returns the second frame of the atomic that is being sent. It travels as the body of the first.
    #[inline(never)]
    fn atomic_frame(&mut self, operation: AtomicOperation, is_new: bool) -> [u8; HEADER_BYTES] {
        let (atomic, place, result) = (operation.atomic(), operation.remote(), operation.result());
        if let Some(result) = result.filter(|_| is_new) {
            self.gets.push_back((self.sent - 1, Payload::new(result, word(place, atomic))));
        }
        let Atomic { form, operands: [value, expected, ..] } = atomic;
        Frame::Atomic { place, form, operands: [value, expected], fetches: result.is_some() }
            .encode()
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
            Operation::Atomic(operation) => {
                let [_, _, masks @ ..] = operation.atomic().operands;
                (Frame::Masks(masks), Body::Inline(self.atomic_frame(operation, is_new).into()))
            }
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

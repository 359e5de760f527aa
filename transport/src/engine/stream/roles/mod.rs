//! The two ends of a stream's protocol, without I/O and staging.

mod initiator;
mod target;

pub(super) use initiator::Initiator;
pub(super) use target::Target;

use super::frame::{Span, Stripes};
use crate::engine::CopyQueue;
use crate::wqe::{Atomic, Place};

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

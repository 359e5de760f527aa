//! The hand-over between the dispatcher, which submits operations, and the lane that sends them.
//!
//! An operation stays in the ring until the peer has acknowledged it, since it may have to be sent again.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rtrb::{Consumer, Producer, RingBuffer};

use super::Stripes;
use crate::error::{Error, Fault, Result};
use crate::queue::Operation;
use crate::sync::AtomicU64;
use crate::threads::Poller;

/// The most operations that a connection has unacknowledged, and so that it carries in a round trip.
/// Both ends rely on it.
pub(super) const WINDOW: usize = if super::IS_MINIATURE { 8 } else { 2048 };
/// The operations of bulk lanes are longer, so fewer keep their connections busy.
const BULK_WINDOW: usize = WINDOW / 2;

#[derive(Debug, Default)]
struct Outcome {
    completed: AtomicU64,
    /// Why nothing more will complete. It matters only to queues that have operations here.
    fault: Fault,
}

/// The dispatcher's end.
#[derive(Debug)]
pub(crate) struct Channel {
    operations: Producer<(Operation, Stripes)>,
    window: u64,
    outcome: Arc<Outcome>,
    lane: Arc<Poller>,
}

/// The lane's end.
#[derive(Debug)]
pub(crate) struct Outlet {
    operations: Consumer<(Operation, Stripes)>,
    outcome: Arc<Outcome>,
    dispatcher: Arc<Poller>,
}

impl Channel {
    pub fn new(lane: Arc<Poller>, dispatcher: Arc<Poller>, is_bulk: bool) -> (Self, Outlet) {
        let window = if is_bulk { BULK_WINDOW } else { WINDOW };
        let ((producer, consumer), outcome) = (RingBuffer::new(window), Arc::<Outcome>::default());
        let outlet = Outlet { operations: consumer, outcome: outcome.clone(), dispatcher };
        (Self { operations: producer, window: window as u64, outcome, lane }, outlet)
    }

    /// How many operations have taken effect.
    pub fn completed(&self) -> u64 {
        self.outcome.completed.load(Ordering::Acquire)
    }

    /// The most operations that it holds.
    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// Whether more can complete.
    pub fn check(&self) -> Result<()> {
        self.outcome.fault.check()
    }

    /// Whether another may follow the `submitted` ones. A broken channel takes any number, so that
    /// their queues learn of the fault.
    pub fn has_room(&self, submitted: u64) -> bool {
        submitted - self.completed() < self.window || self.check().is_err()
    }

    /// Call only if there is room. `wake` is needed unless the lane is the calling thread's.
    #[inline(always)]
    pub fn push(&mut self, operation: Operation, stripes: Stripes, wake: bool) {
        // Only a broken channel can be full.
        let _ = self.operations.push((operation, stripes));
        if wake {
            self.lane.wake();
        }
    }
}

impl Outlet {
    /// How many operations it holds.
    pub(super) fn held(&self) -> usize {
        self.operations.slots()
    }

    /// The operation that is `index` places after the oldest.
    #[inline(always)]
    pub(super) fn get(&mut self, index: usize) -> Option<(Operation, Stripes)> {
        let chunk = self.operations.read_chunk(index + 1).ok()?;
        let (front, back) = chunk.as_slices();
        back.last().or(front.last()).copied()
    }

    /// Drops the oldest `count` operations, which it must hold.
    pub(super) fn forget(&mut self, count: usize) {
        self.operations.read_chunk(count).expect("they have been sent").commit_all();
    }

    pub(super) fn complete(&self, count: u64) {
        self.outcome.completed.store(count, Ordering::Release);
        self.dispatcher.wake();
    }

    pub(super) fn fail(&self, error: Error) {
        self.outcome.fault.note(error);
        self.dispatcher.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::model::{check, reads, shadow_byte, wait_until, writes};

    /// The lane places a get's data, and reads a put's source, before it completes them.
    #[test]
    fn model_a_completion_hands_the_buffers_back() {
        check("stream/channel.rs", 2, || {
            static BUFFERS: [u8; 2] = [0; 2];
            let poller = Arc::new(Poller::new().unwrap());
            let (channel, lane) = Channel::new(poller.clone(), poller, false);
            channel.outcome.completed.shadow();
            BUFFERS.iter().for_each(|byte| shadow_byte(byte));
            loom::thread::spawn(move || {
                writes(&BUFFERS[0], 1);
                lane.complete(1);
                reads(&BUFFERS[1], 1);
                lane.complete(2);
            });
            wait_until(|| channel.has_room(WINDOW as u64));
            reads(&BUFFERS[0], 1);
            wait_until(|| channel.completed() == 2);
            writes(&BUFFERS[1], 1);
        });
    }
}

//! The hand-over between the dispatcher, which submits operations, and the progress thread that sends them.
//!
//! An operation stays in the ring until the peer has acknowledged it, since it may have to be sent again.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use rtrb::{Consumer, Producer, RingBuffer};

use super::Stripes;
use crate::engine::link::{Failure, LinkError};
use crate::runtime::Poller;
use crate::sync::AtomicU64;
use crate::wqe::Operation;

/// The most operations that a connection has unacknowledged, and so that it carries in a round trip.
/// Both ends rely on it.
pub(super) const WINDOW: usize = if super::HAS_TEST_SIZES { 8 } else { 2048 };
/// The operations of the stream threads are longer, so fewer keep their connections busy.
const BULK_WINDOW: usize = WINDOW / 2;

#[derive(Debug, Default)]
struct Outcome {
    completed: AtomicU64,
    /// Why nothing more will complete. It matters only to queues that have operations here.
    failure: OnceLock<Arc<LinkError>>,
}

/// The dispatcher's end.
#[derive(Debug)]
pub(crate) struct OperationSender {
    operations: Producer<(Operation, Stripes)>,
    window: u64,
    outcome: Arc<Outcome>,
    thread: Arc<Poller>,
}

/// The progress thread's end.
#[derive(Debug)]
pub(crate) struct OperationReceiver {
    operations: Consumer<(Operation, Stripes)>,
    outcome: Arc<Outcome>,
    dispatcher: Arc<Poller>,
}

impl OperationSender {
    pub fn new(
        thread: Arc<Poller>,
        dispatcher: Arc<Poller>,
        is_bulk: bool,
    ) -> (Self, OperationReceiver) {
        let window = if is_bulk { BULK_WINDOW } else { WINDOW };
        let ((producer, consumer), outcome) = (RingBuffer::new(window), Arc::<Outcome>::default());
        let operations =
            OperationReceiver { operations: consumer, outcome: outcome.clone(), dispatcher };
        (Self { operations: producer, window: window as u64, outcome, thread }, operations)
    }

    /// How many operations have taken effect.
    pub fn completed(&self) -> u64 {
        self.outcome.completed.load(Ordering::Acquire)
    }

    /// The most operations that it holds.
    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// Returns why nothing more will complete, if the connection has failed.
    pub fn failure(&self) -> Failure {
        self.outcome.failure.get().cloned()
    }

    /// Whether another may follow the `submitted` ones. A failed connection takes any number, so that
    /// their queues learn of the fault.
    pub fn has_room(&self, submitted: u64) -> bool {
        submitted - self.completed() < self.window || self.outcome.failure.get().is_some()
    }

    /// Submits an operation, for which there must be room. `wake` is needed unless the calling thread drives
    /// the connection itself.
    #[inline(always)]
    pub fn push(&mut self, operation: Operation, stripes: Stripes, wake: bool) {
        // The ring can be full only after the connection has failed.
        let _ = self.operations.push((operation, stripes));
        if wake {
            self.thread.wake();
        }
    }
}

impl OperationReceiver {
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

    pub(super) fn fail(&self, error: LinkError) {
        self.outcome.failure.get_or_init(|| Arc::new(error));
        self.dispatcher.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::model::{check, reads, shadow_byte, wait_until, writes};

    /// The progress thread places a get's data, and reads a put's source, before it completes them.
    #[test]
    fn model_a_completion_hands_the_buffers_back() {
        check("stream/operations.rs", 2, || {
            static BUFFERS: [u8; 2] = [0; 2];
            let poller = Arc::new(Poller::new().unwrap());
            let (sender, thread) = OperationSender::new(poller.clone(), poller, false);
            sender.outcome.completed.shadow();
            BUFFERS.iter().for_each(|byte| shadow_byte(byte));
            loom::thread::spawn(move || {
                writes(&BUFFERS[0], 1);
                thread.complete(1);
                reads(&BUFFERS[1], 1);
                thread.complete(2);
            });
            wait_until(|| sender.has_room(WINDOW as u64));
            reads(&BUFFERS[0], 1);
            wait_until(|| sender.completed() == 2);
            writes(&BUFFERS[1], 1);
        });
    }
}

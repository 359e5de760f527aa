//! The hand-over between the dispatcher, which submits operations, and the lane that sends them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam_queue::ArrayQueue;

use crate::error::{Error, Fault};
use crate::queue::Operation;
use crate::sync::AtomicU64;
use crate::threads::Poller;

/// The most operations that a connection has unacknowledged. Both ends rely on it.
pub(super) const WINDOW: usize = if super::IS_MINIATURE { 8 } else { 512 };

#[derive(Debug)]
pub(crate) struct Channel {
    pub(super) operations: ArrayQueue<Operation>,
    completed: AtomicU64,
    /// Why nothing more will complete. It matters only to queues that have operations here.
    pub fault: Fault,
    lane: Arc<Poller>,
    dispatcher: Arc<Poller>,
}

impl Channel {
    pub fn new(lane: Arc<Poller>, dispatcher: Arc<Poller>) -> Self {
        let (operations, completed) = (ArrayQueue::new(WINDOW), AtomicU64::default());
        Self { operations, completed, fault: Fault::default(), lane, dispatcher }
    }

    /// How many operations have taken effect.
    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Acquire)
    }

    /// Whether another may follow the `submitted` ones. A broken channel takes any number, so that
    /// their queues learn of the fault.
    pub fn has_room(&self, submitted: u64) -> bool {
        submitted - self.completed() < WINDOW as u64 || self.fault.check().is_err()
    }

    /// Call only if there is room. `wake` is needed unless the lane is the calling thread's.
    #[inline(always)]
    pub fn push(&self, operation: Operation, wake: bool) {
        // Only a broken channel can be full.
        let _ = self.operations.push(operation);
        if wake {
            self.lane.wake();
        }
    }

    pub(super) fn complete(&self, count: u64) {
        self.completed.store(count, Ordering::Release);
        self.dispatcher.wake();
    }

    pub(super) fn fail(&self, error: Error) {
        self.fault.note(error);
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
            let channel = Arc::new(Channel::new(poller.clone(), poller));
            channel.completed.shadow();
            BUFFERS.iter().for_each(|byte| shadow_byte(byte));
            let lane = channel.clone();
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

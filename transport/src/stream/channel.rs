//! The hand-over between the dispatcher, which submits operations, and the lane that sends them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_queue::ArrayQueue;

use crate::error::{Error, Fault};
use crate::queue::Operation;
use crate::threads::Poller;

/// The most operations that a connection has unacknowledged. Both ends rely on it.
pub(super) const WINDOW: usize = 512;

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
        let (operations, completed) = (ArrayQueue::new(WINDOW), AtomicU64::new(0));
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

//! A set's queue pairs to one peer, whose doorbells wait until both ends are connected.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Once};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::mlx5::Mlx5Backend;
use crate::mlx5::pairs::QueuePairs;
use crate::mlx5::queue_set::connect_pairs;
use crate::mlx5::view::QueueView;

pub(super) struct PeerQueues {
    /// One for each context, in host memory.
    pub pairs: Arc<QueuePairs>,
    pub view: QueueView,
    /// It completes when a poster has had the peer asked.
    pub asked: Once,
    /// Whether this end is connected. Until `may_ring` is set, this lock also guards the queues' ready indices.
    is_connected: Mutex<bool>,
    /// Whether the peer's end is known to be connected too.
    may_ring: AtomicBool,
}

impl PeerQueues {
    pub fn new(pairs: Arc<QueuePairs>) -> Self {
        Self {
            view: QueueView::new(pairs.clone()),
            pairs,
            asked: Once::new(),
            is_connected: Mutex::new(false),
            may_ring: AtomicBool::new(false),
        }
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.pairs.queues.iter().map(|queue| queue.number).collect()
    }

    fn ready_index(&self, context: usize) -> &AtomicU64 {
        // SAFETY: the queue pairs are in host memory, and the offset comes from their array.
        unsafe { self.pairs.index(self.pairs.array.ready_index(context)) }
    }

    /// Connects the queue pairs to those that `faced` names, unless that has been done.
    pub fn connect(&self, backend: &Mlx5Backend, faced: &[u32]) -> Result<()> {
        let (count, contexts) = (faced.len(), self.pairs.queues.len());
        if count != contexts {
            return Err(Error::Internal(format!("{count} queue pairs cannot face {contexts}")));
        }
        let mut is_connected = self.is_connected.lock();
        if !*is_connected {
            connect_pairs(backend, &self.pairs, faced)?;
            backend.add_set(&self.pairs);
            *is_connected = true;
        }
        Ok(())
    }

    /// Rings for what has been posted so far, and lets posters ring from now on. Call this once, when both
    /// ends are connected.
    pub fn release(&self) {
        let _lock = self.is_connected.lock();
        for context in 0..self.pairs.queues.len() {
            let end = self.ready_index(context).load(Ordering::Acquire);
            if end > 0 {
                // SAFETY: the record is in host memory, and no poster rings before `may_ring` is set.
                unsafe { self.pairs.ring(context, end) };
            }
        }
        self.may_ring.store(true, Ordering::Release);
    }

    /// Announces the WQEs before `end`, to the card or else to [`PeerQueues::release`].
    ///
    /// # Safety
    /// One thread at a time may publish to a queue.
    pub unsafe fn publish(&self, context: usize, end: u64) {
        if !self.may_ring.load(Ordering::Acquire) {
            let _lock = self.is_connected.lock();
            if !self.may_ring.load(Ordering::Acquire) {
                return self.ready_index(context).store(end, Ordering::Release);
            }
        }
        // SAFETY: the queue pairs are in host memory, and the rest is passed on to the caller.
        unsafe { self.pairs.publish(context, end) }
    }
}

//! A set's queue pairs to one peer, whose doorbells wait until both ends are connected.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::mlx5::Mlx5Backend;
use crate::mlx5::connect::Patience;
use crate::mlx5::pairs::QueuePairs;
use crate::mlx5::view::QueueView;

/// What a rank tells its peer of its queue pairs.
#[derive(Serialize, Deserialize)]
pub(super) struct End {
    /// By context.
    numbers: Vec<u32>,
    /// The ECE options that it offers, or has taken once it is connected.
    ece: u32,
}

pub(super) struct PeerQueues {
    /// One for each context, in host memory.
    pub pairs: Arc<QueuePairs>,
    pub view: QueueView,
    /// It completes when a poster has had the peer asked.
    pub asked: Once,
    /// The ECE options with which this end is connected, once it is. Until `may_ring` is set, this lock also
    /// guards the queues' ready indices.
    connected: Mutex<Option<u32>>,
    /// Whether the peer's end is known to be connected too.
    may_ring: AtomicBool,
}

impl PeerQueues {
    pub fn new(pairs: Arc<QueuePairs>) -> Self {
        Self {
            view: QueueView::new(pairs.clone()),
            pairs,
            asked: Once::new(),
            connected: Mutex::new(None),
            may_ring: AtomicBool::new(false),
        }
    }

    pub fn end(&self, backend: &Mlx5Backend) -> End {
        let offer = self.pairs.pairs.first().filter(|_| backend.uses_ece).map_or(0, |it| it.ece());
        let numbers = self.pairs.queues.iter().map(|queue| queue.number).collect();
        End { numbers, ece: self.connected.lock().unwrap_or(offer) }
    }

    fn ready_index(&self, context: usize) -> &AtomicU64 {
        // SAFETY: the queue pairs are in host memory, and the offset comes from their array.
        unsafe { self.pairs.index(self.pairs.array.ready_index(context)) }
    }

    /// Connects the queue pairs to those that `faced` names, unless that has been done.
    pub fn connect(&self, backend: &Mlx5Backend, faced: &End) -> Result<()> {
        let (count, contexts) = (faced.numbers.len(), self.pairs.queues.len());
        if count != contexts {
            return Err(Error::Internal(format!("{count} queue pairs cannot face {contexts}")));
        }
        let mut connected = self.connected.lock();
        if connected.is_some() {
            return Ok(());
        }
        let (rank, peer) = (backend.member.rank, self.pairs.shape.peers[0]);
        // This holds up the RDMA thread, so it gets a smaller share of the timeout than a set-up does.
        let deadline = Instant::now().checked_add(backend.timeout / 4);
        let patience = Patience { deadline, must_stop: &|| backend.abort.fault().check().is_err() };
        let path = backend.path(peer, self.pairs.shape.class, patience)?;
        let watched = backend.monitor.prepare(self.pairs.clone());
        let (ece, mut taken) = (if peer == rank { 0 } else { faced.ece }, 0);
        for (context, (pair, &number)) in self.pairs.pairs.iter().zip(&faced.numbers).enumerate() {
            let turn = (peer != rank).then_some((rank + peer + context) as u32);
            taken = pair.connect_with_ece(&path, number, turn, ece)?;
        }
        backend.add_set(watched);
        *connected = Some(taken);
        Ok(())
    }

    /// Rings for what has been posted so far, and lets posters ring from now on. Call this once, when both
    /// ends are connected.
    pub fn release(&self) {
        let _lock = self.connected.lock();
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
            let _lock = self.connected.lock();
            if !self.may_ring.load(Ordering::Acquire) {
                return self.ready_index(context).store(end, Ordering::Release);
            }
        }
        // SAFETY: the queue pairs are in host memory, and the rest is passed on to the caller.
        unsafe { self.pairs.publish(context, end) }
    }
}

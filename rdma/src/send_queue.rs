//! One queue pair's send queue: batching, room and completion.
//!
//! Work requests get consecutive indices from 1 as they are pushed (`wr_index`). They complete in
//! order, so one counter says which are done, and only some need to be signalled.

use std::time::{Duration, Instant};

use genever_verbs::{self as verbs, Batch, LocalSpan, Operation, QueuePair, RemoteAddress};

use crate::MAX_TRANSFER;
use crate::packets::Packets;

/// The least that a port's maximum message size may be. The largest transfer, split into messages
/// of this size, still fits a queue of [`DATA_QUEUE_DEPTH`].
pub(crate) const SMALLEST_MAX_MESSAGE: u32 = 4 << 20;
/// The depth of a send queue that carries users' transfers.
pub(crate) const DATA_QUEUE_DEPTH: usize = 512;
const _: () = assert!(MAX_TRANSFER / (SMALLEST_MAX_MESSAGE as usize) < DATA_QUEUE_DEPTH);

/// Every so many requests one is signalled, so that slots are freed even while a long batch runs.
const SIGNAL_EVERY: u64 = 64;
/// A work request's id holds its queue's index above this many bits. They hold the request's index,
/// or a receive's slot.
const INDEX_SHIFT: u32 = 56;

pub(crate) struct SendQueue {
    pub queue_pair: QueuePair,
    /// The index of its port among those of the connection's NIC.
    pub port: usize,
    pub packets: Packets,
    batch: Batch,
    index: usize,
    depth: usize,
    pushed: u64,
    completed: u64,
    /// The last completed request, and since when the next one has been seen waiting.
    awaited: Option<(u64, Instant)>,
}

/// Splits a work request's id into its queue's index, and the request's index or the receive's
/// slot.
pub(crate) fn split_id(id: u64) -> (usize, u64) {
    ((id >> INDEX_SHIFT) as usize, id & ((1 << INDEX_SHIFT) - 1))
}

impl SendQueue {
    pub fn new(queue_pair: QueuePair, index: usize, port: usize, depth: usize) -> Self {
        let batch = Batch::with_capacity(depth);
        let packets = Packets::default();
        Self {
            queue_pair,
            port,
            packets,
            batch,
            index,
            depth,
            pushed: 0,
            completed: 0,
            awaited: None,
        }
    }

    /// How many more requests may be pushed. Callers must check this before they push.
    pub fn room(&self) -> usize {
        self.depth - (self.pushed - self.completed) as usize
    }

    /// The index of the last request that was pushed.
    pub fn last_index(&self) -> u64 {
        self.pushed
    }

    pub fn has_completed(&self, wr_index: u64) -> bool {
        self.completed >= wr_index
    }

    /// Returns for how long this has found the same request waiting.
    pub fn silence(&mut self, now: Instant) -> Duration {
        let same = self.awaited.filter(|&(completed, _)| completed == self.completed);
        self.awaited = (!self.is_idle()).then_some(same.unwrap_or((self.completed, now)));
        self.awaited.map_or(Duration::ZERO, |(_, since)| now - since)
    }

    pub fn is_idle(&self) -> bool {
        self.has_completed(self.pushed)
    }

    pub fn complete(&mut self, wr_index: u64) {
        self.completed = wr_index;
    }

    pub fn push(&mut self, operation: Operation, local: LocalSpan) {
        self.append(local.len, |batch, id| batch.push(id, operation, local, false));
    }

    /// Pushes a request that starts only when all earlier reads and adds have finished.
    pub fn push_fenced(&mut self, operation: Operation, local: LocalSpan) {
        self.append(local.len, |batch, id| batch.push(id, operation, local, true));
    }

    pub fn push_inline_write(&mut self, bytes: &[u8], to: RemoteAddress) {
        self.append(bytes.len() as u32, |batch, id| batch.push_inline_write(id, bytes, to));
    }

    /// Pushes a read or a write as `len.div_ceil(max_message)` requests.
    pub fn push_pieces(
        &mut self,
        operation: fn(RemoteAddress) -> Operation,
        (local, remote): (LocalSpan, RemoteAddress),
        max_message: u32,
    ) {
        for offset in (0..local.len).step_by(max_message as usize) {
            let (local, remote) =
                part((local, remote), offset, max_message.min(local.len - offset));
            self.push(operation(remote), local);
        }
    }

    fn append(&mut self, len: u32, add: impl FnOnce(&mut Batch, u64)) {
        debug_assert!(self.room() > 0);
        self.pushed += 1;
        self.packets.add(len);
        let id = self.id(self.pushed);
        add(&mut self.batch, id);
        if self.pushed.is_multiple_of(SIGNAL_EVERY) {
            self.batch.signal_last();
        }
    }

    pub fn post(&mut self) -> verbs::Result<()> {
        self.batch.signal_last();
        self.queue_pair.post(&mut self.batch)
    }

    pub fn post_receive(&mut self, slot: usize, into: LocalSpan) -> verbs::Result<()> {
        self.queue_pair.post_receive(self.id(slot as u64), into)
    }

    fn id(&self, number: u64) -> u64 {
        (self.index as u64) << INDEX_SHIFT | number
    }
}

/// Returns the part of a transfer that starts at `offset` and has `len` bytes.
pub(crate) fn part(
    (local, remote): (LocalSpan, RemoteAddress),
    offset: u32,
    len: u32,
) -> (LocalSpan, RemoteAddress) {
    let offset = u64::from(offset);
    (
        LocalSpan { address: local.address + offset, len, ..local },
        RemoteAddress { address: remote.address + offset, ..remote },
    )
}

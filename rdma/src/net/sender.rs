//! The sending end of a net connection.

use std::collections::VecDeque;

use genever_verbs::{LocalSpan, Operation, RemoteAddress};
use zerocopy::IntoBytes;

use super::wire::{BLOCK, ClearToSend, StripeEnd};
use super::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, Receiver, RequestId};
use crate::Result;
use crate::connection::{Connection, ConnectionSpec, RecvCompletion};
use crate::handshake::Role;
use crate::send_queue::{DATA_QUEUE_DEPTH, part};

/// Messages are not split finer than this: small ones take turns on the queue pairs instead.
const MIN_STRIPE: u32 = 8 * BLOCK;

/// The sending end of a connection for tagged messages.
pub struct Sender {
    connection: Connection,
    /// The CTS messages that still have unfilled buffers, oldest first.
    pending_cts: VecDeque<ClearToSend>,
    /// Which buffers of the oldest CTS have been sent to.
    matched: [bool; MAX_GROUP],
    /// The size of each outstanding send, by id.
    sizes: [Option<usize>; MAX_REQUESTS],
    free: Vec<usize>,
    /// For each request id and queue, the index of the work request that the send waits for.
    wr_indices: Vec<u64>,
    next_queue: usize,
}

impl Role for Sender {
    const SPEC: &'static ConnectionSpec = &ConnectionSpec {
        role: "Sender",
        striped: true,
        loopback: false,
        // Two requests for every send, and the heartbeat.
        send_depth: DATA_QUEUE_DEPTH + 1,
        receive_depth: MAX_RECEIVES,
        receive_len: size_of::<ClearToSend>(),
        own_len: 0,
    };
    type Peer = Receiver;

    fn from_connection(connection: Connection) -> Self {
        Self {
            pending_cts: VecDeque::with_capacity(MAX_RECEIVES),
            matched: [false; MAX_GROUP],
            sizes: [None; MAX_REQUESTS],
            free: (0..MAX_REQUESTS).rev().collect(),
            wr_indices: vec![0; MAX_REQUESTS * connection.peer_queue_count],
            next_queue: 0,
            connection,
        }
    }
}

impl Sender {
    /// Sends a message into the buffer with its tag in the receiver's oldest unfilled group.
    /// `None` means "not now": there is no such buffer yet, or no room.
    pub fn send(&mut self, message: Buffer<'_>) -> Result<Option<RequestId>> {
        self.connection.progress()?;
        let local = message.span(&self.connection.nic)?;
        while let Some(received) = self.connection.poll_receive()? {
            self.accept_cts(&received)?;
        }
        let (Some((cts, buffer)), Some(&id)) = (self.find(message.tag), self.free.last()) else {
            return self.connection.heartbeat().map(|()| None);
        };
        let (target, count) = (cts.targets[buffer], usize::from(cts.count.get()));
        if local.len > target.len.get() {
            return Err(self.connection.nic.bad_request(format!(
                "a message of {} bytes with tag {} exceeds its receive buffer of {} bytes \
                 (do all ranks call the same collective with the same size?)",
                local.len, message.tag, target.len
            )));
        }
        let remote = match local.len {
            0 => self.connection.peer_at(0),
            _ => RemoteAddress { address: target.address.get(), rkey: target.rkey.get() },
        };
        if !self.post_stripes(id, (local, remote), cts.slot.get().into(), buffer)? {
            return Ok(None);
        }
        self.free.pop();
        self.sizes[id] = Some(message.len);
        self.matched[buffer] = true;
        if !self.matched[..count].contains(&false) {
            self.pending_cts.pop_front();
            self.matched = [false; MAX_GROUP];
        }
        Ok(Some(RequestId(id)))
    }

    /// The message's size once it has been delivered. The id is free from then on.
    pub fn test(&mut self, RequestId(id): RequestId) -> Result<Option<usize>> {
        self.connection.progress()?;
        let Some(Some(size)) = self.sizes.get(id).copied() else {
            return Err(self.connection.nic.bad_request(format!("send {id} is not outstanding")));
        };
        let wr_indices = &self.wr_indices[id * self.connection.peer_queue_count..];
        if !self
            .connection
            .queues
            .iter()
            .zip(wr_indices)
            .all(|(queue, &wr_index)| queue.has_completed(wr_index))
        {
            return Ok(None);
        }
        self.sizes[id] = None;
        self.free.push(id);
        Ok(Some(size))
    }

    fn accept_cts(&mut self, received: &RecvCompletion) -> Result<()> {
        let mut cts = ClearToSend::default();
        self.connection.memory.read(Self::SPEC.slot_offset(received.slot), cts.as_mut_bytes());
        let count = usize::from(cts.count.get());
        let valid = received.queue == 0
            && (1..=MAX_GROUP).contains(&count)
            && received.len == cts.wire_len()
            && usize::from(cts.slot.get()) < MAX_RECEIVES
            && self.pending_cts.len() < MAX_RECEIVES
            && cts.targets[..count]
                .iter()
                .all(|target| target.address.get().checked_add(target.len.get().into()).is_some());
        if !valid {
            let problem =
                format!("a bad clear-to-send message of {count} buffers for receive {}", cts.slot);
            return Err(self.connection.protocol_error(problem));
        }
        self.pending_cts.push_back(cts);
        self.connection.post_receive(received.queue, received.slot)
    }

    fn find(&self, tag: i32) -> Option<(&ClearToSend, usize)> {
        let cts = self.pending_cts.front()?;
        let mut buffers = 0..usize::from(cts.count.get());
        Some((cts, buffers.find(|&at| !self.matched[at] && cts.targets[at].tag == tag)?))
    }

    /// Posts all of a message, or returns false if there is no room for all of it.
    fn post_stripes(
        &mut self,
        id: usize,
        whole: (LocalSpan, RemoteAddress),
        slot: usize,
        buffer: usize,
    ) -> Result<bool> {
        let len = whole.0.len;
        let queue_count = self.connection.peer_queue_count;
        let max_message = self.connection.peer.max_message;
        let stripe_len = len.div_ceil(queue_count as u32).max(MIN_STRIPE).next_multiple_of(BLOCK);
        let stripes = len.div_ceil(stripe_len).max(1) as usize;
        let first_queue = self.next_queue;
        let plan = (0..stripes).map(|stripe| {
            let start = stripe as u32 * stripe_len;
            let len = stripe_len.min(len - start);
            let bulk = len.saturating_sub(1) / BLOCK * BLOCK;
            let (bulk, tail) = (part(whole, start, bulk), part(whole, start + bulk, len - bulk));
            ((first_queue + stripe) % queue_count, bulk, tail)
        });
        let queues = &self.connection.queues;
        if plan.clone().any(|(queue, (bulk, _), _)| {
            queues[queue].room() <= bulk.len.div_ceil(max_message) as usize
        }) {
            return Ok(false);
        }
        // For a queue that this send skips, the index stays that of the id's previous send, which
        // has completed.
        for (index, bulk, (tail, tail_target)) in plan {
            let end = StripeEnd { slot, buffer, stripes, blocks: bulk.0.len / BLOCK };
            let queue = &mut self.connection.queues[index];
            queue.push_pieces(Operation::Write, bulk, max_message);
            queue.push(Operation::WriteWithImmediate(tail_target, end.into()), tail);
            self.wr_indices[id * queue_count + index] = queue.last_index();
            self.connection.post(index)?;
        }
        self.next_queue = (first_queue + stripes) % queue_count;
        Ok(true)
    }
}

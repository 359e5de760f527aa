//! The sending end of a net connection.

use std::collections::VecDeque;
use std::sync::Arc;

use genever_verbs::{LocalSpan, Operation, RemoteAddress};
use zerocopy::IntoBytes;

use super::wire::{BLOCK, ClearToSend, StripeEnd, Target};
use super::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, Receiver, RequestId};
use crate::connection::{Connection, ConnectionSpec, RecvCompletion};
use crate::handshake::Role;
use crate::send_queue::{DATA_QUEUE_DEPTH, part};
use crate::{Nic, Result};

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
        adds: false,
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
    /// The NIC with which messages must be registered. It is another than the handshake was given if
    /// that was not in the peer's subnet.
    pub fn nic(&self) -> &Arc<Nic> {
        &self.connection.nic
    }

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
        if !self.post_stripes(id, (&message, &target), cts.slot.get().into(), buffer)? {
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

    /// Returns both ends of a checked message, with the keys of the ports that `queue` joins.
    fn keyed(&self, queue: usize, message: &Buffer, target: &Target) -> (LocalSpan, RemoteAddress) {
        if message.len == 0 {
            return (LocalSpan::default(), self.connection.peer_at(queue, 0));
        }
        let lkey = message.lkey(self.connection.queues[queue].port);
        let rkey = target.rkeys[self.connection.peer.ends[queue].port].get();
        (
            LocalSpan { address: message.address, len: message.len as u32, lkey },
            RemoteAddress { address: target.address.get(), rkey },
        )
    }

    /// Posts all of a message, or returns false if there is no room for all of it.
    fn post_stripes(
        &mut self,
        id: usize,
        (message, target): (&Buffer, &Target),
        slot: usize,
        buffer: usize,
    ) -> Result<bool> {
        let len = message.len as u32;
        let queue_count = self.connection.peer_queue_count;
        let max_message = self.connection.peer.max_message;
        let stripe_len = len.div_ceil(queue_count as u32).max(MIN_STRIPE).next_multiple_of(BLOCK);
        let stripes = len.div_ceil(stripe_len).max(1) as usize;
        let first_queue = self.next_queue;
        let plan = (0..stripes).map(|stripe| {
            let start = stripe as u32 * stripe_len;
            let len = stripe_len.min(len - start);
            let bulk = len.saturating_sub(1) / BLOCK * BLOCK;
            ((first_queue + stripe) % queue_count, start, bulk, len - bulk)
        });
        let queues = &self.connection.queues;
        if plan
            .clone()
            .any(|(queue, _, bulk, _)| queues[queue].room() <= bulk.div_ceil(max_message) as usize)
        {
            return Ok(false);
        }
        // For a queue that this send skips, the index stays that of the id's previous send, which
        // has completed.
        for (index, start, bulk, tail) in plan {
            let end = StripeEnd { slot, buffer, stripes, blocks: bulk / BLOCK };
            let whole = self.keyed(index, message, target);
            let (tail, tail_target) = part(whole, start + bulk, tail);
            let queue = &mut self.connection.queues[index];
            queue.push_pieces(Operation::Write, part(whole, start, bulk), max_message);
            queue.push(Operation::WriteWithImmediate(tail_target, end.into()), tail);
            self.wr_indices[id * queue_count + index] = queue.last_index();
            self.connection.post(index)?;
        }
        self.next_queue = (first_queue + stripes) % queue_count;
        Ok(true)
    }
}

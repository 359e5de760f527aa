//! The sending end of a net connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use genever_verbs::{LocalSpan, Operation, RemoteAddress};
use zerocopy::IntoBytes;

use super::wire::{BLOCK, ClearToSend, StripeEnd, Target};
use super::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, Receiver, RequestId};
use crate::connection::{Connection, ConnectionSpec, RecvCompletion};
use crate::handshake::Role;
use crate::send_queue::{DATA_QUEUE_DEPTH, part};
use crate::{MAX_MEMBERS, Nic, Result};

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
    /// The number of each one's buffer.
    numbers: [u32; MAX_REQUESTS],
    free: Vec<usize>,
    /// For each request id and queue, the index of the work request that the send waits for.
    wr_indices: Vec<u64>,
    next_queue: usize,
    /// By port: its weight, if the ports are not to carry equal shares, and the bytes that it has been given.
    weights: Option<[u32; MAX_MEMBERS]>,
    posted_bytes: [u64; MAX_MEMBERS],
    /// The stripes of the message that is being sent: each one's queue and length.
    plan: Vec<(usize, u32)>,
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
            numbers: [0; MAX_REQUESTS],
            free: (0..MAX_REQUESTS).rev().collect(),
            wr_indices: vec![0; MAX_REQUESTS * connection.peer_queue_count],
            next_queue: 0,
            weights: None,
            posted_bytes: [0; MAX_MEMBERS],
            plan: Vec::with_capacity(connection.peer_queue_count),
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
        (self.sizes[id], self.numbers[id]) = (Some(message.len), target.number.get());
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

    /// Returns the number that the receiver has given the buffer of an outstanding send.
    pub fn buffer_number(&self, RequestId(id): RequestId) -> u32 {
        self.numbers[id]
    }

    /// Returns for how long the calls of this have found a request unacknowledged.
    pub fn silence(&mut self) -> Duration {
        self.connection.silence()
    }

    /// For each port that the connection uses: the bytes that it has been given, and whether it still has any.
    pub fn loads(&self) -> impl ExactSizeIterator<Item = (u64, bool)> {
        let is_busy =
            |port| self.connection.queues.iter().any(|it| it.port == port && !it.is_idle());
        (0..self.connection.ports().len()).map(move |port| (self.posted_bytes[port], is_busy(port)))
    }

    /// Has the ports carry long messages in proportion to `weights`, and the best one all short messages. With
    /// `None` they carry equal shares.
    pub fn set_weights(&mut self, weights: Option<[u32; MAX_MEMBERS]>) {
        self.weights = weights;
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

    /// Cuts a message of `len` bytes into stripes, at most one for each queue.
    fn plan_stripes(&mut self, len: u32) {
        let queues = &self.connection.queues;
        let in_turn = (self.next_queue..queues.len()).chain(0..self.next_queue);
        self.plan.clear();
        let mut rest = len;
        let Some(weights) = self.weights else {
            let stripe = len.div_ceil(queues.len() as u32).max(MIN_STRIPE).next_multiple_of(BLOCK);
            for queue in in_turn.take(len.div_ceil(stripe).max(1) as usize) {
                self.plan.push((queue, stripe.min(rest)));
                rest -= stripe.min(rest);
            }
            return;
        };
        let weight = |queue: &usize| u64::from(weights[queues[*queue].port]);
        let sum = in_turn.clone().map(|queue| weight(&queue)).sum::<u64>().max(1);
        let best = in_turn.clone().rev().max_by_key(weight).unwrap_or(0);
        for queue in in_turn.filter(|&queue| queue != best && len >= 2 * MIN_STRIPE) {
            let stripe = (u64::from(len) * weight(&queue) / sum) as u32 / BLOCK * BLOCK;
            self.plan.extend((stripe > 0).then_some((queue, stripe)));
            rest -= stripe;
        }
        self.plan.push((best, rest));
    }

    /// Posts all of a message, or returns false if there is no room for all of it.
    fn post_stripes(
        &mut self,
        id: usize,
        (message, target): (&Buffer, &Target),
        slot: usize,
        buffer: usize,
    ) -> Result<bool> {
        self.plan_stripes(message.len as u32);
        let (queue_count, stripes) = (self.connection.peer_queue_count, self.plan.len());
        let max_message = self.connection.peer.max_message;
        let bulk_of = |len: u32| len.saturating_sub(1) / BLOCK * BLOCK;
        let is_full = |&(queue, len): &(usize, u32)| {
            self.connection.queues[queue].room() <= bulk_of(len).div_ceil(max_message) as usize
        };
        if self.plan.iter().any(is_full) {
            return Ok(false);
        }
        // For a queue that this send skips, the index stays that of the id's previous send, which
        // has completed.
        let mut start = 0;
        for &(index, len) in &self.plan {
            let bulk = bulk_of(len);
            let end = StripeEnd { slot, buffer, stripes, blocks: bulk / BLOCK };
            let whole = self.keyed(index, message, target);
            let (tail, tail_target) = part(whole, start + bulk, len - bulk);
            let queue = &mut self.connection.queues[index];
            queue.push_pieces(Operation::Write, part(whole, start, bulk), max_message);
            queue.push(Operation::WriteWithImmediate(tail_target, end.into()), tail);
            self.wr_indices[id * queue_count + index] = queue.last_index();
            self.posted_bytes[queue.port] += u64::from(len);
            self.connection.post(index)?;
            start += len;
        }
        self.next_queue = (self.next_queue + stripes) % queue_count;
        Ok(true)
    }
}

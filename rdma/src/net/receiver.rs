//! The receiving end of a net connection.

use std::sync::Arc;
use std::time::Duration;

use genever_verbs::{Operation, RemoteAddress};
use zerocopy::IntoBytes;

use super::wire::{BLOCK, ClearToSend, StripeEnd, Target};
use super::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, RequestId, Sender};
use crate::connection::{Connection, ConnectionSpec, RecvCompletion};
use crate::handshake::Role;
use crate::{MAX_TRANSFER, Nic, Result, probe};

/// The receiving end of a connection for tagged messages.
pub struct Receiver {
    connection: Connection,
    /// The receives, by request id.
    receives: [Receive; MAX_RECEIVES],
    /// For each outstanding flush, the index of its reads, which is the same on every loopback
    /// queue. The flushes' request ids follow those of the receives.
    flushes: [Option<u64>; MAX_RECEIVES],
}

#[derive(Clone, Copy, Default)]
struct Receive {
    /// How many buffers it has; 0 if the slot is free.
    count: usize,
    /// How many of them are complete.
    filled: usize,
    capacities: [usize; MAX_GROUP],
    sizes: [usize; MAX_GROUP],
    /// How many stripes each buffer still lacks, once its first has come.
    missing: [Option<usize>; MAX_GROUP],
}

impl Role for Receiver {
    const SPEC: &'static ConnectionSpec = &ConnectionSpec {
        role: "Receiver",
        striped: true,
        loopback: true,
        adds: false,
        // The completion of a CTS may come later than the data that answers it.
        send_depth: 2 * MAX_RECEIVES,
        // Every outstanding message may have a stripe on the same queue pair.
        receive_depth: MAX_REQUESTS,
        receive_len: 0,
        own_len: MAX_RECEIVES * size_of::<ClearToSend>(),
    };
    type Peer = Sender;

    fn from_connection(connection: Connection) -> Self {
        Self {
            connection,
            receives: [Receive::default(); MAX_RECEIVES],
            flushes: [None; MAX_RECEIVES],
        }
    }
}

impl Receiver {
    /// The NIC with which buffers must be registered. It is another than the handshake was given if
    /// that was not in the peer's subnet.
    pub fn nic(&self) -> &Arc<Nic> {
        &self.connection.nic
    }

    /// Posts a group of 1 to [`MAX_GROUP`] buffers as one request. Groups are filled in order.
    /// `None` means "not now": [`MAX_RECEIVES`] are outstanding, or the queue is full.
    pub fn receive(&mut self, buffers: &[Buffer<'_>]) -> Result<Option<RequestId>> {
        self.receive_numbered(buffers, &[0; MAX_GROUP])
    }

    /// As [`receive`](Self::receive), with a number for each buffer that [`Sender::buffer_number`] returns.
    pub fn receive_numbered(
        &mut self,
        buffers: &[Buffer<'_>],
        numbers: &[u32; MAX_GROUP],
    ) -> Result<Option<RequestId>> {
        self.connection.progress()?;
        let count = buffers.len();
        if !(1..=MAX_GROUP).contains(&count) {
            let problem = format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}");
            return Err(self.connection.nic.bad_request(problem));
        }
        let free = self.receives.iter().position(|receive| receive.count == 0);
        let Some(slot) = free.filter(|_| self.connection.queues[0].room() > 0) else {
            return Ok(None);
        };
        let mut receive = Receive { count, ..Receive::default() };
        let mut cts = ClearToSend {
            slot: (slot as u16).into(),
            count: (count as u16).into(),
            ..ClearToSend::default()
        };
        for (index, buffer) in buffers.iter().enumerate() {
            let buffer = Buffer { len: buffer.len.min(MAX_TRANSFER), ..*buffer };
            let span = buffer.span(&self.connection.nic)?;
            receive.capacities[index] = buffer.len;
            cts.targets[index] = Target {
                address: span.address.into(),
                len: span.len.into(),
                rkeys: std::array::from_fn(|port| buffer.rkey(port).into()),
                tag: buffer.tag.into(),
                number: numbers[index].into(),
            };
        }
        // The slot's previous CTS was answered, so the peer has received it and it may be
        // overwritten.
        let offset = Self::SPEC.own_offset() + slot * size_of::<ClearToSend>();
        self.connection.memory.write(offset, cts.as_bytes());
        let message = self.connection.own_span(0, offset, cts.wire_len());
        self.connection.queues[0].push(Operation::Send, message);
        self.connection.post(0)?;
        self.receives[slot] = receive;
        Ok(Some(RequestId(slot)))
    }

    /// Makes data that has been received into these buffers of one GPU visible to it, by reading a
    /// byte back over each port's PCIe path. `None` means that all are empty, so nothing is needed.
    pub fn flush(&mut self, buffers: &[Buffer<'_>]) -> Result<Option<RequestId>> {
        self.connection.check()?;
        let Some(last) = buffers.iter().rfind(|buffer| buffer.len != 0) else {
            return Ok(None);
        };
        let address = Buffer { len: 1, ..*last }.span(&self.connection.nic)?.address;
        let Some(slot) = self.flushes.iter().position(Option::is_none) else {
            let problem = format!("more than {MAX_RECEIVES} flushes are outstanding");
            return Err(self.connection.nic.bad_request(problem));
        };
        for loopback in self.connection.peer_queue_count..self.connection.queues.len() {
            let sink = self.connection.own_span(loopback, probe::SINK, 1);
            let queue = &mut self.connection.queues[loopback];
            queue.push(
                Operation::Read(RemoteAddress { address, rkey: last.rkey(queue.port) }),
                sink,
            );
            self.flushes[slot] = Some(queue.last_index());
            self.connection.post(loopback)?;
        }
        Ok(Some(RequestId(MAX_RECEIVES + slot)))
    }

    /// Once a request is done, the size of each message in it; a flush has none. The id is free
    /// from then on.
    pub fn test(&mut self, RequestId(id): RequestId) -> Result<Option<&[usize]>> {
        self.connection.progress()?;
        let flush = id.checked_sub(MAX_RECEIVES).and_then(|slot| self.flushes.get_mut(slot));
        if let Some(flush @ Some(_)) = flush {
            let loopbacks = &self.connection.queues[self.connection.peer_queue_count..];
            let is_done =
                |wr_index: &mut u64| loopbacks.iter().all(|it| it.has_completed(*wr_index));
            return Ok(flush.take_if(is_done).map(|_| &[][..]));
        }
        if self.receives.get(id).is_none_or(|receive| receive.count == 0) {
            return Err(self
                .connection
                .nic
                .bad_request(format!("request {id} is not outstanding")));
        }
        while let Some(received) = self.connection.poll_receive()? {
            self.accept_stripe(&received)?;
        }
        let receive = &mut self.receives[id];
        if receive.filled < receive.count {
            return self.connection.heartbeat().map(|()| None);
        }
        Ok(Some(&receive.sizes[..std::mem::take(&mut receive.count)]))
    }

    /// Returns for how long the calls of this have found a request of this end's unacknowledged.
    pub fn silence(&mut self) -> Duration {
        self.connection.silence()
    }

    /// Stops receiving for good, also after a failure. Then [`arrived`](Self::arrived) knows every message that the
    /// sender may have seen complete, and no buffer changes any more.
    pub fn halt(&mut self) -> Result<()> {
        let receives = &mut self.receives;
        let record = |received: RecvCompletion| {
            if let Some(end) = received.immediate.map(StripeEnd::from) {
                receives[end.slot].record(end, received.len);
            }
        };
        // A queue pair whose receives are all used up has none to flush.
        self.connection.halt(record).map(drop)
    }

    /// Returns the size of the message in one buffer of an outstanding receive, if all of it has come.
    pub fn arrived(&self, RequestId(id): RequestId, buffer: usize) -> Option<usize> {
        let receive = self.receives.get(id)?;
        (*receive.missing.get(buffer)? == Some(0)).then(|| receive.sizes[buffer])
    }

    fn accept_stripe(&mut self, received: &RecvCompletion) -> Result<()> {
        let end = received.immediate.map(StripeEnd::from);
        if end.and_then(|end| self.receives[end.slot].record(end, received.len)).is_none() {
            return Err(self
                .connection
                .protocol_error(format!("data that fits no receive: {end:?}")));
        }
        self.connection.post_receive(received.queue, received.slot)
    }
}

impl Receive {
    /// Counts a stripe that has arrived. Returns `None` if the stripe cannot belong to this
    /// receive.
    fn record(&mut self, end: StripeEnd, tail: usize) -> Option<()> {
        let capacity = *self.capacities[..self.count].get(end.buffer)?;
        let size = self.sizes[end.buffer] + end.blocks as usize * BLOCK as usize + tail;
        let missing = self.missing[end.buffer].unwrap_or(end.stripes).checked_sub(1)?;
        (size <= capacity).then(|| {
            self.sizes[end.buffer] = size;
            self.missing[end.buffer] = Some(missing);
            self.filled += usize::from(missing == 0);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_that_fit_no_receive_are_refused() {
        let mut receive = Receive { count: 1, capacities: [8200; MAX_GROUP], ..Receive::default() };
        let end = StripeEnd { slot: 0, buffer: 0, stripes: 1, blocks: 1 };
        assert_eq!(receive.record(StripeEnd { buffer: 1, ..end }, 8), None, "no such buffer");
        assert_eq!(receive.record(end, 9), None, "too long");
        assert_eq!(receive.record(end, 8), Some(()));
        assert_eq!(receive.record(StripeEnd { blocks: 0, ..end }, 0), None, "already full");
        assert_eq!((receive.filled, receive.sizes[0]), (1, 8200));
    }
}

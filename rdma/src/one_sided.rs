//! Writes, reads and adds on a peer's memory.
//!
//! # Why an add never overtakes a write
//!
//! 1. *On the wire.* Everything goes through one queue pair. Adaptive routing may place the packets
//!    of plain writes out of order, but the responder executes an atomic only after every earlier
//!    request. (So a plain write must never serve as a signal.)
//! 2. *On the peer's PCIe link.* Only a transaction that is itself marked relaxed may pass earlier
//!    writes. An add to a strict region is not, so it pushes even relaxed writes ahead of it.
//! 3. An add to a relaxed region could pass them. A PCIe read cannot, so such an add is preceded by
//!    a read of its word and fenced until that read returns, at the cost of one round trip.
//!
//! # What has landed when a path fails
//!
//! The end that starts operations cannot tell, since acknowledgements get lost too. The other end can:
//! [`OneSided::halt`] stops it and returns its packet sequence number, which [`OneSided::landed`] turns into
//! operations and bytes. The rest can then take another path, and nothing takes effect twice.

use std::collections::VecDeque;
use std::ops::Range;

use genever_verbs::{LocalSpan, MAX_INLINE, Operation, RemoteAddress};

use crate::connection::{Connection, ConnectionSpec};
use crate::handshake::Role;
use crate::packets::{MAX_INCOMPLETE, psn};
use crate::send_queue::{DATA_QUEUE_DEPTH, SendQueue};
use crate::{Error, Region, RemoteRegion, Result, probe};

/// One end of a connection for one-sided operations. Either end may start them; the other needs
/// only to exist.
///
/// Each operation returns a ticket, counting from 1, or `None` if the queue is full: then
/// [`flush`](Self::flush), [`poll`](Self::poll) and try again. Nothing is sent before `flush`.
pub struct OneSided {
    connection: Connection,
    /// The operations that have not completed.
    pending: VecDeque<Pending>,
    completed: u64,
    last_read: u64,
    /// True if there has been a write since the last flushing read (step 3 in the module's
    /// documentation).
    written: bool,
}

struct Pending {
    /// The index of its last work request.
    wr_index: u64,
    /// It has taken effect when the peer has executed these.
    packets: Range<u64>,
}

/// How much of a connection's operations the peer has executed. A read counts though its data may be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Landed {
    /// The operations with tickets up to this have been executed whole.
    pub ticket: u64,
    /// If the next one is a write, this many of its first bytes have landed.
    pub bytes: u64,
}

impl Role for OneSided {
    const SPEC: &'static ConnectionSpec = &ConnectionSpec {
        role: "OneSided",
        striped: false,
        loopback: false,
        adds: true,
        // One request is kept for `append_read_back`.
        send_depth: DATA_QUEUE_DEPTH + 1,
        receive_depth: 1,
        receive_len: 0,
        own_len: 0,
    };
    type Peer = Self;

    fn from_connection(connection: Connection) -> Self {
        let pending = VecDeque::with_capacity(DATA_QUEUE_DEPTH);
        Self { connection, pending, completed: 0, last_read: 0, written: false }
    }
}

impl OneSided {
    /// Whether [`fetch_add`](Self::fetch_add) works: both NICs have atomics, and the probe saw the
    /// peer's count in this host's byte order.
    pub fn has_atomics(&self) -> bool {
        self.connection.peer.atomics
    }

    /// Copies up to [`MAX_TRANSFER`](crate::MAX_TRANSFER) bytes to the peer. `from` and `to` are
    /// each a region and an offset in it.
    pub fn write(
        &mut self,
        from: (&Region, u64),
        to: (&RemoteRegion, u64),
        len: usize,
    ) -> Result<Option<u64>> {
        self.written = true;
        self.transfer(Operation::Write, from, to, len)
    }

    /// Copies up to [`MAX_TRANSFER`](crate::MAX_TRANSFER) bytes from the peer. A later write may
    /// overtake it; a later add does not.
    pub fn read(
        &mut self,
        into: (&Region, u64),
        from: (&RemoteRegion, u64),
        len: usize,
    ) -> Result<Option<u64>> {
        let ticket = self.transfer(Operation::Read, into, from, len)?;
        self.last_read = ticket.unwrap_or(self.last_read);
        Ok(ticket)
    }

    /// Writes up to [`MAX_INLINE`] bytes, which are copied at once and need no region.
    pub fn write_inline(&mut self, bytes: &[u8], to: (&RemoteRegion, u64)) -> Result<Option<u64>> {
        let to = self.target(to, bytes.len())?;
        if bytes.len() > MAX_INLINE {
            let problem = format!("an inline write of {} bytes exceeds {MAX_INLINE}", bytes.len());
            return Err(self.connection.nic.bad_request(problem));
        }
        self.written = true;
        Ok(self.enqueue(1, |queue| queue.push_inline_write(bytes, to)))
    }

    /// Adds to an aligned 64-bit word of the peer's, after all earlier writes and reads.
    pub fn fetch_add(&mut self, to: (&RemoteRegion, u64), value: u64) -> Result<Option<u64>> {
        let word = self.target(to, 8)?;
        if !self.has_atomics() {
            return Err(self.connection.nic.bad_request("this connection has no atomics".into()));
        }
        if !word.address.is_multiple_of(8) {
            let problem = format!("an add at {:#x} is not aligned to 8 bytes", word.address);
            return Err(self.connection.nic.bad_request(problem));
        }
        let drain = self.written && to.0.is_relaxed();
        let fence = drain || self.last_read > self.completed;
        let sink = self.connection.own_span(0, probe::SINK, 8);
        let ticket = self.enqueue(1 + usize::from(drain), |queue| {
            if drain {
                queue.push(Operation::Read(word), sink);
            }
            let push = if fence { SendQueue::push_fenced } else { SendQueue::push };
            push(queue, Operation::FetchAdd(word, value), sink);
        });
        if drain && ticket.is_some() {
            self.written = false;
        }
        Ok(ticket)
    }

    /// Returns the word's old value, if the last operation was a [`fetch_add`](Self::fetch_add) that has completed.
    pub fn fetched(&self) -> u64 {
        let mut old = [0; 8];
        self.connection.memory.read(probe::SINK, &mut old);
        u64::from_ne_bytes(old)
    }

    /// Reads a byte of the peer's and discards it. That flushes all earlier writes to the same device.
    pub fn read_back(&mut self, from: (&RemoteRegion, u64)) -> Result<Option<u64>> {
        let (from, sink) = (self.target(from, 1)?, self.connection.own_span(0, probe::SINK, 1));
        Ok(self.enqueue(1, |queue| queue.push(Operation::Read(from), sink)))
    }

    /// As [`read_back`](Self::read_back), as part of the write that has just been given its ticket.
    pub fn append_read_back(&mut self, from: (&RemoteRegion, u64)) -> Result<()> {
        let (from, sink) = (self.target(from, 1)?, self.connection.own_span(0, probe::SINK, 1));
        let queue = &mut self.connection.queues[0];
        let Some(last) = self.pending.back_mut().filter(|_| queue.room() > 0) else {
            return Err(self.connection.nic.bad_request("no write is there to read back".into()));
        };
        queue.push(Operation::Read(from), sink);
        last.wr_index = queue.last_index();
        Ok(())
    }

    /// Sends a byte that the peer discards. The NIC must read it, which flushes its earlier writes to that device.
    pub fn write_back(&mut self, (region, offset): (&Region, u64)) -> Result<Option<u64>> {
        self.connection.check()?;
        let from = region.span(&self.connection.nic, offset, 1)?;
        let sink = self.connection.peer_at(0, probe::SINK);
        Ok(self.enqueue(1, |queue| queue.push(Operation::Write(sink), from)))
    }

    /// Posts the operations since the last flush, with one call to the driver.
    pub fn flush(&mut self) -> Result<()> {
        self.connection.check()?;
        self.connection.post(0)
    }

    /// How many operations have completed: those whose tickets are at most this. A completed write
    /// has been acknowledged by the peer's NIC. An end with nothing in flight learns here that its
    /// port has gone down.
    pub fn poll(&mut self) -> Result<u64> {
        let mut health = self.connection.progress();
        let oldest_is_done = |it: &Pending| self.connection.queues[0].has_completed(it.wr_index);
        // The one posted receive completes only if the queue pair fails. Looking at it can collect
        // more completions, so they are counted afterwards.
        if health.is_ok() && !self.pending.front().is_some_and(oldest_is_done) {
            health = match self.connection.poll_receive() {
                Ok(Some(_)) => Err(self
                    .connection
                    .protocol_error("a message on a one-sided connection".into())),
                other => other.map(drop),
            };
        }
        let queue = &self.connection.queues[0];
        let done = self.pending.iter().take_while(|it| queue.has_completed(it.wr_index)).count();
        self.pending.drain(..done);
        self.completed += done as u64;
        health?;
        Ok(self.completed)
    }

    /// What [`poll`](Self::poll) last found. After a failure, the operations that succeeded before it.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// Returns true if every operation has completed.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// At an end that is never polled: stops executing the peer's operations, and returns the packet sequence
    /// number at which it has stopped.
    pub fn halt(mut self) -> Result<u32> {
        if !self.connection.halt(drop)? {
            return Err(self
                .connection
                .nic
                .port_error("a halted queue pair does not flush its receive"));
        }
        self.receive_sequence()
    }

    /// Returns the packet sequence number that this end expects next.
    pub fn receive_sequence(&self) -> Result<u32> {
        self.connection.receive_sequence()
    }

    /// Returns the sequence number that the peer expects if it has executed nothing of what is incomplete.
    pub fn completed_sequence(&self) -> u32 {
        psn(self.oldest_packet())
    }

    /// Says what has landed, from the sequence number at which the peer has [halted](Self::halt). It is an error
    /// if the number is not that of an incomplete packet or of the next, as with drivers that do not report it.
    pub fn landed(&self, sequence: u32) -> Result<Landed> {
        let (packets, oldest) = (self.connection.queues[0].packets, self.oldest_packet());
        let Some(next) = packets.find(oldest, sequence) else {
            let problem = format!(
                "the peer's driver reports packet sequence number {sequence:#x}, where {:#x} to {:#x} is due",
                psn(oldest),
                psn(packets.next)
            );
            return Err(Error::Port { nic: self.connection.path(0), problem });
        };
        let whole = self.pending.partition_point(|it| it.packets.end <= next);
        let begun = self.pending.get(whole).map_or(0, |it| next.saturating_sub(it.packets.start));
        Ok(Landed { ticket: self.completed + whole as u64, bytes: packets.bytes(begun) })
    }

    fn oldest_packet(&self) -> u64 {
        self.pending.front().map_or(self.connection.queues[0].packets.next, |it| it.packets.start)
    }

    fn transfer(
        &mut self,
        operation: fn(RemoteAddress) -> Operation,
        (region, offset): (&Region, u64),
        remote: (&RemoteRegion, u64),
        len: usize,
    ) -> Result<Option<u64>> {
        let remote = self.target(remote, len)?;
        let local = region.span(&self.connection.nic, offset, len)?;
        let max_message = self.connection.peer.max_message;
        Ok(match local.len.div_ceil(max_message) {
            0 => {
                let peer_buffer = self.connection.peer_at(0, 0);
                self.enqueue(1, |queue| {
                    queue.push(Operation::Write(peer_buffer), LocalSpan::default())
                })
            }
            pieces => self.enqueue(pieces as usize, |queue| {
                queue.push_pieces(operation, (local, remote), max_message);
            }),
        })
    }

    fn target(&self, (region, offset): (&RemoteRegion, u64), len: usize) -> Result<RemoteAddress> {
        self.connection.check()?;
        region.at(offset, len).ok_or_else(|| {
            self.connection.nic.bad_request(format!(
                "{len} bytes at offset {offset} overrun a remote region of {} bytes",
                region.size()
            ))
        })
    }

    fn enqueue(&mut self, requests: usize, push: impl FnOnce(&mut SendQueue)) -> Option<u64> {
        let oldest = self.oldest_packet();
        let queue = &mut self.connection.queues[0];
        let first = queue.packets.next;
        if queue.room() <= requests || first - oldest >= MAX_INCOMPLETE {
            return None;
        }
        push(queue);
        let packets = first..queue.packets.next;
        self.pending.push_back(Pending { wr_index: queue.last_index(), packets });
        Some(self.completed + self.pending.len() as u64)
    }
}

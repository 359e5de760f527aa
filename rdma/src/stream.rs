//! A byte stream over one queue pair.
//!
//! Each end has an outgoing ring that mirrors the peer's incoming one. A *chunk* is an RDMA write
//! from one to the other whose immediate value is 0; its completion at the reader publishes the
//! bytes. A *credit* is an empty write whose immediate value hands back ring bytes that have been
//! read and receives that have been posted again. A writer never exceeds its credit, so it never
//! overwrites unread bytes or finds the peer without a receive.

use std::io::{self, IoSlice};
use std::time::Duration;

use genever_verbs::{LocalSpan, Operation};

use crate::Result;
use crate::connection::{Connection, ConnectionSpec};
use crate::handshake::Role;

const RING: usize = 1 << 20;
/// How many chunks may be uncredited.
const CHUNKS: usize = 256;
/// Small enough that copying one chunk overlaps with sending the one before.
const MAX_CHUNK: usize = RING / 8;
/// A credit is sent once `1 / CREDIT_SHARE` of the ring's bytes, or of the chunks, can be handed
/// back.
const CREDIT_SHARE: usize = 4;
/// The most credits that can be in flight, which follows from [`CREDIT_SHARE`].
const CREDITS: usize = 2 * CREDIT_SHARE;
/// A credit's immediate value holds a count of bytes in this many low bits, and a count of chunks
/// above them.
const CHUNK_SHIFT: u32 = RING.ilog2() + 1;

const INCOMING: usize = RdmaStream::SPEC.own_offset();
const OUTGOING: usize = INCOMING + RING;

/// One end of a reliable, full-duplex byte stream, with 1 MiB of buffer each way.
///
/// `read` and `write` fail with `WouldBlock` rather than wait. Whatever `write` accepts has been
/// posted, and arrives with no further call. The stream has no end: if the peer goes away, a
/// waiting call fails once the NIC's retries have run out. Bytes that had been collected can still
/// be read after a failure. Other errors wrap an [`Error`](crate::Error).
#[doc(alias = "Pipe")]
pub struct RdmaStream {
    connection: Connection,
    /// Stream positions, in bytes: `credited <= written`, and `returned <= read <= arrived`.
    written: u64,
    credited: u64,
    arrived: u64,
    read: u64,
    returned: u64,
    uncredited_chunks: usize,
    owed_chunks: usize,
    last_chunk: u64,
}

impl Role for RdmaStream {
    const SPEC: &'static ConnectionSpec = &ConnectionSpec {
        role: "Pipe",
        striped: false,
        loopback: false,
        adds: false,
        send_depth: CHUNKS + CREDITS,
        receive_depth: CHUNKS + CREDITS,
        receive_len: 0,
        own_len: 2 * RING,
    };
    type Peer = Self;

    fn from_connection(connection: Connection) -> Self {
        Self {
            connection,
            written: 0,
            credited: 0,
            arrived: 0,
            read: 0,
            returned: 0,
            uncredited_chunks: 0,
            owed_chunks: 0,
            last_chunk: 0,
        }
    }
}

/// Where a stream position lies in a ring, and how many bytes follow it there.
fn locate(position: u64) -> (usize, usize) {
    let offset = (position % RING as u64) as usize;
    (offset, RING - offset)
}

impl RdmaStream {
    /// Whether everything written has reached the peer's buffer, so that this end may be dropped.
    pub fn is_delivered(&mut self) -> io::Result<bool> {
        let progress = self.progress();
        if self.connection.queues[0].has_completed(self.last_chunk) {
            return Ok(true);
        }
        progress?;
        Ok(false)
    }

    /// Returns for how long the calls of this have found the peer's NIC to acknowledge nothing. A stream that is read
    /// sends something each second, so a dead path always shows.
    pub fn silence(&mut self) -> Duration {
        self.connection.silence()
    }

    /// Collects arrivals first, so that a failure does not hide bytes that came before it.
    fn progress(&mut self) -> Result<()> {
        self.connection.check()?;
        while let Some(received) = self.connection.poll_receive()? {
            match received.immediate {
                Some(0) => self.accept_chunk(received.len)?,
                Some(credit) => self.accept_credit(credit)?,
                None => {
                    let problem = "a message on a byte stream".into();
                    return Err(self.connection.protocol_error(problem));
                }
            }
            self.connection.post_receive(received.queue, received.slot)?;
        }
        self.connection.progress()?;
        self.give_credit()
    }

    fn accept_chunk(&mut self, len: usize) -> Result<()> {
        if self.arrived + len as u64 - self.returned > RING as u64 || self.owed_chunks == CHUNKS {
            return Err(self.connection.protocol_error(format!("{len} bytes beyond its credit")));
        }
        self.arrived += len as u64;
        self.owed_chunks += 1;
        Ok(())
    }

    fn accept_credit(&mut self, credit: u32) -> Result<()> {
        let chunks = (credit >> CHUNK_SHIFT) as usize;
        let bytes = u64::from(credit & ((1 << CHUNK_SHIFT) - 1));
        if chunks > self.uncredited_chunks || self.credited + bytes > self.written {
            let problem = format!("credit for {bytes} bytes in {chunks} chunks that were not sent");
            return Err(self.connection.protocol_error(problem));
        }
        self.uncredited_chunks -= chunks;
        self.credited += bytes;
        Ok(())
    }

    fn give_credit(&mut self) -> Result<()> {
        let bytes = (self.read - self.returned) as usize;
        let due = bytes >= RING / CREDIT_SHARE || self.owed_chunks >= CHUNKS / CREDIT_SHARE;
        if !due || self.connection.queues[0].room() == 0 {
            return Ok(());
        }
        let credit = (self.owed_chunks << CHUNK_SHIFT | bytes) as u32;
        let operation = Operation::WriteWithImmediate(self.connection.peer_at(0, INCOMING), credit);
        self.connection.queues[0].push(operation, LocalSpan::default());
        (self.returned, self.owed_chunks) = (self.read, 0);
        self.connection.post(0)
    }

    /// The most bytes that the next chunk may hold.
    fn chunk_room(&self) -> usize {
        if self.uncredited_chunks == CHUNKS || self.connection.queues[0].room() <= CREDITS {
            return 0;
        }
        let credit = RING - (self.written - self.credited) as usize;
        credit.min(locate(self.written).1).min(MAX_CHUNK)
    }

    fn send_chunk(&mut self, len: usize) -> Result<()> {
        let offset = locate(self.written).0;
        let operation =
            Operation::WriteWithImmediate(self.connection.peer_at(0, INCOMING + offset), 0);
        let chunk = self.connection.own_span(0, OUTGOING + offset, len);
        self.connection.queues[0].push(operation, chunk);
        self.last_chunk = self.connection.queues[0].last_index();
        self.written += len as u64;
        self.uncredited_chunks += 1;
        self.connection.post(0)
    }

    fn would_block(&mut self) -> io::Result<usize> {
        self.connection.heartbeat()?;
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl io::Read for RdmaStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let progress = self.progress();
        let unread = (self.arrived - self.read) as usize;
        if unread == 0 {
            progress?;
            return if into.is_empty() { Ok(0) } else { self.would_block() };
        }
        let (offset, contiguous) = locate(self.read);
        let len = into.len().min(unread).min(contiguous);
        self.connection.memory.read(INCOMING + offset, &mut into[..len]);
        self.read += len as u64;
        // These bytes are valid even after a failure, which the connection keeps for the next call.
        let _ = progress.and_then(|()| self.give_credit());
        Ok(len)
    }
}

impl io::Write for RdmaStream {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(from)])
    }

    /// Gathers the slices into one RDMA write.
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.progress()?;
        if slices.iter().all(|slice| slice.is_empty()) {
            return Ok(0);
        }
        let room = self.chunk_room();
        if room == 0 {
            return self.would_block();
        }
        let start = OUTGOING + locate(self.written).0;
        let mut len = 0;
        for slice in slices {
            let taken = &slice[..slice.len().min(room - len)];
            self.connection.memory.write(start + len, taken);
            len += taken.len();
        }
        self.send_chunk(len)?;
        Ok(len)
    }

    /// Only checks for a failure, because `write` buffers nothing. See
    /// [`RdmaStream::is_delivered`].
    fn flush(&mut self) -> io::Result<()> {
        Ok(self.connection.check()?)
    }
}

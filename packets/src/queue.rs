//! Receiving and sending from CPU threads, on host memory. They follow the protocol of `port.cuh`.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use genever_kernels::port::{Address, Failure, Header};

use crate::idle::Idle;
use crate::memory::{HostWords, QueueMemory};
use crate::worker::Shared;
use crate::{Error, Result, address};

/// One queue of a [`Port`](crate::Port) on host memory. Any number of threads may share it, and each packet
/// goes to one of them.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    shared: &'a Shared,
    memory: &'a QueueMemory,
    words: HostWords<'a>,
    number: u32,
}

impl<'a> Queue<'a> {
    pub(crate) fn new(shared: &'a Shared, number: u32) -> Result<Self> {
        let Some(memory) = shared.memory.queues.get(number as usize) else {
            return Err(shared.failure(Failure::NoSuchQueue(number.into())));
        };
        let Some(words) = memory.host_words() else {
            let text = "its rings are in GPU memory, which only kernels reach";
            return Err(shared.named(Error::Usage(text.to_owned())));
        };
        Ok(Self { shared, memory, words, number })
    }

    fn is_udp(&self) -> bool {
        self.shared.queues[0].0.is_udp
    }

    /// Returns false after an abort, and the error after a failure.
    fn is_open(&self) -> Result<bool> {
        if self.shared.memory.status() == 0 {
            Ok(true)
        } else {
            self.shared.check().map(|()| false)
        }
    }

    /// Waits until `least` packets are there or `timeout` has passed, and takes up to `most` of them. After the
    /// timeout the batch may be short or empty. Returns `None` once the port is aborted.
    pub fn receive(&self, least: u32, most: u32, timeout: Duration) -> Result<Option<Batch<'a>>> {
        let least = least.min(most).min(self.shared.memory.handle.slots).into();
        let HostWords { published, claimed, .. } = self.words;
        let (start, mut idle) = (Instant::now(), Idle::default());
        while self.is_open()? {
            // In this order, `published` is never behind `first`. Its acquire pairs with `Inbox::publish`.
            let first = claimed.load(Ordering::Acquire);
            let there = published.load(Ordering::Acquire) - first;
            if there < least && start.elapsed() < timeout {
                if let Some(pause) = idle.pause() {
                    std::thread::sleep(pause.min(timeout.saturating_sub(start.elapsed())));
                }
                continue;
            }
            let end = first + there.min(most.into());
            if claimed.compare_exchange(first, end, Ordering::Release, Ordering::Relaxed).is_ok() {
                return Ok(Some(Batch { queue: *self, first, end }));
            }
        }
        Ok(None)
    }

    /// Sends a datagram from a UDP port. It waits while the send ring is full, and returns false once the port
    /// is aborted.
    pub fn send_to(&self, to: SocketAddr, bytes: &[u8]) -> Result<bool> {
        self.send(Some(to), bytes)
    }

    /// As [`Queue::send_to`], for a whole frame on a port of frames.
    pub fn send_frame(&self, bytes: &[u8]) -> Result<bool> {
        self.send(None, bytes)
    }

    fn send(&self, to: Option<SocketAddr>, bytes: &[u8]) -> Result<bool> {
        let shape = self.shared.memory.handle;
        if to.is_some() != self.is_udp() {
            let text = "a UDP port sends with send_to, and a port of frames with send_frame";
            return Err(self.shared.named(Error::Usage(text.to_owned())));
        } else if shape.send_slots == 0 {
            return Err(self.shared.failure(Failure::CannotSend(self.number.into())));
        } else if bytes.len() > shape.max_bytes as usize {
            return Err(self.shared.failure(Failure::TooLong(bytes.len() as u64)));
        }
        let Some(index) = self.reserve()? else { return Ok(false) };
        let slot = self.memory.outgoing(index);
        // SAFETY: the slot is this call's until it is published, and has room for `max_bytes`.
        unsafe {
            slot.add(1).cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
            (*slot).length = bytes.len() as u32;
            (*slot).peer = to.map_or(Address::default(), address::for_kernels);
        }
        self.memory.sequence(index).store(index + 1, Ordering::Release);
        Ok(true)
    }

    /// Takes the next slot of the send ring, and waits until what was in it has been sent.
    fn reserve(&self) -> Result<Option<u64>> {
        let shape = self.shared.memory.handle;
        let index = self.words.reserved.fetch_add(1, Ordering::Relaxed);
        let (start, mut idle) = (Instant::now(), Idle::default());
        while self.is_open()? {
            if index < self.memory.sent().load(Ordering::Acquire) + u64::from(shape.send_slots) {
                return Ok(Some(index));
            }
            // The ring cannot pass a slot that is never published, so the timeout fails the port.
            if start.elapsed() > Duration::from_nanos(shape.timeout_ns) {
                let failure = Failure::SendTimedOut(self.number.into());
                return Err(self.shared.fail(self.shared.failure(failure)));
            }
            if let Some(pause) = idle.pause() {
                std::thread::sleep(pause);
            }
        }
        Ok(None)
    }
}

/// Packets that one receive has returned, in the order of their arrival. Dropping it releases them.
pub struct Batch<'a> {
    queue: Queue<'a>,
    first: u64,
    end: u64,
}

impl Batch<'_> {
    /// The number of packets.
    pub fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    /// Returns true if the timeout passed before any packet came.
    pub fn is_empty(&self) -> bool {
        self.end == self.first
    }

    /// The packets.
    pub fn iter(&self) -> impl Iterator<Item = Packet<'_>> {
        (self.first..self.end).map(|index| {
            let slot = self.queue.memory.received(index);
            // SAFETY: the slot is published, holds `length` bytes, and stays unchanged until the batch is dropped.
            let (header, bytes) = unsafe {
                (&*slot, std::slice::from_raw_parts(slot.add(1).cast(), (*slot).length as usize))
            };
            Packet { header, bytes, is_udp: self.queue.is_udp() }
        })
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if !self.is_empty() {
            self.queue.memory.release(self.first).store(self.end, Ordering::Release);
        }
    }
}

/// A packet in its slot.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    header: &'a Header,
    bytes: &'a [u8],
    is_udp: bool,
}

impl<'a> Packet<'a> {
    /// A datagram's payload, or a whole frame.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The bytes that arrived.
    pub fn full_length(&self) -> usize {
        self.header.full_length as usize
    }

    /// Returns true if the packet's end is missing, because it was longer than the port's `max_bytes`.
    pub fn is_truncated(&self) -> bool {
        self.bytes.len() < self.full_length()
    }

    /// The sender of a datagram. A frame has its source among its bytes.
    pub fn source(&self) -> Option<SocketAddr> {
        self.is_udp.then(|| address::for_sockets(self.header.peer))
    }

    /// When Linux received it.
    pub fn arrival(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.header.arrival_ns)
    }
}

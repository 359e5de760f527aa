//! Filling a receive ring.
//!
//! Packets are written to a ring in pinned memory, and each batch is uploaded to the same slots of the ring in
//! GPU memory. A slot that kernels have released has been uploaded, so nothing ever waits for the GPU.

use std::sync::atomic::Ordering;

use genever_kernels::port::{Address, Header};

use crate::counters::Counters;
use crate::memory::{HEADER_BYTES, QueueMemory};
use crate::upload::Uploader;
use crate::{DeviceHandle, Error, Result};

/// What Linux says of a packet.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub time_ns: u64,
    pub source: Address,
    /// The packet's whole length, which may exceed the bytes that Linux hands over.
    pub full_length: u32,
}

pub struct Inbox<'a> {
    shape: DeviceHandle,
    memory: &'a QueueMemory,
    counters: &'a Counters,
    uploader: Option<Uploader>,
    /// These count packets, and each is at most the next.
    released: u64,
    published: u64,
    written: u64,
    /// The longest of the packets that are written and not published.
    longest: usize,
}

impl<'a> Inbox<'a> {
    pub fn new(
        shape: DeviceHandle,
        memory: &'a QueueMemory,
        counters: &'a Counters,
        uploader: Option<Uploader>,
    ) -> Self {
        Self {
            shape,
            memory,
            counters,
            uploader,
            released: 0,
            published: 0,
            written: 0,
            longest: 0,
        }
    }

    /// Returns true if every packet has been released.
    pub fn is_empty(&self) -> bool {
        self.released == self.written
    }

    /// Frees the slots of the batches that have been released, up to the oldest that has not.
    pub fn reclaim(&mut self) -> Result<()> {
        loop {
            // A word from an earlier lap is at most `released`. The acquire pairs with the readers' release.
            let end = self.memory.release(self.released).load(Ordering::Acquire);
            if end <= self.released {
                self.counters.released.set(self.released);
                return Ok(());
            }
            if end > self.published {
                return Err(Error::Usage(format!(
                    "a kernel released packets up to {end}, of the {} that have arrived: \
                     release a batch on the queue that it came from",
                    self.published
                )));
            }
            self.released = end;
        }
    }

    /// Writes one packet, which is `parts` joined, or counts it as dropped.
    pub fn push(&mut self, arrival: Arrival, parts: &[&[u8]]) {
        if self.written - self.released == u64::from(self.shape.slots) {
            return self.counters.dropped_ring.add(1);
        }
        let slot = self.memory.received(self.written);
        let mut length = 0;
        for part in parts {
            let fits = part.len().min(self.shape.max_bytes as usize - length);
            // SAFETY: the slot is free, and has room for `max_bytes` after its header.
            unsafe { slot.add(1).cast::<u8>().add(length).copy_from(part.as_ptr(), fits) };
            length += fits;
        }
        let header = Header {
            arrival_ns: arrival.time_ns,
            length: length as u32,
            full_length: arrival.full_length,
            peer: arrival.source,
            ..Header::default()
        };
        // SAFETY: the slot is free and aligned.
        unsafe { slot.write(header) };
        self.written += 1;
        self.longest = self.longest.max(length);
        self.counters.received.add(1);
        self.counters.received_bytes.add(length as u64);
        self.counters.truncated.add((header.length < header.full_length).into());
    }

    /// Hands the packets that have been written to their readers.
    pub fn publish(&mut self) -> Result<()> {
        if self.published == self.written {
            return Ok(());
        }
        match self.memory.host_words() {
            Some(words) => words.published.store(self.written, Ordering::Release),
            None => self.upload()?,
        }
        self.published = self.written;
        self.longest = 0;
        Ok(())
    }

    /// Uploads the used part of each new slot, in one copy unless the ring wraps, and then their count.
    fn upload(&mut self) -> Result<()> {
        let (Some(Uploader { engines, .. }), Some(on_gpu)) =
            (&mut self.uploader, &self.memory.on_gpu)
        else {
            return Err(Error::Internal("a ring in GPU memory has no uploader".to_owned()));
        };
        let width = (HEADER_BYTES + self.longest.next_multiple_of(HEADER_BYTES)) as u64;
        let wrap = (self.published + 1).next_multiple_of(self.shape.slots.into()).min(self.written);
        for (first, end) in [(self.published, wrap), (wrap, self.written)] {
            let source = self.memory.received(first) as u64;
            let stride = self.shape.stride.into();
            // SAFETY: the slots lie in both rings, which outlive the uploader. They stay unchanged until they
            // are released, which follows their upload.
            unsafe { engines.upload_slots(source, on_gpu.at(first), width, stride, end - first)? };
        }
        // SAFETY: the word is aligned, and outlives the uploader.
        unsafe { engines.write(self.memory.published_address(), self.written)? };
        Ok(engines.send_words()?)
    }
}

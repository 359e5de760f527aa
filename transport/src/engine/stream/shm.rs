//! A byte stream between two processes of one host: two rings in shared memory.
//!
//! The memory is an anonymous file that only the two hold, so nothing outlives them. The socket that
//! passed it stays open, so that each learns when the other ends. A ring's writer stores the bytes and then,
//! with release order, its count; the reader does the same with its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use memmap2::MmapRaw;
use socket2::Socket;

use super::byte_stream::ByteStream;
use crate::engine::Routing;
use crate::runtime::shared_file;
use crate::socket::{Handle, Hello, receive_some};
use crate::sync::{self, AtomicU64};

const RING_BYTES: usize = if super::HAS_TEST_SIZES { 128 } else { 1 << 20 };

#[repr(C, align(128))]
struct Count(AtomicU64);

/// What precedes a ring's bytes.
#[repr(C)]
struct Counts {
    written: Count,
    read: Count,
}

const HALF_BYTES: usize = size_of::<Counts>() + RING_BYTES;

pub(super) struct ShmRing {
    /// It is shared only in the loom model, whose two ends must see the same addresses.
    memory: Arc<MmapRaw>,
    /// The half that this end writes.
    outgoing: usize,
    socket: Socket,
}

impl ShmRing {
    /// Makes the rings and passes them to a listener.
    pub fn open(routing: &Routing, handle: &Handle, hello: Hello) -> io::Result<Self> {
        let file = new_file()?;
        let socket = handle.pass(hello, file.as_fd(), routing.timeout, routing.abort.fault())?;
        Self::map(socket, &file, 0)
    }

    /// Takes the end that [`ShmRing::open`] passed.
    pub fn accept(socket: Socket, file: &OwnedFd) -> io::Result<Self> {
        Self::map(socket, file, 1)
    }

    fn map(socket: Socket, file: &OwnedFd, outgoing: usize) -> io::Result<Self> {
        let memory = shared_file::map(file, 2 * HALF_BYTES)?;
        Ok(Self { memory: memory.into(), outgoing, socket })
    }

    /// A half's counts and the start of its ring.
    fn half(&self, index: usize) -> (&Counts, *mut u8) {
        // SAFETY: both halves lie in the mapping and are aligned; the counts are atomics.
        unsafe {
            let start = self.memory.as_mut_ptr().add(index * HALF_BYTES);
            (&*start.cast(), start.add(size_of::<Counts>()))
        }
    }

    fn take(&self, room: &mut [u8]) -> usize {
        let (counts, ring) = self.half(1 - self.outgoing);
        let read = counts.read.0.load(Ordering::Relaxed);
        let filled = counts.written.0.load(Ordering::Acquire).wrapping_sub(read);
        let (at, length) = contiguous(read, filled.min(room.len() as u64));
        if length > 0 {
            sync::reads(ring.wrapping_add(at), length);
            // SAFETY: the range lies in the ring, whatever the counts are.
            unsafe { room.as_mut_ptr().copy_from_nonoverlapping(ring.add(at), length) };
            counts.read.0.store(read.wrapping_add(length as u64), Ordering::Release);
        }
        length
    }
}

fn new_file() -> io::Result<OwnedFd> {
    shared_file::create("genever-stream", 2 * HALF_BYTES)
}

/// The offset of `position` in a ring, and how many of `wanted` bytes follow it before the ring's end.
fn contiguous(position: u64, wanted: u64) -> (usize, usize) {
    let at = position as usize % RING_BYTES;
    (at, (wanted as usize).min(RING_BYTES - at))
}

impl ByteStream for ShmRing {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (counts, ring) = self.half(self.outgoing);
        let written = counts.written.0.load(Ordering::Relaxed);
        let free = (RING_BYTES as u64)
            .saturating_sub(written.wrapping_sub(counts.read.0.load(Ordering::Acquire)));
        let (at, length) = contiguous(written, free.min(bytes.len() as u64));
        if length == 0 {
            return Ok(0);
        }
        sync::writes(ring.wrapping_add(at), length);
        // SAFETY: the range lies in the ring, whatever the counts are.
        unsafe { bytes.as_ptr().copy_to_nonoverlapping(ring.add(at), length) };
        counts.written.0.store(written.wrapping_add(length as u64), Ordering::Release);
        Ok(length)
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize> {
        // The socket is read first, so that all that the peer wrote before it left is in the ring.
        let alive = if *signalled { receive_some(&self.socket, &mut [0]) } else { Ok(0) };
        *signalled = alive.is_err();
        match self.take(room) {
            0 => alive.map(|_| 0),
            taken => Ok(taken),
        }
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;
    use crate::sync::model::{check, shadow_byte, wait_until};

    /// More than the ring holds, so the writer waits for the reader and overwrites what it has read.
    #[test]
    fn model_bytes_pass_around_the_ring() {
        check("stream/shm.rs", 4, || {
            let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
            let mut writer = ShmRing::map(ours, &new_file().unwrap(), 0).unwrap();
            let mut reader = ShmRing { memory: writer.memory.clone(), outgoing: 1, socket: theirs };
            let (counts, ring) = writer.half(0);
            [&counts.written, &counts.read].iter().for_each(|count| count.0.shadow());
            (0..RING_BYTES).step_by(32).for_each(|at| shadow_byte(ring.wrapping_add(at)));
            let bytes: [u8; RING_BYTES * 3 / 2] = std::array::from_fn(|at| at as u8);
            let thread = loom::thread::spawn(move || {
                for mut piece in bytes.chunks(RING_BYTES * 3 / 4) {
                    wait_until(|| {
                        piece = &piece[writer.send(piece).unwrap()..];
                        piece.is_empty()
                    });
                }
            });
            let (mut room, mut received) = (bytes.map(|_| 0), 0);
            wait_until(|| {
                received += reader.receive(&mut room[received..], &mut false).unwrap();
                received == room.len()
            });
            assert_eq!(room, bytes);
            thread.join().unwrap();
        });
    }
}

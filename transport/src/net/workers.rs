//! Threads that carry the pieces of long messages. All connections of a process share them, so the
//! busy cores do not grow with NCCL's channels or peers.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use genever_gin_abi::nccl::MAX_REQUESTS;
use parking_lot::Mutex;
use socket2::Socket;

use super::tcp::{Direction, Progress};
use crate::error::{Fault, Result};
use crate::stream::{receive_some, send_some};
use crate::threads::{Poller, Thread};

/// Part of a request's buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub address: u64,
    pub length: usize,
    pub request: usize,
}

impl Piece {
    /// # Safety
    /// The buffer must be valid, and nobody may write to it.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // An empty buffer may be null.
        if self.length == 0 {
            return &[];
        }
        // SAFETY: passed on to the caller.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) }
    }

    /// # Safety
    /// The buffer must be valid and not empty, and nobody else may use it.
    pub unsafe fn room<'a>(self) -> &'a mut [u8] {
        // SAFETY: passed on to the caller.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.length) }
    }
}

/// One stream of a connection, with the pieces that wait for it.
#[derive(Debug)]
pub(super) struct Strand {
    socket: Socket,
    pieces: ArrayQueue<Piece>,
    progress: Arc<Progress>,
    poller: Arc<Poller>,
}

impl Strand {
    pub fn push(&self, piece: Piece) {
        // A request has at most one piece here, so there is room.
        let _ = self.pieces.push(piece);
        self.poller.wake();
    }

    /// Makes one system call for the current piece. Returns whether bytes moved.
    fn step(&self, current: &mut Option<Piece>) -> io::Result<bool> {
        let Some(mut piece) = current.take().or_else(|| self.pieces.pop()) else {
            return Ok(false);
        };
        // SAFETY: the request's buffer is ours until its pieces are finished or the strand dismissed.
        let moved = unsafe {
            match self.progress.direction {
                Direction::Send => send_some(&self.socket, &[IoSlice::new(piece.bytes())])?,
                Direction::Receive => receive_some(&self.socket, piece.room())?,
            }
        };
        (piece.address, piece.length) = (piece.address + moved as u64, piece.length - moved);
        if piece.length == 0 {
            self.progress.pieces_left[piece.request].fetch_sub(1, Ordering::Release);
        } else {
            *current = Some(piece);
        }
        Ok(moved > 0)
    }
}

#[derive(Debug)]
struct Worker {
    poller: Arc<Poller>,
    /// Each with the piece that it has begun.
    strands: Mutex<Vec<(Arc<Strand>, Option<Piece>)>>,
}

impl Worker {
    fn pass(&self) -> bool {
        // Events only end the sleep: a strand with a piece tries its socket anyway.
        self.poller.collect(|_| {});
        let mut moved = false;
        self.strands.lock().retain_mut(|(strand, current)| {
            strand
                .step(current)
                .map(|step| moved |= step)
                .map_err(|error| strand.progress.fail(error))
                .is_ok()
        });
        moved
    }
}

#[derive(Debug)]
pub(super) struct Workers {
    workers: Vec<(Arc<Worker>, Thread)>,
    fault: Arc<Fault>,
}

impl Workers {
    /// Starts at least one, since a peer may use more streams than we do.
    pub fn new(count: usize) -> Result<Self> {
        let mut all = Self { workers: Vec::new(), fault: Arc::default() };
        for _ in 0..count.max(1) {
            let worker =
                Arc::new(Worker { poller: Arc::new(Poller::new()?), strands: Mutex::default() });
            let theirs = worker.clone();
            let work = move || theirs.poller.run(|_| Duration::MAX, || Ok(theirs.pass()));
            all.workers.push((worker, Thread::spawn("genever-net", all.fault.clone(), work)?));
        }
        Ok(all)
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    /// Has a worker serve a connection's stream `index + 1`.
    pub fn hire(
        &self,
        index: usize,
        socket: Socket,
        progress: Arc<Progress>,
    ) -> Result<Arc<Strand>> {
        let (worker, _) = &self.workers[index % self.workers.len()];
        worker.poller.watch(socket.as_fd(), 0)?;
        let strand = Arc::new(Strand {
            socket,
            pieces: ArrayQueue::new(MAX_REQUESTS),
            progress,
            poller: worker.poller.clone(),
        });
        worker.strands.lock().push((strand.clone(), None));
        Ok(strand)
    }

    /// When this returns, no worker touches the strand's buffers.
    pub fn dismiss(&self, strand: &Arc<Strand>) {
        strand.poller.unwatch(strand.socket.as_fd());
        for (worker, _) in &self.workers {
            worker.strands.lock().retain(|(other, _)| !Arc::ptr_eq(other, strand));
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.workers.iter().for_each(|(worker, _)| worker.poller.stop());
    }
}

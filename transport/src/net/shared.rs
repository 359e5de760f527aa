//! What the threads that serve one TCP connection tell each other.

use std::io;
use std::sync::atomic::Ordering;

use genever_gin_abi::nccl::MAX_REQUESTS;

use crate::error::{Error, Fault, Result};
use crate::runtime::Waker;
use crate::sync::AtomicU64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// What a connection shares with other threads.
#[derive(Debug)]
pub(super) struct Shared {
    pub direction: Direction,
    pub peer: String,
    /// For each request, the pieces that are not finished, apart from a receive's first.
    pieces_left: [AtomicU64; MAX_REQUESTS],
    fault: Fault,
    /// Wakes the task that reconnects or closes the connection.
    pub reconnect: Waker,
}

impl Shared {
    pub fn new(direction: Direction, peer: String, reconnect: Waker) -> Self {
        Self {
            direction,
            peer,
            pieces_left: Default::default(),
            fault: Fault::default(),
            reconnect,
        }
    }

    pub fn fail(&self, error: io::Error) {
        let way = if self.direction == Direction::Send { "to" } else { "from" };
        self.end(Error::Remote(format!("the connection {way} {} failed: {error}", self.peer)));
    }

    pub fn end(&self, error: Error) {
        self.fault.note(error);
        self.reconnect.wake();
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    /// Counts a piece of `request` as unfinished. Call this before another thread can get the piece.
    pub fn lend(&self, request: usize) {
        self.pieces_left[request].fetch_add(1, Ordering::Relaxed);
    }

    pub fn has_pieces(&self, request: usize) -> bool {
        self.pieces_left[request].load(Ordering::Acquire) != 0
    }

    /// Gives a piece back to its request.
    pub fn release(&self, request: usize) {
        self.pieces_left[request].fetch_sub(1, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::sync::model::{check, reads, shadow_byte, wait_until, writes};

    /// The first stripe thread's bytes must be published through the second one's release too.
    #[test]
    fn model_a_request_is_done_when_every_thread_is() {
        check("net/shared.rs", 2, || {
            static PIECES: [u8; 2] = [0; 2];
            let waker = Waker::unattached();
            let shared = Arc::new(Shared::new(Direction::Receive, String::new(), waker));
            shared.pieces_left[0].shadow();
            PIECES.iter().for_each(|piece| shadow_byte(piece));
            for piece in &PIECES {
                shared.lend(0);
                let shared = shared.clone();
                loom::thread::spawn(move || {
                    writes(piece, 1);
                    shared.release(0);
                });
            }
            wait_until(|| !shared.has_pieces(0));
            reads(PIECES.as_ptr(), 2);
        });
    }
}

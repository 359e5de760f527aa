//! What the threads that serve one TCP connection tell each other.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use genever_gin_abi::nccl::MAX_REQUESTS;

use super::minder::Events;
use crate::error::{Error, Fault, Result};
use crate::sync::AtomicU64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// What a connection shares with other threads.
#[derive(Debug)]
pub(super) struct Progress {
    pub direction: Direction,
    pub peer: String,
    /// For each request, the pieces that are not finished, apart from a receive's first.
    pieces_left: [AtomicU64; MAX_REQUESTS],
    fault: Fault,
    minder: Arc<Events>,
}

impl Progress {
    pub fn new(direction: Direction, peer: String, minder: Arc<Events>) -> Self {
        Self { direction, peer, pieces_left: Default::default(), fault: Fault::default(), minder }
    }

    pub fn fail(&self, error: io::Error) {
        let way = if self.direction == Direction::Send { "to" } else { "from" };
        self.end(Error::Remote(format!("the connection {way} {} failed: {error}", self.peer)));
    }

    pub fn end(&self, error: Error) {
        self.fault.note(error);
        self.minder.ring();
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    /// Call before another thread can have the piece.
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
    use super::*;
    use crate::sync::model::{check, reads, shadow_byte, wait_until, writes};

    /// The first worker's bytes must be published through the second one's release too.
    #[test]
    fn model_a_request_is_done_when_every_worker_is() {
        check("net/progress.rs", 2, || {
            static PIECES: [u8; 2] = [0; 2];
            let events = Arc::new(Events::new().unwrap());
            let progress = Arc::new(Progress::new(Direction::Receive, String::new(), events));
            progress.pieces_left[0].shadow();
            PIECES.iter().for_each(|piece| shadow_byte(piece));
            for piece in &PIECES {
                progress.lend(0);
                let progress = progress.clone();
                loom::thread::spawn(move || {
                    writes(piece, 1);
                    progress.release(0);
                });
            }
            wait_until(|| !progress.has_pieces(0));
            reads(PIECES.as_ptr(), 2);
        });
    }
}

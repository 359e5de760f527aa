//! What a stream has been given to send, kept until the receiver has it.

use std::collections::VecDeque;
use std::io::IoSlice;

use arrayvec::ArrayVec;
use genever_gin_abi::nccl::MAX_REQUESTS;

use super::splice::MAX_RUNS;

/// Part of a request's buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub address: u64,
    pub length: usize,
    pub request: usize,
}

impl Piece {
    pub fn after(self, done: usize) -> Self {
        Self { address: self.address + done as u64, length: self.length - done, ..self }
    }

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

/// A stream's bytes from the first that is not acknowledged. Positions count from the stream's start.
#[derive(Debug)]
pub(super) struct ReplayBuffer {
    /// The bytes that are not those of `lent`.
    copied: VecDeque<u8>,
    /// Pieces that are still in their buffers, each with its position.
    lent: VecDeque<(u64, Piece)>,
    pub acknowledged: u64,
    pub sent: u64,
    pub end: u64,
}

impl ReplayBuffer {
    /// A replay buffer that can hold `room` copied bytes without allocating.
    pub fn new(room: usize) -> Self {
        let (copied, lent) = (VecDeque::with_capacity(room), VecDeque::with_capacity(MAX_REQUESTS));
        Self { copied, lent, acknowledged: 0, sent: 0, end: 0 }
    }

    pub fn copied_bytes(&self) -> usize {
        self.copied.len()
    }

    /// Whether a piece is in the socket, and waits only for its acknowledgement.
    pub fn awaits_acknowledgement(&self) -> bool {
        self.lent.front().is_some_and(|(at, piece)| at + piece.length as u64 <= self.sent)
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.copied.extend(bytes);
        self.end += bytes.len() as u64;
    }

    /// # Safety
    /// The piece must stay valid and unchanged until it is released or the replay buffer is no longer used.
    pub unsafe fn lend(&mut self, piece: Piece) {
        self.lent.push_back((self.end, piece));
        self.end += piece.length as u64;
    }

    /// The first runs of what has not been sent.
    pub fn unsent(&self) -> ArrayVec<IoSlice<'_>, MAX_RUNS> {
        let mut runs = ArrayVec::new();
        let (mut at, mut copied) = (self.acknowledged, self.copied.as_slices());
        let mut lent = self.lent.iter().peekable();
        while at < self.end && !runs.is_full() {
            let run = if let Some((_, piece)) = lent.next_if(|(start, _)| *start == at) {
                // SAFETY: the caller of `lend` vouches for it.
                unsafe { piece.bytes() }
            } else {
                if copied.0.is_empty() {
                    copied = (copied.1, &[]);
                }
                let length = lent.peek().map_or(self.end, |(start, _)| *start) - at;
                let run;
                (run, copied.0) = copied.0.split_at(copied.0.len().min(length as usize));
                run
            };
            let skipped = self.sent.saturating_sub(at) as usize;
            runs.extend(run.get(skipped..).filter(|rest| !rest.is_empty()).map(IoSlice::new));
            at += run.len() as u64;
        }
        runs
    }

    /// Whether one of those runs lies in a request's buffer, and not in the replay buffer's own.
    pub fn is_lent(&self, run: &[u8]) -> bool {
        let (front, back) = self.copied.as_slices();
        ![front, back].iter().any(|own| own.as_ptr_range().contains(&run.as_ptr()))
    }

    pub fn has_lent_pieces(&self) -> bool {
        !self.lent.is_empty()
    }

    /// Forgets what lies before `position`, and passes on the request of each piece that ends there or
    /// earlier. Returns false if the receiver cannot have got to there.
    pub fn acknowledge(&mut self, position: u64, release: &dyn Fn(usize)) -> bool {
        if !(self.acknowledged..=self.end).contains(&position) {
            return false;
        }
        while self.acknowledged < position {
            let most = position - self.acknowledged;
            self.acknowledged += match self.lent.front_mut() {
                Some((at, piece)) if *at == self.acknowledged => {
                    let done = most.min(piece.length as u64);
                    (*at, *piece) = (*at + done, piece.after(done as usize));
                    if piece.length == 0 {
                        release(piece.request);
                        self.lent.pop_front();
                    }
                    done
                }
                next => {
                    let done = next.map_or(most, |(at, _)| most.min(*at - self.acknowledged));
                    self.copied.drain(..done as usize);
                    done
                }
            };
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copied_runs_are_told_from_lent_ones() {
        let (mut replay, lent) = (ReplayBuffer::new(16), b"lent");
        replay.copy(b"ab");
        // SAFETY: the bytes are a constant.
        unsafe { replay.lend(Piece { address: lent.as_ptr() as u64, length: 4, request: 0 }) };
        replay.copy(b"cd");
        replay.sent = 1;
        let runs = replay.unsent();
        let runs: Vec<_> = runs.iter().map(|run| (&**run, replay.is_lent(run))).collect();
        assert_eq!(runs, [(&b"b"[..], false), (b"lent", true), (b"cd", false)]);
    }
}

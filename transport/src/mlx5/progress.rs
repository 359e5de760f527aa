//! Reading from a set's rings how far the card has come, and why it has stopped.

use std::sync::atomic::{AtomicU32, Ordering};

use genever_gin_abi::mlx5::{CQE_ERROR, CQE_SUCCESS, Completion, SLOT_BYTES, VENDOR_SYNDROME};
use genever_mlx5::Syndrome;
use zerocopy::{FromZeros, IntoBytes};

use super::pairs::QueuePairs;
use crate::error::Result;

/// How far one queue pair has come.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PairState {
    /// WQEs before this index are written.
    pub posted: u64,
    /// WQEs before this index have succeeded.
    pub completed: u64,
    /// Why WQE `completed` has failed, if it has.
    pub failure: Option<Syndrome>,
}

impl PairState {
    /// Updates the state from a copy of the completion ring, made after `posted` was read.
    /// Kernels may have lapped the ring since.
    fn advance(&mut self, ring: &[Completion]) {
        let depth = ring.len() as u64;
        let kind = |entry: &Completion| entry.op_own >> 4;
        let syndrome = |entry: &Completion| Syndrome {
            code: entry.syndrome,
            vendor: entry.reserved[VENDOR_SYNDROME],
        };
        // Kernels carry on past an error, so flushes surround it and may even have replaced it.
        let errors = ring.iter().filter(|entry| kind(entry) == CQE_ERROR);
        let behind =
            |entry: &Completion| entry.wqe_counter.get().wrapping_sub(self.completed as u16);
        if let Some(first) =
            errors.min_by_key(|entry| (syndrome(entry).is_flushed(), behind(entry)))
        {
            let newest = self.posted.saturating_sub(1);
            let back = (newest as u16).wrapping_sub(first.wqe_counter.get()) as i16;
            self.completed = newest.saturating_add_signed(-i64::from(back));
            self.failure = Some(syndrome(first));
            return;
        }
        // No kernel takes a slot before it is free.
        self.completed = self.completed.max(self.posted.saturating_sub(depth));
        while self.completed < self.posted {
            let entry = &ring[(self.completed % depth) as usize];
            let ahead = entry.wqe_counter.get().wrapping_sub(self.completed as u16) as i16;
            if kind(entry) != CQE_SUCCESS || ahead < 0 {
                return;
            }
            self.completed += 1;
        }
    }
}

impl QueuePairs {
    /// Reads every queue's state. In GPU memory this copies, and so waits while the application blocks
    /// its context.
    pub(super) fn read_progress(&self) -> Result<Vec<PairState>> {
        let mut structures = vec![0_u64; self.structures.length() / size_of::<u64>()];
        self.structures.read(0, structures.as_mut_bytes())?;
        let index = |offset: usize| structures[offset / size_of::<u64>()];
        let (mut all, mut ring) =
            (self.known.lock().clone(), vec![Completion::new_zeroed(); self.shape.depth]);
        for (position, progress) in
            all.iter_mut().enumerate().filter(|(_, it)| it.failure.is_none())
        {
            progress.posted = index(self.array.ready_index(position));
            progress.completed = progress.completed.max(index(self.array.seen_index(position)));
            if progress.completed < progress.posted {
                self.rings.read(self.queues[position].completions, ring.as_mut_bytes())?;
                progress.advance(&ring);
            }
        }
        self.known.lock().clone_from(&all);
        Ok(all)
    }

    /// Whether the WQEs before `end` have succeeded, for a set in host memory. A failure is reported.
    pub fn has_completed(&self, position: usize, end: u64) -> bool {
        assert!(self.uars.space.context().is_none());
        let queue = &self.queues[position];
        // SAFETY: the set is in host memory.
        let seen = unsafe { self.index(self.array.seen_index(position)) };
        loop {
            let next = seen.load(Ordering::Acquire);
            if next >= end {
                return true;
            }
            let last_word =
                queue.completions + (next % u64::from(queue.depth) + 1) * SLOT_BYTES as u64 - 4;
            // SAFETY: the word lies in the ring.
            let last_word =
                unsafe { AtomicU32::from_ptr(last_word as *mut u32) }.load(Ordering::Acquire);
            let [high, low, _, op_own] = last_word.to_ne_bytes();
            match op_own >> 4 {
                CQE_SUCCESS if u16::from_be_bytes([high, low]) == next as u16 => {
                    seen.fetch_max(next + 1, Ordering::AcqRel);
                }
                CQE_ERROR if self.known.lock()[position].failure.is_none() => {
                    self.report_failures(&self.read_progress().unwrap_or_default());
                    return false;
                }
                _ => return false,
            }
        }
    }
}

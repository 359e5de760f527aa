//! The real consumer against a producer that follows the rules of a `Poster`, or of NCCL's device code.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::*;
use crate::memory::{Buffer, Space};
use crate::sync::model::{check, reads, shadow_byte, wait_until, writes};

/// A queue of one slot, so that the second WQE overwrites the first.
struct Fixture(Buffer);

impl Fixture {
    const REQUEST: u64 = 256;
    const COMPLETION: u64 = 320;
    /// Stands for what a get brings.
    const DATA: u64 = 384;

    fn new() -> (Arc<Self>, Ring) {
        let fixture = Arc::new(Self(Space::host().allocate(512).unwrap()));
        let [requests, completions] =
            [Self::REQUEST, Self::COMPLETION].map(|at| fixture.byte(at) as u64);
        let (shared_words, [_, last]) = (fixture.shared_words(), fixture.completion());
        // The slot's owner bit starts as that of the second lap.
        last.store(u64::from_ne_bytes([0, 0, 0, 0, 0, 0, 0, 0xf1]), Relaxed);
        shared_words.record.shadow();
        [Self::REQUEST, Self::DATA].into_iter().for_each(|at| shadow_byte(fixture.byte(at)));
        let queue = Queue { depth: 1, requests, completions, ..Queue::default() };
        // SAFETY: the memory has room for the queue and both rings, and the models keep it.
        let ring = unsafe { Ring::new(queue, fixture.0.address()) };
        (fixture, ring)
    }

    fn byte(&self, at: u64) -> *mut u8 {
        (self.0.address() + at) as *mut u8
    }

    fn shared_words(&self) -> &SharedWords {
        // SAFETY: the memory starts with a queue.
        unsafe { &*self.byte(0).cast() }
    }

    /// The last two words of the CQE.
    fn completion(&self) -> &[AtomicU64; 2] {
        // SAFETY: they lie in the memory, and are aligned.
        unsafe { &*self.byte(Self::COMPLETION + 48).cast() }
    }

    fn post(&self, index: u8) {
        writes(self.byte(Self::REQUEST), 1);
        self.0.write(Self::REQUEST as usize, &[index]).unwrap();
        self.shared_words().record.store(u32::from(index + 1).to_be(), Release);
    }

    /// Executes a WQE for each syndrome.
    fn serve(self: Arc<Self>, mut ring: Ring, syndromes: [u8; 2]) {
        for (index, syndrome) in (0..).zip(syndromes) {
            wait_until(|| ring.posted() > 0);
            assert_eq!(ring.peek()[0], index);
            if syndrome == 0 {
                ring.advance(1);
                writes(self.byte(Self::DATA), 1);
                ring.complete(1);
            } else {
                ring.fail(syndrome);
            }
        }
    }
}

#[test]
fn model_a_poster_waits_for_the_count() {
    check("engine/ring.rs", 2, || {
        let (fixture, ring) = Fixture::new();
        fixture.shared_words().completed.shadow();
        let consumer = fixture.clone();
        loom::thread::spawn(move || consumer.serve(ring, [0, 0]));
        for index in 0..2 {
            fixture.post(index);
            wait_until(|| fixture.shared_words().completed.load(Acquire) > index.into());
            reads(fixture.byte(Fixture::DATA), 1);
        }
    });
}

#[test]
fn model_a_kernel_waits_for_the_owner_bit() {
    check("engine/ring.rs", 2, || {
        let (fixture, ring) = Fixture::new();
        fixture.completion().iter().for_each(AtomicU64::shadow);
        let (consumer, syndromes) = (fixture.clone(), [0, syndrome::REMOTE_ACCESS]);
        loom::thread::spawn(move || consumer.serve(ring, syndromes));
        let [before_last, last] = fixture.completion();
        for (index, syndrome) in (0..).zip(syndromes) {
            fixture.post(index);
            wait_until(|| last.load(Acquire).to_ne_bytes()[7] & 1 == index);
            assert_eq!(before_last.load(Relaxed).to_ne_bytes()[7], syndrome);
            reads(fixture.byte(Fixture::DATA), 1);
        }
    });
}

//! The CPU's end of a send queue: taking WQEs and completing them.
//!
//! A ring in host memory is written by a CPU thread that plays the kernel: first the WQEs, then,
//! with release order, the doorbell record. We write the CQEs, the ownership byte last.
//!
//! A ring in GPU memory is read by the engine kernel, which copies the WQEs that it cannot execute
//! to a pinned mirror ring and announces them in a mailbox. We report completions there, and the
//! kernel writes the CQEs.

use std::ops::Range;
use std::sync::atomic::Ordering;

use genever_gin_abi::mlx5::{CQE_ERROR, CQE_SUCCESS, Completion, SLOT_BYTES, syndrome};
use genever_kernels::engine::{FAILED, Mailbox, Queue};
use zerocopy::{FromZeros, transmute};

use crate::sync::{self, AtomicU32, AtomicU64};
use crate::wqe::slot_address;

/// The words of a host-memory [`Queue`] that threads share.
#[repr(C)]
pub(super) struct SharedWords {
    pub record: AtomicU32,
    pub state: AtomicU32,
    fetched: AtomicU64,
    pub completed: AtomicU64,
}

const _: () =
    assert!(std::mem::offset_of!(Queue, completed) == std::mem::offset_of!(SharedWords, completed));

/// The consumer of one queue.
#[derive(Debug)]
pub(crate) struct Ring {
    /// The queue as it was created.
    pub queue: Queue,
    /// Where `queue` lies if it is in host memory.
    shared: Option<u64>,
    fetched: u64,
    completed: u64,
    failed: bool,
}

impl Ring {
    /// # Safety
    /// `queue` must describe a new queue that lies at `address` and outlives the ring. It has a
    /// mailbox if, and only if, it is in GPU memory.
    pub unsafe fn new(queue: Queue, address: u64) -> Self {
        Self {
            queue,
            shared: (queue.mailbox == 0).then_some(address),
            fetched: 0,
            completed: 0,
            failed: false,
        }
    }

    fn shared_words(&self) -> Option<&SharedWords> {
        // SAFETY: the caller of `new` vouches for the address, and `SharedWords` is a prefix of `Queue`.
        self.shared.map(|address| unsafe { &*(address as *const SharedWords) })
    }

    fn mailbox(&self) -> Option<&Mailbox> {
        // SAFETY: the caller of `new` vouches for the address, which is null without a mailbox.
        unsafe { (self.queue.mailbox as *const Mailbox).as_ref() }
    }

    /// The index of the next WQE to take.
    pub fn fetched(&self) -> u64 {
        self.fetched
    }

    /// WQEs before this index have succeeded.
    pub fn completed(&self) -> u64 {
        self.completed
    }

    /// How many WQEs wait to be taken.
    pub fn posted(&mut self) -> u64 {
        if let Some(shared_words) = self.shared_words() {
            let record = u32::from_be(shared_words.record.load(Ordering::Acquire));
            return (record as u16).wrapping_sub(self.fetched as u16).into();
        }
        let Some(mailbox) = self.mailbox() else { return 0 };
        let end = mailbox.end.load(Ordering::Acquire);
        if end <= self.fetched || self.failed {
            return 0;
        }
        // The kernel may have executed WQEs itself since the last run.
        let first = mailbox.first.load(Ordering::Relaxed);
        if first > self.fetched {
            (self.fetched, self.completed) = (first, first);
        }
        end - self.fetched
    }

    /// A copy of the next WQE. Its producer may be faulty, so nothing is read twice.
    #[inline(always)]
    pub fn peek(&self) -> [u8; SLOT_BYTES] {
        self.peek_after(0)
    }

    /// A copy of the slot that is `distance` after the next one.
    #[inline(always)]
    pub fn peek_after(&self, distance: u32) -> [u8; SLOT_BYTES] {
        let Queue { requests, depth, mirror, mirror_depth, .. } = self.queue;
        let (slots, depth) =
            if self.shared.is_some() { (requests, depth) } else { (mirror, mirror_depth) };
        let slot = slot_address(slots, depth, self.fetched + u64::from(distance));
        sync::reads(slot as *const u8, SLOT_BYTES);
        // SAFETY: the slot lies in the ring, which is aligned and outlives `self`.
        transmute!(unsafe { (slot as *const [u64; SLOT_BYTES / 8]).read_volatile() })
    }

    /// Takes the next `slots` slots.
    pub fn advance(&mut self, slots: u32) {
        self.fetched += u64::from(slots);
    }

    /// Reports the next `count` slots as succeeded.
    pub fn complete(&mut self, count: u64) {
        let first = self.completed;
        self.completed += count;
        if let Some(shared_words) = self.shared_words() {
            shared_words.completed.store(self.completed, Ordering::Release);
            written_cqes(&self.queue, first..self.completed)
                .for_each(|index| self.write_cqe(index, 0));
        } else if let Some(mailbox) = self.mailbox() {
            mailbox.done.store(self.completed << 8, Ordering::Release);
        }
    }

    /// Fails the oldest incomplete WQE with `syndrome`, and flushes all that follow it. Call it again
    /// to flush what is posted later. Returns whether it completed anything.
    pub fn fail(&mut self, syndrome: u8) -> bool {
        let first_time = !std::mem::replace(&mut self.failed, true);
        if let Some(mailbox) = self.mailbox() {
            mailbox.done.store(self.completed << 8 | u64::from(syndrome), Ordering::Release);
            return first_time;
        }
        let (start, end) =
            (if first_time { self.completed } else { self.fetched }, self.fetched + self.posted());
        if let Some(shared_words) = self.shared_words() {
            shared_words.state.store(FAILED, Ordering::Release);
        }
        for index in written_cqes(&self.queue, start..end) {
            // The one CQE of a raw queue stands for all from `start` on, and so gives the cause.
            let first = if self.queue.is_raw() { start } else { index };
            let is_cause = first == self.completed;
            self.write_cqe(index, if is_cause { syndrome } else { syndrome::FLUSHED });
        }
        self.fetched = end;
        start < end
    }

    fn write_cqe(&self, index: u64, syndrome: u8) {
        let (address, [body, ownership]) = completion(&self.queue, index, syndrome);
        // SAFETY: the words lie in the ring, which is aligned and outlives `self`.
        let words = unsafe { &*(address as *const [AtomicU64; 2]) };
        words[0].store(body, Ordering::Relaxed);
        words[1].store(ownership, Ordering::Release);
    }
}

/// Returns which of these CQEs must be written. Those of a raw queue overwrite each other, so only the last is.
#[inline(always)]
pub(crate) fn written_cqes(queue: &Queue, all: Range<u64>) -> Range<u64> {
    if queue.is_raw() && !all.is_empty() { all.end - 1..all.end } else { all }
}

/// The last two words of CQE `index`, which are all that is ever written of it, and their address.
pub(crate) fn completion(queue: &Queue, index: u64, syndrome: u8) -> (u64, [u64; 2]) {
    let kind = if syndrome == 0 { CQE_SUCCESS } else { CQE_ERROR };
    let depth = if queue.is_raw() { 1 } else { queue.depth };
    let [.., body, ownership]: [u64; SLOT_BYTES / 8] = transmute!(Completion {
        syndrome,
        opcode_and_queue: queue.number.into(),
        wqe_counter: (index as u16).into(),
        op_own: kind << 4 | u8::from(index & u64::from(depth) != 0),
        ..Completion::new_zeroed()
    });
    let slot = slot_address(queue.completions, depth, index);
    (slot + SLOT_BYTES as u64 - 16, [body, ownership])
}

#[cfg(test)]
mod models;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::memory::{Buffer, Space};

    /// A producer that follows the rules of NCCL's device code, with the ring that it feeds.
    struct Fixture {
        ring: Ring,
        memory: Buffer,
        depth: u64,
        posted: u64,
    }

    impl Fixture {
        /// Starts at WQE `start`, as if all before it had completed.
        fn new(depth: u64, start: u64) -> Self {
            let memory = Space::host().allocate(128 + 2 * 64 * depth as usize).unwrap();
            let (requests, completions) =
                (memory.address() + 128, memory.address() + 128 + 64 * depth);
            let queue =
                Queue { depth: depth as u32, number: 5, requests, completions, ..Queue::default() };
            // SAFETY: the fixture keeps the memory, which has room for the queue and both rings.
            let mut ring = unsafe { Ring::new(queue, memory.address()) };
            (ring.fetched, ring.completed) = (start - depth, start - depth);
            ring.complete(depth);
            ring.fetched = start;
            let mut fixture = Self { ring, memory, depth, posted: start };
            fixture.post(0);
            fixture
        }

        fn post(&mut self, count: u64) {
            for index in self.posted..self.posted + count {
                self.memory
                    .write((128 + 64 * (index % self.depth)) as usize, &index.to_le_bytes())
                    .unwrap();
            }
            self.posted += count;
            self.memory.write(0, &(self.posted as u32 & 0xffff).to_be_bytes()).unwrap();
        }

        /// The kind and syndrome of CQE `index`, if its slot has the right owner and counter.
        fn cqe(&self, index: u64) -> Option<(u8, u8)> {
            let mut cqe = [0; 64];
            self.memory
                .read((128 + 64 * (self.depth + index % self.depth)) as usize, &mut cqe)
                .unwrap();
            let ours = u64::from(cqe[63] & 1) == index / self.depth % 2;
            ours.then(|| {
                assert_eq!(u16::from_be_bytes([cqe[60], cqe[61]]), index as u16);
                (cqe[63] >> 4, cqe[55])
            })
        }
    }

    fn start() -> impl Strategy<Value = u64> {
        prop_oneof![256u64..512, 65_400u64..65_536, (1u64 << 32) - 100..1 << 32]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn wqes_pass_in_order_across_every_wrap(
            depth in (0u32..8).prop_map(|bits| 1u64 << bits), start in start(), steps: Vec<(u8, u8, u8)>,
        ) {
            let mut fixture = Fixture::new(depth, start);
            let (mut taken, mut completed) = (start, start);
            for (post, take, complete) in steps {
                fixture.post(u64::from(post).min(completed + depth - fixture.posted));
                prop_assert_eq!(fixture.ring.posted(), fixture.posted - taken);
                for _ in 0..u64::from(take).min(fixture.posted - taken) {
                    prop_assert_eq!(&fixture.ring.peek()[..8], taken.to_le_bytes());
                    fixture.ring.advance(1);
                    taken += 1;
                }
                let count = u64::from(complete).min(taken - completed);
                fixture.ring.complete(count);
                for index in completed..completed + depth {
                    prop_assert_eq!(fixture.cqe(index), (index < completed + count).then_some((0, 0)));
                }
                completed += count;
            }
        }

        #[test]
        fn a_failure_flushes_everything_after_it(start in start(), good in 0u64..8, taken in 0u64..8, later in 0u64..8) {
            let mut fixture = Fixture::new(32, start);
            fixture.post(good + 8);
            fixture.ring.advance((good + taken) as u32);
            fixture.ring.complete(good);
            prop_assert!(fixture.ring.fail(0x13));
            fixture.post(later);
            prop_assert_eq!(fixture.ring.fail(0x13), later > 0);
            for at in 0..32 {
                let expected = if at < good { (0, 0) } else if at == good { (13, 0x13) } else { (13, 0x05) };
                prop_assert_eq!(fixture.cqe(start + at), (at < good + 8 + later).then_some(expected));
            }
        }
    }
}

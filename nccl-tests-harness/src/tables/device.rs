//! NCCL's GDA-KI device code, ported to CPU threads.
//!
//! It knows the library only through the device structures, and reads those at the byte offsets of
//! NCCL's headers.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::group::Tally;
use super::{Place, Wqe, wait_for, wait_until};

/// The address of a device structure that lives for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Structure<'a>(usize, PhantomData<&'a ()>);

impl<'a> Structure<'a> {
    /// # Safety
    /// The library must have given out `address`, and keep it and all it leads to valid for `'a`.
    pub unsafe fn new(address: usize) -> Self {
        assert!(address != 0 && address.is_multiple_of(4), "a device pointer is {address:#x}");
        Self(address, PhantomData)
    }

    fn at(self, offset: usize) -> Self {
        Self(self.0 + offset, PhantomData)
    }

    fn get<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the offset is that of an aligned field.
        unsafe { ((self.0 + offset) as *const T).read_volatile() }
    }

    fn follow(self, offset: usize) -> Self {
        // SAFETY: the field is one of the pointers that `new` was promised are valid.
        unsafe { Self::new(self.get(offset)) }
    }

    fn long(self, offset: usize) -> &'a AtomicU64 {
        // SAFETY: the offset is that of an aligned field.
        unsafe { AtomicU64::from_ptr((self.0 + offset) as *mut u64) }
    }

    fn word(self, offset: usize) -> &'a AtomicU32 {
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr((self.0 + offset) as *mut u32) }
    }

    pub fn key(self, offset: usize) -> u32 {
        u32::from_be_bytes(self.get(offset))
    }

    /// The key for `peer` in the array that the field at `offset` points to.
    pub fn key_of(self, offset: usize, peer: usize) -> u32 {
        self.follow(offset).key(4 * peer)
    }
}

/// What differs between the releases that a kernel may be compiled with.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    context_bytes: usize,
    queue_bytes: usize,
    /// The offset of `sq_lock`, which `sq_wqe_num` and `sq_wqe_mask` follow.
    lock: usize,
    has_table_offset: bool,
    /// The values of `nic_handler` that it knows.
    handlers: &'static [u32],
}

const CPU_PROXY: u32 = 1;
const GPU_SM_DB: u32 = 2;
const GPU_SM_NO_DBR: u32 = 10;

impl Layout {
    pub const NCCL_2_28: Self = Self {
        context_bytes: 72,
        queue_bytes: 280,
        lock: 52,
        has_table_offset: false,
        handlers: &[CPU_PROXY, GPU_SM_DB],
    };
    pub const NCCL_2_29_7: Self = Self {
        has_table_offset: true,
        handlers: &[CPU_PROXY, GPU_SM_DB, GPU_SM_NO_DBR],
        ..Self::NCCL_2_28
    };
    pub const NCCL_2_30_3: Self = Self { queue_bytes: 296, lock: 56, ..Self::NCCL_2_29_7 };
    pub const NCCL_2_30_7: Self = Self { context_bytes: 88, ..Self::NCCL_2_30_3 };
}

const COUNTERS: usize = 16;
const SIGNALS: usize = 40;

/// One context, as a kernel sees it (`ncclGin`).
#[derive(Clone, Copy)]
pub struct Gin<'a> {
    context: Structure<'a>,
    layout: Layout,
    me: usize,
    ranks: usize,
    tally: &'a Tally,
}

impl<'a> Gin<'a> {
    pub(super) fn new(
        contexts: Structure<'a>,
        index: usize,
        layout: Layout,
        (me, ranks): (usize, usize),
        tally: &'a Tally,
    ) -> Self {
        let context = contexts.at(index * layout.context_bytes);
        if layout.context_bytes > 72 {
            assert_eq!(context.get::<u8>(68), 1, "use_mcst");
            for peer in 0..ranks {
                let gets = [72, 80].map(|array| context.follow(array).get::<u64>(8 * peer));
                assert_eq!(gets, [0; 2], "last_issued_get and last_visible_get");
            }
        }
        Self { context, layout, me, ranks, tally }
    }

    /// The main queue to `peer`.
    pub fn queue(&self, peer: usize) -> Queue<'a> {
        self.queue_in(0, peer, Some(self.tally))
    }

    /// The queue to this rank that counts completions of the main queue to `peer`.
    pub fn companion(&self, peer: usize) -> Queue<'a> {
        self.queue_in(8, peer, None)
    }

    fn queue_in(&self, array: usize, peer: usize, tally: Option<&'a Tally>) -> Queue<'a> {
        assert!(peer < self.ranks);
        let Layout { queue_bytes, lock, .. } = self.layout;
        let fields = self.context.follow(array).at(peer * queue_bytes);
        let handler = fields.get(queue_bytes - 8);
        assert!(self.layout.handlers.contains(&handler), "nic_handler is {handler}");
        assert_eq!(fields.at(160).get::<[u8; 2]>(36), [64, 0], "cqe_size and cq_type");
        Queue { fields, completions: fields.at(160), lock, handler, tally }
    }

    /// Where the results of fetch-adds and DUMPs go.
    pub fn sink(&self) -> Place {
        Place { key: self.context.key(64), offset: 0 }
    }

    fn place_in(&self, table: usize, peer: usize, id: usize) -> Place {
        let first = if self.layout.has_table_offset { self.context.get(table + 20) } else { 0_u32 };
        Place {
            key: self.context.key_of(table + 8, peer),
            offset: 8 * (u64::from(first) + id as u64),
        }
    }

    /// Adds to signal `id` of `peer`.
    pub fn signal_add(&self, peer: usize, id: usize, addend: u64) -> Wqe {
        Wqe::add(self.place_in(SIGNALS, peer, id), addend, self.sink())
    }

    /// This rank's signal `id`.
    pub fn signal(&self, id: usize) -> &'a AtomicU64 {
        self.context.follow(SIGNALS).long(8 * id)
    }

    /// This rank's counter `id`.
    pub fn counter(&self, id: usize) -> &'a AtomicU64 {
        self.context.follow(COUNTERS).long(8 * id)
    }

    /// Waits until signal `id` is at least `least`.
    #[track_caller]
    pub fn wait_signal(&self, id: usize, least: u64) {
        wait_until("a signal", || self.signal(id).load(Acquire) >= least);
    }

    /// Waits until counter `id` is at least `least`.
    #[track_caller]
    pub fn wait_counter(&self, id: usize, least: u64) {
        wait_until("a counter", || self.counter(id).load(Acquire) >= least);
    }

    /// Has counter `id` rise once WQE `index` of the main queue to `peer` is complete.
    pub fn count(&self, peer: usize, index: u64, id: usize) -> Range<u64> {
        let wait = Wqe::wait(self.queue(peer).completion_number(), index);
        let add = Wqe::add(self.place_in(COUNTERS, self.me, id), 1, self.sink());
        self.companion(peer).post(&[wait, add])
    }

    /// Waits for all that was posted to the main queues.
    #[track_caller]
    pub fn flush(&self) {
        for peer in 0..self.ranks {
            self.queue(peer).flush();
        }
    }

    /// The `round`-th barrier, from 1. It uses one signal for each rank, from `first`.
    #[track_caller]
    pub fn barrier(&self, first: usize, round: u64) {
        for peer in 0..self.ranks {
            self.queue(peer).post(&[self.signal_add(peer, first + self.me, 1)]);
        }
        for peer in 0..self.ranks {
            self.wait_signal(first + peer, round);
        }
    }
}

/// A send queue with its completions (`doca_gpu_dev_verbs_qp`). Any number of threads may share it.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    fields: Structure<'a>,
    completions: Structure<'a>,
    lock: usize,
    handler: u32,
    tally: Option<&'a Tally>,
}

impl Queue<'_> {
    /// `sq_num`.
    pub fn number(&self) -> u32 {
        self.fields.get(24)
    }

    /// `nic_handler`.
    pub fn handler(&self) -> u32 {
        self.handler
    }

    /// `cq_num`.
    pub fn completion_number(&self) -> u32 {
        self.completions.get(8)
    }

    /// `sq_wqe_daddr`.
    pub fn ring_address(&self) -> u64 {
        self.fields.get(64)
    }

    /// `sq_wqe_num`.
    pub fn depth(&self) -> u64 {
        self.fields.get::<u16>(self.lock + 4).into()
    }

    /// Writes WQEs and rings the doorbell. Returns their indices.
    pub fn post(&self, wqes: &[Wqe]) -> Range<u64> {
        let indices = self.stage(wqes);
        self.ring(indices.end);
        indices
    }

    /// Writes WQEs without ringing, as `ncclGinOptFlagsAggregateRequests` does.
    pub fn stage(&self, wqes: &[Wqe]) -> Range<u64> {
        let count = wqes.len() as u64;
        let first = self.fields.long(0).fetch_add(count, Relaxed);
        if let Some(credit) = (first + count - 1).checked_sub(self.depth()) {
            // NCCL's kernels ignore an error completion here.
            let _ = self.completion(credit);
        }
        let (ring, mask) = (self.fields.follow(64), self.fields.get::<u16>(self.lock + 6));
        for (index, wqe) in (first..).zip(wqes) {
            let bytes = wqe.encode(index, self.fields.get(32 + 4 * usize::from(wqe.segments)));
            let slot = ring.at(64 * usize::from(index as u16 & mask));
            for (at, long) in (0..).step_by(8).zip(bytes.as_chunks().0) {
                slot.long(at).store(u64::from_ne_bytes(*long), Relaxed);
            }
            self.tally.inspect(|tally| tally.add(wqe.payload));
        }
        let ready = self.fields.long(8);
        wait_until("earlier writers", || ready.load(Acquire) == first);
        ready.store(first + count, Release);
        first..first + count
    }

    /// Announces the WQEs before index `end`.
    pub fn ring(&self, end: u64) {
        let doorbell = self.fields.follow(80).long(0);
        let words = [((end as u32) << 8).to_be_bytes(), self.fields.get(32)];
        let value = u64::from_ne_bytes(words.as_flattened().try_into().unwrap());
        let is_news = || self.fields.long(16).fetch_max(end, AcqRel) < end;
        match self.handler {
            CPU_PROXY => drop(doorbell.fetch_max(end, Release)),
            GPU_SM_NO_DBR if is_news() => doorbell.store(value, Release),
            GPU_SM_NO_DBR => {}
            _ => {
                let lock = self.fields.word(self.lock);
                wait_until("the queue's lock", || {
                    lock.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
                });
                if is_news() {
                    doorbell.store(value, Release);
                    self.fields.follow(72).word(0).store((end as u32 & 0xffff).to_be(), Release);
                    doorbell.store(value, Release);
                }
                lock.store(0, Release);
            }
        }
    }

    /// The outcome of WQE `index`, if it has one yet. An error is the syndrome.
    pub fn poll(&self, index: u64) -> Option<Result<(), u8>> {
        let (seen, slots) = (self.completions.long(24), u64::from(self.completions.get::<u32>(12)));
        match seen.load(Acquire) {
            seen if index < seen => return Some(Ok(())),
            seen if index >= seen + slots => return None,
            _ => {}
        }
        let position = index + self.completions.get::<u64>(40);
        let slot = position & u64::from(self.completions.get::<u32>(32));
        let entry = self.completions.follow(0).at(64 * slot as usize);
        let [high, low, _, op_own] = entry.word(60).load(Acquire).to_ne_bytes();
        if u64::from(op_own & 1) != position / slots % 2 {
            return None;
        }
        // Kernels for sm_90 and later trust the owner bit alone. The slot can be two laps on only if
        // another thread has seen this completion.
        if u16::from_be_bytes([high, low]) != index as u16 {
            assert!(index < seen.load(Acquire), "CQE {index} has another WQE's counter");
            return Some(Ok(()));
        }
        match op_own >> 4 {
            0 => drop(seen.fetch_max(index + 1, AcqRel)),
            13 => return Some(Err(entry.get(55))),
            opcode => panic!("CQE {index} has opcode {opcode}"),
        }
        Some(Ok(()))
    }

    /// Waits for the outcome of WQE `index`.
    #[track_caller]
    pub fn completion(&self, index: u64) -> Result<(), u8> {
        wait_for("a completion", || self.poll(index))
    }

    /// Waits for all that was posted, which must succeed.
    #[track_caller]
    pub fn flush(&self) {
        if let Some(last) = self.fields.long(0).load(Relaxed).checked_sub(1) {
            assert_eq!(self.completion(last), Ok(()), "the syndrome of WQE {last}");
        }
    }
}

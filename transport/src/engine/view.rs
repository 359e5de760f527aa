//! The state of a set of queues for telemetry, read from outside the engine's threads and without their locks.
//!
//! Queues in host memory are read where they lie. Of those in GPU memory, the mailboxes show what
//! the host holds at any time, and the rest comes from a copy that may be old.

use std::collections::HashMap;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

use genever_gin_abi::mlx5::SLOT_BYTES;
use genever_kernels::engine::{Mailbox, Queue};
use genever_kernels::{Context, Stream};
use genever_telemetry::{Counter, QueueState, Queues};
use parking_lot::Mutex;
use zerocopy::transmute;

use super::Core;
use super::launcher::LaunchStatus;
use crate::backend::QueueProgress;
use crate::engine::queue_set::{QueueStates, Rings, progress_of};
use crate::error::Result;
use crate::memory::MemoryKind;
use crate::queue::QueueShape;
use crate::wqe::{describe, slot_address};

/// The most WQEs that one refresh fetches from GPU memory.
const MAX_FETCHED: usize = 32;

type Slot = [u8; SLOT_BYTES];

pub(super) struct QueueView {
    /// The queues as they were created, each with its address.
    queues: Vec<(Queue, u64)>,
    /// What the dispatcher has carried for each main queue.
    bytes: Arc<[Counter]>,
    shape: QueueShape,
    gpu: Option<OnGpu>,
    states: Arc<QueueStates>,
}

struct OnGpu {
    copy: Mutex<Reading>,
    status: LaunchStatus,
    context: Arc<Context>,
}

struct Reading {
    counts: Vec<Counts>,
    /// The oldest WQEs of queues that stand still, by queue and WQE.
    oldest: HashMap<(usize, u64), Slot>,
    taken: Instant,
    /// The counts of runs, if nothing served the queues then. The copy is current until those change.
    at_rest: Option<[u64; 3]>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    posted: u64,
    completed: u64,
    bytes: u64,
    failed: bool,
}

impl Counts {
    fn of(queue: &Queue) -> Self {
        let QueueProgress { posted, completed, has_failed } = progress_of(queue);
        Self { posted, completed, bytes: queue.executed_bytes, failed: has_failed }
    }
}

impl OnGpu {
    fn at_rest(&self) -> Option<[u64; 3]> {
        let runs = self.status.runs();
        (!self.status.is_rung() && !self.status.is_running()).then_some(runs)
    }

    fn is_current(&self, copy: &Reading) -> bool {
        copy.at_rest.is_some() && copy.at_rest == self.at_rest()
    }
}

impl QueueView {
    pub fn new(core: &Core, rings: &Rings, bytes: Arc<[Counter]>) -> Self {
        let states = rings.states.clone();
        let queues: Vec<_> =
            rings.rings.iter().map(|ring| ring.queue).zip(states.addresses()).collect();
        let gpu = core.launcher.as_ref().zip(core.space().context());
        let gpu = gpu.filter(|_| states.kind() == MemoryKind::Gpu).map(|(launcher, context)| {
            let (counts, oldest) = (vec![Counts::default(); queues.len()], HashMap::new());
            let copy = Mutex::new(Reading { counts, oldest, taken: Instant::now(), at_rest: None });
            let gpu = OnGpu { copy, status: launcher.status(), context: context.clone() };
            gpu.copy.lock().at_rest = gpu.at_rest();
            gpu
        });
        Self { queues, bytes, shape: rings.shape.clone(), gpu, states }
    }

    fn read_in_place(&self, index: usize) -> Counts {
        let (queue, address) = self.queues[index];
        let at = |offset: usize| address + offset as u64;
        // SAFETY: the queue lies in host memory that `states` keeps, and these words are atomics.
        let (state, completed, record) = unsafe {
            (
                (*(at(offset_of!(Queue, state)) as *const AtomicU32)).load(Ordering::Acquire),
                (*(at(offset_of!(Queue, completed)) as *const AtomicU64)).load(Ordering::Acquire),
                (*(at(offset_of!(Queue, record)) as *const AtomicU32)).load(Ordering::Acquire),
            )
        };
        Counts::of(&Queue { state, completed, record, ..queue })
    }

    /// The run of WQEs that the kernel last gave to the host.
    fn read_mailbox(&self, index: usize) -> Counts {
        // SAFETY: a queue in GPU memory has a mailbox, which `states` keeps.
        let mailbox = unsafe { &*(self.queues[index].0.mailbox as *const Mailbox) };
        let posted = mailbox.end.load(Ordering::Acquire);
        let (first, done) =
            (mailbox.first.load(Ordering::Relaxed), mailbox.done.load(Ordering::Acquire));
        Counts { posted, completed: first.max(done >> 8), bytes: 0, failed: done & 0xff != 0 }
    }

    /// Fetches the oldest WQEs of queues that have not moved since `before`, unless the host has them.
    fn fetch_oldest(
        &self,
        gpu: &OnGpu,
        before: &[Counts],
        now: &[Counts],
    ) -> Result<HashMap<(usize, u64), Slot>> {
        let stands = |&(index, counts): &(usize, &Counts)| {
            let waits = counts.posted > counts.completed && !counts.failed;
            let is_still = !gpu.status.is_running() || before[index].completed == counts.completed;
            waits && is_still && self.read_mailbox(index).posted <= counts.completed
        };
        let standing: Vec<_> = now.iter().enumerate().filter(stands).take(MAX_FETCHED).collect();
        if standing.is_empty() {
            return Ok(HashMap::new());
        }
        let stream = Stream::new(&gpu.context)?;
        let fetch = |(index, counts): (usize, &Counts)| {
            let (Queue { requests, depth, .. }, mut slot) = (self.queues[index].0, [0; _]);
            // SAFETY: the slot lies in the ring, which `states` keeps.
            unsafe { stream.download(slot_address(requests, depth, counts.completed), &mut slot)? };
            Ok(((index, counts.completed), slot))
        };
        standing.into_iter().map(fetch).collect()
    }
}

impl Queues for QueueView {
    fn count(&self) -> usize {
        self.queues.len()
    }

    fn state(&self, index: usize) -> QueueState {
        let (counts, as_of) = match &self.gpu {
            None => (self.read_in_place(index), None),
            Some(gpu) => {
                let (held, copy) = (self.read_mailbox(index), gpu.copy.lock());
                let copied = copy.counts[index];
                let counts = Counts {
                    posted: copied.posted.max(held.posted),
                    completed: copied.completed.max(held.completed),
                    bytes: copied.bytes,
                    failed: copied.failed || held.failed,
                };
                let is_known = held.posted > held.completed || gpu.is_current(&copy);
                (counts, (!is_known).then_some(copy.taken))
            }
        };
        let (peer, context, companion) = self.shape.locate(index);
        QueueState {
            peer,
            context,
            number: self.queues[index].0.number,
            companion,
            posted: counts.posted,
            completed: counts.completed,
            bytes: counts.bytes + self.bytes.get(index).map_or(0, Counter::get),
            failed: counts.failed,
            as_of,
        }
    }

    fn describe(&self, index: usize, wqe: u64) -> Option<String> {
        let Queue { number, requests, depth, mirror, mirror_depth, .. } = self.queues[index].0;
        let address = match &self.gpu {
            None => slot_address(requests, depth, wqe),
            Some(_) if self.read_mailbox(index).posted > wqe => {
                slot_address(mirror, mirror_depth, wqe)
            }
            Some(gpu) => {
                return Some(describe(gpu.copy.lock().oldest.get(&(index, wqe))?, number, wqe));
            }
        };
        // SAFETY: the slot lies in a ring in host memory, which `states` keeps.
        let slot = unsafe { (address as *const [u64; SLOT_BYTES / 8]).read_volatile() };
        Some(describe(&transmute!(slot), number, wqe))
    }

    fn is_stale(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| !gpu.is_current(&gpu.copy.lock()))
    }

    fn refresh(&self) {
        let Some(gpu) = &self.gpu else { return };
        let (taken, at_rest) = (Instant::now(), gpu.at_rest());
        // A context that is lost fails the engine, which says so.
        let Ok(queues) = self.states.read() else { return };
        let counts: Vec<_> = queues.iter().map(Counts::of).collect();
        let before = gpu.copy.lock().counts.clone();
        let oldest = self.fetch_oldest(gpu, &before, &counts).unwrap_or_default();
        *gpu.copy.lock() = Reading { counts, oldest, taken, at_rest };
    }
}

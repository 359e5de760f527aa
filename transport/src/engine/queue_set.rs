//! A set of queues that the engine executes: its rings, and the structures that describe them.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use genever_gin_abi::mlx5::{CQE_EMPTY, SLOT_BYTES};
use genever_kernels::engine::{FAILED, Mailbox, Queue};
use zerocopy::IntoBytes;

use super::ring::{Ring, SharedWords};
use super::{EngineBackend, Routing};
use crate::backend::{QueueProgress, QueueSet, QueueSpec};
use crate::error::{Fault, Result};
use crate::memory::{Buffer, MemoryKind, Plan};
use crate::queue::{
    ContextArray, DoorbellMode, Layout, QueueInfo, QueueShape, RingMemory, StrayQueue, Writers,
};

/// WQEs of one queue that the host holds at once.
const MAX_MIRROR_DEPTH: usize = 128;

/// The memory of a set's queues, which starts with their [`Queue`] structures.
#[derive(Debug)]
pub(crate) struct QueueStates {
    memory: Buffer,
    _mirrors: Option<Buffer>,
    /// Beside pinned rings: what kernels are given of the queues, in GPU memory.
    _descriptions: Option<Buffer>,
    strays: Option<StrayQueue>,
    /// For rings in host memory: the address of the word in `memory` that their kernels ring.
    doorbell: Option<u64>,
    count: usize,
    /// Whether its kernels may add to a mapped word by themselves while an engine adds to it too.
    pub adds_directly: bool,
    /// The first bad WQE or broken link.
    pub fault: Fault,
}

impl QueueStates {
    pub fn kind(&self) -> MemoryKind {
        self.memory.kind()
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> + use<> {
        (self.memory.address()..).step_by(size_of::<Queue>()).take(self.count)
    }

    /// Fails the set if a kernel has posted to a rank that is not among its peers.
    pub fn watch_strays(&self) {
        if let Some(strays) = &self.strays {
            strays.watch(&self.fault);
        }
    }

    /// Clears the doorbell of rings in host memory, and returns true if it was rung. A scan that follows sees
    /// the records of all who had rung it. This also watches for strays.
    pub fn take_doorbell(&self) -> bool {
        self.watch_strays();
        self.doorbell.is_some_and(|address| {
            // SAFETY: the word is aligned and lies in `memory`, and kernels only store to it.
            let word = unsafe { AtomicU64::from_ptr(address as *mut u64) };
            word.load(Ordering::Relaxed) != 0 && word.swap(0, Ordering::SeqCst) != 0
        })
    }

    /// The queues as they are now.
    pub fn read(&self) -> Result<Vec<Queue>> {
        let mut queues = vec![Queue::default(); self.count];
        self.memory.read(0, queues.as_mut_bytes())?;
        Ok(queues)
    }
}

/// Returns how far a queue has come, by a copy of it whose words may have been read at different times.
pub(super) fn progress_of(queue: &Queue) -> QueueProgress {
    let waiting =
        u32::from((u32::from_be(queue.record) as u16).wrapping_sub(queue.completed as u16));
    // More than the ring holds means that the record was read before the completions.
    let posted = queue.completed + if waiting <= queue.depth { waiting.into() } else { 0 };
    QueueProgress { posted, completed: queue.completed, has_failed: queue.state == FAILED }
}

/// What the engine takes over from a new set.
pub(crate) struct Rings {
    pub states: Arc<QueueStates>,
    /// By position.
    pub rings: Vec<Ring>,
    pub shape: QueueShape,
}

#[derive(Debug)]
pub(super) struct EngineQueues {
    states: Arc<QueueStates>,
    queues: Vec<QueueInfo>,
    contexts: u64,
    backend: Arc<EngineBackend>,
}

impl EngineQueues {
    /// Creates the queues, and gives them to the engine.
    pub fn start(backend: Arc<EngineBackend>, spec: &QueueSpec) -> Result<Self> {
        let (rings, queues, contexts) = build(&backend, spec)?;
        let set = Self { states: rings.states.clone(), queues, contexts, backend };
        set.backend.add_queues(rings).inspect_err(|_| set.close())?;
        Ok(set)
    }

    /// # Safety
    /// The set must be in host memory.
    unsafe fn shared_words(&self, queue: usize) -> &SharedWords {
        const { assert!(offset_of!(SharedWords, record) == 0) };
        // SAFETY: the queue's record is the first of these words, and `states` keeps them.
        unsafe { &*(self.queues[queue].record as *const SharedWords) }
    }
}

impl QueueSet for EngineQueues {
    fn contexts(&self) -> u64 {
        self.contexts
    }

    fn open(&self, queue: usize) -> Result<QueueInfo> {
        Ok(self.queues[queue])
    }

    fn fault(&self) -> &Fault {
        &self.states.fault
    }

    unsafe fn ring(&self, queue: usize, end: u64) {
        // SAFETY: passed on to the caller.
        let words = unsafe { self.shared_words(queue) };
        words.record.store(u32::from(end as u16).to_be(), Ordering::Release);
        self.backend.engine.wake();
    }

    unsafe fn has_completed(&self, queue: usize, end: u64) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { self.shared_words(queue) }.completed.load(Ordering::Acquire) >= end
    }

    fn progress(&self) -> Result<Vec<QueueProgress>> {
        Ok(self.states.read()?.iter().map(progress_of).collect())
    }

    fn close(&self) {
        self.backend.remove_queues(&self.states);
        self.states.watch_strays();
    }
}

/// Returns a queue number. Numbers have 24 bits and are never 0, so that a doorbell is never 0.
fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) % 0xff_ffff + 1
}

/// Where the parts of a set lie in its buffer, which starts with the [`Queue`] structures.
struct Offsets {
    array: ContextArray,
    completions: usize,
    /// The bytes from here on start zeroed.
    requests: usize,
    host_doorbell: usize,
    end: usize,
}

impl Offsets {
    fn plan(layout: Layout, shape: &QueueShape) -> Self {
        let all_rings = shape.queues() * shape.depth * SLOT_BYTES;
        let mut plan = Plan(shape.queues() * size_of::<Queue>());
        Self {
            array: ContextArray::plan(&mut plan, layout, shape),
            completions: plan.add(all_rings),
            requests: plan.add(all_rings),
            host_doorbell: plan.add(8),
            end: plan.0,
        }
    }
}

/// Allocates and fills the rings and everything that describes them. Also returns the queues'
/// descriptions and the context array.
fn build(backend: &EngineBackend, spec: &QueueSpec) -> Result<(Rings, Vec<QueueInfo>, u64)> {
    let QueueSpec { shape, layout, writers, space, ref tables, .. } = *spec;
    let Routing { member, destinations, .. } = &*backend.routing;
    let (depth, count) = (shape.depth, shape.queues());
    let (main, ring_bytes) = (shape.main_queues(), depth * SLOT_BYTES);
    let Offsets { array, completions, requests, host_doorbell, end } = Offsets::plan(layout, shape);
    let is_pinned = matches!(writers, Writers::Header { rings: RingMemory::Pinned, .. });
    let memory =
        if is_pinned { space.allocate_pinned(end)? } else { space.allocate_private(end)? };
    let at = |offset: usize| memory.address() + offset as u64;
    // Posters take their slots with atomics, which are slow across PCIe.
    let descriptions = is_pinned.then(|| space.allocate_private(completions)).transpose()?;
    let described_at = descriptions.as_ref().unwrap_or(&memory).address();

    let mirror_depth = depth.min(MAX_MIRROR_DEPTH);
    let mut mirror_plan = Plan(count * size_of::<Mailbox>());
    let mirror_rings = mirror_plan.add(count * mirror_depth * SLOT_BYTES);
    let on_gpu = memory.kind() == MemoryKind::Gpu;
    let mirrors = on_gpu.then(|| space.allocate_pinned(mirror_plan.0)).transpose()?;
    let pinned_at =
        |offset: usize| mirrors.as_ref().map_or(0, |mirrors| mirrors.address() + offset as u64);
    // On the host the dispatcher polls the records, and reads the doorbell only while it is idle.
    let doorbell = backend.engine.gpu_doorbell().filter(|_| on_gpu).unwrap_or(at(host_doorbell));

    let mut image = vec![0; requests];
    let (mut rings, mut described) = (Vec::with_capacity(count), Vec::with_capacity(count));
    for position in 0..count {
        let awaited = position.checked_sub(main);
        let peer = match awaited {
            None => destinations[shape.locate(position).0].peer,
            Some(_) => destinations[member.rank].loopback().peer,
        };
        let mut queue = Queue {
            number: next_number(),
            depth: depth as u32,
            requests: at(requests + position * ring_bytes),
            completions: at(completions + position * ring_bytes),
            group: member.group,
            flags: peer.flags,
            rank: member.rank as u32,
            peer: peer.rank as u32,
            mirror: pinned_at(mirror_rings + position * mirror_depth * SLOT_BYTES),
            mailbox: pinned_at(position * size_of::<Mailbox>()),
            awaited: awaited.map_or(0, |awaited| at(awaited * size_of::<Queue>())),
            mirror_depth: mirror_depth as u32,
            seen: at(array.seen_index(position)),
            ..Queue::default()
        };
        if let Writers::Raw { key, results, stride } = writers {
            queue = queue.into_raw(shape.ranks as u32, (key, results + position as u64 * stride));
            // The counter of the one CQE starts as that of the slot before the first.
            image[completions + position * ring_bytes..][..SLOT_BYTES].fill(0xff);
        }
        let address = at(position * size_of::<Queue>());
        image[position * size_of::<Queue>()..][..size_of::<Queue>()]
            .copy_from_slice(queue.as_bytes());
        described.push(QueueInfo {
            number: queue.number,
            completion_number: queue.number,
            depth: queue.depth,
            requests: queue.requests,
            completions: queue.completions,
            record: address + offset_of!(Queue, record) as u64,
            doorbell,
            // The CPU reads pinned rings, so their posters need the fences that a NIC needs.
            mode: if is_pinned {
                DoorbellMode::Record
            } else if on_gpu && peer.is_direct() {
                DoorbellMode::Direct
            } else {
                DoorbellMode::Engine
            },
            tally: address + offset_of!(Queue, executed) as u64,
            ..QueueInfo::default()
        });
        array.describe_queue(&mut image, position, &described[position]);
        // SAFETY: the engine keeps the memory of the queue for as long as its ring.
        rings.push(unsafe { Ring::new(queue, address) });
    }
    for slot in image[completions..].chunks_exact_mut(SLOT_BYTES) {
        slot[SLOT_BYTES - 1] |= CQE_EMPTY;
    }
    let strays = StrayQueue::new(space, member.rank, shape)?;
    if let Some(strays) = &strays {
        array.describe_strays(&mut image, strays);
    }
    array.describe_contexts(&mut image, described_at, tables);
    memory.write(0, &image)?;
    if let Some(descriptions) = &descriptions {
        descriptions.write(0, &image[..completions])?;
    }
    let context_array = described_at + array.contexts as u64;
    let adds_directly = matches!(writers, Writers::Header { shares_signals: true, .. })
        && described[..main].iter().any(|queue| queue.mode == DoorbellMode::Direct);
    let fault = Fault::default();
    let states = Arc::new(QueueStates {
        memory,
        _mirrors: mirrors,
        _descriptions: descriptions,
        strays,
        doorbell: (!on_gpu).then_some(doorbell),
        count,
        adds_directly,
        fault,
    });
    Ok((Rings { states, rings, shape: shape.clone() }, described, context_array))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::{Peers, QueueOptions};

    /// What DeepEP asks for by default on 128 hosts of 8 GPUs.
    fn deep_ep(rank: usize, peers: &Peers) -> Result<QueueShape> {
        let options =
            QueueOptions { contexts: 129, signals: 1028, depth: 1024, ..QueueOptions::default() };
        let peers = peers.checked(1024)?;
        let addressed = (0..1024).filter(|&peer| peers.includes(rank, peer)).collect();
        QueueShape::new(&options, 1024, addressed, Default::default())
    }

    #[test]
    fn deep_ep_on_1024_ranks_needs_rings_for_one_rail_only() {
        let rail: Vec<usize> = (0..128).map(|host| 8 * host + 3).collect();
        for peers in [Peers::Stride(8), Peers::List(rail.iter().rev().copied().collect())] {
            let shape = deep_ep(515, &peers).unwrap();
            assert_eq!(*shape.peers, *rail);
            let bytes = Offsets::plan(Layout::V2, &shape).end;
            assert!(bytes > 129 * 128 * 1024 * 128, "{bytes}");
            assert!(bytes < (21 << 30) / 10, "{bytes}");
        }
        let refusal = deep_ep(515, &Peers::All).unwrap_err().to_string();
        assert!(refusal.contains("132096 queues of depth 1024"), "{refusal}");
    }
}

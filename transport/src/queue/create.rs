//! Creating and destroying a set of queues, with its signals and counters.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use genever_gin_abi::device::Table;
use genever_gin_abi::mlx5::{CQE_EMPTY, SLOT_BYTES};
use genever_kernels::engine::{DIRECT, Mailbox, Queue, SINK_KEY};
use zerocopy::IntoBytes;

use super::{Description, Directory, Layout, Peers, Ring, Shape, Strays, Tables, Way};
use crate::error::{Fault, Result};
use crate::group::Group;
use crate::memory::{Buffer, MemoryKind, Plan, Space};
use crate::mlx5::{CardQueues, Writers};
use crate::window::Window;

/// WQEs of one queue that the host holds at once.
const MAX_MIRROR_DEPTH: usize = 128;

/// What a set of queues has. Each context has one queue to each peer, and signals and counters of its own.
#[derive(Clone, Copy, Debug)]
pub struct QueueOptions {
    /// The layout that kernels expect.
    pub layout: Layout,
    /// The number of contexts.
    pub contexts: usize,
    /// Signals in each context.
    pub signals: usize,
    /// Counters in each context. With any, each queue has a companion that counts its completions.
    pub counters: usize,
    /// The least slots in each queue, or 0 for the default.
    pub depth: usize,
    /// Keep the rings in host memory, for a [`Poster`](super::Poster), even if the group has a GPU.
    pub for_cpu: bool,
    /// The RDMA traffic class, or a negative number for the default.
    pub traffic_class: i32,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            layout: Layout::V2,
            contexts: 1,
            signals: 0,
            counters: 0,
            depth: 0,
            for_cpu: false,
            traffic_class: -1,
        }
    }
}

/// The memory of a set's queues, which starts with their [`Queue`] structures.
#[derive(Debug)]
pub(crate) struct QueueStates {
    memory: Buffer,
    _mirrors: Option<Buffer>,
    strays: Option<Strays>,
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

    /// The queues as they are now.
    pub fn read(&self) -> Result<Vec<Queue>> {
        let mut queues = vec![Queue::default(); self.count];
        self.memory.read(0, queues.as_mut_bytes())?;
        Ok(queues)
    }
}

/// How many WQEs have been posted to a queue, by a copy of it that need not be of one moment.
pub(crate) fn posted(queue: &Queue) -> u64 {
    let waiting =
        u32::from((u32::from_be(queue.record) as u16).wrapping_sub(queue.completed as u16));
    // More than the ring holds means that the record was read before the completions.
    queue.completed + if waiting <= queue.depth { waiting.into() } else { 0 }
}

/// What the engine takes over from a new set.
pub(crate) struct Rings {
    pub states: Arc<QueueStates>,
    /// By place.
    pub rings: Vec<Ring>,
    pub shape: Shape,
}

/// A set of queues to ranks of a group: what NCCL calls a GIN context.
///
/// Dropping it waits briefly for what is still posted.
#[derive(Debug)]
pub struct Queues {
    pub(super) group: Group,
    pub(super) shape: Shape,
    pub(super) executor: Executor,
    pub(super) signals: Option<Values>,
    _counters: Option<Values>,
    contexts: u64,
}

/// Who executes a set.
#[derive(Debug)]
pub(super) enum Executor {
    /// With each queue as those who post see it.
    Engine(Arc<QueueStates>, Vec<Description>),
    Card(CardQueues),
}

/// The signals or the counters of all contexts.
#[derive(Debug)]
pub(super) struct Values {
    /// First, so that peers lose access before the memory is freed.
    pub window: Window,
    pub memory: Buffer,
    pub per_context: usize,
}

impl Values {
    fn new(
        group: &Group,
        space: &Space,
        contexts: usize,
        per_context: usize,
        what: &str,
    ) -> Result<Option<Self>> {
        if per_context == 0 {
            return Ok(None);
        }
        let memory = group
            .agree(&format!("allocating {what}"), space.allocate(8 * contexts * per_context))?;
        // SAFETY: the memory is dropped after the window.
        let window = unsafe {
            group.register_with(memory.address(), memory.length() as u64, memory.kind(), true)?
        };
        Ok(Some(Self { window, memory, per_context }))
    }

    fn table(&self) -> (Table, usize) {
        let (rkeys, lkey) = (self.window.keys_address(), self.window.local_key().into());
        (Table { buffer: self.memory.address(), rkeys, lkey, offset: 0 }, self.per_context)
    }
}

impl Queues {
    /// Creates queues. Every rank of the group must call this, with the same counts.
    pub fn new(group: &Group, options: &QueueOptions) -> Result<Self> {
        Self::with_peers(group, options, &Peers::All)
    }

    /// The same, with queues to `peers` only, which may differ from rank to rank. A kernel that posts to
    /// another rank gets error completions, and [`Queues::check`] then fails.
    pub fn with_peers(group: &Group, options: &QueueOptions, peers: &Peers) -> Result<Self> {
        let writers = if options.for_cpu { Writers::Cpu } else { Writers::Nccl };
        Self::for_writers(group, options, peers, writers)
    }

    pub(crate) fn for_writers(
        group: &Group,
        options: &QueueOptions,
        peers: &Peers,
        writers: Writers,
    ) -> Result<Self> {
        let QueueOptions { layout, contexts, signals, counters, .. } = *options;
        let step =
            format!("creating {contexts} contexts with {signals} signals and {counters} counters");
        let _step = genever_telemetry::trace::step(&step);
        let shape = Shape::agree(group, &step, options, peers)?;
        let space = if options.for_cpu { Space::host() } else { group.space().clone() };
        let signals = Values::new(group, &space, contexts, signals, "signals")?;
        let counters = Values::new(group, &space, contexts, counters, "counters")?;
        let tables = Tables {
            signals: signals.as_ref().map(Values::table),
            counters: counters.as_ref().map(Values::table),
            sink_key: group.card_fabric().map_or(SINK_KEY, |fabric| fabric.sink_key()),
        };
        let finish = |executor, contexts| Self {
            group: group.clone(),
            shape: shape.clone(),
            executor,
            signals,
            _counters: counters,
            contexts,
        };
        let queues = match group.card_fabric() {
            Some(fabric) => {
                let queues = CardQueues::connect(group, fabric, writers, layout, &shape, &tables)?;
                let contexts = queues.set.contexts();
                Ok(finish(Executor::Card(queues), contexts))
            }
            None => build(group, &space, writers, layout, &shape, &tables).and_then(
                |(rings, described, contexts)| {
                    let queues =
                        finish(Executor::Engine(rings.states.clone(), described), contexts);
                    group.serve(rings).map(|()| queues)
                },
            ),
        };
        group.agree("starting the queues", queues)
    }

    /// The address of NCCL's context array, which kernels receive.
    pub fn device_handle(&self) -> u64 {
        self.contexts
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    /// The number of contexts.
    pub fn contexts(&self) -> usize {
        self.shape.contexts
    }

    /// The ranks that each context has a queue to, in rising order. On `mlx5` they include the ranks
    /// that have this one among their own peers.
    pub fn peers(&self) -> &[usize] {
        &self.shape.peers
    }

    /// The first fault of these queues or of their group.
    pub fn check(&self) -> Result<()> {
        match &self.executor {
            Executor::Engine(states, _) => states.fault.check()?,
            Executor::Card(queues) => queues.set.fault.check()?,
        }
        self.group.check()
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        if let Executor::Engine(states, _) = &self.executor {
            self.group.retire(states);
            states.watch_strays();
        }
    }
}

/// Numbers have 24 bits and are never 0, so that a doorbell is never 0.
fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) % 0xff_ffff + 1
}

/// Where the parts of a set lie in its buffer, which starts with the [`Queue`] structures.
struct Offsets {
    directory: Directory,
    completions: usize,
    /// The bytes from here on start zeroed.
    requests: usize,
    unwatched_doorbell: usize,
    end: usize,
}

impl Offsets {
    fn plan(layout: Layout, shape: &Shape) -> Self {
        let all_rings = shape.queues() * shape.depth * SLOT_BYTES;
        let mut plan = Plan(shape.queues() * size_of::<Queue>());
        Self {
            directory: Directory::plan(&mut plan, layout, shape),
            completions: plan.add(all_rings),
            requests: plan.add(all_rings),
            unwatched_doorbell: plan.add(8),
            end: plan.0,
        }
    }
}

/// Allocates and fills the rings and everything that describes them. Also returns the queues'
/// descriptions and the context array.
fn build(
    group: &Group,
    space: &Space,
    writers: Writers,
    layout: Layout,
    shape: &Shape,
    tables: &Tables,
) -> Result<(Rings, Vec<Description>, u64)> {
    let (depth, count) = (shape.depth, shape.queues());
    let (main, ring_bytes) = (shape.main_queues(), depth * SLOT_BYTES);
    let Offsets { directory, completions, requests, unwatched_doorbell, end } =
        Offsets::plan(layout, shape);
    let memory = space.allocate_private(end)?;
    let at = |offset: usize| memory.address() + offset as u64;

    let mirror_depth = depth.min(MAX_MIRROR_DEPTH);
    let mut mirror_plan = Plan(count * size_of::<Mailbox>());
    let mirror_rings = mirror_plan.add(count * mirror_depth * SLOT_BYTES);
    let on_gpu = space.kind() == MemoryKind::Gpu;
    let mirrors = on_gpu.then(|| space.allocate_pinned(mirror_plan.0)).transpose()?;
    let pinned_at =
        |offset: usize| mirrors.as_ref().map_or(0, |mirrors| mirrors.address() + offset as u64);
    // On the host the dispatcher polls the records, and nothing needs waking.
    let doorbell =
        group.engine().gpu_doorbell().filter(|_| on_gpu).unwrap_or(at(unwatched_doorbell));

    let mut image = vec![0; requests];
    let (mut rings, mut described) = (Vec::with_capacity(count), Vec::with_capacity(count));
    for place in 0..count {
        let awaited = place.checked_sub(main);
        let peer = awaited.is_none().then(|| shape.locate(place).0);
        let queue = Queue {
            number: next_number(),
            depth: depth as u32,
            requests: at(requests + place * ring_bytes),
            completions: at(completions + place * ring_bytes),
            group: group.id(),
            flags: group.engine_flags(peer),
            rank: group.rank() as u32,
            peer: peer.unwrap_or(group.rank()) as u32,
            mirror: pinned_at(mirror_rings + place * mirror_depth * SLOT_BYTES),
            mailbox: pinned_at(place * size_of::<Mailbox>()),
            awaited: awaited.map_or(0, |awaited| at(awaited * size_of::<Queue>())),
            mirror_depth: mirror_depth as u32,
            seen: at(directory.seen_index(place)),
            ..Queue::default()
        };
        let address = at(place * size_of::<Queue>());
        image[place * size_of::<Queue>()..][..size_of::<Queue>()].copy_from_slice(queue.as_bytes());
        described.push(Description {
            number: queue.number,
            completion_number: queue.number,
            depth: queue.depth,
            requests: queue.requests,
            completions: queue.completions,
            record: address + offset_of!(Queue, record) as u64,
            doorbell,
            way: if on_gpu && queue.flags & DIRECT == DIRECT { Way::Direct } else { Way::Engine },
            tally: address + offset_of!(Queue, executed) as u64,
            ..Description::default()
        });
        directory.describe_queue(&mut image, place, &described[place]);
        // SAFETY: the engine keeps the memory of the queue for as long as its ring.
        rings.push(unsafe { Ring::new(queue, address) });
    }
    for slot in image[completions..].chunks_exact_mut(SLOT_BYTES) {
        slot[SLOT_BYTES - 1] = CQE_EMPTY;
    }
    let strays = Strays::new(space, group.rank(), shape)?;
    if let Some(strays) = &strays {
        directory.describe_strays(&mut image, strays);
    }
    directory.describe_contexts(&mut image, memory.address(), tables);
    memory.write(0, &image)?;
    let context_array = at(directory.contexts);
    let adds_directly = matches!(writers, Writers::Header { shares_signals: true })
        && described[..main].iter().any(|queue| queue.way == Way::Direct);
    let fault = Fault::default();
    let states =
        Arc::new(QueueStates { memory, _mirrors: mirrors, strays, count, adds_directly, fault });
    Ok((Rings { states, rings, shape: shape.clone() }, described, context_array))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What DeepEP asks for by default on 128 hosts of 8 GPUs.
    fn deep_ep(rank: usize, peers: &Peers) -> Result<Shape> {
        let options =
            QueueOptions { contexts: 129, signals: 1028, depth: 1024, ..QueueOptions::default() };
        let peers = peers.checked(1024)?;
        let addressed = (0..1024).filter(|&peer| peers.includes(rank, peer)).collect();
        Shape::new(&options, 1024, addressed, Default::default())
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

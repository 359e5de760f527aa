//! Allocating a communicator's scratch memory, and finding out from it how the ranks reach one another.

use genever_kernels::collective::{SHORT_RANKS, short_channel_bytes};
use genever_transport::{Error, Group, OwnedWindow, Result};

use crate::Options;
use crate::choice::{MAX_CHANNELS, Topology};
use crate::geometry::Division;
use crate::plan::{Area, InWindow, Mapping, Region};
use crate::repertoire::Repertoire;
use crate::schedule::Cluster;

/// The most scratch memory without a GPU. One CPU thread gains nothing from more than fits its caches.
const MAX_HOST_BYTES: usize = 8 << 20;
/// The most pinned scratch memory.
const MAX_PINNED_BYTES: usize = 32 << 20;
/// The most scratch memory for short calls, and for sends and receives.
const MAX_AREA_BYTES: usize = 16 << 20;

/// The three parts of a window of scratch memory, in their order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Split {
    pub slots: usize,
    short_calls: usize,
    pairs: usize,
}

impl Split {
    /// Divides a window for kernels.
    pub fn new(bytes: usize, topology: &Topology) -> Self {
        let pairs = (bytes / 8).min(MAX_AREA_BYTES) / 128 * 128;
        let ranks = topology.cluster.ranks();
        let has_short_calls = !topology.has_two_levels() && ranks <= SHORT_RANKS;
        let wanted = MAX_CHANNELS * short_channel_bytes(ranks);
        let short_calls = if has_short_calls { pairs.min(wanted) } else { 0 };
        Self { slots: bytes / 128 * 128 - short_calls - pairs, short_calls, pairs }
    }
}

#[derive(Debug)]
struct SplitWindow(OwnedWindow, Split);

/// What all ranks can offer.
#[derive(Clone, Copy)]
struct Means {
    bytes: usize,
    /// The most blocks that every rank's kernels may have, if the ranks have GPUs.
    blocks: Option<u32>,
    /// Whether some rank's link cannot reach GPU memory by itself.
    stages: bool,
}

impl Means {
    fn agree(group: &Group, options: &Options) -> Result<Self> {
        let context = group.space().context();
        let most_bytes = if context.is_some() { usize::MAX } else { MAX_HOST_BYTES };
        let sms = context.map(|context| context.usable_sms()).transpose().map_err(Error::from);
        let bytes = group.settings().scratch_bytes.min(most_bytes).min(options.max_scratch_bytes);
        // A block takes half an SM, and the engine needs room beside them.
        let blocks =
            group.agree("counting SMs", sms)?.map(|sms| sms.min(options.max_blocks.max(1)));
        let mine = (bytes, blocks, group.stages_gpu_memory());
        let all = group.all_gather("sizing the scratch memory", mine)?;
        if all.iter().any(|(_, blocks, _)| blocks.is_some() != context.is_some()) {
            return Err(Error::Usage(
                "collectives need a GPU on every rank, or on none".to_owned(),
            ));
        }
        let (bytes, blocks, stages) =
            all.into_iter().fold(mine, |a, b| (a.0.min(b.0), a.1.min(b.1), a.2 || b.2));
        Ok(Self { bytes, blocks, stages })
    }
}

#[derive(Debug)]
pub struct ScratchMemory {
    /// The `GENEVER_SCRATCH` that the ranks have agreed on.
    pub limit: usize,
    pub mapping: Mapping,
    main: SplitWindow,
    pinned: Option<SplitWindow>,
}

impl ScratchMemory {
    /// Also returns this rank's programs, which are fitted to the memory. Every rank must call this.
    pub fn new(group: &Group, options: &Options) -> Result<(Self, Repertoire)> {
        let Means { bytes, blocks, stages } = Means::agree(group, options)?;
        let mut cluster = Cluster::new(group.locations(), group.rails_meet())?;
        let (rank, hosts) = (group.rank() as u32, cluster.hosts());
        let has_neighbours = cluster.widest().len() > 1;
        let mut topology =
            Topology { cluster: cluster.clone(), mapped: false, pinned: stages && hosts > 1 };

        // Without neighbours, only the counters stay on the GPU when the queue slots leave it.
        let (main_bytes, is_split) = match topology.pinned && !has_neighbours {
            true => (topology.max_channels() * Division::counter_bytes(group.ranks()), false),
            false => (bytes, blocks.is_some()),
        };
        let split = if is_split {
            Split::new(bytes, &topology)
        } else {
            Split { slots: main_bytes, ..Split::default() }
        };
        let main = group.allocate_window(main_bytes)?;
        // On host memory the engine's own `local` link serves a single host.
        let is_wanted = has_neighbours && (blocks.is_some() || hosts > 1);
        let mapping = group
            .agree("mapping the scratch memory", Mapping::new(group, main.window(), is_wanted))?;
        let maps_host =
            cluster.ranks_of(cluster.host_of(rank)).iter().all(|&rank| mapping.has(rank));
        cluster.stores =
            group.all_gather("comparing mappings", maps_host)?.into_iter().all(|it| it);
        topology.mapped = cluster.stores && hosts == 1 && blocks.is_some();
        // If only some neighbours are mapped, one slot may be reached by stores and by queues.
        topology.pinned &= cluster.stores;
        topology.cluster = cluster;

        let pinned_bytes = bytes.min(MAX_PINNED_BYTES);
        let pinned = topology.pinned.then(|| Split::new(pinned_bytes, &topology));
        let slots = (split.slots, pinned.map(|split| split.slots));
        let repertoire = Repertoire::new(topology, rank, slots, blocks.unwrap_or(1) as usize)?;
        let allocate =
            |split| group.allocate_staging_window(pinned_bytes).map(|it| SplitWindow(it, split));
        let pinned = pinned.map(allocate).transpose()?;
        Ok((Self { limit: bytes, mapping, main: SplitWindow(main, split), pinned }, repertoire))
    }

    fn area<'a>(&'a self, owned: &'a OwnedWindow, offset: usize, bytes: usize) -> Area<'a> {
        let held =
            InWindow { window: owned.window(), offset: offset as u64, mapping: &self.mapping };
        Area { base: owned.memory().address() + held.offset, bytes, held }
    }

    /// The window that queues reach. If it is pinned, no rank stores to a peer's.
    fn posted(&self) -> &SplitWindow {
        self.pinned.as_ref().unwrap_or(&self.main)
    }

    /// The slots of the main window.
    pub fn main(&self) -> Region<'_> {
        self.area(&self.main.0, 0, self.main.1.slots).region()
    }

    /// The queue slots.
    pub fn for_queues(&self) -> Region<'_> {
        let SplitWindow(owned, split) = self.posted();
        self.area(owned, 0, split.slots).region()
    }

    pub fn for_short_calls(&self) -> Area<'_> {
        let SplitWindow(owned, split) = self.posted();
        self.area(owned, split.slots, split.short_calls)
    }

    /// The lanes to mapped peers, and those to all others. The first area is at least as long, or has no use.
    pub fn for_pairs(&self) -> [Area<'_>; 2] {
        [&self.main, self.posted()].map(|SplitWindow(owned, split)| {
            self.area(owned, split.slots + split.short_calls, split.pairs)
        })
    }

    /// Reads from the second of those areas.
    pub fn read_posted_pairs(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let [_, area] = self.for_pairs();
        self.posted().0.memory().read(area.held.offset as usize + offset, bytes)
    }
}

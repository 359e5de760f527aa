//! Allocating a communicator's scratch memory, and finding out from it how the ranks reach one another.

use genever_transport::{Error, Group, OwnedWindow, Result};

use crate::choice::Topology;
use crate::geometry::Division;
use crate::plan::{InWindow, Mapping, Region};
use crate::repertoire::Repertoire;
use crate::schedule::Cluster;

/// The most scratch memory without a GPU. One CPU thread gains nothing from more than fits its caches.
const MAX_HOST_BYTES: usize = 8 << 20;
/// The most pinned scratch memory.
const MAX_PINNED_BYTES: usize = 32 << 20;

/// What all ranks can offer.
#[derive(Clone, Copy)]
struct Means {
    bytes: usize,
    /// The SMs of the smallest GPU, if the ranks have GPUs.
    sms: Option<u32>,
    /// Whether some rank's link cannot reach GPU memory by itself.
    stages: bool,
}

impl Means {
    fn agree(group: &Group) -> Result<Self> {
        let context = group.space().context();
        let most_bytes = if context.is_some() { usize::MAX } else { MAX_HOST_BYTES };
        let sms = context.map(|context| context.usable_sms()).transpose().map_err(Error::from);
        let bytes = group.settings().scratch_bytes.min(most_bytes);
        let mine = (bytes, group.agree("counting SMs", sms)?, group.stages_gpu_memory());
        let all = group.all_gather("sizing the scratch memory", mine)?;
        if all.iter().any(|(_, sms, _)| sms.is_some() != context.is_some()) {
            return Err(Error::Usage(
                "collectives need a GPU on every rank, or on none".to_owned(),
            ));
        }
        let (bytes, sms, stages) =
            all.into_iter().fold(mine, |a, b| (a.0.min(b.0), a.1.min(b.1), a.2 || b.2));
        Ok(Self { bytes, sms, stages })
    }
}

#[derive(Debug)]
pub struct ScratchMemory {
    /// The `GENEVER_SCRATCH` that the ranks have agreed on.
    pub limit: usize,
    pub mapping: Mapping,
    main: OwnedWindow,
    pinned: Option<OwnedWindow>,
}

impl ScratchMemory {
    /// Also returns this rank's programs, which are fitted to the memory. Every rank must call this.
    pub fn new(group: &Group) -> Result<(Self, Repertoire)> {
        let Means { bytes, sms, stages } = Means::agree(group)?;
        let mut cluster = Cluster::new(group.locations(), group.rails_meet())?;
        let (rank, hosts) = (group.rank() as u32, cluster.hosts());
        let has_neighbours = cluster.widest().len() > 1;
        let mut topology =
            Topology { cluster: cluster.clone(), mapped: false, pinned: stages && hosts > 1 };

        // Without neighbours, only the counters stay on the GPU when the queue slots leave it.
        let main_bytes = match topology.pinned && !has_neighbours {
            true => topology.max_channels() * Division::counter_bytes(group.ranks()),
            false => bytes,
        };
        let main = group.allocate_window(main_bytes)?;
        // On host memory the engine's own `local` link serves a single host.
        let is_wanted = has_neighbours && (sms.is_some() || hosts > 1);
        let mapping = group
            .agree("mapping the scratch memory", Mapping::new(group, main.window(), is_wanted))?;
        let maps_host =
            cluster.ranks_of(cluster.host_of(rank)).iter().all(|&rank| mapping.has(rank));
        cluster.stores =
            group.all_gather("comparing mappings", maps_host)?.into_iter().all(|it| it);
        topology.mapped = cluster.stores && hosts == 1 && sms.is_some();
        // If only some neighbours are mapped, one slot may be reached by stores and by queues.
        topology.pinned &= cluster.stores;
        topology.cluster = cluster;

        let pinned_bytes = topology.pinned.then_some(bytes.min(MAX_PINNED_BYTES));
        // A block takes half an SM, and the engine needs room beside them.
        let repertoire = Repertoire::new(
            topology,
            rank,
            (main_bytes, pinned_bytes),
            sms.map_or(1, |sms| sms as usize),
        )?;
        let pinned = pinned_bytes.map(|bytes| group.allocate_staging_window(bytes)).transpose()?;
        Ok((Self { limit: bytes, mapping, main, pinned }, repertoire))
    }

    fn region<'a>(&'a self, owned: &'a OwnedWindow) -> Region<'a> {
        let window = InWindow { window: owned.window(), offset: 0, mapping: &self.mapping };
        Region { base: owned.memory().address(), window: Some(window) }
    }

    pub fn main(&self) -> Region<'_> {
        self.region(&self.main)
    }

    /// The window of the queue slots. If it is pinned, no schedule stores to a peer's queue slots.
    pub fn for_queues(&self) -> Region<'_> {
        self.region(self.pinned.as_ref().unwrap_or(&self.main))
    }
}

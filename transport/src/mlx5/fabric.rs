//! What a group on `mlx5` has of its card.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_mlx5::{Card, Path, Register, RegisterKind};
use genever_rdma::{
    DmaBuf, MemoryOrdering, Origin, RegisterOptions, Route, Site, TrafficClass, ZeroBasedRegion,
};
use parking_lot::Mutex;

use super::bells::{self, Bells};
use super::choice::{CardChoice, Rung};
use super::regions::Regions;
use super::ringer::Ringer;
use super::set::Set;
use super::watcher::Watcher;
use super::{RingPlace, Writers};
use crate::error::Result;
use crate::memory::{Buffer, MemoryKind, Space};
use crate::queue::{Layout, Way};
use crate::rendezvous::Alert;
use crate::settings::Doorbell;
use crate::verbs::{Port, export_pages};
use crate::window::Address;

/// What every rung of the ladder starts from.
pub(super) struct Ground<'a> {
    pub card: Arc<Card>,
    pub port: &'a Port,
    pub space: &'a Space,
    pub origin: Origin,
    /// By rank.
    pub sites: Arc<[Site]>,
    pub rank: usize,
    pub alert: Alert,
}

pub(crate) struct Fabric {
    /// The threads come first, so that they have let go of every set before the rest is freed.
    watcher: Watcher,
    ringer: Option<Ringer>,
    /// For any kernel.
    pub(super) common: Arc<Bells>,
    /// For kernels that need no record, and for those of our own header: once they are proven.
    pub(super) recordless: Option<Arc<Bells>>,
    pub(super) blue_flame: Option<Arc<Bells>>,
    /// For a `Poster`.
    direct: Arc<Bells>,
    pub(super) registers: Vec<Arc<Register>>,
    /// Takes the results of adds. In GPU memory if there is any, since reading it is what flushes gets.
    sink: (ZeroBasedRegion, Buffer),
    pub regions: Regions,
    pub(super) card: Arc<Card>,
    pub port: Port,
    origin: Origin,
    pub(super) sites: Arc<[Site]>,
    /// By peer, class and service level. Finding one may take a call to the kernel.
    paths: Mutex<HashMap<(usize, u8, u8), Arc<Path>>>,
    doorbell: Doorbell,
    pub(super) rings_on_gpu: bool,
    /// Where the probe's rings were.
    pub(super) ring_place: RingPlace,
    pub(super) rank: usize,
    pub(super) alert: Alert,
    /// The work requests of the sets that have closed.
    carried: AtomicU64,
}

impl Fabric {
    pub(super) fn new(ground: &Ground, rung: Rung) -> Result<Self> {
        let Ground { card, port, space, rank, alert, .. } = ground;
        let assisted = rung.doorbell == Doorbell::Cpu;
        let registers = bells::allocate(card, RegisterKind::Plain)?;
        let sink = space.allocate(size_of::<u64>())?;
        let own = Address { at: sink.address(), kind: sink.kind() };
        // SAFETY: the region is dropped before the buffer.
        let region = unsafe { register(port, space, own, sink.length(), MemoryOrdering::Strict)? };
        Ok(Self {
            watcher: Watcher::start(port.nic.clone(), *rank, alert.clone())?,
            ringer: assisted.then(|| Ringer::start(alert.fault())).transpose()?,
            common: Bells::plain(
                &registers,
                if assisted { Way::Assisted } else { Way::Record },
                space,
            )?,
            recordless: None,
            blue_flame: None,
            direct: Bells::plain(&registers, Way::Record, &Space::host())?,
            registers,
            sink: (region, sink),
            regions: Regions::new(*rank),
            card: card.clone(),
            port: (*port).clone(),
            origin: ground.origin.clone(),
            sites: ground.sites.clone(),
            paths: Mutex::default(),
            doorbell: rung.doorbell,
            rings_on_gpu: rung.rings_on_gpu,
            ring_place: RingPlace::Host,
            rank: *rank,
            alert: alert.clone(),
            carried: AtomicU64::new(0),
        })
    }

    pub fn choice(&self) -> CardChoice {
        CardChoice {
            doorbell: self.doorbell,
            recordless: self.recordless.is_some(),
            rings: self.ring_place,
        }
    }

    pub fn sink_key(&self) -> u32 {
        self.sink.0.local_key()
    }

    /// # Safety
    /// The memory must outlive the region.
    pub unsafe fn register(
        &self,
        own: Address,
        length: u64,
        ordering: MemoryOrdering,
    ) -> Result<ZeroBasedRegion> {
        // SAFETY: passed on to the caller.
        unsafe { register(&self.port, &self.common.space, own, length as usize, ordering) }
    }

    /// The best bells that the writers can ring.
    pub(super) fn bells(&self, writers: Writers, layout: Layout) -> &Arc<Bells> {
        let better = match writers {
            Writers::Cpu => Some(&self.direct),
            Writers::Header { .. } => self.blue_flame.as_ref().or(self.recordless.as_ref()),
            // The layout does not tell 2.29.7, which can do without a record, from the releases before it.
            Writers::Nccl => self.recordless.as_ref().filter(|_| layout != Layout::V0),
        };
        better.unwrap_or(&self.common)
    }

    pub(super) fn path(&self, peer: usize, class: TrafficClass) -> Result<Arc<Path>> {
        let (mut paths, key) = (self.paths.lock(), (peer, class.class, class.service_level));
        if let Some(path) = paths.get(&key) {
            return Ok(path.clone());
        }
        let route = Route::new(&self.port.nic, &self.origin, &self.sites[peer], class)?;
        Ok(paths.entry(key).or_insert(Arc::new(self.card.path(route)?)).clone())
    }

    /// Rings for `set` if it is assisted, until the result is dropped.
    pub(super) fn assist<'a>(&'a self, set: &'a Arc<Set>) -> impl Drop + 'a {
        struct Assisting<'a>(Option<&'a Ringer>, &'a Arc<Set>);
        impl Drop for Assisting<'_> {
            fn drop(&mut self) {
                self.0.inspect(|ringer| ringer.remove(self.1));
            }
        }
        Assisting(self.ringer_of(set).inspect(|ringer| ringer.add(set)), set)
    }

    fn ringer_of(&self, set: &Set) -> Option<&Ringer> {
        self.ringer.as_ref().filter(|_| set.bells.way == Way::Assisted)
    }

    /// Starts to look after a connected set.
    pub(super) fn serve(&self, set: &Arc<Set>) {
        self.ringer_of(set).inspect(|ringer| ringer.add(set));
        self.watcher.add(set);
    }

    pub(super) fn retire(&self, set: &Arc<Set>) {
        self.watcher.remove(set);
        self.ringer_of(set).inspect(|ringer| ringer.remove(set));
        self.carried.fetch_add(
            set.known.lock().iter().map(|queue| queue.completed).sum(),
            Ordering::Relaxed,
        );
    }

    /// The sets that are in use.
    pub fn sets(&self) -> Vec<Arc<Set>> {
        self.watcher.sets()
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        // Only the card sees how long a kernel's requests are.
        let requests = *self.carried.get_mut();
        if requests > 0 {
            tracing::info!("rank {} carried {requests} work requests over mlx5", self.rank);
        }
    }
}

/// # Safety
/// The memory must outlive the region.
unsafe fn register(
    port: &Port,
    space: &Space,
    own: Address,
    length: usize,
    ordering: MemoryOrdering,
) -> Result<ZeroBasedRegion> {
    let gpu = space.context().filter(|_| own.kind == MemoryKind::Gpu);
    let pages = gpu.and_then(|context| export_pages(context, own.at, length));
    let dma_buf = pages.as_ref().map(|pages| DmaBuf { fd: pages.as_fd(), offset: 0 });
    // SAFETY: passed on to the caller.
    Ok(unsafe {
        port.nic.register_zero_based(own.at, length, RegisterOptions { ordering, dma_buf })?
    })
}

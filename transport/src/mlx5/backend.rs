//! One group's use of its ConnectX.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use genever_mlx5::{Hca, Path, Uar, UarKind};
use genever_rdma::{
    DmaBuf, MemoryOrdering, Origin, PortAddress, RegisterOptions, Route, TrafficClass,
    ZeroBasedRegion,
};
use parking_lot::Mutex;
use tracing::Span;

use super::RingPlace;
use super::connect::Patience;
use super::monitor::{Monitor, Watched};
use super::on_demand::{Connector, OnDemandQueues};
use super::pairs::QueuePairs;
use super::proxy::DoorbellProxy;
use super::queue_set::Mlx5Queues;
use super::select::{Candidate, CardChoice};
use super::uar::{self, UarPool};
use crate::backend::{Backend, PostRules, QueueSet, QueueSpec};
use crate::bootstrap::{AbortHandle, Setup};
use crate::error::{Error, Result};
use crate::memory::{Address, Buffer, MemoryKind, Space};
use crate::queue::{Connecting, DoorbellMode, Layout, Peers, Writers};
use crate::ranks::{Member, Ranks};
use crate::settings::Doorbell;
use crate::topology::{Port, export_pages};
use crate::verbs::PortMonitor;
use crate::window::{Backing, NicRegion};

/// An opened card, and what the ranks have told each other of theirs. Every candidate starts from this.
pub(super) struct OpenCard<'a> {
    pub hca: Arc<Hca>,
    pub port: &'a Port,
    pub space: &'a Space,
    pub origin: Origin,
    /// By rank.
    pub addresses: Arc<[PortAddress]>,
    pub member: Member,
    /// Whether every rank's card negotiates ECE.
    pub uses_ece: bool,
    /// `GENEVER_TIMEOUT`.
    pub timeout: Duration,
}

pub(crate) struct Mlx5Backend {
    /// The monitors are dropped first, so that they have let go of every set before the rest is freed.
    pub(super) monitor: Monitor,
    _port_monitor: PortMonitor,
    /// With the `cpu` doorbell.
    proxy: Option<Arc<DoorbellProxy>>,
    /// The UARs that any kernel can ring.
    pub(super) common: Arc<UarPool>,
    /// The UARs for kernels that can do without a doorbell record, if that has passed its probe.
    pub(super) recordless: Option<Arc<UarPool>>,
    /// The UARs for kernels that use `genever.cuh`, if BlueFlame was asked for.
    pub(super) blue_flame: Option<Arc<UarPool>>,
    /// The UARs that a `Poster` rings.
    pub(super) for_cpu: Arc<UarPool>,
    pub(super) registers: Vec<Arc<Uar>>,
    /// Takes the results of adds. It is in GPU memory if there is any, since reading it is what flushes gets.
    sink: (ZeroBasedRegion, Buffer),
    pub(super) hca: Arc<Hca>,
    pub(super) port: Port,
    origin: Origin,
    pub(super) addresses: Arc<[PortAddress]>,
    /// By peer, class and service level. They are cached, since finding one may take a system call.
    paths: Mutex<HashMap<(usize, u8, u8), Arc<Path>>>,
    pub(super) uses_ece: bool,
    /// `GENEVER_TIMEOUT`.
    pub(super) timeout: Duration,
    doorbell: Doorbell,
    pub(super) rings_on_gpu: bool,
    /// Where the probe's rings were.
    pub(super) ring_place: RingPlace,
    pub(super) member: Member,
    pub(super) abort: AbortHandle,
    span: Span,
    /// The work requests of the sets that have closed.
    carried: AtomicU64,
    /// It starts with the first set that connects on demand.
    pub(super) connector: Mutex<Option<Connector>>,
}

impl Mlx5Backend {
    pub(super) fn new(setup: &Setup, card: &OpenCard, candidate: Candidate) -> Result<Self> {
        let OpenCard { hca, port, space, .. } = card;
        let is_assisted = candidate.doorbell == Doorbell::Cpu;
        let mode = if is_assisted { DoorbellMode::Assisted } else { DoorbellMode::Record };
        let registers = uar::allocate(hca, UarKind::Plain)?;
        let sink = space.allocate(size_of::<u64>())?;
        let own = Address { at: sink.address(), kind: sink.kind() };
        // SAFETY: the region is dropped before the buffer.
        let region = unsafe { register(port, space, own, sink.length(), MemoryOrdering::Strict)? };
        let sink = (region, sink);
        Ok(Self {
            monitor: Monitor::start(setup, hca)?,
            _port_monitor: PortMonitor::start(&port.nic, setup)?,
            proxy: is_assisted.then(DoorbellProxy::shared).transpose()?,
            common: UarPool::plain(&registers, mode, space)?,
            recordless: None,
            blue_flame: None,
            for_cpu: UarPool::plain(&registers, DoorbellMode::Record, &Space::host())?,
            registers,
            sink,
            hca: hca.clone(),
            port: (*port).clone(),
            origin: card.origin.clone(),
            addresses: card.addresses.clone(),
            paths: Mutex::default(),
            uses_ece: card.uses_ece,
            timeout: card.timeout,
            doorbell: candidate.doorbell,
            rings_on_gpu: candidate.rings_on_gpu,
            ring_place: RingPlace::Host,
            member: card.member,
            abort: setup.abort_handle().clone(),
            span: setup.span.clone(),
            carried: AtomicU64::new(0),
            connector: Mutex::default(),
        })
    }

    pub fn choice(&self) -> CardChoice {
        CardChoice {
            doorbell: self.doorbell,
            recordless: self.recordless.is_some(),
            rings: self.ring_place,
        }
    }

    pub(super) fn sink_key(&self) -> u32 {
        self.sink.0.local_key()
    }

    /// # Safety
    /// The memory must outlive the region.
    pub(super) unsafe fn register_memory(
        &self,
        own: Address,
        length: u64,
        ordering: MemoryOrdering,
    ) -> Result<ZeroBasedRegion> {
        // SAFETY: passed on to the caller.
        unsafe { register(&self.port, &self.common.space, own, length as usize, ordering) }
    }

    /// Returns the UARs with the best doorbell mode that `writers` can use.
    pub(super) fn uars(&self, writers: Writers, layout: Layout) -> &Arc<UarPool> {
        let better = match writers {
            Writers::Cpu => Some(&self.for_cpu),
            Writers::Raw { .. } => None,
            Writers::Header { .. } => self.blue_flame.as_ref().or(self.recordless.as_ref()),
            // The layout does not tell 2.29.7, which can do without a record, from the releases before it.
            Writers::Nccl => self.recordless.as_ref().filter(|_| layout != Layout::V0),
        };
        better.unwrap_or(&self.common)
    }

    pub(super) fn path(
        &self,
        peer: usize,
        class: TrafficClass,
        patience: Patience,
    ) -> Result<Arc<Path>> {
        let key = (peer, class.class, class.service_level);
        let mut paths = self.paths.lock();
        if let Some(path) = paths.get(&key) {
            return Ok(path.clone());
        }
        let route = Route::new(&self.port.nic, &self.origin, &self.addresses[peer], class)?;
        let path = self.hca.path_before(route, patience.deadline, patience.must_stop)?;
        Ok(paths.entry(key).or_insert(Arc::new(path)).clone())
    }

    /// Returns the doorbell proxy, if `set` needs it.
    pub(super) fn proxy_for(&self, set: &QueuePairs) -> Option<&DoorbellProxy> {
        self.proxy.as_deref().filter(|_| set.uars.mode == DoorbellMode::Assisted)
    }

    /// Starts to watch a connected set, and to ring for it if it is assisted.
    pub(super) fn add_set(&self, watched: Watched) {
        if let Some(proxy) = self.proxy_for(&watched.set) {
            proxy.add(&watched.set);
        }
        self.monitor.add(watched);
    }

    pub(super) fn remove_set(&self, set: &Arc<QueuePairs>) {
        self.monitor.remove(set);
        if let Some(proxy) = self.proxy_for(set) {
            proxy.remove(set);
        }
        let completed = set.known.lock().iter().map(|queue| queue.completed).sum();
        self.carried.fetch_add(completed, Ordering::Relaxed);
    }
}

impl Backend for Mlx5Backend {
    fn check(&self) -> Result<()> {
        self.proxy.as_deref().map_or(Ok(()), DoorbellProxy::check)
    }

    fn port(&self) -> Option<&Port> {
        Some(&self.port)
    }

    fn post_rules(&self) -> PostRules {
        PostRules { sink_key: self.sink_key(), uses_nic_keys: true, flushes_gets: true }
    }

    unsafe fn register(
        &self,
        part: &Backing,
        ordering: MemoryOrdering,
    ) -> Result<Option<NicRegion>> {
        let page = rustix::param::page_size();
        if part.own.kind == MemoryKind::Gpu && !part.own.at.is_multiple_of(page as u64) {
            return Err(Error::Usage(format!(
                "on mlx5 a window in GPU memory must start on a page of {page} bytes, and {:#x} does not",
                part.own.at
            )));
        }
        // SAFETY: passed on to the caller.
        let region = unsafe { self.register_memory(part.own, part.length, ordering) };
        Ok(Some(NicRegion::ZeroBased(region.map_err(|error| explain(error, part))?)))
    }

    /// A queue pair needs another to face it, so two ranks have one if either addresses the other.
    fn choose_peers(&self, ranks: &Ranks, step: &str, mine: Result<Peers>) -> Result<Arc<[usize]>> {
        ranks.mutual_peers(step, mine)
    }

    fn create_queues(
        self: Arc<Self>,
        ranks: &Ranks,
        spec: &QueueSpec,
    ) -> Result<Arc<dyn QueueSet>> {
        Ok(match spec.connecting {
            Connecting::AtOnce => Arc::new(Mlx5Queues::connect(self, ranks, spec)?),
            Connecting::OnDemand => Arc::new(OnDemandQueues::new(self, ranks, spec)?),
        })
    }
}

impl Drop for Mlx5Backend {
    fn drop(&mut self) {
        // No bytes are logged, since only the card sees how long a kernel's requests are.
        let requests = *self.carried.get_mut();
        if requests > 0 {
            let rank = self.member.rank;
            tracing::info!(parent: &self.span, "rank {rank} carried {requests} work requests over mlx5");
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

/// Adds what to try, if the window's segments may be why the card has refused it. Kernels carry the
/// card's keys, so on this link a window cannot be staged.
fn explain(error: Error, backing: &Backing) -> Error {
    let segments = backing.segments.len();
    let remedy = if backing.has_host_segment() {
        "the window has host memory, whose segments must be registered one by one and with access for the CPU"
            .to_owned()
    } else if segments > 1 {
        format!(
            "the window has {segments} segments, which need dma-buf and must all have the same properties"
        )
    } else {
        return error;
    };
    Error::System(format!("{error}; {remedy}; GENEVER_LINK=verbs stages such a window"))
}

//! One group's use of the engine.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};

use genever_kernels::engine::SINK_KEY;
use genever_rdma::{MemoryOrdering, RegisterOptions};
use parking_lot::Mutex;

use super::link::{Destination, EngineLink, Traffic};
use super::queue_set::{EngineQueues, QueueStates, Rings};
use super::stream::{Connection, Pipe};
use super::verbs::ProvenVerbs;
use super::{Engine, Routing};
use crate::backend::{Backend, PostRules, QueueSet, QueueSpec};
use crate::bootstrap::Setup;
use crate::error::Result;
use crate::memory::{Address, MemoryKind};
use crate::queue::RingMemory;
use crate::ranks::{Link, Member, Peer, Ranks};
use crate::settings::Settings;
use crate::socket::{Purpose, shared_paths};
use crate::topology::Port;
use crate::window::{Backing, NicRegion, WindowRegistry};

/// What the engine needs to know of a group.
pub(crate) struct EngineGroup {
    pub member: Member,
    /// By rank.
    pub destinations: Vec<Destination>,
    /// The other ranks of this host that have a GPU, whose engines may add to the same memory as this one.
    pub gpu_neighbours: Vec<Peer>,
    /// How many of the group's ranks run on this machine.
    pub local_ranks: usize,
    pub verbs: Option<ProvenVerbs>,
}

pub(crate) struct EngineBackend {
    pub(super) routing: Arc<Routing>,
    verbs: Option<ProvenVerbs>,
    /// The open sets, whose counts of traffic are not in the meters yet.
    sets: Mutex<Vec<Arc<QueueStates>>>,
    has_logged_traffic: Once,
    pub(super) engine: Arc<Engine>,
}

impl EngineBackend {
    /// Joins the process's engine, and starts that if there is none. Every rank of the group must call this.
    pub fn start(
        setup: &mut Setup,
        group: EngineGroup,
        windows: &Arc<WindowRegistry>,
        settings: &Settings,
    ) -> Result<Self> {
        let EngineGroup { member, destinations, gpu_neighbours, local_ranks, verbs } = group;
        let engine = setup.agree("starting the engine", Engine::shared(windows, settings))?;
        // Unless the user has said otherwise, each path gets a stream thread's connection.
        let on_tcp = destinations.iter().filter(|it| matches!(it.link, EngineLink::Tcp));
        let paths = on_tcp.map(|it| shared_paths(&it.peer.handle)).max();
        let paths = paths.filter(|&paths| paths > 1 && settings.tcp_streams.is_none());
        let staging_streams = settings.net_streams(cores_of_a_rank(local_ranks));
        let routing = Arc::new(Routing {
            member,
            destinations,
            streams: settings.streams().max(paths.unwrap_or(0)),
            staging_streams: staging_streams.max(paths.map_or(0, |paths| paths + 1)),
            timeout: settings.timeout,
            meters: Default::default(),
            activity: Arc::default(),
            abort: setup.abort_handle().clone(),
            span: setup.span.clone(),
        });
        engine.add_group(&routing);
        let backend = Self {
            routing,
            verbs,
            sets: Mutex::default(),
            has_logged_traffic: Once::new(),
            engine,
        };
        backend.engine.exchange_gates(member, &gpu_neighbours, setup.bootstrap)?;
        backend.accept_peers(setup);
        Ok(backend)
    }

    /// Has the connections that peers open passed to the engine.
    fn accept_peers(&self, setup: &Setup) {
        let (engine, routing) = (self.engine.clone(), self.routing.clone());
        setup.bootstrap.accept(Purpose::Stream, move |accepted| {
            match Connection::accept(routing.member, &routing.span, routing.timeout, accepted) {
                Ok(connection) => engine.hand_over(connection),
                // The peer sees the connection close.
                Err(error) => tracing::warn!("a peer's connection is lost: {error}"),
            }
        });
        let (engine, routing) = (self.engine.clone(), self.routing.clone());
        setup.bootstrap.accept(Purpose::Revoke, move |notice| {
            if let Err(error) = engine.revoke(&routing, notice) {
                routing.abort.fault().raise(error);
            }
        });
        let Some(verbs) = &self.verbs else { return };
        let connector = &verbs.manager.connector;
        let nic_adds = verbs.has_atomics.then(|| connector.passive_ends.clone());
        let (engine, routing) = (self.engine.clone(), self.routing.clone());
        let hand_over = move |peer, pipe| {
            let Routing { member, span, .. } = &*routing;
            engine.hand_over(Connection::accept_leg(*member, span, peer, pipe, nic_adds.clone()));
        };
        for purpose in [Purpose::RdmaStream, Purpose::StreamOverTcp] {
            let (connector, hand_over) = (connector.clone(), hand_over.clone());
            setup.bootstrap.accept(purpose, move |accepted| {
                let (peer, take) = (accepted.hello.from.get() as usize, hand_over.clone());
                if purpose == Purpose::RdmaStream {
                    connector.answer_stream(accepted, move |it| take(peer, Pipe::Rdma(it.into())));
                } else {
                    connector.answer_tcp(accepted, move |it| take(peer, Pipe::Tcp(it.into())));
                }
            });
        }
    }

    pub(super) fn add_queues(&self, rings: Rings) -> Result<()> {
        self.sets.lock().push(rings.states.clone());
        self.engine.add_queues(self.routing.member, rings)
    }

    pub(super) fn remove_queues(&self, states: &Arc<QueueStates>) {
        self.engine.remove_queues(states);
        self.sets.lock().retain(|set| !Arc::ptr_eq(set, states));
        self.count_executed(states);
    }

    /// Adds to the meters what the engine kernel has executed of a set by itself.
    fn count_executed(&self, states: &QueueStates) {
        for queue in states.read().unwrap_or_default() {
            self.routing.meters[Link::Local as usize]
                .add(Traffic { requests: queue.executed, bytes: queue.executed_bytes });
        }
    }

    /// Logs what each link has carried, once: as the group closes, or as the process exits without that.
    fn log_traffic(&self) {
        let Routing { member, meters, span, .. } = &*self.routing;
        self.has_logged_traffic.call_once(|| {
            self.sets.lock().iter().for_each(|states| self.count_executed(states));
            for link in Link::ALL {
                let Traffic { requests, bytes } = meters[link as usize].read();
                if requests > 0 {
                    tracing::info!(
                        parent: span,
                        "rank {} carried {requests} work requests and {bytes} bytes over {link}",
                        member.rank
                    );
                }
            }
        });
    }
}

/// Returns the cores that this rank may use, and at most its share of the machine's.
fn cores_of_a_rank(local_ranks: usize) -> usize {
    // SAFETY: the call takes no pointers.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
    std::thread::available_parallelism()
        .map_or(usize::MAX, usize::from)
        .min(online / local_ranks.max(1))
}

impl Backend for EngineBackend {
    fn check(&self) -> Result<()> {
        self.engine.check()
    }

    fn port(&self) -> Option<&Port> {
        self.verbs.as_ref().map(|verbs| &verbs.manager.connector.ports[0])
    }

    fn post_rules(&self) -> PostRules {
        PostRules { sink_key: SINK_KEY, uses_nic_keys: false, flushes_gets: false }
    }

    unsafe fn register(
        &self,
        part: &Backing,
        ordering: MemoryOrdering,
    ) -> Result<Option<NicRegion>> {
        let Some([own, partners @ ..]) = self.verbs.as_ref().map(ProvenVerbs::sharing_ports) else {
            return Ok(None);
        };
        let (Address { at, kind }, length) = (part.own, part.length as usize);
        let options = RegisterOptions { ordering, dma_buf: None };
        let gpu = self.engine.space().context().filter(|_| kind == MemoryKind::Gpu);
        // SAFETY: passed on to the caller.
        let register = |port: &Port| unsafe {
            match gpu {
                Some(context) => port.try_register_gpu(context, at, length, ordering),
                None => Some(port.nic.register(at, length, options)),
            }
        };
        let region = match register(own).transpose() {
            Err(error) if gpu.is_some() => {
                own.report_staging(&error);
                None
            }
            region => region?,
        };
        let Some(region) = region else { return Ok(None) };
        let others: genever_rdma::Result<Vec<_>> = partners.iter().filter_map(register).collect();
        let others = others.unwrap_or_else(|error| {
            tracing::warn!("a window of {length} bytes keeps to {}: {error}", own.nic);
            Vec::new()
        });
        Ok(Some(NicRegion::Verbs(std::iter::once(region).chain(others).collect())))
    }

    fn publish_windows(&self) -> Result<()> {
        self.engine.publish_windows()
    }

    fn quiesce_windows(&self) {
        self.engine.quiesce_windows();
    }

    fn create_queues(self: Arc<Self>, _: &Ranks, spec: &QueueSpec) -> Result<Arc<dyn QueueSet>> {
        Ok(Arc::new(EngineQueues::start(self, spec)?))
    }

    fn prepare(&self, rings: RingMemory) {
        match rings {
            RingMemory::Gpu => self.engine.prepare(),
            RingMemory::Pinned => self.engine.wake(),
        }
    }

    fn activity(&self) -> u64 {
        self.routing.activity.load(Ordering::Relaxed)
    }

    fn finish_at_exit(&self) {
        self.engine.acknowledge(self.routing.member);
        self.log_traffic();
    }
}

impl Drop for EngineBackend {
    fn drop(&mut self) {
        self.log_traffic();
        // The manager stops first, so that no connection arrives after the engine has closed the group's.
        self.verbs = None;
        self.engine.remove_group(self.routing.member);
    }
}

impl std::fmt::Debug for EngineBackend {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "EngineBackend({:?})", self.routing.member)
    }
}

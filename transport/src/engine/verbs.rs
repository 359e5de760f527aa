//! Setting the `verbs` link up: what all of a group's RDMA connections share, and the probe that proves it.
//!
//! Where both ends of an operation are registered with the NICs, it becomes one verb (`nic.rs`). Where they
//! are not, or the NICs have no atomics, the stream protocol carries it over an RDMA byte stream and the
//! owner applies it. Connections are made at their first use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::{OneSided, Region, RegisterOptions, RemoteRegion, Traffic};
use zerocopy::transmute;

use crate::bootstrap::Setup;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Space};
use crate::settings::Settings;
use crate::socket::Handle;
use crate::topology::{Port, ProbePeers};
use crate::verbs::{ConnectionManager, Connector};

/// A registered byte that takes what is read back, from either side. Nothing looks at it.
pub(super) struct Sink {
    /// Dropped first, so that the NIC loses access before the memory is freed.
    pub region: Region,
    _memory: Buffer,
}

impl Sink {
    fn new(port: &Port) -> Result<Self> {
        let memory = Space::host().allocate(1)?;
        // SAFETY: the memory is dropped after the region, which no one clones.
        let region = unsafe { port.nic.register(memory.address(), 1, RegisterOptions::default())? };
        Ok(Self { region, _memory: memory })
    }
}

/// What all of a group's RDMA connections share.
pub(crate) struct VerbsLink {
    pub(super) connector: Connector,
    pub(super) sink: Sink,
    /// Every rank's sink.
    pub(super) sinks: Vec<RemoteRegion>,
}

impl std::fmt::Debug for VerbsLink {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "VerbsLink({})", self.connector.port.nic)
    }
}

/// The `verbs` link of a group whose probe has passed.
pub(crate) struct ProvenVerbs {
    pub link: Arc<VerbsLink>,
    /// Whether signals may use the NICs' atomics. All adds to a rank's memory must be of one kind, so this
    /// holds for all ranks or for none.
    pub has_atomics: bool,
    pub(super) manager: ConnectionManager,
}

/// Has every rank send data to the next of its ring, which tries each NIC as both ends. It fails on all ranks
/// or on none.
pub(crate) fn probe_verbs(
    setup: &mut Setup,
    port: &Port,
    handles: &[Handle],
    peers: ProbePeers,
    settings: &Settings,
) -> Result<ProvenVerbs> {
    let next = peers.next;
    let manager = ConnectionManager::start(port, setup, settings.timeout);
    let manager = setup.agree("starting RDMA", manager)?;
    let mine = connect(setup, &manager.connector, next, handles[next], settings.timeout)
        .and_then(|end| Ok((Sink::new(port)?, end.has_atomics() && !settings.owner_adds)));
    let report = mine.as_ref().map_err(Clone::clone).map(|(sink, has_atomics)| {
        let sink: [u8; size_of::<RemoteRegion>()] = transmute!(sink.region.remote());
        (sink, *has_atomics)
    });
    let reports = setup.all_gather("probing RDMA", report)?;
    let (sink, _) = mine?;
    let has_atomics = reports.iter().all(|&(_, has_atomics)| has_atomics);
    if !has_atomics {
        tracing::info!("{}: signals are added by their owners, not by the NICs", port.nic);
    }
    let sinks = reports.into_iter().map(|(sink, _)| transmute!(sink)).collect();
    let link = Arc::new(VerbsLink { connector: manager.connector.clone(), sink, sinks });
    Ok(ProvenVerbs { link, has_atomics, manager })
}

/// Connects to `peer`. It gives up before the other ranks do, so that they learn the cause.
fn connect(
    setup: &Setup,
    connector: &Connector,
    peer: usize,
    handle: Handle,
    timeout: Duration,
) -> Result<OneSided> {
    let pending = connector.dial(handle, connector.port.traffic_class(Traffic::Gin, -1)?);
    let start = Instant::now();
    while !setup.must_stop() && start.elapsed() < timeout.mul_f32(0.9) {
        if let Some(end) = pending.poll() {
            return end.map_err(|error| {
                Error::from(error).within(format_args!("connecting to rank {peer}"))
            });
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Err(Error::Remote(format!("rank {peer}, at {}, did not answer", handle.address())))
}

//! Setting the `verbs` link up: what all of a group's RDMA connections share, and the probe that proves it.
//!
//! Where both ends of an operation are registered with the NICs, it becomes one verb (`nic.rs`). Where they
//! are not, or the NICs have no atomics, the stream protocol carries it over an RDMA byte stream and the
//! owner applies it. Connections are made at their first use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::{MemoryOrdering, OneSided, Region, RegisterOptions, RemoteRegion, Traffic};
use zerocopy::{IntoBytes, transmute};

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

/// A word of GPU memory, on which the NICs' atomics are tried. Some hosts pass writes to a GPU but no atomics.
struct GpuWord {
    /// Dropped first, so that the NIC loses access before the memory is freed.
    region: Region,
    memory: Buffer,
}

impl GpuWord {
    /// Returns `None` if no window of this rank will be GPU memory that the NIC reaches.
    fn new(port: &Port, space: &Space) -> Result<Option<Self>> {
        let Some(context) = space.context() else { return Ok(None) };
        let memory = space.allocate(size_of::<u64>())?;
        let (address, length) = (memory.address(), memory.length());
        // SAFETY: the memory is dropped after the region, which no one clones.
        let region =
            unsafe { port.try_register_gpu(context, address, length, MemoryOrdering::Strict) };
        Ok(region.and_then(Result::ok).map(|region| Self { region, memory }))
    }

    fn check(&self) -> Result<()> {
        let mut sum = 0_u64;
        self.memory.read(0, sum.as_mut_bytes())?;
        if sum == 1 { Ok(()) } else { Err(Error::System(format!("0 + 1 gave {sum:#x}"))) }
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
    space: &Space,
    settings: &Settings,
) -> Result<ProvenVerbs> {
    let next = peers.next;
    let manager = ConnectionManager::start(port, setup, settings.timeout);
    let manager = setup.agree("starting RDMA", manager)?;
    let mine =
        connect(setup, &manager.connector, next, handles[next], settings.timeout).and_then(|end| {
            let has_atomics = end.has_atomics() && !settings.owner_adds;
            let word = if has_atomics { GpuWord::new(port, space)? } else { None };
            Ok((end, Sink::new(port)?, has_atomics, word))
        });
    let bytes =
        |region: &Region| -> [u8; size_of::<RemoteRegion>()] { transmute!(region.remote()) };
    let report = mine.as_ref().map_err(Clone::clone).map(|(_, sink, has_atomics, word)| {
        (bytes(&sink.region), *has_atomics, word.as_ref().map(|word| bytes(&word.region)))
    });
    let reports = setup.all_gather("probing RDMA", report)?;
    let (mut end, sink, _, word) = mine?;
    let mut has_atomics = reports.iter().all(|&(_, has_atomics, _)| has_atomics);
    if !has_atomics {
        tracing::info!("{}: signals are added by their owners, not by the NICs", port.nic);
    } else if reports.iter().any(|(.., word)| word.is_some()) {
        const STEP: &str = "adding to GPU memory";
        let theirs = reports[next].2.map(|word| transmute!(word));
        let added = theirs.map_or(Ok(()), |word| add_one(setup, &mut end, &word, settings.timeout));
        let added = setup.agree(STEP, added);
        match added.and_then(|()| setup.agree(STEP, word.as_ref().map_or(Ok(()), GpuWord::check))) {
            Ok(()) => {}
            Err(error) if setup.can_fall_back() => {
                tracing::warn!("signals are added by their owners, not by the NICs: {error}");
                has_atomics = false;
            }
            Err(error) => return Err(error),
        }
    }
    let sinks = reports.into_iter().map(|(sink, ..)| transmute!(sink)).collect();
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
    let pending = connector.probe(handle, connector.port.traffic_class(Traffic::Gin, -1)?);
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

/// Adds 1 to the word at the start of `region`. It gives up before the other ranks do.
fn add_one(
    setup: &Setup,
    end: &mut OneSided,
    region: &RemoteRegion,
    timeout: Duration,
) -> Result<()> {
    end.fetch_add((region, 0), 1)?;
    end.flush()?;
    let start = Instant::now();
    while end.poll()? == 0 {
        if setup.must_stop() || start.elapsed() > timeout / 2 {
            return Err(Error::Remote("the add did not complete".to_owned()));
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

//! Finding, with all ranks together, the best doorbell and the best memory for rings that work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_kernels::probe::Prober;
use genever_mlx5::Hca;
use genever_rdma::{Origin, PortAddress, Traffic};
use serde::{Deserialize, Serialize};

use super::backend::OpenCard;
use super::probe::DoorbellProbe;
use super::uar::UarPool;
use super::{Mlx5Backend, RingPlace};
use crate::bootstrap::Setup;
use crate::error::{Error, Result};
use crate::memory::Space;
use crate::queue::DoorbellMode;
use crate::ranks::{Member, StepDown};
use crate::settings::{Doorbell, LinkChoice, Settings};
use crate::topology::{Port, ProbePeers};
use crate::verbs::outage_patience;

/// A probe takes microseconds. This allows for a busy host and for one retransmission.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a port that is down is looked at.
const PORT_POLL: Duration = Duration::from_millis(20);

/// How a group on `mlx5` uses its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardChoice {
    /// Who rings the card, which is never [`Doorbell::Auto`]. On host memory `Gpu` means
    /// that whoever posts rings the card.
    pub doorbell: Doorbell,
    /// Whether kernels that can do without the doorbell record do so.
    pub recordless: bool,
    /// Where kernels' rings lie.
    pub rings: RingPlace,
}

impl std::fmt::Display for CardChoice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let record = if self.recordless { ", no record" } else { "" };
        write!(
            formatter,
            "mlx5 with the {} doorbell{record} and rings in {}",
            self.doorbell.name(),
            self.rings
        )
    }
}

/// A doorbell and a place for the rings, to be tried together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub doorbell: Doorbell,
    pub rings_on_gpu: bool,
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.rings_on_gpu {
            write!(formatter, "mlx5 with the {} doorbell", self.doorbell.name())
        } else {
            formatter.write_str("mlx5 with rings in host memory")
        }
    }
}

/// Returns the candidates, the best first. Rings in host memory need the `cpu` doorbell, because NCCL's
/// kernels do not order their stores to the host before those to a card.
fn candidates(asked: Doorbell, any_gpu: bool) -> impl Iterator<Item = Candidate> {
    let all = [
        (Doorbell::BlueFlame, true),
        (Doorbell::Gpu, true),
        (Doorbell::Cpu, true),
        (Doorbell::Cpu, false),
    ];
    let wanted = move |&(doorbell, rings_on_gpu): &(Doorbell, bool)| {
        (rings_on_gpu || any_gpu)
            && (doorbell == asked || asked == Doorbell::Auto && doorbell != Doorbell::BlueFlame)
    };
    all.into_iter()
        .filter(wanted)
        .map(|(doorbell, rings_on_gpu)| Candidate { doorbell, rings_on_gpu })
}

/// What a rank with a ConnectX tells the others.
#[derive(Serialize, Deserialize)]
struct Offer {
    address: PortAddress,
    on_gpu: bool,
    recordless: bool,
    ece: bool,
}

/// Returns the group's backend, or `None` on all ranks if the group should try `verbs`. What did not work is
/// added to `fallbacks`.
pub(crate) fn select(
    setup: &mut Setup,
    member: Member,
    port: &Port,
    peers: ProbePeers,
    space: &Space,
    settings: &Settings,
    fallbacks: &mut Vec<StepDown>,
) -> Result<Option<Mlx5Backend>> {
    let _step = genever_telemetry::trace::step(format_args!("probing mlx5"));
    let (patience, start) = (outage_patience(settings.timeout), Instant::now());
    let backend = loop {
        while port.nic.is_worth_waiting_for(patience) && !setup.must_stop() {
            std::thread::sleep(PORT_POLL);
        }
        let (tried_at, mut failed) = (Instant::now(), Vec::new());
        let backend = try_candidates(setup, member, port, peers, space, settings, &mut failed)?;
        // A probe that fails in an outage says nothing of its candidate, so all ranks then start again.
        let is_void = failed.iter().any(|fallback| !fallback.expected)
            && port.nic.was_down_since(tried_at)
            && start.elapsed() < patience
            && (port.nic.fault().is_none() || port.nic.is_worth_waiting_for(patience));
        if !setup.all_gather("checking the RDMA ports", Ok(is_void))?.contains(&true) {
            fallbacks.append(&mut failed);
            break backend;
        }
    };
    match &backend {
        Some(backend) => tracing::info!("rank {} uses {}", member.rank, backend.choice()),
        None if settings.link == LinkChoice::Mlx5 => {
            let causes = StepDown::list(fallbacks.iter());
            return Err(Error::System(format!("GENEVER_LINK=mlx5, but {causes}")));
        }
        None => {}
    }
    Ok(backend)
}

/// Records a failure that all ranks have shared. If the group itself has failed, this returns the error
/// instead, and nothing more is tried.
fn fall_back(setup: &Setup, fallbacks: &mut Vec<StepDown>, from: &str, error: Error) -> Result<()> {
    if !setup.can_fall_back() {
        return Err(error);
    }
    fallbacks.push(StepDown::new(from, error));
    Ok(())
}

fn try_candidates(
    setup: &mut Setup,
    member: Member,
    port: &Port,
    peers: ProbePeers,
    space: &Space,
    settings: &Settings,
    fallbacks: &mut Vec<StepDown>,
) -> Result<Option<Mlx5Backend>> {
    let opened = open(port, peers, space, settings);
    let offer = |opened: &Option<Opened>| {
        opened.as_ref().map(|Opened { hca, origin, .. }| Offer {
            address: origin.site.clone(),
            on_gpu: space.context().is_some(),
            ece: hca.capabilities().ece,
            recordless: hca.capabilities().recordless
                && settings.rdma.get("NCCL_GDAKI_USE_RELIABLE_DB").is_none_or(|value| value != "0"),
        })
    };
    let mine = opened.as_ref().map(offer).map_err(Clone::clone);
    let offers = match setup.all_gather("opening the ConnectX", mine) {
        Ok(offers) => offers,
        Err(error) => return fall_back(setup, fallbacks, "mlx5", error).map(|()| None),
    };
    let lacking = offers.iter().position(Option::is_none);
    let (None, Some(Opened { hca, origin, mut probe })) = (lacking, opened?) else {
        let cause = format!("the RDMA port of rank {} is not a ConnectX", lacking.unwrap_or(0));
        let expected = offers.iter().all(Option::is_none);
        fallbacks.push(StepDown { expected, ..StepDown::new("mlx5", cause) });
        return Ok(None);
    };
    let any_gpu = offers.iter().flatten().any(|offer| offer.on_gpu);
    let recordless = offers.iter().flatten().all(|offer| offer.recordless);
    let uses_ece = offers.iter().flatten().all(|offer| offer.ece);
    let addresses = offers.into_iter().flatten().map(|offer| offer.address).collect();
    let card = OpenCard {
        hca,
        port,
        space,
        origin,
        addresses,
        member,
        uses_ece,
        timeout: settings.timeout,
    };
    // The rest of the timeout is left for the other links.
    probe.resolve_by = Instant::now().checked_add(settings.timeout / 4);

    for candidate in candidates(settings.doorbell, any_gpu) {
        let mut backend = match try_candidate(setup, &card, &probe, candidate) {
            Ok(backend) => backend,
            Err(error) => {
                fall_back(setup, fallbacks, &candidate.to_string(), error)?;
                continue;
            }
        };
        if recordless && candidate.doorbell != Doorbell::Cpu {
            let uars = UarPool::plain(&backend.registers, DoorbellMode::Recordless, space);
            match probe.run(setup, &backend, uars.as_ref().map_err(Clone::clone)) {
                Ok(_) => backend.recordless = uars.ok(),
                Err(error) => fall_back(setup, fallbacks, "the doorbell without a record", error)?,
            }
        }
        if let Err(error) = probe.try_counters(setup, &backend) {
            return fall_back(setup, fallbacks, "mlx5", error).map(|()| None);
        }
        return Ok(Some(backend));
    }
    Ok(None)
}

struct Opened {
    hca: Arc<Hca>,
    origin: Origin,
    probe: DoorbellProbe,
}

/// Returns `None` if the port is not a ConnectX.
fn open(
    port: &Port,
    peers: ProbePeers,
    space: &Space,
    settings: &Settings,
) -> Result<Option<Opened>> {
    let hca = match Hca::open(&port.nic) {
        Err(genever_mlx5::Error::OtherNic { .. }) => return Ok(None),
        hca => hca?,
    };
    if settings.owner_adds {
        return Err(Error::Usage(
            "GENEVER_ADDS=owner is set, and on mlx5 only the cards can add".to_owned(),
        ));
    }
    if space.context().is_some() && !port.gpu_direct {
        return Err(Error::Usage("NCCL_NET_GDR_LEVEL keeps the card from GPU memory".to_owned()));
    }
    let probe = DoorbellProbe {
        prober: space.context().map(Prober::new).transpose()?,
        class: port.traffic_class(Traffic::Gin, -1)?,
        peers,
        // It gives up before the other ranks do, so that they learn the cause.
        deadline: PROBE_TIMEOUT.min(settings.timeout / 2),
        resolve_by: None,
    };
    Ok(Some(Opened { hca, origin: port.nic.origin()?, probe }))
}

fn try_candidate(
    setup: &mut Setup,
    card: &OpenCard,
    probe: &DoorbellProbe,
    candidate: Candidate,
) -> Result<Mlx5Backend> {
    let backend = Mlx5Backend::new(setup, card, candidate);
    let mut backend = setup.agree("preparing the doorbell", backend)?;
    backend.ring_place = probe.run(setup, &backend, Ok(&backend.common))?;
    if candidate.doorbell == Doorbell::BlueFlame {
        // Only kernels use BlueFlame. A rank without a GPU still takes its part in the probe.
        let uars = match card.space.context() {
            Some(_) => UarPool::blue_flame(&card.hca, card.space),
            None => Ok(backend.common.clone()),
        };
        probe.run(setup, &backend, uars.as_ref().map_err(Clone::clone))?;
        backend.blue_flame = uars.ok();
    }
    Ok(backend)
}

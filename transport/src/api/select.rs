//! Choosing a group's backend, and its link to each peer. Every rank comes to the same choice.
//!
//! Between hosts the order is `mlx5`, then `verbs`, then `tcp`. The atomics of NICs, GPUs and CPUs are not
//! atomic against each other, so a group that uses an RDMA link uses it for every peer.

use std::collections::HashMap;
use std::sync::Arc;

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED, OTHER_GPU};
use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::bootstrap::Setup;
use crate::engine::{
    Destination, EngineBackend, EngineGroup, EngineLink, ProvenVerbs, probe_verbs,
};
use crate::error::{Error, Result};
use crate::memory::Space;
use crate::mlx5::{self, CardChoice, Mlx5Backend};
use crate::ranks::{Link, Member, Peer, StepDown};
use crate::settings::{Doorbell, LinkChoice, Settings};
use crate::socket::{Handle, LocalityProbe};
use crate::topology::{Location, Port};
use crate::window::WindowRegistry;

/// What a rank tells the others as it connects.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    choice: LinkChoice,
    doorbell: Doorbell,
    /// The UUID of its GPU.
    gpu: Option<[u8; 16]>,
    has_port: bool,
    has_remote_peers: bool,
    /// The lowest rank of its host.
    first_of_host: usize,
    rail: usize,
    crosses_rails: bool,
}

/// What a rank finds out by itself.
pub(super) struct Survey {
    pub introduction: Introduction,
    /// By rank: whether the `local` link may be used to it.
    is_local: Vec<bool>,
}

impl Survey {
    /// A rank is local if its local socket answers. Then both share a host, a network namespace and a user,
    /// whatever their host names say.
    pub fn take(
        rank: usize,
        handles: &[Handle],
        port: Option<&Port>,
        settings: &Settings,
        space: &Space,
    ) -> Result<Self> {
        let has_port = port.is_some();
        if matches!(settings.link, LinkChoice::Verbs | LinkChoice::Mlx5) && !has_port {
            let link = if settings.link == LinkChoice::Verbs { Link::Verbs } else { Link::Mlx5 };
            return Err(Error::Usage(format!(
                "GENEVER_LINK={link}, but the device has no RDMA port"
            )));
        }
        let mut locality = LocalityProbe::default();
        let mut is_local = Vec::with_capacity(handles.len());
        for (rank, handle) in handles.iter().enumerate() {
            is_local.push(match settings.link {
                LinkChoice::Tcp | LinkChoice::Verbs | LinkChoice::Mlx5 => false,
                LinkChoice::Auto => locality.reaches(handle)?.is_ok(),
                LinkChoice::Local => {
                    locality.reaches(handle)?.map_err(|cause| not_local(rank, handle, &cause))?;
                    true
                }
            });
        }
        let introduction = Introduction {
            choice: settings.link,
            doorbell: settings.doorbell,
            gpu: space.context().map(|context| context.gpu().uuid()).transpose()?,
            has_port,
            has_remote_peers: is_local.contains(&false),
            first_of_host: is_local.iter().position(|&is| is).unwrap_or(rank),
            rail: port.map_or(0, |port| port.rail),
            crosses_rails: port.is_none_or(|port| port.crosses_rails),
        };
        Ok(Self { introduction, is_local })
    }
}

fn not_local(rank: usize, handle: &Handle, cause: &str) -> Error {
    Error::Usage(format!(
        "GENEVER_LINK=local, but rank {rank} at {} is not in this host's network namespace ({cause})",
        handle.address().ip()
    ))
}

/// Everything that the choice is made from.
pub(super) struct Facts<'a> {
    pub member: Member,
    pub handles: &'a [Handle],
    pub survey: Survey,
    /// By rank.
    pub introductions: Vec<Introduction>,
    pub port: Option<Port>,
    pub settings: &'a Settings,
}

pub(super) struct Selection {
    pub peers: Vec<Peer>,
    pub backend: Arc<dyn Backend>,
    pub card_choice: Option<CardChoice>,
    pub fallbacks: Vec<StepDown>,
}

/// The best link between hosts that works.
enum Network {
    Mlx5(Box<Mlx5Backend>),
    Verbs(ProvenVerbs),
    Tcp,
}

/// Chooses the links and starts their backend. Every rank must call this.
pub(super) fn select(
    setup: &mut Setup,
    facts: &Facts,
    windows: &Arc<WindowRegistry>,
) -> Result<Selection> {
    facts.check_settings_agree()?;
    let mut fallbacks = Vec::new();
    let network = choose_network(setup, facts, &windows.space, &mut fallbacks)?;
    warn_of_fallbacks(facts.member.rank, &network, &fallbacks);
    let verbs = match network {
        Network::Mlx5(backend) => {
            let peer = |(rank, &handle)| Peer { rank, handle, link: Link::Mlx5, flags: 0 };
            let peers = facts.handles.iter().enumerate().map(peer).collect();
            let card_choice = Some(backend.choice());
            return Ok(Selection { peers, backend: Arc::new(*backend), card_choice, fallbacks });
        }
        Network::Verbs(verbs) => Some(verbs),
        Network::Tcp => None,
    };
    let destination = |rank| facts.destination(rank, verbs.as_ref(), &windows.space);
    let destinations: Vec<_> = (0..facts.handles.len()).map(destination).collect::<Result<_>>()?;
    let peers: Vec<_> = destinations.iter().map(|destination| destination.peer).collect();
    let is_gpu_neighbour = |peer: &&Peer| {
        peer.link == Link::Local
            && peer.rank != facts.member.rank
            && facts.introductions[peer.rank].gpu.is_some()
    };
    let gpu_neighbours = peers.iter().filter(is_gpu_neighbour).copied().collect();
    let group = EngineGroup { member: facts.member, destinations, gpu_neighbours, verbs };
    let backend = Arc::new(EngineBackend::start(setup, group, windows, facts.settings)?);
    Ok(Selection { peers, backend, card_choice: None, fallbacks })
}

/// Probes the RDMA links, the best first, and adds those that do not work to `fallbacks`.
fn choose_network(
    setup: &mut Setup,
    facts: &Facts,
    space: &Space,
    fallbacks: &mut Vec<StepDown>,
) -> Result<Network> {
    let Facts { member, handles, ref introductions, settings, .. } = *facts;
    let wants_rdma = |one: &Introduction| match one.choice {
        LinkChoice::Auto => one.has_remote_peers,
        LinkChoice::Verbs | LinkChoice::Mlx5 => true,
        LinkChoice::Local | LinkChoice::Tcp => false,
    };
    if !introductions.iter().any(wants_rdma) {
        return Ok(Network::Tcp);
    }
    let lacking = introductions.iter().position(|one| !one.has_port);
    let (None, Some(port)) = (lacking, &facts.port) else {
        if let Some(rank) = lacking.filter(|_| introductions.iter().any(|one| one.has_port)) {
            fallbacks
                .push(StepDown::new("RDMA", format_args!("rank {rank} has no usable RDMA port")));
        }
        return Ok(Network::Tcp);
    };
    if settings.link != LinkChoice::Verbs
        && let Some(backend) = mlx5::select(setup, member, port, space, settings, fallbacks)?
    {
        return Ok(Network::Mlx5(Box::new(backend)));
    }
    match probe_verbs(setup, port, handles, settings) {
        Ok(verbs) => Ok(Network::Verbs(verbs)),
        Err(error) if settings.link == LinkChoice::Auto && setup.can_fall_back() => {
            fallbacks.push(StepDown::new("RDMA", error));
            Ok(Network::Tcp)
        }
        Err(error) => Err(error),
    }
}

fn warn_of_fallbacks(rank: usize, network: &Network, fallbacks: &[StepDown]) {
    let causes = StepDown::list(fallbacks.iter().filter(|fallback| !fallback.expected));
    if causes.is_empty() {
        return;
    }
    let taken = match network {
        Network::Mlx5(backend) => backend.choice().to_string(),
        Network::Verbs(_) => Link::Verbs.to_string(),
        Network::Tcp => "TCP between hosts".to_owned(),
    };
    tracing::warn!("rank {rank} uses {taken}, since {causes}");
}

impl Facts<'_> {
    /// Returns where each rank is.
    pub fn locations(&self) -> Vec<Location> {
        let mut hosts = HashMap::new();
        let locate = |one: &Introduction| {
            let next = hosts.len();
            Location::new(*hosts.entry(one.first_of_host).or_insert(next), one.rail)
        };
        self.introductions.iter().map(locate).collect()
    }

    /// Returns true if every rank's RDMA port can reach the ports of other rails.
    pub fn rails_meet(&self) -> bool {
        self.introductions.iter().all(|one| one.crosses_rails)
    }

    fn check_settings_agree(&self) -> Result<()> {
        let (rank, me) = (self.member.rank, self.survey.introduction);
        for (other, theirs) in self.introductions.iter().enumerate() {
            if theirs.choice != me.choice {
                return Err(Error::Usage(format!(
                    "GENEVER_LINK is {:?} on rank {rank} but {:?} on rank {other}: set it alike on all ranks",
                    me.choice, theirs.choice
                )));
            }
            if theirs.doorbell != me.doorbell {
                return Err(Error::Usage(format!(
                    "GENEVER_DOORBELL is {} on rank {rank} but {} on rank {other}: set it alike on all ranks",
                    me.doorbell.name(),
                    theirs.doorbell.name()
                )));
            }
        }
        Ok(())
    }

    /// Returns the engine's link to `rank`, with the flags that say who adds to its memory.
    fn destination(
        &self,
        rank: usize,
        verbs: Option<&ProvenVerbs>,
        space: &Space,
    ) -> Result<Destination> {
        let (link, flags) = match verbs {
            Some(verbs) => {
                let flags = if verbs.has_atomics { ADDS_DIRECTLY } else { 0 };
                (EngineLink::Verbs(verbs.link.clone()), flags)
            }
            None if self.survey.is_local[rank] => {
                (EngineLink::Local, self.local_flags(rank, space)?)
            }
            None => (EngineLink::Tcp, 0),
        };
        Ok(Destination::new(rank, self.handles[rank], link, flags))
    }

    fn local_flags(&self, rank: usize, space: &Space) -> Result<u32> {
        let their_gpu = self.introductions[rank].gpu;
        let has_atomics = match (space.context(), their_gpu) {
            (Some(context), Some(uuid)) => context.gpu().has_atomics_on(uuid)?,
            _ => false,
        };
        let mut flags = MAPPED;
        if rank == self.member.rank || has_atomics && !self.settings.owner_adds {
            flags |= ADDS_DIRECTLY;
        }
        if their_gpu != self.survey.introduction.gpu {
            flags |= OTHER_GPU;
        }
        Ok(flags)
    }
}

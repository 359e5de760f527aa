//! Choosing a group's backend, and its link to each peer. Every rank comes to the same choice.
//!
//! Between hosts the order is `mlx5`, then `verbs`, then `tcp`. The atomics of NICs, GPUs and CPUs are not
//! atomic against each other, so a group that uses an RDMA link uses it for every peer.

use std::collections::HashSet;
use std::sync::Arc;

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED, OTHER_GPU};
use serde::{Deserialize, Serialize};

use super::hosts::{HostName, number_hosts};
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
use crate::topology::{Location, Port, ProbePeers};
use crate::window::{Grant, HostPeer, PeerAccess, WindowRegistry};

/// What a rank tells the others as it connects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    choice: LinkChoice,
    doorbell: Doorbell,
    /// The UUID of its GPU.
    gpu: Option<[u8; 16]>,
    has_port: bool,
    has_remote_peers: bool,
    host: HostName,
    /// Whether its process has been in a group of several hosts.
    is_in_larger_job: bool,
    rail: usize,
    crosses_rails: bool,
}

/// What a rank finds out by itself.
pub(super) struct Survey {
    pub introduction: Introduction,
    /// By rank: whether its local socket answers.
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
                LinkChoice::Auto | LinkChoice::Tcp | LinkChoice::Verbs | LinkChoice::Mlx5 => {
                    locality.reaches(handle)?.is_ok()
                }
                LinkChoice::Local => {
                    locality.reaches(handle)?.map_err(|cause| not_local(rank, handle, &cause))?;
                    true
                }
            });
        }
        let host = match settings.host_id().filter(|_| forces_network(settings)) {
            Some(id) => HostName::Given(id.to_owned()),
            None => HostName::Found(is_local.iter().position(|&is| is).unwrap_or(rank)),
        };
        let introduction = Introduction {
            choice: settings.link,
            doorbell: settings.doorbell,
            gpu: space.context().map(|context| context.gpu().uuid()).transpose()?,
            has_port,
            has_remote_peers: is_local.contains(&false),
            is_in_larger_job: host.is_in_larger_job(),
            host,
            rail: port.map_or(0, |port| port.rail),
            crosses_rails: port.is_none_or(|port| port.crosses_rails),
        };
        Ok(Self { introduction, is_local })
    }
}

/// Returns true if the settings ask for one network link to every rank, also to those of this host.
fn forces_network(settings: &Settings) -> bool {
    matches!(settings.link, LinkChoice::Tcp | LinkChoice::Verbs | LinkChoice::Mlx5)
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
    access: &PeerAccess,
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
    let engines_map = verbs.is_none() && facts.has_local_gpu_pair();
    let grants = if engines_map { access.grants(setup, &windows.space)? } else { &[] };
    let destination = |rank| facts.destination(rank, verbs.as_ref(), grants);
    let destinations: Vec<_> = (0..facts.handles.len()).map(destination).collect();
    let peers: Vec<_> = destinations.iter().map(|destination| destination.peer).collect();
    let is_gpu_neighbour = |peer: &&Peer| {
        peer.link == Link::Local
            && peer.rank != facts.member.rank
            && facts.introductions[peer.rank].gpu.is_some()
    };
    let gpu_neighbours = peers.iter().filter(is_gpu_neighbour).copied().collect();
    let local_ranks = facts.survey.is_local.iter().filter(|&&is| is).count();
    let group =
        EngineGroup { member: facts.member, destinations, gpu_neighbours, local_ranks, verbs };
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
    let peers = ProbePeers::new(&facts.locations(), facts.rails_meet(), member.rank);
    if settings.link != LinkChoice::Verbs
        && let Some(backend) = mlx5::select(setup, member, port, peers, space, settings, fallbacks)?
    {
        return Ok(Network::Mlx5(Box::new(backend)));
    }
    match probe_verbs(setup, port, handles, peers, space, settings) {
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
        let mut hosts = number_hosts(self.introductions.iter().map(|one| &one.host));
        if hosts.contains(&1) {
            self.survey.introduction.host.note_larger_job();
        } else if forces_network(self.settings)
            && !self.introductions.iter().any(|one| one.is_in_larger_job)
        {
            // A job on one host forces a network link in order to use that link.
            hosts = (0..hosts.len()).collect();
        }
        let locate = |(one, host): (&Introduction, usize)| Location::new(host, one.rail);
        self.introductions.iter().zip(hosts).map(locate).collect()
    }

    /// Returns the other ranks that `locations` puts on this rank's host.
    pub fn host_peers(&self, locations: &[Location]) -> Vec<HostPeer> {
        let own = self.member.rank;
        let is_here = |&rank: &usize| rank != own && locations[rank].host == locations[own].host;
        let describe = |rank: usize| HostPeer {
            rank,
            handle: self.handles[rank],
            gpu: self.introductions[rank].gpu,
            is_reachable: self.survey.is_local[rank],
        };
        (0..locations.len()).filter(is_here).map(describe).collect()
    }

    /// Returns true if any two ranks with GPUs may use the `local` link to each other.
    fn has_local_gpu_pair(&self) -> bool {
        let mut hosts = HashSet::new();
        let mut on_gpus = self.introductions.iter().filter(|one| one.gpu.is_some());
        !forces_network(self.settings) && on_gpus.any(|one| !hosts.insert(&one.host))
    }

    /// Returns true if every rank's RDMA port can reach the ports of other rails.
    pub fn rails_meet(&self) -> bool {
        self.introductions.iter().all(|one| one.crosses_rails)
    }

    fn check_settings_agree(&self) -> Result<()> {
        let (rank, me) = (self.member.rank, &self.survey.introduction);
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
        grants: &[Grant],
    ) -> Destination {
        let (link, flags) = match verbs {
            Some(verbs) => {
                let flags = if verbs.has_atomics { ADDS_DIRECTLY } else { 0 };
                (EngineLink::Verbs(verbs.paths[rank].clone()), flags)
            }
            None if self.survey.is_local[rank] && !forces_network(self.settings) => {
                (EngineLink::Local, self.local_flags(rank, grants))
            }
            None => (EngineLink::Tcp, 0),
        };
        Destination::new(rank, self.handles[rank], link, flags)
    }

    /// A peer without flags is reached through the ring in shared memory, and applies every operation itself.
    fn local_flags(&self, rank: usize, grants: &[Grant]) -> u32 {
        if rank == self.member.rank {
            return MAPPED | ADDS_DIRECTLY;
        }
        let their_gpu = self.introductions[rank].gpu;
        let grant = grants.iter().find(|grant| grant.peer.rank == rank);
        let Some(grant) = grant.filter(|_| their_gpu.is_some()) else { return 0 };
        let mut flags = MAPPED;
        if grant.has_atomics && !self.settings.owner_adds {
            flags |= ADDS_DIRECTLY;
        }
        if their_gpu != self.survey.introduction.gpu {
            flags |= OTHER_GPU;
        }
        flags
    }
}

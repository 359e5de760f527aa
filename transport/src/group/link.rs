//! Choosing the link to each peer, and counting what each link carries.

use std::sync::atomic::{AtomicU64, Ordering};

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED, OTHER_GPU};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::Space;
use crate::rendezvous::{Handle, Vicinity};
use crate::settings::{Doorbell, LinkChoice, Settings};

/// How operations reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// The peer's memory where it can be mapped, else shared host memory.
    Local,
    /// TCP connections.
    Tcp,
    /// An RDMA NIC.
    Verbs,
    /// A ConnectX, which executes the queues itself.
    Mlx5,
}

impl Link {
    /// Every link.
    pub const ALL: [Self; 4] = [Self::Local, Self::Tcp, Self::Verbs, Self::Mlx5];
}

impl std::fmt::Display for Link {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Local => "local",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::Mlx5 => "mlx5",
        })
    }
}

/// Something better that a group could not use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepDown {
    /// What was tried, such as `mlx5 with the gpu doorbell`.
    pub from: String,
    /// Why it does not work.
    pub cause: String,
    /// Whether there is nothing to mend: the NICs are simply no ConnectX.
    pub expected: bool,
}

impl StepDown {
    pub(crate) fn new(from: impl ToString, cause: impl ToString) -> Self {
        Self { from: from.to_string(), cause: cause.to_string(), expected: false }
    }

    /// The steps in one sentence.
    pub(crate) fn list<'a>(steps: impl Iterator<Item = &'a Self>) -> String {
        let mut before = None;
        let tell = |step: &'a Self| match before.replace(&step.cause) {
            Some(cause) if *cause == step.cause => {
                Self::new(&step.from, "the same cause").to_string()
            }
            _ => step.to_string(),
        };
        steps.map(tell).collect::<Vec<_>>().join("; and ")
    }
}

impl std::fmt::Display for StepDown {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} does not work: {}", self.from, self.cause)
    }
}

/// What a rank has sent or asked for over one link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    /// Work requests.
    pub requests: u64,
    /// Bytes put or got.
    pub bytes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Meter {
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Meter {
    pub fn add(&self, traffic: Traffic) {
        self.requests.fetch_add(traffic.requests, Ordering::Relaxed);
        self.bytes.fetch_add(traffic.bytes, Ordering::Relaxed);
    }

    pub fn read(&self) -> Traffic {
        Traffic {
            requests: self.requests.load(Ordering::Relaxed),
            bytes: self.bytes.load(Ordering::Relaxed),
        }
    }
}

/// A rank as one of its peers sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub rank: usize,
    pub handle: Handle,
    pub link: Link,
    /// The flags of its queues, which say what may be done to its mapped memory.
    pub flags: u32,
}

impl Peer {
    /// The peer in a group that uses `verbs`, as it then does for all.
    pub fn over_verbs(self, nic_atomics: bool) -> Self {
        Self { link: Link::Verbs, flags: if nic_atomics { ADDS_DIRECTLY } else { 0 }, ..self }
    }

    /// The peer in a group that uses `mlx5`, as it then does for all.
    pub fn over_mlx5(self) -> Self {
        Self { link: Link::Mlx5, flags: 0, ..self }
    }

    /// This rank as its companion queues reach it: always through memory, so that counters are
    /// updated by one kind of atomic.
    pub fn loopback(self) -> Self {
        Self { link: Link::Local, flags: MAPPED | ADDS_DIRECTLY, ..self }
    }
}

/// What a rank tells the others as it connects.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    choice: LinkChoice,
    doorbell: Doorbell,
    gpu: Option<[u8; 16]>,
    has_port: bool,
    has_remote_peers: bool,
}

impl Introduction {
    pub fn has_gpu(&self) -> bool {
        self.gpu.is_some()
    }
}

/// Whether the group should try its RDMA ports. Every rank comes to the same answer.
pub(super) fn rdma_is_best(all: &[Introduction], steps: &mut Vec<StepDown>) -> bool {
    let wanted = |one: &Introduction| match one.choice {
        LinkChoice::Auto => one.has_remote_peers,
        choice => matches!(choice, LinkChoice::Verbs | LinkChoice::Mlx5),
    };
    let lacking = all.iter().position(|one| !one.has_port);
    if let Some(rank) =
        lacking.filter(|_| all.iter().any(wanted) && all.iter().any(|one| one.has_port))
    {
        steps.push(StepDown::new("RDMA", format_args!("rank {rank} has no usable RDMA port")));
    }
    lacking.is_none() && all.iter().any(wanted)
}

/// Finds the software link to each rank. A rank is local if its local socket answers: then both share a
/// kernel, a network namespace and a user, whatever their host names say.
pub(super) fn survey(
    handles: &[Handle],
    has_port: bool,
    settings: &Settings,
    space: &Space,
) -> Result<(Introduction, Vec<Link>)> {
    if matches!(settings.link, LinkChoice::Verbs | LinkChoice::Mlx5) && !has_port {
        let link = if settings.link == LinkChoice::Verbs { Link::Verbs } else { Link::Mlx5 };
        return Err(Error::Usage(format!("GENEVER_LINK={link}, but the device has no RDMA port")));
    }
    let mut vicinity = Vicinity::default();
    let link = |(rank, handle): (usize, &Handle)| {
        match settings.link {
        LinkChoice::Tcp | LinkChoice::Verbs | LinkChoice::Mlx5 => Ok(Link::Tcp),
        LinkChoice::Auto => Ok(if vicinity.reaches(handle)?.is_ok() { Link::Local } else { Link::Tcp }),
        LinkChoice::Local => vicinity.reaches(handle)?.map(|()| Link::Local).map_err(|error| {
            Error::Usage(format!(
                "GENEVER_LINK=local, but rank {rank} at {} is not in this host's network namespace ({error})",
                handle.address().ip()
            ))
        }),
    }
    };
    let links: Vec<_> = handles.iter().enumerate().map(link).collect::<Result<_>>()?;
    let gpu = space.context().map(|context| context.gpu().uuid()).transpose()?;
    let has_remote_peers = links.contains(&Link::Tcp);
    Ok((
        Introduction {
            choice: settings.link,
            doorbell: settings.doorbell,
            gpu,
            has_port,
            has_remote_peers,
        },
        links,
    ))
}

/// Completes the picture of each peer with what it has said of itself.
pub(super) fn peers(
    handles: &[Handle],
    links: &[Link],
    introductions: &[Introduction],
    rank: usize,
    settings: &Settings,
    space: &Space,
) -> Result<Vec<Peer>> {
    let me = introductions[rank];
    let describe = |(other, theirs): (usize, &Introduction)| {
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
        let mut flags = 0;
        if links[other] == Link::Local {
            let has_atomics = match (space.context(), theirs.gpu) {
                (Some(context), Some(uuid)) => context.gpu().has_atomics_on(uuid)?,
                _ => false,
            };
            flags = MAPPED;
            flags |= if other == rank || has_atomics && !settings.owner_adds {
                ADDS_DIRECTLY
            } else {
                0
            };
            flags |= if theirs.gpu == me.gpu { 0 } else { OTHER_GPU };
        }
        Ok(Peer { rank: other, handle: handles[other], link: links[other], flags })
    };
    introductions.iter().enumerate().map(describe).collect()
}

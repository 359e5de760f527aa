//! The engine's links: how it reaches each peer, how that can fail, and what each link has carried.
//!
//! A new link is a variant of [`EngineLink`]. The matches that choose its path and open its byte stream
//! have no default. `docs/architecture.md` lists all that a link must provide.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED};

use crate::ranks::{Link, Peer};
use crate::socket::Handle;
use crate::verbs::{ConnectError, PeerPaths};
use crate::wqe::{Place, WqeError};

/// How the engine reaches one peer. It is chosen once, as the group connects.
#[derive(Clone, Debug)]
pub(crate) enum EngineLink {
    /// Mapped memory, and a ring in shared host memory for the rest.
    Local,
    /// TCP connections.
    Tcp,
    /// Verbs on registered memory, and an RDMA byte stream for the rest.
    Verbs(Arc<PeerPaths>),
}

/// A peer with the engine's link to it.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub peer: Peer,
    pub link: EngineLink,
}

impl Destination {
    pub fn new(rank: usize, handle: Handle, link: EngineLink, flags: u32) -> Self {
        let kind = match link {
            EngineLink::Local => Link::Local,
            EngineLink::Tcp => Link::Tcp,
            EngineLink::Verbs(_) => Link::Verbs,
        };
        Self { peer: Peer { rank, handle, link: kind, flags }, link }
    }

    /// Returns this rank as its companion queues reach it: always through memory, so that counters are
    /// updated by one kind of atomic.
    pub(super) fn loopback(&self) -> Self {
        Self::new(self.peer.rank, self.peer.handle, EngineLink::Local, MAPPED | ADDS_DIRECTLY)
    }
}

/// Why a path to a peer completes nothing more. `peer` is the peer's rank, with its address on TCP.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("connecting to {peer} failed: {cause}")]
    Connect { peer: String, cause: io::Error },
    #[error("the connection to {peer} failed: {cause}")]
    Lost { peer: String, cause: io::Error },
    #[error("the connection to {peer} failed: {problem}")]
    Protocol { peer: String, problem: &'static str },
    #[error(
        "{peer} has closed the connection that all queues to it share, after refusing {length} bytes at \
         offset {} of its key {:#x}: it has deregistered that window",
        place.offset,
        place.key
    )]
    Refused { peer: String, place: Place, length: u64 },
    #[error("{cause}; its traffic cannot move to another path: {obstacle}")]
    Stranded { cause: String, obstacle: String },
    #[error("a window was deregistered in the middle of a transfer: {0}")]
    Deregistered(Box<WqeError>),
    #[error(transparent)]
    RdmaConnect(#[from] ConnectError),
    #[error(transparent)]
    Rdma(#[from] genever_rdma::Error),
}

/// The error of a path, if it has failed. All queues that use the path share it.
pub(crate) type Failure = Option<Arc<LinkError>>;

impl LinkError {
    /// Returns true if an operation was refused for the memory that it named, while the peer and the network
    /// are sound. That fails only its queues, and any other error fails the group.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Refused { .. }
            | Self::Deregistered(_)
            | Self::Rdma(genever_rdma::Error::Request { .. }) => true,
            Self::Rdma(genever_rdma::Error::Transfer { status, .. }) => {
                status.is_access_violation()
            }
            Self::Connect { .. }
            | Self::Lost { .. }
            | Self::Protocol { .. }
            | Self::Stranded { .. }
            | Self::RdmaConnect(_)
            | Self::Rdma(_) => false,
        }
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

//! The status that a process reports. These types are also the format of `genever top --json`.
//!
//! A release may add fields to the types that are defined here. A reader skips the fields that it
//! does not know and gives missing ones their defaults, so the two ends may be of different releases.

mod port;
mod survey;

pub use port::{PacketCounts, PortQueue};
use serde::{Deserialize, Serialize};
pub use survey::{Silent, Survey, survey};

pub use crate::snapshot::{Counts, VERSION};

/// One process's counters at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Process {
    /// The process id, in the process's own PID namespace.
    pub pid: u32,
    /// The inode number of that namespace, as `lsns` shows it, or 0 if it is not known. Processes in different
    /// containers may have equal ids.
    pub pid_namespace: u64,
    /// Its host's name.
    pub host: String,
    /// Its program's name.
    pub command: String,
    /// The launcher's name for the job, or else the process group.
    pub job: String,
    /// The launcher's rank for it, or else its rank in its oldest group.
    pub rank: Option<usize>,
    /// How long it has been counting.
    pub seconds: f64,
    /// Its GIN, RMA and collective communicators.
    pub groups: Vec<Group>,
    /// The net table's traffic, by peer.
    pub net: Vec<Net>,
    /// The net table's open connections, if details were asked for.
    pub connections: Vec<Net>,
    /// The TCP paths to the peers to which it has several.
    pub paths: Vec<Path>,
    /// The queues of its open packet ports.
    pub ports: Vec<PortQueue>,
    /// The collectives that it has called.
    pub collectives: Vec<Collective>,
    /// Sentences that say what the drop-in serves, and why. Communicators of one kind share one.
    pub verdicts: Vec<String>,
    /// One for each GPU.
    pub engines: Vec<Engine>,
    /// How many queues and connections were left out, to keep this short.
    pub omitted: u64,
}

/// A group of ranks, as one of them sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Group {
    /// An id that is unique among the groups of the process.
    pub id: u32,
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub ranks: usize,
    /// The peers for which any count is not zero.
    pub peers: Vec<Peer>,
    /// The open queues that have been used, if details were asked for.
    pub queues: Vec<Queue>,
}

/// All queues to one rank, closed ones included.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Peer {
    /// Its rank.
    pub peer: usize,
    /// The link to it.
    pub link: String,
    /// The sums.
    #[serde(flatten)]
    pub counts: Counts,
    /// Whether any of its queues has [`Queue::bytes_unmeasured`].
    pub bytes_unmeasured: bool,
}

/// One queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Queue {
    /// The rank that it leads to.
    pub peer: usize,
    /// Its GIN context.
    pub context: usize,
    /// The number that logs name it by.
    pub number: u32,
    /// Whether it only counts another queue's completions.
    pub companion: bool,
    /// Its counts.
    #[serde(flatten)]
    pub counts: Counts,
    /// Whether it may have carried more bytes than are counted. That is so if only a NIC sees their lengths,
    /// and while the application blocks the copy of the counts from GPU memory.
    pub bytes_unmeasured: bool,
}

/// One connection of the net table, or all in one direction between this process and one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Net {
    /// The other end's address, or empty if that is not known.
    pub peer: String,
    /// `tcp` or `verbs`.
    pub link: String,
    /// `send` or `receive`.
    pub direction: String,
    /// For a single connection, a number that is unique in the process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<u32>,
    /// Its counts.
    #[serde(flatten)]
    pub counts: Counts,
}

/// One of several TCP paths to a peer's host, for the connections that this process has dialled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Path {
    /// The interface by which it leaves.
    pub interface: String,
    /// The address that it leads to.
    pub peer: String,
    /// `active`, `standby`, `slow`, `down`, `left out` or `untested`.
    pub state: String,
    /// Why it is slow, down or left out.
    pub reason: String,
    /// Whether it works.
    pub up: bool,
    /// The connections that are on it now.
    pub connections: u64,
    /// What those have carried on it, both ways.
    pub bytes: u64,
    /// How often traffic has moved to it.
    pub moves: u64,
}

/// The calls of one collective.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Collective {
    /// Such as `all-reduce`.
    pub name: String,
    /// Calls that Genever ran.
    pub served: u64,
    /// The sizes of their longer buffers.
    pub served_bytes: u64,
    /// Calls that the drop-in passed on to NCCL.
    pub passed_on: u64,
    /// The sizes of their longer buffers.
    pub passed_on_bytes: u64,
}

/// The engine kernel of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Engine {
    /// The GPU's UUID.
    pub gpu: String,
    /// Launches in the application's CUDA context.
    pub launches: u64,
    /// Launches in the private context, because the application's was blocked.
    pub private_launches: u64,
    /// How often it could not start for 10 s.
    pub stalls: u64,
    /// 1 if it cannot start now, and otherwise 0.
    pub stalled: u64,
    /// The total of [`SlowPaths::cpu`](crate::SlowPaths::cpu).
    pub cpu_seconds: f64,
    /// The total of [`SlowPaths::private_kernel`](crate::SlowPaths::private_kernel).
    pub private_kernel_seconds: f64,
}

//! Every failure, with what to try.

use std::io;
use std::sync::Arc;

use genever_verbs::{self as verbs, Status};

/// The result of an RDMA operation.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. `nic` names a device and a port; `path` names those of both ends, with their GIDs.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A variable has a value that makes no sense.
    #[error("{name}={value} is not valid: expected {expected}")]
    Setting { name: &'static str, value: String, expected: String },

    /// The caller asked for something impossible. The connection is unharmed.
    #[error("{nic}: {problem}")]
    Request { nic: Arc<str>, problem: String },

    /// The driver refused a call.
    #[error("{nic}: {cause} (dmesg may say more)")]
    Driver { nic: Arc<str>, cause: verbs::Error },

    /// The process may not pin enough memory.
    #[error(
        "{nic}: {action}: {cause}; the locked-memory limit is {} KiB \
         (raise it: `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container)",
        limit / 1024
    )]
    LockedMemory { nic: Arc<str>, action: String, cause: verbs::Error, limit: u64 },

    /// The host has no memory left for a connection's buffers.
    #[error("{nic}: cannot allocate {len} bytes for a connection")]
    OutOfMemory { nic: Arc<str>, len: usize },

    /// The NIC cannot reach this memory.
    #[error(
        "{nic}: cannot register {len} bytes at {address:#x}: {causes} \
         (if it is GPU memory, it needs dma-buf support or the nvidia-peermem module)"
    )]
    Registration { nic: Arc<str>, address: u64, len: usize, causes: String },

    /// The port or its device cannot carry traffic.
    #[error("{nic}: {problem}")]
    Port { nic: Arc<str>, problem: String },

    /// The peer's address is malformed, or belongs to a port that ours cannot talk to.
    #[error("{nic}: cannot connect: {problem}")]
    Incompatible { nic: Arc<str>, problem: String },

    /// A queue pair refused to change state.
    #[error("{path}: queue pair step {step}: {cause} (try {remedy})")]
    Transition { path: Arc<str>, step: &'static str, cause: verbs::Error, remedy: &'static str },

    /// The queue pairs connected, but data does not get through.
    #[error(
        "{path}: connected, but {problem} (check routes, firewalls on UDP port 4791 and the \
         switches' MTU; try NCCL_IB_HCA, NCCL_IB_GID_INDEX, NCCL_IB_TC or NCCL_IB_PKEY)"
    )]
    Probe { path: Arc<str>, problem: String },

    /// A work request failed.
    #[error("{path}: queue pair {queue_pair:#x} failed: {status} ({})", advice(*status))]
    Transfer { path: Arc<str>, queue_pair: u32, status: Status },

    /// The peer sent something that a correct peer never sends.
    #[error("{path}: the peer sent {problem} (run the same release on every rank)")]
    Protocol { path: Arc<str>, problem: String },
}

impl Error {
    /// Returns true if the path or a queue pair has failed, rather than a request, a setting or this host. Another
    /// connection may then succeed.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Port { .. } => true,
            Self::Transfer { status, .. } => status.is_unanswered() || status.is_flushed(),
            _ => false,
        }
    }
}

fn advice(status: Status) -> &'static str {
    if status.is_unanswered() {
        "the peer has gone or its link is down; on a congested fabric raise NCCL_IB_TIMEOUT"
    } else if status.is_access_violation() {
        "the key is of memory that was deregistered too early, or belongs to another NIC"
    } else if status.is_flushed() {
        "the peer's log may have the first cause"
    } else {
        "dmesg may say more"
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::ErrorKind::ConnectionAborted, error)
    }
}

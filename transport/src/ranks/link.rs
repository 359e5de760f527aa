//! The links, and what a rank knows of each peer.

use genever_kernels::engine::{DIRECT, MAPPED};

use crate::settings::Carrier;
use crate::socket::Handle;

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

    /// Warns of those of NCCL's variables that concern this link and do not work as they are written.
    pub(crate) fn warn_of_ignored_settings(self) {
        match self {
            Self::Local => {}
            Self::Tcp => Carrier::QueuesOnTcp.warn_of_ignored_settings(),
            Self::Verbs => Carrier::QueuesOnVerbs.warn_of_ignored_settings(),
            Self::Mlx5 => Carrier::QueuesOnMlx5.warn_of_ignored_settings(),
        }
    }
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

/// A better link or doorbell that a group tried, and had to fall back from.
#[doc(alias = "Fallback")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepDown {
    /// What was tried, such as `mlx5 with the gpu doorbell`.
    pub from: String,
    /// Why it does not work.
    pub cause: String,
    /// True if nothing is wrong, and the NICs are just not ConnectX cards.
    pub expected: bool,
}

impl StepDown {
    pub(crate) fn new(from: impl ToString, cause: impl ToString) -> Self {
        Self { from: from.to_string(), cause: cause.to_string(), expected: false }
    }

    /// Joins several fallbacks into one sentence.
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

/// A rank as one of its peers sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub rank: usize,
    pub handle: Handle,
    pub link: Link,
    /// The engine's flags for it, which say whether its memory is mapped and who may add to that.
    pub flags: u32,
}

impl Peer {
    /// Returns true if the engine may map the peer's GPU memory.
    pub fn is_mapped(&self) -> bool {
        self.flags & MAPPED != 0
    }

    /// Returns true if this GPU can store to the peer's mapped memory, and its atomics hold there.
    pub fn is_direct(&self) -> bool {
        self.flags & DIRECT == DIRECT
    }
}

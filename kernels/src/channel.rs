//! The host's side of `include/genever.cuh`, through which kernels put and wait.

use zerocopy::{Immutable, IntoBytes};

/// How many of each context's signals come before the application's, for the barrier.
pub const BARRIER_SIGNALS: usize = 17;

/// What a kernel receives by value: `genever_device`.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Handle {
    /// Points to NCCL's context array, in the layout of backend version 2.
    pub queues: u64,
    /// Points to a pinned word that is 0 until an operation fails. Any other value ends all waits.
    pub status: u64,
    /// How long a wait may take.
    pub timeout_ns: u64,
    /// The number of contexts.
    pub contexts: u32,
    /// The application's signals in each context.
    pub signals: u32,
    /// This rank.
    pub rank: u32,
    /// The number of ranks.
    pub ranks: u32,
}

const _: () = assert!(size_of::<Handle>() == 40);

/// The status with which the host ends all waits.
pub const ABORTED: u64 = 0xff;

/// Why an operation of a kernel returned false.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Failure {
    #[error("signal {0} did not arrive in time (GENEVER_TIMEOUT)")]
    SignalTimedOut(u64),
    #[error("the queue to rank {0} did not move in time (GENEVER_TIMEOUT)")]
    QueueTimedOut(u64),
    #[error("the queue to rank {0} failed")]
    QueueFailed(u64),
    #[error("not every rank came to a barrier in time (GENEVER_TIMEOUT)")]
    BarrierTimedOut,
    #[error("a kernel named rank {0}, which does not exist")]
    NoSuchPeer(u64),
    #[error("a kernel named signal {0}, which does not exist")]
    NoSuchSignal(u64),
    #[error("a kernel's transfer to rank {0} is longer than one call allows")]
    TooLong(u64),
    #[error("the kernels' waits were aborted")]
    Aborted,
}

impl Failure {
    /// Reads a status word. The codes are those of `include/genever/queue.cuh`.
    pub fn of_status(status: u64) -> Option<Self> {
        let subject = status >> 8;
        Some(match status & 0xff {
            0 => return None,
            1 => Self::SignalTimedOut(subject),
            2 => Self::QueueTimedOut(subject),
            3 => Self::QueueFailed(subject),
            4 => Self::BarrierTimedOut,
            5 => Self::NoSuchPeer(subject),
            6 => Self::NoSuchSignal(subject),
            7 => Self::TooLong(subject),
            _ => Self::Aborted,
        })
    }

    /// Whether the kernel's own arguments were wrong.
    pub fn is_misuse(self) -> bool {
        matches!(self, Self::NoSuchPeer(_) | Self::NoSuchSignal(_) | Self::TooLong(_))
    }
}

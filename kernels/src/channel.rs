//! The host's side of `cuda/channel.cuh`, through which Genever's own kernels put and wait.

use zerocopy::{Immutable, IntoBytes};

/// What a kernel receives by value.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Handle {
    /// Points to NCCL's context array, in the layout of backend version 2.
    pub contexts: u64,
    /// Points to a pinned word that is 0 until a wait fails. Any other value ends all waits.
    pub status: u64,
    /// How long a wait may take.
    pub timeout_ns: u64,
    /// The length of `contexts`.
    pub context_count: u32,
    /// This rank.
    pub rank: u32,
    /// The number of ranks.
    pub ranks: u32,
    /// Zero.
    pub unused: u32,
}

const _: () = assert!(size_of::<Handle>() == 40);

/// The status with which the host ends all waits.
pub const ABORTED: u64 = 0xff;

/// Says what a status other than 0 means.
pub fn explain(status: u64) -> String {
    let subject = status >> 8;
    match status & 0xff {
        1 => format!("signal {subject} did not arrive in time"),
        2 => format!("the queue to rank {subject} did not move in time"),
        3 => format!("the queue to rank {subject} failed"),
        _ => "the wait was aborted".to_owned(),
    }
}

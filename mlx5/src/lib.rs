//! Queues that a ConnectX executes, in memory of the caller's choosing.
//!
//! Standard verbs do not expose a queue's rings, so these queues are created with firmware
//! commands, which libmlx5 passes on (DEVX). The library is opened at run time. Ports, routes and
//! regions come from `genever-rdma`. Every object keeps those that it needs alive, so they may be
//! dropped in any order.

mod command;
mod data_direct;
mod error;
mod events;
mod hca;
mod layout;
#[cfg(test)]
mod layout_tests;
mod library;
mod queue_pair;
mod syndrome;
mod sys;
mod uar;
mod umem;

pub use data_direct::has_data_direct;
pub use error::{Error, Result};
pub use events::{ARMED_RECORD, ErrorEvents};
pub use hca::{Capabilities, Hca, Path};
pub use queue_pair::{QueuePair, RECORD_BYTES, RING_ALIGNMENT, Rings, SEND_RECORD};
pub use syndrome::Syndrome;
pub use uar::{Uar, UarKind};
pub use umem::{Umem, UmemOffset};

// The names that these types had in release 0.1.0, which programs may still use.
pub use {
    Hca as Card, Uar as Register, UarKind as RegisterKind, Umem as RingMemory, UmemOffset as Spot,
};

//! Queues that a ConnectX executes, in memory of the caller's choosing.
//!
//! Standard verbs keep a queue's rings to themselves, so these are made with firmware commands, which
//! libmlx5 passes on (DEVX). The library is opened at run time. Ports, routes and regions come from
//! `genever-rdma`. Every object keeps those that it needs alive, so they may be dropped in any order.

mod card;
mod command;
mod error;
mod layout;
#[cfg(test)]
mod layout_tests;
mod library;
mod memory;
mod queue_pair;
mod register;
mod syndrome;
mod sys;

pub use card::{Capabilities, Card, Path};
pub use error::{Error, Result};
pub use memory::{RingMemory, Spot};
pub use queue_pair::{QueuePair, RECORD_BYTES, RING_ALIGNMENT, Rings, SEND_RECORD};
pub use register::{Register, RegisterKind};
pub use syndrome::Syndrome;

//! A set of queues as its posters see it, whichever backend executes it: its counts, and the structures that
//! NCCL's device code reads.

mod contexts;
mod layout;
mod options;
mod peers;
mod shape;
mod strays;

pub(crate) use contexts::{ContextArray, ValueTables};
pub use layout::Layout;
pub(crate) use layout::{DoorbellMode, QueueInfo};
pub(crate) use options::{Connecting, Writers};
pub use options::{QueueOptions, RingMemory};
pub use peers::Peers;
pub(crate) use shape::QueueShape;
pub(crate) use strays::StrayQueue;

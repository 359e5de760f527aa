//! Collectives on Genever's queues: all-reduce, all-gather, reduce-scatter, all-to-all and broadcast, and
//! with them reductions to a root, sends and receives.
//!
//! A [`Communicator`] chooses a [`schedule`] for each [`Call`], cuts the vectors into pieces that fit
//! its scratch memory, and runs the schedule once for each piece: in a kernel where the group has a
//! GPU, and in the calling thread otherwise.

mod call;
mod choice;
mod communicator;
mod cpu;
mod encode;
mod geometry;
mod gpu;
#[cfg(test)]
mod model;
mod pairs;
mod plan;
mod reduce;
mod registered;
mod repertoire;
mod request;
pub mod schedule;
mod scratch;
mod short;
pub mod tuning;

pub use call::{Call, Collective, Datatype, Operation};
pub use communicator::{Communicator, Monitor, Options, Registration};
pub use genever_kernels::RawStream;
pub use request::{Request, Transfer};
pub use schedule::Algorithm;

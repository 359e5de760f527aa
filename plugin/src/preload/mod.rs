//! The drop-in: NCCL's own entry points, for when this library is in `LD_PRELOAD`.
//!
//! NCCL still makes every communicator. As it does, [`birth`] connects a Genever communicator beside it,
//! so that no later call has anything to set up, and any can be captured in a graph. [`collectives`] then
//! serves what it can and passes on the rest.
//!
//! Every exported function is `unsafe` on the terms of `nccl.h`.

mod birth;
mod bootstrap;
mod collectives;
mod group;
mod lifetime;
mod nccl;
mod shadow;

use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use crate::edge::entry;

/// Runs the body of an entry point, which returns NCCL's status unless Genever itself fails.
fn intercept(name: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    let mut status = Status::SUCCESS;
    match entry(name, || body().map(|theirs| status = theirs)) {
        Status::SUCCESS => status,
        failure => failure,
    }
}

//! The drop-in: NCCL's own entry points, for when this library is in `LD_PRELOAD`, or a program opens it
//! in NCCL's place.
//!
//! NCCL still makes every communicator, and [`init`] gives each a [`shadow`]. [`set_up`] connects a Genever
//! communicator beside it: at once under `always`, and under `auto` at its first collective. [`collectives`] then
//! serves what [`decide`] has chosen, and passes on the rest.
//!
//! Every exported function is `unsafe`: its caller must follow the contract in `nccl.h`.

mod bootstrap;
mod calls;
mod collectives;
mod config;
mod decide;
mod forwarded;
mod group;
mod held;
mod init;
mod lifetime;
mod loaded;
mod nccl;
mod service;
mod set_up;
mod shadow;
mod ticket;

use std::sync::Arc;

use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use self::nccl::{Comm, Target};
use self::shadow::Shadow;
use crate::edge::entry;

/// Runs the body of an entry point, which returns NCCL's status unless Genever itself fails.
fn intercept(name: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    run_for(Target::of_caller, name, body)
}

/// As [`intercept`], for a frequent call on `comm`. A communicator with a shadow belongs to the copy of NCCL that
/// is served, which saves asking the loader. `body` gets the shadow, unless the call must go straight on.
fn intercept_on(
    comm: Comm,
    name: &str,
    body: impl FnOnce(Option<Arc<Shadow>>) -> Result<Status>,
) -> Status {
    let shadow = Shadow::find(comm);
    run_for(if shadow.is_some() { Target::served } else { Target::of_caller }, name, || {
        body(shadow)
    })
}

fn run_for(
    target: fn() -> Result<Target>,
    name: &str,
    body: impl FnOnce() -> Result<Status>,
) -> Status {
    let mut status = Status::SUCCESS;
    let run = || {
        let _target = target()?;
        body().map(|theirs| status = theirs)
    };
    match entry(name, run) {
        Status::SUCCESS => status,
        failure => failure,
    }
}

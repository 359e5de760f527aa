//! Atomics and raw queues, with a process for each rank. `genever_harness::tables` lists the variables that choose
//! links and memory.

mod contention;
#[allow(dead_code, reason = "shared with other tests")]
#[path = "../mapping/support.rs"]
mod groups;
mod ibgda;
mod raw;
#[allow(dead_code, reason = "shared with other tests")]
#[path = "../../../nccl-tests-harness/tests/guards/sockets.rs"]
mod sockets;

use genever_harness::tables::Rank;
use genever_transport::{Group, Settings};

fn connect(rank: &Rank) -> Group {
    groups::connect(rank, &Settings::from_environment().unwrap())
}

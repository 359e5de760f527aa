//! Calls the built library as NCCL does: the exported tables as its host code would, and the queues as its
//! device code would, from CPU threads. The scenarios are in `tests/tables`.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `HARNESS_LINKS` | `local,tcp` | The values of `GENEVER_LINK` that each scenario runs with |
//! | `HARNESS_MEMORY` | `host` | Or `emulated-gpu`, with `ci/emulated-cuda` in `LD_LIBRARY_PATH` |
//! | `HARNESS_LIBRARY` | that of the tests' own build | The library to test |
//!
//! Anything unexpected panics, and a panic in any rank fails its job.

mod contexts;
mod device;
mod group;
mod hold;
mod job;
mod library;
pub mod log;
mod memory;
mod net;
mod rank;
mod setup;
mod table;
mod wqe;

use std::time::{Duration, Instant};

pub use contexts::{Addressed, Contexts, Shape};
pub use device::{Gin, Queue};
use genever_gin_abi::nccl::Status;
pub use group::{Group, Listening, Window};
pub use hold::Hold;
pub use job::Job;
pub use library::{export, library_path, unload};
pub use memory::{Kind, Memory, Segment, assert_same, pattern};
pub use net::{Buffer, End, Handle, Net, NetTable, Request};
pub use rank::Rank;
pub use table::{Slots, Table};
pub use wqe::{Place, Wqe};

/// No single wait of a healthy run comes near this timeout, even on a busy or emulated machine.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        let waited = start.elapsed();
        assert!(waited < WAIT_TIMEOUT, "gave up waiting for {what}");
        // There are more threads than cores, so spinning would delay the one that is awaited.
        std::thread::sleep((waited / 8).min(Duration::from_millis(5)));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Sleeps briefly, before a test asserts that something has not happened.
pub fn linger() {
    std::thread::sleep(Duration::from_millis(30));
}

/// Asserts that a call succeeded.
#[track_caller]
pub fn ok(status: Status) {
    assert_eq!(status, Status::SUCCESS);
}

fn outcome(status: Status) -> Result<(), Status> {
    if status == Status::SUCCESS { Ok(()) } else { Err(status) }
}

//! Faults that are injected into the built library while all its tables carry traffic: see `docs/faults.md`.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `FAULT_SEED` | from the clock | The seed of the first job. Each further job has the next |
//! | `FAULT_COUNT` | 160 | Jobs are run until there have been this many faults |
//! | `FAULT_JOBS` | 8 | How many jobs run at once |

mod benchmark;
mod black_holes;
mod fabric;
mod figures;
mod job;
mod links;
mod network;
mod outages;
mod paths;
mod plan;
mod resumption;
#[allow(dead_code, reason = "shared with other tests")]
#[path = "../tables/support.rs"]
mod scenarios;
mod seeded;
#[allow(dead_code, reason = "shared with other tests")]
#[path = "../guards/sockets.rs"]
mod sockets;
mod status;
#[allow(dead_code, reason = "shared with other tests")]
#[path = "../guards/support.rs"]
mod support;
mod traffic;

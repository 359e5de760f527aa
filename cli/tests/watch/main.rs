//! Counters, stall reports and traces, as a user sees them: the harness plays NCCL to the built library,
//! and the `genever` command looks at it. Other jobs may be running, so each test names its processes.

mod command;
mod containers;
mod counters;
mod discovery;
mod gpu;
mod slow_paths;
mod stalls;
mod support;
mod trace;

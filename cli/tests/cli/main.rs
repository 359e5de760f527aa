//! Runs the `genever` command as a user would.
//!
//! With `HARNESS_MEMORY=emulated-gpu` and `ci/emulated-cuda` in `LD_LIBRARY_PATH`, the jobs run in the
//! kernels' code.

mod arguments;
mod aside;
mod bench;
mod clusters;
mod docs;
mod doctor;
mod hosts;
mod launch;
mod manners;
mod network;
mod rails;
mod site;
mod support;

//! NICs and faults that Soft-RoCE cannot show. `ci/stand-in-verbs/devices.c` lists the devices.

mod connecting;
mod devices;
mod gids;
mod memory;
mod posting;

use std::fs;
use std::path::PathBuf;

fn root() -> PathBuf {
    std::env::var_os("STAND_IN_ROOT").expect("not under ci/stand-in-verbs/run").into()
}

/// The calls that the stand-in saw during `action`, a line each.
pub fn traced(action: impl FnOnce()) -> String {
    let trace = root().join("trace");
    fs::write(&trace, "").unwrap();
    action();
    fs::read_to_string(trace).unwrap()
}

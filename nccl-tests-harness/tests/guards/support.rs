//! What several scenarios share.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::{Opaque, Status};
use genever_harness::tables::{Contexts, Group, Memory, Table, log, wait_until};

/// One table of each kind that has groups.
pub const TABLES: [Table; 2] = [Table::LATEST, Table::Rma];

/// Calls `regMrSym`. The memory must outlive the group, with which the window goes.
pub fn register(table: Table, group: &Group, memory: &Memory) -> Result<Opaque, Status> {
    let (on, length, kind) = (group.pointer(), memory.length(), memory.pointer_type());
    let (data, mut window) = (memory.span(0, length), null_mut());
    // SAFETY: the group is open and the outputs are valid.
    let status = unsafe {
        match table {
            Table::Rma => (Table::rma().reg_mr_sym)(on, data, length, kind, 0, &mut window),
            _ => (table.windows().reg_mr_sym)(
                on,
                data,
                length,
                kind,
                0,
                &mut window,
                &mut null_mut(),
            ),
        }
    };
    if status == Status::SUCCESS { Ok(window) } else { Err(status) }
}

/// Waits for `queryLastError`, which must come within `seconds` and with a warning that holds `parts`.
#[track_caller]
pub fn expect_error(contexts: &Contexts, seconds: u64, parts: &[&str]) {
    let start = Instant::now();
    wait_until("queryLastError", || contexts.has_error());
    assert!(start.elapsed() < Duration::from_secs(seconds), "it took {:?}", start.elapsed());
    log::expect_warning(parts);
}

/// Sends a signal to a process of the job.
pub fn signal(process: u32, signal: i32) {
    // SAFETY: this touches no memory.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

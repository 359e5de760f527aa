//! What several scenarios share.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::{Opaque, Status};
use genever_harness::tables::{
    Contexts, Group, Kind, Memory, Net, NetTable, Rank, Table, log, ok, pattern, wait_until,
};

use crate::scenarios::{all_to_all, pass_message};

/// One table of each kind that has groups.
pub const TABLES: [Table; 2] = [Table::LATEST, Table::Rma];

/// Calls `regMrSym`. The memory must outlive the group, which deregisters the window as it closes.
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

/// Sets a group up, uses it and closes it.
pub fn one_sided_round(rank: &Rank, table: Table) {
    let group = Group::connect(rank, table);
    let (contexts, window) = (Contexts::small(&group), group.window(4000));
    if table != Table::Rma {
        return all_to_all(rank, contexts.gin(0), &window, 0);
    }
    let (rma, at, peer) = (Table::rma(), window.pointer(), rank.next() as u32);
    let (mut request, mut done) = (null_mut(), 0);
    window.write(0, &pattern(&[rank.me], 2000));
    group.count_request(2000);
    // SAFETY: all is open, and the request is tested until it is done.
    unsafe {
        ok((rma.iput)(contexts.pointer(), 0, 0, at, 2000, 2000, at, peer, &mut request));
        wait_until("a put", || {
            ok((rma.test)(group.pointer(), request, &mut done));
            done == 1
        });
    }
    rank.barrier();
    window.expect(2000, &pattern(&[rank.previous()], 2000));
}

/// Sets a ring of net connections up, uses it and closes it.
pub fn net_round(rank: &Rank) {
    let net = Net::new(rank, NetTable::V12);
    pass_message(rank, &net.ring(), Kind::Heap, 4000);
}

/// A round on each kind of table.
pub fn use_all_tables(rank: &Rank) {
    TABLES.into_iter().for_each(|table| one_sided_round(rank, table));
    net_round(rank);
}

/// Waits for `queryLastError`, which must come within `seconds` and with a warning that holds `parts`.
#[track_caller]
pub fn expect_error(contexts: &Contexts, seconds: u64, parts: &[&str]) {
    let start = Instant::now();
    wait_until("queryLastError", || contexts.has_error());
    assert!(start.elapsed() < Duration::from_secs(seconds), "it took {:?}", start.elapsed());
    log::expect_warning(parts);
}

/// Lets the process open only descriptors below `limit`. Returns a function that lifts the limit.
pub fn limit_descriptors(limit: u64) -> impl FnOnce() {
    let mut plenty = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the structure is valid.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut plenty) }, 0);
    // SAFETY: as above.
    let set = |limits| assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limits) }, 0);
    set(libc::rlimit { rlim_cur: limit, ..plenty });
    move || set(plenty)
}

/// Sends a signal to a process of the job.
pub fn signal(process: u32, signal: i32) {
    // SAFETY: this touches no memory.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

//! What the library needs of its process, and what it leaves behind.

use std::process::Command;

use genever_harness::tables::{
    Contexts, Group, Job, Kind, Net, NetTable, Rank, Table, library_path, wait_until,
};

use crate::support::{all_to_all, exercise, pass_message};

fn threads_and_descriptors() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| std::fs::read_dir(folder).unwrap().count())
}

/// `round` must use threads or descriptors, and give all of them back.
fn leaves_nothing(round: impl Fn(&Rank, &dyn Fn())) {
    Job::new(2).run(|rank| {
        // `init` opens the RDMA devices for the life of the process.
        drop(Net::new(rank, NetTable::V12));
        let start = threads_and_descriptors();
        for _ in 0..rank.scaled(16) {
            round(rank, &|| assert_ne!(threads_and_descriptors(), start));
            // A thread that has been joined may stay listed for a moment.
            wait_until("the starting counts", || threads_and_descriptors() == start);
        }
    });
}

#[test]
fn closing_a_group_returns_threads_and_descriptors() {
    leaves_nothing(|rank, while_open| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(2_400_000));
        all_to_all(rank, contexts.gin(0), &window, 0);
        while_open();
    });
}

/// NCCL closes a group with whatever the application has not destroyed.
#[test]
fn closing_a_group_takes_its_contexts_and_windows_along() {
    leaves_nothing(|rank, while_open| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, 4000));
        all_to_all(rank, contexts.gin(0), &window, 0);
        while_open();
        std::mem::forget((contexts, window));
    });
}

#[test]
fn closing_net_connections_returns_threads_and_descriptors() {
    leaves_nothing(|rank, while_open| {
        let net = Net::new(rank, NetTable::V12);
        // An established RDMA connection has no thread and no descriptor, so look while it listens.
        let ring = net.ring_after(while_open);
        pass_message(rank, &ring, Kind::Heap, 600_000);
    });
}

#[test]
fn contexts_and_windows_can_come_and_go() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(4000));
        for round in 0..rank.scaled(40) {
            exercise(rank, &group, round);
            all_to_all(rank, contexts.gin(0), &window, round);
        }
    });
}

#[test]
fn the_library_needs_only_libc_and_its_companions() {
    const ALLOWED: [&str; 7] =
        ["libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s.", "ld-linux"];
    let output = Command::new("readelf").arg("--dynamic").arg(library_path()).output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    let entries = listing.lines().filter(|line| line.contains("(NEEDED)"));
    let needed: Vec<_> = entries.map(|line| line.split(['[', ']']).nth(1).unwrap()).collect();
    assert!(needed.contains(&"libc.so.6"), "{listing}");
    assert!(needed.iter().all(|name| ALLOWED.iter().any(|it| name.starts_with(it))), "{needed:?}");
}

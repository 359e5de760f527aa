//! Children of `fork`, such as PyTorch's data loaders, and what `kill -9` leaves.

use std::fs::{read_dir, read_link, read_to_string};
use std::time::Instant;

use genever_harness::tables::{
    Contexts, Group, Job, Kind, Net, NetTable, Rank, Table, linger, log, ok, wait_until,
};

use crate::scenarios::{all_to_all, pass_message};
use crate::sockets;
use crate::support::{expect_error, signal};

/// Runs `child` in a new process, which then calls `exit`, or is ended after a minute.
fn fork(child: impl FnOnce()) -> u32 {
    // SAFETY: the C library keeps its allocator usable in a child.
    match unsafe { libc::fork() } {
        0 => {
            // SAFETY: this only sets a timer.
            unsafe { libc::alarm(60) };
            child();
            std::process::exit(0)
        }
        process => process.try_into().unwrap(),
    }
}

#[test]
fn a_child_that_closes_everything_and_exits_harms_nothing() {
    Job::new(2).run(|rank| {
        let (group, net) = (Group::connect(rank, Table::LATEST), Net::new(rank, NetTable::V12));
        let (contexts, window) = (Contexts::small(&group), group.window(2_400_000));
        let (ring, slots) = (net.ring(), Table::LATEST.slots());
        for round in 0..3 {
            all_to_all(rank, contexts.gin(0), &window, round);
            pass_message(rank, &ring, Kind::Heap, 600_000);
            // SAFETY: all is open in the child, which uses none of it afterwards.
            let child = fork(|| unsafe {
                if round == 0 {
                    ok((slots.dereg_mr_sym)(group.pointer(), window.pointer()));
                    ok((slots.destroy_context)(contexts.pointer()));
                    ok((slots.close_coll)(group.pointer()));
                    ok((net.slots.close_send)(ring.0.pointer()));
                    ok((net.slots.close_recv)(ring.1.pointer()));
                }
            });
            let mut status = -1;
            // SAFETY: the output is valid.
            unsafe { libc::waitpid(child as i32, &mut status, 0) };
            assert_eq!(status, 0);
            drop(group.window(64));
        }
    });
}

/// Rank 1 forks a child that sleeps, and is then killed. Returns the child's process id on rank 0.
fn leave_an_orphan(rank: &Rank) -> u32 {
    let sleep = || {
        loop {
            linger()
        }
    };
    let child = if rank.me == 1 { fork(sleep) } else { 0 };
    let child = rank.all_gather(&child.to_ne_bytes()).remove(1);
    if rank.me == 1 {
        rank.die();
    }
    u32::from_ne_bytes(child.try_into().unwrap())
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    Job::new(2).on_a_network().victim(1).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        group.expect_faults();
        let child = leave_an_orphan(rank);
        expect_error(&contexts, 5, &["rank 1 is gone"]);
        signal(child, libc::SIGKILL);
    });
}

/// This holds for TCP only. A child inherits the open RDMA device, which keeps its parent's queue pairs alive.
#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death_from_a_receive() {
    Job::new(2).on("tcp").victim(1).run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let ring = net.ring();
        let child = leave_an_orphan(rank);
        let (start, buffer) = (Instant::now(), ring.1.buffer(Kind::Heap, &[0; 64]));
        let request = ring.1.try_receive(&[(&buffer, 0)], false);
        assert!(request.and_then(|request| request.unwrap().wait()).is_err());
        assert!(start.elapsed().as_secs() < 5, "it took {:?}", start.elapsed());
        log::expect_warning(&["the connection from"]);
        signal(child, libc::SIGKILL);
    });
}

/// The files that this process has open or mapped, other than shared libraries.
fn files() -> Vec<String> {
    let open = read_dir("/proc/self/fd").unwrap().filter_map(|it| read_link(it.ok()?.path()).ok());
    let maps = read_to_string("/proc/self/maps").unwrap();
    let mapped = maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned()));
    let all = open.map(|path| path.display().to_string()).chain(mapped);
    let is_file = |path: &String| path.starts_with('/') && !path.starts_with("/proc/");
    all.filter(|path| is_file(path) && !path.contains(".so.")).collect()
}

#[test]
fn a_killed_rank_leaves_no_file_and_no_socket() {
    Job::new(2).once().victim(1).run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (before, group) = (files(), Group::connect(rank, Table::LATEST));
        let (contexts, _ring) = (Contexts::small(&group), net.ring());
        let window = group.window_in(Kind::Heap, 4000);
        group.expect_faults();
        all_to_all(rank, contexts.gin(0), &window, 0);

        let new: Vec<_> = files().into_iter().filter(|file| !before.contains(file)).collect();
        assert!(new.iter().all(|file| file.starts_with("/memfd:")), "{new:?}");
        assert!(rank.link() != "local" || !new.is_empty(), "`local` shares no memory");
        let addresses = sockets::all().into_iter().map(|socket| socket.local_addr().unwrap());
        let names = addresses.filter_map(|address| {
            assert_eq!(address.as_pathname(), None);
            address.as_abstract_namespace().map(|name| String::from_utf8_lossy(name).into_owned())
        });
        let names = rank.all_gather(names.collect::<Vec<_>>().join(" ").as_bytes()).remove(1);
        let names = String::from_utf8(names).unwrap();
        let any_is_bound = || {
            let bound = read_to_string("/proc/net/unix").unwrap();
            names.split_whitespace().any(|name| bound.contains(name))
        };
        assert!(any_is_bound());
        rank.barrier();
        if rank.me == 1 {
            rank.die();
        }
        expect_error(&contexts, 5, &["rank 1"]);
        wait_until("the sockets to go", || !any_is_bound());
    });
}

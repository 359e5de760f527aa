//! The queue pairs of the RMA table, which are made at their first use.

use std::ptr::null_mut;

use genever_gin_abi::nccl::{Opaque, Status};
use genever_harness::tables::{
    Contexts, Group, Job, Shape, Table, Window, linger, log, ok, pattern, wait_for, wait_until,
};

use crate::support::count;

/// One umem, and in each of two contexts a queue pair with its completion queue.
const OBJECTS_FOR_A_PEER: i64 = 1 + 2 * 2;

fn two_contexts<'a>(group: &'a Group) -> Contexts<'a> {
    Contexts::create(group, Shape { contexts: 2, ..Shape::SMALL }).unwrap()
}

fn with_contexts(ranks: usize, scenario: impl Fn(usize, &Group, &Contexts, &Window, &dyn Fn())) {
    Job::new(ranks).once().env("GENEVER_LINK", "mlx5").run(|rank| {
        let group = Group::connect(rank, Table::Rma);
        let window = group.window(2000);
        window.write(0, &pattern(&[rank.me], 1000));
        let before = count("live");
        let contexts = two_contexts(&group);
        assert_eq!(count("live"), before, "an unused context has objects on the card");
        rank.barrier();
        scenario(rank.me, &group, &contexts, &window, &|| rank.barrier());
        assert_eq!(count("violations"), 0);
    });
}

/// Starts a put of the window's first half into the second half of the peer's.
fn put(group: &Group, contexts: &Contexts, window: &Window, peer: usize) -> Opaque {
    let (context, at, mut request) = (contexts.pointer(), window.pointer(), null_mut());
    group.count_request(1000);
    // SAFETY: all is open, and the output is valid.
    ok(unsafe {
        (Table::rma().iput)(context, 1, 0, at, 1000, 1000, at, peer as u32, &mut request)
    });
    request
}

fn test(group: &Group, request: Opaque) -> Option<Status> {
    let mut done = 0;
    // SAFETY: the request has not been reported done yet.
    let status = unsafe { (Table::rma().test)(group.pointer(), request, &mut done) };
    (done == 1 || status != Status::SUCCESS).then_some(status)
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn only_ranks_that_talk_have_queue_pairs() {
    with_contexts(6, |me, group, contexts, window, barrier| {
        let before = count("live");
        barrier();
        // Ranks 0 and 1 start together, rank 3 only receives, rank 4 talks to itself, and rank 5 is silent.
        if let Some(peer) = [Some(1), Some(0), Some(3), None, Some(4), None][me] {
            let request = put(group, contexts, window, peer);
            ok(wait_for("the put", || test(group, request)));
        }
        barrier();
        if let Some(sender) = [Some(1), Some(0), None, Some(2), Some(4), None][me] {
            window.expect(1000, &pattern(&[sender], 1000));
        }
        if me == 3 {
            let request = put(group, contexts, window, 2);
            ok(wait_for("the put back", || test(group, request)));
        }
        barrier();
        assert_eq!(count("live") - before, if me == 5 { 0 } else { OBJECTS_FOR_A_PEER });
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_first_put_waits_for_a_stopped_peer_without_blocking() {
    Job::new(2).once().env("GENEVER_LINK", "mlx5").run(|rank| {
        let group = Group::connect(rank, Table::Rma);
        let (contexts, window) = (two_contexts(&group), group.window(2000));
        window.write(0, &pattern(&[rank.me], 1000));
        let peer = rank.all_gather(&std::process::id().to_ne_bytes()).remove(1);
        let peer = i32::from_ne_bytes(peer.try_into().unwrap());
        // SAFETY: this touches no memory.
        let signal = |signal| assert_eq!(unsafe { libc::kill(peer, signal) }, 0);
        if rank.me == 0 {
            signal(libc::SIGSTOP);
            let is_stopped = |task: std::io::Result<std::fs::DirEntry>| {
                let status = std::fs::read_to_string(task.unwrap().path().join("status"));
                status.map_or(true, |status| status.contains("T (stopped)"))
            };
            let tasks = || std::fs::read_dir(format!("/proc/{peer}/task")).unwrap();
            wait_until("the peer to stop", || tasks().all(is_stopped));
            let request = put(&group, &contexts, &window, 1);
            linger();
            assert_eq!(test(&group, request), None);
            signal(libc::SIGCONT);
            ok(wait_for("the put", || test(&group, request)));
        }
        rank.barrier();
        if rank.me == 1 {
            window.expect(1000, &pattern(&[0], 1000));
        }
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_first_put_to_a_destroyed_context_fails_and_names_its_rank() {
    with_contexts(2, |me, group, contexts, window, barrier| {
        group.expect_faults();
        // SAFETY: the contexts are open, and destroying them again does nothing.
        let destroy = || ok(unsafe { (Table::Rma.slots().destroy_context)(contexts.pointer()) });
        if me == 1 {
            destroy();
        }
        barrier();
        if me == 0 {
            let request = put(group, contexts, window, 1);
            assert_eq!(wait_for("the put", || test(group, request)), Status::REMOTE_ERROR);
            destroy();
        }
        let is_named = |line: &String| {
            line.contains("rank 0 cannot connect to rank 1") && line.contains("is destroyed")
        };
        wait_until("the cause", || log::take_warnings().iter().any(is_named));
    });
}

//! Kernels discard error completions, so the host must notice a failed queue pair and say why.

use genever_harness::tables::{Contexts, Group, Kind, Place, Table, Wqe, log, wait_until};

use crate::support::{break_queue, count, handler_of, pair, set};

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_bad_request_is_named_with_its_peer_queue_and_syndrome() {
    pair().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let window = group.window(1000);
        let (local, remote) = (window.local(0), window.remote(1, 0));
        let unknown = Place { key: 0x7654_3210, offset: 0 };
        for (wqe, reaches_peer, parts) in [
            (
                Wqe::write(unknown, remote, 10),
                false,
                ["key 0x76543210", "local protection error", "syndrome 0x04"],
            ),
            (Wqe::write(local, remote, 0), false, ["put of 0 bytes", "local", "syndrome 0x0"]),
            (
                Wqe::write(local, window.remote(1, 901), 100),
                true,
                ["100 bytes", "offset 901", "remote access error"],
            ),
            (
                Wqe::read(local, unknown, 10),
                true,
                ["get of 10 bytes", "key 0x76543210", "syndrome 0x13"],
            ),
        ] {
            let contexts = Contexts::small(&group);
            let (gin, queue) = (contexts.gin(0), contexts.gin(0).queue(rank.next()));
            let name = format!(
                "rank {}, peer {} (mlx5), context 0, queue {:#x}",
                rank.me,
                rank.next(),
                queue.number()
            );
            if rank.me == 0 {
                queue.post(&[gin.signal_add(1, 0, 1), wqe, gin.signal_add(1, 1, 1)]);
                wait_until("queryLastError", || contexts.has_error());
                log::expect_warning(&[&[&name[..], "WQE 1 "][..], &parts].concat());
            } else if reaches_peer {
                wait_until("queryLastError", || contexts.has_error());
                log::expect_warning(&[&name, "the queue pair is in error"]);
            }
            rank.barrier();
            window.expect(0, &[0; 1000]);
        }
        // Other queues of the group are unharmed.
        handler_of(rank, &group);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_failure_of_the_network_fails_the_group_on_every_rank() {
    pair().env("VIRTUAL_CONNECTX_WITHOUT", "no-dbr").run(|rank| {
        // The probes have five WQEs.
        if rank.me == 0 {
            set("VIRTUAL_CONNECTX_BREAK", "206");
        }
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        // More than a lap of the ring, and on past the failure.
        for _ in 0..if rank.me == 0 { 250 } else { 0 } {
            contexts.gin(0).queue(1).post(&[contexts.gin(0).signal_add(1, 0, 1)]);
        }
        wait_until("queryLastError", || contexts.has_error());
        log::expect_warning(&[
            "rank 0, peer 1 (mlx5)",
            "WQE 200 (add of 1 ",
            "retries exceeded",
            "syndrome 0x15",
        ]);
        rank.barrier();
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn an_idle_queue_pair_in_error_is_noticed() {
    notice_an_idle_queue_pair("");
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_driver_without_events_is_polled_for_errors() {
    notice_an_idle_queue_pair("events");
}

fn notice_an_idle_queue_pair(without: &str) {
    // A query that the firmware refuses fails nothing.
    let refused = if without == "events" { "QUERY_QP:1" } else { "" };
    let job =
        pair().env("VIRTUAL_CONNECTX_WITHOUT", without).env("VIRTUAL_CONNECTX_REFUSE", refused);
    job.run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        let number = contexts.gin(0).companion(1).number();
        std::thread::sleep(std::time::Duration::from_millis(400));
        if without == "events" {
            wait_until("a query", || count("queries") > 0);
        } else {
            assert_eq!(count("queries"), 0);
        }
        assert!(!contexts.has_error());
        rank.barrier();
        break_queue(number);
        wait_until("queryLastError", || contexts.has_error());
        log::expect_warning(&[
            &format!("peer 1 (mlx5), context 0, companion queue {number:#x}"),
            "in error",
        ]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_window_dies_with_its_owners_registration() {
    pair().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        let gone = group.window_in(Kind::Heap, 100).remote(rank.next(), 0);
        rank.barrier();
        if rank.me == 0 {
            contexts.gin(0).queue(1).post(&[Wqe::inline(b"value", gone)]);
        }
        wait_until("queryLastError", || contexts.has_error());
        log::expect_warning(&[["remote access error", "the queue pair is in error"][rank.me]]);
        rank.barrier();
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn work_that_the_card_never_takes_is_reported() {
    pair().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        contexts.gin(0).queue(rank.next()).stage(&[contexts.gin(0).signal_add(rank.next(), 3, 1)]);
        drop(contexts);
        let peer = format!("peer {} (mlx5)", rank.next());
        log::expect_warning(&[
            &peer,
            "closed with work incomplete",
            "1 posted, 0 completed",
            "add of 1 to offset 24",
        ]);
    });
}

//! A port that goes down brings a warning. Where its traffic cannot move, the job fails only if the NIC's retries run out.

use std::time::{Duration, Instant};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Net, NetTable, Rank, Request, Table, log, pattern,
    wait_until,
};

use crate::support::{count, exchange, handler_of, plug, set, swap_a_mebibyte};

const LINKS: [&str; 2] = ["mlx5", "verbs"];
const FABRICS: [&str; 2] = ["infiniband", "roce"];
/// This spans several looks at the port, and is far below the 34 s for which a NIC retries by default.
const FLAP: Duration = Duration::from_secs(1);

fn pair(link: &str, fabric: &str) -> Job {
    let job = Job::new(2).once().env("GENEVER_LINK", link).env("GENEVER_FAILOVER", "off");
    job.env("VIRTUAL_CONNECTX_LINK", fabric)
}

/// The retries of these ranks run out after half a second.
fn impatient_pair(link: &str) -> Job {
    pair(link, "infiniband").env("NCCL_IB_TIMEOUT", "15").env("NCCL_IB_RETRY_CNT", "3")
}

/// Runs `work`, which needs the network, while the port of rank `flapping` is down.
fn during_a_flap<T>(rank: &Rank, flapping: usize, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    rank.barrier();
    if rank.me == flapping {
        plug(false);
    }
    rank.barrier();
    std::thread::scope(|scope| {
        if rank.me == flapping {
            scope.spawn(|| {
                std::thread::sleep(FLAP);
                plug(true);
            });
        }
        let outcome = work();
        assert!(start.elapsed() >= FLAP, "the work did not need the port");
        outcome
    })
}

/// Only rank `flapping` may have warned, and only of its port's two events.
fn expect_port_warnings(rank: &Rank, flapping: usize) {
    let mut warnings = Vec::new();
    wait_until("the port's events", || {
        warnings.extend(log::take_warnings());
        rank.me != flapping || warnings.len() >= 2
    });
    let expected = ["mlx5_virtual0: port 1 has lost its link", "mlx5_virtual0: port 1 is active"];
    let expected = if rank.me == flapping { &expected[..] } else { &[] };
    let fits = warnings.iter().zip(expected).all(|(line, part)| line.contains(part));
    assert!(fits && warnings.len() == expected.len(), "{warnings:#?}");
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn queues_survive_a_flap_whether_new_or_in_use() {
    for (link, fabric) in LINKS.into_iter().flat_map(|link| FABRICS.map(|fabric| (link, fabric))) {
        pair(link, fabric).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            group.expect_faults();
            // On `verbs` the first of these makes its connections in the outage, and the second has them.
            for flapping in [0, 1] {
                let contexts = Contexts::small(&group);
                during_a_flap(rank, flapping, || exchange(rank, &group, contexts.gin(0)));
                expect_port_warnings(rank, flapping);
                assert!(!contexts.has_error());
            }
            during_a_flap(rank, 0, || handler_of(rank, &group));
            expect_port_warnings(rank, 0);
            assert_eq!(count("errors"), 0);
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_group_that_connects_in_an_outage_waits_for_the_port() {
    for (link, fabric) in LINKS.into_iter().zip(FABRICS) {
        pair(link, fabric).run(|rank| {
            let listening = Listening::new(rank, Table::LATEST);
            let group = during_a_flap(rank, 1, || listening.connect().unwrap());
            group.expect_faults();
            expect_port_warnings(rank, 1);
            handler_of(rank, &group);
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_probe_that_fails_in_an_outage_is_tried_again() {
    impatient_pair("mlx5").run(|rank| {
        if rank.me == 1 {
            set("VIRTUAL_CONNECTX_UNPLUG", "1");
        }
        let group = std::thread::scope(|scope| {
            if rank.me == 1 {
                scope.spawn(|| {
                    wait_until("a failed probe", || count("errors") > 0);
                    plug(true);
                });
            }
            Group::connect(rank, Table::LATEST)
        });
        expect_port_warnings(rank, 1);
        handler_of(rank, &group);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_port_that_stays_down_fails_the_connect_within_the_timeout() {
    for link in LINKS {
        pair(link, "infiniband").env("GENEVER_TIMEOUT", "4s").run(|rank| {
            let listening = Listening::new(rank, Table::LATEST);
            if rank.me == 1 {
                plug(false);
            }
            assert!(listening.connect().is_err());
            log::expect_warning(&["mlx5_virtual0 port 1: the port is down"]);
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn an_outage_that_outlasts_the_retries_fails_the_group_and_is_named() {
    for link in LINKS {
        impatient_pair(link).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            group.expect_faults();
            let contexts = Contexts::small(&group);
            let gin = contexts.gin(0);
            exchange(rank, &group, gin);
            rank.barrier();
            if rank.me == 1 {
                plug(false);
                // An idle group does not mind.
                std::thread::sleep(FLAP);
                assert!(!contexts.has_error());
                gin.queue(0).post(&[gin.signal_add(0, 0, 1)]);
            }
            wait_until("queryLastError", || contexts.has_error());
            log::expect_warning(&[
                "rank 1, ",
                "port 1: the port went down, and is still down",
                "retr",
            ]);
            rank.barrier();
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn net_connections_survive_a_flap_whether_new_or_in_use() {
    for fabric in FABRICS {
        pair("verbs", fabric).run(|rank| {
            let net = Net::new(rank, NetTable::V12);
            let (sender, receiver) = during_a_flap(rank, 0, || net.ring());
            expect_port_warnings(rank, 0);
            let source = sender.buffer(Kind::Heap, &pattern(&[rank.me], 5000));
            let target = receiver.buffer(Kind::Heap, &[0; 5000]);
            during_a_flap(rank, 1, || {
                let receive = receiver.receive(&target);
                assert_eq!(Request::wait_all([sender.send(&source, 0), receive]), [[5000]; 2]);
            });
            target.expect(0, &pattern(&[rank.previous()], 5000));
            // The net table reads a port's events only while it is called.
            swap_a_mebibyte(rank, &net);
            expect_port_warnings(rank, 1);
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_net_request_that_an_outage_outlasts_names_it() {
    impatient_pair("verbs").run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        net.expect_faults();
        let (_sender, receiver) = net.ring();
        let target = receiver.buffer(Kind::Heap, &[0; 8]);
        rank.barrier();
        if rank.me == 1 {
            plug(false);
            assert_ne!(receiver.receive(&target).wait().unwrap_err(), Status::INTERNAL_ERROR);
            log::expect_warning(&["port 1: the port went down, and is still down", "retr"]);
        }
        rank.barrier();
    });
}

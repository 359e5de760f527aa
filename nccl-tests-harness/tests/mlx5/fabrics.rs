//! What a site's fabric asks of both RDMA links: ECE, patience, its traffic class, and word of its events.

use genever_harness::tables::{Group, Job, Net, NetTable, Table, log, wait_until};

use crate::support::{
    Sysfs, connect_between_hosts, count, handler_of, raise_event, set, swap_a_mebibyte,
};

fn on_roce(link: &str) -> Job {
    Job::new(2).once().env("GENEVER_LINK", link).env("VIRTUAL_CONNECTX_LINK", "roce")
}

/// The virtual ConnectX drops the packets of a connection whose ends have taken different options.
#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn both_ends_take_the_ece_options_that_both_cards_have() {
    for link in ["verbs", "mlx5"] {
        for (cards, enabled, is_used) in
            [(["3", "6"], "1", true), (["3", "0"], "1", false), (["3", "3"], "0", false)]
        {
            on_roce(link).run(|rank| {
                set("VIRTUAL_CONNECTX_ECE", cards[rank.me]);
                // One rank's setting holds for both.
                set("NCCL_IB_ECE_ENABLE", ["1", enabled][rank.me]);
                let group = Group::connect(rank, Table::LATEST);
                // The harness would look for the traffic under its own link.
                group.expect_faults();
                let probed = count("with_ece");
                rank.barrier();
                handler_of(rank, &group);
                assert_eq!((probed > 0, count("with_ece") > probed), (is_used, is_used));
                rank.barrier();

                let before = count("with_ece");
                rank.barrier();
                swap_a_mebibyte(rank, &Net::new(rank, NetTable::V12));
                assert_eq!(count("with_ece") - before, if is_used { 2 } else { 0 });
                assert_eq!(count("violations"), 0);
            });
        }
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_slow_answer_to_arp_is_waited_for() {
    let slow = |link| {
        on_roce(link)
            .env("VIRTUAL_CONNECTX_SLOW_ARPS", "5")
            .env("NCCL_IB_MQP_RETRY_SLEEP_MSEC", "5")
    };
    for link in ["verbs", "mlx5"] {
        // A step down would bring a warning, which fails the job.
        slow(link).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            // The harness would look for the traffic under its own link.
            group.expect_faults();
            handler_of(rank, &group);
        });
    }
    slow("verbs")
        .run(|rank| assert_eq!(swap_a_mebibyte(rank, &Net::new(rank, NetTable::V12))[0], 1024));
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn an_address_that_never_answers_leaves_time_for_tcp() {
    let job =
        on_roce("auto").env("VIRTUAL_CONNECTX_SLOW_ARPS", "1000000").env("GENEVER_TIMEOUT", "4");
    job.run(|rank| {
        let group = connect_between_hosts(rank).unwrap();
        log::expect_warning(&[
            "uses TCP between hosts",
            "finding the peer",
            "INIT to RTR",
            "timed out",
        ]);
        group.expect_faults();
        handler_of(rank, &group);
    });
}

/// The virtual ConnectX refuses a queue pair of another class.
#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_traffic_class_in_sysfs_holds_on_mlx5() {
    on_roce("mlx5").env("VIRTUAL_CONNECTX_TRAFFIC_CLASS", "106").env("NCCL_IB_TC", "32").run(
        |rank| {
            let _sysfs = Sysfs::new();
            handler_of(rank, &Group::connect(rank, Table::LATEST));
            assert_eq!(count("violations"), 0);
        },
    );
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn an_asynchronous_event_is_a_warning_and_fails_nothing() {
    // From verbs.h.
    const IBV_EVENT_GID_CHANGE: i32 = 18;
    on_roce("mlx5").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        raise_event(IBV_EVENT_GID_CHANGE);
        let mut warnings = Vec::new();
        wait_until("a warning", || {
            warnings = log::take_warnings();
            !warnings.is_empty()
        });
        let names_it = |text: &String| {
            ["mlx5_virtual0", "port 1", "GID"].iter().all(|part| text.contains(part))
        };
        assert!(warnings.len() == 1 && names_it(&warnings[0]), "{warnings:?}");
        handler_of(rank, &group);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_value_that_is_no_number_is_a_warning() {
    for (name, value) in [("NCCL_CROSS_NIC", "never"), ("NCCL_IB_HCA", "mlx5_virtual0:1:left")] {
        on_roce("mlx5").env(name, value).run(|rank| {
            let group = Group::connect(rank, Table::LATEST);
            log::expect_warning(&[name, value]);
            handler_of(rank, &group);
        });
    }
}

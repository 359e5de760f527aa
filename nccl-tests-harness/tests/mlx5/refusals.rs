//! Each step of the set-up, refused in turn.

use std::path::PathBuf;
use std::ptr::null_mut;

use genever_gin_abi::nccl::Status;
use genever_gin_abi::nccl::{PTR_CUDA, PTR_HOST};
use genever_harness::tables::{
    Contexts, Group, Job, Listening, Memory, Net, NetTable, Segment, Shape, Table, log, ok,
    wait_until,
};

use crate::support::{count, pair, set};

/// Rank 1's card refuses one call after those of `init`. Both ranks must get the cause, or carry on.
fn refuse_each_step(network: &str, doorbell: &str) {
    let notes =
        std::env::temp_dir().join(format!("genever-refusals-{}-{network}", std::process::id()));
    let notes = std::env::var_os("NOTES").map_or(notes, PathBuf::from);
    let job = || {
        pair()
            .env("VIRTUAL_CONNECTX_LINK", network)
            .env("GENEVER_DOORBELL", doorbell)
            .env("NOTES", &notes)
    };
    let attempt = |refused: Option<i64>| {
        job().run(|rank| {
            if let Some(step) = refused.filter(|_| rank.me == 1) {
                set("VIRTUAL_CONNECTX_REFUSE", &format!("any:{step}"));
            }
            drop(Net::new(rank, NetTable::V12));
            let (live, first) = (count("live"), count("steps") + 1);
            let outcome = Listening::new(rank, Table::LATEST).connect().and_then(|group| {
                group.expect_faults();
                Contexts::create(&group, Shape::SMALL).map(drop)
            });
            if refused.is_none() && rank.me == 1 {
                std::fs::write(&notes, format!("{first} {}", count("steps"))).unwrap();
            }
            let failed = rank.all_gather(&[outcome.is_err().into()]);
            let warnings = log::take_warnings().join("\n");
            let is_clear = warnings.contains("mlx5_virtual0 port 1")
                && ["a bad parameter (status 0x3, syndrome 0x5eed)", "Cannot allocate memory"]
                    .iter()
                    .any(|cause| warnings.contains(cause));
            assert!(is_clear || outcome.is_ok(), "step {refused:?}: {warnings}");
            // The watcher's question can fail a group that the other rank has finished with.
            assert!(
                failed[0] == failed[1] || warnings.contains("QUERY_QP"),
                "step {refused:?}: {failed:?}"
            );
            // For a register that it is refused, a rank silently takes the one that lives with its device.
            let shared = i64::from(outcome.is_ok() && warnings.is_empty() && count("refused") > 0);
            wait_until("the objects to go", || count("live") <= live + shared);
            assert_eq!(count("violations"), 0);
        })
    };
    attempt(None);
    let steps = std::fs::read_to_string(&notes).unwrap();
    let (first, last) = steps
        .split_once(' ')
        .map(|(a, b)| (a.parse().unwrap(), b.parse::<i64>().unwrap()))
        .unwrap();
    // The probe's two queue pairs and the set's four take five commands each.
    assert!(last - first > 30, "there are only the steps {steps}");
    (first..=last).for_each(|step| attempt(Some(step)));
    std::fs::remove_file(notes).unwrap();
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn each_refused_step_on_infiniband_is_named_and_leaks_nothing() {
    refuse_each_step("infiniband", "gpu");
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn each_refused_step_on_roce_is_named_and_leaks_nothing() {
    refuse_each_step("roce", "cpu");
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn both_ends_of_a_refused_net_connection_name_the_other() {
    // The sender's queue pair is the first.
    Job::new(1)
        .once()
        .env("GENEVER_LINK", "verbs")
        .env("VIRTUAL_CONNECTX_REFUSE", "ibv_create_qp:2")
        .run(|rank| {
            let net = Net::new(rank, NetTable::V12);
            let (mut handle, listener) = net.listen(0).unwrap();
            wait_until("accept to fail", || {
                assert!(net.connect(&mut handle).unwrap().is_none());
                // SAFETY: the listener is open, and the outputs are valid.
                unsafe {
                    (net.slots.accept)(listener, &mut null_mut(), &mut null_mut())
                        != Status::SUCCESS
                }
            });
            log::expect_warning(&["accepting a connection from 127.0.0.1: ", "ibv_create_qp"]);
            wait_until("connect to fail", || net.connect(&mut handle).is_err());
            log::expect_warning(&["connecting to 127.0.0.1:", "the peer reports", "ibv_create_qp"]);
            // SAFETY: the listener is open.
            ok(unsafe { (net.slots.close_listen)(listener) });
        });
}

#[test]
#[ignore = "needs the virtual ConnectX and the emulated GPU: run ci/test-mlx5"]
fn on_a_gpu_a_refused_window_names_its_segments() {
    // Connecting takes fewer registrations than these.
    const ACCEPTED: usize = 8;
    let job = pair().env("VIRTUAL_CONNECTX_REFUSE", format!("ibv_reg_mr_iova2:{}+", ACCEPTED + 1));
    job.run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        for (segments, pointer_type, cause) in [
            (&[Some(Segment::Gpu); 3][..], PTR_CUDA, "has 3 segments"),
            (&[Some(Segment::HostWithoutCpu)], PTR_HOST, "access for the CPU"),
        ] {
            let is_refused = |_| group.register(Memory::over(segments, pointer_type)).is_err();
            assert!((0..=ACCEPTED).any(is_refused));
            log::expect_warning(&[cause, "GENEVER_LINK=verbs"]);
        }
    });
}

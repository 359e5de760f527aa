//! What one rank's card or GPU cannot do makes all ranks step down, with one warning.

use genever_harness::tables::{Group, Kind, Rank, log};

use crate::support::{connect_between_hosts, count, handler_of, pair, set};

/// Rank 1 has `variables`. The probe waits half of the timeout for a doorbell that is never heard.
fn with_a_flaw(link: &str, variables: &[(&str, &str)], scenario: impl Fn(&Rank, Option<Group>)) {
    pair().env("GENEVER_LINK", link).env("GENEVER_TIMEOUT", "6").run(|rank| {
        variables.iter().filter(|_| rank.me == 1).for_each(|(name, value)| set(name, value));
        scenario(rank, connect_between_hosts(rank).ok());
    });
}

#[track_caller]
fn expect_one_warning(parts: &[&str]) {
    let warnings = log::take_warnings();
    let fits = |warning: &String| parts.iter().all(|part| warning.contains(part));
    assert!(
        warnings.len() == 1 && fits(&warnings[0]),
        "not one warning with {parts:?}: {warnings:#?}"
    );
}

/// Requires a working group, and returns its `nic_handler` and whether the card executes its rings.
fn try_out(rank: &Rank, group: Option<Group>) -> (u32, bool) {
    let (group, before) = (group.expect("the group has not connected"), count("wqes"));
    // The harness would look for the traffic under the link's name, which is `auto`.
    group.expect_faults();
    (handler_of(rank, &group), count("wqes") > before)
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn auto_takes_mlx5_between_hosts_and_verbs_on_other_nics() {
    with_a_flaw("auto", &[], |rank, group| assert_eq!(try_out(rank, group), (10, true)));
    pair().env("GENEVER_LINK", "auto").env("VIRTUAL_CONNECTX_WITHOUT", "mlx5").run(|rank| {
        assert_eq!(try_out(rank, connect_between_hosts(rank).ok()), (2, false));
        assert!(count("requests") > 0);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_doorbell_that_is_not_heard_gives_way_to_the_cpu() {
    with_a_flaw("mlx5", &[("VIRTUAL_CONNECTX_DEAF", "2")], |rank, group| {
        expect_one_warning(&[
            "uses mlx5 with the cpu doorbell",
            "gpu doorbell does not work",
            "missed its doorbell",
        ]);
        assert_eq!(try_out(rank, group), (1, true));
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn the_record_is_kept_if_the_card_does_not_do_without() {
    // The first two queue pairs are those of the probe with a record.
    with_a_flaw("mlx5", &[("VIRTUAL_CONNECTX_REFUSE", "CREATE_QP:3")], |rank, group| {
        expect_one_warning(&[
            "uses mlx5 with the gpu doorbell and",
            "without a record does not work",
            "CREATE_QP",
        ]);
        assert_eq!(try_out(rank, group), (2, true));
    });
}

/// Flaws that rule the link out, each with its cause.
const FLAWS: [((&str, &str), &str); 7] = [
    (("VIRTUAL_CONNECTX_WITHOUT", "mlx5"), "rank 1 is not a ConnectX"),
    (("VIRTUAL_CONNECTX_WITHOUT", "devx"), "DEVX needs"),
    (("VIRTUAL_CONNECTX_WITHOUT", "atomics"), "no 64-bit atomics"),
    (("VIRTUAL_CONNECTX_WITHOUT", "host-endian-atomics"), "the host's byte order"),
    (
        ("VIRTUAL_CONNECTX_REFUSE", "CREATE_QP:1+:0xf:0xbeef"),
        "refused CREATE_QP: it has no resources left",
    ),
    (("VIRTUAL_CONNECTX_WITHOUT", "wait"), "the probe's WAIT to rank 1 failed"),
    (("GENEVER_ADDS", "owner"), "GENEVER_ADDS=owner"),
];

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn auto_steps_down_to_verbs_and_a_named_link_fails() {
    for (variable, cause) in FLAWS {
        with_a_flaw("auto", &[variable], |rank, group| {
            expect_one_warning(&["uses verbs", cause]);
            assert_eq!(try_out(rank, group), (2, false));
        });
        with_a_flaw("mlx5", &[variable], |_, group| {
            assert!(group.is_none());
            expect_one_warning(&["GENEVER_LINK=mlx5, but", cause]);
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn ports_that_cannot_meet_leave_tcp() {
    with_a_flaw("auto", &[("VIRTUAL_CONNECTX_LINK", "roce")], |rank, group| {
        expect_one_warning(&[
            "uses TCP between hosts",
            "mlx5 with the cpu doorbell does not work",
            "RDMA does not work",
            "uses Ethernet",
        ]);
        assert_eq!(try_out(rank, group), (2, false));
    });
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn ranks_must_agree_on_the_doorbell() {
    with_a_flaw("mlx5", &[("GENEVER_DOORBELL", "cpu")], |_, group| {
        assert!(group.is_none());
        expect_one_warning(&["GENEVER_DOORBELL is", "auto on rank 0", "cpu on rank 1"]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX and the emulated GPU: run ci/test-mlx5"]
fn on_a_gpu_the_cpu_rings_if_kernels_cannot() {
    let by_the_cpu = "uses mlx5 with the cpu doorbell and rings in GPU memory";
    let in_host_memory = "uses mlx5 with the cpu doorbell and rings in host memory";
    for (variable, parts) in [
        (("EMULATED_CUDA_REGISTERS", "refused"), [by_the_cpu, "PeerMappingOverride"]),
        // Only a store by the kernel itself can find this out.
        (("EMULATED_CUDA_REGISTERS", "lost"), [by_the_cpu, "missed its doorbell"]),
        // The first umem of each rung holds its rings.
        (
            ("VIRTUAL_CONNECTX_REFUSE", "mlx5dv_devx_umem_reg:1,mlx5dv_devx_umem_reg:2"),
            [in_host_memory, "cannot reach rings in GPU memory"],
        ),
    ] {
        pair().env("GENEVER_TIMEOUT", "6").run(|rank| {
            assert_eq!(rank.kinds()[0], Kind::Gpu, "this needs HARNESS_MEMORY=emulated-gpu");
            if rank.me == 1 {
                set(variable.0, variable.1);
            }
            let group = connect_between_hosts(rank).ok();
            expect_one_warning(&parts);
            assert_eq!(try_out(rank, group), (1, true));
        });
    }
}

#[test]
#[ignore = "needs the virtual ConnectX and the emulated GPU: run ci/test-mlx5"]
fn on_a_gpu_that_the_card_cannot_reach_verbs_stages() {
    let flaw = [("VIRTUAL_CONNECTX_WITHOUT", "dma-buf,peermem")];
    with_a_flaw("auto", &flaw, |rank, group| {
        assert_eq!(rank.kinds()[0], Kind::Gpu, "this needs HARNESS_MEMORY=emulated-gpu");
        expect_one_warning(&[
            "uses verbs",
            "nvidia-peermem",
            "cpu doorbell does not work: the same cause",
        ]);
        assert_eq!(try_out(rank, group), (2, false));
        if rank.me == 1 {
            // Once for all three windows.
            expect_one_warning(&["a window is staged through host memory", "nvidia-peermem"]);
        }
        assert!(count("requests") > 0);
        assert!(rank.me == 0 || count("gpu_bytes") == 0);
    });
    with_a_flaw("mlx5", &flaw, |_, group| {
        assert!(group.is_none());
        expect_one_warning(&["GENEVER_LINK=mlx5, but", "nvidia-peermem"]);
    });
}

#[test]
#[ignore = "needs the virtual ConnectX and the emulated GPU: run ci/test-mlx5"]
fn on_a_gpu_that_takes_no_atomics_the_owners_add() {
    with_a_flaw("verbs", &[("VIRTUAL_CONNECTX_WITHOUT", "gpu-atomics")], |rank, group| {
        assert_eq!(rank.kinds()[0], Kind::Gpu, "this needs HARNESS_MEMORY=emulated-gpu");
        assert_eq!(try_out(rank, group), (2, false));
        log::expect_warning(&["signals are added by their owners", "remote operation error"]);
    });
}

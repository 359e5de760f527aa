//! These also run on a libibverbs so old that GID types come from sysfs.

use super::traced;
use crate::support::*;

/// Connects `device` to one with the usual table, whose routable RoCE v2 entry is 3.
fn assert_chooses(device: &str, index: u8, address: &str) {
    let trace = traced(|| assert_carries_data(&nic(device, ""), &nic("roce", "")));
    let ours =
        format!("{device} RTR dlid=0 sl=0 global=1 sgid_index={index} dgid=::ffff:10.0.0.1 ");
    let theirs = format!("roce RTR dlid=0 sl=0 global=1 sgid_index=3 dgid=::ffff:{address} ");
    assert_mentions(trace, &[&ours, &theirs]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn the_routable_v2_entry_is_chosen_over_v1_and_link_local_ones() {
    assert_chooses("roce", 3, "10.0.0.1");
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_table_may_have_gaps_and_differ_from_the_peers() {
    assert_chooses("gids_gaps", 9, "10.0.0.2");
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_table_may_start_at_index_12() {
    assert_chooses("gids_from_12", 15, "10.0.0.3");
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_table_may_have_unreadable_entries() {
    assert_chooses("gids_unreadable", 7, "10.0.0.4");
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_port_with_only_link_local_gids_is_left_out() {
    let reason = left_out("gids_link_local port 1", "");
    assert_mentions(reason, &["no usable GID", "1: fe80::1 v2", "NCCL_IB_GID_INDEX"]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn gids_that_cannot_meet_are_named() {
    let usual = nic("roce", "");
    let error = refusal(&nic("gids_gaps", "NCCL_IB_GID_INDEX=6"), &usual);
    assert_mentions(error, &["RoCE v1", "RoCE v2", "NCCL_IB_GID_INDEX"]);
    let error = refusal(&nic("gids_ipv6", ""), &usual);
    assert_mentions(error, &["fd00::5", "10.0.0.1", "NCCL_IB_ADDR_FAMILY"]);
}

use genever_rdma::*;
use zerocopy::IntoBytes;

use super::traced;
use crate::support::*;

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn infiniband_within_a_subnet_needs_no_global_route_header() {
    let trace = traced(|| assert_carries_data(&nic("ib", ""), &nic("ib", "")));
    assert_mentions(trace, &["ib RTR dlid=11 sl=0 global=0"]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_port_that_requires_a_global_route_header_sends_and_gets_one() {
    let trace = traced(|| assert_carries_data(&nic("ib_grh", ""), &nic("ib", "")));
    let ours = "ib_grh RTR dlid=11 sl=0 global=1 sgid_index=0 dgid=fe80::11";
    assert_mentions(trace, &[ours, "ib RTR dlid=12 sl=0 global=1 sgid_index=0 dgid=fe80::12"]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn another_infiniband_subnet_is_reached_by_its_floating_lid() {
    let trace = traced(|| assert_carries_data(&nic("ib", ""), &nic("ib_far", "")));
    assert_mentions(
        trace,
        &["ib RTR dlid=49153 sl=0 global=1 sgid_index=0 dgid=fec0:0:c001:2::13"],
    );
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn infiniband_meeting_ethernet_is_named() {
    let error = refusal(&nic("ib", ""), &nic("roce", ""));
    assert_mentions(error, &["ib port 1", "InfiniBand", "roce port 1", "Ethernet", "NCCL_IB_HCA"]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn a_failed_transition_gives_step_port_gids_and_setting() {
    let usual = nic("roce", "");
    let error = refusal(&nic("gids_gaps", "NCCL_IB_PKEY=4"), &usual);
    let path = ["gids_gaps port 1", "10.0.0.2", "10.0.0.1"];
    assert_mentions(&error, &path);
    assert_mentions(&error, &["RESET to INIT", "NCCL_IB_PKEY"]);
    let error = refusal(&usual, &nic("refuses_rts", ""));
    assert_mentions(error, &["RTR to RTS", "refuses_rts port 1", "10.0.0.9", "NCCL_IB_TIMEOUT"]);
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn settings_reach_the_queue_pairs_and_the_dialers_class_rules() {
    let tuned = "NCCL_IB_PKEY=2 NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=5 NCCL_IB_SL=3 NCCL_IB_TC=106 \
                 NCCL_IB_QPS_PER_CONNECTION=4";
    let traffic_class = settings(tuned).traffic_class(Traffic::Net, -1).unwrap();
    let options = ConnectOptions { traffic_class, ..ConnectOptions::default() };
    let trace = traced(|| {
        let ends = exchange(&nic("roce", tuned), &nic("gids_gaps", ""), options);
        finish::<Sender, Receiver>(ends.unwrap());
    });
    for line in [
        "roce INIT pkey=2",
        "roce RTS timeout=22 retries=5",
        "roce RTR dlid=0 sl=3 global=1 sgid_index=3 dgid=::ffff:10.0.0.2 tc=106",
        "gids_gaps RTR dlid=0 sl=3 global=1 sgid_index=9 dgid=::ffff:10.0.0.1 tc=106",
    ] {
        assert_eq!(trace.matches(line).count(), 4, "{line} in {trace}");
    }
}

#[test]
#[ignore = "needs the stand-in libibverbs: run ci/test-rdma"]
fn damage_to_any_byte_of_an_address_ends_in_a_connection_or_an_error() {
    let nic = nic("roce", "");
    let options = ConnectOptions::default();
    let (mut connected, mut failed) = (0, 0);
    for index in 0..size_of::<Address>() {
        let mut dialer = Handshake::<Sender>::dial(&nic, options).unwrap();
        let mut address = dialer.address().clone();
        address.as_mut_bytes()[index] ^= 0xa5;
        let outcome = Handshake::<Receiver>::answer(&nic, options, &address).and_then(|mut end| {
            dialer.meet(end.address())?;
            wait(|| dialer.poll().and_then(|_| end.poll()).transpose())
        });
        *(if outcome.is_ok() { &mut connected } else { &mut failed }) += 1;
    }
    assert!(connected > 0 && failed >= 16, "{connected} connected and {failed} failed");
}

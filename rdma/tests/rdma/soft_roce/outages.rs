use std::io::Read;

use genever_rdma::*;

use super::{Network, nics};
use crate::support::*;

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_link_that_goes_down_in_mid_transfer_fails_every_end_by_port() {
    const LEN: usize = 4 << 20;
    let network = Network::new();
    let (a, b) = nics("");
    let (from, to) = (Memory::relaxed(&a, &vec![1; LEN]), Memory::relaxed(&b, &vec![0; LEN]));
    let (mut active, mut passive): (OneSided, OneSided) = connect(&a, &b);
    let (mut left, mut right): (RdmaStream, RdmaStream) = connect(&a, &b);
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    let receive = receiver.receive(&[to.buffer(0, 8, 0)]).unwrap().unwrap();
    // Two gigabytes: far more than can cross before the link goes.
    for _ in 0..500 {
        active.write((&from.region, 0), (&to.region.remote(), 0), LEN).unwrap().unwrap();
    }
    active.flush().unwrap();
    wait(|| (to.word(0) != 0).then_some(()));
    assert!(active.poll().unwrap() < 500);

    // The other end of a veth pair loses its carrier.
    network.ip("link set roce0 down");
    let (near, far) = (["rxe0 port 1", "down"], ["rxe1 port 1", "down"]);
    assert_mentions(wait(|| a.fault()), &near);
    assert_mentions(wait(|| active.poll().err()), &near);
    assert_mentions(wait(|| ready(left.read(&mut [0])).err()), &near);
    assert_mentions(wait(|| sender.send(from.buffer(0, 8, 1)).err()), &near);
    assert_mentions(wait(|| passive.poll().err()), &far);
    assert_mentions(wait(|| receiver.test(receive).err()), &far);
    assert_mentions(refusal(&a, &b), &near);

    // The ports recover, but not even a connection that slept through the outage does.
    drop((active, network));
    wait(|| (a.fault().is_none() && b.fault().is_none()).then_some(()));
    assert_mentions(right.read(&mut [0]).unwrap_err(), &far);
    assert_carries_data(&a, &b);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn ends_that_only_wait_notice_a_break_beyond_their_own_ports() {
    let network = Network::new();
    let (a, b) = nics("NCCL_IB_TIMEOUT=15 NCCL_IB_RETRY_CNT=3");
    let (from, to) = (Memory::relaxed(&a, &[1; 8]), Memory::relaxed(&b, &[0; 8]));
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    let receive = receiver.receive(&[to.buffer(0, 8, 0)]).unwrap().unwrap();
    network.drop_packets_from_rxe0();
    let both = ["rxe0 port 1", "rxe1 port 1", "its link is down"];
    assert_mentions(wait(|| receiver.test(receive).err()), &both);
    assert_mentions(wait(|| sender.send(from.buffer(0, 8, 1)).err()), &both);
    assert!(a.fault().is_none() && b.fault().is_none());
}

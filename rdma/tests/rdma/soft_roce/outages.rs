use std::io::Read;

use genever_rdma::*;

use super::{Network, nics};
use crate::support::*;

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_link_that_stays_down_fails_the_ends_that_need_it_and_is_named() {
    const LEN: usize = 4 << 20;
    let network = Network::new();
    let (a, b) = nics("NCCL_IB_TIMEOUT=17 NCCL_IB_RETRY_CNT=3");
    let (from, to) = (Memory::relaxed(&a, &vec![1; LEN]), Memory::relaxed(&b, &vec![0; LEN]));
    let (mut active, _passive): (OneSided, OneSided) = connect(&a, &b);
    let (mut left, _right): (RdmaStream, RdmaStream) = connect(&a, &b);
    let (mut idle, _idle_peer): (OneSided, OneSided) = connect(&a, &b);
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    let receive = receiver.receive(&[to.buffer(0, 8, 0)]).unwrap().unwrap();
    // Two gigabytes: far more than can cross before the link goes.
    for _ in 0..500 {
        active.write((&from.region, 0), (&to.region.remote(), 0), LEN).unwrap().unwrap();
    }
    active.flush().unwrap();
    wait(|| (to.word(0) != 0).then_some(()));
    assert!(active.poll().unwrap() < 500);

    network.unplug(0);
    assert_mentions(wait(|| a.fault()), &["rxe0 port 1: the port is down"]);
    let near = ["rxe0 port 1: the port went down, and is still down", "rxe1 port 1"];
    assert_mentions(wait(|| active.poll().err()), &near);
    assert_mentions(wait(|| ready(left.read(&mut [0])).err()), &near);
    assert_mentions(wait(|| sender.send(from.buffer(0, 8, 1)).err()), &near);
    assert_mentions(wait(|| receiver.test(receive).err()), &["rxe0 port 1", "its link is down"]);
    assert_mentions(refusal(&a, &b), &["rxe0 port 1: the port is down"]);
    assert_eq!(idle.poll().unwrap(), 0);

    // A connection that has failed stays so, and one that had nothing to send goes on.
    drop(network);
    wait(|| a.fault().is_none().then_some(()));
    assert_mentions(active.poll().unwrap_err(), &near);
    idle.write((&from.region, 0), (&to.region.remote(), 0), 8).unwrap().unwrap();
    idle.flush().unwrap();
    wait(|| (idle.poll().unwrap() == 1).then_some(()));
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

/// The kernel's responder counts the packets, and the target's memory shows which it has executed.
#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_halted_end_tells_to_the_byte_what_has_landed() {
    const LEN: usize = 100_008;
    const WRITES: usize = 160;
    let _network = Network::new();
    let (a, b) = nics("");
    let mut cuts_within_a_write = 0;
    for round in 0..8 {
        let (from, to) =
            (Memory::strict(&a, &vec![1; LEN]), Memory::strict(&b, &vec![0; 8 + WRITES * LEN]));
        let (mut active, passive): (OneSided, OneSided) = connect(&a, &b);
        let remote = to.region.remote();
        for write in 0..WRITES {
            active
                .write((&from.region, 0), (&remote, (8 + write * LEN) as u64), LEN)
                .unwrap()
                .unwrap();
            active.read_back((&remote, 0)).unwrap().unwrap();
            active.fetch_add((&remote, 0), 1).unwrap().unwrap();
        }
        active.flush().unwrap();
        wait(|| (to.word(0) > round).then_some(()));
        let landed = active.landed(passive.halt().unwrap()).unwrap();
        let (whole, next) = (landed.ticket as usize / 3, landed.ticket % 3);
        let bytes = whole * LEN + if next == 0 { landed.bytes as usize } else { LEN };
        assert_eq!(to.word(0), whole as u64, "{landed:?}");
        assert_eq!(
            to.bytes()[8..].iter().position(|&byte| byte == 0).unwrap_or(WRITES * LEN),
            bytes,
            "{landed:?}"
        );
        cuts_within_a_write += usize::from(landed.bytes > 0);
    }
    assert!(cuts_within_a_write > 0);
}

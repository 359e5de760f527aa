//! A rank's only path connects, but drops long packets.

use std::time::{Duration, Instant};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{
    Contexts, Group, Kind, Net, NetTable, Rank, Table, Wqe, log, wait_until,
};

use crate::fabric::{join, new_job, on_a_fabric};

const LENGTH: usize = 100_000;
const TIMEOUT: Duration = Duration::from_secs(6);
/// What a busy machine may add to the timeout.
const SLACK: Duration = Duration::from_secs(5);

fn with_wrong_mtu(scenario: impl Fn(&Rank)) {
    on_a_fabric(new_job(2).env("GENEVER_TIMEOUT", format!("{TIMEOUT:?}")), |rank| {
        let [wire] = join(rank, [0]);
        wire.outgrow_switch();
        rank.barrier();
        scenario(rank);
        log::take_warnings();
    });
}

fn expect_advice(start: Instant) {
    assert!(start.elapsed() < TIMEOUT + SLACK, "it took {:?}", start.elapsed());
    log::expect_warning(&["connects but carries no data", "MTU"]);
}

#[test]
fn a_message_fails_and_suggests_the_mtu() {
    with_wrong_mtu(|rank| {
        let net = Net::new(rank, NetTable::V12);
        net.expect_faults();
        let ((sender, receiver), start) = (net.ring(), Instant::now());
        let end = if rank.me == 0 { &sender } else { &receiver };
        let buffer = end.buffer(Kind::Heap, &[0; LENGTH]);
        let request = if rank.me == 0 { end.send(&buffer, 0) } else { end.receive(&buffer) };
        assert_eq!(request.wait(), Err(Status::REMOTE_ERROR));
        if rank.me == 0 {
            expect_advice(start);
        }
        rank.barrier();
    });
}

/// Rank 0 posts one transfer, and every rank must hear of the MTU.
fn a_transfer_fails(is_get: bool) {
    with_wrong_mtu(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let (contexts, window) = (Contexts::small(&group), group.window(LENGTH));
        let (gin, start) = (contexts.gin(0), Instant::now());
        if rank.me == 0 {
            let transfer = if is_get { Wqe::read } else { Wqe::write };
            let posted =
                gin.queue(1).post(&[transfer(window.local(0), window.remote(1, 0), LENGTH)]);
            assert!(gin.queue(1).completion(posted.start).is_err());
        }
        wait_until("queryLastError", || contexts.has_error());
        expect_advice(start);
        rank.barrier();
    });
}

#[test]
fn a_put_fails_and_suggests_the_mtu() {
    a_transfer_fails(false);
}

#[test]
fn a_get_fails_and_suggests_the_mtu() {
    a_transfer_fails(true);
}

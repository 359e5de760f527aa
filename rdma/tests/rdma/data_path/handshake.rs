use std::time::{Duration, Instant};

use genever_rdma::*;
use zerocopy::{FromZeros, IntoBytes};

use super::nics;
use crate::support::*;

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_rank_connects_to_itself() {
    let (nic, _) = nics("");
    assert_carries_data(&nic, &nic);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_slow_dialer_costs_no_retransmission() {
    // With this timeout, one lost packet would stall the handshake for more than two hours.
    let (a, b) = nics("NCCL_IB_TIMEOUT=31");
    let mut dialer = Handshake::<RdmaStream>::dial(&a, ConnectOptions::default()).unwrap();
    let mut listener =
        Handshake::<RdmaStream>::answer(&b, ConnectOptions::default(), dialer.address()).unwrap();
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(200) {
        assert!(listener.poll().unwrap().is_none() && dialer.poll().unwrap().is_none());
    }
    dialer.meet(listener.address()).unwrap();
    finish((dialer, listener));
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn ends_of_different_kinds_are_refused() {
    let (a, b) = nics("");
    let error = exchange::<Sender, RdmaStream>(&a, &b, ConnectOptions::default()).err().unwrap();
    assert_mentions(error, &[&a.to_string(), &b.to_string(), "Sender", "Pipe"]);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_bad_reply_is_the_cause_that_later_calls_repeat() {
    let (a, b) = nics("");
    let mut dialer = Handshake::<RdmaStream>::dial(&a, ConnectOptions::default()).unwrap();
    let good =
        Handshake::<RdmaStream>::answer(&b, ConnectOptions::default(), dialer.address()).unwrap();
    let first = dialer.meet(&Address::new_zeroed()).unwrap_err().to_string();
    assert_mentions(&first, &[&a.to_string(), "damaged"]);
    assert_eq!(dialer.meet(good.address()).unwrap_err().to_string(), first);
    assert_eq!(dialer.poll().err().unwrap().to_string(), first);

    let mut garbled = dialer.address().clone();
    garbled.as_mut_bytes()[16..].fill(0xff);
    let error =
        Handshake::<RdmaStream>::answer(&b, ConnectOptions::default(), &garbled).err().unwrap();
    assert!(matches!(error, Error::Incompatible { .. }), "{error}");
}

use genever_rdma::*;

use super::nics;
use crate::support::*;

const EMPTY: Buffer = Buffer { address: 0, len: 0, tag: 0, region: None };

fn send(sender: &mut Sender, message: Buffer<'_>) -> RequestId {
    wait(|| sender.send(message).unwrap())
}

fn sent(sender: &mut Sender, request: RequestId) -> usize {
    wait(|| sender.test(request).unwrap())
}

fn received(receiver: &mut Receiver, request: RequestId) -> Vec<usize> {
    wait(|| receiver.test(request).unwrap().map(<[usize]>::to_vec))
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn messages_of_every_size_arrive_on_any_number_of_queue_pairs() {
    const ROOM: usize = 600_000;
    for queue_pairs in [1, 3] {
        // The listener follows the dialer's setting.
        let (a, b) = (nics(&format!("NCCL_IB_QPS_PER_CONNECTION={queue_pairs}")).0, nics("").1);
        let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
        for len in [0, 1, 8191, 8192, 8193, 65_536, 65_537, 196_608, 500_001] {
            let data = noise(len, len as u64);
            let (from, to) = (Memory::relaxed(&a, &data), Memory::relaxed(&b, &vec![0; ROOM]));
            let receive = receiver.receive(&[to.buffer(5, ROOM - 5, 9)]).unwrap().unwrap();
            let request = send(&mut sender, from.buffer(0, len, 9));
            assert_eq!(received(&mut receiver, receive), [len]);
            let expected = [&[0; 5], &data[..], &vec![0; ROOM - 5 - len]].concat();
            assert!(to.bytes() == expected, "{len} bytes on {queue_pairs} queue pairs");
            assert_eq!(sent(&mut sender, request), len);
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn tags_pick_buffers_within_a_group_and_groups_fill_in_order() {
    let (a, b) = nics("");
    let (from, to) = (Memory::relaxed(&a, b"abcdefgh"), Memory::relaxed(&b, b"............"));
    let (mut receiver, mut sender): (Receiver, Sender) = connect(&b, &a);
    assert_eq!(sender.send(from.buffer(0, 1, 7)).unwrap(), None, "nothing is posted");

    let group = [to.buffer(0, 4, 7), EMPTY, to.buffer(4, 4, 3)];
    let first = receiver.receive(&group).unwrap().unwrap();
    let second = receiver.receive(&[to.buffer(8, 4, 3)]).unwrap().unwrap();
    let request = send(&mut sender, from.buffer(0, 2, 3));
    assert_eq!(sent(&mut sender, request), 2);
    assert_eq!(sender.send(from.buffer(5, 3, 3)).unwrap(), None, "the first group is not full");
    assert_eq!(receiver.test(first).unwrap(), None);
    for message in [from.buffer(2, 3, 7), EMPTY, from.buffer(5, 3, 3)] {
        send(&mut sender, message);
    }
    assert_eq!(received(&mut receiver, second), [3]);
    assert_eq!(received(&mut receiver, first), [3, 0, 2]);
    assert_eq!(to.bytes(), b"cde.ab..fgh.");
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn thirty_two_groups_of_eight_may_be_outstanding() {
    const LEN: usize = 8200;
    let (a, b) = nics("");
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    for round in 0..2 {
        let data = noise(256 * LEN, round);
        let (from, to) = (Memory::relaxed(&a, &data), Memory::relaxed(&b, &vec![0; 256 * LEN]));
        let receives: Vec<_> = (0..32)
            .map(|group| {
                let buffers: [_; 8] =
                    std::array::from_fn(|tag| to.buffer((group * 8 + tag) * LEN, LEN, tag as i32));
                receiver.receive(&buffers).unwrap().unwrap()
            })
            .collect();
        assert_eq!(receiver.receive(&[EMPTY]).unwrap(), None);
        let sends: Vec<_> = (0..256)
            .map(|index| index ^ 7)
            .map(|index| send(&mut sender, from.buffer(index * LEN, LEN, index as i32 % 8)))
            .collect();
        for request in sends.into_iter().rev() {
            assert!(request.0 < MAX_REQUESTS);
            assert_eq!(sent(&mut sender, request), LEN);
        }
        for request in receives.into_iter().rev() {
            assert_eq!(received(&mut receiver, request), [LEN; 8]);
        }
        assert!(to.bytes() == data);
    }
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn misuse_is_an_error_and_moves_nothing() {
    let (a, b) = nics("");
    let (from, to) = (Memory::relaxed(&a, &[1; 64]), Memory::relaxed(&b, &[0; 64]));
    let (mut sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    receiver.receive(&[to.buffer(0, 32, 0)]).unwrap().unwrap();
    let too_long = wait(|| sender.send(from.buffer(0, 33, 0)).err());
    assert_mentions(too_long, &["33 bytes", "receive buffer of 32 bytes"]);
    assert_mentions(sender.send(from.buffer(60, 8, 0)).unwrap_err(), &["overrun"]);
    assert_mentions(sender.send(Buffer { len: 1, ..EMPTY }).unwrap_err(), &["no region"]);
    assert_mentions(receiver.receive(&[EMPTY; 9]).unwrap_err(), &["not 9"]);
    for id in [1, 40, usize::MAX] {
        assert_mentions(sender.test(RequestId(id)).unwrap_err(), &["not outstanding"]);
        assert_mentions(receiver.test(RequestId(id)).unwrap_err(), &["not outstanding"]);
    }
    assert_eq!(to.bytes(), [0; 64]);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn flushes_complete_without_the_sender() {
    let (a, b) = nics("");
    let memory = Memory::relaxed(&b, &[5; 64]);
    let (sender, mut receiver): (Sender, Receiver) = connect(&a, &b);
    drop(sender);
    assert_eq!(receiver.flush(&[EMPTY]).unwrap(), None);
    for _ in 0..3 {
        let flush = |_| receiver.flush(&[memory.buffer(63, 1, 0), EMPTY]).unwrap().unwrap();
        for request in (0..32).map(flush).collect::<Vec<_>>() {
            assert_eq!(received(&mut receiver, request), []);
        }
    }
}

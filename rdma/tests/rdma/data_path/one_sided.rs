use genever_rdma::*;

use super::nics;
use crate::support::*;

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn writes_and_reads_move_exactly_the_bytes_named() {
    let (a, b) = nics("");
    let data = noise(300_000, 1);
    let (source, back) = (Memory::strict(&a, &data), Memory::strict(&a, &vec![0; 300_000]));
    let target = Memory::strict(&b, &vec![0; 300_000]);
    let remote = target.region.remote();
    let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);

    assert_eq!(end.write((&source.region, 3), (&remote, 101), 200_001).unwrap(), Some(1));
    assert_eq!(end.write_inline(&data[..28], (&remote, 299_972)).unwrap(), Some(2));
    assert_eq!(end.write((&source.region, 300_000), (&remote, 300_000), 0).unwrap(), Some(3));
    assert_eq!(end.write_inline(&[], (&remote, 0)).unwrap(), Some(4));
    assert_eq!(end.read((&back.region, 0), (&remote, 0), 300_000).unwrap(), Some(5));
    assert_eq!(end.poll().unwrap(), 0, "nothing goes before the flush");
    complete(&mut end, Some(5));

    let mut expected = vec![0; 300_000];
    expected[101..200_102].copy_from_slice(&data[3..200_004]);
    expected[299_972..].copy_from_slice(&data[..28]);
    assert!(target.bytes() == expected && back.bytes() == expected);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_full_queue_pushes_back_and_loses_nothing() {
    let (a, b) = nics("");
    let counter = Memory::strict(&a, &[0; 8]);
    let remote = counter.region.remote();
    // The listener starts operations as well as the dialer does.
    let (_peer, mut end): (OneSided, OneSided) = connect(&a, &b);
    let mut refusals = 0;
    for value in 1..=1500 {
        let ticket = wait(|| {
            end.fetch_add((&remote, 0), value).unwrap().or_else(|| {
                refusals += 1;
                end.flush().unwrap();
                assert!(end.poll().unwrap() < value);
                None
            })
        });
        assert_eq!(ticket, value);
    }
    complete(&mut end, Some(1500));
    assert!(refusals > 0);
    assert_eq!(counter.word(0), 1500 * 1501 / 2);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn an_add_never_overtakes_earlier_writes() {
    let (a, b) = nics("");
    for ordering in [MemoryOrdering::Strict, MemoryOrdering::Relaxed] {
        let target = Memory::relaxed(&b, &[0; 20_000]);
        let signal = Memory::new(&b, &[0; 8], ordering);
        let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);
        for round in 1..=10 {
            let data = noise(20_000, round);
            let source = Memory::relaxed(&a, &data);
            end.write((&source.region, 0), (&target.region.remote(), 0), 20_000).unwrap();
            let ticket = end.fetch_add((&signal.region.remote(), 0), 1).unwrap();
            end.flush().unwrap();
            wait(|| (signal.word(0) == round).then_some(()));
            assert!(target.bytes() == data, "{ordering:?} signal, round {round}");
            complete(&mut end, ticket);
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn an_add_never_overtakes_an_earlier_read() {
    let (a, b) = nics("");
    let (copy, word) = (Memory::strict(&a, &[0; 8]), Memory::strict(&b, &7u64.to_ne_bytes()));
    let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);
    end.read((&copy.region, 0), (&word.region.remote(), 0), 8).unwrap();
    let ticket = end.fetch_add((&word.region.remote(), 0), 1 << 40).unwrap();
    complete(&mut end, ticket);
    assert_eq!((copy.word(0), word.word(0)), (7, 7 + (1 << 40)));
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn impossible_operations_are_refused_and_harm_nothing() {
    let (a, b) = nics("");
    let (here, there) = (Memory::strict(&a, &[1; 64]), Memory::strict(&b, &[0; 64]));
    let (local, remote) = (&here.region, &there.region.remote());
    let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);
    for (outcome, problem) in [
        (end.write((local, 1), (remote, 0), 64), "overrun a local region of 64 bytes"),
        (end.read((local, 0), (remote, u64::MAX), 8), "overrun a remote region of 64 bytes"),
        (end.write((&there.region, 0), (remote, 0), 8), "was registered with"),
        (end.write_inline(&[0; 29], (remote, 0)), "29 bytes exceeds 28"),
        (end.fetch_add((remote, 4), 1), "not aligned"),
    ] {
        assert_mentions(outcome.unwrap_err(), &[&a.to_string(), problem]);
    }
    assert_eq!(end.write((local, 0), (remote, 0), 64).unwrap(), Some(1));
    complete(&mut end, Some(1));
    assert_eq!(there.bytes(), [1; 64]);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_stale_key_fails_the_connection_for_good() {
    let (a, b) = nics("");
    let (mut end, _peer): (OneSided, OneSided) = connect(&a, &b);
    let stale = Memory::strict(&b, &[0; 64]).region.remote();
    end.write_inline(b"late", (&stale, 0)).unwrap();
    end.flush().unwrap();
    let first = wait(|| end.poll().err()).to_string();
    assert_mentions(&first, &[&a.to_string(), &b.to_string(), "deregistered"]);
    assert_eq!(end.write_inline(b"more", (&stale, 0)).unwrap_err().to_string(), first);
    assert_eq!(end.poll().unwrap_err().to_string(), first);
}

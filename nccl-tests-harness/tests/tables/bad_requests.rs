//! A bad WQE changes nothing, fails its queue and says why.

use std::sync::atomic::Ordering::Acquire;

use genever_harness::tables::{
    Contexts, Gin, Group, Job, Kind, Place, Rank, Table, Window, Wqe, linger, log, pattern,
};

use crate::support::exercise;

// `MLX5_CQE_SYNDROME_*`, from rdma-core's mlx5dv.h.
const LOCAL_LENGTH: u8 = 0x01;
const LOCAL_OPERATION: u8 = 0x02;
const LOCAL_PROTECTION: u8 = 0x04;
const FLUSHED: u8 = 0x05;
const REMOTE_INVALID_REQUEST: u8 = 0x12;
const REMOTE_ACCESS: u8 = 0x13;

const LENGTH: usize = 4000;

/// A WQE, its syndrome, and a value that the log must hold.
type Case = (Wqe, u8, String);

/// What bad WQEs are made of. Both places are the start of a window of [`LENGTH`] bytes.
#[derive(Clone, Copy)]
struct Parts {
    local: Place,
    remote: Place,
    sink: Place,
}

fn at(place: Place, offset: impl TryInto<u64>) -> Place {
    Place { offset: offset.try_into().ok().unwrap(), ..place }
}

/// Rank 0 posts `case` to `peer` between good WQEs. Those before it count, and those after it do not.
fn is_refused(rank: &Rank, contexts: &Contexts, peer: usize, window: &Window, case: &Case) {
    let (gin, before) = (contexts.gin(0), window.read(0, window.length()));
    rank.barrier();
    if rank.me == 0 {
        post_and_see_it_fail(gin, peer, window, case);
        assert!(contexts.has_error());
        let queue = format!("queue {:#x}", gin.queue(peer).number());
        log::expect_warning(&["rank 0", &format!("peer {peer}"), &queue, "WQE 1", &case.2]);
    }
    rank.barrier();
    window.expect(0, &before);
    assert_eq!(gin.signal(0).load(Acquire), u64::from(rank.me == peer), "{case:?}");
    assert_eq!(
        [gin.signal(1), gin.counter(0)].map(|value| value.load(Acquire)),
        [0; 2],
        "{case:?}"
    );
}

fn post_and_see_it_fail(gin: Gin, peer: usize, window: &Window, (wqe, syndrome, _): &Case) {
    let (queue, late_signal) = (gin.queue(peer), gin.signal_add(peer, 1, 1));
    let late_put = Wqe::inline(b"too late", window.remote(peer, 0));
    queue.post(&[gin.signal_add(peer, 0, 1), *wqe, late_put, late_signal]);
    let counting = gin.count(peer, 3, 0);
    let outcomes = [0, 1, 2, 3].map(|index| queue.completion(index));
    assert_eq!(outcomes, [Ok(()), Err(*syndrome), Err(FLUSHED), Err(FLUSHED)], "{wqe:x?}");
    assert!(gin.companion(peer).completion(counting.end - 1).is_err());
    assert_eq!(queue.completion(queue.post(&[late_signal]).start), Err(FLUSHED));
}

/// Tries each case on fresh queues, to another rank and to the rank itself. The group survives.
fn all_are_refused(cases: impl Fn(&Rank, &Group, Parts) -> Vec<Case>) {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        let window = group.window(LENGTH);
        window.write(0, &pattern(&[rank.me], LENGTH));
        let bystander = Contexts::small(&group);
        for peer in [1, 0] {
            let (local, remote) = (window.local(0), window.remote(peer, 0));
            for case in cases(rank, &group, Parts { local, remote, sink: bystander.gin(0).sink() })
            {
                is_refused(rank, &Contexts::small(&group), peer, &window, &case);
            }
        }
        assert!(!bystander.has_error());
        exercise(rank, &group, 0);
    });
}

/// Each operation with `key` on each side.
fn with_key(key: u32, Parts { local, remote, sink }: Parts) -> Vec<Case> {
    let bad = Place { key, offset: 0 };
    let cases = [
        (Wqe::write(local, bad, 100), REMOTE_ACCESS),
        (Wqe::write(bad, remote, 100), LOCAL_PROTECTION),
        (Wqe::read(local, bad, 100), REMOTE_ACCESS),
        (Wqe::read(bad, remote, 100), LOCAL_PROTECTION),
        (Wqe::inline(b"value", bad), REMOTE_ACCESS),
        (Wqe::add(bad, 1, sink), REMOTE_ACCESS),
        (Wqe::add(remote, 1, bad), LOCAL_PROTECTION),
        (Wqe::dump(bad), LOCAL_PROTECTION),
    ];
    cases.map(|(wqe, syndrome)| (wqe, syndrome, format!("key {key:#x}"))).into()
}

#[test]
fn an_unknown_key_is_refused() {
    all_are_refused(|_, _, parts| [0, 0x7654_3210].map(|key| with_key(key, parts)).concat());
}

#[test]
fn a_key_dies_with_its_window() {
    // The contexts of each case register memory again, which may take the dead window's place.
    all_are_refused(|_, group, parts| with_key(group.window(LENGTH).local(0).key, parts));
}

#[test]
fn a_key_of_another_communicator_is_refused() {
    Job::new(2).run(|rank| {
        let [ours, theirs] = [(); 2].map(|()| Group::connect(rank, Table::LATEST));
        ours.expect_faults();
        let (window, foreign) = (ours.window(LENGTH), theirs.window(LENGTH));
        window.write(0, &pattern(&[rank.me], LENGTH));
        let sink = Contexts::small(&ours).gin(0).sink();
        let parts = Parts { local: window.local(0), remote: window.remote(1, 0), sink };
        for case in with_key(foreign.remote(1, 0).key, parts) {
            is_refused(rank, &Contexts::small(&ours), 1, &window, &case);
        }
        foreign.expect(0, &[0; LENGTH]);
    });
}

#[test]
fn a_range_beyond_the_window_is_refused() {
    all_are_refused(|_, _, Parts { local, remote, sink }| {
        let mut cases = Vec::new();
        for offset in [LENGTH as u64 - 99, 1 << 32, u64::MAX - 7] {
            let (bad_local, bad_remote) = (at(local, offset), at(remote, offset));
            let mut add = |wqe, syndrome| cases.push((wqe, syndrome, format!("offset {offset}")));
            add(Wqe::write(local, bad_remote, 100), REMOTE_ACCESS);
            add(Wqe::write(bad_local, remote, 100), LOCAL_PROTECTION);
            add(Wqe::read(local, bad_remote, 100), REMOTE_ACCESS);
            add(Wqe::read(bad_local, remote, 100), LOCAL_PROTECTION);
        }
        cases.extend([
            (Wqe::inline(b"value", at(remote, LENGTH - 4)), REMOTE_ACCESS, "5 bytes".to_owned()),
            (Wqe::add(at(remote, LENGTH), 1, sink), REMOTE_ACCESS, format!("offset {LENGTH}")),
        ]);
        cases
    });
}

#[test]
fn an_unaligned_signal_is_refused() {
    all_are_refused(|_, _, Parts { remote, sink, .. }| {
        let case = |offset| {
            (
                Wqe::add(at(remote, offset), 1, sink),
                REMOTE_INVALID_REQUEST,
                format!("offset {offset}"),
            )
        };
        [1, 4, 15].map(case).into()
    });
}

#[test]
fn a_malformed_request_is_refused() {
    all_are_refused(|_, _, Parts { local, remote, sink }| {
        let spoilt = |mut wqe: Wqe, spoil: &dyn Fn(&mut Wqe), text: &str| {
            spoil(&mut wqe);
            (wqe, LOCAL_OPERATION, text.to_owned())
        };
        let (put, add) = (Wqe::write(local, remote, 100), Wqe::add(remote, 1, sink));
        let too_long = (1 << 30) + 1;
        vec![
            // A send, a write with an immediate, and masked atomics of 16 bytes and without their masks.
            spoilt(put, &|wqe| wqe.opcode = 0x0a, "opcode 0x0a"),
            spoilt(put, &|wqe| wqe.opcode = 0x09, "opcode 0x09"),
            spoilt(add, &|wqe| (wqe.opcode, wqe.modifier) = (0x15, 0x0a), "modifier 10"),
            spoilt(add, &|wqe| (wqe.opcode, wqe.modifier) = (0x14, 0x09), "4 segments, not 5"),
            spoilt(put, &|wqe| wqe.modifier = 1, "modifier 1"),
            spoilt(put, &|wqe| wqe.segments = 2, "2 segments"),
            spoilt(add, &|wqe| wqe.segments = 5, "5 segments"),
            (Wqe::wait(0xabcdef, 0), LOCAL_OPERATION, "0xabcdef".to_owned()),
            (Wqe::write(local, remote, 0), LOCAL_LENGTH, "length 0".to_owned()),
            (Wqe::read(local, remote, too_long), LOCAL_LENGTH, format!("length {too_long}")),
        ]
    });
}

#[test]
fn the_bounds_are_those_of_the_peers_window() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::V11);
        group.expect_faults();
        let contexts = Contexts::small(&group);
        let window = group.window(if rank.me == 0 { 1 << 20 } else { 600_000 });
        window.write(0, &pattern(&[rank.me], window.length()));
        let put = Wqe::write(window.local(0), window.remote(1, 0), 600_001);
        is_refused(rank, &contexts, 1, &window, &(put, REMOTE_ACCESS, "600001 bytes".to_owned()));
    });
}

/// Only the window's owner can detect this fault, so its refusal must travel back to the sender.
fn put_to_a_window_that_its_owner_has_deregistered(rank: &Rank, group: &Group, length: usize) {
    group.expect_faults();
    let (contexts, window) = (Contexts::small(group), group.window(length));
    let gone = group.window_in(Kind::Heap, length);
    let put = Wqe::write(window.local(0), gone.remote(1, 0), length);
    // Dropping a window takes one barrier, which the other rank has to match.
    let kept = (rank.me == 0).then_some(gone).inspect(|_| rank.barrier());
    is_refused(rank, &contexts, 1, &window, &(put, REMOTE_ACCESS, "key".to_owned()));
    if kept.is_none() {
        rank.barrier();
    }
    // The owner may log a warning too.
    linger();
    log::take_warnings();
}

#[test]
fn a_window_that_only_its_owner_has_deregistered_is_refused() {
    Job::new(2).run(|rank| {
        for length in [100, 600_000] {
            let group = Group::connect(rank, Table::LATEST);
            put_to_a_window_that_its_owner_has_deregistered(rank, &group, length);
        }
    });
}

/// All queues to a peer share a connection, and nothing on it may be applied after a refusal.
#[test]
fn a_refusal_by_the_owner_fails_later_queues_to_it_with_the_cause() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        put_to_a_window_that_its_owner_has_deregistered(rank, &group, 100);
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, 5));
        let (queue, before) = (contexts.gin(0).queue(rank.next()), window.read(0, 5));
        rank.barrier();
        queue.post(&[Wqe::inline(b"value", window.remote(rank.next(), 0))]);
        if rank.me == 0 {
            assert_eq!(queue.completion(0), Err(REMOTE_ACCESS));
            log::expect_warning(&["rank 0", "peer 1", "deregistered"]);
        } else {
            queue.flush();
        }
        rank.barrier();
        window.expect(0, if rank.me == 0 { b"value" } else { &before });
    });
}

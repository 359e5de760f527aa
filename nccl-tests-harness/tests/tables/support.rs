//! What several scenarios share.

use std::sync::atomic::Ordering::Acquire;

use genever_harness::tables::{
    Contexts, End, Gin, Group, Job, Kind, Rank, Request, Table, Window, Wqe, pattern,
};

/// Lengths on both sides of the points where a link changes its ways: a word, a vector, a page, the
/// 256 KiB staging block and the 512 KiB from which transfers are striped.
pub const AWKWARD_LENGTHS: [usize; 18] = {
    const K: usize = 1 << 10;
    [
        1,
        3,
        8,
        15,
        17,
        63,
        4 * K - 1,
        4 * K + 1,
        64 * K + 5,
        256 * K - 33,
        256 * K - 1,
        256 * K,
        256 * K + 1,
        512 * K - 1,
        512 * K,
        512 * K + 1,
        768 * K + 7,
        2048 * K + 13,
    ]
};

/// Runs `scenario` on the latest table, with one context.
pub fn with_gin(ranks: usize, scenario: impl Fn(&Rank, &Group, Gin)) {
    Job::new(ranks).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        scenario(rank, &group, contexts.gin(0));
        contexts.gin(0).flush();
    });
}

/// Each pair of a source's and a target's kind of memory.
pub fn kind_pairs(rank: &Rank) -> impl Iterator<Item = (Kind, Kind)> {
    let kinds = rank.kinds();
    kinds.iter().flat_map(|&source| kinds.iter().map(move |&target| (source, target)))
}

/// Every rank puts a block to every rank, itself included, with signal 0 and counter 0. The window
/// needs room for two blocks for each rank. Leaves both values at 0.
pub fn all_to_all(rank: &Rank, gin: Gin, window: &Window, seed: usize) {
    let block = window.length() / (2 * rank.count);
    let inbox = |sender| (rank.count + sender) * block;
    for peer in 0..rank.count {
        window.write(peer * block, &pattern(&[seed, rank.me, peer], block));
        let put =
            Wqe::write(window.local(peer * block), window.remote(peer, inbox(rank.me)), block);
        let posted = gin.queue(peer).post(&[put, gin.signal_add(peer, 0, 1)]);
        gin.count(peer, posted.end - 1, 0);
    }
    let expected = rank.count as u64;
    gin.wait_signal(0, expected);
    for peer in 0..rank.count {
        window.expect(inbox(peer), &pattern(&[seed, peer, rank.me], block));
    }
    gin.wait_counter(0, expected);
    gin.flush();
    assert_eq!([gin.signal(0), gin.counter(0)].map(|value| value.swap(0, Acquire)), [expected; 2]);
    rank.barrier();
}

/// Proves that a group works, with contexts and a window of its own.
pub fn exercise(rank: &Rank, group: &Group, seed: usize) {
    let contexts = Contexts::small(group);
    all_to_all(rank, contexts.gin(0), &group.window(20_000), seed);
}

/// Passes one message of `length` bytes around a ring of net connections, into a longer buffer.
pub fn pass_message(rank: &Rank, (sender, receiver): &(End, End), kind: Kind, length: usize) {
    let outgoing = sender.buffer(kind, &pattern(&[rank.me, length], length));
    let incoming = receiver.buffer(kind, &vec![0; length + 100]);
    let receive = receiver.receive(&incoming);
    assert_eq!(Request::wait_all([receive, sender.send(&outgoing, 0)]), [[length]; 2]);
    if length > 0 {
        receiver.flush(&incoming, length);
    }
    incoming.expect(0, &[pattern(&[rank.previous(), length], length), vec![0; 100]].concat());
    rank.barrier();
}

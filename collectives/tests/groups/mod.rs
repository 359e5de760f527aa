//! Groups of requests: many short calls, reductions to a root, sends and receives.

use genever_collectives::{Call, Collective, Datatype, Request, Transfer};
use genever_transport::{LinkChoice, MemoryKind, Settings};
use zerocopy::IntoBytes;

use crate::support::{Rank, job, job_on_hosts};
use crate::{LINKS, settings};

/// Fills the first buffer with `count` elements, of which number `i` is `value(i)`. Returns where both buffers start.
fn fill(rank: &Rank, count: usize, value: impl Fn(usize) -> usize) -> [u64; 2] {
    let words: Vec<_> = (0..count).map(|index| value(index) as u32).collect();
    rank.buffers[0].write(0, words.as_bytes()).unwrap();
    rank.buffers.each_ref().map(|buffer| buffer.address())
}

/// The kernel's flags repeat after 1,024 rounds, when the first call's still lie in its last lines.
#[test]
fn short_calls_are_right_when_their_flags_come_round_again() {
    const LONG: usize = 500;
    for link in LINKS {
        // This leaves the short calls a single channel.
        job(2, &settings(link, 512 << 10), |rank| {
            let mine = rank.index + 1;
            let sum = |[input, output]: [u64; 2], first: usize, count| {
                let at = 4 * first as u64;
                Request::Collective(Call::new(
                    Collective::AllReduce,
                    input + at,
                    output + at,
                    count,
                    Datatype::U32,
                ))
            };
            let buffers = fill(rank, 1023, |index| mine * index);
            rank.run_group(&[sum(buffers, 0, LONG)]);
            rank.run_group(&Vec::from_iter((0..1023).map(|index| sum(buffers, index, 1))));
            assert_eq!(rank.words(1023), Vec::from_iter((0..1023).map(|index| 3 * index)));

            fill(rank, LONG, |_| mine);
            std::thread::sleep(std::time::Duration::from_millis(100 * rank.index as u64));
            rank.run_group(&[sum(buffers, 0, LONG)]);
            assert_eq!(rank.words(LONG), [3; LONG]);
        });
    }
}

#[test]
fn a_reduction_reaches_any_root_and_no_other_rank() {
    let work = |rank: &mut Rank| {
        for (root, count) in [(0, 3), (1, 20_001), (4, 20_001)] {
            let mine = rank.index + 1;
            let [input, output] = fill(rank, count, |index| mine * index + root);
            let before = rank.words(count);
            let call = Call {
                root,
                ..Call::new(Collective::AllReduce, input, output, count, Datatype::U32)
            };
            rank.run_group(&[Request::Reduce(call)]);
            let sums = (0..count).map(|index| (15 * index + 5 * root) as u32).collect();
            assert!(
                rank.words(count) == if rank.index == root { sums } else { before },
                "root {root}"
            );
        }
    };
    job(5, &settings(LinkChoice::Local, 256 << 10), work);
    for hosts in ["abcde", "abbcb"] {
        job_on_hosts(hosts, &settings(LinkChoice::Tcp, 256 << 10), work);
    }
}

/// Each rank sends each peer that it can 30 messages, which together outgrow the slots and the kernel's argument.
#[test]
fn messages_between_pairs_arrive_in_their_order() {
    const LENGTHS: [usize; 6] = [1, 0, 3_001, 17, 9_000, 4];
    let each: usize = 5 * LENGTHS.iter().sum::<usize>();
    let work = |rank: &mut Rank| {
        let me = rank.index;
        let peers: Vec<_> = (0..4).filter(|&peer| rank.communicator.can_transfer(peer)).collect();
        let [input, output] = fill(rank, 4 * each, |index| 1_000_000 * me + index);
        let mut requests = Vec::new();
        for (kind, buffer) in [(Request::Receive as fn(_) -> _, output), (Request::Send, input)] {
            for &peer in &peers {
                let mut at = buffer + (4 * peer * each) as u64;
                for bytes in LENGTHS.repeat(5).into_iter().map(|length| 4 * length) {
                    requests.push(kind(Transfer::new(at, bytes, peer)));
                    at += bytes as u64;
                }
            }
        }
        rank.run_group(&requests);
        let received = rank.words(4 * each);
        for &peer in &peers {
            let expected = (0..each).map(|index| (1_000_000 * peer + me * each + index) as u32);
            assert!(
                received[peer * each..][..each].iter().copied().eq(expected),
                "from rank {peer}"
            );
        }
        (rank.buffers[0].kind() == MemoryKind::Gpu).then_some(peers.len()).ok_or(peers.len())
    };
    // Between hosts, only the ranks of one rail have queues to each other. Without a GPU none can send.
    let expect = |counts: Vec<Result<usize, usize>>, peers| {
        assert!(counts.iter().all(|&count| count == Ok(peers) || count == Err(0)), "{counts:?}");
    };
    for (link, owner_adds) in [(LINKS[0], false), (LINKS[0], true), (LINKS[1], false)] {
        expect(job(4, &Settings { owner_adds, ..settings(link, 1 << 20) }, work), 4);
    }
    expect(job_on_hosts("aabb", &settings(LinkChoice::Tcp, 1 << 20), work), 3);
}

#[test]
fn a_bad_group_is_refused_whole() {
    job(2, &settings(LinkChoice::Local, 1 << 20), |rank| {
        let [input, output] = fill(rank, 1, |_| 1);
        let good = Call::new(Collective::AllReduce, input, output, 1, Datatype::U32);
        let lone_send =
            if rank.communicator.can_transfer(0) { "must pair up" } else { "that takes GPUs" };
        for (bad, complaint) in [
            (Request::Send(Transfer::new(input, 4, 2)), "send: peer 2 is not one of 2 ranks"),
            (Request::Receive(Transfer::new(0, 4, 0)), "receive: the buffer is a null pointer"),
            (Request::Send(Transfer::new(input, 4, rank.index)), lone_send),
            (
                Request::Reduce(Call { collective: Collective::AllGather, ..good }),
                "must be an all-reduce",
            ),
        ] {
            let requests = [Request::Collective(good), bad];
            // SAFETY: the group is refused before it touches anything.
            let error =
                unsafe { rank.communicator.enqueue_group(&requests, &[Default::default()]) };
            assert!(
                error.as_ref().is_err_and(|error| error.to_string().contains(complaint)),
                "{error:?}"
            );
        }
        assert_eq!(rank.words(1), [0]);
        rank.run_group(&[Request::Collective(good)]);
        assert_eq!(rank.words(1), [2]);
    });
}

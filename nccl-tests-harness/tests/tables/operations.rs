//! Each thing that NCCL's device code emits, and the order that it relies on.

use std::sync::atomic::Ordering::{Acquire, Release};

use genever_harness::tables::{Wqe, linger, pattern, wait_until};

use crate::support::{AWKWARD_LENGTHS, kind_pairs, with_gin};

/// Each length with offsets for both ends, aligned alike and differently.
fn awkward_transfers() -> impl Iterator<Item = (usize, (usize, usize))> {
    let offsets = [(0, 0), (1, 0), (0, 7), (13, 13), (16, 8)].into_iter().cycle();
    [0].into_iter().chain(AWKWARD_LENGTHS).chain(AWKWARD_LENGTHS).zip(offsets)
}

const ROOM: usize = AWKWARD_LENGTHS[AWKWARD_LENGTHS.len() - 1] + 64;

/// `bytes` at `offset`, with the zeros around them that a transfer must leave.
fn framed(offset: usize, bytes: &[u8]) -> Vec<u8> {
    [&vec![0; offset], bytes, &[0; 32]].concat()
}

#[test]
fn a_signal_publishes_a_put_of_any_length_and_alignment() {
    with_gin(2, |rank, group, gin| {
        let (peer, mut signals) = (rank.next(), 0);
        for (source, target) in kind_pairs(rank) {
            let (source, target) = (group.window_in(source, ROOM), group.window_in(target, ROOM));
            source.write(0, &pattern(&[rank.me], ROOM));
            let theirs = pattern(&[peer], ROOM);
            for (length, (from, to)) in awkward_transfers() {
                let mut wqes =
                    Wqe::transfer(Wqe::write, source.local(from), target.remote(peer, to), length);
                wqes.push(gin.signal_add(peer, 0, 1));
                gin.queue(peer).post(&wqes);
                signals += 1;
                gin.wait_signal(0, signals);
                target.expect(0, &framed(to, &theirs[from..][..length]));
                target.write(to, &vec![0; length]);
                rank.barrier();
            }
        }
    });
}

#[test]
fn a_flush_publishes_a_get_of_any_length_and_alignment() {
    with_gin(2, |rank, group, gin| {
        let (peer, queue) = (rank.next(), gin.queue(rank.next()));
        for (source, target) in kind_pairs(rank) {
            let (source, target) = (group.window_in(source, ROOM), group.window_in(target, ROOM));
            source.write(0, &pattern(&[rank.me], ROOM));
            rank.barrier();
            let theirs = pattern(&[peer], ROOM);
            for (length, (from, to)) in awkward_transfers() {
                let remote = source.remote(peer, from);
                queue.post(&Wqe::transfer(Wqe::read, target.local(to), remote, length));
                queue.flush();
                gin.queue(rank.me).post(&[Wqe::dump(gin.sink())]);
                gin.flush();
                target.expect(0, &framed(to, &theirs[from..][..length]));
                target.write(to, &vec![0; length]);
            }
        }
    });
}

#[test]
fn inline_values_of_each_size_land_at_any_offset() {
    with_gin(2, |rank, group, gin| {
        for (round, &kind) in (1..).zip(rank.kinds()) {
            let (window, peer, mut expected) =
                (group.window_in(kind, 2048), rank.next(), [0; 2048]);
            for (index, length) in (1..=8).cycle().take(64).enumerate() {
                let offset = 24 * index + index / 8;
                let value = |sender| pattern(&[sender, index], length);
                gin.queue(peer).post(&[Wqe::inline(&value(rank.me), window.remote(peer, offset))]);
                expected[offset..][..length].copy_from_slice(&value(peer));
            }
            gin.queue(peer).post(&[gin.signal_add(peer, 0, 1)]);
            gin.wait_signal(0, round);
            window.expect(0, &expected);
        }
    });
}

#[test]
fn signals_add_all_64_bits_and_can_be_reset() {
    with_gin(2, |rank, _, gin| {
        let (peer, addends) = (rank.next(), [0xffff_ffff, 1, 0x0102_0304_0506_0708, u64::MAX, 0]);
        for round in 1..=2 {
            gin.queue(peer).post(&addends.map(|addend| gin.signal_add(peer, 3, addend)));
            gin.queue(peer).post(&[gin.signal_add(peer, 7, 1)]);
            gin.wait_signal(7, round);
            let signals: [u64; 8] = std::array::from_fn(|id| gin.signal(id).load(Acquire));
            assert_eq!(signals, [0, 0, 0, 0x0102_0305_0506_0707, 0, 0, 0, round]);
            gin.signal(3).store(0, Release);
            rank.barrier();
        }
    });
}

#[test]
fn adds_from_all_ranks_to_one_address_are_not_lost() {
    with_gin(3, |rank, group, gin| {
        for &kind in rank.kinds() {
            let (window, rounds) = (group.window_in(kind, 64), rank.scaled(4000) as u64);
            for _ in 0..rounds {
                let add = Wqe::add(window.remote(0, 56), 1 << (20 * rank.me), gin.sink());
                gin.queue(0).post(&[add]);
            }
            gin.flush();
            rank.barrier();
            let sum = if rank.me == 0 { rounds * (1 + (1 << 20) + (1 << 40)) } else { 0 };
            window.expect(0, &framed(56, &sum.to_ne_bytes())[..64]);
        }
    });
}

#[test]
fn a_signal_by_address_publishes_a_put_to_another_window() {
    with_gin(2, |rank, group, gin| {
        const LENGTH: usize = 600_000;
        for (data, flags) in kind_pairs(rank) {
            let (data, flags) = (group.window_in(data, 2 * LENGTH), group.window_in(flags, 16));
            let peer = rank.next();
            data.write(0, &pattern(&[rank.me], LENGTH));
            let theirs = pattern(&[peer], LENGTH);
            gin.queue(peer).post(&[
                Wqe::write(data.local(0), data.remote(peer, LENGTH), LENGTH),
                Wqe::add(flags.remote(peer, 8), 9, gin.sink()),
            ]);
            wait_until("the signal", || flags.word(8) == 9);
            data.expect(LENGTH, &theirs);
        }
    });
}

#[test]
fn a_counter_waits_for_its_put() {
    with_gin(2, |rank, group, gin| {
        const LENGTH: usize = 700_000;
        let (window, peer) = (group.window(2 * LENGTH), rank.next());
        window.write(0, &pattern(&[rank.me], LENGTH));
        let put = Wqe::write(window.local(0), window.remote(peer, LENGTH), LENGTH);
        let staged = gin.queue(peer).stage(&[put]);
        gin.count(peer, staged.start, 2);
        linger();
        assert_eq!(gin.counter(2).load(Acquire), 0, "the put has not even been announced");
        assert_eq!(gin.queue(peer).poll(staged.start), None);

        gin.queue(peer).ring(staged.end);
        gin.wait_counter(2, 1);
        // A counter says that the source may be reused.
        window.write(0, &vec![0; LENGTH]);
        gin.barrier(0, 1);
        window.expect(LENGTH, &pattern(&[peer], LENGTH));
        let counters: [u64; 8] = std::array::from_fn(|id| gin.counter(id).load(Acquire));
        assert_eq!(counters, [0, 0, 1, 0, 0, 0, 0, 0]);
    });
}

#[test]
fn barriers_publish_the_puts_of_every_rank() {
    with_gin(4, |rank, group, gin| {
        let window = group.window(8 * rank.count);
        for round in 1..=rank.scaled(100) as u64 {
            for peer in 0..rank.count {
                let place = window.remote(peer, 8 * rank.me);
                gin.queue(peer).post(&[Wqe::inline(&round.to_ne_bytes(), place)]);
            }
            gin.barrier(0, 2 * round - 1);
            window.expect(0, &round.to_ne_bytes().repeat(rank.count));
            gin.barrier(0, 2 * round);
        }
    });
}

#[test]
fn overlapping_puts_keep_their_order() {
    with_gin(2, |rank, group, gin| {
        const SPAN: usize = 1 << 20;
        for (round, (source, target)) in (1..).zip(kind_pairs(rank)) {
            let (source, target) = (group.window_in(source, SPAN), group.window_in(target, SPAN));
            let (peer, mut random) = (rank.next(), fastrand::Rng::with_seed(round));
            source.write(0, &pattern(&[rank.me], SPAN));
            let (theirs, mut expected) = (pattern(&[peer], SPAN), vec![0; SPAN]);
            for _ in 0..rank.scaled(200) {
                // Lengths that travel in different ways, all over one byte in the middle.
                let length = random.choice([8, 100, 5000, 300_000, 600_000]).unwrap();
                let from = random.usize(..=SPAN - length);
                let to = (SPAN / 2).saturating_sub(random.usize(..length)).min(SPAN - length);
                let wqe = match length {
                    8 => Wqe::inline(&source.read(from, 8), target.remote(peer, to)),
                    _ => Wqe::write(source.local(from), target.remote(peer, to), length),
                };
                gin.queue(peer).post(&[wqe]);
                expected[to..][..length].copy_from_slice(&theirs[from..][..length]);
            }
            gin.barrier(0, round);
            target.expect(0, &expected);
        }
    });
}

#[test]
fn a_get_sees_the_put_before_it() {
    with_gin(2, |rank, group, gin| {
        for length in [8, 5000, 600_000] {
            let (window, peer) = (group.window(3 * length), rank.next());
            window.write(0, &pattern(&[rank.me], length));
            let remote = window.remote(peer, length);
            gin.queue(peer).post(&[
                Wqe::write(window.local(0), remote, length),
                Wqe::read(window.local(2 * length), remote, length),
                Wqe::dump(gin.sink()),
            ]);
            gin.flush();
            window.expect(2 * length, &pattern(&[rank.me], length));
        }
    });
}

/// Needs over 2 GiB of memory.
#[test]
fn gibibyte_put_is_split_and_arrives_whole() {
    with_gin(2, |rank, group, gin| {
        const TILE: usize = (1 << 20) + 1;
        const LENGTH: usize = 1024 * TILE;
        let window = group.window(LENGTH);
        let mut tile = pattern(&[], TILE);
        let mut each_tile = |action: &dyn Fn(usize, &[u8])| {
            for offset in (0..LENGTH).step_by(TILE) {
                tile[..8].copy_from_slice(&(offset as u64).to_ne_bytes());
                action(offset, &tile);
            }
        };
        if rank.me == 0 {
            each_tile(&|offset, tile| window.write(offset, tile));
            let pieces = Wqe::transfer(Wqe::write, window.local(0), window.remote(1, 0), LENGTH);
            gin.queue(1).post(&[pieces[0], pieces[1], gin.signal_add(1, 0, 1)]);
        } else {
            gin.wait_signal(0, 1);
            each_tile(&|offset, tile| window.expect(offset, tile));
        }
    });
}

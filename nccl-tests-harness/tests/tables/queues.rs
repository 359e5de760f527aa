//! The rings themselves: sharing, wrapping, depths and numbers of contexts.

use std::sync::atomic::Ordering::Acquire;

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{Contexts, Group, Job, Shape, Table, Wqe, log, pattern};

use crate::support::{all_to_all, exercise, with_gin};

#[test]
fn a_lone_rank_has_a_queue_to_itself() {
    with_gin(1, |rank, group, gin| {
        for &kind in rank.kinds() {
            for block in [1, 70_001, 600_001] {
                let window = group.window_in(kind, 2 * block);
                all_to_all(rank, gin, &window, block);
                window.write(0, &vec![0; block]);
                gin.queue(0).post(&[Wqe::read(window.local(0), window.remote(0, block), block)]);
                gin.flush();
                window.expect(0, &pattern(&[block, 0, 0], block));
            }
        }
    });
}

#[test]
fn many_threads_share_one_queue() {
    const THREADS: usize = 6;
    const PIECE: usize = 40;
    for table in [Table::V11, Table::LATEST] {
        Job::new(2).run(|rank| {
            let group = Group::connect(rank, table);
            let contexts = Contexts::small(&group);
            let (gin, peer, rounds) = (contexts.gin(0), rank.next(), rank.scaled(400));
            let half = THREADS * rounds * PIECE;
            let window = group.window(2 * half);
            window.write(0, &pattern(&[rank.me], half));
            let put = |at| Wqe::write(window.local(at), window.remote(peer, half + at), PIECE);
            let puts: Vec<_> = (0..half).step_by(PIECE).map(put).collect();
            std::thread::scope(|scope| {
                for (thread, puts) in puts.chunks(rounds).enumerate() {
                    scope.spawn(move || {
                        for &put in puts {
                            let posted =
                                gin.queue(peer).post(&[put, gin.signal_add(peer, thread, 1)]);
                            gin.count(peer, posted.end - 1, thread);
                        }
                    });
                }
            });
            for thread in 0..THREADS {
                gin.wait_signal(thread, rounds as u64);
                gin.wait_counter(thread, rounds as u64);
            }
            window.expect(half, &pattern(&[peer], half));
            gin.flush();
            rank.barrier();
            for value in (0..THREADS).flat_map(|id| [gin.signal(id), gin.counter(id)]) {
                assert_eq!(value.load(Acquire), rounds as u64);
            }
        });
    }
}

/// The index in a WQE, in a CQE and in the doorbell record has 16 bits; that in a WAIT has more.
#[test]
fn indices_wrap_at_16_bits() {
    with_gin(2, |rank, _, gin| {
        const BATCHES: u64 = 1100;
        let (peer, mut batch) = (rank.next(), [Wqe::nop(); 61]);
        batch[60] = gin.signal_add(peer, 0, 1);
        for _ in 0..BATCHES {
            let posted = gin.queue(peer).post(&batch);
            gin.count(peer, posted.end - 1, 0);
        }
        gin.wait_counter(0, BATCHES);
        gin.barrier(1, 1);
        assert_eq!([gin.signal(0), gin.counter(0)].map(|it| it.load(Acquire)), [BATCHES; 2]);
    });
}

#[test]
fn a_ring_of_any_depth_can_be_filled_at_one_doorbell() {
    Job::new(2).run(|rank| {
        let (group, peer) = (Group::connect(rank, Table::LATEST), rank.next());
        for asked in [0, 1, 16, 100, 1024, 32_768] {
            let contexts =
                Contexts::create(&group, Shape { depth: asked, ..Shape::SMALL }).unwrap();
            let (gin, queue) = (contexts.gin(0), contexts.gin(0).queue(peer));
            let depth = queue.depth();
            assert!(
                depth.is_power_of_two() && depth >= if asked == 0 { 128 } else { asked as u64 }
            );
            let mut ring = vec![Wqe::nop(); depth as usize];
            ring.iter_mut().rev().step_by(depth as usize / 8).for_each(|wqe| {
                *wqe = gin.signal_add(peer, 0, 1);
            });
            for _ in 0..3 {
                queue.post(&ring);
            }
            gin.barrier(1, 1);
            assert_eq!(gin.signal(0).load(Acquire), 3 * 8, "at depth {depth}");
            gin.flush();
        }
    });
}

#[test]
fn each_context_has_signals_and_counters_of_its_own() {
    Job::new(2).run(|rank| {
        let (group, peer) = (Group::connect(rank, Table::LATEST), rank.next());
        let sets =
            [24, 5].map(|contexts| Contexts::create(&group, Shape { contexts, ..Shape::SMALL }));
        let sets = sets.map(Result::unwrap);
        let all = || (1..).zip(sets.iter().flat_map(|set| (0..set.count()).map(|it| set.gin(it))));
        for (number, gin) in all() {
            let posted = gin.queue(peer).post(&[gin.signal_add(peer, 7, number)]);
            for _ in 0..number {
                gin.count(peer, posted.start, 0);
            }
        }
        all().for_each(|(number, gin)| gin.wait_counter(0, number));
        rank.barrier();
        for (number, gin) in all() {
            gin.wait_signal(7, number);
            let values = [gin.signal(0), gin.signal(7), gin.counter(0), gin.counter(7)];
            assert_eq!(values.map(|value| value.load(Acquire)), [0, number, number, 0]);
        }
    });
}

#[test]
fn contexts_need_neither_signals_nor_counters() {
    Job::new(2).run(|rank| {
        let (group, peer) = (Group::connect(rank, Table::LATEST), rank.next());
        let shape = Shape { signals: 0, counters: 0, ..Shape::SMALL };
        let (contexts, window) = (Contexts::create(&group, shape).unwrap(), group.window(8));
        let gin = contexts.gin(0);
        gin.queue(peer).post(&[Wqe::add(window.remote(peer, 0), 11, gin.sink())]);
        gin.flush();
        rank.barrier();
        assert_eq!(window.word(0), 11);
    });
}

#[test]
fn impossible_shapes_are_refused_with_the_value() {
    Job::new(2).run(|rank| {
        let (group, small) = (Group::connect(rank, Table::LATEST), Shape::SMALL);
        for (shape, what, value) in [
            (Shape { contexts: 0, ..small }, "contexts", 0),
            (Shape { contexts: -2, ..small }, "contexts", -2),
            (Shape { contexts: i32::MAX, ..small }, "contexts", i32::MAX),
            (Shape { signals: -1, ..small }, "signals", -1),
            (Shape { counters: i32::MAX, ..small }, "counters", i32::MAX),
            (Shape { depth: 65_536, ..small }, "depth", 65_536),
        ] {
            assert_eq!(Contexts::create(&group, shape).err(), Some(Status::INVALID_USAGE));
            log::expect_warning(&[what, &value.to_string()]);
        }
        exercise(rank, &group, 0);
    });
}

#[test]
fn communicators_work_at_the_same_time() {
    Job::new(2).run(|rank| {
        let groups = [(); 3].map(|()| Group::connect(rank, Table::LATEST));
        let all = groups.each_ref().map(|group| (Contexts::small(group), group.window(16)));
        let (peer, rounds) = (rank.next(), rank.scaled(300) as u64);
        std::thread::scope(|scope| {
            for (number, (contexts, window)) in (1..).zip(&all) {
                let (gin, place, memory) = (contexts.gin(0), window.remote(peer, 8), &**window);
                scope.spawn(move || {
                    for round in 1..=rounds {
                        let value = (1000 * round + number).to_ne_bytes();
                        gin.queue(peer).post(&[Wqe::inline(&value, place)]);
                        gin.barrier(0, 2 * round - 1);
                        memory.expect(8, &value);
                        gin.barrier(0, 2 * round);
                    }
                    gin.flush();
                });
            }
        });
    });
}

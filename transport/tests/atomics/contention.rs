//! All ranks work on the same words through a `Poster`, also while connections break.

use std::ffi::c_int;

use genever_harness::tables::{Hold, Job, Rank};
use genever_transport::{Atomic, Buffer, Group, MemoryKind, Poster, QueueOptions, Width, Window};

use crate::groups::{barrier, warnings, word};
use crate::{connect, sockets};

/// The atomics of each width that a rank has in flight.
const BURST: usize = 24;
/// What a signal adds to the word whose low half the fetch-adds count in.
const SIGNAL: u64 = 1 << 32;

/// A buffer in host memory for the results of a burst.
struct Results {
    window: Window,
    memory: Buffer,
}

impl Results {
    fn new(group: &Group) -> Self {
        let memory = group.space().allocate_pinned(16 * BURST).unwrap();
        // SAFETY: the memory is dropped after the window.
        let window =
            unsafe { group.register_local(memory.address(), 16 * BURST as u64, MemoryKind::Host) };
        Self { window: window.unwrap(), memory }
    }

    fn get(&self, index: usize, atomic: Atomic) -> u64 {
        atomic.fetched(word(&self.memory, index).to_ne_bytes())
    }
}

/// Every rank draws tickets from counters of rank 0, and signals on the wide one. Each ticket must be drawn once.
/// `disturb` is called in each round, while the atomics are in flight.
fn draw_tickets(rank: &Rank, group: &Group, rounds: usize, disturb: impl Fn(usize)) {
    let (owned, results) = (group.allocate_window(24).unwrap(), Results::new(group));
    let poster = Poster::new(group, &QueueOptions { contexts: 2, ..Default::default() }).unwrap();
    let at = |offset| owned.window().at(offset);
    let widths = if rank.link() == "mlx5" { &[Width::U64][..] } else { &[Width::U64, Width::U32] };
    let mut tickets = vec![Vec::new(); widths.len()];
    for round in 0..rounds {
        let burst = (0..BURST * widths.len()).map(|index| (index, index % widths.len()));
        let atomic = |counter: usize| Atomic::add(widths[counter], 1);
        for (index, counter) in burst.clone() {
            let result = Some(results.window.at(8 * index as u64));
            poster.atomic(0, 0, at(8 * counter as u64), atomic(counter), result).unwrap();
            poster.put(1, 0, (at(0), at(0), 0), Some((at(0), SIGNAL))).unwrap();
        }
        disturb(round);
        poster.wait(poster.flush(0, 0).unwrap()).unwrap();
        for (index, counter) in burst {
            tickets[counter].push(results.get(index, atomic(counter)) % SIGNAL);
        }
    }
    poster.wait(poster.flush(1, 0).unwrap()).unwrap();
    let drawn = (rank.count * rounds * BURST) as u64;
    for mine in tickets {
        assert!(mine.is_sorted(), "a queue's atomics are out of order: {mine:?}");
        let mut all = group.all_gather("the tickets", mine).unwrap().concat();
        all.sort_unstable();
        assert!(all.iter().copied().eq(0..drawn), "{all:?}");
    }
    if rank.me == 0 {
        let expected =
            [drawn + drawn * widths.len() as u64 * SIGNAL, drawn * (widths.len() as u64 - 1)];
        assert_eq!([0, 1].map(|index| word(owned.memory(), index)), expected);
    }
    barrier(group);
}

#[test]
fn fetch_adds_are_exact_beside_signals() {
    Job::new(3).run(|rank| draw_tickets(rank, &connect(rank), rank.scaled(32), |_| ()));
}

/// Rank 0 owns the words, and applies the atomics with its CPU while the other ranks' kernels add.
#[test]
fn fetch_adds_are_exact_without_the_owners_kernel() {
    Job::new(3).on_a_gpu().on("local").env("EMULATED_CUDA_HOLD", Hold::folder()).run(|rank| {
        let group = connect(rank);
        let _hold = (rank.me == 0).then(Hold::own_kernels);
        draw_tickets(rank, &group, 2, |_| ());
    });
}

#[test]
fn a_reset_repeats_no_atomic_and_loses_no_result() {
    Job::new(2).on("tcp").run(|rank| {
        let group = connect(rank);
        let tree: Vec<_> = sockets::connections().iter().map(ends).collect();
        draw_tickets(rank, &group, rank.scaled(32), |round| {
            let streams = sockets::connections().into_iter().filter(|it| !tree.contains(&ends(it)));
            streams.filter(|_| round % 2 == rank.me).for_each(|socket| _ = sockets::reset(&socket));
        });
        let resumed = warnings().iter().any(|line| line.contains("has resumed"));
        assert!(group.all_gather("the resets", resumed).unwrap().contains(&true));
    });
}

fn ends(socket: &socket2::Socket) -> [Option<socket2::SockAddr>; 2] {
    [socket.local_addr().ok(), socket.peer_addr().ok()]
}

/// Takes the link from this rank's first device on the virtual ConnectX.
fn unplug() {
    // SAFETY: the names are C strings, and docs/virtual-connectx.md gives the function this type.
    let set_link: Option<extern "C" fn(c_int, c_int) -> c_int> = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        std::mem::transmute(libc::dlsym(library, c"virtual_connectx_link".as_ptr()))
    };
    assert_eq!(set_link.expect("the virtual ConnectX is not in LD_LIBRARY_PATH")(0, 1), 0);
}

#[test]
#[ignore = "needs the virtual ConnectX: run ci/test-mlx5"]
fn a_failover_repeats_no_atomic_and_loses_no_result() {
    // When rank 1 loses its port, rank 2 goes on adding through the owner's NIC.
    for loser in [1, 0] {
        Job::new(3).on("verbs").env("VIRTUAL_CONNECTX_DEVICES", "1").run(|rank| {
            let group = connect(rank);
            draw_tickets(rank, &group, 6, |round| {
                if (rank.me, round) == (loser, 2) {
                    unplug();
                } else if round == 1 || round == 3 {
                    // Every rank then has rounds on both sides of the failure.
                    barrier(&group);
                }
            });
            let has_moved = warnings().iter().any(|line| line.contains("traffic moves to TCP"));
            assert!(has_moved || rank.me != 1, "{:?}", warnings());
        });
    }
}

/// A lock of compare-and-swaps guards a counter that is read and written in two steps.
#[test]
fn a_lock_excludes_the_other_ranks() {
    Job::new(3).run(|rank| {
        let group = connect(rank);
        let (owned, results) = (group.allocate_window(16).unwrap(), Results::new(&group));
        let poster =
            Poster::new(&group, &QueueOptions { depth: 16, ..Default::default() }).unwrap();
        let apply = |offset, atomic| {
            let (word, result) = (owned.window().at(offset), Some(results.window.at(0)));
            poster.atomic(0, 0, word, atomic, result).and_then(|ticket| poster.wait(ticket))?;
            Ok::<_, genever_transport::Error>(results.get(0, atomic))
        };
        let (me, rounds, width) = (rank.me as u64 + 1, rank.scaled(24) as u64, Width::U64);
        for _ in 0..rounds {
            while apply(0, Atomic::compare_swap(width, 0, me)).unwrap() != 0 {}
            let count = apply(8, Atomic::fetch(width)).unwrap();
            assert_eq!(apply(8, Atomic::compare_swap(width, count, count + 1)), Ok(count));
            let release = match rank.link() {
                "mlx5" => Atomic::compare_swap(width, me, 0),
                _ => Atomic::and(width, !me),
            };
            assert_eq!(apply(0, release), Ok(me));
        }
        barrier(&group);
        assert_eq!(apply(8, Atomic::fetch(width)), Ok(3 * rounds));
        if rank.link() == "mlx5" {
            let error = apply(8, Atomic::fetch(Width::U32)).unwrap_err().to_string();
            assert!(error.contains("GENEVER_LINK=verbs"), "{error}");
        }
        barrier(&group);
    });
}

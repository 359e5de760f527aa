//! The CPU in the place of an engine kernel that cannot start. These need the emulated GPU.

use std::sync::atomic::Ordering::Acquire;

use genever_harness::tables::{Contexts, Group, Hold, Job, Kind, Rank, Table, Wqe, log, pattern};

use crate::backlog::put_tokens;
use crate::support::all_to_all;
use crate::words::{poll_words, windows};

/// Runs `scenario`, in which the ranks hold their own kernels back, and requires that the CPU served.
fn run(job: Job, scenario: impl Fn(&Rank, &Group)) {
    job.on_a_gpu().env("EMULATED_CUDA_HOLD", Hold::folder()).run(|rank| {
        scenario(rank, &Group::connect(rank, Table::LATEST));
        let notes = log::take_notes();
        let summary = notes.iter().find(|note| note.contains("the CPU took its place")).unwrap();
        assert!(rank.me > 0 || !summary.contains("its place 0 times"), "{summary}");
    });
}

fn exchange_without_kernels(rank: &Rank, group: &Group) {
    let (contexts, window) = (Contexts::small(group), group.window(3_000_006));
    // The kernel and the CPU each go on from where the other has stopped.
    for round in 0..4 {
        let _hold = (round != 1).then(Hold::own_kernels);
        all_to_all(rank, contexts.gin(0), &window, round);
    }
}

#[test]
fn puts_signals_and_counters_need_no_kernel() {
    run(Job::new(2), exchange_without_kernels);
}

#[test]
fn a_gpu_without_room_for_a_private_context_gets_one_warning() {
    run(Job::new(2).env("EMULATED_CUDA_MEMORY", "full"), |rank, group| {
        exchange_without_kernels(rank, group);
        let warnings = log::take_warnings();
        let about_it: Vec<_> =
            warnings.iter().filter(|it| it.contains("private context")).collect();
        assert!(matches!(about_it[..], [it] if it.contains("OUT_OF_MEMORY")), "{warnings:?}");
    });
}

#[test]
fn words_land_whole_and_once() {
    run(Job::new(2), |rank, group| {
        let contexts = Contexts::small(group);
        let (source, target) = windows(group, (Kind::Gpu, Kind::Gpu));
        let _hold = Hold::own_kernels();
        poll_words(rank, contexts.gin(0), &source, &target);
    });
}

#[test]
fn runs_of_tokens_wrap_the_rings() {
    run(Job::new(2), |rank, group| {
        let _hold = Hold::own_kernels();
        put_tokens(rank, group, 3, 100);
    });
}

/// Ranks 0 and 1 add with their CPUs, and rank 2 with its kernel.
#[test]
fn adds_stay_exact_beside_those_of_other_cpus_and_kernels() {
    run(Job::new(3), |rank, group| {
        const ROUNDS: u64 = 1000;
        let (contexts, window) = (Contexts::small(group), group.window(8));
        let (gin, _hold) = (contexts.gin(0), (rank.me < 2).then(Hold::own_kernels));
        for _ in 0..ROUNDS {
            gin.queue(0).post(&[Wqe::add(window.remote(0, 0), 1 << (20 * rank.me), gin.sink())]);
            gin.flush();
        }
        rank.barrier();
        let sum = if rank.me == 0 { ROUNDS * (1 + (1 << 20) + (1 << 40)) } else { 0 };
        assert_eq!(window.word(0), sum);
    });
}

#[test]
fn a_bad_request_fails_its_queue_and_flushes_the_rest() {
    run(Job::new(1), |_, group| {
        let (contexts, window) = (Contexts::small(group), group.window(200));
        let (gin, _hold) = (contexts.gin(0), Hold::own_kernels());
        group.expect_faults();
        window.write(0, &pattern(&[1], 100));
        let put = |to| Wqe::write(window.local(0), window.remote(0, to), 100);
        let posted = gin.queue(0).post(&[put(100), put(101), gin.signal_add(0, 0, 1)]);
        let outcomes: Vec<_> = posted.map(|index| gin.queue(0).completion(index)).collect();
        assert_eq!(outcomes, [Ok(()), Err(0x13), Err(0x05)]);
        let later = gin.queue(0).post(&[Wqe::nop()]);
        assert_eq!(gin.queue(0).completion(later.start), Err(0x05));
        window.expect(100, &pattern(&[1], 100));
        assert_eq!(gin.signal(0).load(Acquire), 0);
        log::expect_warning(&["WQE 1", "overruns"]);
    });
}

//! Many puts of a token's size, which the engine shares among workers and TCP streams.

use std::sync::atomic::Ordering::Acquire;

use genever_harness::tables::{
    Contexts, Group, Job, Rank, Shape, Table, Wqe, log, pattern, wait_until,
};

const TOKENS: [usize; 3] = [2048, 7488, 14_400];

/// Each context puts runs of tokens to the next rank, a signal after each. A run is checked as soon as its
/// signal has come.
pub fn put_tokens(rank: &Rank, group: &Group, contexts: usize, tokens_of_a_run: usize) {
    const RUNS: usize = 3;
    let shape = Shape { contexts: contexts as _, counters: 0, ..Shape::SMALL };
    let all = Contexts::create(group, shape).unwrap();
    let slot = TOKENS[2];
    let bytes = contexts * RUNS * tokens_of_a_run * slot;
    let (source, target) = (group.window(bytes), group.window(bytes));
    source.write(0, &pattern(&[rank.me], bytes));
    let theirs = pattern(&[rank.previous()], bytes);
    // The tokens of a queue lie between those of the others.
    let tokens = |context: usize, run: usize| {
        let numbers = run * tokens_of_a_run..(run + 1) * tokens_of_a_run;
        numbers.map(move |token| ((token * contexts + context) * slot, TOKENS[(run + context) % 3]))
    };
    let runs = || (0..RUNS).flat_map(|run| (0..contexts).map(move |context| (context, run)));
    std::thread::scope(|scope| {
        let signals: Vec<_> = (0..contexts).map(|context| all.gin(context).signal(0)).collect();
        let (received, theirs) = (target.span(0, bytes) as usize, &theirs);
        scope.spawn(move || {
            for (context, run) in runs() {
                let has_come = || signals[context].load(Acquire) > run as u64;
                wait_until("a run", has_come);
                for (at, length) in tokens(context, run).rev() {
                    // SAFETY: the token lies in the window, and its signal says that it is written.
                    let token =
                        unsafe { std::slice::from_raw_parts((received + at) as *const u8, length) };
                    assert!(
                        token == &theirs[at..at + length],
                        "the token at {at} came after its signal"
                    );
                }
            }
        });
        for (context, run) in runs() {
            let (gin, peer) = (all.gin(context), rank.next());
            let put = |(at, length)| Wqe::write(source.local(at), target.remote(peer, at), length);
            let wqes: Vec<_> =
                tokens(context, run).map(put).chain([gin.signal_add(peer, 0, 1)]).collect();
            gin.queue(peer).post(&wqes);
        }
    });
    (0..contexts).for_each(|context| all.gin(context).flush());
    rank.barrier();
}

#[test]
fn a_signal_publishes_a_long_run_of_tokens_on_one_queue() {
    Job::new(2).run(|rank| put_tokens(rank, &Group::connect(rank, Table::LATEST), 1, 120));
}

#[test]
fn signals_publish_short_runs_of_tokens_on_many_queues() {
    Job::new(2).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        // In the second round, the workers are launched together with the engine kernel.
        (0..2).for_each(|_| put_tokens(rank, &group, 40, 4));
    });
}

#[test]
fn workers_share_a_backlog() {
    Job::new(1).on_a_gpu().on("local").once().env("GENEVER_KERNEL_LINGER", "100ms").run(|rank| {
        // An emulated worker is a thread, which may come too late for one backlog.
        wait_until("workers to make copies", || {
            put_tokens(rank, &Group::connect(rank, Table::LATEST), 40, 16);
            let notes = log::take_notes();
            let summary = notes.iter().find(|note| note.contains("workers joined it")).unwrap();
            !summary.contains("joined it 0 times")
        });
    });
}

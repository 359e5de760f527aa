//! A rank leaves at a random moment of set-up. The others must name it, and not wait for the timeout.
//!
//! `INTERRUPTIONS=N` tries more seeds.

use std::process::exit;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::Status;
use genever_harness::tables::{Contexts, Job, Listening, Memory, Shape, Table, log};

use crate::support::{TABLES, register, signal};

const RANKS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    /// Another thread kills the rank, whatever it is doing.
    Kill,
    Exit(i32),
    /// The rank closes the group between two steps.
    Close,
}

/// Takes set-up steps until one fails, or `is_over` holds.
fn set_up(
    (listening, table): (Listening, Table),
    memory: &Memory,
    is_over: impl Fn() -> bool,
) -> Result<(), Status> {
    let group = listening.connect()?;
    group.expect_faults();
    while !is_over() {
        // The contexts close with the group. Dropping them would wait for the rank that is gone.
        std::mem::forget(Contexts::create(&group, Shape::SMALL)?);
        register(table, &group, memory)?;
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn interrupt(ending: Ending) {
    let seeds = std::env::var("INTERRUPTIONS").map_or(RANKS, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let (leaver, table) = (seed % RANKS, TABLES[seed % TABLES.len()]);
        // Each power of two is as likely, since steps take from microseconds to many milliseconds.
        let delay = Duration::from_micros(100)
            .mul_f64(1000f64.powf(fastrand::Rng::with_seed(seed as u64).f64()));
        let job = Job::new(RANKS).env("GENEVER_TIMEOUT", "1h");
        let job = match ending {
            Ending::Kill => job.victim(leaver),
            Ending::Exit(status) => job.exits(leaver, status),
            Ending::Close => job,
        };
        job.run(|rank| {
            let memory = Memory::new(rank.kinds()[0], 64);
            let (listening, start) = (Listening::new(rank, table), Instant::now());
            if rank.me == leaver && ending != Ending::Close {
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    match ending {
                        Ending::Exit(status) => exit(status),
                        _ => signal(std::process::id(), libc::SIGKILL),
                    }
                });
            }
            let closes = || rank.me == leaver && ending == Ending::Close && start.elapsed() > delay;
            let outcome = set_up((listening, table), &memory, closes);
            let warnings = log::take_warnings();
            if rank.me != leaver {
                assert_eq!(outcome, Err(Status::REMOTE_ERROR), "seed {seed}");
                let names_it = |first: &String| first.contains(&format!("rank {leaver} "));
                assert!(warnings.first().is_some_and(names_it), "seed {seed}: {warnings:#?}");
                assert!(start.elapsed().as_secs() < 10, "seed {seed} took {:?}", start.elapsed());
            } else if ending != Ending::Close {
                std::thread::sleep(Duration::from_secs(60));
            }
        });
    }
}

#[test]
fn a_rank_is_killed() {
    interrupt(Ending::Kill);
}

#[test]
fn a_rank_exits() {
    interrupt(Ending::Exit(0));
}

#[test]
fn a_rank_exits_with_an_error() {
    interrupt(Ending::Exit(1));
}

#[test]
fn a_rank_closes() {
    interrupt(Ending::Close);
}

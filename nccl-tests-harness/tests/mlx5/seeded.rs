//! Links that fail and heal at random. `FAILOVER_FAULTS` is the number of faults of a test, and `FAULT_SEED` the first
//! job's seed.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use genever_harness::tables::{Job, Rank, log};

use crate::support::{Link, set_link};

const FAULTS_OF_A_RANK: u64 = 6;

/// Returns the seeds of the jobs, each of which has this many ranks.
pub fn seeds(ranks: u64) -> Range<u64> {
    let number = |name, default: u64| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first = number("FAULT_SEED", 0);
    first..first + number("FAILOVER_FAULTS", 24).div_ceil(ranks * FAULTS_OF_A_RANK)
}

pub fn job(job: Job, seed: u64) -> Job {
    job.env("VIRTUAL_CONNECTX_LINK", if seed.is_multiple_of(2) { "infiniband" } else { "roce" })
}

/// The first fault is sure to move traffic.
fn strike(mut random: Rng) {
    let pause = |milliseconds| std::thread::sleep(Duration::from_millis(milliseconds));
    for fault in 0..FAULTS_OF_A_RANK {
        let any =
            (random.i32(0..3) / 2, random.choice([Link::Down, Link::Silent, Link::Deaf]).unwrap());
        let ((device, link), least) = if fault == 0 { ((0, Link::Down), 1000) } else { (any, 1) };
        pause(random.u64(..1500));
        set_link(device, link);
        pause(random.u64(least..2000));
        set_link(device, Link::Up);
    }
}

/// Calls `round` with lengths of up to 2 MiB, the same on every rank, while the links of each rank's first two devices fail.
pub fn amid_faults(rank: &Rank, seed: u64, mut round: impl FnMut(usize)) {
    eprintln!("seed {seed}");
    let (mut random, is_over) = (Rng::with_seed(seed), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            strike(Rng::with_seed(seed << 8 | rank.me as u64));
            is_over.store(true, Relaxed);
        });
        while rank.all_gather(&[is_over.load(Relaxed).into()]).contains(&vec![0]) {
            let most = 1 << random.u32(3..=21);
            round(random.usize(1..=most));
            std::thread::sleep(Duration::from_millis(random.u64(..40)));
        }
    });
    let has_moved = log::take_warnings().iter().any(|line| line.contains("traffic moves"));
    assert!(rank.all_gather(&[has_moved.into()]).contains(&vec![1]), "no fault made a path fail");
}

//! Running seeded jobs until there have been enough faults.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Instant, SystemTime};

use genever_harness::skip_outside_ci;
use genever_harness::tables::{Job, library_path, log};

use crate::fabric::for_each_switch;
use crate::figures;
use crate::links::{DROPPED, MOVED};
use crate::network::{run, this_test_in_namespaces};
use crate::plan::{Fault, Plan, RANKS, ROUNDS, TIMEOUT};

fn number(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a number")))
}

/// Prints a line that libtest does not capture.
fn say(line: String) {
    std::io::stderr().write_all((line + "\n").as_bytes()).unwrap();
}

/// The first process of a job, or one of its ranks.
fn run_job(plan: &Plan) {
    if std::env::var_os("HARNESS_ROLE").is_none() {
        run("ip link set lo up");
    }
    for_each_switch("add");
    let mut job = Job::new(RANKS)
        .env("GENEVER_TIMEOUT", format!("{TIMEOUT:?}"))
        .env("NCCL_SOCKET_IFNAME", if plan.link == "tcp" { "wire" } else { "lo" });
    if let Some(last) = plan.rounds.last().filter(|round| round.fault == Fault::Kill) {
        job = job.victim(last.actor);
    }
    job.once().run(|rank| {
        crate::job::play(rank, plan);
        // Closing a failed group may say more.
        log::take_warnings();
    });
}

/// Runs the job of `seed` in namespaces of its own. Returns its transcript if it fails.
fn start_job(template: &Command, seed: u64, report: &Path) -> Result<(), String> {
    let mut job = Command::new(template.get_program());
    job.args(template.get_args()).env("HARNESS_LIBRARY", library_path());
    job.env("FAULT_JOB", seed.to_string()).env("FAULT_REPORT", report);
    let output = job.env("HARNESS_LINKS", Plan::new(seed).link).output().unwrap();
    let transcript = || String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or_else(transcript)
}

/// Runs `at_once` jobs at a time, since they mostly wait. After a failure no further job starts. Returns the
/// seeds that have failed.
fn run_jobs(template: &Command, seeds: Range<u64>, at_once: u64, report: &Path) -> Vec<u64> {
    let (seeds, failed) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_empty());
    let work = || {
        while let Some(seed) = next() {
            if let Err(transcript) = start_job(template, seed, report) {
                say(format!("{transcript}\nFAULT_SEED={seed} FAULT_COUNT=1 replays this job"));
                failed.lock().unwrap().push(seed);
            }
        }
    };
    std::thread::scope(|scope| (0..at_once).for_each(|_| _ = scope.spawn(work)));
    failed.into_inner().unwrap()
}

#[test]
#[ignore = "ci/test-faults runs it"]
fn no_fault_hangs_or_corrupts() {
    if let Some(seed) = number("FAULT_JOB") {
        return run_job(&Plan::new(seed));
    }
    let template = match this_test_in_namespaces() {
        Ok(job) => job,
        Err(reason) => return skip_outside_ci(&format!("it needs namespaces: {reason}")),
    };
    let first = number("FAULT_SEED").unwrap_or(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs());
    let jobs = number("FAULT_COUNT").unwrap_or(160).div_ceil(ROUNDS);
    let (seeds, start) = (first..first + jobs, Instant::now());
    let report =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("faults-{}", std::process::id()));
    std::fs::write(&report, "").unwrap();
    say(format!("FAULT_SEED={first}"));
    let failed = run_jobs(&template, seeds.clone(), number("FAULT_JOBS").unwrap_or(8), &report);
    let figures = figures::take(&report);
    assert!(failed.is_empty(), "the jobs with the seeds {failed:?} have failed");

    let mut faults = BTreeMap::<String, u128>::new();
    for plan in seeds.map(Plan::new) {
        plan.rounds.iter().for_each(|it| *faults.entry(plan.describe(it.fault)).or_default() += 1);
    }
    say(format!("{} faults in {jobs} jobs, {:.0?}", jobs * ROUNDS, start.elapsed()));
    let mut all = faults.iter().chain(&figures).collect::<Vec<_>>();
    all.sort();
    all.iter().for_each(|(name, figure)| say(format!("{figure:>8}  {name}")));
    assert!(figures["connections resumed"] > 0, "no reset has struck a connection in use");
    for (name, count) in &faults {
        let bites = [DROPPED, MOVED].map(|effect| figures.get(&format!("{name}, {effect}")));
        let is_enough = bites.into_iter().flatten().all(|bites| 2 * bites >= *count);
        assert!(is_enough, "most faults of the kind {name:?} have had no effect");
    }
}

//! Running seeded jobs until there have been enough faults.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::time::{Instant, SystemTime};

use genever_harness::skip_outside_ci;
use genever_harness::tables::{Job, log};

use crate::network::{INTERFACE, build_switch, this_test_in_namespaces};
use crate::plan::{Fault, Plan, RANKS, TIMEOUT};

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
        build_switch();
    }
    let mut job = Job::new(RANKS)
        .env("GENEVER_TIMEOUT", format!("{TIMEOUT:?}"))
        .env("NCCL_SOCKET_IFNAME", if plan.link == "tcp" { INTERFACE } else { "lo" });
    if let Some(last) = plan.rounds.last().filter(|round| round.fault == Fault::Kill) {
        job = job.victim(last.actor);
    }
    job.once().run(|rank| {
        crate::job::play(rank, plan);
        // Closing a failed group may say more.
        log::take_warnings();
    });
}

#[test]
#[ignore = "ci/test-faults runs it"]
fn no_fault_hangs_or_corrupts() {
    if let Some(seed) = number("FAULT_JOB") {
        return run_job(&Plan::new(seed));
    }
    let first = number("FAULT_SEED").unwrap_or(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs());
    let (wanted, start) = (number("FAULT_COUNT").unwrap_or(80), Instant::now());
    let report =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("faults-{}", std::process::id()));
    std::fs::write(&report, "").unwrap();
    say(format!("FAULT_SEED={first}"));
    let (mut seed, mut faults, mut figures) = (first, 0, BTreeMap::<String, u128>::new());
    while faults < wanted {
        let mut job = match this_test_in_namespaces() {
            Ok(job) => job,
            Err(reason) => return skip_outside_ci(&format!("it needs namespaces: {reason}")),
        };
        let plan = Plan::new(seed);
        job.env("FAULT_JOB", seed.to_string()).env("FAULT_REPORT", &report);
        let output = job.env("HARNESS_LINKS", plan.link).output().unwrap();
        let transcript = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "{transcript}\nFAULT_SEED={seed} FAULT_COUNT=1 replays this job"
        );
        for round in &plan.rounds {
            *figures.entry(format!("{}: {}", plan.link, round.fault.name())).or_default() += 1;
        }
        (seed, faults) = (seed + 1, faults + plan.rounds.len() as u64);
    }
    for line in std::fs::read_to_string(&report).unwrap().lines() {
        let (name, value) = line.split_once('\t').unwrap();
        let (figure, value) =
            (figures.entry(name.to_owned()).or_default(), value.parse::<u128>().unwrap());
        *figure = if name.starts_with("slowest") { value.max(*figure) } else { *figure + value };
    }
    std::fs::remove_file(report).unwrap();
    say(format!("{faults} faults in {} jobs, {:.0?}", seed - first, start.elapsed()));
    figures.iter().for_each(|(name, figure)| say(format!("{figure:>8}  {name}")));
    assert!(figures["connections resumed"] > 0, "no reset has struck a connection in use");
}

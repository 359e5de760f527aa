//! Checks of ordering, death and stalls.

use std::os::unix::process::ExitStatusExt;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};

use super::output::Output;
use super::run::{Job, Site};
use super::{Check, RELEASE, Sharing};

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name: &str, sharing, body: super::Body| {
        checks.push(Check { name: format!("faults {name}"), sharing, body });
    };
    for (name, link, adds, signals) in [
        ("ordering local", "local", "auto", 1_000_000),
        ("ordering owner adds", "local", "owner", 100_000),
        ("ordering tcp", "tcp", "auto", 100_000),
    ] {
        add(name, Sharing::Together, Box::new(move |site| ordering(site, link, adds, signals)));
    }
    // Killing a client of MPS breaks the others.
    for (way, drop_in) in [("plugin", false), ("drop-in", true)] {
        let without = Sharing::WithoutMps;
        add(&format!("killed {way}"), without, Box::new(move |site| killed(site, drop_in)));
        add(&format!("abort {way}"), without, Box::new(move |site| abort(site, drop_in)));
    }
    for link in ["local", "tcp"] {
        add(&format!("exit {link}"), Sharing::WithoutMps, Box::new(move |site| exit(site, link)));
    }
    add("full with mps", Sharing::Alone, Box::new(full));
    add("full without mps", Sharing::WithoutMps, Box::new(full));
    add("idle", Sharing::WithoutMps, Box::new(idle));
    checks
}

fn pair<'a>(site: &'a Site, drop_in: bool) -> Job<'a> {
    let job = site.job("local", 2);
    if !drop_in {
        return job;
    }
    job.with("LD_PRELOAD", site.library()).with("GENEVER_COLLECTIVES", "always")
}

fn run(job: Job, program: &str, arguments: &str) -> Result<Output> {
    job.on(RELEASE)?.with("NCCL_GIN_TYPE", "3").program(program, arguments)
}

fn ordering(site: &Site, link: &str, adds: &str, signals: u64) -> Result<String> {
    let job = site.job(link, 2).with("GENEVER_ADDS", adds);
    let output = run(job, "ordering", &signals.to_string())?;
    output.require_queue_traffic(link, 1000 * signals)?;
    output.require_verdicts()
}

fn killed(site: &Site, drop_in: bool) -> Result<String> {
    let job = pair(site, drop_in).with("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000");
    let output = job.may_fail().python("killed.py", "")?;
    let [(survivor, ended), (victim, _)] = output.endings[..] else { bail!("not two ranks") };
    ensure!(victim.signal() == Some(libc::SIGKILL), "rank 1: {victim}: {}", output.failure_cause());
    let sums = output.labelled("sum: ");
    ensure!(sums == ["3.0"; 10], "the sums are {sums:?}, and five steps had both ranks");
    let since: f64 = output.labelled("killed at: ").first().context("no time of death")?.parse()?;
    let seconds = ended.duration_since(UNIX_EPOCH)?.as_secs_f64() - since;
    let cause = output.warned(if drop_in { "rank 1 is gone" } else { "the connection" })?;
    let summary = format!("rank 0 ended with {survivor} after {seconds:.1} s: {cause}");
    ensure!(!survivor.success() && seconds < 15.0, "{summary}");
    Ok(summary)
}

fn abort(site: &Site, drop_in: bool) -> Result<String> {
    let output = run(pair(site, drop_in), "waiting", "abort")?;
    output.require_logged(if drop_in { " served 1 collectives" } else { " messages and " })?;
    output.require_logged(" bytes over local")?;
    output.require_verdicts()
}

fn exit(site: &Site, link: &str) -> Result<String> {
    let output = run(site.job(link, 2), "waiting", "exit")?;
    output.require_logged(&format!("GPU memory: {link} to 2"))?;
    output.require_logged(&format!(" bytes over {link}"))?;
    output.require_queue_traffic(link, 0)?;
    output.require_verdicts()
}

fn full(site: &Site) -> Result<String> {
    let output = run(site.job("local", 1).within(15), "waiting", "full")?;
    output.require_logged(" bytes over local")?;
    let end = output.require_verdicts()?;
    ensure!(end == "finished", "the kernels {end}");
    Ok(end + &output.require_queue_traffic_on_any_path("local", 0)?)
}

fn idle(site: &Site) -> Result<String> {
    let output = run(site.job("local", 1), "waiting", "idle")?;
    output.require_queue_traffic("local", 80)?;
    output.require_verdicts()
}

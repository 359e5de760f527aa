//! Checks of the drop-in under unmodified programs, and of reserved SMs.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};

use super::output::Output;
use super::run::{Job, Site};
use super::{Check, RELEASE, Sharing};

const LINKS: [&str; 2] = ["local", "tcp"];
pub(super) const TESTS: [&str; 5] =
    ["all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast"];
/// How often nccl-tests replay a graph of the calls, and a name for that.
pub(super) const GRAPHS: [(u32, &str); 2] = [(0, "plain"), (2, "graphs")];
/// Four sizes that are no powers of two: from less than a vector to many pieces.
const SIZES: &str = "-b 72 -e 16M -f 53 -w 1 -n 2 -r 1";
/// `-d all -o all` has 12 types and 6 operations. Genever lacks the 8-bit floats and pre-multiplied sums.
const TYPES_AND_OPERATIONS: usize = 12 * 6;
const MIB: u64 = 1 << 20;

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name: String, sharing, body: super::Body| {
        checks.push(Check { name: format!("collectives {name}"), sharing, body });
    };
    let together = Sharing::Together;
    for link in LINKS {
        add(format!("pytorch {link}"), together, Box::new(move |site| training(site, link)));
        add(format!("4 GiB {link}"), together, Box::new(move |site| four_gib(site, link)));
    }
    // Consecutive checks differ in their ranks, so that with --jobs their waiting blocks cannot fill the GPU.
    for test in TESTS {
        for (graphs, how) in GRAPHS {
            for (ranks, link) in
                [4, 3, 2].into_iter().flat_map(|ranks| LINKS.map(|link| (ranks, link)))
            {
                let body = move |site: &Site| nccl_test(site, test, link, ranks, graphs);
                add(format!("{test} {link} {ranks} ranks {how}"), together, Box::new(body));
            }
        }
    }
    for link in LINKS {
        for (test, (graphs, how)) in
            ["sendrecv", "reduce"].into_iter().flat_map(|test| GRAPHS.map(|it| (test, it)))
        {
            let body = move |site: &Site| nccl_test(site, test, link, 3, graphs);
            add(format!("{test} {link} 3 ranks {how}"), together, Box::new(body));
        }
        add(format!("groups {link}"), together, Box::new(move |site| groups(site, link)));
        add(format!("auto {link}"), Sharing::Alone, Box::new(move |site| auto(site, link)));
        add(format!("pytorch pairs {link}"), together, Box::new(move |site| pairs(site, link)));
        add(format!("windows {link}"), together, Box::new(move |site| windows(site, link)));
        add(format!("contract {link}"), together, Box::new(move |site| contract(site, link, "0")));
    }
    add("contract on reserved SMs".into(), together, Box::new(|site| contract(site, "tcp", "16")));
    add("owner adds".into(), together, Box::new(owner_adds));
    add("abort and death".into(), Sharing::WithoutMps, Box::new(failures));
    for link in LINKS {
        add(
            format!("memcheck {link}"),
            Sharing::WithoutMps,
            Box::new(move |site| memcheck(site, link)),
        );
    }
    for way in ["plain", "priority", "green"] {
        add(format!("latency {way}"), Sharing::Alone, Box::new(move |site| latency(site, way)));
    }
    checks
}

/// A job with the drop-in preloaded. `name` distinguishes it from the check's other jobs.
pub(super) fn preloaded<'a>(site: &'a Site, name: &str, link: &str, ranks: usize) -> Job<'a> {
    site.stock_job(name, ranks)
        .with("NCCL_NET_PLUGIN", site.library())
        .with("LD_PRELOAD", site.library())
        .with("GENEVER_LINK", link)
        .with("GENEVER_COLLECTIVES", "always")
}

/// Requires every communicator to have served calls and passed none on, unless `all_types` lets it pass
/// on those whose type or operation Genever lacks. Returns the sums.
pub(super) fn require_served(output: &Output, all_types: bool) -> Result<String> {
    output.require_logged(" collectives and passed ")?;
    let (mut served, mut passed) = (0, 0);
    let lines = output.logs.iter().flat_map(|log| log.lines());
    for (_, counts) in lines.filter_map(|line| line.split_once(" served ")) {
        let numbers: Vec<u64> = counts.split(' ').filter_map(|word| word.parse().ok()).collect();
        let &[ours, theirs, unsupported] = &numbers[..] else {
            anyhow::bail!("cannot read {counts:?}")
        };
        ensure!(
            ours > 0 && theirs == unsupported && (theirs > 0) == all_types,
            "a rank served {counts}"
        );
        (served, passed) = (served + ours, passed + theirs);
    }
    Ok(format!("{served} served, {passed} passed on"))
}

/// Toward mapped peers the kernel stores by itself, so only `tcp` has traffic on the queues.
fn require_carried(output: &Output, link: &str, bytes: u64) -> Result<()> {
    output.require_logged(&format!("memory: {link} to "))?;
    output.require_queue_traffic(link, if link == "tcp" { bytes } else { 0 })
}

fn nccl_test(site: &Site, test: &str, link: &str, ranks: usize, graphs: u32) -> Result<String> {
    let all_types = test == "all_reduce";
    let (types, rows) =
        if all_types { ("-d all -o all", 4 * TYPES_AND_OPERATIONS) } else { ("", 4) };
    // The longest vectors would cost all 72 combinations more time than they are worth.
    let sizes = if all_types { SIZES.replace("16M -f 53", "2M -f 23") } else { SIZES.to_owned() };
    let job = preloaded(site, "genever", link, ranks).with("GENEVER_SCRATCH", "4M").on(RELEASE)?;
    let output = job.nccl_test(&format!("{test}_perf"), &format!("{sizes} {types} -G {graphs}"))?;
    output.require_rows(rows)?;
    require_carried(&output, link, 8 * MIB)?;
    require_served(&output, all_types)
}

fn four_gib(site: &Site, link: &str) -> Result<String> {
    let job = preloaded(site, "genever", link, 2).on(RELEASE)?;
    let output = job.nccl_test("all_reduce_perf", "-b 4G -e 4G -w 0 -n 1")?;
    require_carried(&output, link, 4096 * MIB)?;
    Ok(format!("{}; {}", output.require_rows(1)?, require_served(&output, false)?))
}

fn windows(site: &Site, link: &str) -> Result<String> {
    let job = preloaded(site, "genever", link, 3).on(RELEASE)?;
    let output = job.nccl_test("all_reduce_perf", &format!("{SIZES} -R 2"))?;
    output.require_logged("skip the staging copies")?;
    require_carried(&output, link, 8 * MIB)?;
    Ok(format!("{}; {}", output.require_rows(4)?, require_served(&output, false)?))
}

/// Without direct stores, `local` goes through the queues.
fn owner_adds(site: &Site) -> Result<String> {
    let job = preloaded(site, "genever", "local", 3).with("GENEVER_ADDS", "owner").on(RELEASE)?;
    let output = job.nccl_test("all_reduce_perf", SIZES)?;
    output.require_queue_traffic("local", 8 * MIB)?;
    Ok(format!("{}; {}", output.require_rows(4)?, require_served(&output, false)?))
}

fn training(site: &Site, link: &str) -> Result<String> {
    let (output, note) = train(site, preloaded(site, "genever", link, 3), 3)?;
    require_carried(&output, link, 100 * MIB)?;
    Ok(note)
}

/// Runs `transformer.py` in `job`, and requires the losses of stock NCCL.
pub(super) fn train(site: &Site, job: Job, ranks: usize) -> Result<(Output, String)> {
    let jobs = (site.stock_job("stock", ranks), job);
    compare_losses(jobs, ("transformer.py", ""), &["ddp loss: ", "fsdp loss: "], 50)
}

/// Runs a script that trains, on stock NCCL and on Genever. Each rank prints a loss after each of `labels`
/// for so many `steps`. The losses must fall, and be the same in both jobs. Returns Genever's output.
pub(super) fn compare_losses(
    (stock, ours): (Job, Job),
    (script, arguments): (&str, &str),
    labels: &[&str],
    steps: usize,
) -> Result<(Output, String)> {
    /// Fifty steps let a difference in the last bit grow.
    const TOLERANCE: f64 = 1e-4;
    let (stock, ours) = std::thread::scope(|scope| {
        let stock = scope.spawn(|| stock.python(script, arguments));
        let ours = ours.python(script, arguments);
        (stock.join().ok().context("the stock job panicked"), ours)
    });
    let (stock, ours, mut largest) = (stock??, ours?, 0f64);
    for label in labels {
        let losses = |output: &Output| -> Result<Vec<f64>> {
            output.labelled(label).iter().map(|loss| Ok(loss.parse()?)).collect()
        };
        let (expected, got) = (losses(&stock)?, losses(&ours)?);
        ensure!(
            got.len() == ours.ranks * steps && expected.len() == got.len(),
            "{} lines of {label}",
            got.len()
        );
        let (first, last) = (got[0], got[steps - 1]);
        ensure!(last < first / 2.0, "{label}{first} at first and {last} at last");
        for (got, expected) in got.iter().zip(expected) {
            let difference = (got / expected - 1.0).abs();
            ensure!(difference <= TOLERANCE, "{label}{got}, and {expected} under stock NCCL");
            largest = largest.max(difference);
        }
    }
    let note = format!("losses differ by at most {largest:.1e}; {}", require_served(&ours, false)?);
    Ok((ours, note))
}

fn contract(site: &Site, link: &str, sms: &str) -> Result<String> {
    let job = preloaded(site, "genever", link, 3).with("GENEVER_SMS", sms).on(RELEASE)?;
    let output = job.python("drop_in.py", "")?;
    output.require_verdicts()?;
    if sms != "0" {
        output.require_logged("SMs are reserved")?;
    }
    require_carried(&output, link, MIB)?;
    require_served(&output, false)
}

fn groups(site: &Site, link: &str) -> Result<String> {
    let output =
        preloaded(site, "genever", link, 3).on(RELEASE)?.within(40).python("groups.py", "")?;
    output.require_logged("in 1 channels")?;
    output.require_logged("CTA policy is ZERO")?;
    require_carried(&output, link, MIB)?;
    output.require_verdicts()
}

/// The first scenario calibrates.
fn auto(site: &Site, link: &str) -> Result<String> {
    let job = site.genever_run(link, 2).on(RELEASE)?.within(30);
    let output = job.python("auto.py", "pending-on-nccl twice captured-on-nccl")?;
    output.require_verdicts()?;
    output.require_logged("as remembered")?;
    output.require_logged("served 2 collectives and passed 1 to NCCL")?;
    let measured =
        output.logs.iter().flat_map(|log| log.lines()).find(|it| it.contains("as measured in"));
    let verdict = measured.and_then(|line| line.split_once("the drop-in serves"));
    Ok(format!("serves{}", verdict.context("no calibration has found a gain")?.1))
}

fn pairs(site: &Site, link: &str) -> Result<String> {
    let output = preloaded(site, "genever", link, 3).within(60).python("pairs.py", "")?;
    output.require_verdicts()?;
    require_carried(&output, link, 8 * MIB)?;
    require_served(&output, false)
}

fn failures(site: &Site) -> Result<String> {
    preloaded(site, "genever", "local", 3)
        .on(RELEASE)?
        .python("drop_in.py", "failures")?
        .require_verdicts()
}

/// NCCL's own kernels are left alone: patching them takes long.
fn memcheck(site: &Site, link: &str) -> Result<String> {
    const SANITIZER: &str = "--tool memcheck --error-exitcode 9 --report-api-errors no \
                             --kernel-name-exclude kns=nccl python3";
    let script = site.options.programs.join("sweep.py").into_os_string();
    let arguments: Vec<_> = SANITIZER.split(' ').map(OsString::from).chain([script]).collect();
    let job = preloaded(site, "genever", link, 2).on(RELEASE)?;
    let output = job.each_rank("compute-sanitizer".as_ref(), &arguments)?;
    output.require_verdicts()?;
    let summaries = output.labelled("========= ERROR SUMMARY: ");
    ensure!(summaries == ["0 errors"; 2], "memcheck reports {summaries:?}");
    Ok(format!("0 errors; {}", require_served(&output, false)?))
}

fn latency(site: &Site, way: &str) -> Result<String> {
    let store = site.options.logs.join(format!("latency-{way}-{}.store", std::process::id()));
    let job = preloaded(site, "genever", "local", 2)
        .with("GENEVER_SMS", if way == "green" { "8" } else { "0" });
    let arguments = format!("{way} --init-method file://{}", store.display());
    let output = job.python("../../examples/green_context.py", &arguments)?;
    // The SMs are reserved before NCCL passes its logger, so that line is on standard error.
    let reservations = output.text.matches("8 SMs are reserved").count();
    ensure!(way != "green" || reservations == 2, "{reservations} of 2 ranks reserved SMs");
    require_served(&output, false)?;
    output.require_verdicts()
}

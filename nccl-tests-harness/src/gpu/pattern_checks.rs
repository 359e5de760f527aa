//! Checks of the patterns in real GIN kernels, each in a small program of our own.

use anyhow::{Result, ensure};

use super::output::Output;
use super::run::{Job, Site};
use super::{Body, Check, RELEASE, Sharing, mlx5_checks};

/// The short puts of `polled_words.cu` have about 520 bytes on average.
const POLLED_BYTES: u64 = 400;
/// The sum of the pieces in `segments.cu`.
const SEGMENT_BYTES: u64 = 7488 + 14400 + (1 << 20) + 5 + 600_000 + 8;

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name: String, sharing, body: Body| {
        checks.push(Check { name: format!("patterns {name}"), sharing, body });
    };
    // A program that takes every SM cannot have other checks beside it.
    let (with_mps, without_mps) = (Sharing::Alone, Sharing::WithoutMps);
    for link in ["local", "tcp"] {
        let body = move |site: &Site| polled_words(site, link, 1_000_000, "free");
        add(format!("words free {link}"), Sharing::Together, Box::new(body));
        let body = move |site: &Site| polled_words(site, link, 50_000, "held");
        add(format!("words held {link}"), with_mps, Box::new(body));
        add(format!("adds {link}"), with_mps, Box::new(move |site| adds(site, link)));
        for (way, sharing, ranks) in [("with mps", with_mps, 2), ("without mps", without_mps, 1)] {
            let body = move |site: &Site| epilogue(site, link, ranks);
            add(format!("epilogue {way} {link}"), sharing, Box::new(body));
            add(format!("grid {way} {link}"), sharing, Box::new(move |site| grid(site, link)));
        }
        add(format!("memory {link}"), without_mps, Box::new(move |site| memory(site, link)));
    }
    for place in ["gpu", "host"] {
        for link in ["local", "tcp"] {
            let body = move |site: &Site| segments(site.job(link, 2), link, place);
            add(format!("segments {place} {link}"), Sharing::Together, Box::new(body));
        }
        for setup in [mlx5_checks::GPU, mlx5_checks::VERBS] {
            let body = move |site: &Site| {
                let (job, card) = setup.apply(site, site.job(setup.link, 2))?;
                let summary = segments(job, setup.link, place)?;
                card.require_carried(setup.link, 4 * SEGMENT_BYTES)?;
                Ok(summary)
            };
            add(format!("segments {place} {}", setup.link), Sharing::Together, Box::new(body));
        }
    }
    checks
}

fn run(job: Job, program: &str, arguments: &str) -> Result<Output> {
    job.on(RELEASE)?.with("NCCL_GIN_TYPE", "3").program(program, arguments)
}

/// Requires that nothing was wrong, and that each rank's queues carried `bytes`.
fn summary(output: &Output, link: &str, bytes: u64) -> Result<String> {
    let warning = output.require_queue_traffic_on_any_path(link, bytes)?;
    Ok(output.require_verdicts()? + &warning)
}

fn polled_words(site: &Site, link: &str, puts: u64, sms: &str) -> Result<String> {
    let output = run(site.job(link, 2).within(20), "polled_words", &format!("{puts} {sms}"))?;
    summary(&output, link, puts / 2 * POLLED_BYTES)
}

fn adds(site: &Site, link: &str) -> Result<String> {
    let output = run(site.job(link, 2).within(15), "no_room", "adds")?;
    output.require_logged(&format!(" bytes over {link}"))?;
    summary(&output, link, 0)
}

fn epilogue(site: &Site, link: &str, ranks: usize) -> Result<String> {
    let output = run(site.job(link, ranks).within(10), "no_room", "epilogue")?;
    let counts = output.labelled("early blocks: ").into_iter().map(str::parse::<u64>);
    let early = counts.sum::<Result<u64, _>>()?;
    ensure!(early > 0, "no block of an epilogue started early");
    // In each of six steps, 16 blocks put 8 tokens each.
    Ok(format!("{early} blocks started early{}", summary(&output, link, 6 * 16 * 8 * 7488)?))
}

/// There is one rank, since under MPS the first of two would shut the other out.
fn grid(site: &Site, link: &str) -> Result<String> {
    summary(&run(site.job(link, 1).within(10), "no_room", "grid")?, link, 3 * 4096 * 4096)
}

fn memory(site: &Site, link: &str) -> Result<String> {
    let output = run(site.job(link, 1).within(15), "no_room", "memory")?;
    let summary = summary(&output, link, 101 * 16)?;
    let warnings: Vec<_> =
        output.warnings().filter(|text| text.contains("private context")).collect();
    ensure!(
        warnings.len() == 1,
        "{summary}, but the warnings of a private context are {warnings:?}"
    );
    Ok(summary)
}

fn segments(job: Job, link: &str, place: &str) -> Result<String> {
    let output = run(job.within(15), "segments", place)?;
    // On `mlx5` the card executes the queues, so only it counts their bytes.
    output.require_queue_traffic(link, if link == "mlx5" { 0 } else { SEGMENT_BYTES })?;
    output.require_verdicts()
}

//! Checks of the plugin's tables under stock NCCL.

use anyhow::{Context, Result, ensure};

use super::output::Output;
use super::run::{Job, Site};
use super::{Check, Sharing};

const LINKS: [&str; 2] = ["local", "tcp"];
/// One release for each combination of table and device layout, with the GIN table that it takes.
const RELEASES: [(&str, u32); 6] = [
    ("2.28.9", 11),
    ("2.29.7", 12),
    ("2.30.4", 13),
    ("2.30.7", 14),
    ("2.31.2", 14),
    ("2.32.7", 15),
];
const MIB: u64 = 1 << 20;
/// The cases of `blocking.cu`.
pub(super) const BLOCKING_CALLS: &str = "plain synchronize streams free lazy-load";
/// The cases that also run with `CUDA_DEVICE_MAX_CONNECTIONS=1`.
pub(super) const ON_ONE_CONNECTION: &str = "plain queued";
/// The 19 sizes from 1 KiB to 256 MiB.
const FROM_1K: &str = "-b 1K -e 256M -f 2 -w 1 -n 3";

pub fn all() -> Vec<Check> {
    let mut checks = vec![Check::new("pytorch ddp".to_owned(), Sharing::Together, ddp)];
    let mut add = |name, sharing, body: super::Body| checks.push(Check { name, sharing, body });
    for link in LINKS {
        for (release, table) in RELEASES {
            add(
                format!("operations {release} {link}"),
                Sharing::Together,
                Box::new(move |site| operations(site.job(link, 2), release, table, link)),
            );
        }
        for release in ["2.28.9", "2.30.7", "2.32.7"] {
            for ranks in [2, 4] {
                let body = move |site: &Site| all_to_all(site.job(link, ranks), release, "3", link);
                add(
                    format!("alltoall {release} {link} {ranks} ranks"),
                    Sharing::Together,
                    Box::new(body),
                );
            }
        }
        for release in ["2.30.7", "2.32.7"] {
            let body = move |site: &Site| all_to_all(site.job(link, 2), release, "2", link);
            add(format!("proxy backend {release} {link}"), Sharing::Together, Box::new(body));
            add(
                format!("put-signal {release} {link}"),
                Sharing::Together,
                Box::new(move |site| put_signal(site, release, link)),
            );
        }
        add(
            format!("reduce-scatter 2.30.7 {link}"),
            Sharing::Together,
            Box::new(move |site| reduce_scatter(site, link)),
        );
        add(format!("bench {link}"), Sharing::Together, Box::new(move |site| bench(site, link)));
        let body = move |site: &Site| blocked(site.job(link, 1), link, BLOCKING_CALLS);
        add(format!("blocking 2.32.7 {link}"), Sharing::WithoutMps, Box::new(body));
        let body = move |site: &Site| {
            blocked(
                site.job(link, 1).with("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
                link,
                ON_ONE_CONNECTION,
            )
        };
        add(format!("one connection 2.32.7 {link}"), Sharing::WithoutMps, Box::new(body));
    }
    let body = |site: &Site| {
        operations(site.job("local", 3).with("GENEVER_ADDS", "owner"), "2.32.7", 15, "local")
    };
    add("operations 2.32.7 owner adds".to_owned(), Sharing::Together, Box::new(body));
    let body = |site: &Site| {
        let job = site
            .job("local", 2)
            .with("NCCL_NET_PLUGIN", "none")
            .with("NCCL_GIN_PLUGIN", site.library());
        all_to_all(job, "2.32.7", "3", "local")
    };
    add("gin plugin alone 2.32.7".to_owned(), Sharing::Together, Box::new(body));
    for (release, table) in [("2.27.7", 10), ("2.28.9", 11), ("2.32.7", 12)] {
        add(
            format!("net table {release} tcp"),
            Sharing::Together,
            Box::new(move |site| net_table(site, release, table)),
        );
    }
    checks
}

fn all_to_all(job: Job, release: &str, gin_type: &str, link: &str) -> Result<String> {
    let output = job
        .on(release)?
        .with("NCCL_GIN_TYPE", gin_type)
        .nccl_test("alltoall_perf", &format!("-R 2 -D 3 {FROM_1K}"))?;
    output.require_queue_traffic(link, 3 * 256 * MIB)?;
    output.require_rows(19)
}

fn reduce_scatter(site: &Site, link: &str) -> Result<String> {
    let job = site
        .job(link, 2)
        .on("2.30.7")?
        .with("NCCL_GIN_TYPE", "3")
        .with("NCCL_DEBUG_SUBSYS", "INIT,NET,TUNING");
    let output = job.nccl_test("reduce_scatter_perf", &format!("-R 2 {FROM_1K}"))?;
    ensure!(
        output.logs.iter().any(|log| log.contains("RailA2A_LsaLD")),
        "NCCL did not choose its GIN kernel"
    );
    output.require_queue_traffic(link, 128 * MIB)?;
    output.require_rows(19)
}

fn operations(job: Job, release: &str, table: u32, link: &str) -> Result<String> {
    let output = job.on(release)?.with("NCCL_GIN_TYPE", "3").program("operations", "")?;
    output.require_logged(&format!("gin plugin Genever (v{table})"))?;
    output.require_queue_traffic(link, 1024 * MIB)?;
    output.require_verdicts()?;
    Ok(format!(
        "{} contexts",
        output.labelled("contexts: ").first().context("no count of contexts")?
    ))
}

fn put_signal(site: &Site, release: &str, link: &str) -> Result<String> {
    let output = site.job(link, 3).on(release)?.program("put_signal", "")?;
    output.require_queue_traffic(link, 16 * MIB)?;
    output.require_verdicts()
}

fn net_table(site: &Site, release: &str, table: u32) -> Result<String> {
    let output = site
        .job("auto", 2)
        .on(release)?
        .nccl_test("all_reduce_perf", "-b 8 -e 256M -f 2 -w 1 -n 3")?;
    output.require_logged(&format!("net plugin Genever (v{table})"))?;
    output.require_net_traffic("tcp", 3 * 256 * MIB)?;
    output.require_rows(26)
}

fn ddp(site: &Site) -> Result<String> {
    let stock = site.stock_job("stock", 2).python("ddp.py", "")?;
    let ours = site.job("auto", 2).python("ddp.py", "")?;
    // 20 steps of 32 MiB of gradients.
    ours.require_net_traffic("tcp", 640 * MIB)?;
    let (expected, losses) = (stock.labelled("loss: "), ours.labelled("loss: "));
    ensure!(
        losses.len() == 40 && losses == expected,
        "the losses are {losses:?}, and {expected:?} without the plugin"
    );
    Ok("20 steps with the same losses, bit for bit".to_owned())
}

fn bench(site: &Site, link: &str) -> Result<String> {
    let arguments =
        ["bench", "all-reduce", "--ranks=3", "--min-bytes=12", "--max-bytes=16M"].map(Into::into);
    let output = site.job(link, 1).each_rank(&site.options.build.join("genever"), &arguments)?;
    for line in [&format!("link: {link}"), "Runs in GPU kernels", "Wrong elements: 0 OK"] {
        ensure!(output.text.contains(line), "the output lacks {line:?}");
    }
    Ok(String::new())
}

fn blocked(job: Job, link: &str, cases: &str) -> Result<String> {
    Ok(blocking(job, link, cases)?.1)
}

/// Runs `blocking.cu`, and returns its output and a summary.
pub(super) fn blocking(job: Job, link: &str, cases: &str) -> Result<(Output, String)> {
    let job = job.on("2.32.7")?.with("NCCL_GIN_TYPE", "3").with("CUDA_MODULE_LOADING", "LAZY");
    let output = job.within(20).program("blocking", cases)?;
    // Each case has 101 round trips of 8 bytes each way.
    let bytes = 101 * 16 * cases.split(' ').count() as u64;
    let warning = output.require_queue_traffic_on_any_path(link, bytes)?;
    let summary = output.require_verdicts()? + &warning;
    Ok((output, summary))
}

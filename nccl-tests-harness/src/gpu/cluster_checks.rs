//! Checks of the drop-in on two hosts of several ranks.

use anyhow::{Result, ensure};

use super::card::NicRecords;
use super::collective_checks::{GRAPHS, TESTS, compare_losses, preloaded, require_served};
use super::mlx5_checks::{GPU, VERBS};
use super::run::{Job, Site};
use super::{Check, RELEASE, Sharing};

const HOSTS: usize = 2;
const LINKS: [&str; 3] = ["tcp", "mlx5", "verbs"];
/// Four sizes that are no powers of two: from less than a vector to many pieces.
const SIZES: &str = "-b 136 -e 16M -f 43 -w 1 -n 2 -r 1";
const MIB: u64 = 1 << 20;

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name: String, body: super::Body| {
        checks.push(Check { name: format!("cluster {name}"), sharing: Sharing::Together, body });
    };
    for link in LINKS {
        for (width, test) in [2, 4].into_iter().flat_map(|width| TESTS.map(|test| (width, test))) {
            for (graphs, how) in GRAPHS {
                let body = move |site: &Site| nccl_test(site, (link, width), test, graphs, "");
                add(format!("{test} {link} {HOSTS}x{width} {how}"), Box::new(body));
            }
        }
        // 16-bit floats cross between hosts as partial results, and averages are divided only at the end.
        let body =
            move |site: &Site| nccl_test(site, (link, 2), "all_reduce", 0, "-d bfloat16 -o avg");
        add(format!("bf16 average {link}"), Box::new(body));
    }
    add("bytes between hosts".into(), Box::new(bytes_between_hosts));
    add("fsdp2 with tensor parallelism".into(), Box::new(training));
    checks
}

/// A job with the drop-in on hosts of `width` ranks. On an RDMA link, each host has a port for each rank.
fn cluster_job<'a>(
    site: &'a Site,
    link: &str,
    width: usize,
) -> Result<(Job<'a>, Option<NicRecords>)> {
    let job =
        preloaded(site, "genever", link, HOSTS * width).on_hosts_of(width).on(RELEASE)?.within(40);
    // The limit would hold for our kernels too.
    let job = job.with("NCCL_MAX_CTAS", "16");
    let Some(setup) = [GPU, VERBS].into_iter().find(|setup| setup.link == link) else {
        return Ok((job, None));
    };
    let (job, card) = setup.apply(site, job.with("VIRTUAL_CONNECTX_DEVICES", width.to_string()))?;
    Ok((job, Some(card)))
}

fn nccl_test(
    site: &Site,
    (link, width): (&str, usize),
    test: &str,
    graphs: u32,
    types: &str,
) -> Result<String> {
    let (job, card) = cluster_job(site, link, width)?;
    let output = job.nccl_test(&format!("{test}_perf"), &format!("{SIZES} {types} -G {graphs}"))?;
    output.require_rows(4)?;
    output.require_logged(&format!("collectives on {HOSTS} hosts store within each host"))?;
    // Of the longest call, at least one host's share crosses in each of its runs.
    match card {
        Some(card) => {
            card.require_carried(link, 16 * MIB).and(output.require_queue_traffic(link, 0))?
        }
        None => output.require_queue_traffic(link, 2 * MIB)?,
    }
    require_served(&output, false)
}

/// Each host must send an all-reduce's 16 MiB once. The job's calls are counted in the log.
fn bytes_between_hosts(site: &Site) -> Result<String> {
    let (job, card) = cluster_job(site, "mlx5", 4)?;
    let output = job.nccl_test("all_reduce_perf", "-b 16M -e 16M -w 0 -n 1")?;
    output.require_rows(1)?;
    let served = require_served(&output, false)?;
    let calls = served.split(' ').next().unwrap_or_default().parse::<u64>()? / 8;
    let carried = card.map_or(Ok(0), |card| card.require_carried("mlx5", calls * 32 * MIB))?;
    let each = carried as f64 / (calls * MIB) as f64;
    ensure!(each <= 34.0, "each of {calls} calls put {each} MiB through the card");
    Ok(format!("each of {calls} calls put {each:.3} MiB through the card"))
}

/// Tensors are shared within each host, and the model between the hosts.
fn training(site: &Site) -> Result<String> {
    // PyTorch's own NCCL is too old to let ranks of one host share a GPU.
    let nccl = site.options.releases.join(RELEASE).join("lib/libnccl.so.2");
    let stock = site.stock_job("stock", 2 * HOSTS).on_hosts_of(2).with("LD_PRELOAD", &nccl);
    let ours = cluster_job(site, "tcp", 2)?.0.within(90);
    let ours = ours.with("LD_PRELOAD", std::env::join_paths([site.library(), nccl])?);
    let (output, note) = compare_losses((stock, ours), ("llama.py", "2"), &["llama loss: "], 30)?;
    output.require_queue_traffic("tcp", 100 * MIB)?;
    Ok(note)
}

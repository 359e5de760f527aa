//! Checks of NCCL's own backend on the virtual ConnectX, and what other checks need to run on it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::run::{Job, Site};
use super::{Check, Sharing};

/// The 13 sizes from 1 KiB to 4 MiB.
const SIZES: &str = "-b 1K -e 4M -f 2 -w 1 -n 3";
const SUM_OF_SIZES: u64 = (8 << 20) - (1 << 10);
/// One warm-up; then, out of place and in place, a first call, three timed ones and a checked one.
const CALLS_PER_SIZE: u64 = 1 + 2 * (1 + 3 + 1);
const RANKS: usize = 2;

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    for release in ["2.30.7", "2.32.7"] {
        for link in ["infiniband", "roce"] {
            let name = format!("connectx built-in {release} {link}");
            let body = move |site: &Site| built_in(site, release, link);
            checks.push(Check::new(name, Sharing::Together, body));
        }
    }
    checks
}

/// The virtual ConnectX of one job, and what it has recorded.
pub(super) struct Card {
    records: PathBuf,
}

/// Puts a job on a virtual ConnectX whose `link` is `infiniband` or `roce`.
pub(super) fn on_virtual_connectx<'a>(
    site: &Site,
    job: Job<'a>,
    link: &str,
) -> Result<(Job<'a>, Card)> {
    let libraries = site.options.build.join("virtual-connectx");
    ensure!(
        libraries.join("libibverbs.so.1").exists(),
        "the virtual ConnectX is missing: run ci/virtual-connectx/build {}",
        libraries.display()
    );
    let records = job.folder().to_owned();
    let job = job
        .finding_libraries_in(libraries)?
        .with("VIRTUAL_CONNECTX_LINK", link)
        .with("VIRTUAL_CONNECTX_RECORD", &records)
        // The device has no sysfs, from which NCCL would learn GID types and its distance to the GPU.
        .with("NCCL_NET_GDR_LEVEL", "SYS");
    let job = if link == "roce" { job.with("NCCL_IB_GID_INDEX", "3") } else { job };
    Ok((job, Card { records }))
}

impl Card {
    /// One of the counts that docs/virtual-connectx.md lists, summed over the job's processes.
    pub(super) fn count(&self, name: &str) -> Result<u64> {
        let mut counts = Vec::new();
        for entry in std::fs::read_dir(&self.records)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "counts") {
                let text = std::fs::read_to_string(&path)?;
                let mut lines = text.lines().filter_map(|line| line.split_once(' '));
                let (_, count) = lines
                    .find(|(its, _)| *its == name)
                    .with_context(|| format!("{} has no {name}", path.display()))?;
                counts.push(count.trim().parse::<u64>()?);
            }
        }
        ensure!(!counts.is_empty(), "no process used the virtual ConnectX");
        Ok(counts.iter().sum())
    }

    /// Requires that no rule was broken and no queue pair failed.
    pub(super) fn require_clean(&self) -> Result<()> {
        for name in ["violations", "errors"] {
            let count = self.count(name)?;
            ensure!(count == 0, "the virtual ConnectX counted {count} {name}");
        }
        Ok(())
    }
}

fn built_in(site: &Site, release: &str, link: &str) -> Result<String> {
    let job = site
        .stock_job("nccl", RANKS)
        .on(release)?
        .with("NCCL_GIN_PLUGIN", "none")
        .with("NCCL_GIN_TYPE", "3");
    let (job, card) = on_virtual_connectx(site, job, link)?;
    let output = job.nccl_test("alltoall_perf", &format!("-R 2 -D 3 {SIZES}"))?;
    let figures = output.require_rows(13)?;
    // The GDAKI backend logs this for each queue pair that it creates.
    output.require_logged("reliable_db=")?;
    let loaded = |log: &String| log.contains("Successfully loaded external");
    ensure!(!output.logs.iter().any(loaded), "NCCL loaded a plugin");
    card.require_clean()?;
    // Only the GDAKI backend makes DEVX rings, and a rank sends its own share through the NIC too.
    let (executed, payload) =
        (card.count("wqe_bytes")?, RANKS as u64 * CALLS_PER_SIZE * SUM_OF_SIZES);
    ensure!(executed == payload, "the WQEs carried {executed} bytes, and the job moved {payload}");
    Ok(format!("{} WQEs carried {executed} bytes; {figures}", card.count("wqes")?))
}

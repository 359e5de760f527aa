//! Checks of NCCL's own backend on the virtual ConnectX.

use anyhow::{Result, ensure};

use super::card::on_virtual_connectx;
use super::run::Site;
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

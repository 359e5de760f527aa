//! Benchmarks in the conditions of real kernels: short puts on many contexts, a blocked context and a full GPU.

use anyhow::Result;

use super::RELEASE;
use super::record::Record;
use crate::gpu::plugin_checks::{BLOCKING_CALLS, ON_ONE_CONNECTION, blocking};
use crate::gpu::run::Site;

/// One rank without MPS puts tokens to itself.
pub fn tokens(site: &Site, link: &str) -> Result<String> {
    let mib: u64 = if link == "local" { 1024 } else { 128 };
    let job = site.job(link, 1).on(RELEASE)?.with("NCCL_GIN_TYPE", "3").within(20);
    let (output, mut record) = (job.program("token_puts", &mib.to_string())?, Record::default());
    // There are five runs of each of four sizes, and each falls a little short of the volume.
    let warning = output.require_queue_traffic_on_any_path(link, (19 * mib) << 20)?;
    output.require_verdicts()?;
    record.add_measured(&output)?;
    Ok(record.keep(site, &format!("tokens on {link}"))? + &warning)
}

/// Round trips while the application blocks its context. The case `plain` is the baseline.
pub fn blocked(site: &Site, link: &str) -> Result<String> {
    let mut record = Record::default();
    record.add_measured(&blocking(site.job(link, 1), link, BLOCKING_CALLS)?.0)?;
    let job = site
        .stock_job("one-connection", 1)
        .with("NCCL_NET_PLUGIN", site.library())
        .with("GENEVER_LINK", link)
        .with("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    record.add_measured_as("one connection, ", &blocking(job, link, ON_ONE_CONNECTION)?.0)?;
    record.keep(site, &format!("blocked context on {link}"))
}

/// Round trips while kernels hold every SM.
pub fn held(site: &Site, link: &str, ranks: usize) -> Result<String> {
    let job = site.job(link, ranks).on(RELEASE)?.with("NCCL_GIN_TYPE", "3").within(10);
    let (output, mut record) = (job.program("no_room", "round-trip")?, Record::default());
    let warning = output.require_queue_traffic_on_any_path(link, 101 * 8)?;
    output.require_verdicts()?;
    record.add_measured(&output)?;
    Ok(record.keep(site, &format!("every SM held on {link} {ranks} ranks"))? + &warning)
}

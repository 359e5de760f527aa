//! DeepEP's dispatch and combine on `local`, beside its own NVLink path.

use anyhow::{Result, ensure};

use super::record::Record;
use crate::gpu::deepep_checks::with_deepep;
use crate::gpu::run::Site;

/// What a rank puts for one dispatch of 4,096 tokens, most of which have an expert at the other rank.
const DISPATCHED: u64 = 3000 * 7168;

pub fn beside_nvlink(site: &Site) -> Result<String> {
    let (mut ours, mut theirs) = (Record::default(), Record::default());
    let job = with_deepep(site, site.genever_run("local", 2).on_hosts_of(1))?;
    let output = job.within(60).python("deepep_speed.py", "")?;
    let warning = output.require_queue_traffic_on_any_path("local", 30 * DISPATCHED)?;
    output.require_verdicts()?;
    ours.add_measured(&output)?;

    let job = site.stock_job("nvlink", 2).on_hosts_of(2).with("EP_DISABLE_GIN", "1");
    let output = with_deepep(site, job)?.within(60).python("deepep_speed.py", "")?;
    output.require_logged(" nNodes 1 ")?;
    output.require_verdicts()?;
    theirs.add_measured(&output)?;

    ensure!(
        ours.figures.keys().eq(theirs.figures.keys()),
        "the two sides measured different things"
    );
    let mut record = Record::default();
    for ((name, &time), &peer) in ours.figures.iter().zip(theirs.figures.values()) {
        let work = name.trim_end_matches(", us");
        record.figures.extend([
            (name.clone(), time),
            (format!("{work}, NVLink path, us"), peer),
            (format!("{work}, over the NVLink path"), time / peer),
        ]);
    }
    let time = |name: &str| ours.figures.get(name).copied().unwrap_or(f64::NAN);
    let slowdown = time("graph after 20 ms, us") / time("graph back to back, us");
    record.figures.insert("graph after 20 ms, over back to back".to_owned(), slowdown);
    Ok(record.keep(site, "deepep on local")? + &warning)
}

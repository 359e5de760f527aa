//! The check of failover: two ranks in network namespaces, whose two links are cut and restored in turn.

use std::process::Command;

use anyhow::{Result, ensure};

use super::collective_checks::{preloaded, require_served};
use super::run::Site;
use super::{Check, Sharing, Skipped};

const OWN_NETWORK: [&str; 2] = ["unshare", "--net"];

pub fn all() -> Vec<Check> {
    // The MPS server would be in another network namespace than its clients.
    vec![Check::new("paths pytorch".to_owned(), Sharing::WithoutMps, training)]
}

/// `two_links.py` makes the cuts, and fails unless each of them moves the traffic.
fn training(site: &Site) -> Result<String> {
    let trial = Command::new(OWN_NETWORK[0]).args([OWN_NETWORK[1], "ip", "link"]).output();
    if !trial.is_ok_and(|trial| trial.status.success()) {
        return Err(Skipped("root, `unshare` and `ip`").into());
    }
    let stock = site.stock_job("stock", 2).within(180).python("ddp.py", "")?;
    let job = preloaded(site, "genever", "tcp", 2).with("NCCL_SOCKET_IFNAME", "wire");
    let ours = job.through(OWN_NETWORK.map(Into::into)).within(180).python("ddp.py", "cut")?;

    let cuts = ours.labelled("cut: ");
    ensure!(cuts.len() == 4, "each rank should have seen two cuts: {cuts:?}");
    // There are 20 steps with 32 MiB of gradients each.
    ours.require_queue_traffic_on_any_path("tcp", 640 << 20)?;
    let (expected, losses) = (stock.labelled("loss: "), ours.labelled("loss: "));
    ensure!(
        losses.len() == 40 && losses == expected,
        "the losses are {losses:?}, and {expected:?} undisturbed under stock NCCL"
    );
    let served = require_served(&ours, false)?;
    Ok(format!("the same losses, bit for bit; {}; {}; {served}", cuts[2], cuts[1]))
}

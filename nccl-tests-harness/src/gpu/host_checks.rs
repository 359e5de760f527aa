//! Checks of hosts that have several ranks.

use anyhow::Result;

use super::run::Site;
use super::{Check, Sharing};

const HOSTS: usize = 2;
/// What a rank of `hosts.cu` puts to each member of a team.
const SHARE: u64 = 1 << 20;

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    for link in ["local", "tcp"] {
        for (ranks, cross_nic) in [(2, true), (4, true), (2, false)] {
            let rails = if cross_nic { "" } else { " separate rails" };
            let name = format!("hosts {HOSTS}x{ranks}{rails} {link}");
            let body = move |site: &Site| gather_and_reduce(site, link, ranks, cross_nic);
            checks.push(Check::new(name, Sharing::Together, body));
        }
    }
    checks
}

/// With `NCCL_CROSS_NIC=0`, NCCL lets a kernel address only its own rail.
fn gather_and_reduce(
    site: &Site,
    link: &str,
    ranks_per_host: usize,
    cross_nic: bool,
) -> Result<String> {
    let ranks = HOSTS * ranks_per_host;
    let job = site.genever_run(link, ranks).on_hosts_of(ranks_per_host).on("2.32.7")?.within(25);
    let (job, teams, peers) = if cross_nic {
        (job, "rail world", HOSTS + ranks)
    } else {
        (job.with("NCCL_CROSS_NIC", "0"), "rail", HOSTS)
    };
    let output = job.program("hosts", &format!("{ranks_per_host} {teams}"))?;
    output.require_logged(&format!(" nNodes {HOSTS} "))?;
    output.require_queue_traffic(link, peers as u64 * SHARE)?;
    output.require_verdicts()
}

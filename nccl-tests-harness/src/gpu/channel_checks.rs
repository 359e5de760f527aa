//! Checks that NCCL builds the same channels over the net table as over its own IB transport.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::card::{NicRecords, on_virtual_connectx};
use super::output::Output;
use super::run::{Job, Site};
use super::{Check, RELEASE, Sharing};

const RANKS: usize = 2;
const PORTS: usize = 4;
/// The 3 sizes from 1 MiB to 4 MiB.
const SIZES: &str = "-b 1M -e 4M -f 2 -w 1 -n 2";
/// What each rank sends in the timed calls at the largest size.
const SENT: u64 = 2 * (4 << 20);

/// A host's cards.
#[derive(Clone, Copy)]
struct Cards {
    link: &'static str,
    /// NCCL merges the ports of a card.
    ports_per_card: usize,
}

/// What NCCL made of the cards in one job.
#[derive(PartialEq)]
struct Outcome {
    /// The log's lines about channels, without the transport's name.
    channels: BTreeSet<String>,
    /// The ports that carried a share of the payload.
    ports: Vec<usize>,
}

pub fn all() -> Vec<Check> {
    let check = |ports: &str, cards| {
        Check::new(format!("channels {ports} ports"), Sharing::Together, move |site| {
            compare(site, cards)
        })
    };
    vec![
        check("separate", Cards { link: "infiniband", ports_per_card: 1 }),
        check("merged", Cards { link: "roce", ports_per_card: 2 }),
    ]
}

fn compare(site: &Site, cards: Cards) -> Result<String> {
    let (output, card) = all_reduce(site, site.stock_job("nccl", RANKS), cards)
        .context("over NCCL's IB transport")?;
    let theirs = Outcome::read(&output, &card, "IB")?;
    let (output, card) =
        all_reduce(site, site.job("verbs", RANKS), cards).context("over the net table")?;
    let ours = Outcome::read(&output, &card, "Genever")?;
    ensure!(
        ours == theirs,
        "the channels differ\nover NCCL's IB transport, {theirs}\nover the net table, {ours}"
    );
    // A merged device has an index after those of the ports.
    let is_merged = |line: &String| device_of(line).is_some_and(|device| device >= PORTS);
    ensure!(
        ours.channels.iter().any(is_merged) == (cards.ports_per_card > 1)
            && ours.ports.len() >= cards.ports_per_card,
        "NCCL has not grouped the ports by card: over both transports, {ours}"
    );
    output.require_net_traffic("verbs", SENT)?;
    card.require_clean()?;
    Ok(format!("the same {} lines of channels, over ports {:?}", ours.channels.len(), ours.ports))
}

fn all_reduce<'a>(site: &Site, job: Job<'a>, cards: Cards) -> Result<(Output, NicRecords)> {
    let (job, card) = on_virtual_connectx(site, job.on(RELEASE)?.on_hosts_of(1), cards.link)?;
    let sysfs = job.folder().join("sysfs");
    let topology = job.folder().join("topology.xml");
    let output = job
        .with("LD_PRELOAD", site.options.build.join("virtual-connectx/libconnectx-sysfs.so"))
        .with("VIRTUAL_CONNECTX_SYSFS", sysfs)
        .with("VIRTUAL_CONNECTX_DEVICES", PORTS.to_string())
        .with("VIRTUAL_CONNECTX_PORTS_PER_CARD", cards.ports_per_card.to_string())
        // A card is then much slower than the GPU's link, so that NCCL has reason to use several.
        .with("VIRTUAL_CONNECTX_LANES", "2")
        .with("VIRTUAL_CONNECTX_NUMA_NODE", numa_node_of_gpu().unwrap_or(-1).to_string())
        .with("VIRTUAL_CONNECTX_ECE", "3")
        .with("NCCL_DEBUG_SUBSYS", "INIT,NET,GRAPH")
        .with("NCCL_TOPO_DUMP_FILE", topology)
        .within(40)
        .nccl_test("all_reduce_perf", SIZES)?;
    output.require_rows(3)?;
    Ok((output, card))
}

fn numa_node_of_gpu() -> Option<i32> {
    let query = ["--id=0", "--format=csv,noheader", "--query-gpu=pci.bus_id"];
    let printed =
        String::from_utf8(Command::new("nvidia-smi").args(query).output().ok()?.stdout).ok()?;
    // nvidia-smi gives the domain eight digits, and Linux four.
    let address = printed.trim().get(4..)?.to_lowercase();
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/numa_node"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// Returns the lines of `log` that give a ring or one of its connections, with `transport` replaced by `*`.
fn channels<'a>(log: &'a str, transport: &str) -> impl Iterator<Item = String> + use<'a> {
    let named = format!(" via NET/{transport}/");
    let lines = log.lines().filter_map(|line| line.split_once("NCCL INFO Channel "));
    lines.map(move |(_, channel)| channel.trim().replace(&named, " via NET/*/"))
}

/// Returns the device of a line that [`channels`] has given.
fn device_of(channel: &str) -> Option<usize> {
    channel.split_once(" via NET/*/")?.1.split(['/', '(']).next()?.parse().ok()
}

impl Outcome {
    fn read(output: &Output, card: &NicRecords, transport: &str) -> Result<Self> {
        let channels = output.logs.iter().flat_map(|log| channels(log, transport)).collect();
        let sent = (0..PORTS).map(|port| card.count(&format!("sent_bytes_{port}")));
        let sent = sent.collect::<Result<Vec<_>>>()?;
        // Probes and control messages are far less than this.
        let share = sent.iter().sum::<u64>() / 100;
        let outcome =
            Self { channels, ports: (0..PORTS).filter(|&port| sent[port] > share).collect() };
        let uses_it = outcome.channels.iter().any(|line| device_of(line).is_some());
        ensure!(uses_it, "no channel goes over NET/{transport}: {outcome}");
        Ok(outcome)
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "ports {:?} carry these channels:", self.ports)?;
        self.channels.iter().try_for_each(|line| write!(formatter, "\n  {line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The formats are those of NCCL's `transport/net.cc`.
    #[test]
    fn only_the_named_transport_counts() {
        let log = "h:1:2 [0] NCCL INFO Channel 00/04 : 0 1\n\
            h:1:2 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[0] [send] via NET/IB/5(1)/GDRDMA\n\
            h:1:2 [0] NCCL INFO 4 coll channels\n\
            h:1:2 [0] NCCL INFO Channel 01/0 : 1[0] -> 0[0] [receive] via NET/IB/4";
        let devices =
            |transport| channels(log, transport).map(|line| device_of(&line)).collect::<Vec<_>>();
        assert_eq!(devices("IB"), [None, Some(5), Some(4)]);
        assert_eq!(devices("Genever"), [None; 3]);
    }
}

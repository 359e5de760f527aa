//! The collectives on hosts of several ranks, and the bytes that they send between the hosts.
//!
//! The bytes are counted outside the library: by Linux between namespaces, and by the virtual ConnectX.

use std::path::Path;

use serde_json::Value;

use crate::network::{Host, INTERFACE, Network};
use crate::support::{failed, genever, genever_behind, succeeded};

const LAYOUTS: [&[usize]; 2] = [&[8; 4], &[3, 1, 4]];
const COLLECTIVES: [&str; 5] =
    ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"];
/// The ports of a host on the virtual ConnectX.
const PORTS: usize = 8;

/// The fewest bytes that can cross between hosts of these `sizes`, in a call of `bytes` bytes.
fn lower_bound(collective: &str, sizes: &[usize], bytes: usize) -> usize {
    let ranks: usize = sizes.iter().sum();
    match collective {
        "all-reduce" => 2 * (sizes.len() - 1) * bytes,
        "all-to-all" => sizes.iter().map(|size| size * (ranks - size) * bytes / ranks).sum(),
        _ => (sizes.len() - 1) * bytes,
    }
}

/// A length at which the set-up's own bytes matter little.
fn length(collective: &str) -> usize {
    if collective == "all-to-all" { 3 << 19 } else { 6 << 20 }
}

fn options(collective: &str) -> String {
    format!("bench {collective} --json --min-bytes {0} --max-bytes {0}", length(collective))
}

/// Checks a report, and that the `measured` bytes of all its calls are within 5% of the fewest possible.
#[track_caller]
fn check(report: &str, collective: &str, sizes: &[usize], measured: u64) {
    let report: Value = serde_json::from_str(report).unwrap();
    let (row, least) = (&report["rows"][0], lower_bound(collective, sizes, length(collective)));
    assert_eq!((&report["hosts"], &row["wrong"]), (&sizes.len().into(), &0.into()), "{report}");
    assert_eq!(row["bytes_between_hosts"], least, "{collective} on {sizes:?}");
    let ratio = measured as f64 / (least as f64 * row["calls"].as_f64().unwrap());
    println!("{collective} on {sizes:?}: {ratio:.4} times the lower bound");
    assert!(
        (1.0..1.05).contains(&ratio),
        "{collective} on {sizes:?}: {ratio} times the lower bound"
    );
}

#[test]
#[ignore = "starts 32 ranks: ci/test-collectives runs it"]
fn between_namespaces_long_calls_send_the_fewest_bytes() {
    for (sizes, collective) in
        LAYOUTS.into_iter().flat_map(|sizes| COLLECTIVES.map(|it| (sizes, it)))
    {
        let Some(network) = Network::of(sizes.len()) else { return };
        // The ranks go round the hosts, so no host has consecutive ones.
        let rounds =
            (0..PORTS).flat_map(|round| (0..sizes.len()).filter(move |&host| round < sizes[host]));
        let hosts: Vec<_> = rounds.collect();
        let start = |(rank, &host): (usize, &usize)| {
            let arguments = format!(
                "{} --rank {rank} --ranks {} --root 192.0.2.1:7700",
                options(collective),
                hosts.len()
            );
            let mut command = genever_behind(&network.0[host].enter(""), &arguments);
            command
                .envs([("NCCL_SOCKET_IFNAME", INTERFACE), ("GENEVER_TCP_STREAMS", "1")])
                .spawn()
                .unwrap()
        };
        let ranks: Vec<_> = hosts.iter().enumerate().map(start).collect();
        let report: String =
            ranks.into_iter().map(|it| succeeded(it.wait_with_output().unwrap())).collect();
        check(&report, collective, sizes, network.0.iter().map(Host::bytes_received).sum());
    }
}

/// Returns what each port has sent, summed over the hosts.
fn sent_by_port(records: &Path) -> [u64; PORTS] {
    let mut sent = [0; PORTS];
    let files = std::fs::read_dir(records).unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|it| it == "counts")) {
        for line in std::fs::read_to_string(file).unwrap().lines() {
            if let Some((port, bytes)) =
                line.strip_prefix("sent_bytes_").and_then(|it| it.split_once(' '))
            {
                sent[port.parse::<usize>().unwrap()] += bytes.trim().parse::<u64>().unwrap();
            }
        }
    }
    sent
}

/// Runs a long call with a port for each rank, checks its report, and returns what the ports have sent.
fn on_rails(collective: &str, sizes: &[usize], link: &str, cabling: &str) -> [u64; PORTS] {
    let (records, hosts) =
        (tempfile::tempdir().unwrap(), Vec::from_iter(sizes.iter().map(usize::to_string)));
    let mut command =
        genever(&format!("{} --link {link} --hosts {}", options(collective), hosts.join("+")));
    command.env("VIRTUAL_CONNECTX_RECORD", records.path()).envs([
        ("VIRTUAL_CONNECTX_DEVICES", "8"),
        ("VIRTUAL_CONNECTX_RAILS", cabling),
        ("NCCL_CROSS_NIC", if cabling == "meet" { "2" } else { "0" }),
    ]);
    let report = succeeded(command.output().unwrap());
    let sent = sent_by_port(records.path());
    check(&report, collective, sizes, sent.iter().sum());
    sent
}

#[track_caller]
fn assert_shares(collective: &str, sent: &[u64], shares: &[f64]) {
    let unit = sent.iter().sum::<u64>() as f64 / shares.iter().sum::<f64>();
    let is_near = |(&bytes, share): (&u64, &f64)| {
        (bytes as f64 - share * unit).abs() <= 0.02 * share.max(1.0) * unit
    };
    assert!(sent.iter().zip(shares).all(is_near), "{collective}: the ports sent {sent:?}");
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_four_hosts_of_eight_load_their_rails_alike() {
    for (collective, link) in COLLECTIVES.into_iter().zip(["mlx5", "verbs"].into_iter().cycle()) {
        assert_shares(collective, &on_rails(collective, LAYOUTS[0], link, "apart"), &[1.0; PORTS]);
    }
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_uneven_hosts_each_load_their_own_ports_alike() {
    for (collective, link) in COLLECTIVES.into_iter().zip(["verbs", "mlx5"].into_iter().cycle()) {
        let sent = on_rails(collective, LAYOUTS[1], link, "meet");
        // In eighths of the vector, a host of n ranks sends n parts to each of two hosts for an all-gather,
        // and 8 - n parts for a reduce-scatter. Port p is used by the hosts with more than p ranks.
        let by_host = |ranks: usize| match collective {
            "all-gather" => Some(2 * ranks),
            "reduce-scatter" => Some(8 - ranks),
            "all-reduce" => Some(8 + ranks),
            _ => None,
        };
        let share = |port| -> Option<f64> {
            let users = LAYOUTS[1].iter().filter(|&&ranks| ranks > port);
            users.map(|&ranks| Some(by_host(ranks)? as f64 / ranks as f64)).sum()
        };
        if let Some(shares) = (0..PORTS).map(share).collect::<Option<Vec<_>>>() {
            assert_shares(collective, &sent, &shares);
        }
    }
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_uneven_hosts_keep_to_the_rail_that_all_have() {
    for collective in COLLECTIVES {
        let sent = on_rails(collective, LAYOUTS[1], "mlx5", "apart");
        assert_shares(
            collective,
            &sent,
            &std::array::from_fn::<_, PORTS, _>(|port| f64::from(port == 0)),
        );
    }
}

#[test]
fn the_table_of_several_hosts_shows_the_bytes_between_them() {
    let table = succeeded(
        genever("bench all-gather --hosts 2 --min-bytes 4K --max-bytes 4K").output().unwrap(),
    );
    assert!(table.starts_with("# all-gather (float), ranks: 4, hosts: 2, link: tcp\n"), "{table}");
    let row = table.lines().find(|line| !line.starts_with('#')).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace().skip(5)), ["0", "4096"], "{table}");
}

#[test]
fn hosts_that_do_not_fit_the_job_are_refused() {
    for (options, complaint) in [
        ("--hosts 3 --ranks 2", "--hosts 3 needs at least as many ranks, and there are 2"),
        ("--hosts 3+1 --ranks 5", "--hosts lists 4 ranks, and there are 5"),
        ("--hosts 0", "such as 3+1+4"),
        ("--hosts 2 --link local", "give --link tcp"),
    ] {
        failed(genever(&format!("bench all-reduce {options}")).output().unwrap(), &[complaint]);
    }
}

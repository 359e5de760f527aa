//! The main job across two hosts, which are network namespaces.

use std::process::Output;
use std::time::Duration;

use crate::network::{Host, INTERFACE, Network};
use crate::support::{check_report, failed, genever_behind, succeeded};

impl Network {
    /// Runs one job, with each rank on the host that `placement` gives it.
    fn run(&self, placement: &[usize], options: &str) -> Vec<Output> {
        self.run_behind("", placement, options)
    }

    /// The same, with each rank started by `wrapper`.
    fn run_behind(&self, wrapper: &str, placement: &[usize], options: &str) -> Vec<Output> {
        let start = |(rank, &host): (usize, &usize)| {
            let arguments = format!(
                "bench all-reduce --rank {rank} --ranks {} --root 192.0.2.1:7700 --json {options}",
                placement.len()
            );
            let mut command = genever_behind(&self.0[host].enter(wrapper), &arguments);
            command.env("NCCL_SOCKET_IFNAME", INTERFACE).spawn().unwrap()
        };
        let ranks: Vec<_> = placement.iter().enumerate().map(start).collect();
        ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect()
    }
}

fn both_links_are_used(placement: &[usize]) {
    let Some(network) = Network::new() else { return };
    for bytes in [12, 2_400_004] {
        let outputs = network.run(placement, &format!("--min-bytes {bytes} --max-bytes {bytes}"));
        // Only rank 0 prints.
        let report: String = outputs.into_iter().map(succeeded).collect();
        check_report(&report, "local+tcp", placement.len(), &[bytes]);
    }
    assert!(network.0.iter().all(|host| host.bytes_received() > 2_400_004));
}

#[test]
fn two_hosts_of_one_rank() {
    let Some(network) = Network::new() else { return };
    let outputs = network.run(&[0, 1], "--link tcp --min-bytes 1M --max-bytes 2M");
    let report: String = outputs.into_iter().map(succeeded).collect();
    check_report(&report, "tcp", 2, &[1 << 20, 2 << 20]);
    assert!(network.0.iter().all(|host| host.bytes_received() > 3 << 20));
}

#[test]
fn two_hosts_of_two_ranks_mix_both_links() {
    both_links_are_used(&[0, 0, 1, 1]);
}

#[test]
fn ranks_may_alternate_between_hosts() {
    both_links_are_used(&[0, 1, 0]);
}

/// As with a container for each GPU, on the host's network.
#[test]
fn ranks_that_cannot_see_each_others_processes_use_the_local_link() {
    let Some(network) = Network::new() else { return };
    let outputs =
        network.run_behind("unshare --pid --fork", &[0, 0], "--min-bytes 1M --max-bytes 1M");
    let report: String = outputs.into_iter().map(succeeded).collect();
    check_report(&report, "local", 2, &[1 << 20]);
}

#[test]
fn the_local_link_is_refused_between_hosts() {
    let Some(network) = Network::new() else { return };
    for output in network.run(&[0, 1], "--link local") {
        failed(output, &["GENEVER_LINK=local", "192.0.2."]);
    }
}

/// Debian's hosts file gives a host's own name a loopback address.
#[test]
fn a_root_whose_name_is_loopback_at_rank_0_is_reached_from_afar() {
    let Some(network) = Network::new() else { return };
    let folder = tempfile::tempdir().unwrap();
    let start = |(rank, address): (usize, &str)| {
        let hosts = folder.path().join(address);
        std::fs::write(&hosts, format!("{address} first.test\n")).unwrap();
        let mut prefix = network.0[rank].enter("unshare --mount sh -c");
        prefix.extend([
            r#"mount --bind "$0" /etc/hosts && exec "$@""#.to_owned(),
            hosts.display().to_string(),
        ]);
        let options =
            format!("--rank {rank} --root first.test:7700 --min-bytes 8 --max-bytes 8 --json");
        genever_behind(&prefix, &format!("bench all-reduce {options}")).spawn().unwrap()
    };
    let ranks: Vec<_> = ["127.0.1.1", "192.0.2.1"].into_iter().enumerate().map(start).collect();
    let report: String =
        ranks.into_iter().map(|it| succeeded(it.wait_with_output().unwrap())).collect();
    check_report(&report, "local+tcp", 2, &[8]);
}

#[test]
fn the_subnet_of_nccls_root_chooses_the_interface() {
    let Some(network) = Network::new() else { return };
    for (host, number) in network.0.iter().zip(1..) {
        // This leads nowhere, and by its name it beats the wire, which is renamed like a bridge.
        host.ip("link add eno1 type veth peer name veth9").unwrap();
        host.ip(&format!("address add 198.51.100.{number}/30 dev eno1")).unwrap();
        for command in ["link set veth9 up", "link set eno1 up", "link set wire0 down"] {
            host.ip(command).unwrap();
        }
        host.ip("link set wire0 name br-ex up").unwrap();
    }
    let is_up = |host: &Host| host.ip("link show up").unwrap().matches("state UP").count() == 3;
    let pause = |_: &_| std::thread::sleep(Duration::from_millis(20));
    assert!((0..3000).inspect(pause).any(|_| network.0.iter().all(is_up)));
    let start = |rank: usize| {
        let options =
            format!("--rank {rank} --root 192.0.2.1:7700 --min-bytes 8 --max-bytes 8 --json");
        let mut command =
            genever_behind(&network.0[rank].enter(""), &format!("bench all-reduce {options}"));
        command
            .envs([("NCCL_COMM_ID", "192.0.2.1:7701"), ("GENEVER_TIMEOUT", "30")])
            .spawn()
            .unwrap()
    };
    let report = [0, 1].map(start).map(|rank| succeeded(rank.wait_with_output().unwrap())).concat();
    check_report(&report, "local+tcp", 2, &[8]);
}

#[test]
fn ranks_with_equal_pids_each_write_a_trace() {
    let Some(network) = Network::new() else { return };
    let folder = tempfile::tempdir().unwrap();
    let wrapper =
        format!("env GENEVER_TRACE={}/t.json unshare --pid --fork", folder.path().display());
    let outputs = network.run_behind(&wrapper, &[0; 3], "--min-bytes 8 --max-bytes 8");
    check_report(&outputs.into_iter().map(succeeded).collect::<String>(), "local", 3, &[8]);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 3);
}

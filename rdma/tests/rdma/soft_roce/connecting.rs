use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use genever_rdma::*;
use zerocopy::IntoBytes;

use super::{Network, nics, sysfs};
use crate::support::*;

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn discovery_agrees_with_the_kernel() {
    let found = discover(&settings(""));
    assert_eq!(found.nics.len(), 2);
    for (nic, (name, host)) in found.nics.iter().zip([("rxe0", 1), ("rxe1", 2)]) {
        let port = nic.properties();
        assert_eq!((&*port.name, port.port, port.link_layer), (name, 1, LinkLayer::Ethernet));
        assert_eq!(port.gid.to_canonical(), Ipv4Addr::new(10, 99, 0, host));
        let guid = sysfs(&format!("{name}/node_guid")).replace(':', "");
        assert_eq!(format!("{:016x}", port.guid), guid);
        let rate = sysfs(&format!("{name}/ports/1/rate"));
        assert!(
            rate.starts_with(&format!("{} Gb/sec", f64::from(port.speed_mbps) / 1e3)),
            "{rate}"
        );
        assert!(port.atomics && !port.dma_buf);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_gid_that_moves_to_index_12_behind_a_gap_is_found() {
    let network = Network::new();
    let (a, discovered_before) = nics("");
    let fillers = |verb: &str| -> String {
        (1..=11).map(|host| format!("address {verb} 169.254.0.{host}/32 dev roce1\n")).collect()
    };
    let entry = |index: u8| sysfs(&format!("rxe1/ports/1/gids/{index}"));
    network.ip(&format!("address del 10.99.0.2/24 dev roce1\n{}", fillers("add")));
    wait(|| entry(11).contains("a9fe").then_some(()));
    network.ip(&format!("address add 10.99.0.2/24 dev roce1\n{}", fillers("del")));
    wait(|| (entry(12).ends_with("0a63:0002") && !entry(11).contains("a9fe")).then_some(()));
    let _restored_routes = Network::new();

    assert_carries_data(&a, &nic("rxe1", ""));
    assert_carries_data(&a, &discovered_before);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn ports_with_mtus_of_1024_and_4096_use_the_smaller() {
    let network = Network::new();
    network.ip("link set roce1 mtu 1500");
    let (a, b) = nics("");
    // The cable drops a packet that is too long for its port.
    assert_carries_data(&a, &b);
    assert_carries_data(&b, &a);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_port_that_is_down_is_left_out_with_the_reason() {
    let network = Network::new();
    network.ip("link set roce0 down");
    assert_mentions(left_out("rxe0 port 1", ""), &["the port is down"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_port_without_a_usable_gid_is_left_out_with_the_reason() {
    let network = Network::new();
    network.ip("address del 10.99.0.1/24 dev roce0");
    wait(|| (discover(&settings("")).nics.len() == 1).then_some(()));
    assert_mentions(left_out("rxe0 port 1", ""), &["no usable GID", "IP address"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_failed_transition_is_explained_and_repeated() {
    let _network = Network::new();
    let (a, b) = nics("NCCL_IB_MQP_RETRY_CNT=2");
    let mut dialer = Handshake::<RdmaStream>::dial(&a, ConnectOptions::default()).unwrap();
    let listener =
        Handshake::<RdmaStream>::answer(&b, ConnectOptions::default(), dialer.address()).unwrap();
    // Nobody on the veth pair answers ARP for this address.
    let mut absent = listener.address().clone();
    let bytes = absent.as_mut_bytes();
    let gid = bytes.windows(16).position(|bytes| bytes == b.properties().gid.octets()).unwrap();
    bytes[gid + 15] = 77;

    let first = dialer.meet(&absent).unwrap_err().to_string();
    let parts = ["INIT to RTR", "rxe0 port 1", "10.99.0.1", "10.99.0.77", "NCCL_IB_GID_INDEX"];
    assert_mentions(&first, &parts);
    assert_eq!(dialer.poll().err().unwrap().to_string(), first);
    assert_eq!(dialer.meet(listener.address()).unwrap_err().to_string(), first);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn the_probe_finds_a_path_that_drops_all_data() {
    let network = Network::new();
    network.drop_packets_from_rxe0();
    let options = ConnectOptions { deadline: Duration::from_secs(1), ..ConnectOptions::default() };
    // First the deadline passes, then the retries run out. Soft-RoCE takes 7 retries as endless.
    let impatient = "NCCL_IB_TIMEOUT=8 NCCL_IB_RETRY_CNT=3";
    for (assignment, problem) in [("", "not acknowledged"), (impatient, "probe failed")] {
        let (a, b) = nics(assignment);
        let (mut dialer, mut listener) =
            exchange::<RdmaStream, RdmaStream>(&a, &b, options).unwrap();
        let error = wait(|| dialer.poll().transpose()).err().unwrap();
        assert_mentions(error, &[problem, "rxe0 port 1", "rxe1 port 1", "UDP port 4791"]);
        let error = wait(|| listener.poll().transpose()).err().unwrap();
        assert_mentions(error, &["did not arrive", "10.99.0.1", "10.99.0.2"]);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run ci/test-rdma"]
fn a_capture_shows_roce_v2_with_the_traffic_class_that_was_set() {
    let _network = Network::new();
    let mut tcpdump = Command::new("timeout")
        .args("30 tcpdump -Z root --immediate-mode -n -v -c 8 -i roce0 udp".split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut messages = BufReader::new(tcpdump.stderr.take().unwrap()).lines();
    assert!(messages.any(|line| line.unwrap().contains("listening on")));

    let assignments = "NCCL_IB_TC=32 NCCL_GIN_IB_TC=104";
    let traffic_class = settings(assignments).traffic_class(Traffic::Gin, -1).unwrap();
    let (a, b) = nics(assignments);
    let options = ConnectOptions { traffic_class, ..ConnectOptions::default() };
    finish::<OneSided, OneSided>(exchange(&a, &b, options).unwrap());

    let capture = String::from_utf8(tcpdump.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(capture.matches("IP (tos 0x68,").count(), 8, "{capture}");
    assert_eq!(capture.matches(".4791: UDP").count(), 8, "{capture}");
    assert_mentions(capture, &["> 10.99.0.1.4791", "> 10.99.0.2.4791"]);
}

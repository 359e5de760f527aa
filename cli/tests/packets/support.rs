//! What several tests share.

use std::net::{SocketAddr, UdpSocket};
use std::process::Command;
use std::time::{Duration, Instant};

use genever_harness::tables::wait_for;
use genever_packets::{PacketCounts, Port, PortOptions, Space};

use crate::command::behind;
use crate::network::{INTERFACE, Network};

pub const PATIENCE: Duration = Duration::from_secs(30);
/// The Ethernet address of the host on which a test runs.
pub const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// Holds the command that enters the other host, in a test that has moved to its own.
const OTHER_HOST: &str = "PACKETS_OTHER_HOST";

/// Options whose socket buffer every system grants.
pub fn udp(address: &str) -> PortOptions {
    let mut options = PortOptions::udp(address.parse().unwrap());
    options.socket_bytes = 200_000;
    options
}

pub fn open(options: &PortOptions) -> Port {
    Port::open(&Space::host(), options).unwrap()
}

pub fn refusal(options: &PortOptions) -> String {
    Port::open(&Space::host(), options).unwrap_err().to_string()
}

/// A socket on loopback that is connected to `port`.
pub fn client(port: &Port) -> UdpSocket {
    let address = port.address().unwrap();
    let socket = UdpSocket::bind(SocketAddr::new(address.ip(), 0)).unwrap();
    socket.connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Bytes that differ for each seed.
pub fn bytes(seed: usize, length: usize) -> Vec<u8> {
    let mut generator = fastrand::Rng::with_seed(seed as u64);
    (0..length).map(|_| generator.u8(..)).collect()
}

/// Takes and releases `count` packets of queue 0.
pub fn take(port: &Port, count: usize) -> Vec<Vec<u8>> {
    let batch = port.queue(0).unwrap().receive(count as u32, count as u32, PATIENCE);
    batch.unwrap().unwrap().iter().map(|packet| packet.bytes().to_vec()).collect()
}

#[track_caller]
pub fn counts_once(port: &Port, condition: impl Fn(&PacketCounts) -> bool) -> PacketCounts {
    wait_for("a port's counts", || Some(port.counts()).filter(&condition))
}

#[track_caller]
pub fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Runs `ip` on the test's own host.
pub fn ip(arguments: &str) {
    assert!(std::env::var_os(OTHER_HOST).is_some(), "this would change the real network");
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

/// Runs the current test again, alone in a process on the first of two hosts, and calls `body` there. Its
/// argument is a command that runs its further arguments on the second host.
pub fn on_two_hosts(body: impl FnOnce(&[String])) {
    if let Ok(command) = std::env::var(OTHER_HOST) {
        return body(&command.split(' ').map(str::to_owned).collect::<Vec<_>>());
    }
    let Some(network) = Network::new() else { return };
    let mac = OWN_MAC.map(|byte| format!("{byte:02x}")).join(":");
    network.0[0].ip(&format!("link set {INTERFACE} address {mac}")).unwrap();
    // Both hosts are of one user namespace, which cannot be entered twice.
    let other_host = network.0[1].enter("").join(" ").replace(" --user", "");
    let test = std::thread::current().name().unwrap().to_owned();
    let program = std::env::current_exe().unwrap();
    let mut command = behind(&network.0[0].enter(""), program.to_str().unwrap());
    let start = Instant::now();
    let output = command.args(["--exact", &test]).env(OTHER_HOST, other_host).output().unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(text.contains("ok. 1 passed"), "after {:?}:\n{text}{errors}", start.elapsed());
}

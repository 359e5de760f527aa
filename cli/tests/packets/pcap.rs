//! Building frames, and having tcpreplay send them from the other host.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use genever_harness::skip_outside_ci;

use crate::command::behind;
use crate::network::INTERFACE;
use crate::support::OWN_MAC;

pub const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// The Internet checksum of RFC 1071.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    // The result is never 0, which in UDP would mean that there is none.
    (!((bytes.chunks(2).map(word).sum::<u32>() % 0xffff) as u16)).to_be_bytes()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

/// The Ethernet frame of one UDP datagram.
pub fn frame(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    const UDP: u8 = 17;
    let target = octets(to.ip());
    let addresses = [octets(from.ip()), target.clone()].concat();
    let length = (8 + payload.len() as u16).to_be_bytes();
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    let sum = checksum(&[&addresses[..], &[0, UDP], &length, &ports, &length, payload].concat());
    let (group_mac, ip) = if to.is_ipv4() {
        let total = (28 + payload.len() as u16).to_be_bytes();
        let start = [&[0x45, 0][..], &total, &[0, 0, 0, 0, 64, UDP]].concat();
        let sum = checksum(&[&start[..], &addresses].concat());
        let mac = [1, 0, 0x5e, target[1] & 0x7f, target[2], target[3]];
        (mac, [&[0x08, 0x00][..], &start, &sum, &addresses].concat())
    } else {
        let mac = [0x33, 0x33, target[12], target[13], target[14], target[15]];
        (mac, [&[0x86, 0xdd, 0x60, 0, 0, 0][..], &length, &[UDP, 64], &addresses].concat())
    };
    let mac = if to.ip().is_multicast() { group_mac } else { OWN_MAC };
    [&mac[..], &SENDER_MAC, &ip, &ports, &length, &sum, payload].concat()
}

/// Returns true if tcpreplay is installed, and otherwise skips the test.
pub fn has_tcpreplay() -> bool {
    let is_installed = Command::new("tcpreplay").arg("--version").output().is_ok();
    if !is_installed {
        skip_outside_ci("it needs tcpreplay");
    }
    is_installed
}

/// Sends `frames` from `host`. If `stopped`, this process is stopped meanwhile, so that its sockets overflow.
pub fn replay(host: &[String], frames: &[Vec<u8>], stopped: bool) {
    // The file's header gives version 2.4, a snapshot length and Ethernet. A record's gives a time and two lengths.
    let mut file = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1].map(u32::to_le_bytes).concat();
    for frame in frames {
        file.extend([1, 0, frame.len() as u32, frame.len() as u32].map(u32::to_le_bytes).concat());
        file.extend(frame);
    }
    let pcap = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&pcap, file).unwrap();
    let mut script = format!("timeout 60 tcpreplay --pps 20000 -i {INTERFACE} \"$0\"");
    if stopped {
        let own = std::process::id();
        script = format!("kill -STOP {own}; {script}; kill -CONT {own}");
    }
    let output = behind(host, "sh").args(["-c", &script]).arg(pcap.path()).output().unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(text.contains(&format!("Actual: {} packets", frames.len())), "{text}{errors}");
}

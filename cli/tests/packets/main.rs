//! Packet ports, fed by ordinary sockets and by tcpreplay.
//!
//! `ci/test-packets` runs those tests that have a kernel again on the emulated GPU.

mod bench;
mod c_api;
#[path = "../cli/support.rs"]
#[expect(dead_code, reason = "the command's tests use the rest")]
mod command;
mod interfaces;
mod loopback;
#[path = "../cli/network.rs"]
#[expect(dead_code, reason = "the command's tests use the rest")]
mod network;
mod pcap;
mod replay;
mod support;
mod watch;

//! What connections of the net table cost in ports and descriptors.

use std::process::Command;

use genever_harness::skip;
use genever_harness::tables::{Job, Kind, Net, NetTable};
use socket2::Socket;

use crate::scenarios::pass_message;
use crate::sockets;

/// Each has both ends in the one rank.
const CONNECTIONS: usize = 160;

fn is_listener(socket: &Socket) -> bool {
    socket.is_listener().unwrap() && socket.local_addr().unwrap().is_ipv4()
}

#[test]
fn a_host_has_more_net_connections_than_ports() {
    // SAFETY: this only asks.
    if unsafe { libc::geteuid() } != 0 {
        return skip("only root can move a thread to a network namespace of its own");
    }
    Job::new(1).on("tcp").run(|rank| {
        let limit = libc::rlimit { rlim_cur: 4096, rlim_max: 4096 };
        // SAFETY: these change no memory. The library's threads inherit the namespace.
        unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
            assert_eq!(libc::unshare(libc::CLONE_NEWNET), 0);
        }
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        // These 280 ports must serve 320 ends with 640 TCP connections.
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "32768 33047").unwrap();
        let net = Net::new(rank, NetTable::V12);
        let rings: Vec<_> = (0..CONNECTIONS).map(|_| net.ring()).collect();
        rings.iter().for_each(|ring| pass_message(rank, ring, Kind::Heap, 100_000));
        assert_eq!(sockets::all().into_iter().filter(is_listener).count(), 5);
    });
}

#[test]
fn an_end_has_one_socket_until_its_first_long_message() {
    Job::new(1).on("tcp").run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let _first = net.ring();
        let before = sockets::all().len();
        let rings = [(); 10].map(|()| net.ring());
        rings.iter().for_each(|ring| pass_message(rank, ring, Kind::Heap, 20_000));
        assert_eq!(sockets::all().len() - before, 20);
        pass_message(rank, &rings[0], Kind::Heap, 600_000);
        assert_eq!(sockets::all().len() - before, 20 + 2 * 3);
    });
}

//! Choosing the interface, with each of two ranks in a network namespace of its own.

use std::process::Command;

use genever_harness::skip;
use genever_harness::tables::{Job, Listening, Rank, Table, log, wait_until};

use crate::sockets;
use crate::support::use_all_tables;

fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Moves this thread, and all that it starts, to a new namespace.
fn unshare_network() -> bool {
    // SAFETY: this touches no memory.
    unsafe { libc::unshare(libc::CLONE_NEWNET) == 0 }
}

/// Joins the ranks by `eth7`, with these addresses, where `N` is the rank plus one. Before it come
/// interfaces that lead nowhere, and more on one rank, so that its index differs.
fn build_network(rank: &Rank, addresses: &[&str]) {
    assert!(unshare_network());
    ip("link set lo up");
    let decoys = [("docker0", "up"), ("veth1a", "up"), ("eth0", "down"), ("ib0", "down")];
    for (index, (name, other_end)) in decoys[..3 + rank.me].iter().enumerate() {
        ip(&format!("link add {name} up type veth peer name veth{index}"));
        ip(&format!("link set veth{index} {other_end}"));
        ip(&format!("address add 192.0.2.{}/32 dev {name}", index + 1));
    }
    // SAFETY: this only asks.
    let threads = rank.all_gather(unsafe { libc::gettid() }.to_string().as_bytes());
    if rank.me == 0 {
        let other = String::from_utf8_lossy(&threads[1]);
        ip(&format!("link add eth7 type veth peer name eth7 netns {other}"));
    }
    rank.barrier();
    ip("link set eth7 addrgenmode none");
    for address in addresses {
        let options = if address.contains(':') { " nodad" } else { "" };
        let address = address.replace('N', &(rank.me + 1).to_string());
        ip(&format!("address add {address} dev eth7{options}"));
    }
    ip("link set eth7 up");
    wait_until("the link", || ip("link show eth7").contains("state UP"));
    rank.barrier();
}

/// Every table must work, over `eth7` and an address that starts with `expected`.
fn works(addresses: &[&str], [names, family]: [&str; 2], expected: &str) {
    let has_ip = Command::new("ip").arg("-V").output().is_ok();
    if !has_ip || !std::thread::spawn(unshare_network).join().unwrap() {
        return skip("it needs `ip`, and the right to make network namespaces");
    }
    if expected.starts_with('[') && !std::fs::exists("/proc/net/if_inet6").unwrap() {
        return skip("this kernel has no IPv6");
    }
    let job = Job::new(2).on("tcp").env("NCCL_SOCKET_IFNAME", names);
    job.env("NCCL_SOCKET_FAMILY", family).run(|rank| {
        build_network(rank, addresses);
        let listening = Listening::new(rank, Table::LATEST);
        let bound = sockets::all().into_iter().filter_map(|it| it.local_addr().ok()?.as_socket());
        let bound: Vec<_> = bound.map(|address| address.to_string()).collect();
        assert!(matches!(&bound[..], [one] if one.starts_with(expected)), "{bound:?}");
        assert!(log::take_notes().iter().any(|note| note.ends_with("using eth7")));
        drop(listening);
        use_all_tables(rank);
    });
}

const BOTH: [&str; 3] = ["fe80::N/64", "2001:db8::N/64", "198.51.100.N/24"];

#[test]
fn the_default_passes_over_docker_veth_and_dead_interfaces() {
    works(&BOTH, ["", ""], "198.51.100.");
}

#[test]
fn the_family_and_the_name_choose_ipv6() {
    works(&BOTH, ["eth", "AF_INET6"], "[2001:db8::");
}

#[test]
fn a_link_local_address_is_enough() {
    // A veth with a routable address would beat it, and docker0 does not.
    works(&BOTH[..1], ["^veth", ""], "[fe80::");
}

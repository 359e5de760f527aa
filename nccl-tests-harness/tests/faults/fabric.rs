//! Hosts with several interfaces. Interface `wireN` of every host leads to a port of a switch.

use std::cell::Cell;
use std::os::unix::process::parent_id;

use genever_harness::skip_outside_ci;
use genever_harness::tables::{Job, Rank, wait_until};

use crate::network::{run, run_with, this_test_in_namespaces};

const SUBNETS: [&str; 2] = ["192.0.2", "198.51.100"];

thread_local! {
    /// Whether the current test has had a job before.
    static HAS_RUN: Cell<bool> = const { Cell::new(false) };
}

/// A job whose ranks choose their interfaces by themselves.
pub fn new_job(ranks: usize) -> Job {
    Job::new(ranks).env("NCCL_SOCKET_IFNAME", "")
}

/// Runs `job` on `tcp`, in namespaces that hold a switch for each wire.
pub fn on_a_fabric(job: Job, scenario: impl Fn(&Rank)) {
    if std::env::var_os("FABRIC_JOB").is_none() {
        // That run takes all the jobs of the test.
        if HAS_RUN.replace(true) {
            return;
        }
        let mut test = match this_test_in_namespaces() {
            Ok(test) => test,
            Err(reason) => return skip_outside_ci(&format!("it needs namespaces: {reason}")),
        };
        let output = test.env("FABRIC_JOB", "1").env("HARNESS_LINKS", "tcp").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let printed = String::from_utf8_lossy(&output.stdout);
        return printed
            .lines()
            .filter(|it| it.contains(" ranks on "))
            .for_each(|it| println!("{it}"));
    }
    // Each job has new switches. The hosts of an earlier one can outlast it, and have the same addresses.
    for_each_switch("add");
    job.run(scenario);
    for_each_switch("delete");
}

/// Adds or deletes the switches, if this is a job's first process.
pub fn for_each_switch(action: &str) {
    if std::env::var_os("HARNESS_ROLE").is_none() {
        (0..SUBNETS.len())
            .for_each(|it| _ = run(&format!("ip link {action} switch{it} up type bridge")));
    }
}

/// The packets of a wire that a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    FromHost,
    Both,
}

/// One of a host's interfaces, with its port.
pub struct Wire {
    rank: usize,
    index: usize,
    switch: usize,
}

/// Moves the calling thread, and so all that it starts later, to a host of its own. That has a wire to each of
/// `switches`, and each switch has its own subnet.
pub fn join<const N: usize>(rank: &Rank, switches: [usize; N]) -> [Wire; N] {
    // SAFETY: this changes no memory.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    run("ip link set lo up");
    let wires = std::array::from_fn(|index| Wire { rank: rank.me, index, switch: switches[index] });
    wires.iter().for_each(Wire::lay);
    rank.barrier();
    wires
}

impl Wire {
    fn lay(&self) {
        let (name, port) = (self.name(), self.port());
        // Linux reports a carrier late if both ends have the same index.
        let index = 1000 + self.index;
        run(&format!(
            "ip link add {name} index {index} type veth peer name {port} netns {}",
            parent_id()
        ));
        run(&format!("ip address add {}/24 dev {name}", self.address(self.rank)));
        run(&format!("ip link set {name} up"));
        self.restore();
        wait_until("a carrier", || run(&format!("ip link show {name}")).contains("state UP"));
        wait_until("the switch", || {
            self.at_switch("-details link show", "").contains("state forwarding")
        });
    }

    pub fn name(&self) -> String {
        format!("wire{}", self.index)
    }

    fn port(&self) -> String {
        // The ports of an earlier job vanish only some time after it.
        format!("port{}-{}", std::process::id(), self.index)
    }

    /// The address of the same wire of `rank`.
    pub fn address(&self, rank: usize) -> String {
        format!("{}.{}", SUBNETS[self.switch], 10 * self.index + rank + 1)
    }

    fn at_switch(&self, before: &str, after: &str) -> String {
        run(&format!("nsenter --target {} --net ip {before} {} {after}", parent_id(), self.port()))
    }

    /// Returns the bytes that the interface has sent and received.
    pub fn bytes(&self) -> [u64; 2] {
        let text = run(&format!("ip -json -statistics link show {}", self.name()));
        let links: serde_json::Value = serde_json::from_str(&text).unwrap();
        ["tx", "rx"].map(|way| links[0]["stats64"][way]["bytes"].as_u64().unwrap())
    }

    /// Limits what the interface sends to this many Mb/s.
    pub fn shape(&self, mbps: u32) {
        let (name, burst) = (self.name(), (128 * mbps).max(8192));
        run(&format!(
            "tc qdisc add dev {name} root tbf rate {mbps}mbit burst {burst} latency 50ms"
        ));
    }

    /// Takes the interface's carrier away. The other hosts keep theirs.
    pub fn unplug(&self) {
        self.at_switch("link set", "down");
    }

    /// Drops the wire's packets. Its carrier stays.
    pub fn silence(&self) {
        self.at_switch("link set", "nomaster");
    }

    /// Makes the wire's port drop packets of more than 1,000 bytes, as a port with a low MTU does.
    pub fn drop_long_packets(&self, direction: Direction) {
        // Classic BPF: load the length, and return `TC_ACT_SHOT` if it is over 1,000.
        const PROGRAM: &str = "4,128 0 0 0,37 0 1 1000,6 0 0 2,6 0 0 0";
        let (tc, port) = (format!("nsenter --target {} --net tc", parent_id()), self.port());
        run(&format!("{tc} qdisc add dev {port} clsact"));
        for (hook, its_own) in [("egress", Direction::ToHost), ("ingress", Direction::FromHost)] {
            if [its_own, Direction::Both].contains(&direction) {
                run_with(&format!("{tc} filter add dev {port} {hook} bpf da bytecode"), &[PROGRAM]);
            }
        }
    }

    /// Undoes [`Wire::drop_long_packets`].
    pub fn pass_long_packets(&self) {
        let (switch, port) = (parent_id(), self.port());
        run(&format!("nsenter --target {switch} --net tc qdisc delete dev {port} clsact"));
    }

    /// Returns how many packets the interface could not send, by Linux's own count.
    pub fn dropped_packets(&self) -> u64 {
        let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let (_, counts) = table.split_once(&format!("{}:", self.name())).unwrap();
        counts.split_whitespace().nth(11).unwrap().parse().unwrap()
    }

    /// Undoes [`Wire::unplug`] or [`Wire::silence`].
    pub fn restore(&self) {
        self.at_switch("link set", &format!("master switch{} up", self.switch));
    }

    /// Gives the host an MTU of 9000, while its port keeps 1500. A port passes what is not yet cut into packets.
    pub fn outgrow_switch(&self) {
        run(&format!("ip link set {} mtu 9000 gso_max_segs 1", self.name()));
    }
}

//! Hosts, which are network namespaces on a bridge.
//!
//! A job runs in a user and a network namespace of its own, which holds the bridge. So the real
//! network is neither used nor changed.

use std::fs::File;
use std::os::unix::process::parent_id;
use std::process::Command;

use genever_harness::tables::{Rank, library_path, wait_until};

pub const INTERFACE: &str = "wire0";

pub fn run(line: &str) -> String {
    run_with(line, &[])
}

/// As [`run`], with further arguments that may hold spaces.
pub fn run_with(line: &str, arguments: &[&str]) -> String {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).args(arguments).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A command that runs the current test again, in new namespaces. Fails if there can be none.
pub fn this_test_in_namespaces() -> Result<Command, String> {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]);
        command
    };
    match unshare().args(["ip", "link", "add", "switch", "type", "bridge"]).output() {
        Ok(trial) if trial.status.success() => {}
        Ok(trial) => return Err(String::from_utf8_lossy(&trial.stderr).into_owned()),
        Err(error) => return Err(format!("unshare: {error}")),
    }
    let mut command = unshare();
    command.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    command
        .args(["--exact", "--include-ignored", "--nocapture"])
        .env("HARNESS_LIBRARY", library_path());
    Ok(command)
}

/// Call in the job's first process.
pub fn build_switch() {
    run("ip link set lo up");
    run("ip link add switch up type bridge");
}

/// A rank's port on the bridge.
pub struct Host(usize);

impl Host {
    /// Moves the calling thread, and so all that it starts later, to a host of its own.
    pub fn join(rank: usize) -> Self {
        // SAFETY: this changes no memory.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        run(&format!(
            "ip link add {INTERFACE} type veth peer name port{rank} netns {}",
            parent_id()
        ));
        run(&format!("ip address add {}/24 dev {INTERFACE}", Self::address(rank)));
        run(&format!("ip link set {INTERFACE} up"));
        run("ip link set lo up");
        let host = Self(rank);
        host.plug_in();
        // The kernel notices a carrier a moment later.
        wait_until("a carrier", || run(&format!("ip link show {INTERFACE}")).contains("state UP"));
        wait_until("the bridge", || {
            host.at_switch("-details link show", "").contains("state forwarding")
        });
        host
    }

    /// Holds every rank's host, which would otherwise vanish with a killed process.
    pub fn keep_all(rank: &Rank) -> Vec<File> {
        let thread = std::fs::read_link("/proc/thread-self").unwrap();
        let open =
            |thread| File::open(format!("/proc/{}/ns/net", String::from_utf8(thread).unwrap()));
        let threads = rank.all_gather(thread.to_str().unwrap().as_bytes());
        threads.into_iter().map(|thread| open(thread).unwrap()).collect()
    }

    pub fn address(rank: usize) -> String {
        format!("192.0.2.{}", rank + 1)
    }

    fn at_switch(&self, before: &str, after: &str) -> String {
        run(&format!("nsenter --target {} --net ip {before} port{} {after}", parent_id(), self.0))
    }

    pub fn plug_in(&self) {
        self.at_switch("link set", "master switch up");
    }

    /// Drops the host's packets. Its link stays up, so no socket gets an error.
    pub fn cut_off(&self) {
        self.at_switch("link set", "nomaster");
    }
}

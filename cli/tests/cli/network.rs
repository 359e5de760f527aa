//! Hosts that are network namespaces, joined by a veth pair or a bridge.
//!
//! They belong to a user namespace of the test's own, so the real network is neither used nor changed.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use genever_harness::skip_outside_ci;

pub const INTERFACE: &str = "wire0";

/// A process that holds a namespace until its standard input closes.
pub struct Host(Child);

impl Host {
    fn new(unshare: &[String]) -> Result<Self, String> {
        let mut command = Command::new(&unshare[0]);
        command.args(&unshare[1..]).args(["sh", "-c", "echo && exec cat"]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut host = Self(child.map_err(|error| format!("{}: {error}", unshare[0]))?);
        let started = host.0.stdout.as_mut().unwrap().read_exact(&mut [0]);
        started.map(|()| host).map_err(|_| format!("`{}` failed", unshare.join(" ")))
    }

    /// A command that runs its further arguments on this host.
    pub fn enter(&self, then: &str) -> Vec<String> {
        words(&format!(
            "nsenter --target {} --user --net --preserve-credentials {then}",
            self.0.id()
        ))
    }

    pub fn ip(&self, arguments: &str) -> Result<String, String> {
        let command = self.enter(&format!("ip {arguments}"));
        let output = Command::new(&command[0]).args(&command[1..]).output();
        let output = output.map_err(|error| format!("{}: {error}", command[0]))?;
        if !output.status.success() {
            return Err(format!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr)));
        }
        Ok(String::from_utf8(output.stdout).unwrap())
    }

    fn is_up(&self) -> bool {
        self.ip(&format!("link show {INTERFACE}")).unwrap().contains("state UP")
    }

    pub fn bytes_received(&self) -> u64 {
        let text = self.ip(&format!("-json -stats link show {INTERFACE}")).unwrap();
        let links: serde_json::Value = serde_json::from_str(&text).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // This closes its standard input first.
        self.0.wait().unwrap();
    }
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(str::to_owned).collect()
}

/// The hosts, of which number `n` has the address 192.0.2.`n + 1`, and the namespace of any bridge.
pub struct Network(
    pub Vec<Host>,
    #[expect(dead_code, reason = "it holds the bridge")] Option<Host>,
);

impl Network {
    fn build(count: usize) -> Result<Self, String> {
        let first = Host::new(&words("unshare --map-root-user --net"))?;
        let unshare = first.enter("unshare --net");
        let hosts = [Ok(first)].into_iter().chain((1..count).map(|_| Host::new(&unshare)));
        let hosts: Vec<_> = hosts.collect::<Result<_, _>>()?;
        let switch = (count > 2).then(|| Host::new(&unshare)).transpose()?;
        let far_end =
            |host: &Host| format!("type veth peer name {INTERFACE} netns {}", host.0.id());
        if let Some(switch) = &switch {
            switch.ip("link add bridge0 up type bridge")?;
            for (number, host) in hosts.iter().enumerate() {
                switch.ip(&format!("link add port{number} up master bridge0 {}", far_end(host)))?;
            }
        } else {
            hosts[0].ip(&format!("link add {INTERFACE} {}", far_end(&hosts[1])))?;
        }
        for (host, number) in hosts.iter().zip(1..) {
            host.ip(&format!("address add 192.0.2.{number}/24 dev {INTERFACE}"))?;
            host.ip(&format!("link set {INTERFACE} up"))?;
            host.ip("link set lo up")?;
        }
        // The kernel notices a carrier a moment later.
        let pause = |_: &_| std::thread::sleep(Duration::from_millis(20));
        assert!((0..3000).inspect(pause).any(|_| hosts.iter().all(Host::is_up)));
        Ok(Self(hosts, switch))
    }

    /// Returns two hosts, or skips the test if this machine allows no namespaces.
    pub fn new() -> Option<Self> {
        Self::of(2)
    }

    /// As [`Network::new`], with `count` hosts.
    pub fn of(count: usize) -> Option<Self> {
        match Self::build(count) {
            Ok(network) => Some(network),
            Err(reason) => {
                skip_outside_ci(&format!("it needs network namespaces: {reason}"));
                None
            }
        }
    }
}

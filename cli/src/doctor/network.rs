//! The interface, the RDMA ports, and the locked memory that they need.

use genever_transport::survey::{Network, RdmaPort};

use super::finding::{Finding, State};
use super::system::System;

/// `CAP_IPC_LOCK`, which lifts the limit on locked memory.
const MAY_LOCK: u64 = 1 << 14;
const LARGEST_MTU: u32 = 4096;

pub fn interface(network: &Network) -> Finding {
    const TOPIC: &str = "interface";
    match &network.address {
        Ok(address) if address.is_loopback() => State::Note
            .of(TOPIC, format!("ranks listen on {address}, which other hosts cannot reach"))
            .remedy("for several hosts, bring up an interface or name one in NCCL_SOCKET_IFNAME"),
        Ok(address) => State::Ok.of(TOPIC, format!("ranks listen on {address}")),
        Err(error) => State::Failed.of(TOPIC, error).remedy("correct the variable, or unset it"),
    }
}

/// Reports the ports that are not used. Each reason already includes its remedy.
pub fn left_out(network: &Network, system: &System) -> Vec<Finding> {
    let devices = std::fs::read_dir(system.path("/sys/class/infiniband"));
    let has_devices = devices.is_ok_and(|mut devices| devices.next().is_some());
    let state = State::warning_if(has_devices && network.ports.is_empty());
    network.left_out.iter().map(|reason| state.of("RDMA", format!("not used: {reason}"))).collect()
}

pub fn port(port: &RdmaPort) -> Finding {
    let RdmaPort { device, number, mtu, gid, gid_index, .. } = port;
    let detail = format!(
        "{} at {} Gb/s, MTU {mtu}, GID {gid} (index {gid_index}), {}",
        port.fabric,
        f64::from(port.speed_mbps) / 1e3,
        if port.atomics { "with atomics" } else { "no atomics" }
    );
    let topic = format!("{device} port {number}");
    if port.fabric.is_roce() && *mtu < LARGEST_MTU {
        let remedy =
            "RoCE is faster at 4096: give every interface and switch an MTU of 4200 or more";
        return State::Note.of(topic, detail).remedy(remedy);
    }
    State::Ok.of(topic, detail)
}

pub fn locked_memory(limit: Option<u64>, has_ports: bool, system: &System) -> Finding {
    const TOPIC: &str = "locked memory";
    let Some(limit) = limit else { return State::Ok.of(TOPIC, "unlimited") };
    let capabilities = system.field("/proc/self/status", "CapEff:");
    let capabilities = capabilities.and_then(|bits| u64::from_str_radix(&bits, 16).ok());
    // In a user namespace of its own, a process has capabilities that do not lift the limit.
    let is_host = system.read("/proc/self/uid_map").is_none_or(|map| map.ends_with(" 4294967295"));
    if is_host && capabilities.is_some_and(|bits| bits & MAY_LOCK != 0) {
        return State::Ok.of(TOPIC, "unlimited, through CAP_IPC_LOCK");
    }
    let detail = format!("{} KiB, which limits what RDMA can register", limit >> 10);
    State::warning_if(has_ports).of(TOPIC, detail).remedy(
        "for RDMA: `ulimit -l unlimited`; in Docker `--ulimit memlock=-1`; under systemd LimitMEMLOCK=infinity",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_matters_with_a_port_and_without_the_capability() {
        let state = |capabilities: &str, map: &str, has_ports| {
            let status = format!("CapPrm:\t00000000a80465fb\nCapEff:\t{capabilities}\n");
            let (system, _folder) =
                System::with(&[("/proc/self/status", &status), ("/proc/self/uid_map", map)]);
            locked_memory(Some(65536), has_ports, &system).state
        };
        let (docker, with_lock, host) = ("00000000a80425fb", "00000000a80465fb", "0 0 4294967295");
        assert_eq!(state(docker, host, true), State::Warning);
        assert_eq!(state(docker, host, false), State::Note);
        assert_eq!(state(with_lock, host, true), State::Ok);
        assert_eq!(state(with_lock, "0 1000 1", true), State::Warning);
    }
}

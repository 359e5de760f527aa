//! What lets a NIC reach a GPU's memory, and a GPU a NIC's doorbell.

use genever_kernels::GpuFacts;
use genever_transport::survey::RdmaPort;

use super::finding::{Finding, State};
use super::system::System;

/// How NICs register GPU memory.
pub fn registration(gpus: &[GpuFacts], ports: &[RdmaPort], allowed: bool) -> Finding {
    const TOPIC: &str = "dma-buf or peermem";
    const STAGED: &str = "so RDMA stages GPU memory through the host";
    if gpus.is_empty() || ports.is_empty() {
        return State::Note.of(TOPIC, "not needed without both a GPU and an RDMA port");
    }
    if !allowed {
        return State::Note.of(TOPIC, format!("NCCL_NET_GDR_LEVEL forbids both, {STAGED}"));
    }
    let gpus_can = gpus.iter().all(|gpu| gpu.dma_buf);
    if gpus_can && ports.iter().all(|port| port.dma_buf) {
        State::Ok.of(TOPIC, "dma-buf: every GPU and port has it")
    } else if ports.iter().all(|port| port.peer_memory) {
        State::Ok.of(TOPIC, "nvidia-peermem is loaded")
    } else {
        let who = if gpus_can { "a port" } else { "a GPU" };
        let detail = format!("{who} has no dma-buf and nvidia-peermem is not loaded, {STAGED}");
        State::Warning.of(TOPIC, detail).remedy(
            "use NVIDIA's open kernel modules on Linux 5.12 or later, or `modprobe nvidia-peermem`",
        )
    }
}

const OVERRIDE: &str = "PeerMappingOverride";

/// Whether the driver lets a GPU map a NIC's doorbell register, if it says.
pub fn gpus_may_ring(system: &System) -> Option<bool> {
    let keys = system.field("/proc/driver/nvidia/params", "RegistryDwords:")?;
    let is_set = |key: &str| matches!(key.trim().split_once('='), Some((OVERRIDE, "1" | "0x1")));
    Some(keys.split(['"', ';']).any(is_set))
}

/// Reports [`gpus_may_ring`].
pub fn peer_mapping(has_connectx: bool, system: &System) -> Finding {
    const TOPIC: &str = OVERRIDE;
    let Some(is_set) = gpus_may_ring(system) else {
        return State::Note.of(TOPIC, "unknown: there is no /proc/driver/nvidia/params");
    };
    if is_set {
        return State::Ok.of(TOPIC, "set, so GPUs may ring a ConnectX themselves");
    }
    let finding =
        State::Note.of(TOPIC, "not set; without it, a CPU thread may have to ring a ConnectX");
    if !has_connectx {
        return finding;
    }
    finding.remedy(
        r#"put `options nvidia NVreg_RegistryDwords="PeerMappingOverride=1;"` in /etc/modprobe.d/nvidia.conf, and reload the driver"#,
    )
}

/// What other GPU-initiated transports ask for, and users may wonder about.
pub fn not_needed(has_gdrapi: bool, system: &System) -> [Finding; 2] {
    let gdrcopy = match (system.has("/dev/gdrdrv"), has_gdrapi) {
        (true, true) => "installed",
        (true, false) => "/dev/gdrdrv is there, but libgdrapi.so.2 is not",
        (false, true) => "libgdrapi.so.2 is there, but /dev/gdrdrv is not",
        (false, false) => "not installed",
    };
    let doca =
        if system.has("/opt/mellanox/doca") { "installed" } else { "not in /opt/mellanox/doca" };
    [("GDRCopy", gdrcopy), ("DOCA SDK", doca)]
        .map(|(topic, state)| State::Ok.of(topic, format!("{state}; Genever does not need it")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::gpus::tests::hopper;
    use crate::doctor::roce::tests::port;

    #[test]
    fn either_way_of_registering_will_do() {
        let state = |gpu_has, dma_buf, peer_memory| {
            let gpu = GpuFacts { dma_buf: gpu_has, ..hopper("") };
            registration(&[gpu], &[RdmaPort { dma_buf, peer_memory, ..port(0) }], true).state
        };
        assert_eq!([state(true, true, false), state(false, true, true)], [State::Ok; 2]);
        assert_eq!([state(true, false, false), state(false, true, false)], [State::Warning; 2]);
    }

    #[test]
    fn the_override_is_found_among_other_keys() {
        for (keys, expected) in [
            ("RmA=0; PeerMappingOverride=1;", State::Ok),
            ("PeerMappingOverride=0", State::Note),
            ("", State::Note),
        ] {
            let text = format!("RegistryDwordsPerDevice: \"\"\nRegistryDwords: \"{keys}\"\n");
            let (system, _folder) = System::with(&[("/proc/driver/nvidia/params", &text)]);
            assert_eq!(peer_mapping(true, &system).state, expected, "{keys}");
        }
    }
}

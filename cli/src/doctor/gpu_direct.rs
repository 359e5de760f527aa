//! What lets a NIC reach a GPU's memory, and a GPU a NIC's doorbell.

use std::path::Path;

use genever_kernels::GpuFacts;
use genever_transport::survey::RdmaPort;

use super::finding::{Finding, State};
use super::system::System;

/// What lies between two PCI devices, nearest first, with the names of `nvidia-smi topo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    Switch,
    Switches,
    HostBridge,
    Node,
    System,
}

impl Distance {
    /// The paths are the devices' folders under `/sys/devices`, which nest as the bridges do.
    fn between(one: &Path, other: &Path) -> Self {
        let is_root = |part: &&std::ffi::OsStr| part.to_string_lossy().starts_with("pci");
        let steps = |path: &Path| -> Vec<_> {
            path.iter().skip_while(|part| !is_root(part)).map(ToOwned::to_owned).collect()
        };
        let (ours, theirs) = (steps(one), steps(other));
        let node = |path: &Path| std::fs::read(path.join("numa_node")).ok();
        match ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count() {
            0 if node(one) == node(other) => Self::Node,
            0 => Self::System,
            1 => Self::HostBridge,
            // Below a switch come its downstream port and the device.
            shared if ours.len().max(theirs.len()) <= shared + 2 => Self::Switch,
            _ => Self::Switches,
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Switch => "on the same PCIe switch (PIX)",
            Self::Switches => "across PCIe switches (PXB)",
            Self::HostBridge => "through a host bridge (PHB)",
            Self::Node => "between host bridges of one NUMA node (NODE)",
            Self::System => "on another NUMA node (SYS)",
        }
    }
}

/// The nearest port of GPU `index`.
pub fn distance(index: usize, gpu: &GpuFacts, ports: &[RdmaPort], system: &System) -> Finding {
    let topic = format!("GPU {index} to NIC");
    let folder = system.path("/sys/bus/pci/devices").join(&gpu.pci_address).canonicalize().ok();
    let measure = |port: &RdmaPort| {
        Some((Distance::between(folder.as_ref()?, port.pci_path.as_ref()?), port.device.clone()))
    };
    let Some((distance, device)) = ports.iter().filter_map(measure).min() else {
        return State::Note.of(topic, "unknown: sysfs does not show both on PCI");
    };
    let detail = format!("the nearest is {device}, {}", distance.describe());
    if distance <= Distance::Switches {
        return State::Ok.of(topic, detail);
    }
    State::warning_if(distance == Distance::System).of(topic, detail).remedy(
        "GPUDirect may be slow through the CPU: compare with NCCL_NET_GDR_LEVEL=LOC, which stages",
    )
}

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

/// Whether the driver lets a GPU map a NIC's doorbell register.
pub fn peer_mapping(has_connectx: bool, system: &System) -> Finding {
    const TOPIC: &str = "PeerMappingOverride";
    let Some(keys) = system.field("/proc/driver/nvidia/params", "RegistryDwords:") else {
        return State::Note.of(TOPIC, "unknown: there is no /proc/driver/nvidia/params");
    };
    let is_set = |key: &str| matches!(key.trim().split_once('='), Some((TOPIC, "1" | "0x1")));
    if keys.split(['"', ';']).any(is_set) {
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
    fn distance_follows_the_pci_tree() {
        const SWITCH: &str = "pci0000:15/0000:15:01.0/0000:16:00.0";
        let gpu = format!("{SWITCH}/0000:17:00.0/0000:18:00.0");
        for (nic, node, expected) in [
            (format!("{SWITCH}/0000:17:01.0/0000:19:00.1"), "0", "(PIX)"),
            (format!("{SWITCH}/0000:17:02.0/0000:1a:00.0/0000:1b:00.0/0000:1c:00.0"), "0", "(PXB)"),
            ("pci0000:15/0000:15:02.0/0000:1d:00.0".to_owned(), "0", "(PHB)"),
            ("pci0000:26/0000:26:01.0/0000:27:00.0".to_owned(), "0", "(NODE)"),
            ("pci0000:97/0000:97:01.0/0000:98:00.0".to_owned(), "1", "(SYS)"),
        ] {
            let far = "pci0000:a0/0000:a0:01.0/0000:a1:00.0";
            let [gpu, nic, far] = [&*gpu, &nic, far].map(|path| format!("/sys/devices/{path}"));
            let (system, _folder) = System::with(&[
                (&format!("{gpu}/numa_node"), "0"),
                (&format!("{nic}/numa_node"), node),
                (&format!("{far}/numa_node"), "1"),
                ("/sys/bus/pci/devices/other", ""),
            ]);
            let link = system.path("/sys/bus/pci/devices/0000:18:00.0");
            std::os::unix::fs::symlink(system.path(gpu), link).unwrap();
            let ports =
                [far, nic].map(|at| RdmaPort { pci_path: Some(system.path(at)), ..port(0) });
            let detail = distance(0, &hopper("0000:18:00.0"), &ports, &system).detail;
            assert!(detail.ends_with(expected), "{detail}");
        }
    }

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

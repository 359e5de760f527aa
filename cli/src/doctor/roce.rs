//! Whether a RoCE port's traffic uses a lossless priority, as far as the host shows it.
//!
//! iproute2's `dcb` shows the map from DSCP to priority, and PFC. Only NVIDIA's own drivers show
//! whether ECN is on; Linux's in-tree drivers show only ECN counters. The switches' settings cannot
//! be seen from a host.

use std::process::Command;
use std::time::Duration;

use genever_transport::survey::{Fabric, RdmaPort};

use super::finding::{Finding, State};
use super::process::output_of;
use super::system::System;

/// The `key:value` pairs that `dcb` prints, or `None` if it or the driver cannot.
pub fn dcb(arguments: [&str; 3], limit: Duration) -> Option<String> {
    let [object, interface, item] = arguments;
    // Ordinary users may not have `/usr/sbin` on their path.
    ["dcb", "/usr/sbin/dcb"].into_iter().find_map(|program| {
        let mut command = Command::new(program);
        command.args(["-N", object, "show", "dev", interface, item]);
        output_of(command, limit).ok()
    })
}

fn value_of(key: u8, pairs: &str) -> Option<&str> {
    pairs.split_whitespace().find_map(|pair| pair.strip_prefix(&format!("{key}:")))
}

pub fn finding(
    port: &RdmaPort,
    system: &System,
    dcb: impl Fn([&str; 3]) -> Option<String>,
) -> Finding {
    let RdmaPort { device, number, gid_index, service_level, .. } = port;
    let folder = format!("/sys/class/infiniband/{device}");
    let mut said = Vec::new();
    let forced = system.field(&format!("{folder}/tc/{number}/traffic_class"), "Global tclass=");
    let forced = forced.and_then(|class| class.parse::<u8>().ok());
    let class = forced.unwrap_or(port.gin_class);
    let whose = if forced.is_some() { ", which the driver forces" } else { "" };
    said.push(format!("traffic class {class} (DSCP {}){whose}", class >> 2));
    if forced.is_none() && port.net_class != class {
        said.push(format!("{} for the net table", port.net_class));
    }

    let interface = system.read(format!("{folder}/ports/{number}/gid_attrs/ndevs/{gid_index}"));
    let show = |object, item| dcb([object, interface.as_deref()?, item]);
    // A port with no map, and RoCE v1 with no IP header, go by the service level.
    let priority = show("app", "dscp-prio").map(|map| {
        let mapped = value_of(class >> 2, &map).filter(|_| port.fabric == Fabric::RoceV2);
        mapped.and_then(|priority| priority.parse().ok()).unwrap_or(service_level & 7)
    });
    let pfc = priority.and_then(|priority| {
        let pauses = value_of(priority, &show("pfc", "prio-pfc")?)? == "on";
        said.push(format!("priority {priority}"));
        Some(pauses)
    });
    let ecn = priority.zip(interface.as_deref()).and_then(|(priority, interface)| {
        let is_on = |role| {
            let path = format!("/sys/class/net/{interface}/ecn/{role}/enable/{priority}");
            system.read(path).map(|value| value == "1")
        };
        Some(is_on("roce_np")? && is_on("roce_rp")?)
    });
    for (name, state) in [("PFC", pfc), ("ECN", ecn)] {
        let state = state.map_or("not shown", |is_on| if is_on { "on" } else { "off" });
        said.push(format!("{name} {state}"));
    }
    let marked = format!("{folder}/ports/{number}/hw_counters/np_ecn_marked_roce_packets");
    said.extend(system.read(marked).map(|count| format!("{count} packets came with ECN marks")));

    let say = |state: State| state.of(format!("{device} priority"), said.join(", "));
    match (pfc, ecn) {
        (Some(true), _) | (_, Some(true)) => say(State::Ok),
        _ => say(State::warning_if(pfc == Some(false))).remedy(
            "set NCCL_IB_TC to the class that your fabric keeps lossless: 4 × its DSCP, plus 2",
        ),
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn port(class: u8) -> RdmaPort {
        RdmaPort {
            device: "mlx5_0".to_owned(),
            number: 1,
            pci_path: None,
            fabric: Fabric::RoceV2,
            speed_mbps: 400_000,
            mtu: 4096,
            gid: [192, 0, 2, 1].into(),
            gid_index: 3,
            atomics: true,
            dma_buf: true,
            peer_memory: false,
            gin_class: class,
            net_class: class,
            service_level: 0,
        }
    }

    const INTERFACE: (&str, &str) =
        ("/sys/class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/3", "eth2\n");

    /// In the format of dcb-app(8) and dcb-pfc(8).
    fn lossless_on_3(arguments: [&str; 3]) -> Option<String> {
        match arguments {
            ["app", "eth2", "dscp-prio"] => Some("dscp-prio 0:0 2:0 26:3 48:6 \n".into()),
            ["pfc", "eth2", "prio-pfc"] => {
                Some("prio-pfc 0:off 1:off 2:off 3:on 4:off 5:off 6:off 7:off \n".into())
            }
            _ => None,
        }
    }

    #[test]
    fn the_class_decides_whether_the_traffic_is_lossless() {
        let (system, _folder) = System::with(&[INTERFACE]);
        let good = finding(&port(106), &system, lossless_on_3);
        assert_eq!(good.detail, "traffic class 106 (DSCP 26), priority 3, PFC on, ECN not shown");
        assert_eq!(good.state, State::Ok);
        assert_eq!(finding(&port(0), &system, lossless_on_3).state, State::Warning);
        assert_eq!(finding(&port(0), &system, |_| None).state, State::Note);
    }

    #[test]
    fn a_class_that_the_driver_forces_wins() {
        let (system, _folder) = System::with(&[
            INTERFACE,
            ("/sys/class/infiniband/mlx5_0/tc/1/traffic_class", "Global tclass=106\n"),
            ("/sys/class/net/eth2/ecn/roce_np/enable/3", "1\n"),
            ("/sys/class/net/eth2/ecn/roce_rp/enable/3", "0\n"),
        ]);
        let detail = finding(&port(0), &system, lossless_on_3).detail;
        assert!(
            detail.ends_with("which the driver forces, priority 3, PFC on, ECN off"),
            "{detail}"
        );
    }
}

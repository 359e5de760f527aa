//! Which NIC each GPU's rank takes, and the rails.

use genever_transport::survey::{Distance, GpuNic, MappedDevice, NicMap};

use super::finding::{Finding, State};

pub fn findings(map: &NicMap) -> Vec<Finding> {
    let gpus = map.gpus.iter().enumerate().map(|(index, choice)| gpu(index, choice));
    rails(map).into_iter().chain(other_devices(map)).chain(gpus).collect()
}

fn rails(map: &NicMap) -> Option<Finding> {
    let describe =
        |device: &MappedDevice| Some(format!("{} is rail {}", device.name, device.rail?));
    let compute = map.devices.iter().filter(|device| device.is_compute);
    let rails: Vec<_> = compute.filter_map(describe).collect();
    let reach = match rails.len() {
        0 => return None,
        _ if !map.rails_meet => "; rails do not meet",
        1 => "",
        _ => "; rails are taken to meet, unless NCCL_CROSS_NIC=0",
    };
    Some(State::Ok.of("rails", rails.join(", ") + reach))
}

fn other_devices(map: &NicMap) -> Option<Finding> {
    let others = map.devices.iter().filter(|device| !device.is_compute);
    let names: Vec<_> = others.map(|device| device.name.as_str()).collect();
    if names.is_empty() {
        return None;
    }
    let detail = format!(
        "ranks do not take {}: slower, farther from the GPUs, or on another network",
        names.join(", ")
    );
    let remedy = "to use them instead, name only them in NCCL_IB_HCA or NCCL_SOCKET_IFNAME";
    Some(State::Note.of("other NICs", detail).remedy(remedy))
}

fn gpu(index: usize, choice: &GpuNic) -> Finding {
    let GpuNic { device, rail, distance, instead_of, .. } = choice;
    let topic = format!("GPU {index} to NIC");
    let on_rail = rail.map(|rail| format!(" on rail {rail}")).unwrap_or_default();
    let Some(distance) = *distance else {
        let detail = format!("{device}{on_rail}, at a distance that sysfs does not show");
        return State::Note.of(topic, detail);
    };
    let detail = format!("{device}{on_rail}, {distance}");
    if let Some(nearer) = instead_of {
        let detail = format!("{detail}, since the nearer {nearer} is unusable or slow");
        let remedy = "check that port's cable and speed, and that a container is given it";
        return State::Warning.of(topic, detail).remedy(remedy);
    }
    if rail.is_none() || distance <= Distance::Switches {
        return State::Ok.of(topic, detail);
    }
    State::warning_if(distance == Distance::System).of(topic, detail).remedy(
        "GPUDirect may be slow through the CPU: compare with NCCL_NET_GDR_LEVEL=LOC, which stages",
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_gpu_that_is_far_from_its_nic_or_has_lost_it_is_a_warning() {
        let gpu = |distance: &str, instead_of: Option<&str>| json!({"pci_address": "", "device": "mlx5_0", "rail": 0, "distance": distance, "instead_of": instead_of});
        let device = |name: &str, rail: usize| json!({"name": name, "rail": rail, "speed_mbps": 1, "is_compute": rail == 0});
        let map = json!({
            "gpus": [gpu("PXB", None), gpu("NODE", None), gpu("SYS", None), gpu("NODE", Some("mlx5_3"))],
            "devices": [device("mlx5_0", 0), device("mlx5_1", 2)],
            "rails_meet": false,
        });
        let found = findings(&serde_json::from_value(map).unwrap());
        let expected = [
            (State::Ok, "mlx5_0 is rail 0; rails do not meet"),
            (State::Note, "do not take mlx5_1:"),
            (State::Ok, "mlx5_0 on rail 0, across PCIe switches (PXB)"),
            (State::Note, "(NODE)"),
            (State::Warning, "(SYS)"),
            (State::Warning, "the nearer mlx5_3"),
        ];
        assert_eq!(found.len(), expected.len());
        for (finding, (state, part)) in found.iter().zip(expected) {
            assert!(finding.state == state && finding.detail.contains(part), "{finding}");
        }
    }
}

//! The RDMA devices that speak neither InfiniBand nor RoCE, such as those of EFA and iWARP.

use crate::Settings;

/// Returns the names of those that the settings allow. Genever cannot use them.
pub fn other_transports(settings: &Settings) -> Vec<String> {
    if settings.disabled {
        return Vec::new();
    }
    let devices = genever_verbs::devices().unwrap_or_default();
    let others = devices.iter().filter(|device| !device.has_infiniband_transport());
    others.map(|device| device.name()).filter(|name| settings.ports.allows(name, 1)).collect()
}

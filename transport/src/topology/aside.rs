//! Deciding whether to step aside: to leave NCCL's host traffic to a network that carries it better than
//! Genever's net and RMA tables would. GIN is offered either way.

use std::path::Path;

use genever_rdma::{Inventory, ListedPort};

use super::pci::SYSFS;
pub use crate::settings::NetPlugins;
use crate::settings::{LinkChoice, Settings, Variables};

/// Returns the cause for which a launcher should leave `NCCL_NET_PLUGIN` to the site, and name Genever in
/// `NCCL_GIN_PLUGIN` only.
pub fn at_launch(settings: &Settings, variables: &Variables) -> Option<String> {
    let plugins = NetPlugins::read(variables);
    if is_overruled(settings, &plugins) {
        return None;
    }
    plugins.site_plugin().or_else(|| Hardware::read(settings).cause)
}

/// Returns the warning with which the net and RMA tables should step aside, once NCCL has loaded them.
///
/// NCCL has read its list of plugins by then. It goes on with the next one, and then with its own transports.
pub fn when_loaded(settings: &Settings, variables: &Variables) -> Option<String> {
    let plugins = NetPlugins::read(variables);
    if is_overruled(settings, &plugins) {
        return None;
    }
    let Hardware { has_rdma, cause } = Hardware::read(settings);
    let successor = plugins.successor().filter(|_| has_rdma);
    let cause = cause.or_else(|| {
        successor
            .map(|plugin| format!("NCCL_NET_PLUGIN also names the site's own network, {plugin}"))
    })?;
    // NCCL looks for GIN in the net plugin that it has opened last.
    let advice = if successor.is_some() && variables.get("NCCL_GIN_PLUGIN").is_none() {
        ". NCCL finds Genever's GIN only if NCCL_GIN_PLUGIN names it, as under `genever run`"
            .to_owned()
    } else if let (None, Some(file)) = (successor, NetPlugins::default_plugin()) {
        format!(". NCCL_NET_PLUGIN keeps NCCL from loading {}: use `genever run`", file.display())
    } else {
        String::new()
    };
    Some(notice(&cause) + &advice)
}

/// Returns true if the variables are as a launcher leaves them that has stepped aside. NCCL may still ask a GIN
/// plugin for its RMA table, and [`at_launch`] then decides.
pub fn is_named_for_gin_only(variables: &Variables) -> bool {
    let list = variables.get("NCCL_GIN_PLUGIN").unwrap_or_default();
    list.split(',').any(NetPlugins::is_genever) && !NetPlugins::read(variables).lists_genever()
}

/// Returns what users are told when Genever steps aside for `cause`.
pub fn notice(cause: &str) -> String {
    format!(
        "{cause}, so Genever leaves NCCL's host traffic alone and offers only GIN, to NCCL 2.29.7 and \
         later. A link in GENEVER_LINK, or NCCL_NET=Genever, overrules that"
    )
}

/// Returns true if the user has asked for Genever's network.
fn is_overruled(settings: &Settings, plugins: &NetPlugins) -> bool {
    settings.link != LinkChoice::Auto || plugins.demands_genever()
}

/// What this host's RDMA devices mean for the decision.
struct Hardware {
    has_rdma: bool,
    /// What Genever would not use, or would use worse than another network.
    cause: Option<String>,
}

impl Hardware {
    fn read(settings: &Settings) -> Self {
        // EFA's plugin takes no notice of `NCCL_IB_DISABLE` and `NCCL_IB_HCA`.
        if let Some(device) = efa_device(Path::new(SYSFS)) {
            let cause = format!("{device} is an EFA device, which Genever cannot use");
            return Self { has_rdma: true, cause: Some(cause) };
        }
        let lookup = |name: &str| settings.rdma.get(name).cloned();
        // Listing the devices fails on the same error, and reports it.
        let Ok(rdma) = genever_rdma::Settings::from_lookup(lookup) else {
            return Self { has_rdma: false, cause: None };
        };
        let inventory = genever_rdma::inventory(&rdma);
        let nics = &inventory.found.nics;
        let other_transport = || {
            let device = genever_rdma::other_transports(&rdma).into_iter().next();
            let device = device.filter(|_| nics.is_empty())?;
            Some(format!("{device} is neither an InfiniBand nor a RoCE device"))
        };
        let data_direct = || {
            let is_on = lookup("NCCL_IB_DATA_DIRECT").is_none_or(|value| value != "0");
            let nic = nics.iter().find(|nic| is_on && genever_mlx5::has_data_direct(nic))?;
            Some(format!("{nic} has Data Direct, which NCCL uses and Genever does not"))
        };
        let cause = lost_ports(&inventory).or_else(other_transport).or_else(data_direct);
        Self { has_rdma: cause.is_some() || !nics.is_empty(), cause }
    }
}

/// Returns the name of an EFA device. libibverbs lists none if its provider is missing, and EFA's plugin may
/// bring its own, so this asks Linux.
fn efa_device(sysfs: &Path) -> Option<String> {
    let devices = std::fs::read_dir(sysfs.join("class/infiniband")).ok()?.flatten();
    let is_efa = |device: &std::fs::DirEntry| {
        device.path().join("device/driver").read_link().is_ok_and(|driver| driver.ends_with("efa"))
    };
    devices.filter(is_efa).map(|device| device.file_name().to_string_lossy().into_owned()).min()
}

/// Describes the active ports that NCCL takes and Genever leaves out, such as RoCE ports with only a link-local
/// GID, if they have more bandwidth than the others. A spare port without an address is common, and no loss.
fn lost_ports(inventory: &Inventory) -> Option<String> {
    let is_lost = |port: &&ListedPort| port.is_allowed && !port.is_usable && port.speed_mbps > 0;
    let speed = |port: &ListedPort| u64::from(port.speed_mbps);
    let lost: u64 = inventory.ports.iter().filter(is_lost).map(speed).sum();
    let kept: u64 = inventory.ports.iter().filter(|port| port.is_usable).map(speed).sum();
    let first = inventory.ports.iter().find(is_lost).filter(|_| lost > kept)?;
    let label = format!("{} port {}", first.name, first.port);
    let start = format!("{label}: ");
    let reason = inventory.found.left_out.iter().find_map(|line| line.strip_prefix(&start));
    Some(format!("NCCL can use {label} and Genever cannot ({})", reason.unwrap_or("see the log")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn efa_is_known_by_its_driver_and_not_by_its_name() {
        let sysfs = tempfile::tempdir().unwrap();
        let add = |name: &str, driver: &str| {
            let device = sysfs.path().join("class/infiniband").join(name).join("device");
            std::fs::create_dir_all(&device).unwrap();
            let driver = format!("../../../bus/pci/drivers/{driver}");
            std::os::unix::fs::symlink(driver, device.join("driver")).unwrap();
        };
        assert_eq!(efa_device(sysfs.path()), None);
        add("rdmap16s0", "mlx5_core");
        assert_eq!(efa_device(sysfs.path()), None);
        add("rdmap79s0", "efa");
        assert_eq!(efa_device(sysfs.path()).as_deref(), Some("rdmap79s0"));
    }
}

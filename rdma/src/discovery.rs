//! Finding the usable ports.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use genever_verbs::{self as verbs, LinkLayer, PortState};

use crate::gid::{floating_lid, subnet};
use crate::health::Health;
use crate::nic::{Device, label};
use crate::{Nic, Settings, identity};

/// This machine's RDMA ports.
#[derive(Debug, Default)]
pub struct Discovery {
    /// The usable ones, ordered by PCI address, name and port unless `NCCL_IB_DEVICE_PCI_ORDER=0`.
    pub nics: Vec<Arc<Nic>>,
    /// A sentence for each port or device that is not usable, or for why there are none at all.
    pub left_out: Vec<String>,
}

/// This machine's RDMA ports, with the facts of those that are not usable.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Inventory {
    /// What [`discover`] returns.
    pub found: Discovery,
    /// Every port that answers a query, ordered by PCI address, name and port.
    pub ports: Vec<ListedPort>,
}

/// A port, which may be down or excluded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListedPort {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The port's number on the device, from 1.
    pub port: u8,
    /// The device's folder under `/sys/devices`. A software device has none.
    pub pci_path: Option<PathBuf>,
    /// What the port is set up for.
    pub link_layer: LinkLayer,
    /// The link's speed in Mb/s, or 0 if the port is not active.
    pub speed_mbps: u32,
    /// Whether `NCCL_IB_HCA` allows it.
    pub is_allowed: bool,
    /// Whether it is among the usable ports.
    pub is_usable: bool,
    /// The rail that `NCCL_IB_HCA` gives it. Each plane of a rail has its own number.
    pub rail: Option<usize>,
    /// The plane that `NCCL_IB_HCA` gives it.
    pub plane: Option<u16>,
    /// The InfiniBand subnet of a usable port, unless a router leads to it from other subnets.
    pub closed_subnet: Option<u16>,
}

/// Opens every port that is allowed, active and has a usable GID, and logs what it finds.
pub fn discover(settings: &Settings) -> Discovery {
    inventory(settings).found
}

/// As [`discover`], and also describes the ports that are left out.
pub fn inventory(settings: &Settings) -> Inventory {
    let mut all = Inventory::default();
    let mut usable = Vec::new();
    if settings.disabled {
        all.found.left_out.push("NCCL_IB_DISABLE is set".into());
    } else {
        match verbs::devices() {
            Err(error) => all.found.left_out.push(error.to_string()),
            Ok(devices) if devices.is_empty() => all.found.left_out.push(
                "there is no RDMA device (in a container, pass /dev/infiniband through)".into(),
            ),
            Ok(devices) => usable.extend(devices.iter().flat_map(|it| all.add(it, settings))),
        }
    }
    if settings.sorts_by_pci {
        usable.sort_by_cached_key(|nic| {
            let port = nic.properties();
            order(port.pci_path.as_deref(), &port.name, port.port)
        });
    }
    identity::number(usable.iter_mut().map(|nic| &mut nic.identity));
    all.found.nics = usable.into_iter().map(Arc::new).collect();
    for nic in &all.found.nics {
        nic.host_ports.get_or_init(|| all.found.nics.iter().map(Arc::downgrade).collect());
    }
    all.ports.sort_by_cached_key(|port| order(port.pci_path.as_deref(), &port.name, port.port));
    for reason in &all.found.left_out {
        tracing::info!("not used for RDMA: {reason}");
    }
    all
}

fn order(pci_path: Option<&Path>, name: &str, port: u8) -> impl Ord + use<> {
    let pci_address = pci_path.and_then(|path| Some(path.file_name()?.to_owned()));
    (pci_address.is_none(), pci_address, name.to_owned(), port)
}

impl Inventory {
    /// Describes a device's ports, and returns those that are usable.
    fn add(&mut self, listed: &verbs::Device, settings: &Settings) -> Vec<Nic> {
        let mut usable = Vec::new();
        let device = match open(listed) {
            Ok(device) => device,
            Err(reason) => {
                self.found.left_out.push(format!("{}: {reason}", listed.name()));
                return usable;
            }
        };
        for port in 1..=device.attributes.ports {
            let nic = if settings.ports.allows(&device.name, port) {
                Nic::open(&device, port, settings)
            } else {
                Err("excluded by NCCL_IB_HCA".into())
            };
            self.ports.extend(describe(&device, port, nic.as_ref().ok(), settings));
            match nic {
                Ok(nic) => usable.push(nic),
                Err(reason) => {
                    self.found.left_out.push(format!("{}: {reason}", label(&device.name, port)))
                }
            }
        }
        usable
    }
}

/// Describes a port, which is `nic` if it is usable. Returns `None` if it cannot be queried.
fn describe(
    device: &Device,
    port: u8,
    nic: Option<&Nic>,
    settings: &Settings,
) -> Option<ListedPort> {
    let usable = nic.map(Nic::properties);
    let (link_layer, speed_mbps) = match usable {
        Some(usable) => (usable.link_layer, usable.speed_mbps),
        None => {
            let attributes = device.context.port(port).ok()?;
            let is_active = matches!(attributes.state, PortState::Active);
            (attributes.link_layer, if is_active { attributes.speed_mbps } else { 0 })
        }
    };
    let closed_gid = usable
        .map(|usable| usable.gid)
        .filter(|&gid| link_layer == LinkLayer::Infiniband && floating_lid(gid).is_none());
    Some(ListedPort {
        name: device.name.clone(),
        port,
        pci_path: device.pci_path(),
        link_layer,
        speed_mbps,
        is_allowed: settings.ports.allows(&device.name, port),
        is_usable: usable.is_some(),
        rail: settings.ports.rail(&device.name, port),
        plane: settings.ports.plane(&device.name, port),
        closed_subnet: closed_gid.map(subnet),
    })
}

fn open(listed: &verbs::Device) -> Result<Arc<Device>, Box<dyn std::error::Error>> {
    if !listed.has_infiniband_transport() {
        return Err("it is neither an InfiniBand nor a RoCE device".into());
    }
    let context = listed.open()?;
    let attributes = context.attributes()?;
    if attributes.read_depth == 0 {
        return Err("it has no RDMA reads".into());
    }
    let health = Health::new(listed.name(), context.clone(), attributes.ports);
    Ok(Arc::new(Device { name: listed.name(), context, attributes, health }))
}

//! Finding the usable ports.

use std::sync::Arc;

use genever_verbs as verbs;

use crate::health::Health;
use crate::nic::{Device, label};
use crate::{Nic, Settings};

/// This machine's RDMA ports.
#[derive(Debug, Default)]
pub struct Discovery {
    /// The usable ones, ordered by PCI address, name and port.
    pub nics: Vec<Arc<Nic>>,
    /// A sentence for each port or device that is not usable, or for why there are none at all.
    pub left_out: Vec<String>,
}

/// Opens every port that is allowed, active and has a usable GID, and logs what it finds.
pub fn discover(settings: &Settings) -> Discovery {
    let mut found = Discovery::default();
    if settings.disabled {
        found.left_out.push("NCCL_IB_DISABLE is set".into());
    } else {
        match verbs::devices() {
            Err(error) => found.left_out.push(error.to_string()),
            Ok(devices) if devices.is_empty() => found.left_out.push(
                "there is no RDMA device (in a container, pass /dev/infiniband through)".into(),
            ),
            Ok(devices) => devices.iter().for_each(|device| found.add(device, settings)),
        }
    }
    found.nics.sort_by_cached_key(|nic| {
        let port = nic.properties();
        let pci_address =
            port.pci_path.as_ref().and_then(|path| Some(path.file_name()?.to_owned()));
        (pci_address.is_none(), pci_address, port.name.clone(), port.port)
    });
    for reason in &found.left_out {
        tracing::info!("not used for RDMA: {reason}");
    }
    found
}

impl Discovery {
    fn add(&mut self, listed: &verbs::Device, settings: &Settings) {
        let device = match open(listed) {
            Ok(device) => device,
            Err(reason) => return self.left_out.push(format!("{}: {reason}", listed.name())),
        };
        for port in 1..=device.attributes.ports {
            let nic = if settings.ports.allows(&device.name, port) {
                Nic::open(&device, port, settings)
            } else {
                Err("excluded by NCCL_IB_HCA".into())
            };
            match nic {
                Ok(nic) => self.nics.push(Arc::new(nic)),
                Err(reason) => {
                    self.left_out.push(format!("{}: {reason}", label(&device.name, port)))
                }
            }
        }
    }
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
    let health = Health::new(context.clone(), attributes.ports);
    Ok(Arc::new(Device { name: listed.name(), context, attributes, health }))
}

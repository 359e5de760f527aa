//! Devices that are made of several RDMA ports, for NCCL's net table.

use std::sync::Arc;

use genever_rdma::Nic;

use super::Device;
use super::port::device_name;
use crate::error::{Error, Result};

impl Device {
    /// Returns true if it is an RDMA port that the settings allow to be merged.
    pub fn may_merge(&self) -> bool {
        self.port.as_ref().is_some_and(|port| port.nic.may_merge())
    }

    /// Makes one device of this RDMA port and `others`. Its messages are spread over all of them.
    pub fn merge(&self, others: &[&Self]) -> Result<Self> {
        let nic_of = |device: &Self| {
            let refusal = || Error::Usage(format!("{} is not an RDMA port", device.name));
            device.port.as_ref().map(|port| port.nic.clone()).ok_or_else(refusal)
        };
        let others = others.iter().map(|device| nic_of(device)).collect::<Result<Vec<_>>>()?;
        Ok(self.with_nic(&nic_of(self)?.merge(&others)?))
    }

    /// The names of the devices that it is made of, in the order in which connections use them.
    pub fn member_names(&self) -> Vec<String> {
        self.port.as_ref().map_or_else(|| vec![self.name.clone()], |port| names(&port.nic))
    }

    /// Returns this device with another NIC of the host in the place of its own.
    pub(crate) fn with_nic(&self, nic: &Arc<Nic>) -> Self {
        Self {
            name: nic_name(nic),
            pci_path: nic.properties().pci_path.clone(),
            speed_mbps: nic.properties().speed_mbps,
            address: self.address,
            interfaces: self.interfaces.clone(),
            port: self.port.as_ref().map(|port| port.with_nic(nic.clone())),
        }
    }
}

/// Returns the name of the device that `nic` is.
pub(crate) fn nic_name(nic: &Arc<Nic>) -> String {
    names(nic).join("+")
}

fn names(nic: &Arc<Nic>) -> Vec<String> {
    nic.ports()
        .iter()
        .map(|port| device_name(&port.properties().name, port.properties().port))
        .collect()
}

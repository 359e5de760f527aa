//! What this host offers, as the links see it.

use std::net::IpAddr;
use std::path::PathBuf;

use genever_rdma::{LinkLayer, Traffic};
use serde::{Deserialize, Serialize};

use super::{Device, devices};
use crate::error::Result;
use crate::settings::{LinkChoice, Settings};

/// The interface and the RDMA ports that the settings select, whichever link they ask for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Network {
    /// Where the first device's listeners bind, or why no interface will do.
    pub address: Result<IpAddr, String>,
    /// The usable ports.
    pub ports: Vec<RdmaPort>,
    /// A sentence for each port or device that is not usable, or for why there are none at all.
    pub left_out: Vec<String>,
}

/// The packets that a port sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    /// InfiniBand's.
    Infiniband,
    /// Ethernet frames, which no router forwards.
    RoceV1,
    /// UDP.
    RoceV2,
}

/// A usable RDMA port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RdmaPort {
    /// Such as `mlx5_0`.
    pub device: String,
    /// From 1.
    pub number: u8,
    /// The device's folder under `/sys/devices`, if it is hardware.
    pub pci_path: Option<PathBuf>,
    /// What it is plugged into.
    pub fabric: Fabric,
    /// Its speed in Mb/s.
    pub speed_mbps: u32,
    /// Its active MTU in bytes.
    pub mtu: u32,
    /// The GID chosen for it.
    pub gid: IpAddr,
    /// That GID's place in the port's table.
    pub gid_index: u8,
    /// Whether it claims 64-bit atomics.
    pub atomics: bool,
    /// Whether it can register a dma-buf.
    pub dma_buf: bool,
    /// Whether it can register GPU memory through nvidia-peermem.
    pub peer_memory: bool,
    /// The traffic class of queues, unless a communicator has its own.
    pub gin_class: u8,
    /// The same for the net table.
    pub net_class: u8,
    /// The service level of both.
    pub service_level: u8,
}

impl Network {
    /// Fails on a bad `NCCL_IB_*` variable.
    pub fn read(settings: &Settings) -> Result<Self> {
        let with = |changed: Settings| devices(&Settings { gpu_direct: true, ..changed });
        let interfaces = with(Settings { link: LinkChoice::Tcp, ..settings.clone() });
        let rdma = settings.rdma.clone();
        let ports = with(Settings { rdma, link: LinkChoice::Auto, ..Settings::default() })?;
        let rdma = genever_rdma::Settings::from_lookup(|name| settings.rdma.get(name).cloned())?;
        Ok(Self {
            address: interfaces.map(|all| all[0].address.ip()).map_err(|error| error.to_string()),
            ports: ports.iter().filter_map(|it| describe(it).transpose()).collect::<Result<_>>()?,
            left_out: genever_rdma::discover(&rdma).left_out,
        })
    }
}

fn describe(device: &Device) -> Result<Option<RdmaPort>> {
    let Some(port) = &device.port else { return Ok(None) };
    let (nic, access) = (port.nic.properties(), device.gpu_access());
    let gin = port.traffic_class(Traffic::Gin, -1)?;
    Ok(Some(RdmaPort {
        device: nic.name.clone(),
        number: nic.port,
        pci_path: nic.pci_path.clone(),
        fabric: match nic.link_layer {
            LinkLayer::Infiniband => Fabric::Infiniband,
            LinkLayer::Ethernet if nic.is_roce_v2 => Fabric::RoceV2,
            LinkLayer::Ethernet => Fabric::RoceV1,
        },
        speed_mbps: nic.speed_mbps,
        mtu: nic.mtu,
        gid: nic.gid.to_canonical(),
        gid_index: nic.gid_index,
        atomics: nic.atomics,
        dma_buf: access.dma_buf,
        peer_memory: access.by_address,
        gin_class: gin.class,
        net_class: port.traffic_class(Traffic::Net, -1)?.class,
        service_level: gin.service_level,
    }))
}

impl Fabric {
    /// Whether it is Ethernet.
    pub fn is_roce(self) -> bool {
        self != Self::Infiniband
    }
}

impl std::fmt::Display for Fabric {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Infiniband => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

//! One usable port.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use genever_verbs::{self as verbs, Context, DeviceAttributes, Gid, LinkLayer, ProtectionDomain};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::health::Health;
use crate::port::{Port, forced_traffic_class};
use crate::region::RegionCache;
use crate::{Error, Identity, Result, Settings};

/// An open device, shared by its ports.
pub(crate) struct Device {
    pub name: String,
    pub context: Arc<Context>,
    pub attributes: DeviceAttributes,
    pub health: Health,
}

impl Device {
    /// Returns its folder under `/sys/devices`, if it is hardware.
    pub fn pci_path(&self) -> Option<PathBuf> {
        self.context.sysfs_path().join("device").canonicalize().ok()
    }
}

/// One usable port, with its own protection domain, or [several that are merged](Nic::merge). It prints as
/// `mlx5_0 port 1`.
pub struct Nic {
    pub(crate) label: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) regions: RegionCache,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) device: Arc<Device>,
    pub(crate) identity: Identity,
    /// Empty unless it is a merged NIC, whose domain, device and port are then those of its first member.
    pub(crate) members: Vec<Arc<Nic>>,
    /// All the usable ports that were discovered with it.
    pub(crate) host_ports: OnceLock<Vec<Weak<Nic>>>,
    /// The RoCE traffic class that the administrator has the driver put on all packets.
    pub(crate) forced_class: Option<u8>,
    discovered: Port,
    properties: Properties,
}

/// What a port was like when it was discovered.
#[derive(Clone, Debug)]
pub struct Properties {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The port's number on the device, from 1.
    pub port: u8,
    /// The device's folder under `/sys/devices`. A software device has none.
    pub pci_path: Option<PathBuf>,
    /// The device's node GUID.
    pub guid: u64,
    /// The link's speed in Mb/s.
    pub speed_mbps: u32,
    /// What the port is plugged into.
    pub link_layer: LinkLayer,
    /// The GID chosen for it.
    pub gid: Gid,
    /// That GID's place in the port's table.
    pub gid_index: u8,
    /// Whether that GID stands for RoCE v2.
    pub is_roce_v2: bool,
    /// The active MTU in bytes.
    pub mtu: u32,
    /// Whether it claims 64-bit atomics. Each connection then checks their byte order:
    /// see [`OneSided::has_atomics`](crate::OneSided::has_atomics).
    pub atomics: bool,
    /// Whether the driver can register a dma-buf.
    pub dma_buf: bool,
}

impl Nic {
    pub(crate) fn open(
        device: &Arc<Device>,
        number: u8,
        settings: &Settings,
    ) -> std::result::Result<Self, String> {
        let port = Port::read(&device.context, number, &settings.gid, None)?;
        let domain = ProtectionDomain::new(&device.context).map_err(|error| error.to_string())?;
        let identity = device.context.identity().map_err(|error| error.to_string())?;
        let properties = Properties {
            name: device.name.clone(),
            port: number,
            pci_path: device.pci_path(),
            guid: device.attributes.guid,
            speed_mbps: port.attributes.speed_mbps,
            link_layer: port.attributes.link_layer,
            gid: port.gid.gid,
            gid_index: port.gid.index,
            is_roce_v2: port.gid.kind == verbs::GidType::RoceV2,
            mtu: port.attributes.mtu.bytes().into(),
            atomics: device.attributes.atomics,
            dma_buf: domain.supports_dma_buf(),
        };
        let label = label(&device.name, number).into();
        tracing::info!(
            "{label}: {} at {} Mb/s, MTU {}, GID {} (index {}, {:?}), atomics {}, dma-buf {}",
            properties.link_layer,
            properties.speed_mbps,
            port.attributes.mtu.bytes(),
            port.gid.gid.to_canonical(),
            port.gid.index,
            port.gid.kind,
            properties.atomics,
            properties.dma_buf,
        );
        let is_roce = properties.link_layer == LinkLayer::Ethernet;
        let forced_class = forced_traffic_class(&device.context, number).filter(|_| is_roce);
        if let Some(class) = forced_class {
            tracing::info!(
                "{label}: sysfs forces traffic class {class}, whatever the settings say"
            );
        }
        Ok(Self {
            label,
            settings: settings.clone(),
            regions: RegionCache::default(),
            domain,
            device: device.clone(),
            identity: Identity::new(identity, &properties, settings),
            members: Vec::new(),
            host_ports: OnceLock::new(),
            forced_class,
            discovered: port,
            properties,
        })
    }

    pub(crate) fn of_members(
        members: Vec<Arc<Self>>,
        properties: Properties,
        identity: Identity,
    ) -> Self {
        let labels: Vec<_> = members.iter().map(|port| &*port.label).collect();
        let first = &members[0];
        Self {
            label: labels.join(" + ").into(),
            settings: first.settings.clone(),
            regions: RegionCache::default(),
            domain: first.domain.clone(),
            device: first.device.clone(),
            identity,
            host_ports: first.host_ports.clone(),
            forced_class: first.forced_class,
            discovered: first.discovered,
            properties,
            members,
        }
    }

    /// How NCCL's own transport would report it.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Returns false if `NCCL_IB_ECE_ENABLE=0` keeps connections from negotiating ECE options.
    pub fn uses_ece(&self) -> bool {
        self.settings.ece
    }

    /// The port's properties, as they were at discovery.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// Its protection domain, for a provider's own queues.
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    pub(crate) fn current_port(&self) -> Result<Port> {
        let previous = Some(self.discovered.gid);
        Port::read(&self.device.context, self.properties.port, &self.settings.gid, previous)
            .map_err(|problem| self.port_error(&problem))
    }

    pub(crate) fn port_error(&self, problem: &str) -> Error {
        Error::Port { nic: self.label.clone(), problem: problem.into() }
    }

    pub(crate) fn bad_request(&self, problem: String) -> Error {
        Error::Request { nic: self.label.clone(), problem }
    }

    pub(crate) fn driver_error(&self, cause: verbs::Error) -> Error {
        Error::Driver { nic: self.label.clone(), cause }
    }

    /// Returns an error that names the locked-memory limit, if that limit may explain `cause`.
    /// Queues count against it as well as regions.
    pub fn locked_memory_error(&self, action: &str, cause: &verbs::Error) -> Option<Error> {
        let limit = getrlimit(Resource::Memlock).current?;
        let errno = Errno::from_raw_os_error(cause.errno().filter(|&errno| errno != 0)?);
        (errno == Errno::NOMEM || (errno == Errno::PERM && limit == 0)).then(|| {
            let (nic, action, cause) = (self.label.clone(), action.into(), cause.clone());
            Error::LockedMemory { nic, action, cause, limit }
        })
    }

    pub(crate) fn queue_error(&self, cause: verbs::Error) -> Error {
        self.locked_memory_error("creating queues", &cause)
            .unwrap_or_else(|| self.driver_error(cause))
    }
}

pub(crate) fn label(device: &str, port: u8) -> String {
    format!("{device} port {port}")
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}

impl fmt::Debug for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.properties.fmt(f)
    }
}

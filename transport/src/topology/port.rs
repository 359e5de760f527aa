//! An RDMA port with its settings, and registering memory with it.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use genever_kernels::Context;
use genever_rdma::{
    DmaBuf, Inventory, LinkLayer, ListedPort, MemoryOrdering, Nic, Region, RegisterOptions,
    Traffic, TrafficClass,
};
use parking_lot::Mutex;

use super::host::{Cabling, Host, HostPort, State};
use super::pci::{PciDevice, PciTree};
use crate::error::{Error, Result};
use crate::settings::{LinkChoice, Settings};

/// A usable RDMA port.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub nic: Arc<Nic>,
    settings: Arc<genever_rdma::Settings>,
    /// The rail that it is cabled to.
    pub rail: usize,
    /// Whether it can reach ports on other rails.
    pub crosses_rails: bool,
    /// Whether the NIC may access GPU memory.
    pub gpu_direct: bool,
    /// The host's other ports that a group on this one may use, the best first.
    pub spares: Arc<[Port]>,
    /// How many of the first of those share its traffic. The others stand by.
    pub partners: usize,
    /// Whether the user has been warned that a window in GPU memory could not be registered.
    has_staged: Arc<AtomicBool>,
}

/// Tells the user of each faulty variable, once in a process. On a host without ports it is no warning.
fn report_flaws(flaws: Vec<String>, has_ports: bool) {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for flaw in flaws {
        if !has_ports {
            tracing::info!("there is no RDMA port to use, so this does not matter: {flaw}");
        } else if REPORTED.lock().insert(flaw.clone()) {
            tracing::warn!("{flaw}");
        }
    }
}

/// Returns the ports that the settings allow and the host that they are in, or `None` if there are none.
/// Asking for `verbs` or `mlx5` and having none is an error.
pub(super) fn discover(sysfs: &Path, settings: &Settings) -> Result<Option<(Vec<Port>, Host)>> {
    if !may_use_rdma(settings) {
        return Ok(None);
    }
    let (rdma, flaws) = genever_rdma::Settings::lenient(|name| settings.rdma.get(name).cloned());
    let rdma = Arc::new(rdma);
    let Inventory { found, ports: listed, .. } = genever_rdma::inventory(&rdma);
    report_flaws(flaws, !listed.is_empty());
    if found.nics.is_empty() {
        if settings.link == LinkChoice::Auto {
            return Ok(None);
        }
        let link = if settings.link == LinkChoice::Verbs { "verbs" } else { "mlx5" };
        let reasons = found.left_out.join("; ");
        return Err(Error::Usage(format!(
            "GENEVER_LINK={link}, but there is no usable RDMA port: {reasons}"
        )));
    }
    let host = Host::new(PciTree::read(sysfs), listed.iter().map(host_port).collect());
    let rails: HashMap<_, _> = host.ports.iter().map(|port| &port.name).zip(host.rails()).collect();
    let crosses_rails = rdma.crosses_rails() && host.rails_may_meet();
    let port = |nic: Arc<Nic>| Port {
        rail: rails[&device_name(&nic.properties().name, nic.properties().port)],
        nic,
        settings: rdma.clone(),
        crosses_rails,
        gpu_direct: settings.gpu_direct,
        spares: Arc::default(),
        partners: 0,
        has_staged: Arc::default(),
    };
    let ports = found.nics.into_iter().map(port).collect();
    Ok(Some((ports, host)))
}

pub(super) fn may_use_rdma(settings: &Settings) -> bool {
    matches!(settings.link, LinkChoice::Auto | LinkChoice::Verbs | LinkChoice::Mlx5)
}

/// Returns the name of the [`Device`](super::Device) that an RDMA device's port becomes.
pub(super) fn device_name(device: &str, port: u8) -> String {
    if port == 1 { device.to_owned() } else { format!("{device}:{port}") }
}

fn host_port(port: &ListedPort) -> HostPort {
    HostPort {
        name: device_name(&port.name, port.port),
        number: port.port,
        place: port.pci_path.as_deref().and_then(PciDevice::read),
        is_infiniband: port.link_layer == LinkLayer::Infiniband,
        speed_mbps: port.speed_mbps,
        state: match (port.is_usable, port.is_allowed) {
            (true, _) => State::Usable,
            (false, true) => State::Unusable,
            (false, false) => State::Excluded,
        },
        cabling: Cabling { rail: port.rail, plane: port.plane, closed_subnet: port.closed_subnet },
    }
}

impl Port {
    /// The name of its [`Device`](super::Device).
    pub fn name(&self) -> String {
        device_name(&self.nic.properties().name, self.nic.properties().port)
    }

    /// Chooses and logs the traffic class of a communicator. `asked` is its own class, or negative if it has none.
    pub fn traffic_class(&self, traffic: Traffic, asked: i32) -> Result<TrafficClass> {
        let class = self.settings.traffic_class(traffic, asked).or_else(|error| {
            report_flaws(vec![format!("{error}; it is ignored")], true);
            self.settings.traffic_class(traffic, -1)
        });
        Ok(class?)
    }

    /// Returns this port with another NIC of the host in the place of its own.
    pub fn with_nic(&self, nic: Arc<Nic>) -> Self {
        Self { nic, ..self.clone() }
    }

    /// Returns this port with further ones, of which the first `partners` share its traffic.
    pub(super) fn with_spares(&self, spares: Vec<Self>, partners: usize) -> Self {
        let bare = |port| Self { spares: Arc::default(), partners: 0, ..port };
        Self { spares: spares.into_iter().map(bare).collect(), partners, ..self.clone() }
    }

    /// Logs why a window in GPU memory must be staged, as a warning for the port's first such window.
    pub fn report_staging(&self, error: &genever_rdma::Error) {
        if self.has_staged.swap(true, Ordering::Relaxed) {
            tracing::info!("a window is staged through host memory: {error}");
        } else {
            tracing::warn!("a window is staged through host memory: {error}");
        }
    }

    /// Registers GPU memory through a dma-buf, else through nvidia-peermem. `None` means that the settings keep
    /// the NIC from GPU memory.
    ///
    /// # Safety
    /// As for [`Nic::register`].
    pub unsafe fn try_register_gpu(
        &self,
        context: &Context,
        address: u64,
        length: usize,
        ordering: MemoryOrdering,
    ) -> Option<genever_rdma::Result<Region>> {
        if !self.gpu_direct {
            return None;
        }
        let pages = export_pages(context, address, length);
        let dma_buf = pages.as_ref().map(|pages| DmaBuf { fd: pages.as_fd(), offset: 0 });
        // SAFETY: passed on to the caller.
        Some(unsafe { self.nic.register(address, length, RegisterOptions { ordering, dma_buf }) })
    }
}

/// A dma-buf of the pages that hold some GPU memory, if the driver gives one.
pub(crate) fn export_pages(context: &Context, address: u64, length: usize) -> Option<OwnedFd> {
    let page = rustix::param::page_size();
    let within = address as usize % page;
    let pages = context.dma_buf(address - within as u64, (within + length).next_multiple_of(page));
    pages.inspect_err(|error| tracing::info!("GPU memory has no dma-buf: {error}")).ok().flatten()
}

impl From<genever_rdma::Error> for Error {
    fn from(error: genever_rdma::Error) -> Self {
        use genever_rdma::Error as Rdma;
        let text = error.to_string();
        match error {
            Rdma::Setting { .. } | Rdma::Request { .. } | Rdma::Incompatible { .. } => {
                Self::Usage(text)
            }
            Rdma::Transfer { status, .. } if status.is_access_violation() => Self::Usage(text),
            Rdma::Probe { .. } | Rdma::Transfer { .. } | Rdma::Protocol { .. } => {
                Self::Remote(text)
            }
            _ => Self::System(text),
        }
    }
}

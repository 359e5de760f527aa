//! An RDMA port with its settings, and registering memory with it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use genever_kernels::Context;
use genever_rdma::{DmaBuf, MemoryOrdering, Nic, Region, RegisterOptions, Traffic, TrafficClass};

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
    /// Whether the user has been warned that a window in GPU memory could not be registered.
    has_staged: Arc<AtomicBool>,
}

/// Whether RDMA is absent or switched off, whatever the other variables say.
fn has_no_ports(settings: &Settings) -> bool {
    let switch =
        |name: &str| settings.rdma.get(name).filter(|_| name == "NCCL_IB_DISABLE").cloned();
    let plain = genever_rdma::Settings::from_lookup(switch);
    let plain = plain.or_else(|_| genever_rdma::Settings::from_lookup(|_| None));
    plain.is_ok_and(|plain| genever_rdma::discover(&plain).nics.is_empty())
}

impl Port {
    /// The ports that the settings allow. Asking for `verbs` or `mlx5` and having none is an error.
    pub fn discover(settings: &Settings) -> Result<Vec<Self>> {
        if !matches!(settings.link, LinkChoice::Auto | LinkChoice::Verbs | LinkChoice::Mlx5) {
            return Ok(Vec::new());
        }
        let lookup = |name: &str| settings.rdma.get(name).cloned();
        let rdma = match genever_rdma::Settings::from_lookup(lookup) {
            Err(error) if settings.link == LinkChoice::Auto && has_no_ports(settings) => {
                tracing::info!("there is no RDMA port to use, so this does not matter: {error}");
                return Ok(Vec::new());
            }
            rdma => Arc::new(rdma?),
        };
        let found = genever_rdma::discover(&rdma);
        if found.nics.is_empty() && settings.link != LinkChoice::Auto {
            let link = if settings.link == LinkChoice::Verbs { "verbs" } else { "mlx5" };
            let reasons = found.left_out.join("; ");
            return Err(Error::Usage(format!(
                "GENEVER_LINK={link}, but there is no usable RDMA port: {reasons}"
            )));
        }
        let port = |nic| Self {
            nic,
            settings: rdma.clone(),
            rail: 0,
            crosses_rails: true,
            gpu_direct: settings.gpu_direct,
            has_staged: Arc::default(),
        };
        Ok(found.nics.into_iter().map(port).collect())
    }

    /// Chooses and logs the traffic class of a communicator. `asked` is its own class, or negative if it has none.
    pub fn traffic_class(&self, traffic: Traffic, asked: i32) -> Result<TrafficClass> {
        Ok(self.settings.traffic_class(traffic, asked)?)
    }

    /// Registers GPU memory through a dma-buf, else through nvidia-peermem. `None` means that it must
    /// be staged; the reason is logged, as a warning for the port's first such window.
    ///
    /// # Safety
    /// As for [`Nic::register`].
    pub unsafe fn register_gpu(
        &self,
        context: &Context,
        address: u64,
        length: usize,
        ordering: MemoryOrdering,
    ) -> Option<Region> {
        if !self.gpu_direct {
            return None;
        }
        let pages = export_pages(context, address, length);
        let dma_buf = pages.as_ref().map(|pages| DmaBuf { fd: pages.as_fd(), offset: 0 });
        // SAFETY: passed on to the caller.
        let region =
            unsafe { self.nic.register(address, length, RegisterOptions { ordering, dma_buf }) };
        let report = |error: &_| {
            if self.has_staged.swap(true, Ordering::Relaxed) {
                tracing::info!("a window is staged through host memory: {error}");
            } else {
                tracing::warn!("a window is staged through host memory: {error}");
            }
        };
        region.inspect_err(report).ok()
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

//! Two-sided messages, as NCCL's net table wants them: one-way connections that are made without
//! blocking, and sends and receives that match in order. They go over the device's RDMA port if it has
//! one, and over TCP otherwise.

mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod rdma;
mod reconnect;
mod replay;
mod setup;
mod shared;
mod splice;
mod stream;
mod stripes;
mod tcp;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

pub use connection::Connection;
use connection::Watch;
pub use genever_rdma::{Buffer, MAX_GROUP, MAX_REQUESTS, Region};
use genever_rdma::{DmaBuf, MemoryOrdering, RegisterOptions};
pub use setup::{Acceptor, Connector};
use shared::Direction;
use stream::Stream;
use stripes::StripeThreads;
use tcp::Messages;

use crate::error::{Error, Result};
use crate::memory::MemoryKind;
use crate::settings::Settings;
use crate::socket::{Handle, ListenerSlot, shared_paths};
use crate::topology::Device;

/// The longest message. NCCL reports sizes in an `int`.
pub const MAX_MESSAGE_BYTES: usize = genever_rdma::MAX_TRANSFER;

/// What the connections of a process share.
#[derive(Debug)]
pub struct Network {
    /// Started with the first TCP connection.
    threads: OnceLock<Result<Arc<StripeThreads>>>,
    settings: Settings,
    /// The cores of the thread that made the network. NCCL may pin the thread that connects to fewer.
    cores: usize,
}

impl Network {
    /// A network without connections, and so without threads.
    pub fn new(settings: &Settings) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
        Arc::new(Self { threads: OnceLock::new(), settings: settings.clone(), cores })
    }

    /// The number of streams that a TCP connection sends on.
    fn streams(&self) -> usize {
        self.settings.net_streams(self.cores)
    }

    /// The same toward one peer. Unless the user has said otherwise, each path gets a stream.
    fn streams_to(&self, peer: &Handle) -> usize {
        self.settings.tcp_streams.unwrap_or_else(|| self.streams().max(shared_paths(peer)))
    }

    /// Listens for one connection.
    pub fn listen(self: &Arc<Self>, device: &Device) -> Result<Acceptor> {
        Acceptor::new(self.clone(), device)
    }

    /// Starts to connect to an [`Acceptor`]. `traffic_class` is the communicator's, or negative.
    pub fn connect(
        self: &Arc<Self>,
        device: &Device,
        handle: &Handle,
        traffic_class: i32,
    ) -> Result<Connector> {
        Connector::new(self.clone(), device, *handle, traffic_class)
    }

    fn over_tcp(
        self: &Arc<Self>,
        direction: Direction,
        peer: &Handle,
        watch: Watch,
        listener: ListenerSlot,
        streams: Vec<Stream>,
    ) -> Result<Connection> {
        let start = || {
            let (streams, wanted) = (self.streams(), self.settings.net_streams(usize::MAX));
            if streams < wanted {
                tracing::info!(
                    "the net table stripes TCP over {streams} of {wanted} streams, for lack of cores: this rank may use {}",
                    self.cores
                );
            }
            StripeThreads::new(streams - 1).map(Arc::new)
        };
        let threads = self.threads.get_or_init(start).clone()?;
        let messages =
            Messages::new(threads, direction, peer.address().to_string(), listener, streams)?;
        Ok(Connection::over_tcp(messages, self.clone(), watch))
    }
}

impl Device {
    /// The most buffers in one receive.
    pub fn max_group(&self) -> usize {
        if self.port.is_some() { MAX_GROUP } else { 1 }
    }

    /// Prepares memory for messages through this device. TCP needs no region. `dma_buf` is a descriptor
    /// with the memory's offset in it.
    ///
    /// # Safety
    /// The memory must stay allocated until the region is dropped.
    pub unsafe fn register(
        &self,
        address: u64,
        length: usize,
        kind: MemoryKind,
        dma_buf: Option<(BorrowedFd, u64)>,
    ) -> Result<Option<Region>> {
        let Some(port) = &self.port else {
            let refusal =
                || Error::Usage("over TCP the net table takes host memory only".to_owned());
            return (kind == MemoryKind::Host).then_some(None).ok_or_else(refusal);
        };
        if length == 0 {
            return Ok(None);
        }
        let dma_buf = dma_buf.map(|(fd, offset)| DmaBuf { fd, offset });
        let options = RegisterOptions { ordering: MemoryOrdering::Relaxed, dma_buf };
        // SAFETY: passed on to the caller.
        let region = unsafe { port.nic.register(address, length, options) }?;
        if let Some(DmaBuf { fd, offset }) = dma_buf.filter(|_| !port.spares.is_empty())
            && let Some(copy) = rdma::copy_descriptor(fd)
        {
            region.keep_dma_buf(copy, offset);
        }
        Ok(Some(region))
    }
}

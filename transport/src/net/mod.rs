//! Two-sided messages, as NCCL's net table wants them: one-way connections that are made without
//! blocking, and sends and receives that match in order. They go over the device's RDMA port if it has
//! one, and over TCP otherwise.

mod connection;
mod tcp;
mod workers;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

pub use connection::Connection;
pub use genever_rdma::{Buffer, MAX_GROUP, MAX_REQUESTS, Region};
use genever_rdma::{
    ConnectOptions, DmaBuf, MemoryOrdering, Receiver, RegisterOptions, Sender, Traffic,
};
use socket2::Socket;
use tcp::{Direction, Messages};
use workers::Workers;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::MemoryKind;
use crate::rendezvous::{Arrival, Dial, Handle, Listener, Purpose};
use crate::settings::{MAX_STREAMS, Settings};
use crate::verbs::Exchange;

/// The longest message. NCCL reports sizes in an `int`.
pub const MAX_MESSAGE_BYTES: usize = genever_rdma::MAX_TRANSFER;

/// What the connections of a process share.
#[derive(Debug)]
pub struct Network {
    /// Started with the first TCP connection.
    workers: OnceLock<Result<Arc<Workers>>>,
    settings: Settings,
}

impl Network {
    /// A network without connections, and so without threads.
    pub fn new(settings: &Settings) -> Arc<Self> {
        Arc::new(Self { workers: OnceLock::new(), settings: settings.clone() })
    }

    /// Listens for one connection.
    pub fn listen(self: &Arc<Self>, device: &Device) -> Result<Acceptor> {
        let listener = Listener::new(device)?;
        Ok(Acceptor { network: self.clone(), listener, sockets: Vec::new(), exchange: None })
    }

    /// Starts to connect to an [`Acceptor`]. `traffic_class` is the communicator's, or negative.
    pub fn connect(
        self: &Arc<Self>,
        device: &Device,
        handle: &Handle,
        traffic_class: i32,
    ) -> Result<Connector> {
        let attempt = if let Some(port) = &device.port {
            let traffic_class = port.traffic_class(Traffic::Net, traffic_class)?;
            let options = ConnectOptions { traffic_class, deadline: self.settings.timeout };
            let hello = handle.hello(Purpose::RdmaMessages, 0, 0);
            Attempt::Rdma(Box::new(Exchange::dial(&port.nic, options, handle, hello)?))
        } else {
            let streams = self.settings.tcp_streams;
            let dial = |stream| {
                Dial::start(handle, handle.hello(Purpose::Messages, streams, stream as u32))
            };
            Attempt::Tcp(
                (0..streams)
                    .map(dial)
                    .collect::<Result<_, _>>()
                    .map_err(|error| unreachable(handle, error))?,
            )
        };
        Ok(Connector { network: self.clone(), handle: *handle, attempt })
    }

    fn over_tcp(
        self: &Arc<Self>,
        direction: Direction,
        sockets: Vec<Socket>,
    ) -> Result<Connection> {
        let start = || Workers::new(self.settings.tcp_streams - 1).map(Arc::new);
        let workers = self.workers.get_or_init(start).clone()?;
        Ok(Connection::over_tcp(Messages::new(workers, direction, sockets)?, self.clone()))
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
        let dma_buf = dma_buf.map(|(fd, offset)| DmaBuf { fd, offset });
        let options = RegisterOptions { ordering: MemoryOrdering::Relaxed, dma_buf };
        // SAFETY: passed on to the caller.
        Ok((length > 0)
            .then(|| unsafe { port.nic.register(address, length, options) })
            .transpose()?)
    }
}

fn unreachable(handle: &Handle, error: std::io::Error) -> Error {
    Error::Remote(format!("connecting to {} failed: {error}", handle.address()))
}

/// The receiving end of a connection that is being made.
pub struct Acceptor {
    network: Arc<Network>,
    listener: Listener,
    /// Over TCP, by stream.
    sockets: Vec<Option<Socket>>,
    exchange: Option<Exchange<Receiver>>,
}

impl Acceptor {
    /// What the sender needs.
    pub fn handle(&self) -> Handle {
        self.listener.handle()
    }

    /// The connection, once it is whole.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        self.listener.poll()?.into_iter().try_for_each(|arrival| self.admit(arrival))?;
        if let Some(exchange) = &mut self.exchange {
            let Some(receiver) = exchange.poll()? else { return Ok(None) };
            self.exchange = None;
            return Ok(Some(Connection::receiving(receiver)));
        }
        if self.sockets.is_empty() || self.sockets.iter().any(Option::is_none) {
            return Ok(None);
        }
        self.network
            .over_tcp(Direction::Receive, self.sockets.drain(..).flatten().collect())
            .map(Some)
    }

    fn admit(&mut self, Arrival { hello, socket, .. }: Arrival) -> Result<()> {
        let (streams, stream) = (hello.from.get() as usize, hello.number.get() as usize);
        match (hello.purpose, self.listener.port()) {
            (Purpose::Messages, None) if stream < streams && streams <= MAX_STREAMS => {
                self.sockets.resize_with(streams, || None);
                self.sockets[stream] = Some(socket);
            }
            (Purpose::RdmaMessages, Some(port)) => {
                let options = ConnectOptions {
                    deadline: self.network.settings.timeout,
                    ..ConnectOptions::default()
                };
                self.exchange = Some(Exchange::answer(&port.nic, options, socket));
            }
            (Purpose::Messages, Some(_)) | (Purpose::RdmaMessages, None) => {
                return Err(Error::Usage(
                    "one end of a connection has a usable RDMA port and the other has none: \
                     see each rank's log for its ports, or set GENEVER_LINK=tcp on all"
                        .to_owned(),
                ));
            }
            _ => {}
        }
        Ok(())
    }
}

/// The sending end of a connection that is being made.
pub struct Connector {
    network: Arc<Network>,
    handle: Handle,
    attempt: Attempt,
}

enum Attempt {
    Tcp(Vec<Dial>),
    Rdma(Box<Exchange<Sender>>),
}

impl Connector {
    /// The connection, once it is whole. Call this no more after that.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let dials = match &mut self.attempt {
            Attempt::Rdma(exchange) => {
                return Ok(exchange
                    .poll()?
                    .map(|sender| Connection::sending(sender, &self.handle)));
            }
            Attempt::Tcp(dials) => dials,
        };
        let mut whole = true;
        for dial in dials.iter_mut() {
            whole &= dial.poll().map_err(|error| unreachable(&self.handle, error))?;
        }
        if !whole {
            return Ok(None);
        }
        self.network
            .over_tcp(Direction::Send, dials.drain(..).map(|dial| dial.socket).collect())
            .map(Some)
    }
}

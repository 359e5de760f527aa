//! Two-sided messages, as NCCL's net table wants them: one-way connections that are made without
//! blocking, and sends and receives that match in order. They go over the device's RDMA port if it has
//! one, and over TCP otherwise.

mod backlog;
mod connection;
mod flow;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod minder;
mod progress;
mod splice;
mod tcp;
mod vigil;
mod workers;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

pub use connection::Connection;
use connection::Watch;
use flow::Flow;
pub use genever_rdma::{Buffer, MAX_GROUP, MAX_REQUESTS, Region};
use genever_rdma::{
    ConnectOptions, DmaBuf, MemoryOrdering, Receiver, RegisterOptions, Sender, Traffic,
};
use minder::Minder;
use parking_lot::Mutex;
use progress::Direction;
use tcp::Messages;
use vigil::Vigil;
use workers::Workers;

use crate::device::Device;
use crate::error::{During, Error, Result};
use crate::memory::MemoryKind;
use crate::rendezvous::{Arrival, Handle, Listener, Purpose};
use crate::settings::{MAX_STREAMS, Settings};
use crate::stream::{Callee, Line};
use crate::verbs::Exchange;

/// The longest message. NCCL reports sizes in an `int`.
pub const MAX_MESSAGE_BYTES: usize = genever_rdma::MAX_TRANSFER;

/// What the connections of a process share.
#[derive(Debug)]
pub struct Network {
    /// Started with the first TCP connection.
    threads: OnceLock<Result<(Arc<Workers>, Arc<Minder>)>>,
    settings: Settings,
    /// Of the thread that made the network: NCCL may pin the one that connects.
    cores: usize,
}

impl Network {
    /// A network without connections, and so without threads.
    pub fn new(settings: &Settings) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
        Arc::new(Self { threads: OnceLock::new(), settings: settings.clone(), cores })
    }

    /// How many a TCP connection sends on.
    fn streams(&self) -> usize {
        self.settings.net_streams(self.cores)
    }

    /// Listens for one connection.
    pub fn listen(self: &Arc<Self>, device: &Device) -> Result<Acceptor> {
        let listener = Listener::new(device)?;
        let (network, handle) = (self.clone(), listener.handle());
        Ok(Acceptor {
            network,
            handle,
            listener: Some(listener),
            flows: Vec::new(),
            exchange: None,
            vigil: Vigil::default(),
        })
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
            let (listener, streams) = (Listener::new(device)?, self.streams());
            let (watch, turn) =
                (connection::watch("tcp", true, Some(handle)), Arc::new(Mutex::new(())));
            let flow = |stream| {
                let callee = Callee {
                    handle: *handle,
                    purpose: Purpose::Messages,
                    from: streams,
                    number: stream as u8,
                };
                let (watch, turn) = (watch.clone(), turn.clone());
                let count = move || {
                    let _one_writer = turn.lock();
                    watch.reconnects.add(1);
                };
                let name = format!("stream {stream} of the net connection to {}", handle.address());
                Flow::outgoing(
                    Line::calling(callee, self.settings.timeout, name, count),
                    stream,
                    listener.handle(),
                )
            };
            let flows = (0..streams).map(flow).collect();
            Attempt::Tcp(Some(listener), flows, watch)
        };
        Ok(Connector { network: self.clone(), handle: *handle, attempt })
    }

    fn over_tcp(
        self: &Arc<Self>,
        direction: Direction,
        peer: &Handle,
        watch: Watch,
        listener: Listener,
        flows: Vec<Flow>,
    ) -> Result<Connection> {
        let start = || {
            let (streams, wanted) = (self.streams(), self.settings.net_streams(usize::MAX));
            if streams < wanted {
                tracing::info!(
                    "the net table stripes TCP over {streams} of {wanted} streams, for lack of cores: this rank may use {}",
                    self.cores
                );
            }
            let workers = Workers::new(streams - 1)?;
            Ok((Arc::new(workers), Arc::new(Minder::new()?)))
        };
        let (workers, minder) = self.threads.get_or_init(start).clone()?;
        let peer = peer.address().to_string();
        let messages = Messages::new(workers, minder, direction, peer, listener, flows)?;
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
    handle: Handle,
    /// A TCP connection takes it along, to be resumed through.
    listener: Option<Listener>,
    /// Over TCP, by stream.
    flows: Vec<Option<Flow>>,
    /// Over RDMA, with the sender's host.
    exchange: Option<(Exchange<Receiver>, String)>,
    vigil: Vigil,
}

impl Acceptor {
    /// What the sender needs.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The connection, once it is whole.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let Some(listener) = &mut self.listener else { return Ok(None) };
        self.vigil.keep(&self.handle, self.network.settings.timeout);
        listener.poll()?.into_iter().try_for_each(|arrival| self.admit(arrival))?;
        if let Some((exchange, host)) = &mut self.exchange {
            let named =
                |error: Error| error.within(format_args!("accepting a connection from {host}"));
            let Some(receiver) = exchange.poll().map_err(named)? else { return Ok(None) };
            self.exchange = None;
            return Ok(Some(Connection::receiving(receiver)));
        }
        // Each stream's note says where the sender listens.
        let mut peer = None;
        for flow in self.flows.iter_mut().flatten() {
            flow.mend(&|_| {}).map_err(|error| {
                Error::Remote(format!("accepting a connection failed: {error}"))
            })?;
            peer = peer.or(flow.sender());
        }
        let is_whole = self.flows.iter().all(|flow| flow.as_ref().and_then(Flow::sender).is_some());
        let Some(peer) = peer.filter(|_| is_whole) else { return Ok(None) };
        let flows = self.flows.drain(..).flatten().collect();
        let watch = connection::watch("tcp", false, Some(&peer));
        let connect =
            |listener| self.network.over_tcp(Direction::Receive, &peer, watch, listener, flows);
        self.listener.take().map(connect).transpose()
    }

    fn admit(&mut self, arrival: Arrival) -> Result<()> {
        let (streams, stream) = (arrival.hello.from.get() as usize, Line::number(&arrival.hello));
        match (arrival.hello.purpose, self.listener.as_ref().and_then(Listener::port)) {
            (Purpose::Messages, None) if stream < streams && streams <= MAX_STREAMS => {
                self.flows.resize_with(streams, || None);
                let line = || Line::awaited(Some(self.network.settings.timeout));
                let flow = self.flows[stream].get_or_insert_with(|| Flow::incoming(line(), stream));
                flow.line.answer(arrival).during("accepting a connection")?;
            }
            (Purpose::RdmaMessages, Some(port)) => {
                let options = ConnectOptions {
                    deadline: self.network.settings.timeout,
                    ..ConnectOptions::default()
                };
                let from = arrival.socket.peer_addr().ok().and_then(|it| it.as_socket());
                let host = from.map_or("a peer".to_owned(), |it| it.ip().to_string());
                self.exchange = Some((Exchange::answer(&port.nic, options, arrival.socket), host));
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
    /// With the listener that tells the receiver that this end lives.
    Tcp(Option<Listener>, Vec<Flow>, Watch),
    Rdma(Box<Exchange<Sender>>),
}

impl Connector {
    /// The connection, once it is whole. Call this no more after that.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let (listener, flows, watch) = match &mut self.attempt {
            Attempt::Rdma(exchange) => {
                let to = self.handle.address();
                let sender =
                    exchange.poll().map_err(|it| it.within(format_args!("connecting to {to}")))?;
                return Ok(sender.map(|sender| Connection::sending(sender, &self.handle)));
            }
            Attempt::Tcp(listener, flows, watch) => (listener, flows, watch),
        };
        let mut whole = true;
        for flow in flows.iter_mut() {
            flow.mend(&|_| {}).map_err(|error| unreachable(&self.handle, error))?;
            whole &= flow.line.has_greeted();
        }
        let connect = |listener| {
            self.network.over_tcp(
                Direction::Send,
                &self.handle,
                watch.clone(),
                listener,
                std::mem::take(flows),
            )
        };
        listener.take_if(|_| whole).map(connect).transpose()
    }
}

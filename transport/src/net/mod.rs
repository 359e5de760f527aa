//! Two-sided messages, as NCCL's net table wants them: one-way connections that are made without
//! blocking, and sends and receives that match in order.

mod tcp;
mod workers;

use std::sync::Arc;

use tcp::{Direction, Messages};
use workers::Workers;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::rendezvous::{Dial, Handle, Listener, Purpose};
use crate::settings::{MAX_STREAMS, Settings};

/// Requests that a connection can have outstanding. Their ids are below this.
pub const MAX_REQUESTS: usize = genever_gin_abi::nccl::MAX_REQUESTS;
/// The longest message. NCCL reports sizes in an `int`.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// What the connections of a process share.
#[derive(Debug)]
pub struct Network {
    workers: Workers,
    streams: usize,
}

impl Network {
    /// Starts the threads that help with long messages.
    pub fn new(settings: &Settings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            workers: Workers::new(settings.tcp_streams - 1)?,
            streams: settings.tcp_streams,
        }))
    }

    /// Listens for one connection.
    pub fn listen(self: &Arc<Self>, device: &Device) -> Result<Acceptor> {
        Ok(Acceptor {
            network: self.clone(),
            listener: Listener::new(device)?,
            sockets: Vec::new(),
        })
    }

    /// Starts to connect to an [`Acceptor`].
    pub fn connect(self: &Arc<Self>, handle: &Handle) -> Result<Connector> {
        let dial = |stream| {
            Dial::start(handle, handle.hello(Purpose::Messages, self.streams, stream as u32))
        };
        let dials = (0..self.streams)
            .map(dial)
            .collect::<Result<_, _>>()
            .map_err(|error| unreachable(handle, error))?;
        Ok(Connector { network: self.clone(), handle: *handle, dials })
    }
}

fn unreachable(handle: &Handle, error: std::io::Error) -> Error {
    Error::Remote(format!("connecting to {} failed: {error}", handle.address()))
}

/// The receiving end of a connection that is being made.
pub struct Acceptor {
    network: Arc<Network>,
    listener: Listener,
    /// By stream.
    sockets: Vec<Option<socket2::Socket>>,
}

impl Acceptor {
    /// What the sender needs.
    pub fn handle(&self) -> Handle {
        self.listener.handle()
    }

    /// The connection, once it is whole.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        for arrival in self.listener.poll()? {
            let (streams, stream) =
                (arrival.hello.from.get() as usize, arrival.hello.number.get() as usize);
            if arrival.hello.purpose == Purpose::Messages
                && stream < streams
                && streams <= MAX_STREAMS
            {
                self.sockets.resize_with(streams, || None);
                self.sockets[stream] = Some(arrival.socket);
            }
        }
        if self.sockets.is_empty() || self.sockets.iter().any(Option::is_none) {
            return Ok(None);
        }
        Connection::new(
            &self.network,
            Direction::Receive,
            self.sockets.drain(..).flatten().collect(),
        )
        .map(Some)
    }
}

/// The sending end of a connection that is being made.
pub struct Connector {
    network: Arc<Network>,
    handle: Handle,
    dials: Vec<Dial>,
}

impl Connector {
    /// The connection, once it is whole. Call this no more after that.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let mut whole = true;
        for dial in &mut self.dials {
            whole &= dial.poll().map_err(|error| unreachable(&self.handle, error))?;
        }
        if !whole {
            return Ok(None);
        }
        Connection::new(
            &self.network,
            Direction::Send,
            self.dials.drain(..).map(|dial| dial.socket).collect(),
        )
        .map(Some)
    }
}

/// One end of a connection: it either sends or receives.
#[derive(Debug)]
pub struct Connection(Messages);

impl Connection {
    fn new(
        network: &Arc<Network>,
        direction: Direction,
        sockets: Vec<socket2::Socket>,
    ) -> Result<Self> {
        Messages::new(network.clone(), direction, sockets).map(Self)
    }

    /// Sends `length` bytes, or receives at most that many, and returns the request's id. `None` means
    /// that too many are outstanding.
    ///
    /// # Safety
    /// The bytes must be host memory that stays valid until the request is done or the connection
    /// dropped, and that a receive may write.
    pub unsafe fn post(&mut self, address: u64, length: usize) -> Result<Option<usize>> {
        // SAFETY: passed on to the caller.
        unsafe { self.0.post(address, length) }
    }

    /// The message's size, once the request is done. Its id is free from then on.
    pub fn test(&mut self, request: usize) -> Result<Option<usize>> {
        self.0.test(request)
    }
}

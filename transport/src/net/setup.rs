//! Making a connection for messages without blocking, at each end.

use std::sync::Arc;
use std::time::Instant;

use genever_rdma::{ConnectOptions, Receiver, Sender, Traffic};
use parking_lot::Mutex;
use tracing::Span;

use super::connection::{self, Watch};
use super::rdma::{Receiving, Sending};
use super::shared::Direction;
use super::stream::Stream;
use super::{Connection, Network};
use crate::error::{During, Error, Result};
use crate::settings::MAX_STREAMS;
use crate::socket::{Accepted, DialTarget, Handle, ListenerSlot, Purpose, ReconnectingSocket};
use crate::topology::{Device, Port};
use crate::verbs::{ConnectError, Exchange};

/// The receiving end of a connection that is being made.
pub struct Acceptor {
    network: Arc<Network>,
    handle: Handle,
    /// The connection takes the listener along, since its sender reconnects to it.
    listener: Option<ListenerSlot>,
    /// Over TCP, by index.
    streams: Vec<Stream>,
    /// Over RDMA.
    attempt: Option<RdmaAttempt>,
    /// When the last attempt broke, and its host, until the sender makes another.
    abandoned: Option<(Instant, String)>,
    first_poll: Option<Instant>,
    has_warned: bool,
}

/// The sender's latest attempt to connect over RDMA.
struct RdmaAttempt {
    exchange: Exchange<Receiver>,
    /// The number in its greeting, which rises with each attempt.
    number: u32,
    host: String,
}

impl Acceptor {
    pub(super) fn new(network: Arc<Network>, device: &Device) -> Result<Self> {
        let listener = ListenerSlot::new(device)?;
        Ok(Self {
            network,
            handle: listener.handle(),
            listener: Some(listener),
            streams: Vec::new(),
            attempt: None,
            abandoned: None,
            first_poll: None,
            has_warned: false,
        })
    }

    /// What the sender needs to connect.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Returns the connection once it is whole.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let result = self.advance();
        if result.is_err() {
            // The sender would wait for as long as the listener accepts its attempts.
            self.listener = None;
        }
        result
    }

    fn advance(&mut self) -> Result<Option<Connection>> {
        let Some(listener) = &self.listener else { return Ok(None) };
        listener.poll()?.into_iter().try_for_each(|accepted| self.admit(accepted))?;
        self.warn_if_late();
        let timeout = self.network.settings.timeout;
        if let Some((_, host)) = self.abandoned.take_if(|(since, _)| since.elapsed() > timeout) {
            return Err(Error::Remote(format!(
                "accepting a connection from {host}: {}, and no other came within {timeout:?} (GENEVER_TIMEOUT)",
                ConnectError::Abandoned
            )));
        }
        if let Some(mut attempt) = self.attempt.take() {
            match attempt.exchange.poll() {
                Ok(Some(leg)) => {
                    let Some(listener) = self.listener.take() else { return Ok(None) };
                    let Some(port) = listener.port().cloned() else { return Ok(None) };
                    let end = Receiving::start(
                        (leg, attempt.exchange),
                        (listener, &port),
                        &self.network.settings,
                    )?;
                    return Ok(Some(Connection::receiving(end)));
                }
                Ok(None) => self.attempt = Some(attempt),
                Err(ConnectError::Abandoned) => {
                    self.abandoned = Some((Instant::now(), attempt.host))
                }
                Err(error) => {
                    let what = format!("accepting a connection from {}", attempt.host);
                    return Err(Error::from(error).within(what));
                }
            }
            return Ok(None);
        }
        let Some((first, others)) = self.streams.split_first_mut() else { return Ok(None) };
        first
            .reconnect(&|_| {})
            .map_err(|error| Error::Remote(format!("accepting a connection failed: {error}")))?;
        // The first stream's resume token says where the sender listens.
        let Some(peer) = first.sender() else { return Ok(None) };
        others.iter_mut().for_each(|stream| stream.expect(peer));
        let streams = std::mem::take(&mut self.streams);
        let watch = connection::watch("tcp", false, Some(&peer));
        let connect =
            |listener| self.network.over_tcp(Direction::Receive, &peer, watch, listener, streams);
        self.listener.take().map(connect).transpose()
    }

    /// A sender may be late for a good reason, since NCCL connects at a collective's first use and first
    /// waits for the sender's other peers. So a late one only brings a warning.
    fn warn_if_late(&mut self) {
        let timeout = self.network.settings.timeout;
        if !self.has_warned && self.first_poll.get_or_insert_with(Instant::now).elapsed() > timeout
        {
            self.has_warned = true;
            tracing::warn!(
                "no sender has connected to {} within {timeout:?} (GENEVER_TIMEOUT), and the wait \
                 goes on: a rank is late, or cannot reach that address",
                self.handle.address()
            );
        }
    }

    fn admit(&mut self, accepted: Accepted) -> Result<()> {
        let timeout = self.network.settings.timeout;
        let count = accepted.hello.from.get() as usize;
        let index = ReconnectingSocket::number(&accepted.hello);
        let number = accepted.hello.number.get();
        let is_newest = self.attempt.as_ref().is_none_or(|attempt| attempt.number <= number);
        match (accepted.hello.purpose, self.listener.as_ref().and_then(ListenerSlot::port)) {
            (Purpose::Messages, None) if index < count && count <= MAX_STREAMS => {
                let new =
                    |index| Stream::incoming(ReconnectingSocket::accepting(Some(timeout)), index);
                self.streams.extend((self.streams.len()..count).map(new));
                self.streams[index].socket.accept(accepted).during("accepting a connection")?;
            }
            (Purpose::RdmaMessages, Some(port)) if is_newest => {
                let options = ConnectOptions { deadline: timeout, ..ConnectOptions::default() };
                let from = accepted.socket.peer_addr().ok().and_then(|it| it.as_socket());
                let host = from.map_or("a peer".to_owned(), |it| it.ip().to_string());
                let exchange = Exchange::answer(&port.nic, options, accepted, timeout);
                self.abandoned = None;
                self.attempt = Some(RdmaAttempt { exchange, number, host });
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
    /// The listener answers the receiver's liveness probes.
    Tcp(Option<Box<ListenerSlot>>, Vec<Stream>, Watch),
    Rdma(Box<RdmaDial>),
}

struct RdmaDial {
    exchange: Exchange<Sender>,
    /// Takes the receiver's reports of trouble, if the connection may fail over.
    listener: Option<ListenerSlot>,
    port: Port,
    options: ConnectOptions,
}

impl Connector {
    pub(super) fn new(
        network: Arc<Network>,
        device: &Device,
        handle: Handle,
        traffic_class: i32,
    ) -> Result<Self> {
        let timeout = network.settings.timeout;
        if let Some(port) = &device.port {
            let traffic_class = port.traffic_class(Traffic::Net, traffic_class)?;
            let options = ConnectOptions { traffic_class, deadline: timeout };
            let target = DialTarget { handle, purpose: Purpose::RdmaMessages, from: 0, number: 0 };
            let listener =
                network.settings.fails_over().then(|| ListenerSlot::new(device)).transpose()?;
            let token = listener.as_ref().map_or([0; _], |listener| listener.handle().to_bytes());
            let exchange = Exchange::dial(&port.nic, options, target, timeout).with_token(token);
            let dial = Box::new(RdmaDial { exchange, listener, port: port.clone(), options });
            return Ok(Self { network, handle, attempt: Attempt::Rdma(dial) });
        }
        let listener = ListenerSlot::new(device)?;
        let count = network.streams_to(&handle);
        let watch = connection::watch("tcp", true, Some(&handle));
        // Several threads reconnect the streams, and a counter may have only one writer at a time.
        let counted = Arc::new(Mutex::new(watch.clone()));
        let stream = |index| {
            let target =
                DialTarget { handle, purpose: Purpose::Messages, from: count, number: index as u8 };
            let name = format!("stream {index} of the net connection to {}", handle.address());
            let counted = counted.clone();
            let socket = ReconnectingSocket::dialling(target, timeout).in_lane(index).reporting(
                name,
                Span::none(),
                move || counted.lock().reconnects.add(1),
            );
            Stream::outgoing(socket, index, listener.handle())
        };
        let streams = (0..count).map(stream).collect();
        Ok(Self {
            network,
            handle,
            attempt: Attempt::Tcp(Some(Box::new(listener)), streams, watch),
        })
    }

    /// Returns the connection once it is whole. Do not call this again after that.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let to = self.handle.address();
        let (listener, streams, watch) = match &mut self.attempt {
            Attempt::Rdma(dial) => {
                let first = dial.exchange.poll_confirmed().map_err(|error| {
                    Error::from(error).within(format_args!("connecting to {to}"))
                })?;
                let Some(first) = first else { return Ok(None) };
                let (own, peer) = ((dial.listener.take(), &dial.port), (self.handle, dial.options));
                let end = Sending::start(first, own, peer, &self.network.settings)?;
                return Ok(Some(Connection::sending(end, &self.handle)));
            }
            Attempt::Tcp(listener, streams, watch) => (listener, streams, watch),
        };
        let Some(first) = streams.first_mut() else { return Ok(None) };
        first
            .reconnect(&|_| {})
            .map_err(|error| Error::Remote(format!("connecting to {to} failed: {error}")))?;
        let is_whole = first.socket.has_greeted();
        let connect = |listener: Box<_>| {
            let streams = std::mem::take(streams);
            self.network.over_tcp(Direction::Send, &self.handle, watch.clone(), *listener, streams)
        };
        listener.take_if(|_| is_whole).map(connect).transpose()
    }
}

//! Making a connection without blocking.
//!
//! ```text
//! dialer                           listener
//! dial     ------ address ------>  answer
//! meet     <----- address -------
//! probe, then hello  ----------->
//!                    <-----------  probe, then hello
//! ```
//!
//! A packet for a queue pair that is not ready is dropped, and sent again only after
//! `NCCL_IB_TIMEOUT`, seconds later. So the listener sends nothing until the dialer's hello shows
//! that the dialer is ready. An end is connected once it has the peer's hello and its own has been
//! acknowledged; by then both probes have finished.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_verbs::{LocalSpan, Operation};

use crate::address::EndInfo;
use crate::connection::{Connection, ConnectionSpec, Peer};
use crate::route::{Origin, Route};
use crate::send_queue::SendQueue;
use crate::{Address, Error, Nic, Result, TrafficClass, probe};

/// A kind of connection that a [`Handshake`] can make. [`OneSided`](crate::OneSided) and
/// [`RdmaStream`](crate::RdmaStream) connect to their own kind, and a [`Sender`](crate::Sender) connects
/// to a [`Receiver`](crate::Receiver). Either may dial.
pub trait Endpoint: Role + Send {}

impl<T: Role + Send> Endpoint for T {}

/// The private half of [`Endpoint`].
pub trait Role: Sized {
    const SPEC: &'static ConnectionSpec;
    type Peer: Role;

    fn from_connection(connection: Connection) -> Self;
}

/// How to connect.
#[derive(Clone, Copy, Debug)]
pub struct ConnectOptions {
    /// From [`Settings::traffic_class`](crate::Settings::traffic_class). The dialer's applies to
    /// both directions, as does its number of queue pairs.
    pub traffic_class: TrafficClass,
    /// How long to wait for either probe, once this end has the peer's address.
    pub deadline: Duration,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self { traffic_class: TrafficClass::default(), deadline: Duration::from_secs(30) }
    }
}

/// One end of a connection that is being made.
pub struct Handshake<T: Endpoint> {
    nic: Arc<Nic>,
    /// `None` once [`poll`](Self::poll) has returned the connection.
    attempt: Option<Attempt>,
    address: Address,
    kind: PhantomData<T>,
}

struct Attempt {
    connection: Connection,
    local: EndInfo,
    gid_index: u8,
    stage: Stage,
    has_peer_hello: bool,
    /// When the stage began.
    since: Instant,
    deadline: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    AwaitingAddress,
    AwaitingDialer,
    Probing,
    SendingHello,
}

impl<T: Endpoint> Handshake<T> {
    /// Starts the dialer's end. Send its [`address`](Self::address), and [`meet`](Self::meet) the
    /// reply.
    pub fn dial(nic: &Arc<Nic>, options: ConnectOptions) -> Result<Self> {
        Self::new(nic, options, if T::SPEC.striped { nic.settings.queue_pairs.into() } else { 1 })
    }

    /// Starts the listener's end from the dialer's address, which is not trusted. Reply with this
    /// end's [`address`](Self::address).
    pub fn answer(nic: &Arc<Nic>, options: ConnectOptions, dialer: &Address) -> Result<Self> {
        let peer = parse(nic, dialer, T::Peer::SPEC)?;
        let options = ConnectOptions { traffic_class: peer.traffic_class, ..options };
        let mut handshake = Self::new(nic, options, peer.queue_pairs.len())?;
        let attempt = handshake.attempt()?;
        attempt.connect(&peer, T::SPEC)?;
        attempt.stage = Stage::AwaitingDialer;
        Ok(handshake)
    }

    fn new(nic: &Arc<Nic>, options: ConnectOptions, peer_queue_count: usize) -> Result<Self> {
        const { assert!(T::SPEC.send_depth >= probe::REQUESTS && T::SPEC.receive_depth > 0) };
        let connection = Connection::new(nic, T::SPEC, peer_queue_count)?;
        let port = nic.current_port()?;
        let numbers =
            connection.queues[..peer_queue_count].iter().map(|queue| queue.queue_pair.number());
        let memory = connection.memory.remote();
        let address = Address::new(nic, &port, T::SPEC, options.traffic_class, numbers, memory);
        let attempt = Attempt {
            connection,
            local: parse(nic, &address, T::SPEC)?,
            gid_index: port.gid.index,
            stage: Stage::AwaitingAddress,
            has_peer_hello: false,
            since: Instant::now(),
            deadline: options.deadline,
        };
        Ok(Self { nic: nic.clone(), attempt: Some(attempt), address, kind: PhantomData })
    }

    /// This end's address, which must be sent to the peer.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Gives the dialer the listener's reply, which is not trusted.
    pub fn meet(&mut self, listener: &Address) -> Result<()> {
        let attempt = self.attempt()?;
        if attempt.stage != Stage::AwaitingAddress {
            return Err(self.nic.bad_request("this handshake has already met its peer".into()));
        }
        parse(&attempt.connection.nic, listener, T::Peer::SPEC)
            .and_then(|peer| attempt.connect(&peer, T::SPEC))
            .and_then(|()| attempt.start_probe())
            .map_err(|error| attempt.connection.fail(error))
    }

    /// Returns the connection once data has crossed it both ways. Both ends must be polled.
    pub fn poll(&mut self) -> Result<Option<T>> {
        let attempt = self.attempt()?;
        let connected = attempt.poll().map_err(|error| attempt.connection.fail(error))?;
        attempt.connection.peer.is_established = connected;
        Ok(self
            .attempt
            .take_if(|_| connected)
            .map(|attempt| T::from_connection(attempt.connection)))
    }

    fn attempt(&mut self) -> Result<&mut Attempt> {
        let over = || self.nic.bad_request("this handshake has yielded its connection".into());
        let attempt = self.attempt.as_mut().ok_or_else(over)?;
        attempt.connection.check()?;
        Ok(attempt)
    }
}

fn parse(nic: &Nic, address: &Address, spec: &ConnectionSpec) -> Result<EndInfo> {
    address.parse(spec).map_err(|problem| Error::Incompatible { nic: nic.label.clone(), problem })
}

impl Attempt {
    fn connect(&mut self, peer: &EndInfo, spec: &ConnectionSpec) -> Result<()> {
        let Self { connection, local, .. } = self;
        let nic = connection.nic.clone();
        let origin = Origin { site: local.site.clone(), gid_index: self.gid_index };
        let route = Route::new(&nic, &origin, &peer.site, local.traffic_class)?;
        let (ours, theirs) = (local.queue_pairs.len(), peer.queue_pairs.len());
        if ours != theirs {
            let problem = format!(
                "it uses {ours} queue pairs, but the peer's {} uses {theirs} queue pairs \
                 (the address answers another handshake)",
                peer.site.label
            );
            return Err(Error::Incompatible { nic: nic.label.clone(), problem });
        }
        connection.peer = Peer {
            path: route.name.clone(),
            memory: peer.memory,
            max_message: local.max_message.min(peer.max_message),
            atomics: local.atomics && peer.atomics,
            is_established: false,
        };
        for (index, &number) in peer.queue_pairs.iter().enumerate() {
            route.connect(&mut connection.queues[index].queue_pair, local, (peer, number))?;
            (0..spec.receive_depth).try_for_each(|slot| connection.post_receive(index, slot))?;
        }
        if let Some(SendQueue { queue_pair, .. }) =
            connection.queues.get_mut(connection.peer_queue_count)
        {
            let itself = queue_pair.number();
            Route::new(&nic, &origin, &local.site, local.traffic_class)?.connect(
                queue_pair,
                local,
                (local, itself),
            )?;
        }
        tracing::debug!(
            "{}: {} on {} queue pairs, MTU {}, {:?}",
            route.name,
            spec.role,
            connection.peer_queue_count,
            route.path.mtu.bytes(),
            local.traffic_class,
        );
        self.since = Instant::now();
        Ok(())
    }

    fn start_probe(&mut self) -> Result<()> {
        self.stage = Stage::Probing;
        probe::start(&mut self.connection)
    }

    /// Returns whether this end is connected.
    fn poll(&mut self) -> Result<bool> {
        let stage = self.stage;
        // Read the clock before polling the queues, so that a late call is never mistaken for a
        // timeout.
        let timed_out = self.since.elapsed() > self.deadline;
        let connected = self.advance()?;
        if self.stage != stage {
            self.since = Instant::now();
        } else if timed_out && !connected && stage != Stage::AwaitingAddress {
            let problem = match stage {
                Stage::Probing => "the probe was not acknowledged",
                _ => "the peer's probe did not arrive",
            };
            return Err(self.probe_error(format!("{problem} within {:?}", self.deadline)));
        }
        Ok(connected)
    }

    fn advance(&mut self) -> Result<bool> {
        self.connection.progress()?;
        // Whatever follows the hello belongs to the connection, and stays in the queue.
        if !self.has_peer_hello
            && let Some(hello) = self.connection.poll_receive()?
        {
            self.connection.post_receive(hello.queue, hello.slot)?;
            self.has_peer_hello = true;
        }
        let idle = self.connection.queues.iter().all(SendQueue::is_idle);
        match self.stage {
            Stage::AwaitingDialer if self.has_peer_hello => self.start_probe()?,
            Stage::Probing if idle => {
                if !probe::finish(&mut self.connection) {
                    return Err(self.probe_error("the probe came back changed".into()));
                }
                self.connection.queues[0].push(Operation::Send, LocalSpan::default());
                self.connection.post(0)?;
                self.stage = Stage::SendingHello;
            }
            Stage::SendingHello => return Ok(idle && self.has_peer_hello),
            _ => {}
        }
        Ok(false)
    }

    fn probe_error(&self, problem: String) -> Error {
        Error::Probe { path: self.connection.peer.path.clone(), problem }
    }
}

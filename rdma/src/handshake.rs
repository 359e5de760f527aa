//! Making a connection without blocking.
//!
//! ```text
//! dialer                           listener
//!          <---- (port list) -----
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

use genever_verbs::{Ece, Gid, LinkLayer, LocalSpan, Operation};

use crate::address::EndInfo;
use crate::connection::{Connection, ConnectionSpec};
use crate::send_queue::SendQueue;
use crate::settings::MAX_QUEUE_PAIRS;
use crate::transitions::Transitions;
use crate::{Address, Error, Nic, PortList, Result, TrafficClass, probe};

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
    /// How long to wait for either probe, once this end has the peer's address. Under
    /// [`Handshake::dial`] it is also how long either end tries to resolve that address.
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
    /// By port.
    gid_indices: Vec<u8>,
    is_dialer: bool,
    /// Present from the peer's address on, until the queue pairs are ready.
    transitions: Option<Transitions>,
    stage: Stage,
    has_peer_hello: bool,
    /// When the stage began.
    since: Instant,
    deadline: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    AwaitingAddress,
    Resolving,
    AwaitingDialer,
    Probing,
    SendingHello,
}

impl<T: Endpoint> Handshake<T> {
    /// Starts the dialer's end. Send its [`address`](Self::address), and [`meet`](Self::meet) the
    /// reply.
    pub fn dial(nic: &Arc<Nic>, options: ConnectOptions) -> Result<Self> {
        Self::dial_ports(nic, options, &[], options.deadline)
    }

    /// As [`dial`](Self::dial), toward a listener that has sent its ports. Each end tries to resolve the
    /// other's address for at most `patience`.
    pub fn dial_to(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        listener: &PortList,
        patience: Duration,
    ) -> Result<Self> {
        Self::dial_ports(nic, options, &listener.gids(), patience)
    }

    fn dial_ports(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        peer_ports: &[Gid],
        patience: Duration,
    ) -> Result<Self> {
        let (nic, count) = if T::SPEC.striped {
            let nic = nic.facing(peer_ports);
            let ports = nic.ports().len().max(peer_ports.len());
            let for_each_port = usize::from(nic.settings.queue_pairs).min(MAX_QUEUE_PAIRS / ports);
            (nic, ports * for_each_port)
        } else {
            (nic.clone(), 1)
        };
        let queue_ports: Vec<_> = (0..count).map(|queue| queue % nic.ports().len()).collect();
        Self::new(&nic, options, &queue_ports, patience, true)
    }

    /// Starts the listener's end from the dialer's address, which is not trusted. Reply with this
    /// end's [`address`](Self::address). This sleeps between its tries to resolve the dialer's.
    pub fn answer(nic: &Arc<Nic>, options: ConnectOptions, dialer: &Address) -> Result<Self> {
        let mut handshake = Self::begin_answer(nic, options, dialer)?;
        handshake.resolve_fully()?;
        Ok(handshake)
    }

    /// As [`answer`](Self::answer), but it never sleeps. Reply only once [`resolve`](Self::resolve) has
    /// returned true.
    pub fn begin_answer(nic: &Arc<Nic>, options: ConnectOptions, dialer: &Address) -> Result<Self> {
        let peer = parse(nic, dialer, T::Peer::SPEC)?;
        let gids: Vec<_> = peer.ports.iter().map(|port| port.site.gid).collect();
        let nic = if T::SPEC.striped { nic.facing(&gids) } else { nic.clone() };
        let ports = if T::SPEC.striped { nic.ports() } else { &nic.ports()[..1] };
        // The ports take turns, unless the cables join them otherwise.
        let choose_port = |queue: usize| {
            let faced = gids[peer.queue_pairs[queue].port];
            let mut from_its_turn = (queue..queue + ports.len()).map(|turn| turn % ports.len());
            let cabled = from_its_turn.find(|&port| ports[port].is_in_subnet_of(faced));
            cabled.unwrap_or(queue % ports.len())
        };
        let queue_ports: Vec<_> = (0..peer.queue_pairs.len()).map(choose_port).collect();
        let options = ConnectOptions { traffic_class: peer.traffic_class, ..options };
        let mut handshake = Self::new(&nic, options, &queue_ports, peer.patience, false)?;
        handshake.attempt()?.begin_transitions(&peer, T::SPEC)?;
        Ok(handshake)
    }

    fn new(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        queue_ports: &[usize],
        patience: Duration,
        is_dialer: bool,
    ) -> Result<Self> {
        const { assert!(T::SPEC.send_depth >= probe::REQUESTS && T::SPEC.receive_depth > 0) };
        let connection = Connection::new(nic, T::SPEC, queue_ports)?;
        let ports = connection.ports().iter().map(|port| port.current_port());
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let mut address =
            Address::new(&connection, &ports, T::SPEC, options.traffic_class, patience);
        if is_dialer && nic.uses_ece() {
            for (index, queue) in connection.queues[..queue_ports.len()].iter().enumerate() {
                address.set_ece(index, queue.queue_pair.ece());
            }
        }
        let attempt = Attempt {
            connection,
            local: parse(nic, &address, T::SPEC)?,
            gid_indices: ports.iter().map(|port| port.gid.index).collect(),
            is_dialer,
            transitions: None,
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

    /// Gives the dialer the listener's reply, which is not trusted. This sleeps between its tries to
    /// resolve that address.
    pub fn meet(&mut self, listener: &Address) -> Result<()> {
        self.begin_meeting(listener)?;
        self.resolve_fully()
    }

    /// As [`meet`](Self::meet), but it leaves the address to [`poll`](Self::poll) and never sleeps.
    pub fn begin_meeting(&mut self, listener: &Address) -> Result<()> {
        let attempt = self.attempt()?;
        if attempt.stage != Stage::AwaitingAddress {
            return Err(self.nic.bad_request("this handshake has already met its peer".into()));
        }
        parse(&attempt.connection.nic, listener, T::Peer::SPEC)
            .and_then(|peer| attempt.begin_transitions(&peer, T::SPEC))
            .map_err(|error| attempt.connection.fail(error))
    }

    /// Tries to connect the queue pairs to the peer's address, if a try is due. Returns true once they
    /// are connected. On RoCE, Linux may take a second over each try.
    pub fn resolve(&mut self) -> Result<bool> {
        let attempt = self.attempt()?;
        let agreed = attempt.resolve(T::SPEC).map_err(|error| attempt.connection.fail(error))?;
        let is_resolved = !matches!(attempt.stage, Stage::AwaitingAddress | Stage::Resolving);
        for (queue, ece) in agreed.into_iter().enumerate() {
            self.address.set_ece(queue, ece);
        }
        Ok(is_resolved)
    }

    fn resolve_fully(&mut self) -> Result<()> {
        while !self.resolve()? {
            let Some(transitions) = &self.attempt()?.transitions else { break };
            std::thread::sleep(transitions.due.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }

    /// Returns the connection once data has crossed it both ways. Both ends must be polled.
    pub fn poll(&mut self) -> Result<Option<T>> {
        self.resolve()?;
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
    fn begin_transitions(&mut self, peer: &EndInfo, spec: &ConnectionSpec) -> Result<()> {
        let local = (&self.local, &self.gid_indices[..]);
        self.transitions = Some(Transitions::new(&mut self.connection, spec, local, peer)?);
        self.stage = Stage::Resolving;
        Ok(())
    }

    /// Advances the queue pairs. If this call makes them ready, it returns the ECE options of each.
    fn resolve(&mut self, spec: &ConnectionSpec) -> Result<Vec<Option<Ece>>> {
        let connection = &mut self.connection;
        let Some(transitions) = &mut self.transitions else { return Ok(Vec::new()) };
        if !transitions.advance(connection)? {
            return Ok(Vec::new());
        }
        let mut agreed = Vec::new();
        for queue in 0..connection.peer_queue_count {
            (0..spec.receive_depth).try_for_each(|slot| connection.post_receive(queue, slot))?;
            let ece = transitions.agreed_ece(connection, queue);
            let (path, class) = (connection.path(queue), self.local.traffic_class);
            tracing::debug!("{path}: queue {queue} of a {}, {class:?}, {ece:x?}", spec.role);
            agreed.push(ece);
        }
        (self.transitions, self.stage, self.since) = (None, Stage::AwaitingDialer, Instant::now());
        if self.is_dialer {
            self.start_probe()?;
        }
        Ok(agreed)
    }

    /// How long the present stage may take, if it waits for the peer.
    fn time_limit(&self) -> Option<Duration> {
        let is_roce = self.local.ports[0].site.link_layer == LinkLayer::Ethernet;
        match self.stage {
            Stage::AwaitingAddress | Stage::Resolving => None,
            // The dialer has yet to resolve this end's address.
            Stage::AwaitingDialer if is_roce => {
                Some(self.deadline.saturating_add(self.local.patience))
            }
            _ => Some(self.deadline),
        }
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
        let passed_limit = self.time_limit().filter(|&limit| self.since.elapsed() > limit);
        let connected = self.advance()?;
        if self.stage != stage {
            self.since = Instant::now();
        } else if let Some(limit) = passed_limit.filter(|_| !connected) {
            let problem = match stage {
                Stage::Probing => "the probe was not acknowledged",
                _ => "the peer's probe did not arrive",
            };
            let error = self.probe_error(format!("{problem} within {limit:?}"));
            return Err(self.connection.fail_or_blame_port(error));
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
        Error::Probe { path: self.connection.path(0), problem }
    }
}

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
//! `NCCL_IB_TIMEOUT`, seconds later. So the listener keeps quiet until the dialer's hello proves it
//! ready. An end is connected once it has the peer's hello and its own has been acknowledged; by
//! then neither probe needs it any more.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_verbs::{LocalSpan, Operation};

use crate::address::End;
use crate::lane::Lane;
use crate::link::{Link, Peer, Shape};
use crate::route::{Origin, Route};
use crate::{Address, Error, Nic, Result, TrafficClass, probe};

/// A kind of connection that a [`Handshake`] can make. [`OneSided`](crate::OneSided) and
/// [`Pipe`](crate::Pipe) meet their own kind, and a [`Sender`](crate::Sender) meets a
/// [`Receiver`](crate::Receiver). Either may dial.
pub trait Endpoint: Role + Send {}

impl<T: Role + Send> Endpoint for T {}

/// The private half of [`Endpoint`].
pub trait Role: Sized {
    const SHAPE: &'static Shape;
    type Peer: Role;

    fn from_link(link: Link) -> Self;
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
    /// Gone once it has been handed out.
    attempt: Option<Attempt>,
    address: Address,
    kind: PhantomData<T>,
}

struct Attempt {
    link: Link,
    local: End,
    gid_index: u8,
    stage: Stage,
    heard_hello: bool,
    /// When the stage began.
    since: Instant,
    deadline: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    AwaitingAddress,
    AwaitingDialer,
    Probing,
    Greeting,
}

impl<T: Endpoint> Handshake<T> {
    /// Starts the dialer's end. Send its [`address`](Self::address), and [`meet`](Self::meet) the
    /// reply.
    pub fn dial(nic: &Arc<Nic>, options: ConnectOptions) -> Result<Self> {
        Self::new(nic, options, if T::SHAPE.striped { nic.settings.queue_pairs.into() } else { 1 })
    }

    /// Starts the listener's end from the dialer's address, which is not trusted. Reply with this
    /// end's [`address`](Self::address).
    pub fn answer(nic: &Arc<Nic>, options: ConnectOptions, dialer: &Address) -> Result<Self> {
        let peer = parse(nic, dialer, T::Peer::SHAPE)?;
        let options = ConnectOptions { traffic_class: peer.traffic_class, ..options };
        let mut handshake = Self::new(nic, options, peer.queue_pairs.len())?;
        let attempt = handshake.attempt()?;
        attempt.connect(&peer, T::SHAPE)?;
        attempt.stage = Stage::AwaitingDialer;
        Ok(handshake)
    }

    fn new(nic: &Arc<Nic>, options: ConnectOptions, width: usize) -> Result<Self> {
        const { assert!(T::SHAPE.send_depth >= probe::REQUESTS && T::SHAPE.receive_depth > 0) };
        let link = Link::new(nic, T::SHAPE, width)?;
        let port = nic.current_port()?;
        let numbers = link.lanes[..width].iter().map(|lane| lane.queue_pair.number());
        let memory = link.memory.remote();
        let address = Address::new(nic, &port, T::SHAPE, options.traffic_class, numbers, memory);
        let attempt = Attempt {
            link,
            local: parse(nic, &address, T::SHAPE)?,
            gid_index: port.gid.index,
            stage: Stage::AwaitingAddress,
            heard_hello: false,
            since: Instant::now(),
            deadline: options.deadline,
        };
        Ok(Self { nic: nic.clone(), attempt: Some(attempt), address, kind: PhantomData })
    }

    /// What the peer needs to know.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Gives the dialer the listener's reply, which is not trusted.
    pub fn meet(&mut self, listener: &Address) -> Result<()> {
        let attempt = self.attempt()?;
        if attempt.stage != Stage::AwaitingAddress {
            return Err(self.nic.bad_request("this handshake has already met its peer".into()));
        }
        parse(&attempt.link.nic, listener, T::Peer::SHAPE)
            .and_then(|peer| attempt.connect(&peer, T::SHAPE))
            .and_then(|()| attempt.start_probe())
            .map_err(|error| attempt.link.fail(error))
    }

    /// Returns the connection once data has crossed it both ways. Both ends must be polled.
    pub fn poll(&mut self) -> Result<Option<T>> {
        let attempt = self.attempt()?;
        let connected = attempt.poll().map_err(|error| attempt.link.fail(error))?;
        attempt.link.peer.proven = connected;
        Ok(self.attempt.take_if(|_| connected).map(|attempt| T::from_link(attempt.link)))
    }

    fn attempt(&mut self) -> Result<&mut Attempt> {
        let over = || self.nic.bad_request("this handshake has yielded its connection".into());
        let attempt = self.attempt.as_mut().ok_or_else(over)?;
        attempt.link.check()?;
        Ok(attempt)
    }
}

fn parse(nic: &Nic, address: &Address, shape: &Shape) -> Result<End> {
    address.parse(shape).map_err(|problem| Error::Incompatible { nic: nic.label.clone(), problem })
}

impl Attempt {
    fn connect(&mut self, peer: &End, shape: &Shape) -> Result<()> {
        let Self { link, local, .. } = self;
        let nic = link.nic.clone();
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
        link.peer = Peer {
            path: route.name.clone(),
            memory: peer.memory,
            max_message: local.max_message.min(peer.max_message),
            atomics: local.atomics && peer.atomics,
            proven: false,
        };
        for (index, &number) in peer.queue_pairs.iter().enumerate() {
            route.connect(&mut link.lanes[index].queue_pair, local, (peer, number))?;
            (0..shape.receive_depth).try_for_each(|slot| link.repost(index, slot))?;
        }
        if let Some(Lane { queue_pair, .. }) = link.lanes.get_mut(link.width) {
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
            shape.role,
            link.width,
            route.path.mtu.bytes(),
            local.traffic_class,
        );
        self.since = Instant::now();
        Ok(())
    }

    fn start_probe(&mut self) -> Result<()> {
        self.stage = Stage::Probing;
        probe::start(&mut self.link)
    }

    /// Returns whether this end is connected.
    fn poll(&mut self) -> Result<bool> {
        let stage = self.stage;
        // Read before the queues are, so that being polled late is never taken for a dead path.
        let overdue = self.since.elapsed() > self.deadline;
        let connected = self.advance()?;
        if self.stage != stage {
            self.since = Instant::now();
        } else if overdue && !connected && stage != Stage::AwaitingAddress {
            let problem = match stage {
                Stage::Probing => "the probe was not acknowledged",
                _ => "the peer's probe did not arrive",
            };
            return Err(self.probe_error(format!("{problem} within {:?}", self.deadline)));
        }
        Ok(connected)
    }

    fn advance(&mut self) -> Result<bool> {
        self.link.progress()?;
        // Whatever follows the hello belongs to the connection, and stays in the queue.
        if !self.heard_hello
            && let Some(hello) = self.link.next_arrival()?
        {
            self.link.repost(hello.lane, hello.slot)?;
            self.heard_hello = true;
        }
        let idle = self.link.lanes.iter().all(Lane::is_idle);
        match self.stage {
            Stage::AwaitingDialer if self.heard_hello => self.start_probe()?,
            Stage::Probing if idle => {
                if !probe::finish(&mut self.link) {
                    return Err(self.probe_error("the probe came back changed".into()));
                }
                self.link.lanes[0].push(Operation::Send, LocalSpan::default());
                self.link.post(0)?;
                self.stage = Stage::Greeting;
            }
            Stage::Greeting => return Ok(idle && self.heard_hello),
            _ => {}
        }
        Ok(false)
    }

    fn probe_error(&self, problem: String) -> Error {
        Error::Probe { path: self.link.peer.path.clone(), problem }
    }
}

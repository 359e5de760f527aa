//! One connection: a wire, a role, and what ends it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_rdma::TrafficClass;

use super::frame::Position;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::pipe::Pipe;
use super::rdma_pipe::RdmaPipe;
use super::roles::{Initiator, Target};
use super::wire::Wire;
use super::{Callee, Line, Outlet, Staging};
use crate::engine::{Mover, Routing};
use crate::error::{During, Error, Result};
use crate::group::{Link, Member, Peer};
use crate::rendezvous::{Arrival, Purpose};
use crate::threads::Poller;
use crate::window::{Miss, WindowTable};

/// What a lane lends a connection for one turn.
pub(crate) struct Tools<'a> {
    pub mover: &'a mut Mover,
    pub staging: &'a mut Staging,
    /// Locked for the turn.
    pub windows: &'a WindowTable,
}

/// Why a connection cannot go on.
#[derive(Debug)]
pub(super) enum Broken {
    Wire(io::Error),
    /// The peer does not have these bytes.
    Refused(String),
    Protocol(&'static str),
    /// Not the connection's fault: the engine has failed.
    Engine(Error),
}

impl Broken {
    pub const GARBLED: Self = Self::Protocol("the peer sent a frame that makes no sense");
    pub const ASTRAY: Self = Self::Protocol("the peer resumed at a place that makes no sense");

    pub fn deregistered(_: Miss) -> Self {
        Self::Protocol("a window was deregistered in the middle of a transfer")
    }
}

impl From<io::Error> for Broken {
    fn from(error: io::Error) -> Self {
        Self::Wire(error)
    }
}

impl From<Error> for Broken {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

pub(super) enum Role {
    Initiator(Initiator),
    Target(Target),
}

pub(crate) struct Connection {
    member: Member,
    /// The peer, for messages.
    name: String,
    lane: usize,
    wire: Box<dyn Wire>,
    role: Role,
    inbox: Inbox,
    outbox: Outbox,
    /// A peer's TCP connection, until its lane knows whether it resumes another.
    arrival: Option<Arrival>,
    /// An initiator has its group's.
    pulse: Option<Arc<AtomicU64>>,
    closed: bool,
}

impl Connection {
    /// Starts to connect to `peer` for the operations of `outlet`. A failure goes to its channel.
    pub fn open(
        routing: &Routing,
        peer: &Peer,
        class: TrafficClass,
        lane: usize,
        outlet: Outlet,
    ) -> Option<Self> {
        let (member, handle, mut name) =
            (routing.member, peer.handle, format!("rank {}", peer.rank));
        let wire = match (peer.link, &routing.fabric) {
            (Link::Local, _) => {
                Pipe::open(&handle, handle.hello(Purpose::Stream, member.rank, lane as u32))
                    .map(boxed)
            }
            (Link::Verbs, Some(fabric)) => {
                Ok(boxed(RdmaPipe::Connecting(fabric.dialler.dial(handle, class))))
            }
            _ => {
                name = format!("{name} at {}", handle.address());
                let (from, number) = (member.rank, lane as u8);
                let callee = Callee { handle, purpose: Purpose::Stream, from, number };
                let title = format!("rank {from}: connection {lane} to {name}");
                let to = peer.rank;
                let count = move || genever_telemetry::count_reconnect(member.group, to);
                Ok(boxed(Line::calling(callee, routing.timeout, title, count)))
            }
        };
        let wire = wire.inspect_err(|error| {
            outlet.fail(Error::Remote(format!("connecting to {name} failed: {error}")))
        });
        let role = Role::Initiator(Initiator::new(outlet));
        let pulse = Some(routing.pulse.clone());
        Some(Self { pulse, ..Self::new(member, name, lane, wire.ok()?, role) })
    }

    /// Takes a connection that a peer opened.
    pub fn accept(member: Member, arrival: Arrival) -> Result<Self> {
        let (peer, lane) = (arrival.hello.from.get() as usize, Line::number(&arrival.hello));
        let (wire, arrival) = match arrival {
            Arrival { descriptor: Some(memory), socket, .. } => {
                (boxed(Pipe::accept(socket, &memory).during("mapping shared memory")?), None)
            }
            // The kernel drops a descriptor that the process has no room for.
            _ if arrival.socket.local_addr().is_ok_and(|address| address.is_unix()) => {
                return Err(Error::System(format!(
                    "rank {} cannot take the shared memory of rank {peer} (raise ulimit -n)",
                    member.rank
                )));
            }
            // The initiator finds a silent host, and fails the group.
            _ => (boxed(Line::awaited(None)), Some(arrival)),
        };
        let role = Role::Target(Target::new(member, peer));
        Ok(Self { arrival, ..Self::new(member, format!("rank {peer}"), lane, wire, role) })
    }

    /// Takes an RDMA pipe that `peer` opened.
    pub fn accept_rdma(member: Member, peer: usize, pipe: genever_rdma::Pipe) -> Self {
        let wire = boxed(RdmaPipe::Open(Box::new(pipe)));
        Self::new(member, format!("rank {peer}"), 0, wire, Role::Target(Target::new(member, peer)))
    }

    pub(super) fn new(
        member: Member,
        name: String,
        lane: usize,
        wire: Box<dyn Wire>,
        role: Role,
    ) -> Self {
        Self {
            member,
            name,
            lane,
            wire,
            role,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            arrival: None,
            pulse: None,
            closed: false,
        }
    }

    pub fn member(&self) -> Member {
        self.member
    }

    /// The initiator's lane.
    pub fn lane(&self) -> usize {
        self.lane
    }

    /// Has `poller` report `key` for the connection's events.
    pub fn watch(&mut self, poller: &Arc<Poller>, key: usize) -> Result<()> {
        self.wire.socket().map(|socket| poller.watch(socket, key)).transpose()?;
        self.wire.line().map(|line| line.watch(poller.clone(), key)).transpose()?;
        let arrival = self.arrival.take();
        self.answer(arrival)
    }

    /// Whether `other` is this one, made again.
    pub fn is_resumed_by(&mut self, other: &Self) -> bool {
        let is_target = matches!(self.role, Role::Target(_));
        (self.member, self.lane, &self.name) == (other.member, other.lane, &other.name)
            && is_target
            && other.arrival.is_some()
            && self.wire.line().is_some()
    }

    /// Goes on over the socket of `other`, for which [`Connection::is_resumed_by`] holds.
    pub fn resume(&mut self, other: Self) -> Result<()> {
        self.answer(other.arrival)
    }

    fn answer(&mut self, arrival: Option<Arrival>) -> Result<()> {
        let Some((line, arrival)) = self.wire.line().zip(arrival) else { return Ok(()) };
        line.answer(arrival).during("answering a peer")
    }

    /// Notes that the socket has had an event.
    pub fn signal(&mut self) {
        self.inbox.signalled = true;
    }

    /// Whether the connection can be forgotten. A target on TCP never can: if its initiator came back,
    /// a new one would apply operations a second time.
    pub fn is_finished(&mut self) -> bool {
        self.closed && (matches!(self.role, Role::Initiator(_)) || self.wire.line().is_none())
    }

    /// Whether the peer waits for something that this end has yet to send.
    pub fn owes_reply(&mut self) -> bool {
        let Role::Target(target) = &self.role else { return false };
        self.wire.line().is_none_or(|line| !line.is_at_rest())
            && (target.owes_reply() || !self.outbox.is_empty() || self.wire.holds_bytes())
    }

    /// Takes one turn. Returns whether anything moved. An error is the engine's: the connection's own
    /// close it.
    pub fn poll(&mut self, tools: &mut Tools) -> Result<bool> {
        let cause = match self.turn(tools) {
            Ok(moved) => return Ok(moved),
            Err(Broken::Engine(error)) => return Err(error),
            Err(broken) => broken,
        };
        self.close(cause, tools.mover)?;
        Ok(true)
    }

    fn turn(&mut self, tools: &mut Tools) -> Result<bool, Broken> {
        if self.wire.line().is_some_and(|line| !line.is_open()) {
            return self.mend(tools);
        }
        let Self { member, wire, inbox, outbox, .. } = self;
        let (member, wire) = (*member, wire.as_mut());
        if !wire.is_ready()? {
            return Ok(false);
        }
        // In each role, what is urgent comes first: new operations, or their arrival.
        let moved = match &mut self.role {
            Role::Initiator(role) => {
                outbox.poll(wire, member, role, tools)?
                    | inbox.poll(wire, member, role, tools)?
                    | role.settle(tools.mover)
            }
            Role::Target(role) => {
                inbox.poll(wire, member, role, tools)?
                    | role.settle(tools.mover)
                    | outbox.poll(wire, member, role, tools)?
            }
        };
        if let Some(pulse) = self.pulse.as_ref().filter(|_| moved) {
            pulse.fetch_add(1, Ordering::Relaxed);
        }
        // No event follows a break.
        Ok(moved || wire.line().is_some_and(|line| !line.is_open()))
    }

    /// The turn of a TCP connection that is down.
    fn mend(&mut self, tools: &mut Tools) -> Result<bool, Broken> {
        let mine = self.stop(tools)?;
        // An initiator dials only for its operations' sake: the peer may have closed in order.
        let (settled, is_needed) = match &mut self.role {
            Role::Initiator(role) => (role.settle(tools.mover), !role.is_idle()),
            Role::Target(role) => (role.settle(tools.mover), false),
        };
        let Some(line) = self.wire.line().filter(|line| is_needed || !line.is_at_rest()) else {
            return Ok(settled);
        };
        match line.mend(&mine.encode())? {
            None => return Ok(settled),
            Some(_) if self.closed => line.hang_up(),
            Some(theirs) => self.go_on(Position::decode(theirs))?,
        }
        Ok(true)
    }

    /// Drops what was on its way out. Returns how much has come in.
    pub(super) fn stop(&mut self, tools: &mut Tools) -> Result<Position> {
        if !self.outbox.is_empty() {
            tools.mover.wait(tools.mover.ticket())?;
            std::mem::take(&mut self.outbox).dispose(tools.staging);
        }
        let count = match &self.role {
            _ if self.closed => return Ok(Position::ENDED),
            Role::Initiator(role) => role.received(),
            Role::Target(role) => role.received(),
        };
        Ok(Position { count, within: self.inbox.within() })
    }

    /// Goes on from where the peer has stopped.
    pub(super) fn go_on(&mut self, theirs: Position) -> Result<(), Broken> {
        self.inbox.rewind();
        self.outbox = Outbox::starting_with(match &mut self.role {
            _ if theirs == Position::ENDED => {
                return Err(Broken::Protocol("the peer has given it up, and its log says why"));
            }
            Role::Initiator(role) => role.rewind(theirs)?,
            Role::Target(role) => role.rewind(theirs)?,
        });
        Ok(())
    }

    #[cold]
    fn close(&mut self, cause: Broken, mover: &mut Mover) -> Result<()> {
        self.closed = true;
        if let Some(line) = self.wire.line() {
            line.hang_up();
        }
        let name = &self.name;
        let error = match &cause {
            Broken::Wire(error) => {
                Error::Remote(format!("the connection to {name} failed: {error}"))
            }
            Broken::Protocol(what) => {
                Error::Remote(format!("the connection to {name} failed: {what}"))
            }
            Broken::Refused(what) => Error::Usage(format!(
                "{name} has closed the connection that all queues to it share, after refusing {what}"
            )),
            Broken::Engine(error) => error.clone(),
        };
        match &mut self.role {
            Role::Initiator(initiator) => {
                // A peer's last acknowledgement and its closing arrive together.
                mover.wait(mover.ticket())?;
                while initiator.settle(mover) {}
                initiator.outlet.fail(error);
            }
            // Initiators just close; whether the rank is gone is the control connections' to say.
            Role::Target(_) if matches!(cause, Broken::Wire(_)) => {}
            Role::Target(_) => tracing::warn!("rank {}: {error}", self.member.rank),
        }
        Ok(())
    }

    /// Returns the connection's staging blocks, which the kernel must have finished with.
    pub fn dispose(self, poller: &Poller, staging: &mut Staging) {
        if let Some(socket) = self.wire.socket() {
            poller.unwatch(socket);
        }
        self.outbox.dispose(staging);
    }
}

fn boxed(wire: impl Wire + 'static) -> Box<dyn Wire> {
    Box::new(wire)
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Connection(to {}, lane {})", self.name, self.lane)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::fuzzing::loopback;
    use crate::memory::Space;
    use crate::rendezvous::Listener;

    #[test]
    fn a_local_connection_whose_memory_was_dropped_is_refused() {
        let hello = Listener::new(&loopback().0).unwrap().handle().hello(Purpose::Stream, 3, 0);
        let (socket, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        let arrival = Arrival { hello, socket: socket.into(), descriptor: None };
        let error = Connection::accept(Member { group: 1, rank: 1 }, arrival).unwrap_err();
        assert!(error.to_string().ends_with("of rank 3 (raise ulimit -n)"), "{error}");
    }

    /// A new target would report that it has applied nothing, and be sent everything again.
    #[test]
    fn a_target_that_has_given_up_says_so_when_its_initiator_returns() {
        let (mut listener, timeout) =
            (Listener::new(&loopback().0).unwrap(), Duration::from_secs(90));
        let callee =
            Callee { handle: listener.handle(), purpose: Purpose::Stream, from: 0, number: 0 };
        let mut line = Line::calling(callee, timeout, String::new(), || ());
        let (mut mover, mut staging) =
            (crate::engine::fuzzing::mover(), Staging::new(&Space::host()).unwrap());
        let mut tools =
            Tools { mover: &mut mover, staging: &mut staging, windows: &WindowTable::default() };
        let (mut target, mut notes, start) = (None::<Connection>, Vec::new(), Instant::now());
        while notes.len() < 2 {
            assert!(start.elapsed() < timeout);
            if line.is_open() {
                line.receive(&mut [0]).unwrap();
            } else if let Some(note) = line.mend(&[0; _]).unwrap() {
                notes.push(Position::decode(note));
                line.send_whole(&[0xff; 32]).unwrap();
            }
            for arrival in listener.poll().unwrap() {
                let mut new = Connection::accept(Member { group: 1, rank: 1 }, arrival).unwrap();
                if let Some(old) = &mut target {
                    assert!(!old.is_finished() && old.is_resumed_by(&new));
                    old.resume(new).unwrap();
                } else {
                    new.watch(&Arc::new(Poller::new().unwrap()), 0).unwrap();
                    target = Some(new);
                }
            }
            if let Some(target) = &mut target {
                target.signal();
                target.poll(&mut tools).unwrap();
            }
        }
        assert_eq!(notes, [Position { count: 0, within: None }, Position::ENDED]);
    }
}

//! One connection: a byte stream, a role, and what ends it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use genever_rdma::TrafficClass;
use tracing::{Span, info_span};

use super::byte_stream::ByteStream;
use super::frame::{self, Position};
use super::inbox::Inbox;
use super::legs::{Answering, Dialling, Pipe};
use super::outbox::Outbox;
use super::roles::{Initiator, Target};
use super::shm::ShmRing;
use super::{OperationReceiver, Staging};
use crate::engine::link::{Destination, EngineLink, LinkError};
use crate::engine::{CopyQueue, Routing};
use crate::error::{During, Error, Result};
use crate::ranks::Member;
use crate::runtime::Subscription;
use crate::socket::{Accepted, BlackHole, DialTarget, Purpose, ReconnectingSocket};
use crate::verbs::PassiveEnds;
use crate::window::WindowTable;
use crate::wqe::AccessError;

/// What a progress thread lends a connection for one turn.
pub(crate) struct Resources<'a> {
    pub copy_queue: &'a mut CopyQueue,
    pub staging: &'a mut Staging,
    /// Locked for the turn.
    pub windows: &'a WindowTable,
}

/// Why a connection cannot go on.
#[derive(Debug)]
pub(super) enum StreamError {
    Io(io::Error),
    /// The peer does not have these bytes.
    Refused(frame::Span),
    Protocol(&'static str),
    /// The engine has failed, and the connection is not to blame.
    Engine(Error),
}

impl StreamError {
    pub const BAD_FRAME: Self = Self::Protocol("the peer sent a frame that makes no sense");
    pub const BAD_RESUME: Self = Self::Protocol("the peer resumed at a place that makes no sense");

    pub fn deregistered(_: AccessError) -> Self {
        Self::Protocol("a window was deregistered in the middle of a transfer")
    }
}

impl From<io::Error> for StreamError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for StreamError {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

pub(super) enum Role {
    Initiator(Initiator),
    Target(Target),
}

impl Role {
    /// An initiator dials only for its operations' sake: the peer may have closed in order.
    fn is_waiting(&self) -> bool {
        matches!(self, Self::Initiator(role) if !role.is_idle())
    }
}

pub(crate) struct Connection {
    member: Member,
    /// The peer, as messages name it.
    name: String,
    /// The index of the initiator's progress thread.
    number: usize,
    stream: Box<dyn ByteStream>,
    role: Role,
    inbox: Inbox,
    outbox: Outbox,
    /// A peer's TCP connection, until the progress thread knows whether it resumes another.
    arrival: Option<Accepted>,
    subscription: Option<Subscription>,
    /// For an initiator: its group's count of activity.
    activity: Option<Arc<AtomicU64>>,
    /// Once this end has given up: what it tells a peer that comes back.
    closed: Option<Position>,
}

impl Connection {
    /// Starts to connect to a peer, to send it `operations`. A failure goes to their sender.
    pub fn open(
        routing: &Routing,
        Destination { peer, link }: &Destination,
        class: TrafficClass,
        number: usize,
        operations: OperationReceiver,
    ) -> Option<Self> {
        let (member, handle) = (routing.member, peer.handle);
        let mut name = format!("rank {}", peer.rank);
        let stream = match link {
            EngineLink::Local => {
                let hello = handle.hello(Purpose::Stream, member.rank, number as u32);
                ShmRing::open(routing, &handle, hello).map(boxed)
            }
            EngineLink::Verbs(paths) => Ok(boxed(Dialling::new(paths, class))),
            EngineLink::Tcp => {
                name = format!("{name} at {}", handle.address());
                let (from, to) = (member.rank, peer.rank);
                let target =
                    DialTarget { handle, purpose: Purpose::Stream, from, number: number as u8 };
                // A long transfer is striped over the connections from 1 on.
                let lane = number.saturating_sub(1);
                let socket =
                    ReconnectingSocket::dialling(target, routing.timeout).in_lane(lane).reporting(
                        format!("connection {number} to {name}"),
                        info_span!(parent: &routing.span, "connection", peer = to),
                        move || genever_telemetry::count_reconnect(member.group, to),
                    );
                Ok(boxed(socket))
            }
        };
        match stream {
            Ok(stream) => {
                let role = Role::Initiator(Initiator::new(operations));
                let activity = Some(routing.activity.clone());
                Some(Self { activity, ..Self::new(member, name, number, stream, role) })
            }
            Err(cause) => {
                operations.fail(LinkError::Connect { peer: name, cause });
                None
            }
        }
    }

    /// Takes a connection that a peer opened. `group` is the span of its group, and `timeout` is
    /// `GENEVER_TIMEOUT`.
    pub fn accept(
        member: Member,
        group: &Span,
        timeout: Duration,
        arrival: Accepted,
    ) -> Result<Self> {
        let peer = arrival.hello.from.get() as usize;
        let number = ReconnectingSocket::number(&arrival.hello);
        let (stream, arrival) = match arrival {
            Accepted { descriptor: Some(memory), socket, .. } => {
                (boxed(ShmRing::accept(socket, &memory).during("mapping shared memory")?), None)
            }
            // Linux drops a descriptor that the process has no room for.
            _ if arrival.socket.local_addr().is_ok_and(|address| address.is_unix()) => {
                return Err(Error::System(format!(
                    "rank {} cannot take the shared memory of rank {peer} (raise ulimit -n)",
                    member.rank
                )));
            }
            // The initiator notices a silent host. Only this end can notice that the data of gets is lost.
            _ => (boxed(ReconnectingSocket::accepting(Some(timeout))), Some(arrival)),
        };
        Ok(Self { arrival, ..Self::target(member, group, peer, number, stream, None) })
    }

    /// Takes a leg that `peer` has made on the `verbs` link. `nic_adds` is given if peers' NICs add to this rank's
    /// signals too.
    pub fn accept_leg(
        member: Member,
        group: &Span,
        peer: usize,
        pipe: Pipe,
        nic_adds: Option<Arc<PassiveEnds>>,
    ) -> Self {
        Self::target(member, group, peer, 0, boxed(Answering::new(pipe)), nic_adds)
    }

    fn target(
        member: Member,
        group: &Span,
        peer: usize,
        number: usize,
        stream: Box<dyn ByteStream>,
        nic_adds: Option<Arc<PassiveEnds>>,
    ) -> Self {
        let span = info_span!(parent: group, "connection", peer);
        let role = Role::Target(Target::new(member, peer, span).beside(nic_adds));
        Self::new(member, format!("rank {peer}"), number, stream, role)
    }

    pub(super) fn new(
        member: Member,
        name: String,
        number: usize,
        stream: Box<dyn ByteStream>,
        role: Role,
    ) -> Self {
        Self {
            member,
            name,
            number,
            stream,
            role,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            arrival: None,
            subscription: None,
            activity: None,
            closed: None,
        }
    }

    pub fn member(&self) -> Member {
        self.member
    }

    /// The index of the initiator's progress thread.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Reports the connection's events to `subscription`.
    pub fn subscribe(&mut self, subscription: Subscription) -> Result<()> {
        self.stream.subscribe(&subscription)?;
        self.subscription = Some(subscription);
        let arrival = self.arrival.take();
        self.answer(arrival)
    }

    /// Whether `other` is this one, made again.
    pub fn is_resumed_by(&mut self, other: &Self) -> bool {
        let are_targets = matches!((&self.role, &other.role), (Role::Target(_), Role::Target(_)));
        (self.member, self.number, &self.name) == (other.member, other.number, &other.name)
            && are_targets
            && (other.arrival.is_some() && self.stream.reconnecting().is_some()
                || self.stream.offered_legs().is_some())
    }

    /// Goes on over the socket or the leg of `other`, for which [`Connection::is_resumed_by`] holds.
    pub fn resume(&mut self, mut other: Self) -> Result<()> {
        if let Some((legs, new)) = self.stream.offered_legs().zip(other.stream.offered_legs()) {
            legs.append(new);
        }
        self.answer(other.arrival)
    }

    fn answer(&mut self, arrival: Option<Accepted>) -> Result<()> {
        let Some((socket, arrival)) = self.stream.reconnecting().zip(arrival) else {
            return Ok(());
        };
        socket.accept(arrival).during("answering a peer")
    }

    /// Notes that the socket has had an event.
    pub fn signal(&mut self) {
        self.inbox.signalled = true;
    }

    /// Whether the connection can be forgotten. A target that can resume never can: if its initiator came back,
    /// a new one would apply operations a second time.
    pub fn is_finished(&mut self) -> bool {
        self.closed.is_some()
            && (matches!(self.role, Role::Initiator(_))
                || self.stream.reconnecting().is_none() && self.stream.offered_legs().is_none())
    }

    /// Whether the peer waits for something that this end has yet to send.
    pub fn owes_reply(&mut self) -> bool {
        let Role::Target(target) = &self.role else { return false };
        !self.stream.is_idle()
            && (target.owes_reply() || !self.outbox.is_empty() || self.stream.holds_bytes())
    }

    /// Takes one turn. Returns whether anything moved. The connection's own errors close it, and
    /// only those of the engine are returned.
    pub fn poll(&mut self, resources: &mut Resources) -> Result<bool> {
        self.turn(resources).or_else(|cause| self.close(cause, resources.copy_queue).map(|()| true))
    }

    fn turn(&mut self, resources: &mut Resources) -> Result<bool, StreamError> {
        if self.stream.is_down(&|| self.role.is_waiting())? {
            return self.reconnect(resources);
        }
        let Self { member, stream, inbox, outbox, .. } = self;
        let (member, stream) = (*member, stream.as_mut());
        // In each role, what is urgent comes first: new operations, or their arrival.
        let moved = match &mut self.role {
            Role::Initiator(role) => {
                outbox.poll(stream, member, role, resources)?
                    | inbox.poll(stream, member, role, resources)?
                    | role.settle(resources.copy_queue)
            }
            Role::Target(role) => {
                inbox.poll(stream, member, role, resources)?
                    | role.settle(resources.copy_queue)
                    | outbox.poll(stream, member, role, resources)?
            }
        };
        // The dispatcher's own connection carries short gets, whose time says nothing of a path's speed.
        if moved
            && self.number > 0
            && let Role::Initiator(role) = &self.role
            && let Some(socket) = stream.reconnecting()
        {
            socket.set_awaits_data(role.awaits_data() || inbox.within().is_some());
        }
        if let Some(activity) = self.activity.as_ref().filter(|_| moved) {
            activity.fetch_add(1, Ordering::Relaxed);
        }
        // A break brings no further event, so the thread must come back by itself.
        Ok(moved || stream.reconnecting().is_some_and(|socket| !socket.is_open()))
    }

    /// The turn of a connection that is down.
    fn reconnect(&mut self, resources: &mut Resources) -> Result<bool, StreamError> {
        let mine = self.stop(resources)?;
        let settled = match &mut self.role {
            Role::Initiator(role) => role.settle(resources.copy_queue),
            Role::Target(role) => role.settle(resources.copy_queue),
        };
        match self.stream.resume(&mine.encode(), self.role.is_waiting())? {
            None => return Ok(settled),
            Some(_) if self.closed.is_some() => self.stream.hang_up(),
            Some(theirs) => self.go_on(Position::decode(theirs))?,
        }
        Ok(true)
    }

    /// Drops what was on its way out. Returns how much has come in.
    pub(super) fn stop(&mut self, resources: &mut Resources) -> Result<Position> {
        if !self.outbox.is_empty() {
            resources.copy_queue.wait(resources.copy_queue.ticket())?;
            std::mem::take(&mut self.outbox).dispose(resources.staging);
        }
        if let Some(position) = self.closed {
            return Ok(position);
        }
        let count = match &self.role {
            Role::Initiator(role) => role.received(),
            Role::Target(role) => role.received(),
        };
        Ok(Position { count, within: self.inbox.within() })
    }

    /// Goes on from where the peer has stopped.
    pub(super) fn go_on(&mut self, theirs: Position) -> Result<(), StreamError> {
        self.inbox.rewind();
        self.outbox = Outbox::starting_with(match &mut self.role {
            _ if theirs == Position::ENDED => {
                return Err(StreamError::Protocol(
                    "the peer has given it up, and its log says why",
                ));
            }
            _ if theirs == Position::BLACK_HOLE => {
                return Err(StreamError::Protocol(
                    "it connects but carries no data: the peer's long packets do not arrive. \
                     Check that the MTU of both hosts fits every switch between them",
                ));
            }
            Role::Initiator(role) => role.rewind(theirs)?,
            Role::Target(role) => role.rewind(theirs)?,
        });
        Ok(())
    }

    /// Ends the connection. An error of the engine is returned instead.
    #[cold]
    fn close(&mut self, cause: StreamError, copy_queue: &mut CopyQueue) -> Result<()> {
        let peer = self.name.clone();
        let is_black_hole = matches!(&cause, StreamError::Io(it) if BlackHole::is_cause_of(it));
        let error = match cause {
            StreamError::Io(cause) => LinkError::Lost { peer, cause },
            StreamError::Protocol(problem) => LinkError::Protocol { peer, problem },
            StreamError::Refused(frame::Span { place, length, .. }) => {
                LinkError::Refused { peer, place, length }
            }
            StreamError::Engine(error) => return Err(error),
        };
        self.closed = Some(if is_black_hole { Position::BLACK_HOLE } else { Position::ENDED });
        self.stream.hang_up();
        match &mut self.role {
            Role::Initiator(initiator) => {
                // A peer's last acknowledgement and its closing arrive together.
                copy_queue.wait(copy_queue.ticket())?;
                while initiator.settle(copy_queue) {}
                initiator.operations.fail(error);
            }
            // An initiator closes without notice. The bootstrap tree finds out whether its rank is gone.
            Role::Target(_) if matches!(error, LinkError::Lost { .. }) => {}
            Role::Target(target) => tracing::warn!(parent: &target.span, "{error}"),
        }
        Ok(())
    }

    /// Returns the connection's staging blocks, which the kernel must have finished with.
    pub fn dispose(self, staging: &mut Staging) {
        if let Some((socket, subscription)) = self.stream.socket().zip(self.subscription) {
            subscription.remove(socket);
        }
        self.outbox.dispose(staging);
    }
}

fn boxed(stream: impl ByteStream + 'static) -> Box<dyn ByteStream> {
    Box::new(stream)
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Connection(to {}, number {})", self.name, self.number)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::fuzzing::loopback;
    use crate::memory::Space;
    use crate::runtime::{Interest, Poller};
    use crate::socket::Listener;

    #[test]
    fn a_local_connection_whose_memory_was_dropped_is_refused() {
        let hello = Listener::new(&loopback().0).unwrap().handle().hello(Purpose::Stream, 3, 0);
        let (socket, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        let arrival = Accepted { hello, socket: socket.into(), descriptor: None };
        let error =
            Connection::accept(Member { group: 1, rank: 1 }, &Span::none(), Duration::MAX, arrival)
                .unwrap_err();
        assert!(error.to_string().ends_with("of rank 3 (raise ulimit -n)"), "{error}");
    }

    /// A new target would report that it has applied nothing, and be sent everything again.
    #[test]
    fn a_target_that_has_given_up_says_so_when_its_initiator_returns() {
        let (mut listener, timeout) =
            (Listener::new(&loopback().0).unwrap(), Duration::from_secs(90));
        let target =
            DialTarget { handle: listener.handle(), purpose: Purpose::Stream, from: 0, number: 0 };
        let mut socket = ReconnectingSocket::dialling(target, timeout);
        let (mut copy_queue, mut staging) =
            (crate::engine::fuzzing::copy_queue(), Staging::new(&Space::host()).unwrap());
        let mut resources = Resources {
            copy_queue: &mut copy_queue,
            staging: &mut staging,
            windows: &WindowTable::default(),
        };
        let (mut target, mut tokens, start) = (None::<Connection>, Vec::new(), Instant::now());
        while tokens.len() < 2 {
            assert!(start.elapsed() < timeout);
            if socket.is_open() {
                socket.receive(&mut [0]).unwrap();
            } else if let Some(token) = socket.reconnect(&[0; _]).unwrap() {
                tokens.push(Position::decode(token));
                socket.send_whole(&[0xff; 32]).unwrap();
            }
            for arrival in listener.poll().unwrap() {
                let mut new = Connection::accept(
                    Member { group: 1, rank: 1 },
                    &Span::none(),
                    timeout,
                    arrival,
                )
                .unwrap();
                if let Some(old) = &mut target {
                    assert!(!old.is_finished() && old.is_resumed_by(&new));
                    old.resume(new).unwrap();
                } else {
                    new.subscribe(Subscription::new(
                        &Arc::new(Poller::new().unwrap()),
                        0,
                        Interest::Changes,
                    ))
                    .unwrap();
                    target = Some(new);
                }
            }
            if let Some(target) = &mut target {
                target.signal();
                target.poll(&mut resources).unwrap();
            }
        }
        assert_eq!(tokens, [Position { count: 0, within: None }, Position::ENDED]);
    }
}

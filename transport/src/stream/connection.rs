//! One connection: a wire, a role, and what ends it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use genever_rdma::TrafficClass;

use super::inbox::Inbox;
use super::outbox::Outbox;
use super::pipe::Pipe;
use super::rdma_pipe::RdmaPipe;
use super::roles::{Initiator, Target};
use super::wire::Wire;
use super::{Channel, Staging, Stripes};
use crate::engine::Mover;
use crate::error::{During, Error, Result};
use crate::group::{Link, Member, Peer};
use crate::rendezvous::{Arrival, Dial, Purpose};
use crate::verbs::Dialler;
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

enum Role {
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
    closed: bool,
}

impl Connection {
    /// Starts to connect to `peer` for the operations of `channel`. A failure goes to the channel.
    pub fn open(
        member: Member,
        peer: &Peer,
        rdma: Option<(&Dialler, TrafficClass)>,
        lane: usize,
        stripes: Stripes,
        channel: Arc<Channel>,
    ) -> Option<Self> {
        let (hello, mut name) = (
            peer.handle.hello(Purpose::Stream, member.rank, lane as u32),
            format!("rank {}", peer.rank),
        );
        let wire = match (peer.link, rdma) {
            (Link::Local, _) => Pipe::open(&peer.handle, hello).map(boxed),
            (Link::Verbs, Some((dialler, class))) => {
                Ok(boxed(RdmaPipe::Connecting(dialler.dial(peer.handle, class))))
            }
            _ => {
                name = format!("{name} at {}", peer.handle.address());
                Dial::start(&peer.handle, hello).map(boxed)
            }
        };
        let wire = wire.inspect_err(|error| {
            channel.fail(Error::Remote(format!("connecting to {name} failed: {error}")))
        });
        Some(Self::new(
            member,
            name,
            lane,
            wire.ok()?,
            Role::Initiator(Initiator::new(channel, stripes)),
        ))
    }

    /// Takes a connection that a peer opened.
    pub fn accept(member: Member, Arrival { hello, socket, descriptor }: Arrival) -> Result<Self> {
        let wire = match descriptor {
            Some(memory) => boxed(Pipe::accept(socket, &memory).during("mapping shared memory")?),
            None => boxed(socket),
        };
        let (peer, lane) = (hello.from.get() as usize, hello.number.get() as usize);
        Ok(Self::new(
            member,
            format!("rank {peer}"),
            lane,
            wire,
            Role::Target(Target::new(member, peer)),
        ))
    }

    /// Takes an RDMA pipe that `peer` opened.
    pub fn accept_rdma(member: Member, peer: usize, pipe: genever_rdma::Pipe) -> Self {
        let wire = boxed(RdmaPipe::Open(Box::new(pipe)));
        Self::new(member, format!("rank {peer}"), 0, wire, Role::Target(Target::new(member, peer)))
    }

    fn new(member: Member, name: String, lane: usize, wire: Box<dyn Wire>, role: Role) -> Self {
        Self {
            member,
            name,
            lane,
            wire,
            role,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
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

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.wire.socket()
    }

    /// Notes that the socket has had an event.
    pub fn signal(&mut self) {
        self.inbox.signalled = true;
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Whether the peer waits for something that this end has yet to send.
    pub fn owes_reply(&mut self) -> bool {
        matches!(&self.role, Role::Target(target) if target.owes_reply() || !self.outbox.is_empty() || self.wire.holds_bytes())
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
        let Self { member, wire, inbox, outbox, .. } = self;
        let (member, wire) = (*member, wire.as_mut());
        if !wire.is_ready()? {
            return Ok(false);
        }
        // In each role, what is urgent comes first: new operations, or their arrival.
        Ok(match &mut self.role {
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
        })
    }

    #[cold]
    fn close(&mut self, cause: Broken, mover: &mut Mover) -> Result<()> {
        self.closed = true;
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
                initiator.channel.fail(error);
            }
            // Initiators just close; whether the rank is gone is the control connections' to say.
            Role::Target(_) if matches!(cause, Broken::Wire(_)) => {}
            Role::Target(_) => log::warn!("rank {}: {error}", self.member.rank),
        }
        Ok(())
    }

    /// Returns the connection's staging blocks, which the kernel must have finished with.
    pub fn dispose(self, staging: &mut Staging) {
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

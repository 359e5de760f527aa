//! What one rank asks of another when an RDMA path fails. Each request has a TCP connection of its own, and is
//! its resume token. It is asked again if that breaks, so answering it twice does no harm.

use std::time::Duration;

use zerocopy::little_endian::U32;
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::ConnectError;
use crate::socket::{Accepted, DialTarget, ReconnectingSocket, ResumeToken};

/// When the peer is to halt its end of a connection. It always does if that end's port is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    Always,
    /// Only if it still expects this packet sequence number, and so has had no packet since.
    IfAt(u32),
}

/// What is wrong with one end's connection, the mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trouble {
    Silence,
    PortDown,
    /// It will never carry anything again.
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Names the end by the number that its owner gave it.
    Halt(u32, Halt),
    /// The sender's port with this index has gone down.
    PortDown(usize),
    /// From a net connection's receiver: its leg with this number is in trouble.
    Move(u32, Trouble),
}

/// How far the peer's end of a connection has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It goes on, and expects this packet sequence number.
    Running(u32),
    Halted(u32),
    /// Its driver cannot tell. Also the answer to a request that needs none.
    Unknown,
}

#[repr(u8)]
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
enum Kind {
    Unknown,
    Running,
    Halted,
    Halt,
    HaltIfAt,
    PortDown,
    Move,
}

/// A request or an answer, as it travels.
#[repr(C)]
#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
struct Message {
    kind: Kind,
    subject: U32,
    /// A packet sequence number, or a [`Trouble`].
    sequence: U32,
}

impl Message {
    fn new(kind: Kind, subject: u32, sequence: u32) -> Self {
        Self { kind, subject: subject.into(), sequence: sequence.into() }
    }
}

impl Request {
    fn encode(self) -> ResumeToken {
        let message = match self {
            Self::Halt(end, Halt::Always) => Message::new(Kind::Halt, end, 0),
            Self::Halt(end, Halt::IfAt(sequence)) => Message::new(Kind::HaltIfAt, end, sequence),
            Self::PortDown(port) => Message::new(Kind::PortDown, port as u32, 0),
            Self::Move(leg, trouble) => Message::new(Kind::Move, leg, trouble as u32),
        };
        let mut token = [0; _];
        token[..size_of::<Message>()].copy_from_slice(message.as_bytes());
        token
    }

    fn decode(token: &ResumeToken) -> Option<Self> {
        let (Message { kind, subject, sequence }, _) = Message::try_read_from_prefix(token).ok()?;
        match kind {
            Kind::Halt => Some(Self::Halt(subject.get(), Halt::Always)),
            Kind::HaltIfAt => Some(Self::Halt(subject.get(), Halt::IfAt(sequence.get()))),
            Kind::PortDown => Some(Self::PortDown(subject.get() as usize)),
            Kind::Move => {
                let troubles = [Trouble::Silence, Trouble::PortDown, Trouble::Broken];
                Some(Self::Move(subject.get(), *troubles.get(sequence.get() as usize)?))
            }
            Kind::Unknown | Kind::Running | Kind::Halted => None,
        }
    }

    /// Returns a function to poll for the answer. `timeout` is `GENEVER_TIMEOUT`.
    pub fn send(
        self,
        target: DialTarget,
        timeout: Duration,
    ) -> impl FnMut() -> Result<Option<Progress>, ConnectError> {
        let mut socket = ReconnectingSocket::dialling(target, timeout);
        let (mut answer, mut received) = ([0; size_of::<Message>()], 0);
        move || {
            if !socket.is_open() {
                received = 0;
                socket.reconnect(&self.encode()).map_err(ConnectError::Unreachable)?;
            }
            received +=
                socket.receive(&mut answer[received..]).map_err(ConnectError::Unreachable)?;
            Ok((received == answer.len()).then(|| Progress::decode(&answer)))
        }
    }

    /// Returns a job that reads a peer's request. `answer` is called until it has one.
    pub fn answer(
        accepted: Accepted,
        timeout: Duration,
        answer: impl Fn(Self) -> Option<Progress>,
    ) -> impl FnMut() -> bool {
        let (mut socket, mut request) = (ReconnectingSocket::accepted(accepted, timeout), None);
        move || {
            if let Ok(Some(token)) = socket.reconnect(&[0; _]) {
                request = Self::decode(&token);
            }
            let Some(request) = request else { return !socket.is_open() && !socket.is_idle() };
            let Some(progress) = answer(request) else { return true };
            // A peer that misses the answer asks again.
            let _ = socket.send_whole(progress.encode().as_bytes());
            false
        }
    }
}

impl Progress {
    fn encode(self) -> Message {
        match self {
            Self::Running(sequence) => Message::new(Kind::Running, 0, sequence),
            Self::Halted(sequence) => Message::new(Kind::Halted, 0, sequence),
            Self::Unknown => Message::new(Kind::Unknown, 0, 0),
        }
    }

    fn decode(bytes: &[u8]) -> Self {
        match Message::try_read_from_bytes(bytes) {
            Ok(Message { kind: Kind::Running, sequence, .. }) => Self::Running(sequence.get()),
            Ok(Message { kind: Kind::Halted, sequence, .. }) => Self::Halted(sequence.get()),
            _ => Self::Unknown,
        }
    }
}

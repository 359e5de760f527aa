//! The byte stream of the `verbs` link, which outlives its path.
//!
//! It runs over one *leg* at a time: an RDMA byte stream, or as the last resort a TCP connection. The initiator makes
//! the legs, and greets the target on the one that it turns to. The greeting has a rising number and a resume token.
//! The target turns to the leg with the highest number, and answers with its own token.

mod answering;
mod dialling;

use std::io::{self, ErrorKind, IoSlice, Read, Write};

pub(super) use answering::Answering;
pub(super) use dialling::Dialling;
use genever_rdma::RdmaStream;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::byte_stream::ByteStream;
use crate::error::Result;
use crate::runtime::Subscription;
use crate::socket::{ReconnectingSocket, ResumeToken};

/// What carries a leg's bytes.
pub(crate) enum Pipe {
    Rdma(Box<RdmaStream>),
    /// It is open, and is never made again.
    Tcp(Box<ReconnectingSocket>),
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Greeting {
    number: U64,
    token: ResumeToken,
}

pub(super) struct Leg {
    pipe: Pipe,
    /// The peer's greeting, and how many of its bytes have come.
    heard: (Greeting, usize),
    /// Whether this end has sent its own.
    has_greeted: bool,
    /// Why the leg carries nothing more. Until it is dropped, it moves no bytes and reports no error.
    broken: Option<io::Error>,
}

impl Leg {
    fn new(pipe: Pipe) -> Self {
        Self { pipe, heard: (Greeting::new_zeroed(), 0), has_greeted: false, broken: None }
    }

    fn subscribe(&mut self, subscription: Option<&Subscription>) -> Result<()> {
        match (&mut self.pipe, subscription) {
            (Pipe::Tcp(socket), Some(subscription)) => socket.subscribe(subscription.clone()),
            _ => Ok(()),
        }
    }

    /// Sends this end's greeting, unless it has. A new pipe takes it whole.
    fn greet(&mut self, number: u64, token: &ResumeToken) {
        let greeting = Greeting { number: number.into(), token: *token };
        if !std::mem::replace(&mut self.has_greeted, true)
            && self.send(&[IoSlice::new(greeting.as_bytes())]) < size_of::<Greeting>()
        {
            self.broken.get_or_insert(ErrorKind::WriteZero.into());
        }
    }

    /// Returns the peer's greeting, once it has come.
    fn hear(&mut self) -> Option<&Greeting> {
        let (mut rest, before) = ([0; size_of::<Greeting>()], self.heard.1);
        if before < rest.len() {
            let more = self.receive(&mut rest[before..], &mut true);
            self.heard.0.as_mut_bytes()[before..][..more].copy_from_slice(&rest[before..][..more]);
            self.heard.1 += more;
        }
        (self.heard.1 == rest.len()).then_some(&self.heard.0)
    }

    /// Returns true once both ends have greeted.
    fn is_open(&self) -> bool {
        self.has_greeted && self.heard.1 == size_of::<Greeting>()
    }

    fn send(&mut self, parts: &[IoSlice]) -> usize {
        self.attempt(|pipe| match pipe {
            Pipe::Rdma(stream) => stream.write_vectored(parts),
            Pipe::Tcp(socket) => socket.send_parts(parts),
        })
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> usize {
        self.attempt(|pipe| match pipe {
            Pipe::Rdma(stream) => stream.read(room),
            Pipe::Tcp(socket) => match ByteStream::receive(&mut **socket, room, signalled)? {
                0 if !socket.is_open() => Err(io::Error::other("its TCP connection broke")),
                received => Ok(received),
            },
        })
    }

    fn holds_bytes(&mut self) -> bool {
        let held = self.attempt(|pipe| match pipe {
            Pipe::Rdma(stream) => {
                stream.is_delivered().map(|is_delivered| usize::from(!is_delivered))
            }
            Pipe::Tcp(_) => Ok(0),
        });
        held > 0
    }

    fn attempt(&mut self, call: impl FnOnce(&mut Pipe) -> io::Result<usize>) -> usize {
        if self.broken.is_some() {
            return 0;
        }
        call(&mut self.pipe).unwrap_or_else(|error| {
            self.broken = (error.kind() != ErrorKind::WouldBlock).then_some(error);
            0
        })
    }
}

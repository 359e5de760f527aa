//! The connection to a rank's parent or child in the tree.
//!
//! The child dials. The parent holds a liveness probe to the child's listener whenever it has no connection.

use std::io::{self, ErrorKind, IoSlice};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::replay::ReplayBuffer;
use super::tree::Message;
use crate::error::Result;
use crate::runtime::Subscription;
use crate::socket::{
    Accepted, DialTarget, Handle, Purpose, ReconnectingSocket, is_shortage, receive_some,
};

/// A parent probes a child that has not connected after this long, in case the child has died.
const FIRST_PROBE: Duration = Duration::from_secs(1);

/// Why a connection has ended for good.
pub(super) enum Loss {
    /// The neighbour is gone, as the text explains.
    Gone(String),
    /// This process has run short of something, which says nothing of the neighbour.
    Shortage(io::Error),
}

pub(super) struct Neighbour {
    pub rank: usize,
    is_parent: bool,
    handle: Handle,
    timeout: Duration,
    socket: ReconnectingSocket,
    subscription: Subscription,
    replay: ReplayBuffer,
    /// Until this time a parent only waits for its child.
    first_probe: Option<Instant>,
    /// At a child: the parent's liveness probe, which must stay open until the parent closes it.
    held_probe: Option<Socket>,
    has_left: bool,
    /// Whether the neighbour is gone, or has left and closed its connection.
    is_closed: bool,
}

impl Neighbour {
    pub fn new(
        own_rank: usize,
        rank: usize,
        handle: Handle,
        timeout: Duration,
        subscription: Subscription,
    ) -> Result<Self> {
        let is_parent = rank < own_rank;
        let target = DialTarget { handle, purpose: Purpose::Tree, from: own_rank, number: 0 };
        let socket = if is_parent {
            ReconnectingSocket::dialling(target, timeout)
        } else {
            let mut socket = ReconnectingSocket::accepting(Some(timeout));
            socket.probe_at(target);
            socket
        };
        // The tree's report of a dead rank must reach every rank before its data connections give up.
        let mut socket = socket.ending_at_first_refusal();
        socket.subscribe(subscription.clone())?;
        Ok(Self {
            rank,
            is_parent,
            handle,
            timeout,
            socket,
            subscription,
            replay: ReplayBuffer::default(),
            first_probe: (!is_parent).then(|| Instant::now() + FIRST_PROBE),
            held_probe: None,
            has_left: false,
            is_closed: false,
        })
    }

    pub fn send(&mut self, message: &Message) {
        if !self.is_closed {
            self.replay.send(message);
        }
    }

    /// Returns true if the neighbour has every message, or if there is no use in waiting for that.
    pub fn is_settled(&self) -> bool {
        self.has_left || self.is_closed || !self.socket.has_begun() || self.replay.is_settled()
    }

    /// Takes a connection that the neighbour has opened: a child's own, or a parent's liveness probe.
    pub fn admit(&mut self, accepted: Accepted) {
        if self.is_closed {
            return;
        }
        if !self.is_parent {
            self.first_probe = None;
            if self.socket.accept(accepted).is_err() {
                // The child sees the connection close, and dials again.
                self.socket.close();
            }
            return;
        }
        if self.socket.is_lost_to(&accepted.hello) {
            self.socket.close();
        }
        self.release_probe();
        // Without the subscription, a probe that has ended is only released later.
        let _ = self.subscription.add(&accepted.socket);
        self.held_probe = Some(accepted.socket);
    }

    fn release_probe(&mut self) {
        if let Some(probe) = self.held_probe.take() {
            self.subscription.remove(&probe);
        }
    }

    /// Returns when [`Neighbour::exchange`] has something to do even without an event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        self.first_probe.or(self.socket.due(now))
    }

    /// Sends and receives what it can. An error comes only once.
    /// Messages that came before it are still delivered.
    pub fn exchange(&mut self, messages: &mut Vec<Message>, now: Instant) -> Result<(), Loss> {
        if self.held_probe.as_ref().is_some_and(|probe| receive_some(probe, &mut [0]).is_err()) {
            self.release_probe();
        }
        self.first_probe.take_if(|due| now >= *due);
        if self.is_closed || self.first_probe.is_some() {
            return Ok(());
        }
        self.transfer(messages).map_err(|error| {
            self.socket.close();
            self.is_closed = true;
            if is_shortage(&error) {
                Loss::Shortage(error)
            } else {
                Loss::Gone(self.explain(&error))
            }
        })
    }

    /// Goes on until the socket must wait, since its events report only changes.
    fn transfer(&mut self, messages: &mut Vec<Message>) -> io::Result<()> {
        loop {
            if !self.socket.is_open() {
                if self.has_left {
                    self.socket.close();
                    self.is_closed = true;
                    return Ok(());
                }
                // The replay buffer's first frame says what this end has received, so the token is empty.
                if self.socket.reconnect(&[0; _])?.is_none() {
                    return Ok(());
                }
                self.replay.rewind();
            }
            let mut piece = [0; 16 << 10];
            while let received @ 1.. = self.socket.receive(&mut piece)? {
                self.replay.receive(&piece[..received], messages)?;
            }
            self.has_left |= messages.contains(&Message::Leaving);
            while !self.replay.output.is_empty() {
                let (front, back) = self.replay.output.as_slices();
                match self.socket.send(&[IoSlice::new(front), IoSlice::new(back)])? {
                    0 => break,
                    sent => drop(self.replay.output.drain(..sent)),
                }
            }
            if self.socket.is_open() {
                return Ok(());
            }
        }
    }

    fn explain(&self, error: &io::Error) -> String {
        let address = self.handle.address();
        match error.kind() {
            ErrorKind::ConnectionRefused => format!("nothing listens at {address} any more"),
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => {
                format!("every connection to {address} is closed at once")
            }
            ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                let (host, timeout) = (address.ip(), self.timeout);
                format!("its host {host} does not answer: {error}; GENEVER_TIMEOUT is {timeout:?}")
            }
            _ => format!("the connection to {address} failed: {error}"),
        }
    }
}

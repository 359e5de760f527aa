//! Making an RDMA connection: the accepting end lists its ports over TCP, each end sends the other its address,
//! and then both probe the path.
//!
//! If the TCP connection breaks first, the dialler reconnects and both ends start again with new queue pairs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use genever_rdma::{Address, ConnectOptions, Endpoint, Handshake, Nic, PortList};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute_ref};

use super::outage_patience;
use crate::error::Error;
use crate::socket::{Accepted, DialTarget, ReconnectingSocket};

/// Why an RDMA connection could not be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error(transparent)]
    Rdma(#[from] genever_rdma::Error),
    #[error("{nic}: exchanging addresses with the peer over TCP failed: {cause}")]
    Socket { nic: Arc<Nic>, cause: io::Error },
    #[error("the peer reports: {0}")]
    Peer(String),
    /// At the accepting end: the TCP connection broke. A dialler that is alive opens another.
    #[error("the peer's TCP connection broke before its address came")]
    Abandoned,
    #[error("the group is closing")]
    Closing,
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Rdma(error) => error.into(),
            error => Self::Remote(error.to_string()),
        }
    }
}

/// An address, or the text of the error that the accepting end met, so that both can report it.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Message {
    is_error: u8,
    body: [u8; size_of::<Address>()],
}

impl Message {
    fn new(is_error: bool, bytes: &[u8]) -> Self {
        let mut message = Self { is_error: is_error.into(), ..Self::new_zeroed() };
        message.body.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        message
    }
}

/// All that a dialler receives. The accepting end receives only the message.
#[repr(C)]
#[derive(FromBytes, IntoBytes)]
struct Inbox {
    ports: PortList,
    message: Message,
}

/// One end of a connection that is being made. Nothing here waits for the peer.
pub(crate) struct Exchange<T: Endpoint> {
    socket: ReconnectingSocket,
    is_dialler: bool,
    nic: Arc<Nic>,
    options: ConnectOptions,
    /// For how long each end tries to resolve the other's address. The dialler's applies to both.
    patience: Duration,
    /// For how long after its port went down this end waits for it.
    outage_patience: Duration,
    /// The dialler has one once it has the list of ports, and the other end once it has the dialler's address.
    handshake: Option<Handshake<T>>,
    inbox: Box<Inbox>,
    received: usize,
    has_sent_address: bool,
}

impl<T: Endpoint> Exchange<T> {
    /// `timeout` is `GENEVER_TIMEOUT`. The deadline in `options` begins only with the peer's address.
    pub fn dial(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        target: DialTarget,
        timeout: Duration,
    ) -> Self {
        // An end gives up before its peer does, so that the peer learns the cause.
        Self::new(ReconnectingSocket::dialling(target, timeout), true, nic, options, timeout)
            .with_patience(timeout.mul_f32(0.75))
    }

    /// Sets how long each end may try to resolve the other's address.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub fn answer(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        accepted: Accepted,
        timeout: Duration,
    ) -> Self {
        let mut socket = ReconnectingSocket::accepting(Some(timeout));
        // Accepting can fail only for a socket that has a subscription.
        let _ = socket.accept(accepted);
        Self::new(socket, false, nic, options, timeout)
    }

    fn new(
        socket: ReconnectingSocket,
        is_dialler: bool,
        nic: &Arc<Nic>,
        options: ConnectOptions,
        timeout: Duration,
    ) -> Self {
        Self {
            socket,
            is_dialler,
            nic: nic.clone(),
            options,
            patience: Duration::ZERO,
            outage_patience: outage_patience(timeout),
            handshake: None,
            inbox: Box::new(Inbox::new_zeroed()),
            received: 0,
            has_sent_address: false,
        }
    }

    /// Returns the connection once data has crossed it. Do not call this again after that.
    pub fn poll(&mut self) -> Result<Option<T>, ConnectError> {
        if self.handshake.is_none() && self.nic.is_worth_waiting_for(self.outage_patience) {
            return Ok(None);
        }
        if self.received < size_of::<Inbox>() && !self.receive_address()? {
            return Ok(None);
        }
        if !self.has_sent_address && !self.reply()? {
            return Ok(None);
        }
        Ok(self.handshake.as_mut().map_or(Ok(None), Handshake::poll)?)
    }

    /// Returns true once this end has the peer's address.
    fn receive_address(&mut self) -> Result<bool, ConnectError> {
        if !self.socket.is_open() && !self.reconnect()? {
            return Ok(false);
        }
        let rest = &mut self.inbox.as_mut_bytes()[self.received..];
        self.received += self.socket.receive(rest).map_err(|cause| self.failed(cause))?;
        if self.is_dialler && !self.has_sent_address && self.received >= size_of::<PortList>() {
            let handshake =
                Handshake::dial_to(&self.nic, self.options, &self.inbox.ports, self.patience)?;
            self.send(Message::new(false, handshake.address().as_bytes()).as_bytes())?;
            (self.handshake, self.has_sent_address) = (Some(handshake), true);
        }
        if self.received < size_of::<Inbox>() {
            return Ok(false);
        }
        let Message { is_error, body } = &self.inbox.message;
        if *is_error != 0 {
            let text = String::from_utf8_lossy(body);
            return Err(ConnectError::Peer(text.trim_end_matches('\0').to_owned()));
        }
        if let Some(handshake) = &mut self.handshake {
            handshake.begin_meeting(transmute_ref!(body))?;
        }
        Ok(true)
    }

    /// Returns true once the TCP connection is open, and the exchange has started afresh.
    fn reconnect(&mut self) -> Result<bool, ConnectError> {
        if !self.is_dialler && self.socket.is_idle() {
            return Err(ConnectError::Abandoned);
        }
        if self.socket.reconnect(&[0; _]).map_err(|cause| self.failed(cause))?.is_none() {
            return Ok(false);
        }
        (self.handshake, self.received, self.has_sent_address) = (None, 0, false);
        if !self.is_dialler {
            self.received = size_of::<PortList>();
            self.send(PortList::of(&self.nic).as_bytes())?;
        }
        Ok(true)
    }

    /// At the accepting end: returns true once the dialler has been sent this end's address.
    fn reply(&mut self) -> Result<bool, ConnectError> {
        let Some(address) = self.resolve().transpose() else { return Ok(false) };
        let reply = match &address {
            Ok(address) => Message::new(false, address.as_bytes()),
            Err(error) => Message::new(true, error.to_string().as_bytes()),
        };
        self.send(reply.as_bytes())?;
        address?;
        self.has_sent_address = true;
        Ok(true)
    }

    /// Returns the accepting end's address, once its queue pairs are connected to the dialler's.
    fn resolve(&mut self) -> genever_rdma::Result<Option<Address>> {
        let dialler = transmute_ref!(&self.inbox.message.body);
        let handshake = match &mut self.handshake {
            Some(handshake) => handshake,
            none => none.insert(Handshake::begin_answer(&self.nic, self.options, dialler)?),
        };
        Ok(handshake.resolve()?.then(|| handshake.address().clone()))
    }

    fn send(&mut self, bytes: &[u8]) -> Result<(), ConnectError> {
        self.socket.send_whole(bytes).map_err(|cause| self.failed(cause))
    }

    fn failed(&self, cause: io::Error) -> ConnectError {
        ConnectError::Socket { nic: self.nic.clone(), cause }
    }
}

//! Making an RDMA connection: the accepting end lists its ports over TCP, each end sends the other its address,
//! and then both probe the path.
//!
//! If the TCP connection breaks first, the dialler reconnects and both ends start again with new queue pairs.
//!
//! The dialler's probe ends a moment before the other end's. A connection that may have to be halted is therefore
//! used only when the accepting end has confirmed that it has kept its end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use genever_rdma::{Address, ConnectOptions, Endpoint, Handshake, Nic, PortList};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute_ref};

use super::outage_patience;
use crate::error::Error;
use crate::socket::{Accepted, DialTarget, Hello, ReconnectingSocket, ResumeToken};

/// How long the probe of a path may take that has others to take its place.
const HASTY_PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A greeting's number is the index of the port that is called. With this bit, that port is not waited for.
const NO_WAITING: usize = 0x80;

/// Why an RDMA connection could not be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error(transparent)]
    Rdma(#[from] genever_rdma::Error),
    #[error("{nic}: exchanging addresses with the peer over TCP failed: {cause}")]
    Socket { nic: Arc<Nic>, cause: io::Error },
    #[error("the peer reports: {0}")]
    Peer(String),
    /// The same, if the cause is the peer's port.
    #[error("the peer reports: {0}")]
    PeerPort(String),
    #[error("TCP does not reach the peer: {0}")]
    Unreachable(io::Error),
    /// At the accepting end: the TCP connection broke. A dialler that is alive opens another.
    #[error("the peer's TCP connection broke before its address came")]
    Abandoned,
    #[error("the group is closing")]
    Closing,
}

impl ConnectError {
    /// Returns true if a port is down, rather than set up wrongly.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::PeerPort(_)) || matches!(self, Self::Rdma(error) if error.is_outage())
    }
}

/// How long an exchange waits for a port that is down, and for an address to resolve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// For as long as the peer can still learn the cause.
    Full,
    /// It gives up on an address soon enough for the group to try another link.
    ForProbe,
    /// It does not wait for a port, since another path can serve.
    ForAddress,
    /// It does not wait for a port, tries an address for a second, and cuts the probe short.
    Hasty,
}

impl Patience {
    /// Returns the number of a greeting that calls the peer's port with this index.
    pub fn call(self, port: usize) -> u8 {
        (port | if self.waits_for_port() { 0 } else { NO_WAITING }) as u8
    }

    /// Returns the port that a greeting calls, and the accepting end's patience.
    pub fn of_call(hello: &Hello) -> (usize, Self) {
        let number = ReconnectingSocket::number(hello);
        (number & !NO_WAITING, if number & NO_WAITING == 0 { Self::Full } else { Self::ForAddress })
    }

    fn waits_for_port(self) -> bool {
        matches!(self, Self::Full | Self::ForProbe)
    }

    fn for_address(self, timeout: Duration) -> Duration {
        match self {
            Self::Full | Self::ForAddress => timeout.mul_f32(0.75),
            Self::ForProbe => timeout / 4,
            Self::Hasty => Duration::from_secs(1),
        }
    }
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
    kind: u8,
    body: [u8; size_of::<Address>()],
}

impl Message {
    const ADDRESS: u8 = 0;
    const ERROR: u8 = 1;
    const OUTAGE: u8 = 2;

    fn new(kind: u8, bytes: &[u8]) -> Self {
        let mut message = Self { kind, ..Self::new_zeroed() };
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
    /// With addresses, the dialler's applies to both ends.
    patience: Patience,
    /// `GENEVER_TIMEOUT`.
    timeout: Duration,
    /// The dialler has one once it has the list of ports, and the other end once it has the dialler's address.
    handshake: Option<Handshake<T>>,
    inbox: Box<Inbox>,
    received: usize,
    has_sent_address: bool,
    /// At the dialler: its end, and what has come of the confirmation.
    unconfirmed: Option<(T, Vec<u8>)>,
    token: ResumeToken,
}

impl<T: Endpoint> Exchange<T> {
    /// `timeout` is `GENEVER_TIMEOUT`. The deadline in `options` begins only with the peer's address.
    pub fn dial(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        target: DialTarget,
        timeout: Duration,
    ) -> Self {
        Self::new(ReconnectingSocket::dialling(target, timeout), true, nic, options, timeout)
    }

    pub fn with_patience(mut self, patience: Patience) -> Self {
        if patience == Patience::Hasty {
            self.options.deadline = self.options.deadline.min(HASTY_PROBE_TIMEOUT);
        }
        Self { patience, ..self }
    }

    /// At the dialler: gives the exchange something to tell the other end.
    pub fn with_token(self, token: ResumeToken) -> Self {
        Self { token, ..self }
    }

    /// At the accepting end: what the dialler has told it.
    pub fn token(&self) -> &ResumeToken {
        &self.token
    }

    pub fn answer(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        accepted: Accepted,
        timeout: Duration,
    ) -> Self {
        Self::new(ReconnectingSocket::accepted(accepted, timeout), false, nic, options, timeout)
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
            patience: Patience::Full,
            timeout,
            handshake: None,
            inbox: Box::new(Inbox::new_zeroed()),
            received: 0,
            has_sent_address: false,
            unconfirmed: None,
            token: [0; _],
        }
    }

    /// Returns the connection once data has crossed it. Do not call this again after that.
    pub fn poll(&mut self) -> Result<Option<T>, ConnectError> {
        if self.handshake.is_none()
            && self.patience.waits_for_port()
            && self.nic.is_worth_waiting_for(outage_patience(self.timeout))
        {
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

    /// At the dialler: as [`poll`](Self::poll), but it also waits for the peer's [confirmation](Self::confirm).
    pub fn poll_confirmed<C: FromBytes>(&mut self) -> Result<Option<(T, C)>, ConnectError> {
        if self.unconfirmed.is_none() {
            self.unconfirmed = self.poll()?.map(|end| (end, Vec::new()));
        }
        let Some((end, mut bytes)) = self.unconfirmed.take() else { return Ok(None) };
        let mut rest = vec![0; size_of::<C>() - bytes.len()];
        let more = self.socket.receive(&mut rest).map_err(|cause| self.failed(cause))?;
        bytes.extend(&rest[..more]);
        if let Ok(confirmation) = C::read_from_bytes(&bytes) {
            return Ok(Some((end, confirmation)));
        } else if self.socket.is_open() {
            self.unconfirmed = Some((end, bytes));
        } else {
            (self.handshake, self.received) = (None, 0);
        }
        Ok(None)
    }

    /// At the accepting end: tells the dialler that its connection is kept.
    pub fn confirm(&mut self, confirmation: &(impl IntoBytes + Immutable)) {
        // A dialler that misses this starts again.
        let _ = self.send(confirmation.as_bytes());
    }

    /// Returns true once this end has the peer's address.
    fn receive_address(&mut self) -> Result<bool, ConnectError> {
        if !self.socket.is_open() && !self.reconnect()? {
            return Ok(false);
        }
        let rest = &mut self.inbox.as_mut_bytes()[self.received..];
        self.received += self.socket.receive(rest).map_err(|cause| self.failed(cause))?;
        if self.is_dialler && !self.has_sent_address && self.received >= size_of::<PortList>() {
            let patience = self.patience.for_address(self.timeout);
            let handshake =
                Handshake::dial_to(&self.nic, self.options, &self.inbox.ports, patience)?;
            self.send(Message::new(Message::ADDRESS, handshake.address().as_bytes()).as_bytes())?;
            (self.handshake, self.has_sent_address) = (Some(handshake), true);
        }
        if self.received < size_of::<Inbox>() {
            return Ok(false);
        }
        let Message { kind, body } = &self.inbox.message;
        let text = || String::from_utf8_lossy(body).trim_end_matches('\0').to_owned();
        match *kind {
            Message::ADDRESS => {}
            Message::OUTAGE => return Err(ConnectError::PeerPort(text())),
            _ => return Err(ConnectError::Peer(text())),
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
        let Some(theirs) =
            self.socket.reconnect(&self.token).map_err(|cause| self.failed(cause))?
        else {
            return Ok(false);
        };
        (self.handshake, self.received, self.has_sent_address) = (None, 0, false);
        if !self.is_dialler {
            (self.token, self.received) = (theirs, size_of::<PortList>());
            self.send(PortList::of(&self.nic).as_bytes())?;
        }
        Ok(true)
    }

    /// At the accepting end: returns true once the dialler has been sent this end's address.
    fn reply(&mut self) -> Result<bool, ConnectError> {
        let Some(address) = self.resolve().transpose() else { return Ok(false) };
        let reply = match &address {
            Ok(address) => Message::new(Message::ADDRESS, address.as_bytes()),
            Err(error) => {
                let kind = if error.is_outage() { Message::OUTAGE } else { Message::ERROR };
                Message::new(kind, error.to_string().as_bytes())
            }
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

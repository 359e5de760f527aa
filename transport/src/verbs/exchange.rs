//! Making an RDMA connection: each end sends the other its address over TCP, then both probe the path.
//!
//! If the TCP connection breaks first, the dialler reconnects and both ends start again with new queue pairs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use genever_rdma::{Address, ConnectOptions, Endpoint, Handshake, Nic};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute_ref};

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

/// One end of a connection that is being made. Nothing here waits for the peer.
pub(crate) struct Exchange<T: Endpoint> {
    socket: ReconnectingSocket,
    is_dialler: bool,
    nic: Arc<Nic>,
    options: ConnectOptions,
    /// The dialler has one once it is connected, and the other end once it has the dialler's address.
    handshake: Option<Handshake<T>>,
    theirs: Message,
    received: usize,
}

impl<T: Endpoint> Exchange<T> {
    /// `timeout` is `GENEVER_TIMEOUT`. The deadline in `options` begins only with the peer's address.
    pub fn dial(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        target: DialTarget,
        timeout: Duration,
    ) -> Self {
        Self::new(ReconnectingSocket::dialling(target, timeout), true, nic, options)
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
        Self::new(socket, false, nic, options)
    }

    fn new(
        socket: ReconnectingSocket,
        is_dialler: bool,
        nic: &Arc<Nic>,
        options: ConnectOptions,
    ) -> Self {
        let (nic, theirs) = (nic.clone(), Message::new_zeroed());
        Self { socket, is_dialler, nic, options, handshake: None, theirs, received: 0 }
    }

    /// Returns the connection once data has crossed it. Do not call this again after that.
    pub fn poll(&mut self) -> Result<Option<T>, ConnectError> {
        if self.received < size_of::<Message>() && !self.exchange_addresses()? {
            return Ok(None);
        }
        Ok(self.handshake.as_mut().map_or(Ok(None), Handshake::poll)?)
    }

    /// Returns true once this end has the peer's address.
    fn exchange_addresses(&mut self) -> Result<bool, ConnectError> {
        let nic = &self.nic;
        let failed = |cause| ConnectError::Socket { nic: nic.clone(), cause };
        if !self.socket.is_open() {
            if !self.is_dialler && self.socket.is_idle() {
                return Err(ConnectError::Abandoned);
            }
            if self.socket.reconnect(&[0; _]).map_err(failed)?.is_none() {
                return Ok(false);
            }
            self.received = 0;
            if self.is_dialler {
                let handshake = self.handshake.insert(Handshake::dial(nic, self.options)?);
                let mine = Message::new(false, handshake.address().as_bytes());
                self.socket.send_whole(mine.as_bytes()).map_err(failed)?;
            }
        }
        let rest = &mut self.theirs.as_mut_bytes()[self.received..];
        self.received += self.socket.receive(rest).map_err(failed)?;
        if self.received < size_of::<Message>() {
            return Ok(false);
        }
        if self.theirs.is_error != 0 {
            let text = String::from_utf8_lossy(&self.theirs.body);
            return Err(ConnectError::Peer(text.trim_end_matches('\0').to_owned()));
        }
        let address: &Address = transmute_ref!(&self.theirs.body);
        if let Some(handshake) = &mut self.handshake {
            handshake.meet(address)?;
            return Ok(true);
        }
        let handshake = Handshake::answer(nic, self.options, address);
        let answer = match &handshake {
            Ok(handshake) => Message::new(false, handshake.address().as_bytes()),
            Err(error) => Message::new(true, error.to_string().as_bytes()),
        };
        self.socket.send_whole(answer.as_bytes()).map_err(failed)?;
        self.handshake = Some(handshake?);
        Ok(true)
    }
}

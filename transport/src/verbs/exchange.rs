//! Making an RDMA connection: each end sends the other one note over TCP, then both probe the path.

use std::io::{self, IoSlice};
use std::sync::Arc;

use genever_rdma::{Address, ConnectOptions, Endpoint, Handshake, Nic};
use socket2::Socket;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute_ref};

use crate::error::{Error, Result};
use crate::rendezvous::{Dial, Handle, Hello, notice_silence};
use crate::stream::{receive_some, send_some};

/// An address, or the text of the error that the listener's end met, so that both can report it.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Note {
    is_error: u8,
    body: [u8; size_of::<Address>()],
}

impl Note {
    fn new(is_error: bool, bytes: &[u8]) -> Self {
        let mut note = Self { is_error: is_error.into(), ..Self::new_zeroed() };
        note.body.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        note
    }
}

enum Line {
    Dialled(Dial),
    Accepted(Socket),
}

/// One end of a connection that is being made. Nothing here waits for the peer.
pub(crate) struct Exchange<T: Endpoint> {
    line: Line,
    nic: Arc<Nic>,
    options: ConnectOptions,
    /// The listener's end has none until it has the dialler's address.
    handshake: Option<Handshake<T>>,
    sent: usize,
    theirs: Note,
    received: usize,
}

impl<T: Endpoint> Exchange<T> {
    pub fn dial(
        nic: &Arc<Nic>,
        options: ConnectOptions,
        handle: &Handle,
        hello: Hello,
    ) -> Result<Self> {
        let handshake = Handshake::dial(nic, options)?;
        let dial = Dial::start(handle, hello).map_err(|error| broken(nic, error))?;
        Ok(Self { handshake: Some(handshake), ..Self::new(Line::Dialled(dial), nic, options) })
    }

    pub fn answer(nic: &Arc<Nic>, options: ConnectOptions, socket: Socket) -> Self {
        Self::new(Line::Accepted(socket), nic, options)
    }

    fn new(line: Line, nic: &Arc<Nic>, options: ConnectOptions) -> Self {
        // The handshake's own deadline begins only with the peer's note.
        let (Line::Dialled(Dial { socket, .. }) | Line::Accepted(socket)) = &line;
        notice_silence(socket, options.deadline);
        Self {
            line,
            nic: nic.clone(),
            options,
            handshake: None,
            sent: 0,
            theirs: Note::new_zeroed(),
            received: 0,
        }
    }

    /// The connection, once data has crossed it. Call this no more after that.
    pub fn poll(&mut self) -> Result<Option<T>> {
        let broken = |error| broken(&self.nic, error);
        let socket = match &mut self.line {
            Line::Dialled(dial) => match dial.poll().map_err(broken)? {
                true => &dial.socket,
                false => return Ok(None),
            },
            Line::Accepted(socket) => socket,
        };
        if self.received < size_of::<Note>() {
            self.received += receive_some(socket, &mut self.theirs.as_mut_bytes()[self.received..])
                .map_err(broken)?;
            if self.received == size_of::<Note>() {
                if self.theirs.is_error != 0 {
                    let text = String::from_utf8_lossy(&self.theirs.body);
                    return Err(Error::Remote(format!(
                        "the peer reports: {}",
                        text.trim_end_matches('\0')
                    )));
                }
                let address: &Address = transmute_ref!(&self.theirs.body);
                match &mut self.handshake {
                    Some(handshake) => handshake.meet(address)?,
                    None => {
                        let answer = Handshake::answer(&self.nic, self.options, address)
                            .inspect_err(|error| {
                                // If this fails, the dialler sees the connection close.
                                let _ = send_some(
                                    socket,
                                    &[IoSlice::new(
                                        Note::new(true, error.to_string().as_bytes()).as_bytes(),
                                    )],
                                );
                            });
                        self.handshake = Some(answer?);
                    }
                }
            }
        }
        let Some(handshake) = &mut self.handshake else { return Ok(None) };
        if self.sent < size_of::<Note>() {
            let note = Note::new(false, handshake.address().as_bytes());
            self.sent += send_some(socket, &[IoSlice::new(&note.as_bytes()[self.sent..])])
                .map_err(broken)?;
        }
        if self.sent < size_of::<Note>() || self.received < size_of::<Note>() {
            return Ok(None);
        }
        Ok(handshake.poll()?)
    }
}

fn broken(nic: &Nic, error: io::Error) -> Error {
    Error::Remote(format!("{nic}: exchanging addresses with the peer over TCP failed: {error}"))
}

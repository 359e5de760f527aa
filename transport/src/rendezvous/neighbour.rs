//! The connection to a rank's parent or child in the tree, which outlives resets.
//!
//! A connection that ends proves nothing, but a rank's listener is open for as long as the rank
//! lives. So the child dials again, and the parent *knocks* at the child's listener until it has. A
//! rank is gone if its listener refuses, or if its host stays silent. Kernels answer for their
//! processes, so one that is merely slow or stopped stays in the group.

use std::io::{self, ErrorKind, IoSlice};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::Socket;

use super::journal::Journal;
use super::tree::Message;
use super::{Dial, Handle, Purpose, notice_silence};
use crate::stream::{receive_some, send_some};

/// A parent knocks at a child that has not connected after this long, in case it has died.
const FIRST_KNOCK: Duration = Duration::from_secs(1);
/// The wait between attempts that get no answer.
const PAUSE: Duration = Duration::from_millis(100);
/// After this many calls in a row that were accepted and closed, the port is somebody else's.
const MAX_REBUFFS: u32 = 30;

pub(super) struct Neighbour {
    pub rank: usize,
    handle: Handle,
    own_rank: usize,
    timeout: Duration,
    line: Line,
    journal: Journal,
    /// The number of the child's latest connection, or 0.
    attempt: u32,
    has_answered: bool,
    has_left: bool,
    /// If attempts are failing: when the host was last heard, and how many it has rebuffed.
    outage: Option<(Instant, u32)>,
}

enum Line {
    /// Until it is time to dial.
    Down(Instant),
    Dialling(Dial),
    /// A parent's knock is out.
    Knocking(Socket),
    Open(Socket),
    Closed,
}

impl Neighbour {
    pub fn new(own_rank: usize, rank: usize, handle: Handle, timeout: Duration) -> Self {
        let wait = if rank < own_rank { Duration::ZERO } else { FIRST_KNOCK };
        Self {
            rank,
            handle,
            own_rank,
            timeout,
            line: Line::Down(Instant::now() + wait),
            journal: Journal::default(),
            attempt: 0,
            has_answered: false,
            has_left: false,
            outage: None,
        }
    }

    fn is_parent(&self) -> bool {
        self.rank < self.own_rank
    }

    pub fn send(&mut self, message: &Message) {
        if !matches!(self.line, Line::Closed) {
            self.journal.send(message);
        }
    }

    /// Whether the neighbour has every message, or there is no use in waiting for that.
    pub fn is_settled(&self) -> bool {
        let is_absent = self.has_left || self.attempt == 0 || matches!(self.line, Line::Closed);
        is_absent || self.journal.is_settled()
    }

    /// Takes a connection that the neighbour has opened, with the number in its greeting.
    pub fn admit(&mut self, socket: Socket, attempt: u32, now: Instant) {
        if matches!(self.line, Line::Closed) {
            return;
        }
        if self.is_parent() {
            // If this fails, the parent knocks again.
            let _ = send_some(&socket, &[IoSlice::new(&[0])]);
            if attempt == self.attempt {
                self.line = Line::Down(now);
            }
        } else if attempt > self.attempt {
            self.attempt = attempt;
            notice_silence(&socket, self.timeout);
            self.journal.rewind();
            self.line = Line::Open(socket);
        }
    }

    /// When [`Neighbour::exchange`] has something to do though its socket has not.
    pub fn due(&self) -> Option<Instant> {
        match self.line {
            Line::Down(until) => Some(until),
            Line::Dialling(_) => self.outage.map(|(since, _)| since + self.timeout),
            _ => None,
        }
    }

    pub fn readiness(&self) -> Option<PollFd<'_>> {
        match &self.line {
            Line::Dialling(dial) => Some(PollFd::new(&dial.socket, PollFlags::OUT)),
            Line::Open(socket) if !self.journal.output.is_empty() => {
                Some(PollFd::new(socket, PollFlags::IN | PollFlags::OUT))
            }
            Line::Open(socket) | Line::Knocking(socket) => Some(PollFd::new(socket, PollFlags::IN)),
            Line::Down(_) | Line::Closed => None,
        }
    }

    /// Sends and receives what it can. An error says why the neighbour is gone, and comes once.
    /// Messages that came before it are still delivered.
    pub fn exchange(&mut self, messages: &mut Vec<Message>, now: Instant) -> Result<(), String> {
        let result = self.connect(now).and_then(|()| self.converse(messages, now));
        self.has_left |= messages.contains(&Message::Leaving);
        let Err(error) = result else { return Ok(()) };
        let verdict = self.judge(&error, now);
        if verdict.is_err() || self.has_left {
            self.line = Line::Closed;
        }
        verdict
    }

    fn connect(&mut self, now: Instant) -> io::Result<()> {
        if matches!(self.line, Line::Down(until) if now >= until) {
            self.attempt += u32::from(self.is_parent());
            let hello = self.handle.hello(Purpose::Tree, self.own_rank, self.attempt);
            let dial = Dial::start(&self.handle, hello)?;
            notice_silence(&dial.socket, self.timeout);
            self.line = Line::Dialling(dial);
        }
        let is_late = self.due().is_some_and(|due| now >= due);
        let Line::Dialling(dial) = &mut self.line else { return Ok(()) };
        if !dial.poll()? {
            return if is_late { Err(ErrorKind::TimedOut.into()) } else { Ok(()) };
        }
        if let Line::Dialling(Dial { socket, .. }) = std::mem::replace(&mut self.line, Line::Closed)
        {
            self.journal.rewind();
            self.line = if self.is_parent() { Line::Open(socket) } else { Line::Knocking(socket) };
        }
        Ok(())
    }

    fn converse(&mut self, messages: &mut Vec<Message>, now: Instant) -> io::Result<()> {
        match &self.line {
            Line::Knocking(socket) if receive_some(socket, &mut [0])? > 0 => {
                (self.line, self.outage) = (Line::Down(now + PAUSE), None);
            }
            Line::Open(socket) => {
                let mut piece = [0; 16 << 10];
                while let received @ 1.. = receive_some(socket, &mut piece)? {
                    (self.has_answered, self.outage) = (true, None);
                    self.journal.receive(&piece[..received], messages)?;
                }
                let output = &mut self.journal.output;
                if !output.is_empty() {
                    let (front, back) = output.as_slices();
                    let sent = send_some(socket, &[IoSlice::new(front), IoSlice::new(back)])?;
                    output.drain(..sent);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Plans another attempt after `error`, or says why there is none.
    fn judge(&mut self, error: &io::Error, now: Instant) -> Result<(), String> {
        let is_reset = matches!(
            error.kind(),
            ErrorKind::ConnectionReset
                | ErrorKind::ConnectionAborted
                | ErrorKind::BrokenPipe
                | ErrorKind::NotConnected
                | ErrorKind::UnexpectedEof
        );
        let (address, timeout) = (self.handle.address(), self.timeout);
        let was_connected = matches!(self.line, Line::Open(_) | Line::Knocking(_));
        let pause = if self.outage.is_some() { PAUSE } else { Duration::ZERO };
        let (since, rebuffs) = self.outage.get_or_insert((now, 0));
        match error.kind() {
            _ if is_reset && *rebuffs < MAX_REBUFFS => (*since, *rebuffs) = (now, *rebuffs + 1),
            _ if is_reset => {
                return Err(format!("every connection to {address} is closed at once"));
            }
            ErrorKind::ConnectionRefused => {
                return Err(format!("nothing listens at {address} any more"));
            }
            ErrorKind::InvalidData => return Err(error.to_string()),
            _ if was_connected || now >= *since + timeout => {
                return Err(format!(
                    "its host {} does not answer: {error}; GENEVER_TIMEOUT is {timeout:?}",
                    address.ip()
                ));
            }
            _ if !self.has_answered => return Err(format!("connecting to {address}: {error}")),
            _ => {}
        }
        self.line = Line::Down(now + pause);
        Ok(())
    }
}

//! A TCP connection that is made again when it breaks.
//!
//! The end that first dialled dials again, and proves the secret again. It follows its greeting with a
//! note, and the other end answers with its own. The notes say what each has received, so the line's
//! user can go on from there. The first connection needs no answer, and so costs no round trip.
//!
//! The kernel of a slow or stopped peer still accepts, and a line then waits for as long as it takes.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::HANDLE_BYTES;
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use socket2::Socket;

use super::outage::Outage;
use super::wire::{receive_some, send_some};
use crate::error::Result;
use crate::rendezvous::{Arrival, Dial, Handle, Hello, Purpose, notice_silence};
use crate::threads::Poller;

/// What the ends tell each other as they connect.
pub(crate) type Note = [u8; HANDLE_BYTES];

/// A greeting's number holds the line's own in its low bits, and counts its connections in the rest.
const NUMBER_BITS: u32 = 8;

/// Tells a thread of a descriptor's events.
pub(crate) trait Watcher: Send + Sync {
    fn watch(&self, descriptor: BorrowedFd, key: usize) -> Result<()>;
    fn unwatch(&self, descriptor: BorrowedFd);
}

impl Watcher for Poller {
    fn watch(&self, descriptor: BorrowedFd, key: usize) -> Result<()> {
        self.watch(descriptor, key)
    }

    fn unwatch(&self, descriptor: BorrowedFd) {
        self.unwatch(descriptor);
    }
}

/// Whom a line dials, and how it greets.
#[derive(Clone, Copy)]
pub(crate) struct Callee {
    pub handle: Handle,
    pub purpose: Purpose,
    pub from: usize,
    pub number: u8,
}

enum Phase {
    Down,
    Dialling(Dial),
    /// The peer's listener holds this for as long as the peer lives. It carries nothing.
    Knocking(Socket),
    /// The peer has dialled, and has no answer yet.
    Arrived(Socket),
    /// With as much of the peer's note as has come.
    Meeting(Socket, Box<Note>, usize),
    Open(Socket),
}

/// How resumptions are made known.
struct Lead {
    name: String,
    count: Box<dyn Fn() + Send>,
}

pub(crate) struct Line {
    phase: Phase,
    /// At the end that makes the connections. The other dials only to see whether this one lives.
    lead: Option<Lead>,
    callee: Option<Callee>,
    /// How many connections came before the current one or, while there is none, the next.
    epoch: u32,
    /// Without one, a silent host goes unnoticed.
    timeout: Option<Duration>,
    /// Why the last connection that was open has ended.
    cause: Option<io::Error>,
    outage: Option<Outage>,
    watcher: Option<(Arc<dyn Watcher>, usize)>,
    /// Brings the watcher's thread back during an outage.
    timer: Option<OwnedFd>,
}

impl Line {
    /// A line that [`Line::mend`] will connect to `callee`. Each resumption is logged under `name`, and
    /// calls `count`.
    pub fn calling(
        callee: Callee,
        timeout: Duration,
        name: String,
        count: impl Fn() + Send + 'static,
    ) -> Self {
        let mut line = Self::awaited(Some(timeout));
        (line.lead, line.callee) = (Some(Lead { name, count: Box::new(count) }), Some(callee));
        line
    }

    /// A line whose connections the peer makes, for [`Line::answer`].
    pub fn awaited(timeout: Option<Duration>) -> Self {
        Self {
            phase: Phase::Down,
            lead: None,
            callee: None,
            epoch: 0,
            timeout,
            cause: None,
            outage: None,
            watcher: None,
            timer: None,
        }
    }

    /// The [`Callee::number`] of a greeting.
    pub fn number(hello: &Hello) -> usize {
        hello.number.get() as usize % (1 << NUMBER_BITS)
    }

    /// Takes the peer's connection in place of the current one, unless it is an older one.
    pub fn answer(&mut self, Arrival { hello, socket, .. }: Arrival) -> io::Result<()> {
        let epoch = hello.number.get() >> NUMBER_BITS;
        if epoch < self.epoch {
            return Ok(());
        }
        self.epoch = epoch + 1;
        self.timeout.inspect(|&timeout| notice_silence(&socket, timeout / 2));
        self.enter(Phase::Arrived(socket))
    }

    /// Lets an awaited line find out, while it is down, that its peer is gone.
    pub fn knock_at(&mut self, callee: Callee) {
        self.callee = Some(callee);
    }

    /// Has `watcher` report `key` whenever the line may be able to go on.
    pub fn watch(&mut self, watcher: Arc<dyn Watcher>, key: usize) -> Result<()> {
        self.socket().map(|socket| watcher.watch(socket.as_fd(), key)).transpose()?;
        self.watcher = Some((watcher, key));
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open(_))
    }

    /// Whether there is neither a connection nor an attempt at one.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Down) && self.outage.is_none()
    }

    /// Whether the peer's host has been greeted on the current connection.
    pub fn has_greeted(&self) -> bool {
        matches!(self.phase, Phase::Knocking(_) | Phase::Meeting(..) | Phase::Open(_))
    }

    pub fn socket(&self) -> Option<&Socket> {
        match &self.phase {
            Phase::Down => None,
            Phase::Dialling(Dial { socket, .. })
            | Phase::Knocking(socket)
            | Phase::Arrived(socket)
            | Phase::Meeting(socket, ..)
            | Phase::Open(socket) => Some(socket),
        }
    }

    /// Sends what the connection takes now. If it has broken, that shows in [`Line::receive`], after
    /// what has arrived on it.
    pub fn send(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.send_with(|socket| send_some(socket, parts))
    }

    /// The same, by another way of sending.
    pub fn send_with(
        &mut self,
        send: impl FnOnce(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let Phase::Open(socket) = &self.phase else { return Ok(0) };
        send(socket).or_else(|error| self.note_cause(error).map(|()| 0))
    }

    /// Sends a few bytes that the peer is known to have room for, or else ends the connection.
    pub fn send_whole(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.send(&[IoSlice::new(bytes)])? < bytes.len()
            && self.is_open()
            && self.cause.is_none()
        {
            self.hang_up();
        }
        Ok(())
    }

    /// Receives what the connection has now. If it has broken, the line is then down.
    pub fn receive(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let Phase::Open(socket) = &self.phase else { return Ok(0) };
        receive_some(socket, room).or_else(|error| {
            self.hang_up();
            self.note_cause(error).map(|()| 0)
        })
    }

    /// Ends the current connection, and the attempts at one.
    pub fn hang_up(&mut self) {
        self.drop_socket();
        self.end_outage();
    }

    /// Takes a step toward an open line. If that opens it, returns the peer's note, which is all zeros
    /// for the dialler's first connection. An error is final.
    #[cold]
    pub fn mend(&mut self, mine: &Note) -> io::Result<Option<Note>> {
        let now = Instant::now();
        let (accepted, outcome) = (self.has_greeted(), self.step(mine, now));
        let outcome = outcome.or_else(|error| {
            self.drop_socket();
            match &mut self.outage {
                Some(outage) => outage.setback(error, accepted, now).map(|()| None),
                None => Ok(None),
            }
        });
        let outcome = outcome.and_then(|theirs| match theirs {
            Some(_) => Ok(theirs).inspect(|_| self.celebrate(now)),
            None => self.set_timer(now).map(|()| None),
        });
        outcome.map_err(|error| {
            self.hang_up();
            match &self.cause {
                Some(cause) => io::Error::other(format!("{cause}; connecting again: {error}")),
                None => error,
            }
        })
    }

    fn step(&mut self, mine: &Note, now: Instant) -> io::Result<Option<Note>> {
        if let Some((Callee { handle, purpose, from, number }, timeout)) =
            self.callee.zip(self.timeout)
        {
            let outage = self.outage.get_or_insert_with(|| Outage::new(now, timeout / 3));
            outage.look(now);
            if matches!(self.phase, Phase::Down) && outage.may_dial(now) {
                let hello = handle.hello(purpose, from, self.epoch << NUMBER_BITS | number as u32);
                self.epoch += u32::from(self.lead.is_some());
                let dial = Dial::start(&handle, hello)?;
                notice_silence(&dial.socket, timeout / 2);
                self.enter(Phase::Dialling(dial))?;
            }
        }
        if let Phase::Dialling(dial) = &mut self.phase
            && !dial.poll()?
        {
            let is_overdue = self.outage.as_ref().is_some_and(|outage| outage.is_overdue(now));
            return if is_overdue { Err(Errno::TIMEDOUT.into()) } else { Ok(None) };
        }
        let is_first = self.epoch == 1;
        let (phase, outcome) = match std::mem::replace(&mut self.phase, Phase::Down) {
            Phase::Dialling(Dial { socket, .. }) if self.lead.is_none() => knock(socket),
            Phase::Knocking(socket) => knock(socket),
            Phase::Dialling(Dial { socket, .. }) if is_first => {
                let told = tell(&socket, mine);
                (Phase::Open(socket), told.map(|()| Some([0; _])))
            }
            Phase::Arrived(socket) if is_first => hear(socket, None),
            Phase::Dialling(Dial { socket, .. }) | Phase::Arrived(socket) => {
                match tell(&socket, mine) {
                    Ok(()) => hear(socket, None),
                    Err(error) => (Phase::Arrived(socket), Err(error)),
                }
            }
            Phase::Meeting(socket, note, heard) => hear(socket, Some((note, heard))),
            other => (other, Ok(None)),
        };
        self.phase = phase;
        outcome
    }

    fn celebrate(&mut self, now: Instant) {
        let lasted = self.outage.as_ref().map_or(Duration::ZERO, |outage| now - outage.since);
        self.end_outage();
        if let Some((cause, Lead { name, count })) = self.cause.take().zip(self.lead.as_ref()) {
            count();
            // The kernel also times a connection out whose peer has not read for long.
            if cause.kind() == ErrorKind::TimedOut {
                tracing::info!("{name} broke ({cause}), and has resumed after {lasted:.1?}");
            } else {
                tracing::warn!("{name} broke ({cause}), and has resumed after {lasted:.1?}");
            }
        }
    }

    /// Keeps the first sign that the connection has broken. Returns errors that mean something else.
    #[cold]
    fn note_cause(&mut self, error: io::Error) -> io::Result<()> {
        let is_ours = [Errno::FAULT, Errno::BADF, Errno::INVAL, Errno::NOMEM, Errno::NOBUFS];
        if Errno::from_io_error(&error).is_some_and(|errno| is_ours.contains(&errno)) {
            return Err(error);
        }
        // Whatever the error was, reading must now come to an end, and the watcher must hear of it.
        self.socket().map(|socket| socket.shutdown(std::net::Shutdown::Read));
        self.cause.get_or_insert(error);
        Ok(())
    }

    fn enter(&mut self, phase: Phase) -> io::Result<()> {
        self.drop_socket();
        self.phase = phase;
        self.socket().map_or(Ok(()), |socket| self.report(socket.as_fd()))
    }

    fn report(&self, descriptor: BorrowedFd) -> io::Result<()> {
        let Some((watcher, key)) = &self.watcher else { return Ok(()) };
        watcher.watch(descriptor, *key).map_err(io::Error::other)
    }

    fn drop_socket(&mut self) {
        if let (Some(socket), Some((watcher, _))) = (self.socket(), &self.watcher) {
            watcher.unwatch(socket.as_fd());
        }
        self.phase = Phase::Down;
    }

    fn end_outage(&mut self) {
        self.outage = None;
        if let (Some(timer), Some((watcher, _))) = (self.timer.take(), &self.watcher) {
            watcher.unwatch(timer.as_fd());
        }
    }

    fn set_timer(&mut self, now: Instant) -> io::Result<()> {
        let (Some(outage), Some(_)) = (&self.outage, &self.watcher) else { return Ok(()) };
        let timer = match &self.timer {
            Some(timer) => timer,
            None => {
                let timer =
                    rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
                self.report(timer.as_fd())?;
                self.timer.insert(timer)
            }
        };
        let it_value = Timespec::try_from(outage.pause(now)).map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.hang_up();
    }
}

/// A few bytes on a new socket are sent whole.
fn tell(socket: &Socket, note: &Note) -> io::Result<()> {
    let whole = send_some(socket, &[IoSlice::new(note)])? == note.len();
    whole.then_some(()).ok_or(ErrorKind::WriteZero.into())
}

/// Whoever answers a knock is not the peer, and has proved nothing.
fn knock(socket: Socket) -> (Phase, io::Result<Option<Note>>) {
    let outcome = receive_some(&socket, &mut [0]).and_then(|received| match received {
        0 => Ok(None),
        _ => Err(io::Error::new(ErrorKind::ConnectionRefused, "another program has its port")),
    });
    (Phase::Knocking(socket), outcome)
}

/// Reads more of the peer's note, and nothing beyond it.
fn hear(socket: Socket, begun: Option<(Box<Note>, usize)>) -> (Phase, io::Result<Option<Note>>) {
    let (mut note, heard) = begun.unwrap_or_else(|| (Box::new([0; _]), 0));
    match receive_some(&socket, &mut note[heard..]) {
        Ok(more) if heard + more == note.len() => (Phase::Open(socket), Ok(Some(*note))),
        Ok(more) => (Phase::Meeting(socket, note, heard + more), Ok(None)),
        Err(error) => (Phase::Meeting(socket, note, heard), Err(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzzing::loopback;
    use crate::rendezvous::Listener;

    #[test]
    fn an_answer_to_a_knock_opens_nothing() {
        let (mut listener, timeout) =
            (Listener::new(&loopback().0).unwrap(), Duration::from_secs(90));
        let (mut line, handle) = (Line::awaited(Some(timeout)), listener.handle());
        line.knock_at(Callee { handle, purpose: Purpose::Messages, from: 0, number: 0 });
        let start = Instant::now();
        let error = loop {
            assert!(start.elapsed() < timeout);
            for arrival in listener.poll().unwrap() {
                tell(&arrival.socket, &handle.to_bytes()).unwrap();
            }
            match line.mend(&[0; _]) {
                Ok(note) => assert_eq!(note, None),
                Err(error) => break error,
            }
        };
        assert_eq!(error.to_string(), "another program has its port");
    }
}

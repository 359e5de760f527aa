//! A TCP connection that is made again when it breaks. All TCP connections between ranks are of this kind.
//!
//! The end that first dialled dials again, and proves the secret again. It follows its greeting with a
//! resume token, and the other end answers with its own. The tokens say what each end has received, so the
//! socket's user can go on from there. The first connection needs no answer, and so costs no round trip.
//!
//! A connection that ends proves nothing about the peer, but its listener is open for as long as it lives.
//! Linux accepts connections for a slow or stopped process, and refuses them for one that is gone. The
//! accepting end can use that too: while it is down, it holds a *liveness probe* open to the dialler's listener.
//!
//! Where several [paths](super::paths) lead to the peer, each attempt takes the one that is then the socket's.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use genever_gin_abi::nccl::HANDLE_BYTES;
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use socket2::Socket;
use tracing::Span;

use super::backoff::Backoff;
use super::black_hole::BlackHoleDetector;
use super::paths::Placement;
use super::tcp_info::TcpInfo;
use super::{Accepted, Dial, Handle, Hello, Purpose, notice_silence, receive_some, send_some};
use crate::error::Result;
use crate::runtime::Subscription;

/// What each end tells the other as they connect. Its meaning is up to the socket's user.
pub(crate) type ResumeToken = [u8; HANDLE_BYTES];

/// A greeting's number holds [`DialTarget::number`] in this many low bits, and the epoch in the rest.
const NUMBER_BITS: u32 = 8;
/// What a shared listener sends in place of a token if the other end has closed. Real tokens end in zeros.
const REFUSAL: ResumeToken = [0xc5; _];

/// The listener that a socket dials, and the contents of its greeting.
#[derive(Clone, Copy)]
pub(crate) struct DialTarget {
    pub handle: Handle,
    pub purpose: Purpose,
    pub from: usize,
    pub number: u8,
}

enum Phase {
    Down,
    Dialling(Dial),
    /// A liveness probe is open. It carries nothing, and ends when the peer does.
    Probing(Socket),
    /// The peer has dialled, and has no answer yet.
    Arrived(Socket),
    /// The peer's token is being read. This holds the token and how many of its bytes have come.
    Resuming(Socket, Box<ResumeToken>, usize),
    Open(Socket),
}

/// How reconnections are made known.
struct Report {
    name: String,
    span: Span,
    count: Box<dyn Fn() + Send>,
}

pub(crate) struct ReconnectingSocket {
    phase: Phase,
    /// True at the end that makes the connections. The other end dials only liveness probes.
    is_dialler: bool,
    target: Option<DialTarget>,
    /// How many connections there have been, the current one included.
    epoch: u32,
    /// `GENEVER_TIMEOUT`. Without it, a silent host goes unnoticed.
    timeout: Option<Duration>,
    ends_at_first_refusal: bool,
    /// How long the accepting end waits for its first connection before it probes.
    first_probe_delay: Duration,
    /// Why the last connection that was open has ended.
    cause: Option<io::Error>,
    black_hole: BlackHoleDetector,
    /// Its place on the paths to the target, if there are several.
    placement: Option<Placement>,
    /// Which share of its transfers it carries. That decides its path.
    lane: usize,
    /// Whether the last connection was ended so that the socket would take another path.
    is_moving: bool,
    backoff: Option<Backoff>,
    report: Option<Report>,
    subscription: Option<Subscription>,
    /// Whether the subscription's thread has no clock of its own, and needs `timer`.
    needs_timer: bool,
    /// Wakes the subscription's thread between attempts.
    timer: Option<OwnedFd>,
}

impl ReconnectingSocket {
    /// The dialling end. [`ReconnectingSocket::reconnect`] makes its first connection too.
    pub fn dialling(target: DialTarget, timeout: Duration) -> Self {
        let mut socket = Self::accepting(Some(timeout));
        socket.is_dialler = true;
        socket.target = Some(target);
        socket
    }

    /// The accepting end, which gets its connections through [`ReconnectingSocket::accept`].
    pub fn accepting(timeout: Option<Duration>) -> Self {
        Self {
            phase: Phase::Down,
            is_dialler: false,
            target: None,
            epoch: 0,
            timeout,
            ends_at_first_refusal: false,
            first_probe_delay: Duration::ZERO,
            cause: None,
            black_hole: BlackHoleDetector::default(),
            placement: None,
            lane: 0,
            is_moving: false,
            backoff: None,
            report: None,
            subscription: None,
            needs_timer: false,
            timer: None,
        }
    }

    /// The accepting end of one connection, which nobody is to make again.
    pub fn accepted(accepted: Accepted, timeout: Duration) -> Self {
        let mut socket = Self::accepting(Some(timeout));
        // Accepting can fail only for a socket that has a subscription.
        let _ = socket.accept(accepted);
        socket
    }

    /// Has each reconnection logged under `name` in `span`, and counted by `count`.
    pub fn reporting(
        mut self,
        name: String,
        span: Span,
        count: impl Fn() + Send + 'static,
    ) -> Self {
        self.report = Some(Report { name, span, count: Box::new(count) });
        self
    }

    /// Says which share of its transfers the socket carries, counted from 0. Shares are spread over the paths.
    pub fn in_lane(mut self, lane: usize) -> Self {
        self.lane = lane;
        self
    }

    /// Makes the socket give up at the first refusal, and so ahead of other sockets to the same peer.
    pub fn ending_at_first_refusal(mut self) -> Self {
        self.ends_at_first_refusal = true;
        self
    }

    /// Returns true once a connection has been dialled or accepted.
    pub fn has_begun(&self) -> bool {
        self.epoch > 0
    }

    /// At the dialling end: returns true if the peer sent this liveness probe because it has lost the
    /// current connection.
    pub fn is_lost_to(&self, probe: &Hello) -> bool {
        probe.number.get() >> NUMBER_BITS == self.epoch
    }

    /// The [`DialTarget::number`] of a greeting.
    pub fn number(hello: &Hello) -> usize {
        hello.number.get() as usize % (1 << NUMBER_BITS)
    }

    /// Takes the peer's connection in place of the current one, unless it is an older one.
    pub fn accept(&mut self, Accepted { hello, socket, .. }: Accepted) -> io::Result<()> {
        let epoch = hello.number.get() >> NUMBER_BITS;
        if epoch < self.epoch {
            return Ok(());
        }
        self.epoch = epoch + 1;
        // The peer is alive, so the time spent probing it no longer counts.
        self.backoff = None;
        if let Some(timeout) = self.timeout {
            notice_silence(&socket, timeout / 2);
        }
        let entered = self.enter(Phase::Arrived(socket));
        // Only its liveness probes need paths at this end.
        self.placement = None;
        entered
    }

    /// Turns away a caller whose other end has closed, though the listener has not. That counts as a refused
    /// connection.
    pub fn refuse(Accepted { hello, socket, .. }: Accepted) {
        // A first connection expects no answer, and would take one for data. Its dialler calls again.
        if hello.number.get() >> NUMBER_BITS > 0 {
            // A caller that misses this only gives up later.
            let _ = send_token(&socket, &REFUSAL);
        }
    }

    /// Has the accepting end wait this long for its first connection before it probes.
    pub fn delay_first_probe(&mut self, delay: Duration) {
        self.first_probe_delay = delay;
    }

    /// Lets the accepting end find out, while it is down, that its peer is gone.
    pub fn probe_at(&mut self, target: DialTarget) {
        self.target = Some(target);
    }

    /// Returns when [`ReconnectingSocket::reconnect`] must be called again, even without an event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        self.backoff.as_ref().map(|backoff| now + backoff.pause(now))
    }

    /// As [`ReconnectingSocket::subscribe`], and also reports when [`ReconnectingSocket::due`] has come.
    /// That takes a descriptor while the socket is down.
    pub fn subscribe_with_timer(&mut self, subscription: Subscription) -> Result<()> {
        self.needs_timer = true;
        self.subscribe(subscription)
    }

    /// Reports the events of each of the socket's connections to `subscription`.
    pub fn subscribe(&mut self, subscription: Subscription) -> Result<()> {
        if let Some(socket) = self.socket() {
            subscription.add(socket)?;
        }
        self.subscription = Some(subscription);
        Ok(())
    }

    /// Says whether long data that this end has asked for is on its way. Linux cannot tell, and the speed of the
    /// path depends on it.
    pub fn set_awaits_data(&self, awaits_data: bool) {
        if let Some(placement) = &self.placement {
            placement.set_awaits_data(awaits_data);
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open(_))
    }

    /// Whether there is neither a connection nor an attempt at one.
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Down) && self.backoff.is_none()
    }

    /// Whether the peer's host has been greeted on the current connection.
    pub fn has_greeted(&self) -> bool {
        matches!(self.phase, Phase::Probing(_) | Phase::Resuming(..) | Phase::Open(_))
    }

    pub fn socket(&self) -> Option<&Socket> {
        match &self.phase {
            Phase::Down => None,
            Phase::Dialling(Dial { socket, .. })
            | Phase::Probing(socket)
            | Phase::Arrived(socket)
            | Phase::Resuming(socket, ..)
            | Phase::Open(socket) => Some(socket),
        }
    }

    /// Sends what the connection takes now. If it has broken, the next receive shows that, after
    /// returning what has arrived on it.
    pub fn send(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.send_with(|socket| send_some(socket, parts))
    }

    /// As [`ReconnectingSocket::send`], with `send` in place of the usual system call.
    pub fn send_with(
        &mut self,
        send: impl FnOnce(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let Phase::Open(socket) = &self.phase else { return Ok(0) };
        send(socket).or_else(|error| self.record_cause(error).map(|()| 0))
    }

    /// Sends a few bytes that the peer is known to have room for, or else ends the connection.
    pub fn send_whole(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.send(&[IoSlice::new(bytes)])? < bytes.len()
            && self.is_open()
            && self.cause.is_none()
        {
            self.close();
        }
        Ok(())
    }

    /// Receives what the connection has now. If it has broken, the socket is then down.
    pub fn receive(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let Phase::Open(socket) = &self.phase else { return Ok(0) };
        receive_some(socket, room).or_else(|error| {
            let recorded = self.record_cause(error);
            self.close();
            recorded.map(|()| 0)
        })
    }

    /// Ends the current connection, and the attempts at one.
    pub fn close(&mut self) {
        self.drop_socket();
        self.end_backoff();
    }

    /// Takes a step toward an open connection. If that opens it, returns the peer's token, which is all zeros
    /// for the dialler's first connection. An error is final, and has the kind of the last attempt's error.
    #[cold]
    pub fn reconnect(&mut self, mine: &ResumeToken) -> io::Result<Option<ResumeToken>> {
        if let Err(error) = self.black_hole.check() {
            self.close();
            return Err(error);
        }
        let now = Instant::now();
        let (accepted, outcome) = (self.has_greeted(), self.step(mine, now));
        let outcome = outcome.or_else(|error| {
            self.drop_socket();
            match &mut self.backoff {
                Some(backoff) => backoff.record_failure(error, accepted, now).map(|()| None),
                None => Ok(None),
            }
        });
        let outcome = match outcome {
            Ok(None) => self.set_timer(now).map(|()| None),
            Ok(Some(theirs)) => {
                self.black_hole.record_opening(now);
                self.log_reconnect(now);
                self.end_backoff();
                Ok(Some(theirs))
            }
            error => error,
        };
        outcome.map_err(|error| {
            self.close();
            match &self.cause {
                Some(cause) => {
                    io::Error::new(error.kind(), format!("{cause}; connecting again: {error}"))
                }
                None => error,
            }
        })
    }

    fn step(&mut self, mine: &ResumeToken, now: Instant) -> io::Result<Option<ResumeToken>> {
        if let Some((DialTarget { handle, purpose, from, number }, timeout)) =
            self.target.zip(self.timeout)
        {
            let backoff = self.backoff.get_or_insert_with(|| {
                let delay = if self.epoch == 0 { self.first_probe_delay } else { Duration::ZERO };
                let backoff = Backoff::new(now, timeout / 3).delayed_by(delay);
                if self.ends_at_first_refusal { backoff.ending_at_first_refusal() } else { backoff }
            });
            backoff.skip_suspension(now);
            if matches!(self.phase, Phase::Down) && backoff.may_dial(now) {
                if self.placement.is_none() {
                    self.placement = Placement::new(&handle, self.lane);
                }
                if self.placement.as_ref().is_some_and(|it| it.is_undecided(now)) {
                    return Ok(None);
                }
                let route = self.placement.as_mut().and_then(Placement::choose);
                let hello = handle.hello(purpose, from, self.epoch << NUMBER_BITS | number as u32);
                self.epoch += u32::from(self.is_dialler);
                let dial = Dial::start(&handle, route.as_ref(), hello)?;
                notice_silence(&dial.socket, timeout / 2);
                self.enter(Phase::Dialling(dial))?;
                if let Some((placement, socket)) = self.placement.as_ref().zip(self.socket()) {
                    // SAFETY: only `drop_socket` closes the socket, and it detaches it first.
                    unsafe { placement.attach(socket, now) };
                }
            }
        }
        if let Phase::Dialling(dial) = &mut self.phase
            && !dial.poll()?
        {
            let is_overdue = self.backoff.as_ref().is_some_and(|backoff| backoff.is_overdue(now));
            return if is_overdue { Err(Errno::TIMEDOUT.into()) } else { Ok(None) };
        }
        let is_first = self.epoch == 1;
        let (phase, outcome) = match std::mem::replace(&mut self.phase, Phase::Down) {
            Phase::Dialling(Dial { socket, .. }) if !self.is_dialler => check_probe(socket),
            Phase::Probing(socket) => check_probe(socket),
            Phase::Dialling(Dial { socket, .. }) if is_first => {
                let told = send_token(&socket, mine);
                (Phase::Open(socket), told.map(|()| Some([0; _])))
            }
            Phase::Arrived(socket) if is_first => read_token(socket, None),
            Phase::Dialling(Dial { socket, .. }) | Phase::Arrived(socket) => {
                match send_token(&socket, mine) {
                    Ok(()) => read_token(socket, None),
                    Err(error) => (Phase::Arrived(socket), Err(error)),
                }
            }
            Phase::Resuming(socket, token, heard) => read_token(socket, Some((token, heard))),
            other => (other, Ok(None)),
        };
        self.phase = phase;
        outcome
    }

    fn log_reconnect(&mut self, now: Instant) {
        let lasted = self.backoff.as_ref().map_or(Duration::ZERO, |backoff| now - backoff.since);
        // A move is logged once for all connections, where it is decided.
        let is_move = std::mem::take(&mut self.is_moving);
        let cause = self.cause.take().filter(|_| !is_move);
        let (Some(cause), Some(report)) = (cause, &self.report) else { return };
        (report.count)();
        let text = format!("{} broke ({cause}), and has resumed after {lasted:.1?}", report.name);
        // Linux also times out a connection whose peer has not read for long, which is no fault.
        if cause.kind() == ErrorKind::TimedOut {
            tracing::info!(parent: &report.span, "{text}");
        } else {
            tracing::warn!(parent: &report.span, "{text}");
        }
    }

    /// Records the first error that shows that the connection has broken. Returns errors that are this
    /// process's own.
    #[cold]
    fn record_cause(&mut self, error: io::Error) -> io::Result<()> {
        let is_ours = [Errno::FAULT, Errno::BADF, Errno::INVAL, Errno::NOMEM, Errno::NOBUFS];
        if Errno::from_io_error(&error).is_some_and(|errno| is_ours.contains(&errno)) {
            return Err(error);
        }
        if let Some((info, timeout)) = self.socket().map(TcpInfo::read).zip(self.timeout) {
            self.black_hole.record_end(error.kind(), info, timeout, Instant::now());
        }
        // Whatever the error was, reading must now come to an end, and the subscriber must get an event.
        self.socket().map(|socket| socket.shutdown(std::net::Shutdown::Read));
        self.cause.get_or_insert(error);
        Ok(())
    }

    fn enter(&mut self, phase: Phase) -> io::Result<()> {
        self.drop_socket();
        self.phase = phase;
        self.socket().map_or(Ok(()), |socket| self.add_to_subscription(socket.as_fd()))
    }

    fn add_to_subscription(&self, descriptor: BorrowedFd) -> io::Result<()> {
        let Some(subscription) = &self.subscription else { return Ok(()) };
        subscription.add(descriptor).map_err(io::Error::other)
    }

    fn drop_socket(&mut self) {
        if let Some((placement, socket)) = self.placement.as_ref().zip(self.socket())
            && placement.detach()
        {
            // After an orderly close, Linux would go on sending into the old path.
            let _ = socket.set_linger(Some(Duration::ZERO));
            (self.is_moving, self.cause) = (true, Some(io::Error::other("it had to change paths")));
        }
        if let (Some(socket), Some(subscription)) = (self.socket(), &self.subscription) {
            subscription.remove(socket);
        }
        self.phase = Phase::Down;
    }

    fn end_backoff(&mut self) {
        self.backoff = None;
        if let (Some(timer), Some(subscription)) = (self.timer.take(), &self.subscription) {
            subscription.remove(timer);
        }
    }

    fn set_timer(&mut self, now: Instant) -> io::Result<()> {
        let Some(backoff) = self.backoff.as_ref().filter(|_| self.needs_timer) else {
            return Ok(());
        };
        let timer = match &self.timer {
            Some(timer) => timer,
            None => {
                let timer =
                    rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
                self.add_to_subscription(timer.as_fd())?;
                self.timer.insert(timer)
            }
        };
        let it_value = Timespec::try_from(backoff.pause(now)).map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}

impl Drop for ReconnectingSocket {
    fn drop(&mut self) {
        self.close();
    }
}

/// Sends the token. A few bytes on a new socket are always sent whole.
fn send_token(socket: &Socket, token: &ResumeToken) -> io::Result<()> {
    let whole = send_some(socket, &[IoSlice::new(token)])? == token.len();
    whole.then_some(()).ok_or(ErrorKind::WriteZero.into())
}

fn refused() -> io::Error {
    io::Error::new(ErrorKind::ConnectionRefused, "the peer has closed its end")
}

/// Checks a liveness probe. The peer writes nothing on one but a refusal, so other data means that another
/// process has the port.
fn check_probe(socket: Socket) -> (Phase, io::Result<Option<ResumeToken>>) {
    let mut byte = [0];
    let outcome = receive_some(&socket, &mut byte).and_then(|received| match received {
        0 => Ok(None),
        _ if REFUSAL.starts_with(&byte) => Err(refused()),
        _ => Err(io::Error::new(ErrorKind::ConnectionRefused, "another program has its port")),
    });
    (Phase::Probing(socket), outcome)
}

/// Reads more of the peer's token, and nothing beyond it.
fn read_token(
    socket: Socket,
    begun: Option<(Box<ResumeToken>, usize)>,
) -> (Phase, io::Result<Option<ResumeToken>>) {
    let (mut token, heard) = begun.unwrap_or_else(|| (Box::new([0; _]), 0));
    match receive_some(&socket, &mut token[heard..]) {
        Ok(_) if *token == REFUSAL => (Phase::Resuming(socket, token, heard), Err(refused())),
        Ok(more) if heard + more == token.len() => (Phase::Open(socket), Ok(Some(*token))),
        Ok(more) => (Phase::Resuming(socket, token, heard + more), Ok(None)),
        Err(error) => (Phase::Resuming(socket, token, heard), Err(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzzing::loopback;
    use crate::socket::Listener;

    #[test]
    fn an_answer_to_a_liveness_probe_opens_nothing() {
        let (mut listener, timeout) =
            (Listener::new(&loopback().0).unwrap(), Duration::from_secs(90));
        let (mut socket, handle) =
            (ReconnectingSocket::accepting(Some(timeout)), listener.handle());
        socket.probe_at(DialTarget { handle, purpose: Purpose::Messages, from: 0, number: 0 });
        let start = Instant::now();
        let error = loop {
            assert!(start.elapsed() < timeout);
            for arrival in listener.poll().unwrap() {
                send_token(&arrival.socket, &handle.to_bytes()).unwrap();
            }
            match socket.reconnect(&[0; _]) {
                Ok(token) => assert_eq!(token, None),
                Err(error) => break error,
            }
        };
        assert_eq!(error.to_string(), "another program has its port");
    }
}

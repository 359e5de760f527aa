//! The initiator's end of a stream that has legs. While it has operations, it keeps to the best path that works.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::{RdmaStream, TrafficClass};

use super::{ByteStream, Leg, Pipe, ReconnectingSocket, Result, ResumeToken, Subscription};
use crate::topology::MAX_PORTS;
use crate::verbs::{Dialled, Outage, PeerPaths, Pending, Tenancy};

/// An RDMA leg whose peer has acknowledged nothing for this long has a dead path. Its writes are short.
const SILENCE: Duration = Duration::from_secs(1);
/// How often the ports' state is looked at.
const LOOK_PERIOD: Duration = Duration::from_millis(1);
/// TCP carries the stream meanwhile if a spare path takes longer than this to connect.
const SPARE_WAIT: Duration = Duration::from_millis(250);
/// The same for the first path, if it has worked before. Many connections may be being made at once.
const FIRST_WAIT: Duration = Duration::from_secs(2);

struct Current {
    leg: Leg,
    path: usize,
    /// From the target's answer on. Until then the peer may be stopped or gone, which is no news of its paths.
    tenancy: Option<Tenancy>,
}

pub(in crate::engine::stream) struct Dialling {
    paths: Arc<PeerPaths>,
    class: TrafficClass,
    current: Option<Current>,
    /// How many legs the stream has turned to.
    number: u64,
    /// By path.
    rdma_dials: [Option<Pending<Dialled<RdmaStream>>>; MAX_PORTS],
    tcp_dial: Option<Pending<ReconnectingSocket>>,
    /// Since when operations have waited for a leg, and why the last one was given up.
    wanted: Option<Instant>,
    cause: Option<Outage>,
    /// When the ports' state was last looked at.
    looked: Instant,
    /// When a TCP leg broke, if no reply has come since.
    stuck: Option<Instant>,
    subscription: Option<Subscription>,
}

impl Dialling {
    pub fn new(paths: &Arc<PeerPaths>, class: TrafficClass) -> Self {
        Self {
            paths: paths.clone(),
            class,
            current: None,
            number: 0,
            rdma_dials: Default::default(),
            tcp_dial: None,
            wanted: None,
            cause: None,
            looked: Instant::now(),
            stuck: None,
            subscription: None,
        }
    }

    /// The path of the current leg. Without one, it is worse than every path.
    fn path(&self) -> usize {
        self.current.as_ref().map_or(usize::MAX, |current| current.path)
    }

    /// Returns why the current leg must be given up, if so.
    fn trouble(&mut self) -> io::Result<Option<Outage>> {
        let Some(Current { leg, path, .. }) = &mut self.current else { return Ok(None) };
        Ok(match (leg.broken.take(), &mut leg.pipe) {
            (Some(error), _) if !self.paths.fails_over => return Err(error),
            (Some(error), _) => Some(Outage::of(&error)),
            (None, Pipe::Rdma(stream)) if self.looked.elapsed() > LOOK_PERIOD => {
                self.looked = Instant::now();
                let is_dead = self.paths.fails_over && stream.silence() > SILENCE;
                self.paths.port_outage(*path, self.looked).or(is_dead.then_some(Outage::Silence))
            }
            (None, _) => None,
        })
    }

    /// Drops a leg that operations were waiting on.
    #[cold]
    fn give_up(&mut self, outage: Outage) -> io::Result<()> {
        let path = self.path();
        self.current = None;
        if path < self.paths.ledger.tcp() {
            self.paths.ledger.fail(path, outage.clone());
            self.cause = Some(outage);
        } else if self.stuck.get_or_insert_with(Instant::now).elapsed()
            > self.paths.connector.timeout / 2
        {
            return Err(self.stranded(
                &"TCP connects but carries no data. Check that the MTU of both hosts fits every switch between them",
            ));
        }
        Ok(())
    }

    fn stranded(&self, obstacle: &dyn std::fmt::Display) -> io::Error {
        let cause = self.cause.as_ref().map_or(String::new(), |cause| format!(" ({cause})"));
        io::Error::other(format!("no RDMA path works{cause}, and {obstacle}"))
    }

    /// Takes a step toward a leg on a better path.
    #[cold]
    fn improve(&mut self) -> io::Result<()> {
        let now = Instant::now();
        for path in 0..self.paths.ledger.tcp() {
            if path < self.path() && self.dial_rdma(path, now)? {
                break;
            }
        }
        if self.current.is_some() || !self.paths.fails_over {
            return Ok(());
        }
        let wait = match (0..self.paths.ledger.tcp()).find(|&path| !self.paths.ledger.is_down(path))
        {
            None => Duration::ZERO,
            Some(0) if self.paths.ledger.has_ever_worked(0) => FIRST_WAIT,
            Some(0) => Duration::MAX,
            Some(_) => SPARE_WAIT,
        };
        if now - *self.wanted.get_or_insert(now) >= wait {
            let dial =
                self.tcp_dial.get_or_insert_with(|| self.paths.connector.dial_tcp(self.paths.peer));
            if let Some(socket) = dial.poll().transpose().map_err(|error| self.stranded(&error))? {
                self.turn_to(Pipe::Tcp(socket.into()), self.paths.ledger.tcp())?;
            }
        }
        Ok(())
    }

    /// Takes a step toward a leg on an RDMA path. Returns true if the path is expected to work.
    fn dial_rdma(&mut self, path: usize, now: Instant) -> io::Result<bool> {
        let dial = self.rdma_dials[path].take().or_else(|| self.paths.dial(path, self.class));
        let Some(dial) = dial else { return Ok(false) };
        match dial.poll() {
            Some(Ok((stream, _))) => {
                // Making the connection has shown that the path works.
                drop(self.paths.ledger.occupy(path));
                self.turn_to(Pipe::Rdma(stream.into()), path)?;
            }
            Some(Err(error)) => {
                self.cause.get_or_insert_with(|| Outage::of(&error));
                self.paths.fail_to_connect(path, error).map_err(io::Error::other)?;
            }
            None => {
                match self.paths.port_outage(path, now).filter(|_| !self.paths.ledger.is_down(path))
                {
                    Some(outage) => self.paths.ledger.fail(path, outage),
                    None => self.rdma_dials[path] = Some(dial),
                }
            }
        }
        Ok(!self.paths.ledger.is_down(path))
    }

    fn turn_to(&mut self, pipe: Pipe, path: usize) -> io::Result<()> {
        let mut leg = Leg::new(pipe);
        leg.subscribe(self.subscription.as_ref()).map_err(io::Error::other)?;
        self.current = Some(Current { leg, path, tenancy: None });
        self.rdma_dials.iter_mut().skip(path).for_each(|dial| *dial = None);
        (self.number, self.tcp_dial, self.wanted) = (self.number + 1, None, None);
        Ok(())
    }

    /// Moves bytes on the current leg, and counts them.
    fn carry(&mut self, call: impl FnOnce(&mut Leg) -> usize) -> usize {
        let Some(Current { leg, tenancy: Some(tenancy), .. }) = &mut self.current else { return 0 };
        let bytes = call(leg);
        if bytes > 0 {
            tenancy.count_bytes(bytes as u64);
        }
        bytes
    }
}

impl ByteStream for Dialling {
    fn subscribe(&mut self, subscription: &Subscription) -> Result<()> {
        self.subscription = Some(subscription.clone());
        Ok(())
    }

    fn is_down(&mut self, is_needed: &dyn Fn() -> bool) -> io::Result<bool> {
        if is_needed() {
            if let Some(outage) = self.trouble()? {
                self.give_up(outage)?;
            }
            if self.path() > 0 {
                self.improve()?;
            }
        } else {
            self.current.take_if(|current| current.leg.broken.is_some());
        }
        Ok(!self.current.as_ref().is_some_and(|current| current.leg.is_open()))
    }

    fn resume(&mut self, mine: &ResumeToken, _: bool) -> io::Result<Option<ResumeToken>> {
        let Some(Current { leg, path, tenancy }) = &mut self.current else { return Ok(None) };
        leg.greet(self.number, mine);
        let Some(greeting) = leg.hear() else { return Ok(None) };
        *tenancy = Some(self.paths.ledger.occupy(*path));
        Ok(Some(greeting.token))
    }

    fn hang_up(&mut self) {
        self.current = None;
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_parts(&[IoSlice::new(bytes)])
    }

    fn send_parts(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        Ok(self.carry(|leg| leg.send(parts)))
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize> {
        let received = self.carry(|leg| leg.receive(room, signalled));
        if received > 0 {
            self.stuck = None;
        }
        Ok(received)
    }
}

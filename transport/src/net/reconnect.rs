//! Reconnecting a connection's streams while NCCL makes no call: a send may have completed long before its
//! bytes turn out to be lost. The task runs on the control thread, and only when something breaks or a
//! further stream connects.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::shared::{Direction, Shared};
use super::stripes::SharedStream;
use crate::error::Result;
use crate::runtime::{Interest, Task};
use crate::socket::{Accepted, ListenerSlot, Purpose, ReconnectingSocket};

/// The task of one end of a connection.
pub(super) struct Reconnect {
    /// It is closed once the connection has failed, which is how the peer learns of that.
    listener: Option<ListenerSlot>,
    streams: Vec<Arc<SharedStream>>,
    shared: Arc<Shared>,
    /// At a sender: the receiver's latest liveness probe for each stream, held open while this end lives.
    probes: Vec<Option<Socket>>,
    /// While a sender has work that no event announces: when it last moved bytes.
    stalled_since: Option<Instant>,
}

impl Reconnect {
    pub fn new(
        listener: ListenerSlot,
        streams: &[Arc<SharedStream>],
        shared: &Arc<Shared>,
    ) -> Result<Self> {
        listener.subscribe(shared.reconnect.clone());
        if shared.direction == Direction::Send {
            streams[0]
                .state
                .lock()
                .socket
                .subscribe(shared.reconnect.subscription(Interest::Hangup))?;
        }
        Ok(Self {
            listener: Some(listener),
            streams: streams.to_vec(),
            shared: shared.clone(),
            probes: streams.iter().map(|_| None).collect(),
            stalled_since: None,
        })
    }

    fn admit(&mut self) -> io::Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let arrivals = listener.poll().map_err(io::Error::other)?;
        arrivals.into_iter().try_for_each(|accepted| self.take(accepted))
    }

    fn take(&mut self, accepted: Accepted) -> io::Result<()> {
        let index = ReconnectingSocket::number(&accepted.hello);
        let stream =
            self.streams.get(index).filter(|_| accepted.hello.purpose == Purpose::Messages);
        match (stream, self.shared.direction) {
            (None, _) => {}
            (Some(_), Direction::Send) => self.probes[index] = Some(accepted.socket),
            (Some(stream), Direction::Receive) => {
                let mut stream = stream.state.lock();
                stream.socket.accept(accepted)?;
                stream.reconnect(&|_| {})?;
            }
        }
        Ok(())
    }

    /// Works on a sender's stream 0; the stripe threads see to the others.
    fn catch_up(&mut self, now: Instant) -> io::Result<()> {
        if self.shared.direction == Direction::Receive || self.shared.check().is_err() {
            return Ok(());
        }
        let mut stream = self.streams[0].state.lock();
        let release = |request| self.shared.release(request);
        while stream.read_acks(&release)? {}
        if !stream.socket.is_open() {
            stream.reconnect(&release)?;
            // A connection that was ended as it opened brings no further event.
            while stream.read_acks(&release)? {}
        }
        // One send a run, since other tasks share the thread.
        if stream.send(None)? {
            self.stalled_since = None;
            self.shared.reconnect.wake();
        }
        self.stalled_since = stream.is_behind().then(|| self.stalled_since.unwrap_or(now));
        Ok(())
    }
}

impl Task for Reconnect {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        if let Err(error) = self.admit().and_then(|()| self.catch_up(now)) {
            self.shared.fail(error);
        }
        if self.shared.check().is_err() {
            self.listener = None;
            self.probes.clear();
            self.streams.iter().for_each(|stream| stream.state.lock().socket.close());
            return Ok(None);
        }
        let pause = |since: Instant| {
            ((now - since) / 4).clamp(Duration::from_millis(1), Duration::from_millis(50))
        };
        Ok(self.stalled_since.map(|since| now + pause(since)))
    }
}

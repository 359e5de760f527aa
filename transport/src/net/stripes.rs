//! Threads that carry the pieces of long messages. All connections of a process share them, so the
//! busy cores do not grow with NCCL's channels or peers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use genever_gin_abi::nccl::MAX_REQUESTS;
use parking_lot::Mutex;
use slab::Slab;

use super::replay::Piece;
use super::shared::{Direction, Shared};
use super::splice::Splicers;
use super::stream::Stream;
use crate::error::{Fault, Result};
use crate::runtime::{CloseTimeout, Interest, Poller, Subscription, Thread};

/// One stream of a connection, with the pieces that wait for it.
pub(super) struct SharedStream {
    pub state: Mutex<Stream>,
    pieces: ArrayQueue<Piece>,
}

impl SharedStream {
    pub fn new(state: Stream) -> Self {
        Self { state: Mutex::new(state), pieces: ArrayQueue::new(MAX_REQUESTS) }
    }
}

/// A stream as its stripe thread has it.
struct ServedStream {
    stream: Arc<SharedStream>,
    shared: Arc<Shared>,
    /// The rest of the piece that is being received.
    current: Option<Piece>,
    /// Whether bytes wait to be sent.
    has_unsent: bool,
    /// Whether the socket has had an event.
    signalled: bool,
}

impl ServedStream {
    /// Makes a few system calls at most. Returns whether anything moved.
    fn step(&mut self, splicers: &Splicers) -> io::Result<bool> {
        let is_busy = self.signalled || self.has_unsent || self.current.is_some();
        if !is_busy && self.stream.pieces.is_empty() || self.shared.check().is_err() {
            return Ok(false);
        }
        match self.shared.direction {
            Direction::Send => self.send(splicers),
            Direction::Receive => self.receive(),
        }
    }

    fn send(&mut self, splicers: &Splicers) -> io::Result<bool> {
        let (mut state, release) = (self.stream.state.lock(), |id| self.shared.release(id));
        while let Some((replay, piece)) = state.replay.as_mut().zip(self.stream.pieces.pop()) {
            // SAFETY: the request's buffer is ours until its pieces are released or the stream detached.
            unsafe { replay.lend(piece) };
        }
        self.signalled = self.signalled && state.read_acks(&release)?;
        if !state.socket.is_open() {
            state.reconnect(&release)?;
            // What came behind the receiver's resume token brings no event of its own.
            self.signalled = state.socket.is_open();
        }
        let moved = state.send(Some(splicers))?;
        self.has_unsent = state.is_behind();
        Ok(moved || self.signalled)
    }

    fn receive(&mut self) -> io::Result<bool> {
        let mut state = self.stream.state.lock();
        self.signalled = false;
        let Some(piece) = self.current.take().or_else(|| self.stream.pieces.pop()) else {
            return if state.socket.is_idle() {
                Ok(false)
            } else {
                state.reconnect(&|_| {}).map(|()| false)
            };
        };
        let was_open = state.socket.is_open();
        // SAFETY: the request's buffer is ours until its pieces are released or the stream detached.
        let moved = state.receive(unsafe { piece.room() })?;
        if moved == piece.length {
            state.acknowledge()?;
            self.shared.release(piece.request);
        } else {
            self.current = Some(piece.after(moved));
        }
        Ok(moved > 0 || was_open != state.socket.is_open())
    }
}

struct StripeThread {
    poller: Arc<Poller>,
    streams: Mutex<Slab<ServedStream>>,
}

impl StripeThread {
    fn pass(&self, splicers: &Splicers) -> bool {
        let (mut streams, mut moved) = (self.streams.lock(), false);
        self.poller
            .collect(|key| streams.get_mut(key).map_or((), |served| served.signalled = true));
        for (_, served) in streams.iter_mut() {
            moved |= served.step(splicers).unwrap_or_else(|error| {
                served.shared.fail(error);
                false
            });
        }
        moved
    }
}

impl std::fmt::Debug for StripeThread {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("StripeThread")
    }
}

#[derive(Debug)]
pub(super) struct StripeThreads {
    threads: Vec<(Arc<StripeThread>, Thread)>,
    fault: Arc<Fault>,
    /// There is one for each stripe thread, and one that the calling threads share.
    pub splicers: Arc<Splicers>,
    /// How long a closing sender waits for its last messages to reach the receiver's host.
    pub linger: CloseTimeout,
}

impl StripeThreads {
    /// Starts at least one, since a peer may use more streams than we do.
    pub fn new(count: usize) -> Result<Self> {
        let splicers = Arc::new(Splicers::new(count + 1));
        // An abort closes many connections to a silent host, and must not wait for each.
        let linger = CloseTimeout::new(Duration::from_secs(2), Duration::ZERO);
        let mut all = Self { threads: Vec::new(), fault: Arc::default(), splicers, linger };
        for _ in 0..count.max(1) {
            let thread = Arc::new(StripeThread {
                poller: Arc::new(Poller::new()?),
                streams: Mutex::default(),
            });
            let (theirs, splicers) = (thread.clone(), all.splicers.clone());
            let work = move || theirs.poller.run(|_| Duration::MAX, || Ok(theirs.pass(&splicers)));
            all.threads.push((thread, Thread::spawn("genever-net", all.fault.clone(), work)?));
        }
        Ok(all)
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    fn thread(&self, index: usize) -> &StripeThread {
        &self.threads[(index - 1) % self.threads.len()].0
    }

    /// Has a stripe thread serve a connection's stream `index`, which is not 0.
    pub fn attach(
        &self,
        index: usize,
        stream: &Arc<SharedStream>,
        shared: &Arc<Shared>,
    ) -> Result<()> {
        let StripeThread { poller, streams } = self.thread(index);
        let mut streams = streams.lock();
        let entry = streams.vacant_entry();
        stream.state.lock().socket.subscribe_with_timer(Subscription::new(
            poller,
            entry.key(),
            Interest::Changes,
        ))?;
        let (stream, shared) = (stream.clone(), shared.clone());
        entry.insert(ServedStream {
            stream,
            shared,
            current: None,
            has_unsent: false,
            signalled: true,
        });
        poller.wake();
        Ok(())
    }

    pub fn push(&self, index: usize, stream: &SharedStream, piece: Piece) {
        // A request has at most one piece here, so there is room.
        let _ = stream.pieces.push(piece);
        self.thread(index).poller.wake();
    }

    /// When this returns, no stripe thread touches the stream's buffers.
    pub fn detach(&self, index: usize, stream: &Arc<SharedStream>) {
        self.thread(index).streams.lock().retain(|_, served| !Arc::ptr_eq(&served.stream, stream));
    }
}

impl Drop for StripeThreads {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(thread, _)| thread.poller.stop());
    }
}

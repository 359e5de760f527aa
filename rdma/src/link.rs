//! What every kind of connection is made of: queue pairs, buffers and a first error.
//!
//! A link's buffer holds the probe's area, then one slot for each posted receive, then whatever its
//! kind of connection needs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_verbs::{self as verbs, Completion, CompletionQueue, LocalSpan, Operation};
use genever_verbs::{QueuePair, RemoteAddress};

use crate::host_buffer::HostBuffer;
use crate::lane::{Lane, split_id};
use crate::{Error, Nic, Result, probe};

/// How long a waiting end stays silent before it checks that the peer is still there.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// What one kind of end needs.
pub struct Shape {
    /// Its name, of at most 8 bytes.
    pub role: &'static str,
    /// Whether it uses `NCCL_IB_QPS_PER_CONNECTION` queue pairs rather than one.
    pub striped: bool,
    /// Whether it has one more queue pair, connected to itself.
    pub loopback: bool,
    /// For each queue pair.
    pub send_depth: usize,
    /// For each queue pair. All are kept posted.
    pub receive_depth: usize,
    /// The size of a receive's slot. Only the first queue pair may be sent bytes.
    pub receive_len: usize,
    /// Bytes for its own use.
    pub own_len: usize,
}

impl Shape {
    pub const fn own_offset(&self) -> usize {
        self.slot_offset(self.receive_depth)
    }

    pub const fn memory_len(&self) -> usize {
        self.own_offset() + self.own_len
    }

    pub const fn slot_offset(&self, slot: usize) -> usize {
        probe::AREA + slot * self.receive_len
    }
}

/// The queues and buffers of one end.
pub struct Link {
    /// Those that face the peer, then the loopback one if any. Before `memory`, which they use.
    pub(crate) lanes: Vec<Lane>,
    pub(crate) memory: HostBuffer,
    pub(crate) nic: Arc<Nic>,
    /// How many lanes face the peer.
    pub(crate) width: usize,
    pub(crate) peer: Peer,
    shape: &'static Shape,
    sends: Arc<CompletionQueue>,
    receives: Arc<CompletionQueue>,
    outages: u64,
    /// When `progress` last ran, and when the peer was last known to be there.
    now: Instant,
    heard: Instant,
    failure: Option<Error>,
}

/// What the handshake learns about the other end.
#[derive(Default)]
pub(crate) struct Peer {
    pub path: Arc<str>,
    pub memory: RemoteAddress,
    /// The smaller of the two ports' limits.
    pub max_message: u32,
    /// Whether adds on its native-order counters work.
    pub atomics: bool,
    /// Whether the handshake is over.
    pub proven: bool,
}

/// A completed receive. Its slot is the caller's until [`Link::repost`].
pub(crate) struct Arrival {
    pub lane: usize,
    pub slot: usize,
    pub len: usize,
    pub immediate: Option<u32>,
}

impl Link {
    pub(crate) fn new(nic: &Arc<Nic>, shape: &'static Shape, width: usize) -> Result<Self> {
        // Outages from before this connection are not its concern.
        nic.device.health.refresh();
        let count = width + usize::from(shape.loopback);
        let queue = |depth| {
            CompletionQueue::new(&nic.device.context, count * depth).map_err(|e| nic.queue_error(e))
        };
        let (sends, receives) = (queue(shape.send_depth)?, queue(shape.receive_depth)?);
        let lane = |index| {
            let (sends, receives) = ((&sends, shape.send_depth), (&receives, shape.receive_depth));
            let queue_pair = QueuePair::new(&nic.domain, sends, receives);
            Ok(Lane::new(queue_pair.map_err(|e| nic.queue_error(e))?, index, shape.send_depth))
        };
        let now = Instant::now();
        Ok(Self {
            lanes: (0..count).map(lane).collect::<Result<_>>()?,
            memory: HostBuffer::new(nic, shape.memory_len())?,
            nic: nic.clone(),
            width,
            peer: Peer::default(),
            shape,
            sends,
            receives,
            outages: nic.outages(),
            now,
            heard: now,
            failure: None,
        })
    }

    /// A place in the peer's buffer, whose size the handshake checked.
    pub(crate) fn peer_at(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: self.peer.memory.address + offset as u64, ..self.peer.memory }
    }

    /// Repeats the first error, if there has been one.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the link for good, and returns its first error.
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    pub(crate) fn protocol_error(&mut self, problem: String) -> Error {
        self.fail(Error::Protocol { path: self.peer.path.clone(), problem })
    }

    /// Posts what has been pushed on a lane.
    pub(crate) fn post(&mut self, lane: usize) -> Result<()> {
        self.lanes[lane].post().map_err(|cause| self.refused(cause))
    }

    /// Collects send completions and looks for trouble with the port.
    pub(crate) fn progress(&mut self) -> Result<()> {
        self.check()?;
        self.now = Instant::now();
        self.collect_sends()?;
        self.nic.device.health.refresh_if_due(self.now);
        self.nic.fault_since(self.outages).map_or(Ok(()), |fault| Err(self.fail(fault)))
    }

    fn collect_sends(&mut self) -> Result<()> {
        let mut room = [Completion::default(); 16];
        loop {
            let completions = self.sends.poll(&mut room).map_err(|cause| self.refused(cause))?;
            for completion in completions {
                // The requests before the first that fails have succeeded, signalled or not.
                if completion.failure().is_some_and(|status| !status.is_flushed()) {
                    let (lane, mark) = split_id(completion.id());
                    self.lanes[lane].complete(mark - 1);
                }
                let (lane, mark) = self.accept(completion)?;
                self.lanes[lane].complete(mark);
            }
            if completions.len() < room.len() {
                return Ok(());
            }
        }
    }

    /// To be called after `progress` by an end that waits for its peer. With nothing of ours in
    /// flight, only this empty write can tell that the peer or its link has gone.
    pub(crate) fn heartbeat(&mut self) -> Result<()> {
        if self.now - self.heard < HEARTBEAT_INTERVAL || !self.lanes[0].is_idle() {
            return Ok(());
        }
        let anywhere = self.peer_at(0);
        self.lanes[0].push(Operation::Write(anywhere), LocalSpan::default());
        self.post(0)
    }

    pub(crate) fn next_arrival(&mut self) -> Result<Option<Arrival>> {
        let mut room = [Completion::default()];
        let [completion] = self.receives.poll(&mut room).map_err(|cause| self.refused(cause))?
        else {
            return Ok(None);
        };
        if completion.failure().is_some() {
            // A send that fails flushes the receives, and only its own completion says why.
            self.collect_sends()?;
        }
        let (lane, slot) = self.accept(completion)?;
        let (len, immediate) = (completion.byte_len(), completion.immediate());
        Ok(Some(Arrival { lane, slot: slot as usize, len, immediate }))
    }

    pub(crate) fn repost(&mut self, lane: usize, slot: usize) -> Result<()> {
        let len = if lane == 0 { self.shape.receive_len } else { 0 };
        let into = self.memory.span(self.shape.slot_offset(slot), len);
        self.lanes[lane].post_receive(slot, into).map_err(|cause| self.refused(cause))
    }

    /// The lane and the mark or slot of a completion that succeeded.
    fn accept(&mut self, completion: &Completion) -> Result<(usize, u64)> {
        if let Some(status) = completion.failure() {
            let (path, queue_pair) = (self.peer.path.clone(), completion.queue_pair());
            return Err(self.fail_or_blame_port(if self.peer.proven {
                Error::Transfer { path, queue_pair, status }
            } else {
                Error::Probe { path, problem: format!("the probe failed: {status}") }
            }));
        }
        self.heard = self.now;
        Ok(split_id(completion.id()))
    }

    fn refused(&mut self, cause: verbs::Error) -> Error {
        self.fail_or_blame_port(self.nic.driver_error(cause))
    }

    /// A port that has gone down is the better explanation, and its event may not have been read.
    fn fail_or_blame_port(&mut self, error: Error) -> Error {
        self.nic.device.health.refresh();
        self.fail(self.nic.fault_since(self.outages).unwrap_or(error))
    }
}

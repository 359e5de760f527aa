//! What every kind of connection is made of: queue pairs, buffers and a first error.
//!
//! A connection's buffer holds the probe's area, then one slot for each posted receive, then
//! whatever its kind of connection needs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_verbs::{self as verbs, Completion, CompletionQueue, LocalSpan, Operation};
use genever_verbs::{QueuePair, RemoteAddress};

use crate::host_buffer::HostBuffer;
use crate::send_queue::{SendQueue, split_id};
use crate::{Error, Nic, Result, probe};

/// How long a waiting end stays silent before it checks that the peer is still there.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a halted queue pair may take to flush its receives.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// The queues and buffers that one kind of connection end needs.
pub struct ConnectionSpec {
    /// The kind's name, of at most 8 bytes. It is sent in the handshake, so changing it breaks the
    /// protocol.
    pub role: &'static str,
    /// Whether it uses `NCCL_IB_QPS_PER_CONNECTION` queue pairs on each port of a merged NIC, rather than
    /// one in all. Such a connection may also move to the port in its peer's subnet.
    pub striped: bool,
    /// Whether it has one more queue pair on each port, connected to itself.
    pub loopback: bool,
    /// Whether it makes atomic adds.
    pub adds: bool,
    /// The depth of each send queue.
    pub send_depth: usize,
    /// The depth of each receive queue. All receives are kept posted.
    pub receive_depth: usize,
    /// The size of a receive's slot. Only the first queue pair may be sent bytes.
    pub receive_len: usize,
    /// The size of the buffer's last part, which belongs to this kind of connection.
    pub own_len: usize,
}

impl ConnectionSpec {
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
pub struct Connection {
    /// The queues to the peer, then the loopback queues if there are any. Declared before
    /// `memory`, which they use, so that they are dropped first.
    pub(crate) queues: Vec<SendQueue>,
    pub(crate) memory: HostBuffer,
    pub(crate) nic: Arc<Nic>,
    /// How many of `queues` lead to the peer.
    pub(crate) peer_queue_count: usize,
    pub(crate) peer: Peer,
    spec: &'static ConnectionSpec,
    /// One for each of the NIC's ports.
    ports: Vec<PortQueues>,
    /// When `progress` last ran.
    now: Instant,
    /// When a successful completion last showed that the peer is alive.
    last_ack: Instant,
    failure: Option<Error>,
}

/// What the queues on one port share.
struct PortQueues {
    nic: Arc<Nic>,
    sends: Arc<CompletionQueue>,
    receives: Arc<CompletionQueue>,
}

/// Where one queue leads.
#[derive(Clone)]
pub(crate) struct FarEnd {
    /// The names of both ports, for messages.
    pub path: Arc<str>,
    /// The index of the port among those of its own NIC.
    pub port: usize,
    /// The start of its connection's buffer.
    pub memory: RemoteAddress,
}

/// What the handshake learns about the other end.
#[derive(Default)]
pub(crate) struct Peer {
    /// By queue. A loopback queue leads to this end.
    pub ends: Vec<FarEnd>,
    /// The smallest of the ports' limits.
    pub max_message: u32,
    /// Whether atomic adds work on the peer's counters, in this host's byte order.
    pub atomics: bool,
    /// Whether the handshake has finished.
    pub is_established: bool,
}

/// A completed receive. Its slot is the caller's until [`Connection::post_receive`].
pub(crate) struct RecvCompletion {
    pub queue: usize,
    pub slot: usize,
    pub len: usize,
    pub immediate: Option<u32>,
}

impl RecvCompletion {
    fn of(completion: &Completion) -> Self {
        let (queue, slot) = split_id(completion.id());
        Self {
            queue,
            slot: slot as usize,
            len: completion.byte_len(),
            immediate: completion.immediate(),
        }
    }
}

impl Connection {
    /// `queue_ports` has an entry for each queue to the peer: the index of its port among `nic`'s.
    pub(crate) fn new(
        nic: &Arc<Nic>,
        spec: &'static ConnectionSpec,
        queue_ports: &[usize],
    ) -> Result<Self> {
        let port_count = queue_ports.iter().max().map_or(0, |last| last + 1);
        let loopbacks = (0..port_count).filter(|_| spec.loopback);
        let all: Vec<_> = queue_ports.iter().copied().chain(loopbacks).collect();
        let open = |(index, nic): (usize, &Arc<Nic>)| {
            let count = all.iter().filter(|&&port| port == index).count().max(1);
            let new_cq = |depth| {
                CompletionQueue::new(&nic.device.context, count * depth)
                    .map_err(|error| nic.queue_error(error))
            };
            let (sends, receives) = (new_cq(spec.send_depth)?, new_cq(spec.receive_depth)?);
            Ok(PortQueues { nic: nic.clone(), sends, receives })
        };
        let ports: Vec<_> =
            nic.ports()[..port_count].iter().enumerate().map(open).collect::<Result<_>>()?;
        let queue = |(index, &port): (usize, &usize)| {
            let PortQueues { nic, sends, receives } = &ports[port];
            let (sends, receives) = ((sends, spec.send_depth), (receives, spec.receive_depth));
            let queue_pair = QueuePair::new(&nic.domain, sends, receives);
            let queue_pair = queue_pair.map_err(|error| nic.queue_error(error))?;
            Ok(SendQueue::new(queue_pair, index, port, spec.send_depth))
        };
        let now = Instant::now();
        Ok(Self {
            queues: all.iter().enumerate().map(queue).collect::<Result<_>>()?,
            memory: HostBuffer::new(nic, spec.memory_len())?,
            nic: nic.clone(),
            peer_queue_count: queue_ports.len(),
            peer: Peer::default(),
            spec,
            ports,
            now,
            last_ack: now,
            failure: None,
        })
    }

    /// The ports that the connection uses.
    pub(crate) fn ports(&self) -> &[Arc<Nic>] {
        &self.nic.ports()[..self.ports.len()]
    }

    /// The address of `offset` in the peer's buffer, whose size the handshake has checked, for a request
    /// on `queue`.
    pub(crate) fn peer_at(&self, queue: usize, offset: usize) -> RemoteAddress {
        let start = self.peer.ends[queue].memory;
        RemoteAddress { address: start.address + offset as u64, ..start }
    }

    /// Bytes of this end's buffer, for a request on `queue`.
    pub(crate) fn own_span(&self, queue: usize, offset: usize, len: usize) -> LocalSpan {
        self.memory.span(self.queues[queue].port, offset, len)
    }

    /// Names both ends of a queue, or this end alone while it has no peer.
    pub(crate) fn path(&self, queue: usize) -> Arc<str> {
        self.peer.ends.get(queue).map_or(&self.nic.label, |end| &end.path).clone()
    }

    /// Returns the connection's first error, if it has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the connection permanently, and returns its first error.
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    pub(crate) fn protocol_error(&mut self, problem: String) -> Error {
        self.fail(Error::Protocol { path: self.path(0), problem })
    }

    /// Posts what has been pushed on a queue.
    pub(crate) fn post(&mut self, queue: usize) -> Result<()> {
        self.queues[queue].post().map_err(|cause| self.driver_failure(cause))
    }

    /// Collects send completions and checks that no device has failed.
    pub(crate) fn progress(&mut self) -> Result<()> {
        self.check()?;
        self.now = Instant::now();
        self.collect_sends()?;
        self.ports.iter().for_each(|port| port.nic.device.health.refresh_if_due(self.now));
        let fault = self.ports.iter().find_map(|port| port.nic.device_fault());
        fault.map_or(Ok(()), |fault| Err(self.fail(fault)))
    }

    fn collect_sends(&mut self) -> Result<()> {
        (0..self.ports.len()).try_for_each(|port| self.collect_sends_of(port))
    }

    fn collect_sends_of(&mut self, port: usize) -> Result<()> {
        let mut room = [Completion::default(); 16];
        loop {
            let completions = self.ports[port].sends.poll(&mut room);
            let completions = completions.map_err(|cause| self.driver_failure(cause))?;
            for completion in completions {
                // The requests before the first that fails have succeeded, signalled or not.
                if completion.failure().is_some_and(|status| !status.is_flushed()) {
                    let (queue, wr_index) = split_id(completion.id());
                    self.queues[queue].complete(wr_index - 1);
                }
                let (queue, wr_index) = self.check_completion(completion)?;
                self.queues[queue].complete(wr_index);
            }
            if completions.len() < room.len() {
                return Ok(());
            }
        }
    }

    /// To be called after `progress` by an end that waits for its peer. With nothing of ours in
    /// flight, only this empty write can tell that the peer or its link has gone.
    pub(crate) fn heartbeat(&mut self) -> Result<()> {
        if self.now - self.last_ack < HEARTBEAT_INTERVAL || !self.queues[0].is_idle() {
            return Ok(());
        }
        let peer_buffer = self.peer_at(0, 0);
        self.queues[0].push(Operation::Write(peer_buffer), LocalSpan::default());
        self.post(0)
    }

    /// Returns the longest time for which any queue has been found waiting for one request, as of `progress`.
    pub(crate) fn silence(&mut self) -> Duration {
        self.queues.iter_mut().map(|queue| queue.silence(self.now)).max().unwrap_or_default()
    }

    /// Stops the queue pairs to the peer, and passes `arrived` the receives that they had completed. A flushed
    /// receive follows those and all writes, so this returns true if each queue pair has shown one.
    pub(crate) fn halt(&mut self, mut arrived: impl FnMut(RecvCompletion)) -> Result<bool> {
        let nic = self.nic.clone();
        for queue in &mut self.queues[..self.peer_queue_count] {
            queue.queue_pair.halt().map_err(|cause| nic.driver_error(cause))?;
        }
        let (start, mut room) = (Instant::now(), [Completion::default(); 16]);
        let mut flushed = vec![false; self.peer_queue_count];
        loop {
            let (is_late, mut is_empty) = (start.elapsed() > FLUSH_TIMEOUT, true);
            for port in &self.ports {
                for completion in
                    port.receives.poll(&mut room).map_err(|it| nic.driver_error(it))?
                {
                    is_empty = false;
                    match completion.failure() {
                        None => arrived(RecvCompletion::of(completion)),
                        Some(_) => flushed[split_id(completion.id()).0] = true,
                    }
                }
            }
            if !flushed.contains(&false) || is_late && is_empty {
                return Ok(!flushed.contains(&false));
            }
            std::thread::yield_now();
        }
    }

    /// Returns the PSN that the first queue pair expects next.
    pub(crate) fn receive_sequence(&self) -> Result<u32> {
        self.queues[0].queue_pair.receive_sequence().map_err(|cause| self.nic.driver_error(cause))
    }

    pub(crate) fn poll_receive(&mut self) -> Result<Option<RecvCompletion>> {
        (0..self.ports.len()).find_map(|port| self.poll_receive_of(port).transpose()).transpose()
    }

    fn poll_receive_of(&mut self, port: usize) -> Result<Option<RecvCompletion>> {
        let mut room = [Completion::default()];
        let completions = self.ports[port].receives.poll(&mut room);
        let [completion] = completions.map_err(|cause| self.driver_failure(cause))? else {
            return Ok(None);
        };
        if completion.failure().is_some() {
            // A send that fails flushes the receives, and only its own completion says why.
            self.collect_sends()?;
        }
        self.check_completion(completion)?;
        Ok(Some(RecvCompletion::of(completion)))
    }

    pub(crate) fn post_receive(&mut self, queue: usize, slot: usize) -> Result<()> {
        let len = if queue == 0 { self.spec.receive_len } else { 0 };
        let into = self.own_span(queue, self.spec.slot_offset(slot), len);
        self.queues[queue].post_receive(slot, into).map_err(|cause| self.driver_failure(cause))
    }

    /// Returns the queue and the request's index or slot if the completion is a success. Otherwise
    /// it fails the connection.
    fn check_completion(&mut self, completion: &Completion) -> Result<(usize, u64)> {
        if let Some(status) = completion.failure() {
            let path = self.path(split_id(completion.id()).0);
            let queue_pair = completion.queue_pair();
            let error = if self.peer.is_established {
                Error::Transfer { path, queue_pair, status }
            } else {
                Error::Probe { path, problem: format!("the probe failed: {status}") }
            };
            // No outage makes a NIC reject a key.
            if status.is_access_violation() {
                return Err(self.fail(error));
            }
            return Err(self.fail_or_blame_port(error));
        }
        self.last_ack = self.now;
        Ok(split_id(completion.id()))
    }

    fn driver_failure(&mut self, cause: verbs::Error) -> Error {
        self.fail_or_blame_port(self.nic.driver_error(cause))
    }

    /// Fails the connection with `error`, behind the outage of a port if that can have caused it.
    pub(crate) fn fail_or_blame_port(&mut self, error: Error) -> Error {
        let outage = self.ports.iter().find_map(|port| port.nic.explain(&error));
        self.fail(outage.unwrap_or(error))
    }
}

//! Taking a connection's queue pairs from RESET to RTS, without waiting for a retry.
//!
//! ECE options are settled on the way. The dialer offers what its NIC has. The listener asks its own NIC
//! for that on the way to RTR, and answers with what the NIC has taken. The dialer then asks for the answer.

use std::time::Instant;

use genever_verbs::{self as verbs, Ece, QueuePair, ReceivePath, SendPolicy};

use crate::address::EndInfo;
use crate::connection::{Connection, ConnectionSpec, FarEnd, Peer};
use crate::packets::Packets;
use crate::retry::Retries;
use crate::route::{Origin, Route};
use crate::{Error, Result};

/// The state changes that a connection's queue pairs have still to make.
pub(crate) struct Transitions {
    /// By queue.
    plans: Vec<Plan>,
    /// The queue whose turn it is, and its next step.
    queue: usize,
    step: Step,
    retries: Retries,
    /// When that step may be tried.
    pub due: Instant,
}

/// What one queue pair is to be connected to.
struct Plan {
    route: Route,
    atomics: bool,
    /// The peer's ECE options, unless this end's NIC has refused them.
    ece: Option<Ece>,
}

#[derive(Clone, Copy)]
enum Step {
    Init,
    ReadyToReceive,
    ReadyToSend,
}

impl Transitions {
    /// Checks that the two ends fit each other, and tells `connection` of its peer. `gid_indices` are
    /// those of its ports.
    pub fn new(
        connection: &mut Connection,
        spec: &ConnectionSpec,
        (local, gid_indices): (&EndInfo, &[u8]),
        peer: &EndInfo,
    ) -> Result<Self> {
        let nic = &connection.nic;
        let (ours, theirs) = (local.queue_pairs.len(), peer.queue_pairs.len());
        if ours != theirs {
            let problem = format!(
                "it uses {ours} queue pairs, but the peer's {} uses {theirs} queue pairs \
                 (the address answers another handshake)",
                peer.ports[0].site.label
            );
            return Err(Error::Incompatible { nic: nic.label.clone(), problem });
        }
        let (mut plans, mut ends) = (Vec::new(), Vec::new());
        for (index, queue) in connection.queues.iter_mut().enumerate() {
            let (far, port, number, ece) = match peer.queue_pairs.get(index) {
                Some(faced) => (peer, faced.port, faced.number, faced.ece),
                None => (local, queue.port, queue.queue_pair.number(), None),
            };
            let (from, to) = (&local.ports[queue.port], &far.ports[port]);
            let origin = Origin { site: from.site.clone(), gid_index: gid_indices[queue.port] };
            let own_port = &nic.ports()[queue.port];
            let mut route = Route::new(own_port, &origin, &to.site, local.traffic_class)?;
            route.path =
                ReceivePath { peer_number: number, peer_sequence: far.sequence, ..route.path };
            route.policy = SendPolicy { sequence: local.sequence, ..route.policy };
            queue.packets = Packets::new(local.sequence, route.path.mtu.bytes().into());
            ends.push(FarEnd { path: route.name.clone(), port, memory: to.memory });
            plans.push(Plan { route, atomics: from.atomics, ece: ece.filter(|_| nic.uses_ece()) });
        }
        let now = Instant::now();
        let retries = Retries::new(nic.settings.retry, now.checked_add(local.patience));
        let ports = || local.ports.iter().chain(&peer.ports);
        let max_message = ports().map(|port| port.max_message).fold(u32::MAX, u32::min);
        connection.peer = Peer {
            ends,
            // With a power of two, only the last piece of a transfer ends in a short packet.
            max_message: 1 << max_message.ilog2(),
            atomics: spec.adds && ports().all(|port| port.atomics),
            is_established: false,
        };
        Ok(Self { plans, queue: 0, step: Step::Init, retries, due: now })
    }

    /// Makes the changes that can be made now. Returns true once all queue pairs are ready.
    pub fn advance(&mut self, connection: &mut Connection) -> Result<bool> {
        while let Some(plan) = self.plans.get_mut(self.queue) {
            if Instant::now() < self.due {
                return Ok(false);
            }
            if let Err(cause) = plan.take(self.step, &mut connection.queues[self.queue].queue_pair)
            {
                let port = &connection.ports()[connection.queues[self.queue].port];
                let Some(due) = self.retries.after_on(port, &plan.route.name, &cause) else {
                    return Err(connection.fail_or_blame_port(plan.failure(self.step, cause)));
                };
                self.due = due;
                return Ok(false);
            }
            self.retries.reset();
            (self.queue, self.step) = match self.step {
                Step::Init => (self.queue, Step::ReadyToReceive),
                Step::ReadyToReceive => (self.queue, Step::ReadyToSend),
                Step::ReadyToSend => (self.queue + 1, Step::Init),
            };
        }
        Ok(true)
    }

    /// Returns the ECE options that a ready queue pair has taken.
    pub fn agreed_ece(&self, connection: &Connection, queue: usize) -> Option<Ece> {
        self.plans[queue].ece.and_then(|_| connection.queues[queue].queue_pair.ece())
    }
}

impl Plan {
    fn take(&mut self, step: Step, queue_pair: &mut QueuePair) -> verbs::Result<()> {
        let Route { path, policy, pkey_index, name, .. } = &self.route;
        match step {
            Step::Init => queue_pair.initialize(path.port, *pkey_index, self.atomics),
            Step::ReadyToReceive => {
                if let Some(Err(error)) = self.ece.map(|ece| queue_pair.set_ece(ece)) {
                    tracing::debug!("{name}: the peer's ECE options are not used: {error}");
                    self.ece = None;
                }
                queue_pair.ready_to_receive(path)
            }
            Step::ReadyToSend => queue_pair.ready_to_send(policy),
        }
    }

    fn failure(&self, step: Step, cause: verbs::Error) -> Error {
        let (step, remedy) = match step {
            Step::Init => ("RESET to INIT", "another NCCL_IB_PKEY, which is an index"),
            Step::ReadyToReceive => ("INIT to RTR", self.route.remedy()),
            Step::ReadyToSend => ("RTR to RTS", "another NCCL_IB_TIMEOUT or NCCL_IB_RETRY_CNT"),
        };
        self.route.failed(step, remedy, cause)
    }
}

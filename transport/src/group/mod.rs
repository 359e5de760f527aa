//! A group of connected ranks: what NCCL calls a collective communicator.

mod connect;
mod link;
mod parting;

use std::sync::{Arc, Once};

pub use link::{Link, StepDown};
pub(crate) use link::{Meter, Peer, Traffic};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::{Engine, Routing};
use crate::error::{Fault, Result};
use crate::memory::Space;
use crate::mlx5::{self, CardChoice};
use crate::queue::{QueueStates, Rings};
use crate::rendezvous::{Handle, Switchboard};
use crate::settings::Settings;
use crate::verbs::{Broker, Port};

/// Who this rank is, for the engine's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    /// Tells the group from the others of this process. Never 0.
    pub group: u32,
    pub rank: usize,
}

/// Ranks that can register windows and create queues together. Clones share one group, which closes
/// when the last clone, window and set of queues is dropped.
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    routing: Arc<Routing>,
    settings: Settings,
    fault: Arc<Fault>,
    sets: Mutex<Vec<Arc<QueueStates>>>,
    parting: parting::Parting,
    has_logged_traffic: Once,
    /// These two come first, so that no connection arrives after the engine has closed the group's.
    switchboard: Mutex<Switchboard>,
    _broker: Option<Broker>,
    card: Option<mlx5::Fabric>,
    steps: Vec<StepDown>,
    attachment: Attachment,
}

/// The engine's knowledge of a group.
struct Attachment {
    engine: Arc<Engine>,
    member: Member,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.engine.remove_group(self.member);
    }
}

impl Group {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.routing.member.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.routing.peers.len()
    }

    /// The link to `peer`, which must be below [`Group::ranks`].
    pub fn link(&self, peer: usize) -> Link {
        self.0.routing.peers[peer].link
    }

    /// The links that this rank uses.
    pub fn links(&self) -> impl Iterator<Item = Link> {
        Link::ALL
            .into_iter()
            .filter(|&link| self.0.routing.peers.iter().any(|peer| peer.link == link))
    }

    /// On `mlx5`, the doorbell and the rings' memory that the probe has proven.
    pub fn card_choice(&self) -> Option<CardChoice> {
        self.card_fabric().map(mlx5::Fabric::choice)
    }

    /// What the group tried before the links that it uses, from the best down.
    pub fn step_downs(&self) -> &[StepDown] {
        &self.0.steps
    }

    /// Where the group's queues live.
    pub fn space(&self) -> &Space {
        self.engine().space()
    }

    /// The settings that the group was connected with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The first fault of any rank's process, or of this rank's engine.
    pub fn check(&self) -> Result<()> {
        self.0.fault.check()?;
        self.engine().check()
    }

    /// Gives every rank every rank's value. `step` names the call in errors, and must be the same on
    /// all ranks. This is for set-up: it goes through the control connections.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        value: T,
    ) -> Result<Vec<T>> {
        self.0.switchboard.lock().all_gather(step, Ok(value), &|| false)
    }

    /// Waits for all ranks, and returns `mine` only if each has a success.
    pub fn agree<T>(&self, step: &str, mine: Result<T>) -> Result<T> {
        let verdict = mine.as_ref().map(|_| ()).map_err(Clone::clone);
        self.0.switchboard.lock().all_gather(step, verdict, &|| false)?;
        mine
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn routing(&self) -> &Routing {
        &self.0.routing
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.routing.member.group
    }

    pub(crate) fn handle(&self, peer: usize) -> &Handle {
        &self.0.routing.peers[peer].handle
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.attachment.engine
    }

    /// The RDMA port, on `verbs` and `mlx5`.
    pub(crate) fn port(&self) -> Option<&Port> {
        let over_verbs = self.0.routing.fabric.as_ref().map(|fabric| &fabric.dialler.port);
        over_verbs.or(self.card_fabric().map(|fabric| &fabric.port))
    }

    /// The ConnectX, on `mlx5`.
    pub(crate) fn card_fabric(&self) -> Option<&mlx5::Fabric> {
        self.0.card.as_ref()
    }

    /// Takes the control connections for several steps.
    pub(crate) fn switchboard(&self) -> MutexGuard<'_, Switchboard> {
        self.0.switchboard.lock()
    }

    /// The flags of a main queue to `peer`, or of a companion queue.
    pub(crate) fn engine_flags(&self, peer: Option<usize>) -> u32 {
        peer.map_or(self.0.routing.peers[self.rank()].loopback(), |peer| self.0.routing.peers[peer])
            .flags
    }

    /// Starts to execute a set of queues.
    pub(crate) fn serve(&self, rings: Rings) -> Result<()> {
        self.0.sets.lock().push(rings.states.clone());
        self.engine().add_queues(self.0.routing.member, rings)
    }

    /// Stops executing a set of queues, once what is posted has completed.
    pub(crate) fn retire(&self, states: &Arc<QueueStates>) {
        self.drain_set(states);
        self.engine().remove_queues(states);
        self.0.sets.lock().retain(|set| !Arc::ptr_eq(set, states));
        self.0.count_executed(states);
    }
}

impl Inner {
    /// Counts what the engine kernel has executed of a set by itself.
    fn count_executed(&self, states: &QueueStates) {
        for queue in states.read().unwrap_or_default() {
            self.routing.meters[Link::Local as usize]
                .add(Traffic { requests: queue.executed, bytes: queue.executed_bytes });
        }
    }

    /// Logs what each link has carried, once: as the group closes, or as the process exits without that.
    fn log_traffic(&self) {
        self.has_logged_traffic.call_once(|| {
            self.sets.lock().iter().for_each(|states| self.count_executed(states));
            for link in Link::ALL {
                let Traffic { requests, bytes } = self.routing.meters[link as usize].read();
                if requests > 0 {
                    tracing::info!(
                        "rank {} carried {requests} work requests and {bytes} bytes over {link}",
                        self.routing.member.rank
                    );
                }
            }
        });
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.log_traffic();
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank(), self.ranks())
    }
}

//! A group of connected ranks: what NCCL calls a collective communicator.

mod link;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use genever_kernels::engine::{FAILED, Queue};
pub use link::Link;
pub(crate) use link::{Meter, Peer, Traffic};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine::Engine;
use crate::error::{Error, Fault, Result};
use crate::memory::Space;
use crate::queue::{QueueStates, Rings};
use crate::rendezvous::{CONNECT, Handle, Listener, Switchboard};
use crate::settings::Settings;

const MAX_RANKS: usize = 65_536;
/// Posted work is given up when it has not moved for this long and its window or queue is closing.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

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
    member: Member,
    peers: Vec<Peer>,
    settings: Settings,
    fault: Arc<Fault>,
    meters: Arc<[Meter; Link::ALL.len()]>,
    sets: Mutex<Vec<Arc<QueueStates>>>,
    registrations: AtomicU32,
    /// Before `attachment`, so that no connection arrives after the engine has closed the group's.
    switchboard: Mutex<Switchboard>,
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
    /// Connects as `rank` to the ranks whose listeners made `handles`, and waits for all of them.
    /// Gives up when `aborted` returns true.
    pub fn connect(
        listener: Listener,
        handles: &[Handle],
        rank: usize,
        space: &Space,
        settings: &Settings,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        static GROUPS: AtomicU32 = AtomicU32::new(0);
        let ranks = handles.len();
        if ranks > MAX_RANKS {
            return Err(Error::Usage(format!(
                "a group has at most {MAX_RANKS} ranks, not {ranks}"
            )));
        }
        if handles.get(rank) != Some(&listener.handle()) {
            return Err(Error::Usage(format!(
                "the handle of rank {rank} of {ranks} is not this listener's"
            )));
        }
        let member = Member { group: GROUPS.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1, rank };
        // A rank whose engine does not start still joins the tree, to tell the others why.
        let attachment =
            Engine::shared(space, settings).map(|engine| Attachment { engine, member });
        let adopt = attachment.as_ref().ok().map(|attachment| attachment.engine.adopter(member));
        let adopt = move |arrival| adopt.iter().next().map_or((), |adopt| adopt(arrival));
        let fault = Arc::new(Fault::default());
        let mut switchboard =
            Switchboard::start(listener, handles, rank, settings.timeout, fault.clone(), adopt)?;

        let survey = attachment
            .and_then(|attachment| Ok((attachment, link::survey(handles, settings, space)?)));
        let introduction =
            survey.as_ref().map(|(_, (introduction, _))| *introduction).map_err(Clone::clone);
        let introductions = switchboard.all_gather(CONNECT, introduction, aborted)?;
        let (attachment, (_, links)) = survey?;
        let peers = link::peers(handles, &links, &introductions, rank, settings, space)?;
        let meters = Arc::<[Meter; Link::ALL.len()]>::default();
        attachment.engine.add_group(member, &peers, settings.tcp_streams, meters.clone());
        let group = Self(Arc::new(Inner {
            member,
            peers,
            settings: settings.clone(),
            fault,
            meters,
            sets: Mutex::default(),
            registrations: AtomicU32::new(0),
            switchboard: Mutex::new(switchboard),
            attachment,
        }));
        let memory = if space.context().is_some() { "GPU" } else { "host" };
        let count =
            |link| format!("{link} to {}", links.iter().filter(|&&its| its == link).count());
        let counts: Vec<_> = group.links().map(count).collect();
        log::info!("rank {rank} of {ranks} connected on {memory} memory: {}", counts.join(", "));
        Ok(group)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.0.member.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.peers.len()
    }

    /// The link to `peer`, which must be below [`Group::ranks`].
    pub fn link(&self, peer: usize) -> Link {
        self.0.peers[peer].link
    }

    /// The links that this rank uses.
    pub fn links(&self) -> impl Iterator<Item = Link> {
        Link::ALL.into_iter().filter(|&link| self.0.peers.iter().any(|peer| peer.link == link))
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

    pub(crate) fn id(&self) -> u32 {
        self.0.member.group
    }

    pub(crate) fn handle(&self, peer: usize) -> &Handle {
        &self.0.peers[peer].handle
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.attachment.engine
    }

    /// The flags of a main queue to `peer`, or of a companion queue.
    pub(crate) fn engine_flags(&self, peer: Option<usize>) -> u32 {
        peer.map_or(self.0.peers[self.rank()].loopback(), |peer| self.0.peers[peer]).flags
    }

    /// Takes the control connections for one registration, and numbers it.
    pub(crate) fn begin_registration(&self) -> (MutexGuard<'_, Switchboard>, u32) {
        let switchboard = self.0.switchboard.lock();
        (switchboard, self.0.registrations.fetch_add(1, Ordering::Relaxed))
    }

    /// Starts to execute a set of queues.
    pub(crate) fn serve(&self, rings: Rings) -> Result<()> {
        self.0.sets.lock().push(rings.states.clone());
        self.engine().add_queues(self.0.member, rings)
    }

    /// Stops executing a set of queues, once what is posted has completed.
    pub(crate) fn retire(&self, states: &Arc<QueueStates>) {
        self.drain_set(states);
        self.engine().remove_queues(states);
        self.0.sets.lock().retain(|set| !Arc::ptr_eq(set, states));
        for queue in states.read().unwrap_or_default() {
            self.0.meters[Link::Local as usize]
                .add(Traffic { requests: queue.executed, bytes: queue.executed_bytes });
        }
    }

    /// Waits for what is posted to the group's queues now. A kernel may end before its last signal
    /// has left, and the peer still needs it.
    pub(crate) fn drain(&self) {
        let sets = self.0.sets.lock().clone();
        sets.iter().for_each(|states| self.drain_set(states));
    }

    fn drain_set(&self, states: &QueueStates) {
        let Ok(mut queues) = states.read() else { return };
        let end = |queue: &Queue| {
            queue.completed
                + u64::from(
                    (u32::from_be(queue.record) as u16).wrapping_sub(queue.completed as u16),
                )
        };
        let ends: Vec<_> = queues.iter().map(end).collect();
        let (mut least_left, mut since) = (u64::MAX, Instant::now());
        while self.check().is_ok() {
            let live = queues.iter().zip(&ends).filter(|(queue, _)| queue.state != FAILED);
            let left = live.map(|(queue, end)| end.saturating_sub(queue.completed)).sum();
            if left == 0 {
                return;
            } else if left < least_left {
                (least_left, since) = (left, Instant::now());
            } else if since.elapsed() > DRAIN_PATIENCE {
                return log::warn!(
                    "rank {} closes a window or a queue with {left} work requests incomplete",
                    self.rank()
                );
            }
            std::thread::sleep(Duration::from_micros(100));
            let Ok(now) = states.read() else { return };
            queues = now;
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        for link in Link::ALL {
            let Traffic { requests, bytes } = self.meters[link as usize].read();
            if requests > 0 {
                log::info!(
                    "rank {} carried {requests} work requests and {bytes} bytes over {link}",
                    self.member.rank
                );
            }
        }
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Group(rank {} of {})", self.rank(), self.ranks())
    }
}

//! The ways to one peer, and sending checked operations along them.

use genever_rdma::TrafficClass;

use super::Mover;
use super::bulk::Bulk;
use super::check::{Checked, Path};
use super::executor::Turn;
use crate::error::Result;
use crate::group::{Member, Peer};
use crate::memory::MemoryKind;
use crate::queue::Operation;
use crate::stream::{Channel, Connection, Stripes};
use crate::verbs::{NicPath, Verb};
use crate::window::{Address, Place};

/// From this length, striping gains more than the round trip that a signal after it must wait.
const STRIPED_BYTES: u64 = 512 << 10;
/// With this much in flight to a peer, waking a bulk lane is faster than queueing behind it.
const BACKLOG_BYTES: u64 = 64 << 10;

/// Everything that leads to one peer. Connections are opened at their first use, and all queues to the
/// peer share them.
#[derive(Debug)]
pub(super) struct Route {
    pub peer: Peer,
    /// The connection on the dispatcher's lane, and how many operations it has been given.
    stream: Option<Channel>,
    submitted: u64,
    bulk: Bulk,
    /// On `tcp`: the payload of all queues' operations that are in flight.
    pub backlog: u64,
    /// One for each traffic class in use.
    nics: Vec<Nic>,
}

#[derive(Debug)]
struct Nic {
    path: NicPath,
    /// The last put into the peer's GPU, if nothing has pushed it there since.
    unpushed: Option<Place>,
    /// The ticket of the last read-back.
    pushed_at: u64,
}

impl Route {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            stream: None,
            submitted: 0,
            bulk: Bulk::default(),
            backlog: 0,
            nics: Vec::new(),
        }
    }

    /// Chooses the TCP connections for an operation. `current` is the path of what its queue has in flight,
    /// and `run` the bytes that the queue has posted since it was idle or had anything short, this
    /// operation's included.
    ///
    /// A long run is striped like one long put. Queues that signal often would wait a round trip for each
    /// signal there, so with a backlog each of them takes one bulk lane's connection instead.
    #[inline(always)]
    pub fn spread(
        &mut self,
        checked: &Checked,
        current: Option<Path>,
        run: u64,
        turn: &Turn,
    ) -> Path {
        match current {
            _ if run >= STRIPED_BYTES && checked.can_be_striped() => Path::Striped,
            Some(path @ (Path::Stream | Path::Bulk(_))) => path,
            _ if self.backlog >= BACKLOG_BYTES && run > 0 => Path::Bulk(self.bulk.deal(turn)),
            _ => Path::Stream,
        }
    }

    /// Starts an operation and returns its ticket on its path, or `None` if it has to wait.
    #[inline(always)]
    pub fn submit(&mut self, checked: Checked, turn: &mut Turn) -> Result<Option<u64>> {
        let operation = || checked.operation.with_remote_key(checked.part.key);
        Ok(match checked.path {
            Path::Memory => execute(&checked, turn.mover).map(|()| Some(turn.mover.ticket()))?,
            // A copy, or all paths would have to keep the operation in memory.
            Path::Nic => self.submit_verb(&{ checked }, turn),
            Path::Stream if !self.nics.is_empty() && !self.has_pushed_puts(turn) => None,
            Path::Stream => {
                let channel = self.stream.get_or_insert_with(|| open_stream(&self.peer, turn));
                if !channel.has_room(self.submitted) {
                    return Ok(None);
                }
                channel.push(operation(), Stripes::ALL, false);
                self.submitted += 1;
                Some(self.submitted)
            }
            Path::Bulk(only) => self.bulk.submit(operation(), Some(only), &self.peer, turn),
            Path::Striped => self.bulk.submit(operation(), None, &self.peer, turn),
        })
    }

    fn nic(&mut self, class: TrafficClass) -> Option<&mut Nic> {
        self.nics.iter_mut().find(|nic| nic.path.class == class)
    }

    fn submit_verb(&mut self, checked: &Checked, turn: &Turn) -> Option<u64> {
        if self.nic(turn.class).is_none() {
            let path = NicPath::open(
                turn.routing.fabric.as_ref()?,
                self.peer.rank,
                self.peer.handle,
                turn.class,
            );
            self.nics.push(Nic { path, unpushed: None, pushed_at: 0 });
        }
        let (nic, verb) = (self.nic(turn.class)?, checked.verb()?);
        let Some(ticket) = nic.path.submit(verb) else {
            // What fills the path may belong to no queue, and then nobody else makes room.
            let _ = nic.path.progress();
            return None;
        };
        match verb {
            Verb::Write { .. } | Verb::WriteInline { .. }
                if checked.part.kind == MemoryKind::Gpu =>
            {
                nic.unpushed = Some(checked.place);
            }
            Verb::Add { .. } => nic.unpushed = None,
            _ => {}
        }
        Some(ticket)
    }

    /// Whether a signal on the stream can follow the puts that the NIC has made. Sees to it if not.
    fn has_pushed_puts(&mut self, turn: &Turn) -> bool {
        let (Member { group, .. }, peer) = (turn.routing.member, self.peer.rank);
        let Some(nic) = self.nic(turn.class) else { return true };
        if let Some(place) = nic.unpushed {
            // A window that is gone needs no pushing.
            if let Some(region) =
                turn.windows.part(group, peer, place, 1).ok().and_then(|part| part.region.as_ref())
            {
                let ticket = nic.path.submit(Verb::ReadBack { from: (region, place.offset) });
                nic.unpushed = nic.unpushed.filter(|_| ticket.is_none());
                nic.pushed_at = ticket.unwrap_or(nic.pushed_at);
            } else {
                nic.unpushed = None;
            }
        }
        // On a failed path the queue waits for the group's end, which the failure brings.
        let (reached, health) = nic.path.progress();
        if let Err(error) = health {
            turn.routing.alert.raise(format!(
                "rank {} cannot reach rank {peer}: {error}",
                turn.routing.member.rank
            ));
        }
        nic.unpushed.is_none() && reached >= nic.pushed_at
    }

    /// The highest ticket of `path` that is complete, and whether the path can complete more.
    pub fn progress(&mut self, path: Path, turn: &Turn) -> (u64, Result<()>) {
        match path {
            Path::Memory => (turn.mover.reached(), Ok(())),
            Path::Nic => self.nic(turn.class).map_or((0, Ok(())), |nic| nic.path.progress()),
            Path::Stream => self.stream.as_ref().map_or((0, Ok(())), |channel| {
                // The fault first: what a channel completed before it broke still counts.
                let health = channel.check();
                (channel.completed(), health)
            }),
            Path::Bulk(only) => self.bulk.progress(Some(only)),
            Path::Striped => self.bulk.progress(None),
        }
    }
}

#[cold]
fn open_stream(peer: &Peer, turn: &mut Turn) -> Channel {
    let (channel, outlet) = Channel::new(turn.core.poller(0), turn.core.poller(0), false);
    turn.opened.extend(Connection::open(turn.routing, peer, turn.class, 0, outlet));
    channel
}

#[inline(always)]
pub(super) fn execute(checked: &Checked, mover: &mut Mover) -> Result<()> {
    let length = checked.operation.length();
    // SAFETY: both ranges are checked and of one kind. `checked` borrows the locked table, and a window
    // is released only under that lock and after the movers have caught up.
    unsafe {
        match (&checked.operation, checked.local, checked.part.locate(checked.place)) {
            (Operation::Put { .. }, Some(local), Some(remote)) => mover.copy(local, remote, length),
            (Operation::Get { .. }, Some(local), Some(remote)) => mover.copy(remote, local, length),
            (Operation::PutInline { bytes, .. }, _, Some(remote)) => {
                let source = Address { at: bytes.as_ptr() as u64, kind: MemoryKind::Host };
                mover.copy(source, remote, length)
            }
            (Operation::Add { addend, .. }, _, Some(remote)) => mover.add(remote, *addend),
            _ => unreachable!("the memory path has its addresses"),
        }
    }
}

//! The ways to one peer, and sending checked operations along them.

use genever_rdma::TrafficClass;

use super::Mover;
use super::check::{Checked, Path};
use super::executor::Turn;
use crate::error::Result;
use crate::group::{Member, Peer};
use crate::memory::MemoryKind;
use crate::queue::Operation;
use crate::stream::{Channel, Connection, Stripes};
use crate::verbs::{NicPath, Verb};
use crate::window::{Address, Place};

/// Everything that leads to one peer. Connections are opened at their first use, and all queues to the
/// peer share them.
#[derive(Debug)]
pub(super) struct Route {
    pub peer: Peer,
    stream: Bundle,
    striped: Bundle,
    /// One for each traffic class in use.
    nics: Vec<Nic>,
}

/// Channels that are all given the same operations.
#[derive(Debug, Default)]
struct Bundle {
    channels: Vec<Channel>,
    submitted: u64,
}

impl Bundle {
    #[cold]
    fn open(&mut self, peer: &Peer, is_striped: bool, turn: &mut Turn) {
        let bulk_lanes = turn.routing.streams.min(turn.core.lanes.len() - 1);
        let (first_lane, count) = if is_striped { (1, bulk_lanes) } else { (0, 1) };
        for index in 0..count {
            let lane = first_lane + index;
            let (channel, outlet) =
                Channel::new(turn.core.poller(lane), turn.core.poller(0), is_striped);
            self.channels.push(channel);
            let stripes = Stripes { index: index as u8, count: count as u8 };
            let opened = Connection::open(turn.routing, peer, turn.class, lane, stripes, outlet);
            turn.opened.extend(opened);
        }
    }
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
        Self { peer, stream: Bundle::default(), striped: Bundle::default(), nics: Vec::new() }
    }

    /// Starts an operation and returns its ticket on its path, or `None` if it has to wait.
    #[inline(always)]
    pub fn submit(&mut self, checked: Checked, turn: &mut Turn) -> Result<Option<u64>> {
        let is_striped = match checked.path {
            Path::Memory => {
                return execute(&checked, turn.mover).map(|()| Some(turn.mover.ticket()));
            }
            // A copy, or all paths would have to keep the operation in memory.
            Path::Nic => return Ok(self.submit_verb(&{ checked }, turn)),
            Path::Stream if !self.nics.is_empty() && !self.has_pushed_puts(turn) => {
                return Ok(None);
            }
            Path::Stream => false,
            Path::Striped => true,
        };
        let bundle = if is_striped { &mut self.striped } else { &mut self.stream };
        if bundle.channels.is_empty() {
            bundle.open(&self.peer, is_striped, turn);
        }
        if !bundle.channels.iter().all(|channel| channel.has_room(bundle.submitted)) {
            return Ok(None);
        }
        let operation = checked.operation.with_remote_key(checked.part.key);
        for channel in &mut bundle.channels {
            channel.push(operation, is_striped);
        }
        bundle.submitted += 1;
        Ok(Some(bundle.submitted))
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
        let channels = match path {
            Path::Memory => return (turn.mover.reached(), Ok(())),
            Path::Nic => {
                return self.nic(turn.class).map_or((0, Ok(())), |nic| nic.path.progress());
            }
            Path::Stream => &self.stream.channels,
            Path::Striped => &self.striped.channels,
        };
        // The faults first: what a channel completed before it broke still counts.
        let health = channels.iter().try_for_each(Channel::check);
        (channels.iter().map(Channel::completed).min().unwrap_or(0), health)
    }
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

//! The ways to one peer, and sending checked operations along them.

use std::sync::Arc;

use genever_gin_abi::mlx5::syndrome;
use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED};

use super::{Core, Mover};
use crate::error::Result;
use crate::group::{Link, Member, Peer};
use crate::memory::MemoryKind;
use crate::queue::{Operation, Refusal};
use crate::stream::{Channel, Connection, Stripes};
use crate::window::{Address, Miss, Place, WindowTable};

/// From this length, striping gains more than the round trip that a signal after it must wait.
const STRIPED_BYTES: u64 = 512 << 10;

/// A way to the peer. Operations keep their order along one path, but not between two, so a queue
/// changes paths only when it has nothing in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// The peer's memory is mapped here.
    Memory,
    /// One connection, on the dispatcher's lane.
    Stream,
    /// One connection on each bulk lane.
    Striped,
}

/// An operation whose keys and ranges are valid.
#[derive(Clone, Copy, Debug)]
pub(super) struct Checked {
    /// With the peer's own key for its memory.
    pub operation: Operation,
    pub path: Path,
    local: Option<Address>,
    remote: Option<Address>,
}

/// Everything that leads to one peer. Connections are opened at their first use.
#[derive(Debug)]
pub(super) struct Route {
    pub member: Member,
    pub peer: Peer,
    streams: usize,
    stream: Bundle,
    striped: Bundle,
}

/// Channels that are all given the same operations.
#[derive(Debug, Default)]
struct Bundle {
    channels: Vec<Arc<Channel>>,
    submitted: u64,
}

impl Route {
    pub fn new(member: Member, peer: Peer, streams: usize) -> Self {
        Self { member, peer, streams, stream: Bundle::default(), striped: Bundle::default() }
    }

    /// Checks `operation` against the windows, and picks its path.
    pub fn check(
        &self,
        windows: &WindowTable,
        mut operation: Operation,
    ) -> Result<Checked, Refusal> {
        let (Member { group, rank }, length) = (self.member, operation.length());
        let (name, is_add) = (operation.name(), matches!(operation, Operation::Add { .. }));
        let refuse = |syndrome, side: &str, Place { key, offset }, miss: Miss| {
            Refusal::new(
                syndrome,
                format_args!(
                    "{name} of {length} bytes at offset {offset} of {side} key {key:#x}: {miss}"
                ),
            )
        };
        let local = operation.local().map(|place| {
            windows
                .own(group, rank, place, length)
                .map_err(|miss| refuse(syndrome::LOCAL_PROTECTION, "local", place, miss))
        });
        let local = local.transpose()?;
        let place = *operation.remote();
        let part = windows.part(group, self.peer.rank, place, length);
        let part = part.map_err(|miss| refuse(syndrome::REMOTE_ACCESS, "remote", place, miss))?;
        if is_add {
            part.aligned(place)
                .map_err(|miss| refuse(syndrome::REMOTE_INVALID_REQUEST, "remote", place, miss))?;
        }
        operation.remote().key = part.key;

        // A kernel cannot reach ordinary host memory, so a copy between the kinds is staged.
        let needed = if is_add { MAPPED | ADDS_DIRECTLY } else { MAPPED };
        let same_kind = |remote: &Address| {
            is_add || local.map_or(MemoryKind::Host, |local| local.kind) == remote.kind
        };
        let remote = part
            .locate(place)
            .filter(|remote| self.peer.flags & needed == needed && same_kind(remote));
        let path = match remote {
            Some(_) => Path::Memory,
            None if self.peer.link == Link::Tcp && self.streams > 1 && length >= STRIPED_BYTES => {
                Path::Striped
            }
            None => Path::Stream,
        };
        Ok(Checked { operation, path, local, remote })
    }

    /// Starts an operation and returns its ticket on its path, or `None` if the path is full.
    ///
    /// # Safety
    /// The window table that checked the operation must still be locked.
    pub unsafe fn submit(
        &mut self,
        checked: &Checked,
        mover: &mut Mover,
        core: &Core,
        opened: &mut Vec<Connection>,
    ) -> Result<Option<u64>> {
        let (bundle, count) = match checked.path {
            // SAFETY: a window is released only under the table's lock and after the movers have caught up.
            Path::Memory => {
                return unsafe { execute(checked, mover) }.map(|()| Some(mover.ticket()));
            }
            Path::Stream => (&mut self.stream, 1),
            Path::Striped => (&mut self.striped, self.streams),
        };
        for index in bundle.channels.len()..count {
            let lane = if checked.path == Path::Striped { index + 1 } else { 0 };
            let channel = Arc::new(Channel::new(core.poller(lane), core.poller(0)));
            bundle.channels.push(channel.clone());
            let stripes = Stripes { index: index as u8, count: count as u8 };
            opened.extend(Connection::open(self.member, &self.peer, lane, stripes, channel));
        }
        if !bundle.channels.iter().all(|channel| channel.has_room(bundle.submitted)) {
            return Ok(None);
        }
        bundle
            .channels
            .iter()
            .for_each(|channel| channel.push(checked.operation, checked.path == Path::Striped));
        bundle.submitted += 1;
        Ok(Some(bundle.submitted))
    }

    /// The highest ticket of `path` that is complete, and whether the path can complete more.
    pub fn progress(&self, path: Path, mover: &Mover) -> (u64, Result<()>) {
        let channels = match path {
            Path::Memory => return (mover.reached(), Ok(())),
            Path::Stream => &self.stream.channels,
            Path::Striped => &self.striped.channels,
        };
        // The faults first: what a channel completed before it broke still counts.
        let health = channels.iter().try_for_each(|channel| channel.fault.check());
        (channels.iter().map(|channel| channel.completed()).min().unwrap_or(0), health)
    }
}

/// # Safety
/// The addresses must stay valid until the mover has caught up.
unsafe fn execute(checked: &Checked, mover: &mut Mover) -> Result<()> {
    let length = checked.operation.length();
    // SAFETY: `check` has resolved both ranges, and chose this path only if they are of one kind.
    unsafe {
        match (&checked.operation, checked.local, checked.remote) {
            (Operation::Put { .. }, Some(local), Some(remote)) => mover.copy(local, remote, length),
            (Operation::Get { .. }, Some(local), Some(remote)) => mover.copy(remote, local, length),
            (Operation::PutInline { bytes, .. }, _, Some(remote)) => mover.copy(
                Address { at: bytes.as_ptr() as u64, kind: MemoryKind::Host },
                remote,
                length,
            ),
            (Operation::Add { addend, .. }, _, Some(remote)) => mover.add(remote, *addend),
            _ => unreachable!("the memory path has its addresses"),
        }
    }
}

//! Checking an operation's keys and ranges, and choosing its path.

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED};
use genever_rdma::{Region, RemoteRegion};

use super::link::{Destination, EngineLink};
use super::nic::Verb;
use crate::memory::{Address, MemoryKind};
use crate::ranks::Member;
use crate::window::{Part, WindowTable};
use crate::wqe::{AccessError, Operation, Place, Side, WqeError, WqeResult};

/// A way to the peer. Operations keep their order along one path, but not between two, so a queue
/// changes paths only when it has nothing in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// The peer's memory is mapped here.
    Memory,
    /// Both ends are registered with RDMA NICs. This is the path between their ports with this index.
    Nic(u8),
    /// All those paths, each with its stripes of the peer's window.
    Nics,
    /// The byte stream that the dispatcher's thread drives.
    Stream,
    /// The TCP connection of one stream thread.
    Bulk(u8),
    /// The connections of all stream threads, each with its stripes of the peer's window.
    Striped,
}

/// An operation whose keys and ranges are valid, for as long as the window table is locked.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    pub operation: Operation,
    /// [`Path::Stream`] here allows any of the connections, and [`Path::Nic`] any of the ports.
    pub path: Path,
    /// The peer's bytes, and its part of their window.
    pub place: Place,
    pub part: &'a Part,
    pub local: Option<Address>,
    /// By port.
    local_regions: Option<&'a [Region]>,
}

impl<'a> Checked<'a> {
    /// Looks up both keys, checks both ranges and an atomic's alignment, and chooses the path.
    #[inline(always)]
    pub fn new(
        operation: Operation,
        windows: &'a WindowTable,
        Member { group, rank }: Member,
        Destination { peer, link }: &Destination,
    ) -> WqeResult<Self> {
        let (length, place) = (operation.length(), operation.remote());
        let is_atomic = operation.is_atomic();
        let name = operation.name();
        let refuse = |side, place, cause| access_error(name, length, side, place, cause);
        let (mut local, mut local_regions) = (None, None);
        if let Some(own) = operation.local() {
            let address = windows.own(group, rank, own, length);
            let address = address.map_err(|miss| refuse(Side::Local, own, miss))?;
            if is_atomic {
                AccessError::check_alignment(address.at, length)
                    .map_err(|miss| refuse(Side::Local, own, miss))?;
            }
            local = Some(address);
            if matches!(link, EngineLink::Verbs(_)) {
                local_regions = windows.regions(group, own);
            }
        }
        let part = windows.part(group, peer.rank, place, length);
        let part = part.map_err(|miss| refuse(Side::Remote, place, miss))?;
        if is_atomic {
            part.aligned(place, length).map_err(|miss| refuse(Side::Remote, place, miss))?;
        }

        let owner_adds = is_atomic && peer.flags & ADDS_DIRECTLY == 0;
        // A kernel cannot reach ordinary host memory, so a copy between the kinds is staged.
        let same_kind = match local {
            Some(local) => local.kind == part.kind,
            None => is_atomic || part.kind == MemoryKind::Host,
        };
        // Most NICs have no masked atomics, and a result is lost with its path. A stream loses nothing.
        let is_verb = !matches!(operation, Operation::Atomic(_));
        let is_mapped = peer.flags & MAPPED != 0 && part.mapped.is_some();
        let path = match link {
            EngineLink::Local if is_mapped && same_kind && !owner_adds => Path::Memory,
            EngineLink::Verbs(_)
                if is_verb
                    && part.region(0).is_some()
                    && local.is_some() == local_regions.is_some()
                    && !owner_adds =>
            {
                Path::Nic(0)
            }
            EngineLink::Local | EngineLink::Tcp | EngineLink::Verbs(_) => Path::Stream,
        };
        Ok(Self { operation, path, place, part, local, local_regions })
    }

    /// Returns the operation with the peer's own key, as a stream carries it.
    #[inline(always)]
    pub fn for_peer(&self) -> Operation {
        self.operation.with_remote_key(self.part.key)
    }

    /// Whether no stripe would end within a word of the memory that the operation writes.
    #[inline(always)]
    pub fn can_be_striped(&self) -> bool {
        match (self.operation, self.local) {
            (Operation::Put { .. }, _) => self.part.base.is_multiple_of(8),
            (Operation::Get { .. }, Some(local)) => local.at % 8 == self.place.offset % 8,
            _ => false,
        }
    }

    /// Whether its memory is registered with the ports that share the traffic too.
    pub fn is_on_all_ports(&self) -> bool {
        self.part.region(1).is_some() && self.local_regions.is_none_or(|all| all.len() > 1)
    }

    /// The operation for the ports with this index, if its memory is registered with them.
    #[inline(always)]
    pub fn verb(&self, port: usize) -> Option<(Verb<'_>, RemoteRegion)> {
        let length = self.operation.length() as usize;
        let own = |local: &Place| Some((self.local_regions?.get(port)?, local.offset));
        let verb = match &self.operation {
            Operation::Put { local, .. } => Verb::Write { from: own(local)?, length },
            Operation::PutInline { bytes, .. } => Verb::WriteInline { bytes: &bytes[..length] },
            Operation::Get { local, .. } => {
                let into_gpu = self.local?.kind == MemoryKind::Gpu;
                Verb::Read { into: own(local)?, length, into_gpu }
            }
            Operation::Add { addend, .. } => Verb::Add { addend: *addend },
            Operation::Atomic(_) => return None,
        };
        Some((verb, self.part.region(port)?))
    }
}

#[cold]
pub(super) fn access_error(
    name: &'static str,
    length: u64,
    side: Side,
    place: Place,
    cause: AccessError,
) -> Box<WqeError> {
    WqeError::Access { name, length: length as u32, side, place, cause }.boxed()
}

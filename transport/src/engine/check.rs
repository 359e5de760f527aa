//! Checking an operation's keys and ranges, and choosing its path.

use genever_gin_abi::mlx5::syndrome;
use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED};
use genever_rdma::Region;

use super::Routing;
use crate::group::{Link, Member, Peer};
use crate::memory::MemoryKind;
use crate::queue::{Operation, Refusal};
use crate::verbs::Verb;
use crate::window::{Address, Miss, Part, Place, WindowTable};

/// A way to the peer. Operations keep their order along one path, but not between two, so a queue
/// changes paths only when it has nothing in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// The peer's memory is mapped here.
    Memory,
    /// Both ends are registered with RDMA NICs.
    Nic,
    /// One connection, on the dispatcher's lane.
    Stream,
    /// The connection of one bulk lane.
    Bulk(u8),
    /// The connections of all bulk lanes, each with its stripes of the peer's window.
    Striped,
}

/// An operation whose keys and ranges are valid, for as long as the window table is locked.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    pub operation: Operation,
    /// `Stream` stands for any connection.
    pub path: Path,
    /// The peer's bytes, and its part of their window.
    pub place: Place,
    pub part: &'a Part,
    pub local: Option<Address>,
    local_region: Option<&'a Region>,
}

impl<'a> Checked<'a> {
    #[inline(always)]
    pub fn new(
        operation: Operation,
        windows: &'a WindowTable,
        routing: &Routing,
        peer: &Peer,
    ) -> Result<Self, Refusal> {
        let (Member { group, rank }, length, place) =
            (routing.member, operation.length(), operation.remote());
        let is_add = matches!(operation, Operation::Add { .. });
        let name = operation.name();
        let refuse =
            |syndrome, side, place, miss| refusal(syndrome, name, length, side, place, miss);
        let (mut local, mut local_region) = (None, None);
        if let Some(own) = operation.local() {
            let address = windows.own(group, rank, own, length);
            local = Some(
                address.map_err(|miss| refuse(syndrome::LOCAL_PROTECTION, "local", own, miss))?,
            );
            if peer.link == Link::Verbs {
                local_region = windows.region(group, own);
            }
        }
        let part = windows.part(group, peer.rank, place, length);
        let part = part.map_err(|miss| refuse(syndrome::REMOTE_ACCESS, "remote", place, miss))?;
        if is_add {
            part.aligned(place)
                .map_err(|miss| refuse(syndrome::REMOTE_INVALID_REQUEST, "remote", place, miss))?;
        }

        let owner_adds = is_add && peer.flags & ADDS_DIRECTLY == 0;
        // A kernel cannot reach ordinary host memory, so a copy between the kinds is staged.
        let same_kind = is_add || local.map_or(MemoryKind::Host, |local| local.kind) == part.kind;
        let path = match peer.link {
            _ if owner_adds => Path::Stream,
            Link::Local if peer.flags & MAPPED != 0 && part.mapped.is_some() && same_kind => {
                Path::Memory
            }
            Link::Verbs if part.region.is_some() && local.is_some() == local_region.is_some() => {
                Path::Nic
            }
            _ => Path::Stream,
        };
        Ok(Self { operation, path, place, part, local, local_region })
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

    /// The operation for the NIC, if its memory is registered.
    pub fn verb(&self) -> Option<Verb<'_>> {
        let (remote, length) =
            ((self.part.region.as_ref()?, self.place.offset), self.operation.length() as usize);
        Some(match &self.operation {
            Operation::Put { local, .. } => {
                Verb::Write { from: (self.local_region?, local.offset), to: remote, length }
            }
            Operation::PutInline { bytes, .. } => {
                Verb::WriteInline { bytes: &bytes[..length], to: remote }
            }
            Operation::Get { local, .. } => {
                let into_gpu = self.local?.kind == MemoryKind::Gpu;
                Verb::Read {
                    into: (self.local_region?, local.offset),
                    from: remote,
                    length,
                    into_gpu,
                }
            }
            Operation::Add { addend, .. } => Verb::Add { to: remote, addend: *addend },
        })
    }
}

#[cold]
fn refusal(syndrome: u8, name: &str, length: u64, side: &str, place: Place, miss: Miss) -> Refusal {
    let Place { key, offset } = place;
    let what = format_args!("{name} of {length} bytes at offset {offset}");
    Refusal::new(syndrome, format_args!("{what} of {side} key {key:#x}: {miss}"))
}

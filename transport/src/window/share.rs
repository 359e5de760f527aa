//! Mapping the parts of a window that other ranks of the host own, each into one range however many segments it has.
//!
//! Each segment is passed as a descriptor. A part may have thousands, and a process may hold few
//! descriptors, so they go in rounds: every rank passes some, all ranks say what they have passed, and
//! each maps and closes what it has received. The more peers a rank has, the shorter its rounds are.
//! The ranks' offers announce the first round.
//! A part in shared host memory is a single segment, whose descriptor is its file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use genever_kernels::engine::{ADDS_DIRECTLY, OTHER_GPU};
use genever_kernels::{DeviceMemory, Segment};
use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

use super::Backing;
use crate::bootstrap::{Setup, descriptors_per_round};
use crate::error::{During, Result};
use crate::memory::Space;
use crate::ranks::Peer;
use crate::runtime::shared_file;
use crate::socket::Handle;

/// A rank with which this one exchanges mappings. Both use the same kind of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MappablePeer {
    pub rank: usize,
    pub handle: Handle,
    /// Whether this GPU may map that rank's segments in host memory.
    pub maps_host_segments: bool,
}

impl MappablePeer {
    /// Describes a peer whose memory the engine maps.
    pub fn for_engine(peer: &Peer) -> Self {
        let maps_host_segments = may_map_host_segments(peer);
        Self { rank: peer.rank, handle: peer.handle, maps_host_segments }
    }
}

/// What a rank tells the others of a part that it has begun to pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Shared {
    segments: usize,
    /// The length of all segments together.
    length: usize,
    /// Where the part starts in the first segment.
    offset: u64,
    has_host_segment: bool,
    first_round: Round,
}

/// The lengths of the segments that a rank has passed in one round.
type Round = Vec<usize>;

/// A peer's part, wholly mapped.
pub(crate) struct Import {
    pub peer: usize,
    /// Where the part starts.
    pub address: u64,
    pub memory: Mapped,
}

/// Owns a mapping of another rank's memory.
#[derive(Debug)]
#[expect(dead_code, reason = "the fields unmap when dropped")]
pub(crate) enum Mapped {
    Gpu(DeviceMemory),
    Host(MmapRaw),
}

/// A peer's part in GPU memory, as far as it is mapped.
struct Range {
    peer: usize,
    /// Where the part starts.
    address: u64,
    memory: DeviceMemory,
    missing_bytes: usize,
}

/// The sharing of one window with `peers`, each of which must list this rank too if it shares its own part.
pub(crate) struct Sharing<'a, 'b> {
    pub setup: &'a mut Setup<'b>,
    pub space: &'a Space,
    pub peers: &'a [MappablePeer],
}

impl Sharing<'_, '_> {
    /// Passes the first segments of this rank's part to the peers, if all can be shared.
    pub fn share(&self, part: &Backing) -> Result<Option<Shared>> {
        // NCCL allocates some signals without the means to share them. Those are staged.
        if !part.segments.iter().all(|segment| segment.is_shareable) {
            return Ok(None);
        }
        let first_round = self.pass(&part.segments)?;
        Ok((!first_round.is_empty()).then(|| Shared {
            segments: part.segments.len(),
            length: part.segments.iter().map(|segment| segment.length).sum(),
            offset: part.own.at - part.segments[0].start,
            has_host_segment: part.has_host_segment(),
            first_round,
        }))
    }

    /// Passes the file that holds this rank's part in host memory.
    pub fn share_file(&self, file: &OwnedFd, length: usize) -> Result<Option<Shared>> {
        if self.peers.is_empty() {
            return Ok(None);
        }
        self.pass_descriptor(0, file.as_fd())?;
        let first_round = vec![length];
        Ok(Some(Shared { segments: 1, length, offset: 0, has_host_segment: true, first_round }))
    }

    /// Passes as many of `segments` as a round holds. Passes none if the driver refuses to export one.
    fn pass(&self, segments: &[Segment]) -> Result<Round> {
        let Some(context) = self.peers.first().and(self.space.context()) else {
            return Ok(Round::new());
        };
        let mut exports = Vec::new();
        for segment in segments.iter().take(descriptors_per_round(self.peers.len())) {
            match context.export(segment.start, 1) {
                Ok(export) => exports.extend(export),
                Err(error) => {
                    tracing::info!("the local peers cannot map a window: {error}");
                    return Ok(Round::new());
                }
            }
        }
        for (index, export) in exports.iter().enumerate() {
            self.pass_descriptor(index, export.descriptor.as_fd())?;
        }
        Ok(exports.iter().map(|export| export.length).collect())
    }

    fn pass_descriptor(&self, index: usize, descriptor: BorrowedFd) -> Result<()> {
        for MappablePeer { rank: peer, handle, .. } in self.peers {
            let passed = self.setup.bootstrap.pass_descriptor(handle, index, descriptor);
            passed.during(format_args!("passing a window to rank {peer}"))?;
        }
        Ok(())
    }

    /// Tells all ranks of this rank's `offer`, goes through the rounds and ends the last. Every rank must
    /// call this. An error is the whole group's.
    pub fn exchange(
        &mut self,
        step: &str,
        offer: Result<Option<Shared>>,
        segments: &[Segment],
    ) -> Result<Vec<Import>> {
        let offers = self.setup.all_gather(step, offer);
        let imports = offers.and_then(|offers| self.import(segments, &offers));
        self.setup.bootstrap.end_round();
        imports
    }

    /// Goes through the rounds, and returns the parts that are wholly mapped. Every rank must call this,
    /// with its own `segments` and what each has said that it shares, and then end the last round.
    pub fn import(&mut self, segments: &[Segment], all: &[Option<Shared>]) -> Result<Vec<Import>> {
        let mut imports = self.map_files(all)?;
        let begin = |peer: &MappablePeer| self.reserve_for(peer, all[peer.rank].as_ref()?);
        let mut ranges: Vec<_> = self.peers.iter().filter_map(begin).collect();
        let first_round = |shared: &Option<Shared>| Some(shared.as_ref()?.first_round.clone());
        let mut rounds: Vec<_> = all.iter().map(|it| first_round(it).unwrap_or_default()).collect();
        // A rank's rounds are all as long as its first, except for the last.
        let count = |shared: &Shared| shared.segments.div_ceil(shared.first_round.len().max(1));
        let per_round = rounds[self.setup.rank].len();
        for round in 1..all.iter().flatten().map(count).max().unwrap_or(0) {
            let mapped = self.map_round(&rounds, &mut ranges);
            self.setup.bootstrap.end_round();
            // A rank that has left out a round passes no more.
            let has_more = !rounds[self.setup.rank].is_empty();
            let rest = segments.get(round * per_round..).filter(|_| has_more).unwrap_or_default();
            let passed = mapped.and_then(|()| self.pass(rest));
            rounds = self.setup.all_gather("passing a window's segments", passed)?;
        }
        self.map_round(&rounds, &mut ranges)?;
        for Range { peer, address, memory, missing_bytes } in ranges {
            if missing_bytes == 0 {
                imports.push(Import { peer, address, memory: Mapped::Gpu(memory) });
            } else {
                log_unmapped(peer, &"its owner could not export every segment");
            }
        }
        Ok(imports)
    }

    /// On host memory, maps the files that the peers have passed.
    fn map_files(&mut self, all: &[Option<Shared>]) -> Result<Vec<Import>> {
        let mut imports = Vec::new();
        for &MappablePeer { rank: peer, .. } in self.peers {
            let (None, Some(shared)) = (self.space.context(), &all[peer]) else { continue };
            match shared_file::map(&self.setup.bootstrap.descriptor(peer, 0)?, shared.length) {
                Ok(map) => {
                    let address = map.as_mut_ptr() as u64;
                    imports.push(Import { peer, address, memory: Mapped::Host(map) });
                }
                Err(error) => log_unmapped(peer, &error),
            }
        }
        Ok(imports)
    }

    fn reserve_for(&self, peer: &MappablePeer, shared: &Shared) -> Option<Range> {
        let context = self.space.context()?;
        if shared.has_host_segment && !peer.maps_host_segments {
            log_unmapped(peer.rank, &"two GPUs cannot both add to host memory");
            return None;
        }
        let memory = DeviceMemory::reserve(context, shared.length);
        let memory = memory.inspect_err(|error| log_unmapped(peer.rank, error)).ok()?;
        let address = memory.address() + shared.offset;
        Some(Range { peer: peer.rank, address, memory, missing_bytes: shared.length })
    }

    /// Maps what each peer has passed in this round, and drops the ranges that the driver refuses.
    fn map_round(&mut self, rounds: &[Round], ranges: &mut Vec<Range>) -> Result<()> {
        'peers: for mut range in std::mem::take(ranges) {
            for (index, &length) in rounds[range.peer].iter().enumerate() {
                let descriptor = self.setup.bootstrap.descriptor(range.peer, index)?;
                if let Err(error) = range.memory.append(descriptor.as_fd(), length) {
                    log_unmapped(range.peer, &error);
                    continue 'peers;
                }
                range.missing_bytes -= length;
            }
            ranges.push(range);
        }
        Ok(())
    }
}

/// The engine kernel adds to whatever it has mapped of a peer that has [`ADDS_DIRECTLY`]. In host memory the
/// adds of two GPUs are not atomic against each other, so host segments are mapped only within one GPU.
pub(super) fn may_map_host_segments(peer: &Peer) -> bool {
    let foreign_adds = ADDS_DIRECTLY | OTHER_GPU;
    peer.is_mapped() && peer.flags & foreign_adds != foreign_adds
}

pub(crate) fn log_unmapped(peer: usize, cause: &dyn std::fmt::Display) {
    tracing::info!("memory of rank {peer} is not mapped, though it is on this host: {cause}");
}

//! Mapping local peers' parts of a window, each into one range however many segments it has.
//!
//! Each segment is passed as a descriptor. A part may have thousands, and a process may hold few
//! descriptors, so they go in rounds: every rank passes some, all ranks say what they have passed, and
//! each maps and closes what it has received. The first round is told in the ranks' offers.

use std::os::fd::AsFd;

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED, OTHER_GPU};
use genever_kernels::{DeviceMemory, Segment};
use serde::{Deserialize, Serialize};

use super::backing::Backing;
use crate::error::{During, Result};
use crate::group::{Group, Link};
use crate::rendezvous::{DESCRIPTORS_PER_ROUND, Purpose, Switchboard};

/// What a rank tells the others of a part that it has begun to pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Shared {
    segments: usize,
    /// Of all segments together.
    length: usize,
    /// Where the part starts in the first.
    offset: u64,
    has_host_segment: bool,
    first_round: Round,
}

/// The lengths of the segments that a rank has passed in one round.
type Round = Vec<usize>;

/// A peer's part, as far as it is mapped.
pub(super) struct Import {
    pub peer: usize,
    /// Where the part starts.
    pub address: u64,
    pub memory: DeviceMemory,
    missing_bytes: usize,
}

impl Group {
    pub(crate) fn local_peers(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(|&peer| peer != self.rank() && self.link(peer) == Link::Local)
    }

    /// The engine kernel adds to whatever it has mapped of a peer that has [`ADDS_DIRECTLY`]. In host
    /// memory the adds of two GPUs are not atomic against each other, so there it must be the peer's GPU.
    pub(super) fn may_map_host_segments(&self, peer: usize) -> bool {
        let (flags, foreign_adds) = (self.engine_flags(Some(peer)), ADDS_DIRECTLY | OTHER_GPU);
        flags & MAPPED != 0 && flags & foreign_adds != foreign_adds
    }

    /// Passes the first segments of this rank's part to its local peers, if all can be shared.
    pub(super) fn share(&self, board: &Switchboard, part: &Backing) -> Result<Option<Shared>> {
        // NCCL allocates some signals without the means to share them. Those are staged.
        if !part.segments.iter().all(|segment| segment.is_shareable) {
            return Ok(None);
        }
        let first_round = self.pass(board, &part.segments)?;
        Ok((!first_round.is_empty()).then(|| Shared {
            segments: part.segments.len(),
            length: part.segments.iter().map(|segment| segment.length).sum(),
            offset: part.own.at - part.segments[0].start,
            has_host_segment: part.has_host_segment(),
            first_round,
        }))
    }

    /// Passes as many of `segments` as a round holds. Passes none if the driver refuses to export one.
    fn pass(&self, board: &Switchboard, segments: &[Segment]) -> Result<Round> {
        let Some(context) = self.local_peers().next().and(self.space().context()) else {
            return Ok(Round::new());
        };
        let mut exports = Vec::new();
        for segment in segments.iter().take(DESCRIPTORS_PER_ROUND) {
            match context.export(segment.start, 1) {
                Ok(export) => exports.extend(export),
                Err(error) => {
                    tracing::info!(
                        "rank {}: its local peers cannot map a window: {error}",
                        self.rank()
                    );
                    return Ok(Round::new());
                }
            }
        }
        for (index, export) in exports.iter().enumerate() {
            for peer in self.local_peers() {
                let handle = self.handle(peer);
                let hello =
                    handle.hello(Purpose::Window, self.rank(), board.descriptor_number(index));
                let passed = handle.pass(hello, export.descriptor.as_fd());
                passed.during(format_args!("passing a window to rank {peer}"))?;
            }
        }
        Ok(exports.iter().map(|export| export.length).collect())
    }

    /// Goes through the rounds, and returns the parts that are wholly mapped. Every rank must call this,
    /// with what each has said that it shares, and then end the last round.
    pub(super) fn import(
        &self,
        board: &mut Switchboard,
        part: &Backing,
        all: &[Option<Shared>],
    ) -> Result<Vec<Import>> {
        let begin = |peer: usize| self.reserve_for(peer, all[peer].as_ref()?);
        let mut imports: Vec<_> = self.local_peers().filter_map(begin).collect();
        let first_round = |shared: &Option<Shared>| Some(shared.as_ref()?.first_round.clone());
        let mut rounds: Vec<_> = all.iter().map(|it| first_round(it).unwrap_or_default()).collect();
        let most = all.iter().flatten().map(|shared| shared.segments).max().unwrap_or(0);
        for next in (DESCRIPTORS_PER_ROUND..most).step_by(DESCRIPTORS_PER_ROUND) {
            let mapped = self.map_round(board, &rounds, &mut imports);
            board.end_round();
            // A rank that has left out a round passes no more.
            let has_more = !rounds[self.rank()].is_empty();
            let rest = part.segments.get(next..).filter(|_| has_more).unwrap_or_default();
            let passed = mapped.and_then(|()| self.pass(board, rest));
            rounds = board.all_gather("passing a window's segments", passed, &|| false)?;
        }
        self.map_round(board, &rounds, &mut imports)?;
        for import in imports.extract_if(.., |import| import.missing_bytes > 0) {
            self.note_staging(import.peer, &"its owner could not export every segment");
        }
        Ok(imports)
    }

    fn reserve_for(&self, peer: usize, shared: &Shared) -> Option<Import> {
        if shared.has_host_segment && !self.may_map_host_segments(peer) {
            self.note_staging(peer, &"two GPUs cannot both add to host memory");
            return None;
        }
        let memory = DeviceMemory::reserve(self.space().context()?, shared.length);
        let memory = memory.inspect_err(|error| self.note_staging(peer, error)).ok()?;
        let address = memory.address() + shared.offset;
        Some(Import { peer, address, memory, missing_bytes: shared.length })
    }

    /// Maps what each peer has passed in this round, and drops the imports that the driver refuses.
    fn map_round(
        &self,
        board: &mut Switchboard,
        rounds: &[Round],
        imports: &mut Vec<Import>,
    ) -> Result<()> {
        'peers: for mut import in std::mem::take(imports) {
            for (index, &length) in rounds[import.peer].iter().enumerate() {
                let descriptor = board.descriptor(import.peer, index)?;
                if let Err(error) = import.memory.append(descriptor.as_fd(), length) {
                    self.note_staging(import.peer, &error);
                    continue 'peers;
                }
                import.missing_bytes -= length;
            }
            imports.push(import);
        }
        Ok(())
    }

    fn note_staging(&self, peer: usize, cause: &dyn std::fmt::Display) {
        tracing::info!(
            "rank {}: a window of rank {peer} is staged through host memory, since it cannot be mapped: {cause}",
            self.rank()
        );
    }
}

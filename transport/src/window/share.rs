//! Mapping local peers' parts of a window, each into one range however many segments it has.
//!
//! Each segment is passed as a descriptor. A part may have thousands, and a process may hold few
//! descriptors, so they go in rounds: every rank passes some, all ranks say what they have passed, and
//! each maps and closes what it has received. The ranks' offers announce the first round.

use std::os::fd::AsFd;

use genever_kernels::engine::{ADDS_DIRECTLY, MAPPED, OTHER_GPU};
use genever_kernels::{DeviceMemory, Segment};
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use super::Backing;
use crate::bootstrap::{Bootstrap, DESCRIPTORS_PER_ROUND};
use crate::error::{During, Result};
use crate::memory::Space;
use crate::ranks::{Peer, Ranks};
use crate::socket::Purpose;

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

/// A peer's part, as far as it is mapped.
pub(crate) struct Import {
    pub peer: usize,
    /// Where the part starts.
    pub address: u64,
    pub memory: DeviceMemory,
    missing_bytes: usize,
}

/// The sharing of one window with the local peers, which holds the bootstrap network for all its rounds.
pub(crate) struct Sharing<'a> {
    pub ranks: &'a Ranks,
    pub space: &'a Space,
    pub bootstrap: MutexGuard<'a, Bootstrap>,
}

impl Sharing<'_> {
    /// Passes the first segments of this rank's part to its local peers, if all can be shared.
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

    /// Passes as many of `segments` as a round holds. Passes none if the driver refuses to export one.
    fn pass(&self, segments: &[Segment]) -> Result<Round> {
        let Some(context) = self.ranks.local_peers().next().and(self.space.context()) else {
            return Ok(Round::new());
        };
        let mut exports = Vec::new();
        for segment in segments.iter().take(DESCRIPTORS_PER_ROUND) {
            match context.export(segment.start, 1) {
                Ok(export) => exports.extend(export),
                Err(error) => {
                    tracing::info!("the local peers cannot map a window: {error}");
                    return Ok(Round::new());
                }
            }
        }
        for (index, export) in exports.iter().enumerate() {
            for Peer { rank: peer, handle, .. } in self.ranks.local_peers() {
                let hello = handle.hello(
                    Purpose::Window,
                    self.ranks.member.rank,
                    self.bootstrap.descriptor_number(index),
                );
                let passed = handle.pass(hello, export.descriptor.as_fd());
                passed.during(format_args!("passing a window to rank {peer}"))?;
            }
        }
        Ok(exports.iter().map(|export| export.length).collect())
    }

    /// Goes through the rounds, and returns the parts that are wholly mapped. Every rank must call this,
    /// with what each has said that it shares, and then end the last round.
    pub fn import(&mut self, part: &Backing, all: &[Option<Shared>]) -> Result<Vec<Import>> {
        let begin = |peer: &Peer| self.reserve_for(peer.rank, all[peer.rank].as_ref()?);
        let mut imports: Vec<_> = self.ranks.local_peers().filter_map(begin).collect();
        let first_round = |shared: &Option<Shared>| Some(shared.as_ref()?.first_round.clone());
        let mut rounds: Vec<_> = all.iter().map(|it| first_round(it).unwrap_or_default()).collect();
        let most = all.iter().flatten().map(|shared| shared.segments).max().unwrap_or(0);
        for next in (DESCRIPTORS_PER_ROUND..most).step_by(DESCRIPTORS_PER_ROUND) {
            let mapped = self.map_round(&rounds, &mut imports);
            self.bootstrap.end_round();
            // A rank that has left out a round passes no more.
            let has_more = !rounds[self.ranks.member.rank].is_empty();
            let rest = part.segments.get(next..).filter(|_| has_more).unwrap_or_default();
            let passed = mapped.and_then(|()| self.pass(rest));
            rounds = self.bootstrap.all_gather("passing a window's segments", passed, &|| false)?;
        }
        self.map_round(&rounds, &mut imports)?;
        for import in imports.extract_if(.., |import| import.missing_bytes > 0) {
            log_staging(import.peer, &"its owner could not export every segment");
        }
        Ok(imports)
    }

    fn reserve_for(&self, peer: usize, shared: &Shared) -> Option<Import> {
        if shared.has_host_segment && !may_map_host_segments(&self.ranks.peers[peer]) {
            log_staging(peer, &"two GPUs cannot both add to host memory");
            return None;
        }
        let memory = DeviceMemory::reserve(self.space.context()?, shared.length);
        let memory = memory.inspect_err(|error| log_staging(peer, error)).ok()?;
        let address = memory.address() + shared.offset;
        Some(Import { peer, address, memory, missing_bytes: shared.length })
    }

    /// Maps what each peer has passed in this round, and drops the imports that the driver refuses.
    fn map_round(&mut self, rounds: &[Round], imports: &mut Vec<Import>) -> Result<()> {
        'peers: for mut import in std::mem::take(imports) {
            for (index, &length) in rounds[import.peer].iter().enumerate() {
                let descriptor = self.bootstrap.descriptor(import.peer, index)?;
                if let Err(error) = import.memory.append(descriptor.as_fd(), length) {
                    log_staging(import.peer, &error);
                    continue 'peers;
                }
                import.missing_bytes -= length;
            }
            imports.push(import);
        }
        Ok(())
    }
}

/// The engine kernel adds to whatever it has mapped of a peer that has [`ADDS_DIRECTLY`]. In host memory the
/// adds of two GPUs are not atomic against each other, so host segments are mapped only within one GPU.
pub(super) fn may_map_host_segments(peer: &Peer) -> bool {
    let foreign_adds = ADDS_DIRECTLY | OTHER_GPU;
    peer.flags & MAPPED != 0 && peer.flags & foreign_adds != foreign_adds
}

fn log_staging(peer: usize, cause: &dyn std::fmt::Display) {
    tracing::info!(
        "a window of rank {peer} is staged through host memory, since it cannot be mapped: {cause}"
    );
}

//! Proving peer access between GPUs with a checked write.
//!
//! A driver may map a peer's memory although the stores never arrive, as behind an IOMMU or a PCIe switch
//! with ACS. So each rank passes its peers a zeroed buffer. Each peer writes a word of its own through its
//! mapping and reads it back, and then the owner looks for it.
//!
//! The words travel by copies on a stream of Genever's. The proof loads and launches no kernel, and makes no
//! call that waits for the application's kernels.

use genever_kernels::Stream;
use zerocopy::IntoBytes;

use super::share::{Import, MappablePeer, Sharing, log_unmapped};
use super::{Backing, Subset};
use crate::bootstrap::Setup;
use crate::error::Result;
use crate::memory::{Buffer, Space};

const STEP: &str = "proving peer access";
const WORD_BYTES: usize = size_of::<u64>();

/// Returns those of `peers` with which access fails in either direction. Every one of the group's `ranks`
/// must call this, and two ranks must both list each other or neither.
pub(super) fn prove(
    setup: &mut Setup,
    space: &Space,
    peers: &[MappablePeer],
    ranks: usize,
) -> Result<Vec<usize>> {
    let rank = setup.rank;
    let (target, imports) = exchange_buffers(setup, space, peers, ranks)?;
    let mut failed = Vec::new();
    for (import, stream) in imports.iter().filter_map(|it| Some((it, space.stream()?))) {
        match write_and_read(stream, rank, import) {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => log_unmapped(import.peer, &error),
        }
        failed.push(import.peer);
    }
    let candidates = || peers.iter().map(|peer| peer.rank);
    let mapped = Subset::new(candidates(), |peer| imports.iter().any(|it| it.peer == peer));
    let mapped = setup.all_gather(STEP, Ok(mapped))?;

    let mut arrived = vec![0_u64; ranks];
    let read = target.map_or(Ok(()), |target| target.read(0, arrived.as_mut_bytes()));
    let writers = candidates().filter(|&peer| mapped[peer].contains(rank));
    failed.extend(writers.filter(|&peer| arrived[peer] != pattern(peer, rank)));
    let failed = Subset::new(candidates(), |peer| failed.contains(&peer));
    let failed = setup.all_gather(STEP, read.map(|()| failed))?;

    let (mut unproven, mut broken) = (Vec::new(), Vec::new());
    for peer in candidates() {
        if failed[rank].contains(peer) || failed[peer].contains(rank) {
            broken.push(peer);
        } else if !mapped[rank].contains(peer) || !mapped[peer].contains(rank) {
            log_unmapped(peer, &"the driver refuses peer access in one direction or both");
            unproven.push(peer);
        }
    }
    if !broken.is_empty() {
        tracing::warn!(
            "rank {rank} does not map the GPU memory of ranks {broken:?}, since a test write between \
             their GPUs did not arrive: check the IOMMU and PCIe ACS, or set NCCL_P2P_DISABLE=1"
        );
    }
    Ok([unproven, broken].concat())
}

/// Returns this rank's buffer, which has a word for each rank, and its mappings of the peers' buffers.
fn exchange_buffers(
    setup: &mut Setup,
    space: &Space,
    peers: &[MappablePeer],
    ranks: usize,
) -> Result<(Option<Buffer>, Vec<Import>)> {
    let mut sharing = Sharing { setup, space, peers };
    let mut target = None;
    let mut offer = || {
        let Some(context) = space.context().filter(|_| !peers.is_empty()) else { return Ok(None) };
        let buffer = target.insert(space.allocate(ranks * WORD_BYTES)?);
        sharing.share(&Backing::on_gpu(context, buffer.address(), buffer.length() as u64)?)
    };
    let offer = offer();
    // The buffer is one segment, so none is left for later rounds.
    let imports = sharing.exchange(STEP, offer, &[])?;
    Ok((target, imports))
}

/// Writes the word of `rank` in a peer's buffer. Returns true if it reads the same afterwards. That read also
/// makes PCIe deliver the write before the owner looks for it.
fn write_and_read(stream: &Stream, rank: usize, import: &Import) -> Result<bool> {
    let (address, word) = (import.address + (rank * WORD_BYTES) as u64, pattern(rank, import.peer));
    let mut found = 0_u64;
    // SAFETY: the mapped buffer has a word for each rank, and only this rank writes this one.
    unsafe {
        stream.upload(address, word.as_bytes())?;
        stream.download(address, found.as_mut_bytes())?;
    }
    Ok(found == word)
}

/// The word that rank `from` writes to rank `to`. It is neither all zeros nor all ones, which a failed PCIe
/// read returns.
fn pattern(from: usize, to: usize) -> u64 {
    0x5aa5_0000_c33c_0000 | (from as u64) << 32 | to as u64
}

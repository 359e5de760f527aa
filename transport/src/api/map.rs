//! Mapping a window among the ranks of each host, for plain loads and stores.

use super::{Group, Window};
use crate::bootstrap::Setup;
use crate::error::{Error, Result};
use crate::memory::MemoryKind;
use crate::ranks::Link;
use crate::window::share::{Import, MappablePeer, Sharing, log_unmapped};
use crate::window::{Backing, Part, StoreMapping, Subset};

const STEP: &str = "mapping a window for stores";

/// Every rank must call this, with the same window.
pub(super) fn map_window(group: &Group, window: &Window) -> Result<()> {
    let (parts, rank, key) = (&*group.0, group.rank(), window.key.value);
    let _entered = parts.span.enter();
    let window_parts = parts_of(group, window);
    let hosts = parts.locations.iter().map(|location| location.host + 1).max();
    if hosts == Some(group.ranks()) {
        return window_parts.map(drop);
    }
    let mut bootstrap = parts.ranks.bootstrap();
    if window_parts.is_ok() && parts.stores.contains(key) {
        return Ok(());
    }
    let mut setup =
        Setup { bootstrap: &mut bootstrap, rank, aborted: &|| false, span: &parts.span };
    let keys = setup.all_gather(STEP, window_parts.as_ref().map(|_| key).map_err(Clone::clone))?;
    let window_parts = window_parts?;
    if let Some(other) = window_parts.iter().zip(keys).position(|(part, key)| part.key != key) {
        return Err(Error::Usage(format!(
            "rank {rank} and rank {other} map different windows: map windows in the same order on all ranks"
        )));
    }

    let grants = parts.access.grants(&mut setup, group.space())?;
    let mut peers: Vec<_> = grants.iter().map(|grant| grant.peer).collect();
    if group.settings().owner_adds {
        peers.drain(..).for_each(|peer| log_unmapped(peer.rank, &"GENEVER_ADDS is owner"));
    }
    let mut mappings = map_parts(&mut setup, group, window, &window_parts, &peers)?;

    // Two ranks keep their mappings only if both have one, so that they choose the same way to each other.
    let candidates = grants.iter().map(|grant| grant.peer.rank);
    let mapped = Subset::new(candidates, |peer| mappings.iter().any(|it| it.peer == peer));
    let mapped = setup.all_gather(STEP, Ok(mapped))?;
    mappings.retain(|mapping| mapped[mapping.peer].contains(rank));
    for peer in peers.iter().filter(|peer| mappings.iter().all(|it| it.peer != peer.rank)) {
        let cause =
            "one of the two ranks cannot share its part of this window, or has GENEVER_ADDS=owner";
        log_unmapped(peer.rank, &cause);
    }
    tracing::info!("rank {rank} has mapped a window of {} other ranks of its host", mappings.len());
    parts.stores.insert(key, mappings);
    // No rank may revoke its part before every table has it.
    setup.agree(STEP, Ok(()))
}

/// Returns every rank's part of `window`.
fn parts_of(group: &Group, window: &Window) -> Result<Vec<Part>> {
    let (member, table) = (group.0.ranks.member, group.0.windows.table.read());
    let part = |rank| table.part(member.group, rank, window.at(0), 0).ok().copied();
    let parts = (0..group.ranks()).map(part).collect::<Option<_>>();
    parts.filter(|_| window.belongs_to(group)).ok_or_else(|| {
        Error::Usage("a window can be mapped only in the group that registered it".to_owned())
    })
}

/// Returns this rank's mappings of the parts of `peers`. Every rank must call this.
fn map_parts(
    setup: &mut Setup,
    group: &Group,
    window: &Window,
    parts: &[Part],
    peers: &[MappablePeer],
) -> Result<Vec<StoreMapping>> {
    let (space, own) = (group.space(), parts[group.rank()]);
    // On `local`, registering has already mapped all GPU memory that can be mapped.
    let is_done = |peer: &&MappablePeer| {
        space.kind() == MemoryKind::Gpu && group.link(peer.rank) == Link::Local
    };
    let others: Vec<_> = peers.iter().filter(|peer| !is_done(peer)).copied().collect();
    let mut sharing = Sharing { setup, space, peers: &others };
    let mut segments = Vec::new();
    let offer = match (space.context(), &window.file) {
        (Some(context), _) if own.kind == MemoryKind::Gpu && !others.is_empty() => {
            Backing::on_gpu(context, own.base, own.length).and_then(|backing| {
                segments.clone_from(&backing.segments);
                sharing.share(&backing)
            })
        }
        (None, Some(file)) => sharing.share_file(file, own.length as usize),
        _ => Ok(None),
    };
    let mut imports = sharing.exchange(STEP, offer, &segments)?;

    let mapping = |peer: &MappablePeer| {
        let part = parts[peer.rank];
        let import = imports.extract_if(.., |import| import.peer == peer.rank).next();
        let (address, memory) = match import {
            Some(Import { address, memory, .. }) => (address, Some(memory)),
            None => (part.mapped?, None),
        };
        let MappablePeer { rank: peer, handle, .. } = *peer;
        Some(StoreMapping { peer, handle, key: part.key, address: Some(address), _memory: memory })
    };
    Ok(peers.iter().filter_map(mapping).collect())
}

//! Registering a window: offering this rank's part to the others, and reaching theirs.

use genever_gin_abi::device;
use genever_kernels::engine::View;
use genever_rdma::MemoryOrdering;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::window::Key;
use super::{Group, Window};
use crate::bootstrap::Setup;
use crate::error::Result;
use crate::memory::{Address, MemoryKind, Plan};
use crate::window::share::{Import, MappablePeer, Shared, Sharing};
use crate::window::{Backing, Entry, NicRegion, Part, RemoteKey, Users, ZeroBasedKey};

/// What a rank tells the others of its part.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Offer {
    key: u32,
    base: u64,
    length: u64,
    on_gpu: bool,
    is_staging: bool,
    /// Set if the part is registered with a NIC.
    rkey: Option<RemoteKey>,
    /// Set if local peers are passed its segments.
    shared: Option<Shared>,
}

impl Offer {
    fn new(key: &Key, backing: &Backing, region: Option<&NicRegion>) -> Self {
        Self {
            key: key.value,
            base: backing.own.at,
            length: backing.length,
            on_gpu: backing.own.kind == MemoryKind::Gpu,
            rkey: region.map(NicRegion::remote_key),
            ..Self::default()
        }
    }
}

/// Registers `length` bytes at `named`, as a window of which the other ranks have empty parts and know nothing.
///
/// # Safety
/// As for [`Group::register_local`].
pub(super) unsafe fn register_local(group: &Group, named: Address, length: u64) -> Result<Window> {
    let _entered = group.0.span.enter();
    let backing = Backing::examine(&group.0.ranks, group.space(), named, length, Users::Anyone)?;
    let key = Key::reserve(group, false)?;
    // SAFETY: the caller vouches for the memory, and the table drops the region with the key.
    let region = unsafe { group.0.backend.register(&backing, MemoryOrdering::Strict)? };
    let mut offers = vec![Offer::default(); group.ranks()];
    offers[group.rank()] = Offer::new(&key, &backing, region.as_ref());
    install(group, key, region, &offers, Vec::new())
}

/// Registers `length` bytes at `named`. Every rank must call this.
///
/// # Safety
/// As for [`Group::register`].
pub(super) unsafe fn register(
    group: &Group,
    users: Users,
    named: Address,
    length: u64,
    ordering: MemoryOrdering,
) -> Result<Window> {
    let _step = genever_telemetry::trace::step(format_args!("registering {length} bytes"));
    let _entered = group.0.span.enter();
    let (ranks, space) = (&group.0.ranks, group.space());
    let backing = Backing::examine(ranks, space, named, length, users);
    let peers: Vec<_> = ranks.mapped_peers().map(MappablePeer::for_engine).collect();
    let (mut bootstrap, rank) = (ranks.bootstrap(), group.rank());
    let mut setup =
        Setup { bootstrap: &mut bootstrap, rank, aborted: &|| false, span: &group.0.span };
    let mut sharing = Sharing { setup: &mut setup, space, peers: &peers };
    let offered = backing.and_then(|backing| {
        let shared = sharing.share(&backing)?;
        let key = Key::reserve(group, shared.is_some())?;
        // SAFETY: the caller vouches for the memory, and the table drops the region with the key.
        let region = unsafe { group.0.backend.register(&backing, ordering)? };
        let is_staging = users == Users::Staging;
        let offer = Offer { is_staging, shared, ..Offer::new(&key, &backing, region.as_ref()) };
        Ok((backing, key, region, offer))
    });
    let offer = offered.as_ref().map(|(.., offer)| offer.clone()).map_err(Clone::clone);
    let offers = sharing.setup.all_gather("registering a window", offer);
    let installed = offers.and_then(|mut offers| {
        let (backing, key, region, _) = offered?;
        let shared: Vec<_> = offers.iter_mut().map(|offer| offer.shared.take()).collect();
        let imports = sharing.import(&backing.segments, &shared);
        Ok(imports.and_then(|imports| install(group, key, region, &offers, imports)))
    });
    bootstrap.end_round();
    drop(bootstrap);
    // Nobody may use the window until every rank's backend knows it.
    group.agree("mapping a window", installed?)
}

/// Describes the window to kernels, and enters it in the table.
fn install(
    group: &Group,
    key: Key,
    region: Option<NicRegion>,
    offers: &[Offer],
    imports: Vec<Import>,
) -> Result<Window> {
    let unmapped = |&Offer { key, base, length, on_gpu, is_staging, rkey, .. }| {
        let kind = if on_gpu { MemoryKind::Gpu } else { MemoryKind::Host };
        Part { key, length, base, mapped: None, kind, rkey, is_staging }
    };
    let mut parts: Vec<_> = offers.iter().map(unmapped).collect();
    parts[group.rank()].mapped = Some(offers[group.rank()].base);
    for import in &imports {
        parts[import.peer].mapped = Some(import.address);
    }

    // WQEs carry a NIC's key if the NIC reads them, and otherwise the table's.
    let for_kernels = |nic: Option<ZeroBasedKey>| nic.map_or(key.value, ZeroBasedKey::for_kernels);
    let local_key = for_kernels(region.as_ref().and_then(NicRegion::zero_based_key));
    let rkey = |part: &Part| U32::new(for_kernels(part.rkey.and_then(RemoteKey::zero_based_key)));
    let keys: Vec<_> = parts.iter().map(rkey).collect();
    let view = |part: &Part| {
        let on_gpu = part.mapped.filter(|_| part.kind == MemoryKind::Gpu);
        View { base: on_gpu.unwrap_or(0), length: part.length }
    };
    let views: Vec<_> = parts.iter().map(view).collect();
    let origins: Vec<_> = parts.iter().map(|part| part.base).collect();
    let mut plan = Plan(size_of::<device::Window>() + keys.as_bytes().len());
    // `Views` in `direct.cuh` expects the views at this offset, and the engine kernel the origins after them.
    let views_at = plan.add(views.as_bytes().len() + origins.as_bytes().len());
    let window = Window {
        key,
        local_key,
        description: group.space().allocate_private(plan.0)?,
        file: None,
        _imports: imports.into_iter().map(|import| import.memory).collect(),
    };
    let header =
        device::Window { rkeys: window.keys_address(), lkey: local_key.into(), reserved: 0 };
    let mut image = [header.as_bytes(), keys.as_bytes()].concat();
    image.resize(views_at, 0);
    image.extend(views.as_bytes());
    image.extend(origins.as_bytes());
    window.description.write(0, &image)?;

    let views = window.description.address() + views_at as u64;
    let entry = Entry { group: group.0.ranks.member.group, parts, views, region };
    group.0.windows.table.write().fill(window.key.value, entry);
    group.0.backend.publish_windows()?;
    Ok(window)
}

//! Registering a window: offering this rank's part to the others, and reaching theirs.

use genever_gin_abi::device;
use genever_kernels::engine::View;
use genever_rdma::{MemoryOrdering, Region, RegisterOptions, RemoteRegion};
use serde::{Deserialize, Serialize};
use zerocopy::big_endian::U32;
use zerocopy::{IntoBytes, transmute};

use super::backing::{Backing, Users};
use super::share::{Import, Shared};
use super::{Address, Entry, Key, Part, Window};
use crate::error::Result;
use crate::group::Group;
use crate::memory::{MemoryKind, Plan};
use crate::rendezvous::Switchboard;

/// What a rank tells the others of its part.
#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    key: u32,
    base: u64,
    length: u64,
    on_gpu: bool,
    region: Option<[u8; size_of::<RemoteRegion>()]>,
    /// If local peers are passed its segments.
    shared: Option<Shared>,
}

impl Group {
    /// Registers `length` bytes at `address`. Every rank must call this; lengths may differ.
    /// Virtual (VMM) memory may have any number of segments, in GPU or host memory.
    ///
    /// # Safety
    /// The memory must be of the given kind, writable, and stay so until the window is dropped.
    /// Peers may change it at any time.
    pub unsafe fn register(&self, address: u64, length: u64, kind: MemoryKind) -> Result<Window> {
        // SAFETY: passed on to the caller.
        unsafe { self.register_with(address, length, kind, false) }
    }

    /// As [`Group::register`]. With `strict`, a NIC may not reorder its writes to the window, which
    /// makes signals in it faster and puts slower.
    ///
    /// # Safety
    /// As for [`Group::register`].
    pub unsafe fn register_with(
        &self,
        address: u64,
        length: u64,
        kind: MemoryKind,
        strict: bool,
    ) -> Result<Window> {
        let named = Address { at: address, kind };
        // SAFETY: passed on to the caller.
        unsafe { self.register_for(Users::Anyone, named, length, strict) }
    }

    /// As [`Group::register_with`], for a window that only kernels post to. Their GPU then serves its
    /// segments in host memory too, if that saves staging them.
    ///
    /// # Safety
    /// As for [`Group::register`], and the GPU must have access to any VMM memory.
    pub unsafe fn register_for_kernels(
        &self,
        address: u64,
        length: u64,
        kind: MemoryKind,
        strict: bool,
    ) -> Result<Window> {
        let named = Address { at: address, kind };
        // SAFETY: passed on to the caller.
        unsafe { self.register_for(Users::Kernels, named, length, strict) }
    }

    /// # Safety
    /// As for [`Group::register`].
    unsafe fn register_for(
        &self,
        users: Users,
        named: Address,
        length: u64,
        strict: bool,
    ) -> Result<Window> {
        let _step = genever_telemetry::trace::step(format_args!("registering {length} bytes"));
        let backing = self.examine(named, length, users);
        let ordering = if strict { MemoryOrdering::Strict } else { MemoryOrdering::Relaxed };
        if let Some(fabric) = self.card_fabric() {
            // SAFETY: passed on to the caller.
            return unsafe { self.register_on_card(fabric, backing, ordering) };
        }
        let mut switchboard = self.switchboard();
        let offered = backing.and_then(|backing| {
            let (key, mut offer) = self.offer(&switchboard, &backing)?;
            // SAFETY: the caller vouches for the memory, and the engine drops the region with the key.
            let region = unsafe { self.register_with_nic(backing.own, length as usize, ordering)? };
            offer.region = region.as_ref().map(|region| transmute!(region.remote()));
            Ok((backing, key, region, offer))
        });
        let offer = offered.as_ref().map(|(.., offer)| offer.clone()).map_err(Clone::clone);
        let offers = switchboard.all_gather("registering a window", offer, &|| false);
        let mapped = offers.and_then(|mut offers| {
            let (backing, key, region, _) = offered?;
            let shared: Vec<_> = offers.iter_mut().map(|offer| offer.shared.take()).collect();
            let imports = self.import(&mut switchboard, &backing, &shared);
            Ok(imports.and_then(|imports| self.install(key, region, &offers, imports)))
        });
        switchboard.end_round();
        drop(switchboard);
        // Nobody may use the window until every rank's engine knows it.
        self.agree("mapping a window", mapped?)
    }

    /// # Safety
    /// The memory must outlive the region.
    unsafe fn register_with_nic(
        &self,
        own: Address,
        length: usize,
        ordering: MemoryOrdering,
    ) -> Result<Option<Region>> {
        let Some(port) = self.port() else { return Ok(None) };
        // SAFETY: passed on to the caller.
        Ok(unsafe {
            match self.space().context().filter(|_| own.kind == MemoryKind::Gpu) {
                Some(context) => port.register_gpu(context, own.at, length, ordering),
                None => Some(port.nic.register(
                    own.at,
                    length,
                    RegisterOptions { ordering, dma_buf: None },
                )?),
            }
        })
    }

    pub(super) fn reserve_key(&self, is_exported: bool) -> Result<Key> {
        Ok(Key { value: self.engine().reserve_window()?, group: self.clone(), is_exported })
    }

    /// Begins to pass this rank's memory to the local peers, if it can be shared.
    fn offer(&self, switchboard: &Switchboard, backing: &Backing) -> Result<(Key, Offer)> {
        let shared = self.share(switchboard, backing)?;
        let key = self.reserve_key(shared.is_some())?;
        let Backing { own, length, .. } = *backing;
        let on_gpu = own.kind == MemoryKind::Gpu;
        let offer = Offer { key: key.value, base: own.at, length, on_gpu, region: None, shared };
        Ok((key, offer))
    }

    /// Gives the window to the engine.
    fn install(
        &self,
        key: Key,
        region: Option<Region>,
        offers: &[Offer],
        imports: Vec<Import>,
    ) -> Result<Window> {
        let unmapped = |&Offer { key, base, length, on_gpu, region, .. }| {
            let kind = if on_gpu { MemoryKind::Gpu } else { MemoryKind::Host };
            Part {
                key,
                length,
                base,
                mapped: None,
                kind,
                region: region.map(|bytes| transmute!(bytes)),
            }
        };
        let mut parts: Vec<_> = offers.iter().map(unmapped).collect();
        parts[self.rank()].mapped = Some(offers[self.rank()].base);
        for import in &imports {
            parts[import.peer].mapped = Some(import.address);
        }

        let view = |part: &Part| {
            let on_gpu = part.mapped.filter(|_| part.kind == MemoryKind::Gpu);
            View { base: on_gpu.unwrap_or(0), length: part.length }
        };
        let views: Vec<_> = parts.iter().map(view).collect();
        let keys = vec![U32::new(key.value); parts.len()];
        let mut plan = Plan(size_of::<device::Window>() + keys.as_bytes().len());
        // `Views` of `direct.cuh` counts on this place.
        let views_at = plan.add(views.as_bytes().len());
        let window = Window {
            key,
            description: self.space().allocate_private(plan.0)?,
            _imports: imports.into_iter().map(|import| import.memory).collect(),
            registration: None,
        };
        let header =
            device::Window { rkeys: window.keys_address(), lkey: window.key().into(), reserved: 0 };
        let mut image = [header.as_bytes(), keys.as_bytes()].concat();
        image.resize(views_at, 0);
        image.extend(views.as_bytes());
        window.description.write(0, &image)?;
        let entry = Entry {
            group: self.id(),
            parts,
            views: window.description.address() + views_at as u64,
            region,
        };
        self.engine().fill_window(window.key(), entry)?;
        Ok(window)
    }
}

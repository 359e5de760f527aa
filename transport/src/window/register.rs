//! Registering a window: offering this rank's part to the others, and reaching theirs.

use std::os::fd::AsFd;

use genever_gin_abi::device;
use genever_kernels::engine::View;
use genever_kernels::{DeviceMemory, Export};
use genever_rdma::{MemoryOrdering, Region, RegisterOptions, RemoteRegion};
use serde::{Deserialize, Serialize};
use zerocopy::big_endian::U32;
use zerocopy::{IntoBytes, transmute};

use super::{Address, Entry, Key, Part, Window};
use crate::error::{During, Error, Result};
use crate::group::{Group, Link};
use crate::memory::{MemoryKind, Plan};
use crate::rendezvous::{Purpose, Switchboard};

/// What a rank tells the others of its part.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Offer {
    key: u32,
    base: u64,
    length: u64,
    on_gpu: bool,
    region: Option<[u8; size_of::<RemoteRegion>()]>,
    /// If local peers were passed a descriptor: its allocation's length, and the part's offset in it.
    export: Option<(usize, u64)>,
}

impl Group {
    /// Registers `length` bytes at `address`. Every rank must call this; lengths may differ.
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
        let _step = genever_telemetry::trace::step(format_args!("registering {length} bytes"));
        let own = Address { at: address, kind };
        let ordering = if strict { MemoryOrdering::Strict } else { MemoryOrdering::Relaxed };
        if let Some(fabric) = self.card_fabric() {
            // SAFETY: passed on to the caller.
            return unsafe { self.register_on_card(fabric, own, length, ordering) };
        }
        let (mut switchboard, number) = self.begin_registration();
        let offered = self.offer(own, length, number).and_then(|(key, mut offer)| {
            // SAFETY: the caller vouches for the memory, and the engine drops the region with the key.
            let region = unsafe { self.register_with_nic(own, length as usize, ordering)? };
            offer.region = region.as_ref().map(|region| transmute!(region.remote()));
            Ok((key, region, offer))
        });
        let offer = offered.as_ref().map(|(_, _, offer)| *offer).map_err(Clone::clone);
        let offers = switchboard.all_gather("registering a window", offer, &|| false);
        let mapped = offers.and_then(|offers| {
            let (key, region, _) = offered?;
            Ok(self.map(&mut switchboard, key, region, &offers, number))
        });
        switchboard.end_registration(number);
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

    pub(crate) fn local_peers(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(|&peer| peer != self.rank() && self.link(peer) == Link::Local)
    }

    /// Checks this rank's memory, and passes it to the local peers if it can be shared.
    pub(super) fn offer(&self, own: Address, length: u64, number: u32) -> Result<(Key, Offer)> {
        let address = own.at;
        if address == 0 || length == 0 || address.checked_add(length).is_none() {
            return Err(Error::Usage(format!("{length} bytes at {address:#x} cannot be a window")));
        }
        let mut export = None;
        if own.kind == MemoryKind::Gpu {
            let context = self.space().context().ok_or_else(|| {
                Error::Usage(
                    "GPU memory cannot be registered: this communicator works on host memory"
                        .to_owned(),
                )
            })?;
            if !context.is_virtual_memory(address)
                || !context.is_virtual_memory(address + length - 1)
            {
                return Err(Error::Usage(format!(
                    "the {length} bytes at {address:#x} are not virtual GPU memory: \
                     allocate windows with ncclMemAlloc or cuMemCreate, not cudaMalloc"
                )));
            }
            // NCCL allocates some signals without the means to share them. Those are staged.
            export = self
                .local_peers()
                .next()
                .and_then(|_| context.export(address, length).ok().flatten());
        }
        if let Some(Export { descriptor, .. }) = &export {
            for peer in self.local_peers() {
                let handle = self.handle(peer);
                let passed = handle
                    .pass(handle.hello(Purpose::Window, self.rank(), number), descriptor.as_fd());
                passed.during(format_args!("passing a window to rank {peer}"))?;
            }
        }
        let key = Key {
            value: self.engine().reserve_window()?,
            group: self.clone(),
            is_exported: export.is_some(),
        };
        let export = export.map(|export| (export.length, export.offset));
        let on_gpu = own.kind == MemoryKind::Gpu;
        let offer = Offer { key: key.value, base: address, length, on_gpu, region: None, export };
        Ok((key, offer))
    }

    /// Maps what local peers have passed, and gives the window to the engine.
    fn map(
        &self,
        switchboard: &mut Switchboard,
        key: Key,
        region: Option<Region>,
        offers: &[Offer],
        number: u32,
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
        let mut imports = Vec::new();
        for peer in self.local_peers() {
            let Some((whole, offset)) = offers[peer].export else { continue };
            let descriptor = switchboard.descriptor(peer, number)?;
            let Some(context) = self.space().context() else { continue };
            match DeviceMemory::import(context, descriptor.as_fd(), whole) {
                Ok(memory) => {
                    parts[peer].mapped = Some(memory.address() + offset);
                    imports.push(memory);
                }
                Err(error) => log::info!(
                    "rank {}: a window of rank {peer} is staged through host memory, since it cannot be mapped: {error}",
                    self.rank()
                ),
            }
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
            _imports: imports,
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

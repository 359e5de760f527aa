//! Windows: memory that every rank of a group registers together, and that peers may then access.

mod table;

use std::os::fd::AsFd;

use genever_gin_abi::device;
use genever_kernels::engine::View;
use genever_kernels::{DeviceMemory, Export};
use serde::{Deserialize, Serialize};
pub(crate) use table::{Address, Entry, Miss, Part, WindowTable};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use crate::error::{During, Error, Result};
use crate::group::{Group, Link};
use crate::memory::{Buffer, MemoryKind, Plan};
use crate::rendezvous::{Purpose, Switchboard};

/// A byte of a window, on whichever rank an operation names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub(crate) key: u32,
    pub(crate) offset: u64,
}

impl Place {
    /// The place `bytes` further on. One that overflows lies in no window.
    pub(crate) fn after(self, bytes: u64) -> Self {
        Self { offset: self.offset.saturating_add(bytes), ..self }
    }
}

/// Registered memory. Dropping it waits briefly for what is still posted, then ends all access.
#[derive(Debug)]
pub struct Window {
    /// First, so that the engine has forgotten the rest before it is freed.
    key: Key,
    /// A [`device::Window`] with its keys, then the engine kernel's views.
    description: Buffer,
    _imports: Vec<DeviceMemory>,
}

/// A slot of the engine's table.
#[derive(Debug)]
struct Key {
    value: u32,
    group: Group,
}

impl Drop for Key {
    fn drop(&mut self) {
        self.group.drain();
        self.group.engine().release_window(self.value);
    }
}

/// What a rank tells the others of its part.
#[derive(Serialize, Deserialize)]
struct Offer {
    key: u32,
    base: u64,
    length: u64,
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
        let (mut switchboard, number) = self.begin_registration();
        let own = Address { at: address, kind };
        let (key, offer) = match self.offer(own, length, number) {
            Ok((key, offer)) => (Some(key), Ok(offer)),
            Err(error) => (None, Err(error)),
        };
        let offers = switchboard.all_gather("registering a window", offer, &|| false)?;
        let key = key.ok_or_else(|| Error::Internal("a failed registration went on".to_owned()))?;
        let window = self.map(&mut switchboard, key, own, &offers, number);
        drop(switchboard);
        // Nobody may use the window until every rank's engine knows it.
        self.agree("mapping a window", window)
    }

    fn local_peers(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(|&peer| peer != self.rank() && self.link(peer) == Link::Local)
    }

    /// Checks this rank's memory, and passes it to the local peers if it can be shared.
    fn offer(&self, own: Address, length: u64, number: u32) -> Result<(Key, Offer)> {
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
        let key = Key { value: self.engine().reserve_window()?, group: self.clone() };
        let export = export.map(|export| (export.length, export.offset));
        let offer = Offer { key: key.value, base: address, length, export };
        Ok((key, offer))
    }

    /// Maps what local peers have passed, and gives the window to the engine.
    fn map(
        &self,
        switchboard: &mut Switchboard,
        key: Key,
        own: Address,
        offers: &[Offer],
        number: u32,
    ) -> Result<Window> {
        let unmapped = |&Offer { key, base, length, .. }| Part { key, length, base, mapped: None };
        let mut parts: Vec<_> = offers.iter().map(unmapped).collect();
        parts[self.rank()].mapped = Some(own);
        let mut imports = Vec::new();
        for peer in self.local_peers() {
            let Some((whole, offset)) = offers[peer].export else { continue };
            let descriptor = switchboard.descriptor(peer, number)?;
            let Some(context) = self.space().context() else { continue };
            match DeviceMemory::import(context, descriptor.as_fd(), whole) {
                Ok(memory) => {
                    parts[peer].mapped =
                        Some(Address { at: memory.address() + offset, kind: MemoryKind::Gpu });
                    imports.push(memory);
                }
                Err(error) => log::info!(
                    "rank {}: a window of rank {peer} is staged through host memory, since it cannot be mapped: {error}",
                    self.rank()
                ),
            }
        }

        let view = |part: &Part| {
            let on_gpu = part.mapped.filter(|address| address.kind == MemoryKind::Gpu);
            View { base: on_gpu.map_or(0, |address| address.at), length: part.length }
        };
        let views: Vec<_> = parts.iter().map(view).collect();
        let keys = vec![U32::new(key.value); parts.len()];
        let mut plan = Plan(size_of::<device::Window>() + keys.as_bytes().len());
        let views_at = plan.add(views.as_bytes().len());
        let window =
            Window { key, description: self.space().allocate_private(plan.0)?, _imports: imports };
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
        };
        self.engine().fill_window(window.key(), entry)?;
        Ok(window)
    }
}

impl Window {
    /// The byte at `offset`.
    pub fn at(&self, offset: u64) -> Place {
        Place { key: self.key(), offset }
    }

    /// The address of NCCL's window structure, which kernels receive.
    pub fn device_handle(&self) -> u64 {
        self.description.address()
    }

    pub(crate) fn key(&self) -> u32 {
        self.key.value
    }

    /// Points to the window's key for each rank.
    pub(crate) fn keys_address(&self) -> u64 {
        self.description.address() + size_of::<device::Window>() as u64
    }
}

//! A registered window, and what ends its registration.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use genever_gin_abi::device;

use super::{Group, teardown};
use crate::error::Result;
use crate::memory::Buffer;
use crate::socket::Purpose;
use crate::window::share::Mapped;
use crate::wqe::Place;

/// Registered memory. Dropping it waits briefly for what is still posted, then ends all access.
#[derive(Debug)]
pub struct Window {
    /// Dropped first, so that the backend has forgotten the rest before it is freed.
    pub(super) key: Key,
    /// The key by which kernels name this rank's part.
    pub(super) local_key: u32,
    /// A [`device::Window`], then the key for each rank, then where each rank's part is mapped, and then where
    /// each lies in its owner's process.
    pub(super) description: Buffer,
    /// The file behind this rank's part, if that is host memory which other ranks can map.
    pub(super) file: Option<OwnedFd>,
    /// The peers' parts that the engine has mapped.
    pub(super) _imports: Vec<Mapped>,
}

/// Owns a slot of the window table.
#[derive(Debug)]
pub(super) struct Key {
    pub value: u32,
    group: Group,
    /// Whether the engines of local peers were passed the memory.
    is_exported: bool,
}

impl Key {
    pub fn reserve(group: &Group, is_exported: bool) -> Result<Self> {
        let value = group.0.windows.table.write().reserve()?;
        Ok(Self { value, group: group.clone(), is_exported })
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        let parts = &self.group.0;
        let _entered = parts.span.enter();
        teardown::drain_all(&self.group);
        // Mappings for stores are mutual, so these are also the ranks that have mapped this part.
        let mappings = parts.stores.remove(self.value);
        let storers = mappings.iter().map(|mapping| (Purpose::RevokeStores, mapping.handle));
        let engines = parts.ranks.mapped_peers().filter(|_| self.is_exported);
        let notices = engines.map(|peer| (Purpose::Revoke, peer.handle)).chain(storers);
        teardown::revoke(&self.group, self.value, notices);
        let entry = parts.windows.table.write().release(self.value);
        // The NIC loses access only now that the table is unlocked, so that other groups do not wait for it.
        drop(entry);
        parts.backend.quiesce_windows();
    }
}

impl Window {
    /// The byte at `offset`.
    pub fn at(&self, offset: u64) -> Place {
        Place { key: self.key.value, offset }
    }

    /// The lkey, and the rkey toward every rank, by which the WQEs of [`RawQueues`](super::RawQueues) name it.
    pub fn key(&self) -> u32 {
        self.key.value
    }

    /// Returns the address by which the WQEs of [`RawQueues`](super::RawQueues) name the first byte of `rank`'s
    /// part, if it has one. It is the address that the rank has registered.
    pub fn origin(&self, rank: usize) -> Option<u64> {
        let parts = &self.key.group.0;
        parts.windows.table.read().origin(parts.ranks.member.group, rank, self.key.value).ok()
    }

    /// The address of NCCL's window structure, which kernels receive.
    pub fn device_handle(&self) -> u64 {
        self.description.address()
    }

    pub(super) fn belongs_to(&self, group: &Group) -> bool {
        Arc::ptr_eq(&self.key.group.0, &group.0)
    }

    /// The address of the array that holds the window's key for each rank.
    pub(super) fn keys_address(&self) -> u64 {
        self.description.address() + size_of::<device::Window>() as u64
    }
}

/// A window with its memory.
#[derive(Debug)]
pub struct OwnedWindow {
    /// Dropped first, so that peers lose access before the memory is freed.
    pub(super) window: Window,
    pub(super) memory: Buffer,
}

impl OwnedWindow {
    /// The registration.
    pub fn window(&self) -> &Window {
        &self.window
    }

    /// This rank's part.
    pub fn memory(&self) -> &Buffer {
        &self.memory
    }
}

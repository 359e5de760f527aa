//! A registered window, and what ends its registration.

use genever_gin_abi::device;
use genever_kernels::DeviceMemory;

use super::{Group, teardown};
use crate::error::Result;
use crate::memory::Buffer;
use crate::wqe::Place;

/// Registered memory. Dropping it waits briefly for what is still posted, then ends all access.
#[derive(Debug)]
pub struct Window {
    /// Dropped first, so that the backend has forgotten the rest before it is freed.
    pub(super) key: Key,
    /// The key by which kernels name this rank's part.
    pub(super) local_key: u32,
    /// A [`device::Window`], then the key for each rank, then where each rank's part is mapped.
    pub(super) description: Buffer,
    pub(super) _imports: Vec<DeviceMemory>,
}

/// Owns a slot of the window table.
#[derive(Debug)]
pub(super) struct Key {
    pub value: u32,
    group: Group,
    /// Whether local peers were passed the memory.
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
        if self.is_exported {
            let peers = parts.ranks.local_peers().map(|peer| &peer.handle);
            parts.teardown.revoker.revoke(self.group.rank(), self.value, peers);
        }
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

    /// The address of NCCL's window structure, which kernels receive.
    pub fn device_handle(&self) -> u64 {
        self.description.address()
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

//! Windows: memory that every rank of a group registers together, and that peers may then access.

mod backing;
mod on_card;
mod register;
mod share;
mod table;

use genever_gin_abi::device;
use genever_kernels::DeviceMemory;
pub(crate) use table::{Address, Entry, Miss, Part, WindowTable};

use crate::group::Group;
use crate::memory::Buffer;
use crate::mlx5::Registration;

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
    /// On `mlx5`.
    registration: Option<Registration>,
}

/// A slot of the engine's table.
#[derive(Debug)]
struct Key {
    value: u32,
    group: Group,
    /// Whether local peers were passed the memory.
    is_exported: bool,
}

impl Drop for Key {
    fn drop(&mut self) {
        self.group.drain();
        if self.is_exported {
            self.group.recall(self.value);
        }
        self.group.engine().release_window(self.value);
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

    /// The key by which kernels name this rank's part.
    pub(crate) fn local_key(&self) -> u32 {
        self.registration.as_ref().map_or(self.key(), Registration::local_key)
    }

    /// Points to the window's key for each rank.
    pub(crate) fn keys_address(&self) -> u64 {
        self.description.address() + size_of::<device::Window>() as u64
    }
}

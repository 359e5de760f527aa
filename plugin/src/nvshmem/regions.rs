//! The windows behind NVSHMEM's memory handles.

use std::collections::BTreeMap;

use genever_gin_abi::nvshmem::MemoryHandle;
use genever_transport::{Error, Place, Result, Window};
use parking_lot::RwLock;

/// A handle holds only a number, which is never 0. All ranks register the heap's pieces in the same order, so
/// a piece has one number on all of them. Buffers that one rank registers alone are counted apart.
const FIRST_NUMBERS: [u64; 2] = [1, 1 << 63];

pub struct Regions(RwLock<Table>);

struct Table {
    windows: BTreeMap<u64, Window>,
    next_numbers: [u64; 2],
}

fn number(handle: &MemoryHandle) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| handle[index]))
}

#[cold]
fn unknown(handle: &MemoryHandle) -> Error {
    Error::Usage(format!("the memory handle {:#x} names no registered memory", number(handle)))
}

impl Regions {
    pub fn new() -> Self {
        Self(RwLock::new(Table { windows: BTreeMap::new(), next_numbers: FIRST_NUMBERS }))
    }

    pub fn insert(&self, window: Window, local_only: bool) -> MemoryHandle {
        let Table { windows, next_numbers } = &mut *self.0.write();
        let next = &mut next_numbers[usize::from(local_only)];
        let mut handle: MemoryHandle = [0; _];
        handle[..8].copy_from_slice(&next.to_le_bytes());
        windows.insert(*next, window);
        *next += 1;
        handle
    }

    pub fn remove(&self, handle: &MemoryHandle) -> Result<Window> {
        self.0.write().windows.remove(&number(handle)).ok_or_else(|| unknown(handle))
    }

    /// The key by which kernels name the memory of `handle`, on any rank.
    pub fn key(&self, handle: &MemoryHandle) -> Result<u32> {
        self.0.read().windows.get(&number(handle)).map(Window::key).ok_or_else(|| unknown(handle))
    }

    /// Finds the byte that `owner` has at `address`, in the memory of its `handle`. The queues check its end.
    pub fn place(&self, handle: &MemoryHandle, owner: usize, address: u64) -> Result<Place> {
        let table = self.0.read();
        let window = table.windows.get(&number(handle)).ok_or_else(|| unknown(handle))?;
        let offset = window.origin(owner).and_then(|origin| address.checked_sub(origin));
        offset.map(|offset| window.at(offset)).ok_or_else(|| {
            Error::Usage(format!("PE {owner} has not registered {address:#x} under that handle"))
        })
    }
}

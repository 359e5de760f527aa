//! The tables in which NVSHMEM's kernels look up keys.
//!
//! Kernels may run while a table changes, and with an older copy of the state. So no table's memory is freed
//! before the transport is.

use std::ops::Range;

use genever_gin_abi::ibgda::{self, CONSTANT_KEYS, Key, LocalBuffer};
use genever_transport::{Buffer, MemoryKind, Result, Space};
use zerocopy::{FromZeros, IntoBytes};

/// The lkeys or the rkeys of the heap.
#[derive(Default)]
pub struct HeapKeys {
    keys: Vec<Key>,
    /// The last one holds the keys that the state has no room for.
    overflows: Vec<Buffer>,
}

impl HeapKeys {
    /// Sets the `entries` to `key`, and updates the state's array and its pointer to the further keys.
    pub fn set(
        &mut self,
        space: &Space,
        entries: Range<usize>,
        key: Key,
        (constant, further): (&mut [Key; CONSTANT_KEYS], &mut u64),
    ) -> Result<()> {
        let length = self.keys.len().max(entries.end).max(CONSTANT_KEYS);
        self.keys.resize(length, Key::new_zeroed());
        self.keys[entries].fill(key);
        let (first, rest) = self.keys.split_at(CONSTANT_KEYS);
        let rest = rest.as_bytes();
        if self.overflows.last().map_or(0, Buffer::length) < rest.len() {
            self.overflows.push(space.allocate_private(rest.len().next_power_of_two())?);
        }
        if let Some(overflow) = self.overflows.last() {
            overflow.write(0, rest)?;
            *further = overflow.address();
        }
        constant.copy_from_slice(first);
        Ok(())
    }
}

/// The list of registered buffers outside the heap. Each node points to the one that was made before it.
#[derive(Default)]
pub struct LocalKeys(Vec<Node>);

struct Node {
    memory: Buffer,
    next: u64,
    /// The key of its buffer, unless the node is free.
    key: Option<u32>,
}

impl Node {
    /// A free node matches no address. Nor does a mixture of its bounds and a buffer's.
    fn write(&mut self, buffer: Option<(u32, Range<u64>, MemoryKind)>) -> Result<()> {
        let version = ibgda::version::<LocalBuffer>();
        let mut node =
            LocalBuffer { version, start: u64::MAX, next: self.next, ..FromZeros::new_zeroed() };
        self.key = None;
        if let Some((key, bytes, kind)) = buffer {
            (node.start, node.end, node.lkeys[0]) = (bytes.start, bytes.end - 1, key.into());
            node.is_sysmem_scope = (kind == MemoryKind::Host).into();
            self.key = Some(key);
        }
        self.memory.write(0, node.as_bytes())
    }
}

impl LocalKeys {
    /// The address of the list's first node, or 0.
    pub fn head(&self) -> u64 {
        self.0.last().map_or(0, |node| node.memory.address())
    }

    pub fn add(
        &mut self,
        space: &Space,
        key: u32,
        bytes: Range<u64>,
        kind: MemoryKind,
    ) -> Result<()> {
        let buffer = Some((key, bytes, kind));
        if let Some(free) = self.0.iter_mut().find(|node| node.key.is_none()) {
            return free.write(buffer);
        }
        let memory = space.allocate_private(size_of::<LocalBuffer>())?;
        let mut node = Node { memory, next: self.head(), key: None };
        node.write(buffer)?;
        self.0.push(node);
        Ok(())
    }

    /// Does nothing if the list has no such key.
    pub fn remove(&mut self, key: u32) -> Result<()> {
        let node = self.0.iter_mut().find(|node| node.key == Some(key));
        node.map_or(Ok(()), |node| node.write(None))
    }
}

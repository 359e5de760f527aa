//! The registered windows of one memory space, by key.
//!
//! A key is a local name: its low 16 bits are a slot of this table and its high 16 bits count the
//! slot's uses, so an old key finds nothing. A place has the same key for every rank's part of a
//! window, and the table knows what each peer and each NIC calls that part.

use genever_kernels::engine::{SINK_KEY, WindowEntry};
use genever_rdma::{Region, RemoteRegion};

use zerocopy::transmute;

use super::{NicRegion, RemoteKey, ZeroBasedKey};
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryKind};
use crate::wqe::{AccessError, Place};

/// Slot numbers stay below the sink's key.
const MAX_WINDOWS: usize = SINK_KEY as usize;

/// One rank's part of a window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    /// The owner's key.
    pub key: u32,
    pub length: u64,
    /// The address in the owner's process.
    pub base: u64,
    /// The address in this process, if it is our own or mapped.
    pub mapped: Option<u64>,
    pub kind: MemoryKind,
    /// How NICs name it, if its owner has registered it with one.
    pub rkey: Option<RemoteKey>,
    /// True for host memory that is read only after a signal. A put may then land in any pieces.
    pub is_staging: bool,
}

/// One window.
pub(crate) struct Entry {
    pub group: u32,
    /// By rank.
    pub parts: Vec<Part>,
    /// Points to the array in GPU memory from which kernels read where each part is mapped.
    pub views: u64,
    /// Our own part, if it is registered with a NIC.
    pub region: Option<NicRegion>,
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.parts.fmt(formatter)
    }
}

#[derive(Debug, Default)]
pub(crate) struct WindowTable {
    slots: Vec<Slot>,
}

#[derive(Debug, Default)]
struct Slot {
    key: u32,
    taken: bool,
    entry: Option<Entry>,
}

impl WindowTable {
    /// Sets a key aside. It finds nothing until [`WindowTable::fill`].
    pub fn reserve(&mut self) -> Result<u32> {
        let index = self.slots.iter().position(|slot| !slot.taken).unwrap_or(self.slots.len());
        if index == MAX_WINDOWS {
            return Err(Error::Usage(format!(
                "a process can register at most {MAX_WINDOWS} windows for each GPU"
            )));
        }
        if index == self.slots.len() {
            self.slots.push(Slot::default());
        }
        let slot = &mut self.slots[index];
        let generation = (slot.key >> 16) % 0xffff + 1;
        (slot.key, slot.taken) = (generation << 16 | index as u32, true);
        Ok(slot.key)
    }

    pub fn fill(&mut self, key: u32, entry: Entry) {
        self.slots[key as usize & 0xffff].entry = Some(entry);
    }

    /// Frees a key, and returns its window. Dropping that deregisters it from the NIC, which is slow.
    pub fn release(&mut self, key: u32) -> Option<Entry> {
        let slot = &mut self.slots[key as usize & 0xffff];
        slot.taken = false;
        slot.entry.take()
    }

    /// Forgets the mapping of the part that `rank` calls `key`, and returns its window's views.
    pub fn unmap(&mut self, group: u32, rank: usize, key: u32) -> Option<u64> {
        let mut entries = self.slots.iter_mut().filter_map(|slot| slot.entry.as_mut());
        entries.find_map(|entry| {
            let part =
                entry.parts.get_mut(rank).filter(|part| part.key == key && entry.group == group);
            part?.mapped.take().map(|_| entry.views)
        })
    }

    fn entry(&self, group: u32, key: u32) -> Option<&Entry> {
        let slot = self.slots.get(key as usize & 0xffff).filter(|slot| slot.key == key)?;
        slot.entry.as_ref().filter(|entry| entry.group == group)
    }

    /// The verbs regions of our own part of the window that `place` is in, by port.
    pub fn regions(&self, group: u32, place: Place) -> Option<&[Region]> {
        match self.entry(group, place.key)?.region.as_ref()? {
            NicRegion::Verbs(regions) => Some(regions),
            NicRegion::ZeroBased(_) => None,
        }
    }

    /// The ConnectX's lkey for our own part of the window that `place` is in.
    pub fn local_key(&self, group: u32, place: Place) -> Option<ZeroBasedKey> {
        self.entry(group, place.key)?.region.as_ref()?.zero_based_key()
    }

    /// Checks the key and the range of `length` bytes at `place`, and returns the part of `rank` that holds them.
    pub fn part(
        &self,
        group: u32,
        rank: usize,
        place: Place,
        length: u64,
    ) -> Result<&Part, AccessError> {
        let entry = self.entry(group, place.key);
        let part = entry.and_then(|entry| entry.parts.get(rank)).ok_or(AccessError::Key)?;
        match place.offset.checked_add(length) {
            Some(end) if end <= part.length => Ok(part),
            _ => Err(AccessError::Range(part.length)),
        }
    }

    /// Returns where the part of `rank` starts in its owner's process.
    pub fn origin(&self, group: u32, rank: usize, key: u32) -> Result<u64, AccessError> {
        let part = self.part(group, rank, Place { key, offset: 0 }, 1);
        part.map(|part| part.base).map_err(|_| AccessError::Key)
    }

    /// The address of `length` bytes of this process, which is `rank` in the group.
    pub fn own(
        &self,
        group: u32,
        rank: usize,
        place: Place,
        length: u64,
    ) -> Result<Address, AccessError> {
        self.part(group, rank, place, length)?.locate(place).ok_or(AccessError::Key)
    }

    /// As [`WindowTable::own`], if the bytes lie in a staging window.
    pub fn staging(&self, group: u32, rank: usize, place: Place, length: u64) -> Option<u64> {
        let part = self.part(group, rank, place, length).ok().filter(|part| part.is_staging)?;
        Some(part.locate(place)?.at)
    }

    /// The table as the engine kernel reads it.
    pub fn for_gpu(&self) -> Vec<WindowEntry> {
        let describe = |slot: &Slot| {
            let entry = slot.entry.as_ref()?;
            Some(WindowEntry { views: entry.views, key: slot.key, group: entry.group })
        };
        self.slots.iter().map(|slot| describe(slot).unwrap_or_default()).collect()
    }
}

impl Part {
    /// The part as verbs name it on its owner's port with this index, if it is registered there.
    #[inline(always)]
    pub fn region(&self, port: usize) -> Option<RemoteRegion> {
        let Some(RemoteKey::Verbs(bytes, keys)) = &self.rkey else { return None };
        let region: RemoteRegion = transmute!(*bytes);
        match port.checked_sub(1) {
            None => Some(region),
            Some(spare) => keys.as_ref().map(|keys| region.with_key(keys[spare])),
        }
    }

    /// Where `place`, which lies in this part, is mapped.
    pub fn locate(&self, place: Place) -> Option<Address> {
        self.mapped.map(|start| Address { at: start + place.offset, kind: self.kind })
    }

    /// Checks that an atomic of `bytes` may work on `place`, which lies in this part.
    #[inline(always)]
    pub fn aligned(&self, place: Place, bytes: u64) -> Result<(), AccessError> {
        AccessError::check_alignment(self.base.wrapping_add(place.offset), bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(table: &mut WindowTable, group: u32) -> u32 {
        let key = table.reserve().unwrap();
        let parts = vec![Part {
            key,
            length: 100,
            base: 4096,
            mapped: None,
            kind: MemoryKind::Host,
            rkey: None,
            is_staging: false,
        }];
        table.fill(key, Entry { group, parts, views: 0, region: None });
        key
    }

    #[test]
    fn a_key_dies_with_its_window_though_the_slot_is_reused() {
        let mut table = WindowTable::default();
        let old = register(&mut table, 1);
        table.release(old);
        let new = register(&mut table, 1);
        assert_eq!(old & 0xffff, new & 0xffff);
        assert_eq!(
            table.part(1, 0, Place { key: old, offset: 0 }, 1).unwrap_err(),
            AccessError::Key
        );
        assert!(table.part(1, 0, Place { key: new, offset: 0 }, 1).is_ok());
    }

    #[test]
    fn a_key_is_valid_in_its_group_and_range_only() {
        let mut table = WindowTable::default();
        let key = register(&mut table, 1);
        let miss =
            |group, offset, length| table.part(group, 0, Place { key, offset }, length).err();
        assert_eq!(miss(1, 99, 1), None);
        assert_eq!(miss(2, 0, 1), Some(AccessError::Key));
        assert_eq!(miss(1, 99, 2), Some(AccessError::Range(100)));
        assert_eq!(miss(1, u64::MAX, 2), Some(AccessError::Range(100)));
    }
}

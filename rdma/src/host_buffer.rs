//! Registered host memory of our own. The NIC writes to it, so it is reached only by copying.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use genever_verbs::LocalSpan;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Error, Nic, Region, RegisterOptions, RemoteRegion, Result};

pub(crate) struct HostBuffer {
    region: Region, // first, so that the NIC loses access before the pages go
    pages: Pages,
}

/// An anonymous mapping. The buffer has whole pages to itself, because registering a page may make
/// it unavailable to a forked child.
struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it.
        if let Err(error) = unsafe { munmap(self.start.as_ptr().cast(), self.len) } {
            tracing::warn!("unmapping a connection's buffers failed: {error}");
        }
    }
}

impl HostBuffer {
    /// `len` zero bytes, strictly ordered.
    pub fn new(nic: &Arc<Nic>, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: Linux chooses the address, so nothing is replaced.
        let mapped = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        let start = mapped.ok().and_then(|start| NonNull::new(start.cast::<u8>()));
        let start = start.ok_or_else(|| Error::OutOfMemory { nic: nic.label.clone(), len })?;
        let pages = Pages { start, len };
        // SAFETY: the pages outlive the region, which is never cloned, and are only copied to and
        // from. A `Connection` destroys its queue pairs before its buffer.
        let region =
            unsafe { nic.register(start.as_ptr() as u64, len, RegisterOptions::default()) }?;
        Ok(Self { region, pages })
    }

    /// The buffer as the peer of the NIC's port with this index names it.
    pub fn remote(&self, port: usize) -> RemoteRegion {
        self.region.remote().with_key(self.region.rkey(port))
    }

    /// Some of its bytes, for a queue of the NIC's port with this index.
    pub fn span(&self, port: usize, offset: usize, len: usize) -> LocalSpan {
        LocalSpan {
            address: self.at(offset, len) as u64,
            len: len as u32,
            lkey: self.region.lkey(port),
        }
    }

    /// Copies out bytes whose arrival a completion has reported.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checks the range, and no reference into the pages exists.
        unsafe { self.at(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    pub fn write(&mut self, offset: usize, from: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { self.at(offset, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.pages.len && len <= self.pages.len - offset);
        self.pages.start.as_ptr().wrapping_add(offset)
    }
}

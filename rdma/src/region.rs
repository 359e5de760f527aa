//! Registered memory, and the cache that lets many connections register one buffer once.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};

use genever_verbs::{self as verbs, Access, LocalSpan, MemoryRegion, RemoteAddress};
use parking_lot::Mutex;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Error, MAX_TRANSFER, Nic, Result};

/// How the NIC's PCIe writes to a region are ordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryOrdering {
    /// No write passes an earlier one. Best for signals: an add to such a region needs no extra
    /// round trip.
    #[default]
    Strict,
    /// Writes may pass each other, which is faster on many hosts. Best for data.
    Relaxed,
}

/// The dma-buf that backs some memory.
#[derive(Clone, Copy, Debug)]
pub struct DmaBuf<'a> {
    /// It may be closed once the memory is registered.
    pub fd: BorrowedFd<'a>,
    /// Where the memory's first byte, or the page that holds it, lies in the dma-buf.
    pub offset: u64,
}

/// How to register memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct RegisterOptions<'a> {
    /// `NCCL_IB_PCI_RELAXED_ORDERING=0` makes every region strict.
    pub ordering: MemoryOrdering,
    /// Tried before the plain address.
    pub dma_buf: Option<DmaBuf<'a>>,
}

/// Memory that one NIC, and any peer that is told [`remote`](Self::remote), can reach.
/// Clones share the registration.
#[derive(Clone)]
pub struct Region(Arc<RegionRef>);

/// One caller's reference to a registration, which may cover more than the caller's range.
struct RegionRef {
    range: Range<u64>,
    ordering: MemoryOrdering,
    /// The registration with each of the NIC's ports. An empty region may have none.
    memory: Arc<[MemoryRegion]>,
    nic: Arc<Nic>,
    /// The memory's dma-buf with its offset, if it is kept for other NICs.
    dma_buf: OnceLock<(OwnedFd, u64)>,
    /// The same memory on other NICs.
    mirrors: Mutex<Vec<Region>>,
}

/// Names a [`Region`] without keeping it registered.
#[derive(Clone)]
pub struct WeakRegion(Weak<RegionRef>);

impl WeakRegion {
    /// Returns the region, unless it has been dropped.
    pub fn upgrade(&self) -> Option<Region> {
        self.0.upgrade().map(Region)
    }
}

/// A region as a peer names it. Plain bytes, to be sent by any means.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct RemoteRegion {
    address: U64,
    len: U64,
    rkey: U32,
    relaxed: U32,
}

/// Memory that work requests name by offset, as NCCL's device code does.
pub struct ZeroBasedRegion {
    memory: MemoryRegion,
    start: u64,
    ordering: MemoryOrdering,
}

impl ZeroBasedRegion {
    /// The key for local work requests.
    pub fn local_key(&self) -> u32 {
        self.memory.lkey()
    }

    /// The key for a peer's work requests.
    pub fn remote_key(&self) -> u32 {
        self.memory.rkey()
    }

    /// How the NIC orders its writes to it, which the settings may have made stricter than was asked.
    pub fn ordering(&self) -> MemoryOrdering {
        self.ordering
    }

    /// The address of the first byte in work requests, which is its offset within its page.
    pub fn start(&self) -> u64 {
        self.start
    }
}

/// The regions that are alive. Only a live region guarantees that its addresses still map the pages
/// that were pinned. So a request reuses a registration only if it lies within a live region, and
/// not merely within the registration.
#[derive(Default)]
pub(crate) struct RegionCache(Mutex<Vec<Weak<RegionRef>>>);

impl Nic {
    /// Registers `len` bytes at `address`: through the dma-buf if there is one, and otherwise by
    /// address, which for GPU memory needs nvidia-peermem. Memory within a live region of the same
    /// ordering shares its registration. Data calls on other threads are not held up.
    ///
    /// # Safety
    /// The NIC may read and write the memory at any time, so it must stay allocated, and be touched
    /// only in ways that allow for that, until the region and all its clones are dropped. No
    /// operation on it, ours or a peer's, may be in flight or be started after that.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: u64,
        len: usize,
        options: RegisterOptions<'_>,
    ) -> Result<Region> {
        let end = address.checked_add(len as u64).ok_or_else(|| {
            self.bad_request(format!("{len} bytes at {address:#x} pass the end of memory"))
        })?;
        let ordering = self.allowed(options.ordering);

        let mut region_refs = self.regions.0.lock();
        region_refs.retain(|region_ref| region_ref.strong_count() != 0);
        let covering = region_refs.iter().filter_map(Weak::upgrade).find(|region_ref| {
            region_ref.ordering == ordering
                && region_ref.range.start <= address
                && end <= region_ref.range.end
        });
        let memory = match covering {
            Some(region_ref) => region_ref.memory.clone(),
            None if len == 0 => Arc::default(),
            None => {
                let options = RegisterOptions { ordering, ..options };
                // SAFETY: passed on to the caller.
                let pin = |port: &Arc<Self>| unsafe { port.pin(address, address, len, options) };
                self.ports().iter().map(pin).collect::<Result<_>>()?
            }
        };
        let region_ref = Arc::new(RegionRef {
            range: address..end,
            ordering,
            memory,
            nic: self.clone(),
            dma_buf: OnceLock::new(),
            mirrors: Mutex::default(),
        });
        region_refs.push(Arc::downgrade(&region_ref));
        Ok(Region(region_ref))
    }

    /// As [`register`](Self::register), but work requests count from the start of the page that holds
    /// `address`. The registration is never shared.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_zero_based(
        &self,
        address: u64,
        len: usize,
        options: RegisterOptions<'_>,
    ) -> Result<ZeroBasedRegion> {
        let start = address % rustix::param::page_size() as u64;
        let options = RegisterOptions { ordering: self.allowed(options.ordering), ..options };
        // SAFETY: passed on to the caller.
        let memory = unsafe { self.pin(address, start, len, options) }?;
        Ok(ZeroBasedRegion { memory, start, ordering: options.ordering })
    }

    fn allowed(&self, ordering: MemoryOrdering) -> MemoryOrdering {
        if self.settings.relaxed_ordering { ordering } else { MemoryOrdering::Strict }
    }

    /// Registers the memory. Work requests will address its first byte as `iova`.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn pin(
        &self,
        address: u64,
        iova: u64,
        len: usize,
        options: RegisterOptions<'_>,
    ) -> Result<MemoryRegion> {
        let access = Access {
            atomics: self.properties().atomics,
            relaxed_ordering: options.ordering == MemoryOrdering::Relaxed,
        };
        let by_dma_buf = options.dma_buf.map(|DmaBuf { fd, offset }| {
            let page = rustix::param::page_size() as u64;
            let lead = address % page;
            let (offset, len) = (offset - offset % page, len + lead as usize);
            // SAFETY: passed on to the caller.
            unsafe { self.domain.register_dma_buf(fd, offset, iova - lead, len, access) }
        });
        let dma_buf_error = match by_dma_buf {
            Some(Ok(memory)) => return Ok(memory),
            Some(Err(error)) => Some(error),
            None => None,
        };
        // SAFETY: passed on to the caller.
        let memory = unsafe { self.domain.register(address, iova, len, access) }
            .map_err(|error| self.registration_error(address, len, &dma_buf_error, &error))?;
        if let Some(error) = dma_buf_error {
            tracing::info!("{self}: registered {len} bytes by address, because {error}");
        }
        Ok(memory)
    }

    fn registration_error(
        &self,
        address: u64,
        len: usize,
        by_dma_buf: &Option<verbs::Error>,
        by_address: &verbs::Error,
    ) -> Error {
        let action = format!("registering {len} bytes");
        self.locked_memory_error(&action, by_address).unwrap_or_else(|| {
            let causes = match by_dma_buf {
                Some(first) => format!("{first}; {by_address}"),
                None => by_address.to_string(),
            };
            Error::Registration { nic: self.label.clone(), address, len, causes }
        })
    }
}

impl Region {
    /// Returns a name for it that does not keep it registered.
    pub fn downgrade(&self) -> WeakRegion {
        WeakRegion(Arc::downgrade(&self.0))
    }

    /// Keeps the dma-buf that backs the region, at `offset`, for [`on`](Self::on).
    pub fn keep_dma_buf(&self, fd: OwnedFd, offset: u64) {
        self.0.dma_buf.get_or_init(|| (fd, offset));
    }

    /// Returns the same memory for `nic`. It is registered there at the first call, until this region is dropped.
    ///
    /// # Safety
    /// The result must not outlive this region.
    pub unsafe fn on(&self, nic: &Arc<Nic>) -> Result<Self> {
        let RegionRef { range, ordering, dma_buf, mirrors, .. } = &*self.0;
        let mut mirrors = mirrors.lock();
        if let Some(found) = mirrors.iter().chain([self]).find(|it| Arc::ptr_eq(&it.0.nic, nic)) {
            return Ok(found.clone());
        }
        let dma_buf = dma_buf.get().map(|(fd, offset)| DmaBuf { fd: fd.as_fd(), offset: *offset });
        let (len, options) =
            (range.end - range.start, RegisterOptions { ordering: *ordering, dma_buf });
        // SAFETY: whoever registered this region vouches for the memory while it lives.
        let mirror = unsafe { nic.register(range.start, len as usize, options) }?;
        mirrors.push(mirror.clone());
        Ok(mirror)
    }

    /// The region as a peer names it.
    pub fn remote(&self) -> RemoteRegion {
        let RegionRef { range, ordering, .. } = &*self.0;
        RemoteRegion {
            address: range.start.into(),
            len: (range.end - range.start).into(),
            rkey: self.rkey(0).into(),
            relaxed: u32::from(*ordering == MemoryOrdering::Relaxed).into(),
        }
    }

    /// The remote key with the NIC's port of this index, or 0 if there is no such port.
    pub(crate) fn rkey(&self, port: usize) -> u32 {
        self.0.memory.get(port).map_or(0, MemoryRegion::rkey)
    }

    /// The local key, likewise.
    pub(crate) fn lkey(&self, port: usize) -> u32 {
        self.0.memory.get(port).map_or(0, MemoryRegion::lkey)
    }

    /// Checks that `nic` may move these bytes in one operation. The key is that of its first port.
    pub(crate) fn span(&self, nic: &Nic, offset: u64, len: usize) -> Result<LocalSpan> {
        let RegionRef { range, nic: owner, .. } = &*self.0;
        let size = range.end - range.start;
        let problem = if !std::ptr::eq(nic, &**owner) {
            format!("the region was registered with {owner}")
        } else if len > MAX_TRANSFER {
            format!("a transfer of {len} bytes exceeds the limit of {MAX_TRANSFER}")
        } else if !fits(offset, len, size) {
            format!("{len} bytes at offset {offset} overrun a local region of {size} bytes")
        } else {
            let address = range.start + offset;
            return Ok(LocalSpan { address, len: len as u32, lkey: self.lkey(0) });
        };
        Err(nic.bad_request(problem))
    }

    /// As [`span`](Self::span), by address.
    pub(crate) fn span_at(&self, nic: &Nic, address: u64, len: usize) -> Result<LocalSpan> {
        let start = self.0.range.start;
        let offset = address.checked_sub(start).ok_or_else(|| {
            nic.bad_request(format!("the buffer at {address:#x} precedes its region at {start:#x}"))
        })?;
        self.span(nic, offset, len)
    }
}

impl RemoteRegion {
    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.len.get()
    }

    /// The key under which its port knows it.
    pub fn key(&self) -> u32 {
        self.rkey.get()
    }

    /// The same bytes under another port's key.
    #[must_use]
    pub fn with_key(self, rkey: u32) -> Self {
        Self { rkey: rkey.into(), ..self }
    }

    pub(crate) fn is_relaxed(&self) -> bool {
        self.relaxed != 0
    }

    /// Where `offset` is, if the region holds `len` bytes there.
    pub(crate) fn at(&self, offset: u64, len: usize) -> Option<RemoteAddress> {
        let whole = self.address.get().checked_add(self.size()).is_some();
        (whole && fits(offset, len, self.size()))
            .then(|| RemoteAddress { address: self.address.get() + offset, rkey: self.rkey.get() })
    }
}

fn fits(offset: u64, len: usize, size: u64) -> bool {
    offset.checked_add(len as u64).is_some_and(|end| end <= size)
}

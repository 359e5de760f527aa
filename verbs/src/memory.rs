//! Protection domains and the memory registered in them.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::{created, released};
use crate::sys::*;
use crate::{Context, Error, Result};

/// The scope within which queue pairs may use memory regions (`ibv_pd`).
pub struct ProtectionDomain {
    pub(crate) raw: NonNull<ibv_pd>,
    pub(crate) context: Arc<Context>,
}

// SAFETY: libibverbs' calls on a protection domain are thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

/// What a region allows beyond local and remote reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Remote atomics. A device without them may refuse the flag.
    pub atomics: bool,
    /// The NIC's PCIe writes to it may pass earlier ones. Ignored where unsupported.
    pub relaxed_ordering: bool,
}

impl Access {
    pub(crate) fn flags(self) -> u32 {
        let mut flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        if self.atomics {
            flags |= IBV_ACCESS_REMOTE_ATOMIC;
        }
        if self.relaxed_ordering {
            flags |= IBV_ACCESS_RELAXED_ORDERING;
        }
        flags
    }
}

impl ProtectionDomain {
    /// Allocates a protection domain.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { (context.library.ibv_alloc_pd)(context.raw.as_ptr()) };
        Ok(Arc::new(Self { raw: created("ibv_alloc_pd", raw)?, context: context.clone() }))
    }

    /// The `ibv_pd`, for a provider's own library.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Registers memory by address. Work requests address its first byte as `iova`, which must have
    /// the same offset within a page as `address`.
    ///
    /// # Safety
    /// Until the region is dropped, the NIC may read and write these bytes at any time.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: u64,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Result<MemoryRegion> {
        let library = self.context.library;
        let domain = self.raw.as_ptr();
        let start = std::ptr::without_provenance_mut(address as usize);
        let raw =
            match library.ibv_reg_mr_iova2.filter(|_| access.relaxed_ordering || iova != address) {
                // SAFETY: the domain is alive, and Linux checks the range.
                Some(register) => unsafe { register(domain, start, len, iova, access.flags()) },
                None if iova != address => return Err(Error::Missing("ibv_reg_mr_iova2")),
                None => {
                    let strict = Access { relaxed_ordering: false, ..access };
                    // SAFETY: as above.
                    unsafe { (library.ibv_reg_mr)(domain, start, len, strict.flags()) }
                }
            };
        Ok(MemoryRegion { raw: created("ibv_reg_mr", raw)?, domain: self.clone() })
    }

    /// Registers part of a dma-buf. Work requests address the byte at `offset` as `address`, and
    /// both must have the same offset within a page. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_dma_buf(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        offset: u64,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<MemoryRegion> {
        const CALL: &str = "ibv_reg_dmabuf_mr";
        let register = self.context.library.ibv_reg_dmabuf_mr.ok_or(Error::Missing(CALL))?;
        let domain = self.raw.as_ptr();
        let fd = fd.as_raw_fd();
        // SAFETY: the domain is alive, and Linux checks the descriptor and the range.
        let raw = unsafe { register(domain, offset, len, address, fd, access.flags()) };
        Ok(MemoryRegion { raw: created(CALL, raw)?, domain: self.clone() })
    }

    /// Whether libibverbs, Linux and the driver all support dma-buf registration.
    pub fn supports_dma_buf(&self) -> bool {
        const CALL: &str = "ibv_reg_dmabuf_mr";
        self.context.library.ibv_reg_dmabuf_mr.is_some_and(|register| {
            // A driver that knows the call gets as far as rejecting the descriptor.
            // SAFETY: the domain is alive, and descriptor -1 registers nothing.
            let attempt = created(CALL, unsafe { register(self.raw.as_ptr(), 0, 0, 0, -1, 0) });
            let errno = attempt.err().and_then(|error| error.errno());
            !matches!(errno, Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS))
        })
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: every child held an `Arc` to this domain, so none is left.
        released("ibv_dealloc_pd", unsafe {
            (self.context.library.ibv_dealloc_pd)(self.raw.as_ptr())
        });
    }
}

/// Memory that the NIC may reach (`ibv_mr`).
pub struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: a region is only read until it is dropped, which any thread may do.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// The key for local work requests.
    pub fn lkey(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { self.raw.as_ref().lkey }
    }

    /// The key for a peer's work requests.
    pub fn rkey(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { self.raw.as_ref().rkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: we own the region. Work requests that still name it complete with an error.
        released("ibv_dereg_mr", unsafe {
            (self.domain.context.library.ibv_dereg_mr)(self.raw.as_ptr())
        });
    }
}

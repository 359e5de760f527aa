//! Umems: memory that is registered with the firmware to hold rings and doorbell records.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut, without_provenance_mut};
use std::sync::Arc;

use genever_verbs::{self as verbs, created, released};

use crate::sys::*;
use crate::{Error, Hca, Result};

const ACTION: &str = "registering the rings";
const EXTENDED_CALL: &str = "mlx5dv_devx_umem_reg_ex";

/// Asks for the host's page size. Linux would otherwise take pages as large as the memory is contiguous, and
/// the firmware can place a ring only at a multiple of a 64th of a page.
fn request(addr: *mut c_void, size: usize) -> mlx5dv_devx_umem_in {
    // SAFETY: the call has no preconditions.
    let pgsz_bitmap = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let access = IBV_ACCESS_LOCAL_WRITE;
    mlx5dv_devx_umem_in { addr, size, access, pgsz_bitmap, comp_mask: 0, dmabuf_fd: 0 }
}

/// Registered memory that the HCA reads work requests from and writes completions to
/// (`mlx5dv_devx_umem`).
#[doc(alias = "RingMemory")]
pub struct Umem {
    raw: NonNull<mlx5dv_devx_umem>,
    hca: Arc<Hca>,
}

// SAFETY: it is only read until it is dropped, which any thread may do.
unsafe impl Send for Umem {}
// SAFETY: as above.
unsafe impl Sync for Umem {}

/// A byte offset in a [`Umem`].
#[derive(Clone)]
#[doc(alias = "Spot")]
pub struct UmemOffset {
    /// The umem.
    pub memory: Arc<Umem>,
    /// The offset from its start, in bytes.
    pub offset: usize,
}

impl Umem {
    /// Registers whole pages by address, which for GPU memory needs nvidia-peermem.
    ///
    /// # Safety
    /// The HCA may read and write the memory until the result is dropped.
    pub unsafe fn at(hca: &Arc<Hca>, address: u64, length: usize) -> Result<Arc<Self>> {
        let start = without_provenance_mut(address as usize);
        if let Some(register) = hca.library.mlx5dv_devx_umem_reg_ex {
            // SAFETY: the context is open, and Linux checks the range.
            let raw = unsafe { register(hca.context(), &mut request(start, length)) };
            let raw = created(EXTENDED_CALL, raw);
            // Linux before 5.11 does not let the caller choose the page size.
            let errno = raw.as_ref().err().and_then(verbs::Error::errno);
            if !matches!(errno, Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP)) {
                return Self::new(hca, raw);
            }
        }
        let register = hca.library.mlx5dv_devx_umem_reg;
        // SAFETY: the context is open, and Linux checks the range.
        let raw = unsafe { register(hca.context(), start, length, IBV_ACCESS_LOCAL_WRITE) };
        Self::new(hca, created("mlx5dv_devx_umem_reg", raw))
    }

    /// Registers the start of a dma-buf. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`Umem::at`].
    pub unsafe fn of_dma_buf(
        hca: &Arc<Hca>,
        pages: BorrowedFd,
        length: usize,
    ) -> Result<Arc<Self>> {
        let register = hca.library.mlx5dv_devx_umem_reg_ex;
        let register =
            register.ok_or_else(|| Error::Library(format!("it has no {EXTENDED_CALL}")))?;
        let mut request = mlx5dv_devx_umem_in {
            comp_mask: MLX5DV_UMEM_MASK_DMABUF,
            dmabuf_fd: pages.as_raw_fd(),
            ..request(null_mut(), length)
        };
        // SAFETY: the context is open, and Linux checks the descriptor and the range.
        Self::new(hca, created(EXTENDED_CALL, unsafe { register(hca.context(), &mut request) }))
    }

    fn new(hca: &Arc<Hca>, raw: verbs::Result<NonNull<mlx5dv_devx_umem>>) -> Result<Arc<Self>> {
        let raw = raw.map_err(|cause| match hca.nic.locked_memory_error(ACTION, &cause) {
            Some(error) => error.into(),
            None => hca.driver_error(ACTION, cause),
        })?;
        Ok(Arc::new(Self { raw, hca: hca.clone() }))
    }

    pub(crate) fn id(&self) -> u32 {
        // SAFETY: the registration is alive.
        unsafe { self.raw.as_ref().umem_id }
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: every queue that lies in the memory held it, so none is left.
        released("mlx5dv_devx_umem_dereg", unsafe {
            (self.hca.library.mlx5dv_devx_umem_dereg)(self.raw.as_ptr())
        });
    }
}

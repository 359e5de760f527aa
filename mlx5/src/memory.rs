//! Memory for rings and doorbell records, which the firmware knows as a umem.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut, without_provenance_mut};
use std::sync::Arc;

use genever_verbs::{self as verbs, created, released};

use crate::sys::*;
use crate::{Card, Error, Result};

const ACTION: &str = "registering the rings";

/// Memory that the card reads work requests from and writes completions to.
pub struct RingMemory {
    raw: NonNull<mlx5dv_devx_umem>,
    card: Arc<Card>,
}

// SAFETY: it is only read until it is dropped, which any thread may do.
unsafe impl Send for RingMemory {}
// SAFETY: as above.
unsafe impl Sync for RingMemory {}

/// A place in a [`RingMemory`].
#[derive(Clone)]
pub struct Spot {
    /// The memory.
    pub memory: Arc<RingMemory>,
    /// In bytes.
    pub offset: usize,
}

impl RingMemory {
    /// Registers whole pages by address, which for GPU memory is what nvidia-peermem serves.
    ///
    /// # Safety
    /// The card may read and write the memory until the result is dropped.
    pub unsafe fn at(card: &Arc<Card>, address: u64, length: usize) -> Result<Arc<Self>> {
        let (register, start) =
            (card.library.mlx5dv_devx_umem_reg, without_provenance_mut(address as usize));
        // SAFETY: the context is open, and the kernel checks the range.
        let raw = unsafe { register(card.context(), start, length, IBV_ACCESS_LOCAL_WRITE) };
        Self::new(card, created("mlx5dv_devx_umem_reg", raw))
    }

    /// Registers the start of a dma-buf. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`RingMemory::at`].
    pub unsafe fn of_dma_buf(
        card: &Arc<Card>,
        pages: BorrowedFd,
        length: usize,
    ) -> Result<Arc<Self>> {
        const CALL: &str = "mlx5dv_devx_umem_reg_ex";
        let register = card.library.mlx5dv_devx_umem_reg_ex;
        let register = register.ok_or_else(|| Error::Library(format!("it has no {CALL}")))?;
        let mut request = mlx5dv_devx_umem_in {
            addr: null_mut(),
            size: length,
            access: IBV_ACCESS_LOCAL_WRITE,
            // SAFETY: the call has no preconditions.
            pgsz_bitmap: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64,
            comp_mask: MLX5DV_UMEM_MASK_DMABUF,
            dmabuf_fd: pages.as_raw_fd(),
        };
        // SAFETY: the context is open, and the kernel checks the descriptor and the range.
        Self::new(card, created(CALL, unsafe { register(card.context(), &mut request) }))
    }

    fn new(card: &Arc<Card>, raw: verbs::Result<NonNull<mlx5dv_devx_umem>>) -> Result<Arc<Self>> {
        let raw = raw.map_err(|cause| match card.nic.locked_memory_error(ACTION, &cause) {
            Some(error) => error.into(),
            None => card.driver_error(ACTION, cause),
        })?;
        Ok(Arc::new(Self { raw, card: card.clone() }))
    }

    pub(crate) fn id(&self) -> u32 {
        // SAFETY: the registration is alive.
        unsafe { self.raw.as_ref().umem_id }
    }
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        // SAFETY: every queue that lies in the memory held it, so none is left.
        released("mlx5dv_devx_umem_dereg", unsafe {
            (self.card.library.mlx5dv_devx_umem_dereg)(self.raw.as_ptr())
        });
    }
}

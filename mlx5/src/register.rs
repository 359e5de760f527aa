//! Doorbell registers, each on a page of the card (a UAR) that any number of queues may share.

use std::ptr::NonNull;
use std::sync::Arc;

use genever_verbs::created;

use crate::sys::*;
use crate::{Card, Result};

/// Where on a page queues without a record ring.
const RECORDLESS_OFFSET: u64 = 0x600;

/// How the CPU maps a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegisterKind {
    /// Uncached: each store of 8 bytes arrives alone, so writers need no lock.
    Plain,
    /// Write-combining, and large enough for work requests.
    BlueFlame,
}

/// A doorbell register.
pub struct Register {
    raw: NonNull<mlx5dv_devx_uar>,
    card: Arc<Card>,
}

// SAFETY: it is only read until it is dropped, which any thread may do.
unsafe impl Send for Register {}
// SAFETY: as above.
unsafe impl Sync for Register {}

impl Register {
    /// Allocates a register. Before rdma-core 46, all plain ones of a device are the same.
    pub fn new(card: &Arc<Card>, kind: RegisterKind) -> Result<Arc<Self>> {
        let allocate = |flags| {
            // SAFETY: the context is open.
            let raw = unsafe { (card.library.mlx5dv_devx_alloc_uar)(card.context(), flags) };
            created("mlx5dv_devx_alloc_uar", raw)
        };
        let raw = match kind {
            RegisterKind::Plain => allocate(MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED)
                .or_else(|_| allocate(MLX5DV_UAR_ALLOC_TYPE_NC)),
            RegisterKind::BlueFlame => allocate(MLX5DV_UAR_ALLOC_TYPE_BF),
        };
        let raw = raw.map_err(|cause| card.driver_error("allocating a doorbell register", cause))?;
        Ok(Arc::new(Self { raw, card: card.clone() }))
    }

    fn fields(&self) -> &mlx5dv_devx_uar {
        // SAFETY: the register is allocated, and its description never changes.
        unsafe { self.raw.as_ref() }
    }

    /// Where the CPU rings for queues with a record. It cannot be read.
    pub fn address(&self) -> u64 {
        self.fields().reg_addr as u64
    }

    /// The same for queues without one.
    pub fn recordless_address(&self) -> u64 {
        self.fields().base_addr as u64 + RECORDLESS_OFFSET
    }

    pub(crate) fn page(&self) -> u32 {
        self.fields().page_id
    }
}

impl Drop for Register {
    fn drop(&mut self) {
        // SAFETY: every queue that rings here held the register, so none is left.
        unsafe { (self.card.library.mlx5dv_devx_free_uar)(self.raw.as_ptr()) }
    }
}

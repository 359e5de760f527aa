//! Doorbell registers, each on a page of the card (a UAR) that any number of queues may share.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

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
        let raw =
            raw.map_err(|cause| card.driver_error("allocating a doorbell register", cause))?;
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

    /// Announces the work requests before index `end` of queue `number`, from the CPU. `record` is the
    /// address of the queue's send word, if it has a record. The register must be a plain one.
    ///
    /// # Safety
    /// The record must be in host memory, and one thread at a time may ring for a queue.
    pub unsafe fn ring(&self, number: u32, end: u64, record: Option<u64>) {
        let counter = u32::from(end as u16);
        let doorbell = (u64::from(counter << 8) << 32 | u64::from(number << 8)).to_be();
        order_stores_for_devices();
        // SAFETY: the caller vouches for the record, and the register is mapped as long as `self`.
        unsafe {
            let Some(record) = record else {
                return (self.recordless_address() as *mut u64).write_volatile(doorbell);
            };
            (record as *mut u32).write_volatile(counter.to_be());
            order_stores_for_devices();
            (self.address() as *mut u64).write_volatile(doorbell);
        }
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

/// An ordinary fence on AArch64 orders stores for other cores only.
fn order_stores_for_devices() {
    fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags))
    };
}

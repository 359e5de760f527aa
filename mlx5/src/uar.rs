//! UARs (user access regions): pages of the HCA that hold a doorbell register. Any number of queues
//! may share one.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use genever_verbs::created;

use crate::layout::ARM_FOR_ERRORS;
use crate::sys::*;
use crate::{Hca, Result};

/// The offset in a UAR of the doorbell register for queues that have no doorbell record.
const NO_DBR_OFFSET: u64 = 0x600;
/// The offset in a UAR of the register that arms completion queues.
pub(crate) const ARM_OFFSET: u64 = 0x20;
/// The size of a UAR, whatever the size of the host's pages.
const UAR_BYTES: u64 = 4096;

/// How the CPU maps a UAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "RegisterKind")]
pub enum UarKind {
    /// Uncached: each store of 8 bytes arrives alone, so writers need no lock.
    Plain,
    /// Write-combining, with a register that is large enough to take a whole work request.
    BlueFlame,
}

/// A UAR, with its doorbell register (`mlx5dv_devx_uar`).
#[doc(alias = "Register")]
pub struct Uar {
    raw: NonNull<mlx5dv_devx_uar>,
    hca: Arc<Hca>,
}

// SAFETY: it is only read until it is dropped, which any thread may do.
unsafe impl Send for Uar {}
// SAFETY: as above.
unsafe impl Sync for Uar {}

impl Uar {
    /// Allocates a UAR. Before rdma-core 46, all plain UARs of a device are the same page.
    pub fn new(hca: &Arc<Hca>, kind: UarKind) -> Result<Arc<Self>> {
        let allocate = |flags| {
            // SAFETY: the context is open.
            let raw = unsafe { (hca.library.mlx5dv_devx_alloc_uar)(hca.context(), flags) };
            created("mlx5dv_devx_alloc_uar", raw)
        };
        let raw = match kind {
            UarKind::Plain => allocate(MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED)
                .or_else(|_| allocate(MLX5DV_UAR_ALLOC_TYPE_NC)),
            UarKind::BlueFlame => allocate(MLX5DV_UAR_ALLOC_TYPE_BF),
        };
        let raw = raw.map_err(|cause| hca.driver_error("allocating a doorbell register", cause))?;
        Ok(Arc::new(Self { raw, hca: hca.clone() }))
    }

    fn fields(&self) -> &mlx5dv_devx_uar {
        // SAFETY: the UAR is allocated, and its description never changes.
        unsafe { self.raw.as_ref() }
    }

    /// The CPU's address of the doorbell register for queues with a doorbell record. It is
    /// write-only.
    pub fn address(&self) -> u64 {
        self.fields().reg_addr as u64
    }

    /// The CPU's address of the doorbell register for queues without a doorbell record.
    pub fn recordless_address(&self) -> u64 {
        self.start() + NO_DBR_OFFSET
    }

    /// `base_addr` is the start of the host's page, which holds 16 UARs if it has 64 KiB.
    fn start(&self) -> u64 {
        self.address() & !(UAR_BYTES - 1)
    }

    /// Arms the completion queue `number` for its first error.
    pub(crate) fn arm(&self, number: u32) {
        let doorbell = (u64::from(ARM_FOR_ERRORS) << 32 | u64::from(number)).to_be();
        order_stores_for_devices();
        // SAFETY: the register is mapped as long as `self`.
        unsafe { ((self.start() + ARM_OFFSET) as *mut u64).write_volatile(doorbell) };
        // A write-combining UAR could otherwise merge this store with the next.
        fence(Ordering::SeqCst);
    }

    /// Rings the doorbell from the CPU, for the work requests before index `end` of queue pair
    /// `number`. `record` is the address of the send counter in the queue's doorbell record, if it
    /// has one. The UAR must be [`UarKind::Plain`].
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

impl Drop for Uar {
    fn drop(&mut self) {
        // SAFETY: every queue that uses the UAR held a reference to it, so none is left.
        unsafe { (self.hca.library.mlx5dv_devx_free_uar)(self.raw.as_ptr()) }
    }
}

/// Orders earlier stores before later ones as a device sees them. On AArch64, an ordinary fence
/// orders them only for other cores.
fn order_stores_for_devices() {
    fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags))
    };
}

//! Exporting GPU memory to a NIC.

use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{CUdevice_attribute, CUmemRangeHandleType};

use crate::driver::{Result, cuda};
use crate::gpu::Context;

impl Context {
    /// A dma-buf of whole host pages of GPU memory, or `None` if the GPU offers none.
    pub fn dma_buf(&self, address: u64, length: usize) -> Result<Option<OwnedFd>> {
        if self.gpu().attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? == 0 {
            return Ok(None);
        }
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut descriptor = -1;
        // SAFETY: for this handle type the output is one `int`: a new descriptor that we own.
        self.enter(|| unsafe {
            let output = (&raw mut descriptor).cast();
            cuda!(cuMemGetHandleForAddressRange(output, address, length, kind, 0))?;
            Ok(Some(OwnedFd::from_raw_fd(descriptor)))
        })
    }
}

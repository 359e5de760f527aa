//! Letting kernels reach another device's register, or memory that the process has mapped by itself.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_IOMEMORY, CU_MEMHOSTREGISTER_PORTABLE,
};
use parking_lot::Mutex;

use crate::driver::{Result, cuda, released};
use crate::gpu::Context;

/// How many mappings each register has. The driver registers an address once for the whole process.
static USERS: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

/// A device's register, or a range of host memory, mapped so that kernels can access it.
#[derive(Debug)]
pub struct MappedRegister {
    host: u64,
    address: u64,
    context: Arc<Context>,
}

impl MappedRegister {
    /// Maps the `length` bytes that the CPU has at `host`.
    ///
    /// If the range is not I/O memory, as with a software model of a NIC, it is mapped as ordinary
    /// memory. That fallback cannot succeed for a real register, because Linux does not pin I/O
    /// pages.
    ///
    /// # Safety
    /// The bytes must stay mapped for the CPU until the result is dropped.
    pub unsafe fn new(context: &Arc<Context>, host: u64, length: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::map(context, host, length, CU_MEMHOSTREGISTER_IOMEMORY) }
    }

    /// Like [`MappedRegister::new`], for ordinary memory.
    ///
    /// # Safety
    /// As for [`MappedRegister::new`].
    pub unsafe fn of_memory(context: &Arc<Context>, host: u64, length: usize) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::map(context, host, length, 0) }
    }

    /// # Safety
    /// As for [`MappedRegister::new`].
    unsafe fn map(context: &Arc<Context>, host: u64, length: usize, kind: u32) -> Result<Self> {
        let start = host as *mut c_void;
        let mut all = USERS.lock();
        if !all.contains_key(&host) {
            let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: the caller vouches for the range.
            let register = |flags| unsafe { cuda!(cuMemHostRegister_v2(start, length, flags)) };
            context.enter(|| {
                register(flags | kind).or_else(|cause| register(flags).map_err(|_| cause))
            })?;
        }
        *all.entry(host).or_default() += 1;
        drop(all);
        let mut mapped = Self { host, address: 0, context: context.clone() };
        // SAFETY: the range is registered, and the output is ours.
        context.enter(|| unsafe {
            cuda!(cuMemHostGetDevicePointer_v2(&mut mapped.address, start, 0))
        })?;
        Ok(mapped)
    }

    /// The address at which kernels access it.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for MappedRegister {
    fn drop(&mut self) {
        let mut all = USERS.lock();
        let users = all.entry(self.host).or_insert(1);
        *users -= 1;
        if *users == 0 {
            all.remove(&self.host);
            let start = self.host as *mut c_void;
            // SAFETY: those who hand the address to kernels keep a mapping alive, and none is left.
            released(self.context.enter(|| unsafe { cuda!(cuMemHostUnregister(start)) }));
        }
    }
}

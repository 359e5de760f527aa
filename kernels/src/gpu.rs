//! GPUs and their contexts.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute as Attribute, CUlimit, CUstreamCaptureMode, CUuuid,
};

use crate::driver::{Error, Result, cuda, gpu_count, released};

/// A GPU that Genever's kernels run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu(pub(crate) CUdevice);

impl Gpu {
    /// The visible GPU with this index.
    pub fn new(index: usize) -> Result<Self> {
        let count = gpu_count()?;
        if index >= count {
            return Err(Error::Unsupported(format!(
                "there is no GPU {index}: {count} are visible"
            )));
        }
        Self::at(index)
    }

    /// The driver must be initialised.
    fn at(index: usize) -> Result<Self> {
        let mut device = 0;
        // SAFETY: the driver is initialised and the output is a local.
        unsafe { cuda!(cuDeviceGet(&mut device, index as i32))? };
        Ok(Self(device))
    }

    /// The GPU of the calling thread's current context, if it has one.
    pub fn current() -> Result<Option<Self>> {
        if gpu_count()? == 0 {
            return Ok(None);
        }
        let (mut context, mut device) = (null_mut(), 0);
        // SAFETY: the driver is initialised and the outputs are locals.
        unsafe {
            cuda!(cuCtxGetCurrent(&mut context))?;
            if context.is_null() {
                return Ok(None);
            }
            cuda!(cuCtxGetDevice(&mut device))?;
        }
        Ok(Some(Self(device)))
    }

    pub(crate) fn attribute(self, attribute: Attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the output is a local.
        unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, self.0))? };
        Ok(value)
    }

    /// The major number of its compute capability.
    pub fn architecture(self) -> Result<u32> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32)
    }

    /// Whether this process shares it through MPS.
    pub fn is_under_mps(self) -> bool {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|value| value != 0)
    }

    /// Identifies the GPU across processes.
    pub fn uuid(self) -> Result<[u8; 16]> {
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: the output is a local.
        unsafe { cuda!(cuDeviceGetUuid_v2(&mut uuid, self.0))? };
        Ok(zerocopy::transmute!(uuid.bytes))
    }

    /// The product's name.
    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 128];
        // SAFETY: the driver writes at most the given length.
        unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.0))? };
        Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned())
    }

    /// Fails if the driver or this GPU is too old for Genever's kernels.
    pub fn check_support(self) -> Result<()> {
        gpu_count()?;
        let major = self.architecture()?;
        if major < 8 {
            return Err(Error::Unsupported(format!(
                "{} has compute capability {major}.x, and Genever needs 8.0 or later",
                self.name()?
            )));
        }
        Ok(())
    }

    /// The context that the CUDA runtime, and so the application, uses on this GPU.
    pub fn primary_context(self) -> Result<Arc<Context>> {
        self.check_support()?;
        self.retain_primary_context()
    }

    fn retain_primary_context(self) -> Result<Arc<Context>> {
        let mut raw = null_mut();
        // SAFETY: the output is a local.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut raw, self.0))? };
        Ok(Arc::new(Context { raw, gpu: self, primary: true }))
    }

    /// A new context, which no call of the application can block. It needs about 520 MiB, and keeps half of
    /// that: Genever's kernels use no heap and print nothing, and the driver grows the stacks on demand.
    pub fn private_context(self) -> Result<Arc<Context>> {
        let mut raw = null_mut();
        // SAFETY: the outputs are locals. Creating a context pushes it, so it is popped again.
        unsafe {
            cuda!(cuCtxCreate_v2(&mut raw, 0, self.0))?;
            for limit in [
                CUlimit::CU_LIMIT_STACK_SIZE,
                CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
                CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE,
            ] {
                released(cuda!(cuCtxSetLimit(limit, 0)));
            }
            cuda!(cuCtxPopCurrent_v2(&mut null_mut()))?;
        }
        Ok(Arc::new(Context { raw, gpu: self, primary: false }))
    }
}

/// Formats a GPU's UUID as `nvidia-smi -L` prints it.
pub fn format_uuid(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// A CUDA context.
#[derive(Debug)]
pub struct Context {
    raw: CUcontext,
    gpu: Gpu,
    pub(crate) primary: bool,
}

// SAFETY: the driver allows a context to be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The primary context of the visible GPU with this index, even if [`Gpu::check_support`] fails. It is
    /// then good only for streams, memory and copies.
    pub fn primary_of_any_gpu(index: usize) -> Result<Arc<Self>> {
        let is_old_driver = matches!(gpu_count(), Err(Error::Unsupported(_)));
        let gpu = if is_old_driver { Gpu::at(index)? } else { Gpu::new(index)? };
        gpu.retain_primary_context()
    }

    /// The context's GPU.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Returns a number that no other living context has. All holders of a primary context get the same.
    pub(crate) fn id(&self) -> usize {
        self.raw as usize
    }

    /// Runs `work` with this context current, then restores the thread's state. Capture mode is
    /// relaxed meanwhile, so that `work` cannot spoil a graph that the application is capturing.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context lives as long as `self`, and `mode` is a local.
        unsafe {
            cuda!(cuCtxPushCurrent_v2(self.raw))?;
            released(cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)));
        }
        let result = work();
        // SAFETY: undoes the two calls above.
        unsafe {
            released(cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)));
            released(cuda!(cuCtxPopCurrent_v2(&mut null_mut())));
        }
        result
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made in the context holds it, so nothing uses it any more.
        released(unsafe {
            if self.primary {
                cuda!(cuDevicePrimaryCtxRelease_v2(self.gpu.0))
            } else {
                cuda!(cuCtxDestroy_v2(self.raw))
            }
        });
    }
}

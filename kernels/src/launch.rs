//! Streams, modules and kernel launches.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUfunction, CUmodule, CUresult, CUstream, CUstream_flags};
use parking_lot::Mutex;
use zerocopy::{Immutable, IntoBytes};

use crate::driver::{Result, check, cuda, released};
use crate::gpu::Context;
use crate::launch_order::capture_of;
use crate::release::release;
use crate::reservation::SmPartition;

/// A `CUstream` or `cudaStream_t` that this type does not own.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawStream(pub usize);

impl RawStream {
    pub(crate) fn raw(self) -> CUstream {
        self.0 as CUstream
    }

    /// Returns true if the driver says that the stream is capturing a graph.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn is_capturing(self) -> bool {
        // SAFETY: passed on to the caller.
        matches!(unsafe { capture_of(self) }, Ok(Some(_)))
    }
}

impl Context {
    fn create_stream(&self, partition: Option<&SmPartition>, urgent: bool) -> Result<CUstream> {
        let mut raw = null_mut();
        let mut lowest = 0;
        let mut highest = 0;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the outputs are locals.
        self.enter(|| unsafe {
            cuda!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            let priority = if urgent { highest } else { lowest };
            match partition {
                Some(partition) => partition.stream(flags, priority),
                None => cuda!(cuStreamCreateWithPriority(&mut raw, flags, priority)).map(|()| raw),
            }
        })
    }

    /// A stream for the application, whose kernels keep off the reserved SMs. The caller destroys it.
    pub fn create_compute_stream(&self) -> Result<RawStream> {
        let raw = self.create_stream(self.partitions().map(|[_, rest]| rest), false)?;
        Ok(RawStream(raw as usize))
    }
}

/// A stream of the highest priority, which does not synchronise with the default stream.
#[derive(Debug)]
pub struct Stream {
    raw: CUstream,
    context: Arc<Context>,
}

// SAFETY: the driver allows a stream to be used from any thread, also concurrently.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// Creates a stream in `context`.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { raw: context.create_stream(None, true)?, context: context.clone() })
    }

    /// Creates a stream on the reserved SMs, if the context has any.
    pub(crate) fn reserved(context: &Arc<Context>) -> Result<Self> {
        let raw = context.create_stream(context.partitions().map(|[ours, _]| ours), true)?;
        Ok(Self { raw, context: context.clone() })
    }

    /// The driver's handle, which is valid as long as `self`.
    pub fn raw(&self) -> RawStream {
        RawStream(self.raw as usize)
    }

    /// Whether all work on the stream has ended.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream lives as long as `self`.
        self.context.enter(|| match unsafe { sys::cuStreamQuery(self.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        })
    }

    /// Runs `work`, which queues something on the stream, and waits for the stream.
    pub(crate) fn finish(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.context.enter(|| {
            work()?;
            // SAFETY: the stream lives as long as `self`.
            unsafe { cuda!(cuStreamSynchronize(self.raw)) }
        })
    }

    /// Waits until all work on the stream has ended.
    pub fn wait(&self) -> Result<()> {
        self.finish(|| Ok(()))
    }

    /// Starts a copy as `cudaMemcpyAsync` does. The context is entered once for all that `copies` yields,
    /// which are a source, a target and a length each.
    ///
    /// # Safety
    /// The ranges must stay valid until the stream has passed their copy.
    pub unsafe fn start_copies(
        &self,
        mut copies: impl Iterator<Item = (u64, u64, usize)>,
    ) -> Result<()> {
        self.context.enter(|| {
            copies.try_for_each(|(source, target, length)| {
                // SAFETY: passed on to the caller.
                unsafe { cuda!(cuMemcpyAsync(target, source, length, self.raw)) }
            })
        })
    }

    /// Copies `bytes` to the GPU and waits.
    ///
    /// # Safety
    /// `address` must point to as many bytes of GPU memory that the caller may overwrite.
    pub unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the target, and `bytes` outlives the wait.
        self.finish(|| unsafe {
            cuda!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.raw))
        })
    }

    /// Fills `bytes` from the GPU.
    ///
    /// # Safety
    /// `address` must point to as many bytes of GPU memory.
    pub unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and `bytes` outlives the wait.
        self.finish(|| unsafe {
            cuda!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.raw))
        })
    }

    /// Zeroes GPU memory and waits.
    ///
    /// # Safety
    /// As for [`Stream::upload`].
    pub unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        // SAFETY: the caller vouches for the target.
        self.finish(|| unsafe { cuda!(cuMemsetD8Async(address, 0, length, self.raw)) })
    }
}

impl Drop for Stream {
    /// Waits for the stream, so that what its kernels use can be freed afterwards.
    fn drop(&mut self) {
        released(self.finish(|| Ok(())));
        // SAFETY: the stream is not used again.
        released(self.context.enter(|| unsafe { cuda!(cuStreamDestroy_v2(self.raw)) }));
    }
}

/// Loaded PTX.
#[derive(Debug)]
pub(crate) struct Module {
    raw: CUmodule,
    context: Arc<Context>,
}

// SAFETY: modules belong to a context, not to a thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

/// Embeds a PTX file as a C string.
macro_rules! ptx {
    ($name:literal) => {
        const {
            let text =
                concat!(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/ptx/", $name)), "\0");
            match std::ffi::CStr::from_bytes_with_nul(text.as_bytes()) {
                Ok(text) => text,
                Err(_) => panic!("PTX holds no NUL"),
            }
        }
    };
}
pub(crate) use ptx;

impl Module {
    pub(crate) fn load(context: &Arc<Context>, ptx: &CStr) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // SAFETY: the output is a local and the text is terminated.
        context.enter(|| unsafe { cuda!(cuModuleLoadData(&mut raw, ptx.as_ptr().cast())) })?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    /// As [`Module::load`], unless the GPU's context has the module from an earlier call. A load waits for running
    /// kernels, and compiles the PTX if the driver has not cached it.
    pub(crate) fn shared(context: &Arc<Context>, ptx: &'static CStr) -> Result<Arc<Self>> {
        type Loaded = (usize, &'static CStr, Weak<Module>);
        static LOADED: Mutex<Vec<Loaded>> = Mutex::new(Vec::new());
        let is_it = |&&(of, text, _): &&Loaded| of == context.id() && std::ptr::eq(text, ptx);
        if let Some(module) =
            LOADED.lock().iter().filter(is_it).find_map(|(.., module)| module.upgrade())
        {
            return Ok(module);
        }
        // The list is not locked meanwhile, since the load may wait for another rank of this process.
        let module = Self::load(context, ptx)?;
        let mut loaded = LOADED.lock();
        loaded.retain(|(.., module)| module.strong_count() > 0);
        loaded.push((context.id(), ptx, Arc::downgrade(&module)));
        Ok(module)
    }

    /// Loads the kernel now: a lazy load at its first launch would wait for running kernels.
    pub(crate) fn kernel(self: &Arc<Self>, name: &CStr) -> Result<Kernel> {
        let mut raw = null_mut();
        // SAFETY: the output is a local and the module lives as long as `self`.
        self.context.enter(|| unsafe {
            cuda!(cuModuleGetFunction(&mut raw, self.raw, name.as_ptr()))?;
            cuda!(cuFuncLoad(raw))
        })?;
        Ok(Kernel { raw, module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let raw = self.raw as usize;
        // SAFETY: every kernel holds its module, so none is left.
        release(&self.context, move || unsafe { cuda!(cuModuleUnload(raw as CUmodule)) });
    }
}

/// A kernel that takes one structure by value.
#[derive(Debug)]
pub(crate) struct Kernel {
    raw: CUfunction,
    module: Arc<Module>,
}

// SAFETY: as for `Module`.
unsafe impl Send for Kernel {}
// SAFETY: as for `Module`.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// # Safety
    /// `parameters` must be the structure that the kernel declares, and what it points to must
    /// stay valid until the kernel ends. The stream must exist.
    pub(crate) unsafe fn launch<P: IntoBytes + Immutable>(
        &self,
        stream: RawStream,
        blocks: u32,
        threads: u32,
        parameters: &P,
    ) -> Result<()> {
        let mut arguments = [parameters.as_bytes().as_ptr().cast_mut().cast::<c_void>()];
        let kernel = self.raw;
        let list = arguments.as_mut_ptr();
        // SAFETY: the driver copies the parameters before it returns; the caller vouches for them.
        self.module.context.enter(|| unsafe {
            cuda!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.raw(),
                list,
                null_mut()
            ))
        })
    }
}

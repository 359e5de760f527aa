//! The two kinds of memory: a GPU's, or the host's, where CPU threads take the kernels' place.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use genever_kernels::{Context, DeviceMemory, Gpu, PinnedMemory, Stream, gpu_count};
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use crate::error::{During, Error, Result};
use crate::runtime::shared_file;
use crate::settings::Settings;

/// The granularity in which the CUDA driver maps memory.
const CHUNK_BYTES: usize = 2 << 20;
/// Pooled buffers start on their own cache line, on every processor.
const ALIGNMENT: usize = 128;

/// Which processor can touch some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// The CPU.
    Host,
    /// The GPU.
    Gpu,
}

/// An address in this process that has been checked against its window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub at: u64,
    pub kind: MemoryKind,
}

/// The memory space in which kernels run and their queues live: one GPU, or the host.
#[doc(alias = "MemorySpace")]
#[derive(Clone, Debug)]
pub struct Space(Option<Arc<GpuSpace>>);

#[derive(Debug)]
struct GpuSpace {
    stream: Stream,
    device: Pool<DeviceMemory>,
    pinned: Pool<PinnedMemory>,
    context: Arc<Context>,
}

impl Space {
    /// Host memory.
    pub fn host() -> Self {
        Self(None)
    }

    /// The memory of `gpu`.
    pub fn gpu(gpu: Gpu) -> Result<Self> {
        Self::in_context(gpu.primary_context()?)
    }

    /// The memory of the GPU whose primary context this is.
    pub fn in_context(context: Arc<Context>) -> Result<Self> {
        let stream = Stream::new(&context)?;
        Ok(Self(Some(Arc::new(GpuSpace {
            stream,
            device: Pool::new(),
            pinned: Pool::new(),
            context,
        }))))
    }

    /// The calling thread's GPU, or host memory if there is no GPU or the settings say so.
    pub fn current(settings: &Settings) -> Result<Self> {
        if settings.host_memory || gpu_count()? == 0 {
            return Ok(Self::host());
        }
        let gpu = Gpu::current()?.ok_or_else(|| {
            Error::Usage(
                "this thread has no current CUDA device: call cudaSetDevice first, or set GENEVER_MEMORY=host"
                    .to_owned(),
            )
        })?;
        Self::reserving(gpu, settings)
    }

    /// The memory of `gpu`, whose SMs are reserved as the settings say.
    pub fn reserving(gpu: Gpu, settings: &Settings) -> Result<Self> {
        gpu.reserve(settings.sms)?;
        Self::gpu(gpu)
    }

    /// The kind of memory that [`Space::allocate`] returns.
    pub fn kind(&self) -> MemoryKind {
        if self.0.is_some() { MemoryKind::Gpu } else { MemoryKind::Host }
    }

    /// The application's CUDA context, on a GPU.
    pub fn context(&self) -> Option<&Arc<Context>> {
        self.0.as_ref().map(|space| &space.context)
    }

    /// The stream for copies during set-up, on a GPU.
    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.0.as_ref().map(|space| &space.stream)
    }

    /// Zeroes memory of this space.
    ///
    /// # Safety
    /// The bytes must lie in one of its buffers.
    pub(crate) unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match &self.0 {
                Some(space) => space.stream.zero(address, length)?,
                None => (address as *mut u8).write_bytes(0, length),
            }
        }
        Ok(())
    }

    /// Zeroed memory for a window: an allocation of its own, which peers can map.
    pub fn allocate(&self, length: usize) -> Result<Buffer> {
        let Some(space) = &self.0 else { return Buffer::host(length) };
        let memory = DeviceMemory::new(&space.context, length)?;
        Buffer {
            address: memory.address(),
            length,
            home: Home::Device(space.clone(), Some(memory)),
        }
        .zeroed()
    }

    /// Zeroed memory for structures that only this rank's kernels use.
    pub fn allocate_private(&self, length: usize) -> Result<Buffer> {
        let Some(space) = &self.0 else { return Buffer::host(length) };
        let grow = |length| {
            DeviceMemory::new(&space.context, length).map(|chunk| (chunk.address(), chunk))
        };
        Buffer {
            address: space.device.take(length, grow)?,
            length,
            home: Home::Device(space.clone(), None),
        }
        .zeroed()
    }

    /// Zeroed host memory that kernels can reach too.
    pub fn allocate_pinned(&self, length: usize) -> Result<Buffer> {
        let Some(space) = &self.0 else { return Buffer::host(length) };
        let grow = |length| {
            PinnedMemory::new(&space.context, length).map(|chunk| (chunk.address(), chunk))
        };
        Buffer {
            address: space.pinned.take(length, grow)?,
            length,
            home: Home::Pinned(space.clone()),
        }
        .zeroed()
    }
}

/// Cuts small buffers from large chunks. It frees no chunk before it is dropped, since freeing pinned memory
/// waits for every kernel of the application.
#[derive(Debug)]
struct Pool<Chunk>(Mutex<Vec<(RangeAllocator<u64>, Chunk)>>);

impl<Chunk> Pool<Chunk> {
    fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn padded(length: usize) -> u64 {
        length.max(1).next_multiple_of(ALIGNMENT) as u64
    }

    fn take(
        &self,
        length: usize,
        grow: impl FnOnce(usize) -> genever_kernels::Result<(u64, Chunk)>,
    ) -> Result<u64> {
        let padded = Self::padded(length);
        if let Some(range) =
            self.0.lock().iter_mut().find_map(|(free, _)| free.allocate_range(padded).ok())
        {
            return Ok(range.start);
        }
        let chunk_bytes = (padded as usize).next_multiple_of(CHUNK_BYTES);
        let (start, chunk) = grow(chunk_bytes)?;
        let mut free = RangeAllocator::new(start..start + chunk_bytes as u64);
        let range =
            free.allocate_range(padded).map_err(|error| Error::Internal(format!("{error:?}")))?;
        self.0.lock().push((free, chunk));
        Ok(range.start)
    }

    fn give_back(&self, address: u64, length: usize) {
        if let Some((free, _)) =
            self.0.lock().iter_mut().find(|(free, _)| free.initial_range().contains(&address))
        {
            free.free_range(address..address + Self::padded(length));
        }
    }
}

/// Owned memory that kernels or other threads may use, so it is never borrowed as a slice.
#[derive(Debug)]
pub struct Buffer {
    address: u64,
    length: usize,
    home: Home,
}

#[derive(Debug)]
enum Home {
    Host(#[expect(dead_code, reason = "unmaps when dropped")] MmapRaw),
    Pinned(Arc<GpuSpace>),
    /// GPU memory: its own allocation if there is one, and otherwise part of the pool.
    Device(Arc<GpuSpace>, Option<DeviceMemory>),
}

impl Buffer {
    fn host(length: usize) -> Result<Self> {
        let map =
            MmapMut::map_anon(length.max(1)).during(format_args!("allocating {length} bytes"))?;
        let map = MmapRaw::from(map);
        Ok(Self { address: map.as_mut_ptr() as u64, length, home: Home::Host(map) })
    }

    /// Returns zeroed host memory, and the file through which other processes can map it.
    pub(crate) fn shared(length: usize) -> std::io::Result<(Self, OwnedFd)> {
        let file = shared_file::create("genever-window", length)?;
        let map = shared_file::map(&file, length)?;
        Ok((Self { address: map.as_mut_ptr() as u64, length, home: Home::Host(map) }, file))
    }

    fn zeroed(self) -> Result<Self> {
        // SAFETY: the buffer is new, so nothing else uses its bytes.
        unsafe {
            match &self.home {
                Home::Device(space, _) => space.stream.zero(self.address, self.length)?,
                _ => (self.address as *mut u8).write_bytes(0, self.length),
            }
        }
        Ok(self)
    }

    /// Where the buffer starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Which processor can touch it.
    pub fn kind(&self) -> MemoryKind {
        if matches!(self.home, Home::Device(..)) { MemoryKind::Gpu } else { MemoryKind::Host }
    }

    fn locate(&self, range: Range<usize>) -> Result<u64> {
        if range.end > self.length {
            return Err(Error::Usage(format!(
                "bytes {range:?} lie outside a buffer of {}",
                self.length
            )));
        }
        Ok(self.address + range.start as u64)
    }

    /// Copies `bytes` to `offset`. Like a peer's put, it is not ordered with other accesses.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.locate(offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the range lies in the buffer, to which no reference exists.
        unsafe {
            match &self.home {
                Home::Device(space, _) => space.stream.upload(address, bytes)?,
                _ => bytes.as_ptr().copy_to_nonoverlapping(address as *mut u8, bytes.len()),
            }
        }
        Ok(())
    }

    /// Fills `bytes` from `offset`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let address = self.locate(offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the range lies in the buffer.
        unsafe {
            match &self.home {
                Home::Device(space, _) => space.stream.download(address, bytes)?,
                _ => bytes.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, bytes.len()),
            }
        }
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &self.home {
            Home::Pinned(space) => space.pinned.give_back(self.address, self.length),
            Home::Device(space, None) => space.device.give_back(self.address, self.length),
            Home::Host(_) | Home::Device(_, Some(_)) => {}
        }
    }
}

/// Lays several arrays out in one buffer.
#[derive(Debug, Default)]
pub(crate) struct Plan(pub usize);

impl Plan {
    /// Makes room for `bytes` on a cache line of their own, and returns their offset.
    pub fn add(&mut self, bytes: usize) -> usize {
        let offset = self.0.next_multiple_of(ALIGNMENT);
        self.0 = offset + bytes;
        offset
    }
}

//! Memory to register, with guards on both sides, and bytes to fill it with.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_gin_abi::nccl::{PTR_CUDA, PTR_HOST};
use libloading::Library;

const GUARD: [u8; 4096] = [0x5a; 4096];
const PAGE: usize = 4096;
const GPU_GRANULE: usize = 2 << 20;

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// From `calloc`: neither pinned nor shareable.
    Heap,
    /// From the stand-in driver's `cuMemCreate`, which the CPU can reach too.
    Gpu,
}

/// One physical allocation of the stand-in driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Segment {
    /// In GPU memory, as from `ncclMemAlloc`.
    Gpu,
    /// In GPU memory, without a handle type that can be exported.
    Unshareable,
    /// In GPU memory, imported from a descriptor. The driver refuses to export it again.
    Imported,
    /// In host memory, with access for the GPU and the CPU.
    Host,
    /// In host memory, with access for the GPU only.
    HostWithoutCpu,
}

static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: a CUDA driver is made to be loaded.
    unsafe { Library::new("libcuda.so.1") }.expect("ci/emulated-cuda is not in LD_LIBRARY_PATH")
});

/// Calls a driver function, given each argument with its C type, and asserts that it succeeds.
macro_rules! driver {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        let function = DRIVER.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes());
        assert_eq!(function.unwrap()($($argument),*), 0, "{name} failed");
    }};
}

/// The number of this rank's GPU.
fn gpu() -> c_int {
    let gpus = std::env::var("EMULATED_CUDA_GPUS").map_or(1, |count| count.parse().unwrap());
    (super::rank::index() % gpus) as c_int
}

/// Makes the emulated GPU current on this thread, as `cudaSetDevice` would.
pub(super) fn select_gpu() {
    let (mut context, mut name) = (0, [0_u8; 64]);
    // SAFETY: the types are those of cuda.h, and the outputs are large enough.
    unsafe {
        driver!(cuInit(0 => u32));
        driver!(cuDeviceGetName(name.as_mut_ptr().cast() => *mut c_char, 64 => c_int, 0 => c_int));
        driver!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, gpu() => c_int));
        driver!(cuCtxPushCurrent_v2(context => usize));
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap().to_string_lossy();
    assert!(name.contains("emulated"), "the CPU cannot play kernels in the memory of {name}");
}

/// Creates `segment` with `length` bytes, and maps it at `start`.
fn map_segment(segment: Segment, start: usize, length: usize) {
    // From cuda.h: `CUmemLocationType`, `CUmemAllocationHandleType` and `CUmemAccess_flags`.
    const DEVICE: c_int = 1;
    const HOST_NUMA: c_int = 3;
    const BY_DESCRIPTOR: c_int = 1;
    const READ_WRITE: c_int = 3;
    let on_host = matches!(segment, Segment::Host | Segment::HostWithoutCpu);
    let [place, id] = if on_host { [HOST_NUMA, 0] } else { [DEVICE, gpu()] };
    let handle_types = if segment == Segment::Unshareable { 0 } else { BY_DESCRIPTOR };
    // `CUmemAllocationProp` and `CUmemAccessDesc`.
    let properties: [c_int; 8] = [1, handle_types, place, id, 0, 0, 0, 0];
    let access = [[DEVICE, gpu(), READ_WRITE], [HOST_NUMA, 0, READ_WRITE]];
    let grants = if segment == Segment::Host { 2 } else { 1 };
    let (mut handle, mut descriptor) = (0, -1);
    // SAFETY: the types are those of cuda.h, and the caller has reserved the range.
    unsafe {
        driver!(cuMemCreate(
            &mut handle => *mut u64, length => usize, &properties => *const [c_int; 8], 0 => u64
        ));
        if segment == Segment::Imported {
            driver!(cuMemExportToShareableHandle(
                &mut descriptor => *mut c_int, handle => u64, BY_DESCRIPTOR => c_int, 0 => u64
            ));
            driver!(cuMemRelease(handle => u64));
            driver!(cuMemImportFromShareableHandle(
                &mut handle => *mut u64, descriptor as usize => usize, BY_DESCRIPTOR => c_int
            ));
            libc::close(descriptor);
        }
        driver!(cuMemMap(start => usize, length => usize, 0 => usize, handle => u64, 0 => u64));
        driver!(cuMemSetAccess(
            start => usize, length => usize, access.as_ptr() => *const [c_int; 3], grants => usize
        ));
        driver!(cuMemRelease(handle => u64));
    }
}

/// Maps segments of `length` bytes each into one range, and returns its start. `None` leaves a hole.
fn map_segments(segments: &[Option<Segment>], length: usize) -> usize {
    let (mut start, whole) = (0, segments.len() * length);
    // SAFETY: the types are those of cuda.h.
    unsafe {
        driver!(cuMemAddressReserve(
            &mut start => *mut usize, whole => usize, 0 => usize, 0 => usize, 0 => u64
        ));
    }
    for (index, segment) in segments.iter().enumerate() {
        if let Some(segment) = segment {
            map_segment(*segment, start + index * length, length);
        }
    }
    start
}

/// Zeroed bytes that the library may change at any time. Dropping them checks the guards.
pub struct Memory {
    pointer_type: c_int,
    allocation: usize,
    /// There are no segments if the memory is on the heap.
    segments: Vec<Option<Segment>>,
    segment_bytes: usize,
    length: usize,
}

impl Memory {
    /// The size of each segment of [`Memory::over`], which no other allocation of a scenario has.
    pub const SEGMENT_BYTES: usize = 3 * GPU_GRANULE;
    /// How far into its first segment such memory starts.
    pub const LEAD_BYTES: usize = GUARD.len();

    /// Allocates `length` bytes.
    pub fn new(kind: Kind, length: usize) -> Self {
        let whole = length + 2 * GUARD.len() + PAGE;
        if kind == Kind::Gpu {
            let whole = whole.next_multiple_of(GPU_GRANULE);
            return Self::mapped(vec![Some(Segment::Gpu)], whole, length, PTR_CUDA);
        }
        // SAFETY: the result is checked below.
        let allocation = unsafe { libc::calloc(1, whole) } as usize;
        assert_ne!(allocation, 0, "there is no room for {length} bytes");
        let (pointer_type, segments) = (PTR_HOST, Vec::new());
        Self { pointer_type, allocation, segments, segment_bytes: 0, length }.guarded()
    }

    /// All of `segments` but for the guards, to be registered as `pointer_type`. `None` leaves a hole.
    pub fn over(segments: &[Option<Segment>], pointer_type: c_int) -> Self {
        let length = segments.len() * Self::SEGMENT_BYTES - 2 * GUARD.len();
        let memory = Self::mapped(segments.to_vec(), Self::SEGMENT_BYTES, length, pointer_type);
        // The driver leaves junk in the first page of each.
        for index in (1..segments.len()).filter(|&index| segments[index].is_some()) {
            memory.write(index * Self::SEGMENT_BYTES - Self::LEAD_BYTES, &[0; PAGE]);
        }
        memory
    }

    fn mapped(
        segments: Vec<Option<Segment>>,
        segment_bytes: usize,
        length: usize,
        pointer_type: c_int,
    ) -> Self {
        let allocation = map_segments(&segments, segment_bytes);
        Self { pointer_type, allocation, segments, segment_bytes, length }.guarded()
    }

    fn guarded(self) -> Self {
        // SAFETY: the guards lie in the allocation, which nobody else knows yet.
        self.guards().into_iter().for_each(|guard| unsafe { guard.write(GUARD) });
        self
    }

    /// The memory starts on a page boundary, as NCCL's windows do.
    fn start(&self) -> usize {
        (self.allocation + GUARD.len()).next_multiple_of(PAGE)
    }

    fn guards(&self) -> [*mut [u8; GUARD.len()]; 2] {
        [(self.start() - GUARD.len()) as *mut _, self.span(self.length, 0).cast()]
    }

    /// The address of `length` bytes at `offset`.
    pub fn span(&self, offset: usize, length: usize) -> *mut c_void {
        assert!(offset + length <= self.length);
        (self.start() + offset) as *mut c_void
    }

    /// The size in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// NCCL's name for the kind.
    pub fn pointer_type(&self) -> c_int {
        self.pointer_type
    }

    /// Copies `bytes` in.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.span(offset, bytes.len()).cast::<u8>();
        // SAFETY: `span` has checked the range.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies bytes out.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let source = self.span(offset, length).cast::<u8>();
        // SAFETY: `span` has checked the range.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), length) };
        bytes
    }

    /// Reads a signal.
    pub fn word(&self, offset: usize) -> u64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is in range and aligned.
        unsafe { AtomicU64::from_ptr(self.span(offset, 8).cast()) }.load(Ordering::Acquire)
    }

    /// Asserts that `expected` lies at `offset`.
    #[track_caller]
    pub fn expect(&self, offset: usize, expected: &[u8]) {
        let (found, length) = (self.span(offset, expected.len()), expected.len());
        // SAFETY: `span` has checked the range.
        if unsafe { libc::memcmp(found, expected.as_ptr().cast(), length) } != 0 {
            assert_same(&self.read(offset, length), expected);
            panic!("the bytes at {offset} were wrong, and have changed since");
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the guards lie in the allocation.
        let intact = self.guards().map(|guard| unsafe { guard.read() } == GUARD);
        assert_eq!(intact, [true; 2], "bytes before or after a buffer have changed");
        // SAFETY: this frees what `new` allocated, in the same way.
        unsafe {
            if self.segments.is_empty() {
                return libc::free(self.allocation as *mut c_void);
            }
            let Self { allocation, segment_bytes, ref segments, .. } = *self;
            for index in (0..segments.len()).filter(|&index| segments[index].is_some()) {
                let start = allocation + index * segment_bytes;
                driver!(cuMemUnmap(start => usize, segment_bytes => usize));
            }
            let whole = segments.len() * segment_bytes;
            driver!(cuMemAddressFree(allocation => usize, whole => usize));
        }
    }
}

/// Random bytes that every rank can compute from the same `seeds`.
pub fn pattern(seeds: &[usize], length: usize) -> Vec<u8> {
    let mix = |seed, &part| fastrand::Rng::with_seed(seed ^ part as u64).u64(..);
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seeds.iter().fold(0, mix)).fill(&mut bytes);
    bytes
}

/// Like `assert_eq!`, but names the first difference instead of printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        let at =
            found.iter().zip(expected).position(|(found, expected)| found != expected).unwrap();
        panic!("byte {at} of {} is {:#04x}, not {:#04x}", found.len(), found[at], expected[at]);
    }
}

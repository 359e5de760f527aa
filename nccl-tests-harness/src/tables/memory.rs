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

/// Makes the emulated GPU current on this thread, as `cudaSetDevice` would.
pub(super) fn select_gpu() {
    let (mut context, mut name) = (0, [0_u8; 64]);
    // SAFETY: the types are those of cuda.h, and the outputs are large enough.
    unsafe {
        driver!(cuInit(0 => u32));
        driver!(cuDeviceGetName(name.as_mut_ptr().cast() => *mut c_char, 64 => c_int, 0 => c_int));
        driver!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, 0 => c_int));
        driver!(cuCtxPushCurrent_v2(context => usize));
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap().to_string_lossy();
    assert!(name.contains("emulated"), "the CPU cannot play kernels in the memory of {name}");
}

/// Allocates as `ncclMemAlloc` does.
fn allocate_on_gpu(length: usize) -> usize {
    // `CUmemAllocationProp`: pinned, shareable by descriptor, on device 0.
    let properties: [u32; 8] = [1, 1, 1, 0, 0, 0, 0, 0];
    // `CUmemAccessDesc`: device 0 may read and write.
    let access: [u32; 3] = [1, 0, 3];
    let (mut handle, mut start) = (0, 0);
    // SAFETY: the types are those of cuda.h.
    unsafe {
        driver!(cuMemCreate(
            &mut handle => *mut u64, length => usize, &properties => *const [u32; 8], 0 => u64
        ));
        driver!(cuMemAddressReserve(
            &mut start => *mut usize, length => usize, 0 => usize, 0 => usize, 0 => u64
        ));
        driver!(cuMemMap(start => usize, length => usize, 0 => usize, handle => u64, 0 => u64));
        driver!(cuMemSetAccess(
            start => usize, length => usize, &access => *const [u32; 3], 1 => usize
        ));
        driver!(cuMemRelease(handle => u64));
    }
    start
}

/// Zeroed bytes that the library may change at any time. Dropping them checks the guards.
pub struct Memory {
    kind: Kind,
    allocation: usize,
    length: usize,
}

impl Memory {
    /// Allocates `length` bytes.
    pub fn new(kind: Kind, length: usize) -> Self {
        let mut memory = Self { kind, allocation: 0, length };
        memory.allocation = match kind {
            // SAFETY: the result is checked below.
            Kind::Heap => (unsafe { libc::calloc(1, memory.whole()) }) as usize,
            Kind::Gpu => allocate_on_gpu(memory.whole()),
        };
        assert_ne!(memory.allocation, 0, "there is no room for {length} bytes");
        // SAFETY: the guards lie in the allocation, which nobody else knows yet.
        memory.guards().into_iter().for_each(|guard| unsafe { guard.write(GUARD) });
        memory
    }

    fn whole(&self) -> usize {
        let bytes = self.length + 2 * GUARD.len() + PAGE;
        if self.kind == Kind::Gpu { bytes.next_multiple_of(GPU_GRANULE) } else { bytes }
    }

    /// On a page, as NCCL's windows are.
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
        if self.kind == Kind::Gpu { PTR_CUDA } else { PTR_HOST }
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
        assert_same(&self.read(offset, expected.len()), expected);
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the guards lie in the allocation.
        let intact = self.guards().map(|guard| unsafe { guard.read() } == GUARD);
        assert_eq!(intact, [true; 2], "bytes before or after a buffer have changed");
        // SAFETY: this frees what `new` allocated, in the same way.
        unsafe {
            if self.kind == Kind::Heap {
                return libc::free(self.allocation as *mut c_void);
            }
            driver!(cuMemUnmap(self.allocation => usize, self.whole() => usize));
            driver!(cuMemAddressFree(self.allocation => usize, self.whole() => usize));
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

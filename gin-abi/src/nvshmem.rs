//! The interface between NVSHMEM's host library and a transport, in its major versions 3 and 4.
//!
//! NVSHMEM leaves some fields of its arguments unset. Those that a transport may not read are `MaybeUninit`.

use core::ffi::{c_int, c_void};
use core::fmt::{self, Display};
use core::mem::MaybeUninit;
use core::ops::RangeInclusive;

/// The SONAME of NVSHMEM's host library.
pub const HOST_LIBRARY: &str = "libnvshmem_host.so.3";
/// The host library's function of the type [`GetRelease`].
pub const GET_RELEASE: &str = "nvshmemx_vendor_get_version_info";
/// NVSHMEM opens its GPU-initiated transport by this name, followed by the interface's major version.
pub const TRANSPORT_STEM: &str = "nvshmem_transport_ibgda.so.";
/// The major versions of the interface in NVSHMEM's releases up to 3.9, whether they are supported or not.
pub const KNOWN_MAJORS: RangeInclusive<c_int> = 3..=7;
/// The releases for which [`Release::supported_major`] gives a version, in words.
pub const SUPPORTED: &str = "3.4.5 and 3.5";

/// Writes the three numbers of a [`Release`].
pub type GetRelease = unsafe extern "C" fn(*mut c_int, *mut c_int, *mut c_int);

/// The major, minor and patch numbers of an NVSHMEM release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release(pub [c_int; 3]);

impl Release {
    /// The major version of this release's interface, if it is one that this module describes. Releases
    /// before 3.4.5 give their interface the number 3 too.
    pub fn supported_major(self) -> Option<c_int> {
        match self.0 {
            [3, 4, 5] => Some(3),
            [3, 5, _] => Some(4),
            _ => None,
        }
    }
}

impl Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(formatter, "{major}.{minor}.{patch}")
    }
}

/// An interface's version is its major version times this, plus its minor version times 100, plus its patch.
pub const VERSION_SCALE: c_int = 10_000;
/// `NVSHMEM_TRANSPORT_LIB_CODE_IBGDA`: kernels post to the transport's queues themselves.
pub const TYPE_IBGDA: c_int = 1;
/// `NVSHMEM_TRANSPORT_ATTR_CONNECTED`: NVSHMEM calls `connect_endpoints`.
pub const ATTRIBUTE_CONNECTED: c_int = 2;
/// The capabilities to write, read and apply atomics from the CPU.
pub const CPU_CAPABILITIES: c_int = 0x70;
/// The same from the GPU.
pub const GPU_CAPABILITIES: c_int = 0x380;
/// `NVSHMEMX_ERROR_INTERNAL`. Success is 0.
pub const ERROR_INTERNAL: c_int = 7;

/// `nvshmemi_op_t`.
pub mod rma {
    use core::ffi::c_int;

    /// Writes from registered memory.
    pub const PUT: c_int = 1;
    /// Writes one element, from memory that is not registered.
    pub const P: c_int = 2;
    /// Reads into registered memory.
    pub const GET: c_int = 4;
    /// Reads one element into registered memory.
    pub const G: c_int = 5;
}

/// `nvshmemi_amo_t`. Each has the meaning of the OpenSHMEM call of its name.
#[expect(missing_docs, reason = "the module's comment covers them")]
pub mod amo {
    use core::ffi::c_int;

    pub const INC: c_int = 2;
    pub const SET: c_int = 3;
    pub const ADD: c_int = 4;
    pub const AND: c_int = 5;
    pub const OR: c_int = 6;
    pub const XOR: c_int = 7;
    pub const SIGNAL: c_int = 8;
    pub const SIGNAL_SET: c_int = 9;
    pub const SIGNAL_ADD: c_int = 10;
    /// This one and all that follow return the old value.
    pub const FETCH: c_int = 12;
    pub const FETCH_INC: c_int = 13;
    pub const FETCH_ADD: c_int = 14;
    pub const FETCH_AND: c_int = 15;
    pub const FETCH_OR: c_int = 16;
    pub const FETCH_XOR: c_int = 17;
    pub const SWAP: c_int = 18;
    pub const COMPARE_SWAP: c_int = 19;
}

/// `nvshmem_mem_handle_t`: what a transport says of a registration. NVSHMEM passes the heap's to all ranks,
/// and takes one that is all zeros for none. It is aligned to one byte only.
pub type MemoryHandle = [u8; 512];

/// The start of `bootstrap_handle_t`.
#[repr(C)]
#[derive(Debug)]
pub struct Bootstrap {
    /// The version of the bootstrap's interface.
    pub version: c_int,
    /// This rank, the number of ranks, and the same two within the host.
    pub ranks: [c_int; 4],
    /// Takes so many bytes from each rank, and gives them all to every rank.
    pub allgather:
        Option<unsafe extern "C" fn(*const c_void, *mut c_void, c_int, *mut Bootstrap) -> c_int>,
}

/// `rma_verb_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RmaVerb {
    /// One of [`rma`].
    pub desc: c_int,
    /// If not 0, the call may return before the operation is complete.
    pub is_nbi: c_int,
    /// Whether there is a stream, and the stream.
    pub stream: MaybeUninit<[u64; 2]>,
}

/// `rma_memdesc_t`: one end of an operation.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The address in its owner's process.
    pub ptr: u64,
    /// An offset, whose base differs between callers.
    pub offset: MaybeUninit<u64>,
    /// The owner's handle. It is null for the source of [`rma::P`].
    pub handle: *const MemoryHandle,
}

/// `rma_bytesdesc_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RmaBytes {
    /// The number of elements.
    pub nelems: usize,
    /// The size of one.
    pub elembytes: c_int,
    /// NVSHMEM gives a remote transport only contiguous elements.
    pub strides: MaybeUninit<[isize; 2]>,
}

/// `amo_verb_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AmoVerb {
    /// One of [`amo`].
    pub desc: c_int,
    /// Flags that follow from `desc`.
    pub flags: [MaybeUninit<c_int>; 3],
}

/// `amo_memdesc_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AmoTarget {
    /// The word.
    pub remote_memdesc: Memory,
    /// For transports whose atomics do not complete on a quiet.
    pub retflag: u64,
    /// Where the old value goes.
    pub retptr: u64,
    /// Pointers to the operands, which NVSHMEM leaves null.
    pub operands: [u64; 2],
    /// The operand.
    pub val: u64,
    /// What [`amo::COMPARE_SWAP`] expects.
    pub cmp: u64,
    /// The handle of the memory at `retptr`.
    pub ret_handle: *const MemoryHandle,
}

/// `amo_bytesdesc_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AmoBytes {
    /// The type of the word.
    pub name_type: MaybeUninit<c_int>,
    /// Its size.
    pub elembytes: c_int,
}

/// A `std::vector` of libstdc++, with which NVSHMEM is built.
#[repr(C)]
#[derive(Debug)]
pub struct Vector<T> {
    /// The first element.
    pub begin: *const T,
    /// Behind the last element.
    pub end: *const T,
    /// Behind the allocation.
    pub capacity: *const T,
}

/// The start of `nvshmem_transport`, in both versions. Every operation takes a pointer to it.
#[repr(C)]
#[derive(Debug)]
pub struct Head {
    /// The interface's version.
    pub api_version: c_int,
    /// [`TYPE_IBGDA`].
    pub kind: c_int,
    /// NVSHMEM's record of the capabilities toward each rank.
    pub cap: *mut c_int,
}

/// The fields of `nvshmem_transport` that lie behind the operations in version 3, and before them in
/// version 4. NVSHMEM sets its own after `nvshmemt_init` has returned.
#[repr(C)]
#[derive(Debug)]
pub struct Body {
    /// From NVSHMEM.
    pub boot_handle: *mut Bootstrap,
    /// The transport's own.
    pub state: *mut c_void,
    /// From NVSHMEM: what it copies to the constant memory of each module.
    pub type_specific_shared_state: *mut crate::ibgda::State,
    /// NVSHMEM's own.
    pub cache_handle: *mut c_void,
    /// The PCI paths of the devices among which NVSHMEM chooses.
    pub device_pci_paths: *mut c_void,
    /// [`ATTRIBUTE_CONNECTED`].
    pub attr: c_int,
    /// With 0, the transport chooses its device itself.
    pub n_devices: c_int,
    /// If true, an atomic's old value has landed once a quiet has returned.
    pub atomics_complete_on_quiet: bool,
    /// If true, NVSHMEM calls `finalize`.
    pub is_successfully_initialized: bool,
    /// If false, NVSHMEM's proxy thread serves kernels that do not post themselves.
    pub no_proxy: bool,
    /// From NVSHMEM: where this rank's symmetric heap starts.
    pub heap_base: u64,
    /// From NVSHMEM: the size of a chunk of the heap, for which kernels look up one key.
    pub log2_cumem_granularity: usize,
    /// The most bytes in one call of `rma`.
    pub max_op_len: u64,
    /// The old values of narrower atomics land big-endian.
    pub atomic_host_endian_min_size: u32,
    /// From NVSHMEM: this transport's place among the transports.
    pub index: c_int,
    /// From NVSHMEM: this rank.
    pub my_pe: c_int,
    /// From NVSHMEM: the number of ranks.
    pub n_pes: c_int,
    /// From NVSHMEM: two maps that describe the application's own symmetric buffers.
    pub maps: [*mut c_void; 2],
}

/// The operations from `get_mem_handle` to `quiet`, which both versions share. In `rma`, `amo` and `quiet`
/// the first number is the peer, and the last names the caller's queue.
#[repr(C)]
#[derive(Debug)]
pub struct Operations {
    /// Registers memory. That is collective, unless the last argument is true.
    pub get_mem_handle:
        unsafe extern "C" fn(*mut MemoryHandle, u64, usize, *mut Head, bool) -> c_int,
    /// Ends a registration.
    pub release_mem_handle: unsafe extern "C" fn(*const MemoryHandle, *mut Head) -> c_int,
    /// Frees the transport.
    pub finalize: unsafe extern "C" fn(*mut Head) -> c_int,
    /// Prints the transport's variables.
    pub show_info: extern "C" fn(*mut Head, c_int) -> c_int,
    /// The proxy thread calls this in a loop, and ends the process if it fails.
    pub progress: unsafe extern "C" fn(*mut Head) -> c_int,
    /// Starts a write or a read. The remote end comes first.
    pub rma: unsafe extern "C" fn(
        *mut Head,
        c_int,
        RmaVerb,
        *const Memory,
        *const Memory,
        RmaBytes,
        c_int,
    ) -> c_int,
    /// Starts an atomic.
    pub amo: unsafe extern "C" fn(
        *mut Head,
        c_int,
        *mut c_void,
        AmoVerb,
        *const AmoTarget,
        AmoBytes,
        c_int,
    ) -> c_int,
    /// If there is none, NVSHMEM takes the operations to one peer to be ordered.
    pub fence: Option<unsafe extern "C" fn()>,
    /// Waits for the operations to a peer.
    pub quiet: unsafe extern "C" fn(*mut Head, c_int, c_int) -> c_int,
}

/// The operations from `enforce_cst` on, which both versions share.
#[repr(C)]
#[derive(Debug)]
pub struct LastOperations {
    /// Two flushes for a transport whose completed writes may not be visible yet.
    pub enforce_cst: [Option<unsafe extern "C" fn()>; 2],
    /// Takes every rank's handles of a piece of the heap, with their stride, and its offset and size.
    pub add_device_remote_mem_handles:
        unsafe extern "C" fn(*mut Head, c_int, *const MemoryHandle, u64, usize) -> c_int,
}

/// Writes the capabilities toward a peer.
pub type CanReachPeer = unsafe extern "C" fn(*mut c_int, *mut c_void, *mut Head) -> c_int;

/// Starts writes, and then an atomic that takes effect after them.
pub type PutSignal = unsafe extern "C" fn(
    *mut Head,
    c_int,
    RmaVerb,
    *const Vector<Memory>,
    *const Vector<Memory>,
    *const Vector<RmaBytes>,
    AmoVerb,
    *const AmoTarget,
    AmoBytes,
    c_int,
) -> c_int;

/// `nvshmem_transport` in version 3.
#[repr(C)]
#[derive(Debug)]
pub struct TransportV3 {
    /// The version and the type.
    pub head: Head,
    /// The first operation.
    pub can_reach_peer: CanReachPeer,
    /// Connects all ranks. It takes the devices that NVSHMEM has chosen.
    pub connect_endpoints: unsafe extern "C" fn(*mut Head, *const c_int, c_int) -> c_int,
    /// Most operations.
    pub operations: Operations,
    /// The other operations.
    pub last: LastOperations,
    /// The other fields.
    pub body: Body,
}

/// `nvshmem_transport` in version 4.
#[repr(C)]
#[derive(Debug)]
pub struct TransportV4 {
    /// The version and the type.
    pub head: Head,
    /// The other fields.
    pub body: Body,
    /// The first operation.
    pub can_reach_peer: CanReachPeer,
    /// As in version 3. `nvshmemx_qp_create` calls it again, with an array of queue indices and its length.
    /// The array starts out naming the default queues.
    pub connect_endpoints:
        unsafe extern "C" fn(*mut Head, *const c_int, c_int, *mut c_int, c_int) -> c_int,
    /// Most operations.
    pub operations: Operations,
    /// The proxy thread calls this without checking for null.
    pub put_signal: PutSignal,
    /// The other operations.
    pub last: LastOperations,
}

const _: () = assert!(size_of::<TransportV3>() == 240 && size_of::<TransportV4>() == 248);

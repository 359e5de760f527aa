//! Types that all of NCCL's plugin tables share.

use core::ffi::{c_char, c_int, c_ulong, c_void};

/// `ncclResult_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    /// `ncclSuccess`.
    pub const SUCCESS: Self = Self(0);
    /// `ncclUnhandledCudaError`.
    pub const CUDA_ERROR: Self = Self(1);
    /// `ncclSystemError`.
    pub const SYSTEM_ERROR: Self = Self(2);
    /// `ncclInternalError`.
    pub const INTERNAL_ERROR: Self = Self(3);
    /// `ncclInvalidUsage`.
    pub const INVALID_USAGE: Self = Self(5);
    /// `ncclRemoteError`.
    pub const REMOTE_ERROR: Self = Self(6);
}

/// `ncclDebugLogger_t`: level, subsystems, file, line, then `printf` arguments.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// `NCCL_LOG_WARN`.
pub const LOG_WARN: c_int = 2;
/// `NCCL_LOG_INFO`.
pub const LOG_INFO: c_int = 3;
/// The `NCCL_INIT` logging subsystem.
pub const SUBSYSTEM_INIT: c_ulong = 0x1;
/// The `NCCL_NET` logging subsystem.
pub const SUBSYSTEM_NET: c_ulong = 0x10;

/// `NCCL_PTR_HOST`.
pub const PTR_HOST: c_int = 0x1;
/// `NCCL_PTR_CUDA`.
pub const PTR_CUDA: c_int = 0x2;
/// `NCCL_PTR_DMABUF`.
pub const PTR_DMABUF: c_int = 0x4;

/// `NCCL_NET_DEVICE_HOST`: a net device without device code.
pub const DEVICE_HOST: c_int = 0;
/// `NCCL_NET_DEVICE_GIN_PROXY`.
pub const DEVICE_GIN_PROXY: c_int = 2;
/// `NCCL_NET_DEVICE_GIN_GDAKI`.
pub const DEVICE_GIN_GDAKI: c_int = 3;

/// `NCCL_NET_HANDLE_MAXSIZE`: the bytes that `listen` may write and NCCL carries to the peers.
pub const HANDLE_BYTES: usize = 128;
/// `NCCL_NET_MAX_REQUESTS`: outstanding requests on one connection, for each grouped receive.
pub const MAX_REQUESTS: usize = 32;

/// An object of the plugin, which NCCL only hands back.
pub type Opaque = *mut c_void;

/// `ncclNetDeviceHandle_v11_t`.
#[repr(C)]
#[derive(Debug)]
pub struct DeviceHandle {
    /// One of the `DEVICE_*` constants.
    pub device_type: c_int,
    /// Version of the device code's layouts.
    pub device_version: c_int,
    /// What kernels receive: for GDA-KI, the array of contexts.
    pub handle: *mut c_void,
    /// Unused by GIN.
    pub size: usize,
    /// Whether NCCL must run a thread that calls `ginProgress`.
    pub needs_proxy_progress: c_int,
}

/// `ncclNetProperties_v10_t` with room for `FUSED` physical devices. Later versions extend it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Properties<const FUSED: usize> {
    /// Identifies the device in NCCL's topology.
    pub name: *const c_char,
    /// The device's folder under `/sys`, or null.
    pub pci_path: *const c_char,
    /// Identifies the chip.
    pub guid: u64,
    /// A mask of the `PTR_*` constants.
    pub ptr_support: c_int,
    /// Whether a registration serves every connection.
    pub reg_is_global: c_int,
    /// Whether every receive into GPU memory needs `iflush`.
    pub force_flush: c_int,
    /// In Mb/s.
    pub speed: c_int,
    /// The port's number.
    pub port: c_int,
    /// In microseconds; 0 leaves NCCL's default.
    pub latency: f32,
    /// The most connections.
    pub max_comms: c_int,
    /// The most buffers in one grouped receive.
    pub max_recvs: c_int,
    /// One of the `DEVICE_*` constants.
    pub device_type: c_int,
    /// Version of the device code.
    pub device_version: c_int,
    /// `vProps.ndevs`.
    pub fused_count: c_int,
    /// `vProps.devs`.
    pub fused: [c_int; FUSED],
    /// The largest point-to-point message.
    pub max_p2p_bytes: usize,
    /// The largest collective message.
    pub max_coll_bytes: usize,
}

/// `ncclNetProperties_v10_t`.
pub type PropertiesV10 = Properties<4>;

/// `ncclNetProperties_v11_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV11 {
    /// The fields of version 10.
    pub base: Properties<4>,
    /// Requests in one multi-request.
    pub max_multi_request_size: c_int,
}

/// `ncclNetProperties_v12_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PropertiesV12 {
    /// The fields of version 10, with a longer list of fused devices.
    pub base: Properties<8>,
    /// Requests in one multi-request.
    pub max_multi_request_size: c_int,
    /// -1 when unset.
    pub rail_id: i16,
    /// -1 when unset.
    pub plane_id: i16,
}

const _: () = {
    use core::mem::offset_of;
    assert!(
        size_of::<DeviceHandle>() == 32 && offset_of!(DeviceHandle, needs_proxy_progress) == 24
    );
    assert!(
        size_of::<PropertiesV11>() == 112 && offset_of!(PropertiesV11, base.max_p2p_bytes) == 88
    );
    assert!(
        size_of::<PropertiesV12>() == 128 && offset_of!(PropertiesV12, base.max_p2p_bytes) == 104
    );
    assert!(offset_of!(PropertiesV12, rail_id) == 124);
};

/// `devices(count)`.
pub type Devices = unsafe extern "C" fn(*mut c_int) -> Status;
/// `getProperties(device, properties)`.
pub type GetProperties<P> = unsafe extern "C" fn(c_int, *mut P) -> Status;
/// `listen(context, device, handle, listener)`.
pub type Listen = unsafe extern "C" fn(Opaque, c_int, *mut c_void, *mut Opaque) -> Status;
/// A call that takes one object: the `close*`, `destroy*`, `*Progress` and `finalize` slots.
pub type Call = unsafe extern "C" fn(Opaque) -> Status;
/// `deregMr(connection, region)`.
pub type Deregister = unsafe extern "C" fn(Opaque, Opaque) -> Status;
/// A slot that Genever leaves null.
pub type Unused = Option<unsafe extern "C" fn()>;

/// A table's `name` slot: a C string that lives as long as the library.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct Name(pub &'static c_char);

//! The GIN table, `ncclGin_v11_t` to `ncclGin_v15_t`. Slots carry NCCL's names in snake case.

#![allow(missing_docs, reason = "the slots are NCCL's, and its plugin headers describe them")]

use core::ffi::{c_int, c_void};

use crate::nccl::{
    Call, Deregister, DeviceHandle, Devices, GetProperties, Listen, Logger, Name, Opaque,
    PropertiesV11, PropertiesV12, Status, Unused,
};

/// `NCCL_NET_MR_FLAG_FORCE_SO`: the region must not use relaxed ordering.
pub const STRICT_ORDERING: u64 = 1;

/// `init(context, communicator id, logger)`.
pub type Init = unsafe extern "C" fn(*mut Opaque, u64, Option<Logger>) -> Status;
/// `connect(context, handles, ranks, rank, listener, group)`.
pub type Connect =
    unsafe extern "C" fn(Opaque, *const *const c_void, c_int, c_int, Opaque, *mut Opaque) -> Status;
/// `createContext(group, config, context, device handle)`.
pub type CreateContext<C> =
    unsafe extern "C" fn(Opaque, *const C, *mut Opaque, *mut *mut DeviceHandle) -> Status;
/// `queryLastError(context, has error)`.
pub type QueryLastError = unsafe extern "C" fn(Opaque, *mut bool) -> Status;

/// `ncclGinConfig_v13_t`. Counts are for each context.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConfigV13 {
    pub signals: c_int,
    pub counters: c_int,
    pub contexts: c_int,
    /// 0 asks for the default.
    pub queue_depth: c_int,
    /// -1 when unset.
    pub traffic_class: c_int,
}

/// `ncclGinConfig_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConfigV14 {
    pub base: ConfigV13,
    /// Names the device layout that the application's kernels were compiled with.
    pub backend_version: c_int,
    /// Only the ranks at a multiple of this distance from the caller will be addressed.
    pub rank_stride: c_int,
}

/// `ncclGinConfig_v15_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConfigV15 {
    pub base: ConfigV13,
    pub backend_version: c_int,
    /// The ranks that will be addressed, numbered as in `connect`.
    pub peers: *const c_int,
    pub peer_count: c_int,
}

/// `ncclGinProperties_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FeaturesV14 {
    pub strong_signals: bool,
    pub signals_by_address: bool,
}

/// `ncclGinProperties_v15_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FeaturesV15 {
    pub base: FeaturesV14,
    /// 0 for GDA-KI.
    pub barrier_options: u32,
}

/// The run of slots from `regMrSym` to `closeListen`, which all versions share.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Windows {
    /// `(group, data, size, type, flags, window, device window)`
    pub reg_mr_sym: unsafe extern "C" fn(
        Opaque,
        *mut c_void,
        usize,
        c_int,
        u64,
        *mut Opaque,
        *mut Opaque,
    ) -> Status,
    /// `(group, data, size, type, offset, fd, flags, window, device window)`
    pub reg_mr_sym_dma_buf: unsafe extern "C" fn(
        Opaque,
        *mut c_void,
        usize,
        c_int,
        u64,
        c_int,
        u64,
        *mut Opaque,
        *mut Opaque,
    ) -> Status,
    pub dereg_mr_sym: Deregister,
    pub destroy_context: Call,
    pub close_coll: Call,
    pub close_listen: Call,
}

/// The last three slots of every GIN and RMA table.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Upkeep {
    pub progress: Call,
    pub query_last_error: QueryLastError,
    pub finalize: Call,
}

/// The shape of versions 11 to 13, whose `PROXY` slots (`iput` to `test`) serve proxy backends only.
#[repr(C)]
pub struct EarlyTable<P, ConnectFn, CreateFn, const PROXY: usize> {
    pub name: Name,
    pub init: Init,
    pub devices: Devices,
    pub get_properties: GetProperties<P>,
    pub listen: Listen,
    pub connect: ConnectFn,
    pub create_context: CreateFn,
    pub windows: Windows,
    pub proxy: [Unused; PROXY],
    pub upkeep: Upkeep,
}

/// `ncclGin_v11_t`. `createContext` takes `(group, signals, counters, context, device handle)`.
pub type TableV11 = EarlyTable<
    PropertiesV11,
    Connect,
    unsafe extern "C" fn(Opaque, c_int, c_int, *mut Opaque, *mut *mut DeviceHandle) -> Status,
    3,
>;

/// `ncclGin_v12_t`. `connect` gains a connection count and the queue depth after the rank, and
/// `createContext` a context count after the counters.
pub type TableV12 = EarlyTable<
    PropertiesV11,
    unsafe extern "C" fn(
        Opaque,
        *const *const c_void,
        c_int,
        c_int,
        c_int,
        c_int,
        Opaque,
        *mut Opaque,
    ) -> Status,
    unsafe extern "C" fn(
        Opaque,
        c_int,
        c_int,
        c_int,
        *mut Opaque,
        *mut *mut DeviceHandle,
    ) -> Status,
    3,
>;

/// `ncclGin_v13_t`.
pub type TableV13 = EarlyTable<PropertiesV12, Connect, CreateContext<ConfigV13>, 5>;

/// The shape of versions 14 and 15.
#[repr(C)]
pub struct Table<Features, ConnectFn, Config> {
    pub name: Name,
    pub init: Init,
    pub devices: Devices,
    pub get_gin_properties: unsafe extern "C" fn(*mut Features) -> Status,
    pub get_properties: GetProperties<PropertiesV12>,
    pub listen: Listen,
    pub connect: ConnectFn,
    pub create_context: CreateContext<Config>,
    pub windows: Windows,
    pub upkeep: Upkeep,
}

/// `ncclGin_v14_t`.
pub type TableV14 = Table<FeaturesV14, Connect, ConfigV14>;

/// `ncclGin_v15_t`. `connect` gains the communicator's abort flag as its last argument.
pub type TableV15 = Table<
    FeaturesV15,
    unsafe extern "C" fn(
        Opaque,
        *const *const c_void,
        c_int,
        c_int,
        Opaque,
        *mut Opaque,
        *const u32,
    ) -> Status,
    ConfigV15,
>;

const _: () = {
    use core::mem::offset_of;
    assert!(size_of::<TableV11>() == 19 * 8 && size_of::<TableV12>() == 19 * 8);
    assert!(size_of::<TableV13>() == 21 * 8);
    assert!(size_of::<TableV14>() == 17 * 8 && size_of::<TableV15>() == 17 * 8);
    assert!(
        offset_of!(ConfigV14, backend_version) == 20 && offset_of!(ConfigV15, peer_count) == 32
    );
    assert!(offset_of!(FeaturesV15, barrier_options) == 4);
};

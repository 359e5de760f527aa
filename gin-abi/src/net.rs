//! The net table, `ncclNet_v10_t` to `ncclNet_v12_t`. Slots carry NCCL's names in snake case.

#![allow(missing_docs, reason = "the slots are NCCL's, and its plugin manual describes them")]

use core::ffi::{c_int, c_void};

use crate::nccl::{
    Call, Deregister, DeviceHandle, Devices, GetProperties, Listen, Logger, Name, Opaque,
    PropertiesV10, Status, Unused,
};

/// `ncclNetCommConfig_t`.
#[repr(C)]
pub struct Config {
    /// -1 when unset.
    pub traffic_class: c_int,
}

type DeviceOut = *mut *mut DeviceHandle;

/// The run of slots from `accept` to `makeVDevice`, which all versions share.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Transfers {
    /// `(listener, connection, device handle)`
    pub accept: unsafe extern "C" fn(Opaque, *mut Opaque, DeviceOut) -> Status,
    /// `(connection, data, size, type, region)`
    pub reg_mr: unsafe extern "C" fn(Opaque, *mut c_void, usize, c_int, *mut Opaque) -> Status,
    /// `(connection, data, size, type, offset, fd, region)`
    pub reg_mr_dma_buf:
        unsafe extern "C" fn(Opaque, *mut c_void, usize, c_int, u64, c_int, *mut Opaque) -> Status,
    pub dereg_mr: Deregister,
    /// `(connection, data, size, tag, region, profiler handle, request)`
    pub isend: unsafe extern "C" fn(
        Opaque,
        *mut c_void,
        usize,
        c_int,
        Opaque,
        Opaque,
        *mut Opaque,
    ) -> Status,
    /// `(connection, count, data, sizes, tags, regions, profiler handles, request)`
    pub irecv: unsafe extern "C" fn(
        Opaque,
        c_int,
        *mut *mut c_void,
        *mut usize,
        *mut c_int,
        *mut Opaque,
        *mut Opaque,
        *mut Opaque,
    ) -> Status,
    /// `(connection, count, data, sizes, regions, request)`
    pub iflush: unsafe extern "C" fn(
        Opaque,
        c_int,
        *mut *mut c_void,
        *mut c_int,
        *mut Opaque,
        *mut Opaque,
    ) -> Status,
    /// `(request, done, sizes)`
    pub test: unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Status,
    pub close_send: Call,
    pub close_recv: Call,
    pub close_listen: Call,
    pub get_device_mr: Unused,
    pub irecv_consumed: Unused,
    pub make_v_device: Unused,
}

/// `ncclNet_v10_t`.
#[repr(C)]
pub struct TableV10 {
    pub name: Name,
    /// `(logger, profiler callback)`
    pub init: unsafe extern "C" fn(Option<Logger>, Unused) -> Status,
    pub devices: Devices,
    pub get_properties: GetProperties<PropertiesV10>,
    /// `(device, handle, listener)`
    pub listen: unsafe extern "C" fn(c_int, *mut c_void, *mut Opaque) -> Status,
    /// `(device, config, handle, connection, device handle)`
    pub connect:
        unsafe extern "C" fn(c_int, *const Config, *mut c_void, *mut Opaque, DeviceOut) -> Status,
    pub transfers: Transfers,
}

/// `ncclNet_v11_t` and `ncclNet_v12_t`, which differ in their properties `P` alone.
#[repr(C)]
pub struct TableV11<P> {
    pub name: Name,
    /// `(context, communicator id, config, logger, profiler callback)`
    pub init:
        unsafe extern "C" fn(*mut Opaque, u64, *const Config, Option<Logger>, Unused) -> Status,
    pub devices: Devices,
    pub get_properties: GetProperties<P>,
    pub listen: Listen,
    /// `(context, device, handle, connection, device handle)`
    pub connect: unsafe extern "C" fn(Opaque, c_int, *mut c_void, *mut Opaque, DeviceOut) -> Status,
    pub transfers: Transfers,
    pub finalize: Call,
    pub set_net_attr: Unused,
}

const _: () = assert!(size_of::<TableV10>() == 20 * 8 && size_of::<TableV11<()>>() == 22 * 8);

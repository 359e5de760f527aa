//! The RMA table, `ncclRma_v14_t` and `ncclRma_v17_t`: one-sided operations that the CPU posts.

#![allow(missing_docs, reason = "the slots are NCCL's, and its plugin headers describe them")]

use core::ffi::{c_int, c_void};

use crate::gin::{Connect, Init, Upkeep};
use crate::nccl::{
    Call, Deregister, Devices, GetProperties, Listen, Name, Opaque, PropertiesV12, Status,
};

/// `NCCL_NET_SIGNAL_OP_INC`.
pub const SIGNAL_INCREMENT: u32 = 1;
/// `NCCL_NET_SIGNAL_OP_ADD`.
pub const SIGNAL_ADD: u32 = 2;

/// `ncclRmaConfig_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub contexts: c_int,
    pub traffic_class: c_int,
    pub rank_stride: c_int,
}

/// `(context, index, source offset, source, size, target offset, target, rank, request)`
pub type Transfer = unsafe extern "C" fn(
    Opaque,
    c_int,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    *mut Opaque,
) -> Status;

/// The `regMrSym` slot of both versions.
pub type Register =
    unsafe extern "C" fn(Opaque, *mut c_void, usize, c_int, u64, *mut Opaque) -> Status;

/// The `regMrSymDmaBuf` slot of both versions.
pub type RegisterDmaBuf =
    unsafe extern "C" fn(Opaque, *mut c_void, usize, c_int, u64, c_int, u64, *mut Opaque) -> Status;

/// `ncclRma_v14_t`.
#[repr(C)]
pub struct TableV14 {
    pub name: Name,
    pub init: Init,
    pub devices: Devices,
    pub get_properties: GetProperties<PropertiesV12>,
    pub listen: Listen,
    pub connect: Connect,
    /// `(group, config, context)`
    pub create_context: unsafe extern "C" fn(Opaque, *const Config, *mut Opaque) -> Status,
    /// `(group, data, size, type, flags, window)`
    pub reg_mr_sym: Register,
    /// `(group, data, size, type, offset, fd, flags, window)`
    pub reg_mr_sym_dma_buf: RegisterDmaBuf,
    pub dereg_mr_sym: Deregister,
    pub destroy_context: Call,
    pub close_coll: Call,
    pub close_listen: Call,
    pub iput: Transfer,
    /// The arguments of `iput`, with `(offset, window, value, operation, strong)` of the signal
    /// before the request.
    pub iput_signal: unsafe extern "C" fn(
        Opaque,
        c_int,
        u64,
        Opaque,
        usize,
        u64,
        Opaque,
        u32,
        u64,
        Opaque,
        u64,
        u32,
        bool,
        *mut Opaque,
    ) -> Status,
    /// The source is the peer's window.
    pub iget: Transfer,
    /// `(context, index, window, rank, request)`
    pub iflush: unsafe extern "C" fn(Opaque, c_int, Opaque, u32, *mut Opaque) -> Status,
    /// `(group, request, done)`
    pub test: unsafe extern "C" fn(Opaque, Opaque, *mut c_int) -> Status,
    pub upkeep: Upkeep,
}

/// `ncclRmaConfig_v17_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConfigV17 {
    pub contexts: c_int,
    pub traffic_class: c_int,
    /// The ranks that will be addressed, numbered as in `connect`.
    pub peers: *const c_int,
    pub peer_count: c_int,
}

/// `ncclRmaProperties_v16_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FeaturesV16 {
    pub flushes_all_puts_on_any_signal: bool,
}

/// A [`Transfer`] with `optFlags` before the request.
pub type FlaggedTransfer = unsafe extern "C" fn(
    Opaque,
    c_int,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    u32,
    *mut Opaque,
) -> Status;

/// `ncclRma_v17_t`. Slots without a comment are those of [`TableV14`].
#[repr(C)]
pub struct TableV17 {
    pub name: Name,
    pub init: Init,
    pub devices: Devices,
    /// `(group, features)`
    pub get_rma_properties: unsafe extern "C" fn(Opaque, *mut FeaturesV16) -> Status,
    pub get_properties: GetProperties<PropertiesV12>,
    pub listen: Listen,
    /// Gains the communicator's abort flag as its last argument.
    pub connect: unsafe extern "C" fn(
        Opaque,
        *const *const c_void,
        c_int,
        c_int,
        Opaque,
        *mut Opaque,
        *const u32,
    ) -> Status,
    /// `(group, config, context)`
    pub create_context: unsafe extern "C" fn(Opaque, *const ConfigV17, *mut Opaque) -> Status,
    pub reg_mr_sym: Register,
    pub reg_mr_sym_dma_buf: RegisterDmaBuf,
    pub dereg_mr_sym: Deregister,
    pub destroy_context: Call,
    pub close_coll: Call,
    pub close_listen: Call,
    pub iput: FlaggedTransfer,
    /// Gains `optFlags` before the request.
    pub iput_signal: unsafe extern "C" fn(
        Opaque,
        c_int,
        u64,
        Opaque,
        usize,
        u64,
        Opaque,
        u32,
        u64,
        Opaque,
        u64,
        u32,
        bool,
        u32,
        *mut Opaque,
    ) -> Status,
    pub iget: FlaggedTransfer,
    pub iflush: unsafe extern "C" fn(Opaque, c_int, Opaque, u32, *mut Opaque) -> Status,
    pub test: unsafe extern "C" fn(Opaque, Opaque, *mut c_int) -> Status,
    pub upkeep: Upkeep,
}

const _: () = {
    assert!(size_of::<TableV14>() == 21 * 8 && size_of::<TableV17>() == 22 * 8);
    assert!(core::mem::offset_of!(ConfigV17, peer_count) == 16);
};

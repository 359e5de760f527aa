//! The GIN tables, of the GDA-KI type: kernels write the work requests.
//!
//! Each NCCL release takes the highest table version that it knows. From version 14, NCCL passes
//! the device layout that the application was built for. Up to version 13 it cannot, and refuses
//! applications built for an older layout, so there the table's version determines the layout.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use genever_gin_abi::gin::{
    ConfigV13, ConfigV14, ConfigV15, EarlyTable, FeaturesV14, FeaturesV15, Table, TableV11,
    TableV12, TableV13, TableV14, TableV15, Upkeep, Windows,
};
use genever_gin_abi::nccl::{DEVICE_GIN_GDAKI, DeviceHandle, Opaque, Status};
use genever_transport::{Group, Layout, Peers, QueueOptions, Queues, Result};

use crate::edge::{NAME, Output, entry, input, unsigned};
use crate::group::{self, Connect};
use crate::net::devices::init_gin_without_merging;
use crate::properties::{self, Version};
use crate::{objects, process};

#[unsafe(export_name = "ncclGinPlugin_v11")]
static V11: TableV11 = early_table(group::connect, create_context_v11);

#[unsafe(export_name = "ncclGinPlugin_v12")]
static V12: TableV12 =
    EarlyTable { init: init_gin_without_merging, ..early_table(connect_v12, create_context_v12) };

#[unsafe(export_name = "ncclGinPlugin_v13")]
static V13: TableV13 = EarlyTable {
    init: init_gin_without_merging,
    ..early_table(group::connect, create_context_v13)
};

#[unsafe(export_name = "ncclGinPlugin_v14")]
static V14: TableV14 = table(features_v14, group::connect, create_context_v14);

#[unsafe(export_name = "ncclGinPlugin_v15")]
static V15: TableV15 = table(features_v15, group::connect_abortably, create_context_v15);

const WINDOWS: Windows = Windows {
    reg_mr_sym: register,
    reg_mr_sym_dma_buf: register_dma_buf,
    dereg_mr_sym: objects::close_child,
    destroy_context: objects::close,
    close_coll: objects::close,
    close_listen: objects::close,
};

const UPKEEP: Upkeep = Upkeep {
    progress: process::nothing_to_do,
    query_last_error: group::query_last_error::<Context>,
    finalize: process::nothing_to_do,
};

const FEATURES: FeaturesV14 = FeaturesV14 { strong_signals: true, signals_by_address: true };

const fn early_table<P: Version, C, F, const PROXY: usize>(
    connect: C,
    create_context: F,
) -> EarlyTable<P, C, F, PROXY> {
    EarlyTable {
        name: NAME,
        init: process::init,
        devices: process::gin_devices,
        get_properties: properties::get::<P, DEVICE_GIN_GDAKI>,
        listen: group::listen,
        connect,
        create_context,
        windows: WINDOWS,
        proxy: [None; PROXY],
        upkeep: UPKEEP,
    }
}

const fn table<Features, C, Config>(
    get_gin_properties: unsafe extern "C" fn(*mut Features) -> Status,
    connect: C,
    create_context: genever_gin_abi::gin::CreateContext<Config>,
) -> Table<Features, C, Config> {
    Table {
        name: NAME,
        init: process::init,
        devices: process::gin_devices,
        get_gin_properties,
        get_properties: properties::get::<_, DEVICE_GIN_GDAKI>,
        listen: group::listen,
        connect,
        create_context,
        windows: WINDOWS,
        upkeep: UPKEEP,
    }
}

/// NCCL's `ginCtx`.
struct Context {
    queues: Queues,
    handle: DeviceHandle,
}

// SAFETY: the handle's pointer is only an address for kernels, and the handle never changes.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl AsRef<Queues> for Context {
    fn as_ref(&self) -> &Queues {
        &self.queues
    }
}

unsafe extern "C" fn features_v14(features: *mut FeaturesV14) -> Status {
    entry("getGinProperties", || {
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(features) }.map(|features| features.set(FEATURES))
    })
}

unsafe extern "C" fn features_v15(features: *mut FeaturesV15) -> Status {
    let all = FeaturesV15 { base: FEATURES, barrier_options: 0 };
    // SAFETY: the caller follows NCCL's API contract.
    entry("getGinProperties", || unsafe { Output::new(features) }.map(|features| features.set(all)))
}

unsafe extern "C" fn connect_v12(
    _: Opaque,
    handles: *const *const c_void,
    ranks: c_int,
    rank: c_int,
    _contexts: c_int,
    queue_depth: c_int,
    listening: Opaque,
    connection: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        Connect { handles, ranks, rank, listening, connection }.run(queue_depth, std::ptr::null())
    }
}

/// The body of every `createContext`. `request` receives the queue depth that `connect` was given,
/// and returns the device layout, the configuration and the peers.
///
/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn create_context(
    connection: Opaque,
    context: *mut Opaque,
    handle: *mut *mut DeviceHandle,
    request: impl FnOnce(c_int) -> Result<(Layout, ConfigV13, Peers)>,
) -> Status {
    entry("createContext", || {
        // SAFETY: passed on to the caller.
        let (context_output, handle_output) =
            unsafe { (Output::new(context)?, Output::new(handle)?) };
        let group::Connection { group, queue_depth } = &*group::find(connection)?;
        let (layout, config, peers) = request(*queue_depth)?;
        let options = QueueOptions {
            layout,
            contexts: unsigned(config.contexts, "number of contexts")?,
            signals: unsigned(config.signals, "number of signals")?,
            counters: unsigned(config.counters, "number of counters")?,
            depth: unsigned(config.queue_depth, "queue depth")?,
            traffic_class: config.traffic_class,
            ..QueueOptions::default()
        };
        let queues = Queues::with_peers(group, &options, &peers)?;
        let handle = DeviceHandle {
            device_type: DEVICE_GIN_GDAKI,
            device_version: if layout == Layout::V0 { 100 } else { 200 },
            handle: queues.device_handle() as *mut c_void,
            size: 0,
            needs_proxy_progress: 0,
        };
        let context = Arc::new(Context { queues, handle });
        handle_output.set((&raw const context.handle).cast_mut());
        context_output.set(objects::keep(connection, context));
        Ok(())
    })
}

unsafe extern "C" fn create_context_v11(
    connection: Opaque,
    signals: c_int,
    counters: c_int,
    context: *mut Opaque,
    handle: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { create_context_v12(connection, signals, counters, 1, context, handle) }
}

unsafe extern "C" fn create_context_v12(
    connection: Opaque,
    signals: c_int,
    counters: c_int,
    contexts: c_int,
    context: *mut Opaque,
    handle: *mut *mut DeviceHandle,
) -> Status {
    let request = |queue_depth| {
        let config = ConfigV13 { signals, counters, contexts, queue_depth, traffic_class: -1 };
        Ok((Layout::V0, config, Peers::All))
    };
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { create_context(connection, context, handle, request) }
}

unsafe extern "C" fn create_context_v13(
    connection: Opaque,
    config: *const ConfigV13,
    context: *mut Opaque,
    handle: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_context(connection, context, handle, |_| {
            Ok((Layout::V1, *input(config, "configuration")?, Peers::All))
        })
    }
}

unsafe extern "C" fn create_context_v14(
    connection: Opaque,
    config: *const ConfigV14,
    context: *mut Opaque,
    handle: *mut *mut DeviceHandle,
) -> Status {
    let request = |config: &ConfigV14| {
        let layout = Layout::of_backend_version(config.backend_version)?;
        Ok((layout, config.base, group::strided_peers(config.rank_stride)?))
    };
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_context(connection, context, handle, |_| request(input(config, "configuration")?))
    }
}

unsafe extern "C" fn create_context_v15(
    connection: Opaque,
    config: *const ConfigV15,
    context: *mut Opaque,
    handle: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_context(connection, context, handle, |_| {
            let config = input(config, "configuration")?;
            let layout = Layout::of_backend_version(config.backend_version)?;
            Ok((layout, config.base, group::listed_peers(config.peers, config.peer_count)?))
        })
    }
}

unsafe extern "C" fn register(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    flags: u64,
    window: *mut Opaque,
    device_window: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    entry("regMrSym", || unsafe {
        let (window_output, device_window) = (Output::new(window)?, Output::new(device_window)?);
        let registrar = Group::register_for_kernels;
        let window = group::register(registrar, connection, data, size, pointer_type, flags)?;
        device_window.set(window.device_handle() as Opaque);
        window_output.set(objects::keep(connection, window));
        Ok(())
    })
}

/// Ignores the dma-buf: the transport registers memory by its address.
unsafe extern "C" fn register_dma_buf(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    _offset: u64,
    _descriptor: c_int,
    flags: u64,
    window: *mut Opaque,
    device_window: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { register(connection, data, size, pointer_type, flags, window, device_window) }
}

//! The net tables, which carry NCCL's own rings and trees.

mod data;
pub mod devices;

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Once, Weak};

use genever_gin_abi::nccl::{
    DEVICE_HOST, DeviceHandle, Logger, Opaque, PropertiesV11, PropertiesV12, Status, Unused,
};
use genever_gin_abi::net::{Config, TableV10, TableV11, Transfers};
use genever_transport::net::{self, Acceptor, Connector, MAX_REQUESTS, Network};
use genever_transport::{Device, Handle, Result, is_forked};
use parking_lot::Mutex;

use crate::edge::{NAME, Output, entry, memory_kind, read_handle};
use crate::objects;
use crate::process::{self, process};
use crate::properties::{self, Version};

#[unsafe(export_name = "ncclNetPlugin_v10")]
static mut V10: TableV10 = TableV10 {
    name: NAME,
    init: init_v10,
    devices: devices::count,
    get_properties: properties::get::<_, DEVICE_HOST>,
    listen: listen_v10,
    connect: connect_v10,
    transfers: Transfers { make_v_device: devices::merge_slot::<4>(), ..TRANSFERS },
};

#[unsafe(export_name = "ncclNetPlugin_v11")]
static mut V11: TableV11<PropertiesV11> = table::<_, 4>();

#[unsafe(export_name = "ncclNetPlugin_v12")]
static mut V12: TableV11<PropertiesV12> = table::<_, 8>();

const fn table<P: Version, const FUSED: usize>() -> TableV11<P> {
    TableV11 {
        name: NAME,
        init: init_v11,
        devices: devices::count,
        get_properties: properties::get::<P, DEVICE_HOST>,
        listen: listen_v11,
        connect: connect_v11,
        transfers: Transfers { make_v_device: devices::merge_slot::<FUSED>(), ..TRANSFERS },
        finalize,
        set_net_attr: None,
    }
}

const TRANSFERS: Transfers = Transfers {
    accept,
    reg_mr: register,
    reg_mr_dma_buf: register_dma_buf,
    dereg_mr: objects::close_child,
    isend: data::send,
    irecv: data::receive,
    iflush: data::flush,
    test: data::test,
    close_send: objects::close,
    close_recv: objects::close,
    close_listen: objects::close,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: None,
};

/// NCCL's `sendComm` or `recvComm`.
struct Connection {
    inner: Mutex<net::Connection>,
    /// Kept outside the lock, because NCCL registers memory while data calls run.
    device: Device,
    /// The object that NCCL holds for each request id. It names the connection, because `test`
    /// receives only the request.
    requests: [Request; MAX_REQUESTS],
}

/// NCCL's `listenComm`.
struct Listening {
    acceptor: Mutex<Acceptor>,
    device: &'static Device,
}

struct Request {
    connection: usize,
    id: usize,
}

fn keep(inner: net::Connection, device: &Device) -> Opaque {
    let device = inner.device(device);
    let connection = Arc::new_cyclic(|weak: &Weak<Connection>| Connection {
        inner: Mutex::new(inner),
        device,
        requests: std::array::from_fn(|id| Request { connection: weak.as_ptr() as usize, id }),
    });
    objects::keep(null_mut(), connection)
}

/// Returns the process's [`Network`], whose threads live as long as any listener or connection.
fn network() -> Result<Arc<Network>> {
    static NETWORK: Mutex<Weak<Network>> = Mutex::new(Weak::new());
    process()?.net_carrier().warn_of_ignored_settings();
    let mut shared = NETWORK.lock();
    let settings = &process()?.settings;
    let network = shared.upgrade().unwrap_or_else(|| Network::new(settings));
    *shared = Arc::downgrade(&network);
    Ok(network)
}

/// The body of every `init`. Over TCP it empties `makeVDevice`, as NCCL's socket transport does, so that NCCL
/// ignores an `NCCL_NET_FORCE_MERGE` that names RDMA ports.
fn start(logger: Option<Logger>) -> Result<()> {
    static WITHDRAWN: Once = Once::new();
    process::start(logger)?;
    if process()?.adapter(0)?.device.identity().is_none() {
        // SAFETY: nothing here reads the tables, and NCCL reads this slot only after an `init` has returned.
        WITHDRAWN.call_once(|| unsafe {
            V10.transfers.make_v_device = None;
            V11.transfers.make_v_device = None;
            V12.transfers.make_v_device = None;
        });
    }
    Ok(())
}

extern "C" fn init_v10(logger: Option<Logger>, _profiler: Unused) -> Status {
    entry("init", || start(logger).map(|()| devices::start_afresh()))
}

/// The context that `init` returns is a number, not an address. Its upper half is a serial number,
/// and its lower half is the communicator's traffic class plus this bias.
const CLASS_BIAS: c_int = 2;

/// The connections that are still being made, by handle, each with the context that asked for it.
static PENDING_CONNECTS: LazyLock<Mutex<HashMap<Handle, (usize, Connector)>>> =
    LazyLock::new(Mutex::default);

/// # Safety
/// `config` is null or valid.
unsafe fn traffic_class(config: *const Config) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe { config.as_ref() }.map_or(-1, |config| config.traffic_class.max(-1))
}

unsafe extern "C" fn init_v11(
    context: *mut Opaque,
    _communicator: u64,
    config: *const Config,
    logger: Option<Logger>,
    _profiler: Unused,
) -> Status {
    static CONTEXTS: AtomicUsize = AtomicUsize::new(1);
    entry("init", || {
        start(logger)?;
        // SAFETY: the caller follows NCCL's API contract.
        let (output, class) = unsafe { (Output::new(context)?, traffic_class(config)) };
        devices::open_context();
        let serial = CONTEXTS.fetch_add(1, Ordering::Relaxed);
        output.set(std::ptr::without_provenance_mut(
            serial << 32 | class.wrapping_add(CLASS_BIAS) as u32 as usize,
        ));
        Ok(())
    })
}

/// Drops the context's unfinished connections, which an aborted communicator leaves behind.
extern "C" fn finalize(context: Opaque) -> Status {
    entry("finalize", || {
        if !is_forked() {
            devices::close_context();
            PENDING_CONNECTS.lock().retain(|_, (owner, _)| *owner != context.addr());
        }
        Ok(())
    })
}

unsafe extern "C" fn listen_v10(
    device: c_int,
    handle: *mut c_void,
    listening: *mut Opaque,
) -> Status {
    let open = || {
        let device = &devices::adapter(device)?.device;
        let acceptor = network()?.listen(device)?;
        Ok((acceptor.handle(), Listening { acceptor: Mutex::new(acceptor), device }))
    };
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { objects::listen(handle, listening, open) }
}

unsafe extern "C" fn listen_v11(
    _: Opaque,
    device: c_int,
    handle: *mut c_void,
    listening: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { listen_v10(device, handle, listening) }
}

unsafe extern "C" fn connect_v10(
    device: c_int,
    config: *const Config,
    handle: *mut c_void,
    connection: *mut Opaque,
    _: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { connect(0, device, traffic_class(config), handle, connection) }
}

/// NCCL calls this again with the same handle until it has a connection.
///
/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn connect(
    context: usize,
    device: c_int,
    class: c_int,
    handle: *mut c_void,
    connection: *mut Opaque,
) -> Status {
    entry("connect", || {
        // SAFETY: the caller follows NCCL's API contract.
        let (handle, output) = unsafe { (read_handle(handle)?, Output::new(connection)?) };
        output.set(null_mut());
        let begun = PENDING_CONNECTS.lock().remove(&handle).map(|(_, connector)| connector);
        let device = &devices::adapter(device)?.device;
        let mut connector = begun.map_or_else(|| network()?.connect(device, &handle, class), Ok)?;
        match connector.poll()? {
            Some(connection) => output.set(keep(connection, device)),
            None => drop(PENDING_CONNECTS.lock().insert(handle, (context, connector))),
        }
        Ok(())
    })
}

unsafe extern "C" fn connect_v11(
    context: Opaque,
    device: c_int,
    handle: *mut c_void,
    connection: *mut Opaque,
    _: *mut *mut DeviceHandle,
) -> Status {
    let class = (context.addr() as c_int).wrapping_sub(CLASS_BIAS);
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { connect(context.addr(), device, class, handle, connection) }
}

unsafe extern "C" fn accept(
    listening: Opaque,
    connection: *mut Opaque,
    _: *mut *mut DeviceHandle,
) -> Status {
    entry("accept", || {
        // SAFETY: the caller follows NCCL's API contract.
        let output = unsafe { Output::new(connection)? };
        let listening = objects::find::<Listening>(listening, "listener")?;
        let accepted = listening.acceptor.lock().poll()?;
        output.set(accepted.map_or(null_mut(), |inner| keep(inner, listening.device)));
        Ok(())
    })
}

unsafe extern "C" fn register(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    region: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { register_dma_buf(connection, data, size, pointer_type, 0, -1, region) }
}

/// Sets `region` to null if the device needs no registration.
unsafe extern "C" fn register_dma_buf(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    offset: u64,
    descriptor: c_int,
    region: *mut Opaque,
) -> Status {
    // SAFETY: by NCCL's API contract, the pointers are valid and the descriptor stays open during
    // the call.
    entry("regMr", || unsafe {
        let output = Output::new(region)?;
        let device = &objects::find::<Connection>(connection, "connection")?.device;
        let dma_buf = (descriptor >= 0).then(|| (BorrowedFd::borrow_raw(descriptor), offset));
        let region = device.register(data as u64, size, memory_kind(pointer_type)?, dma_buf)?;
        output.set(region.map_or(null_mut(), |region| objects::keep(connection, Arc::new(region))));
        Ok(())
    })
}

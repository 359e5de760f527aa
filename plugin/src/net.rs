//! The net tables, which carry NCCL's own rings and trees.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Weak};

use genever_gin_abi::nccl::{
    DEVICE_HOST, DeviceHandle, HANDLE_BYTES, Logger, Opaque, PropertiesV11, PropertiesV12, Status,
    Unused,
};
use genever_gin_abi::net::{Config, TableV10, TableV11, Transfers};
use genever_transport::net::{self, Acceptor, Connector, MAX_REQUESTS, Network};
use genever_transport::{Error, Handle, MemoryKind, Result};
use parking_lot::Mutex;

use crate::edge::{NAME, Output, entry, input, memory_kind, read_handle};
use crate::objects;
use crate::process::{self, process};
use crate::properties::{self, Version};

#[unsafe(export_name = "ncclNetPlugin_v10")]
static V10: TableV10 = TableV10 {
    name: NAME,
    init: init_v10,
    devices: process::devices,
    get_properties: properties::get::<_, DEVICE_HOST>,
    listen: listen_v10,
    connect: connect_v10,
    transfers: TRANSFERS,
};

#[unsafe(export_name = "ncclNetPlugin_v11")]
static V11: TableV11<PropertiesV11> = table();

#[unsafe(export_name = "ncclNetPlugin_v12")]
static V12: TableV11<PropertiesV12> = table();

const fn table<P: Version>() -> TableV11<P> {
    TableV11 {
        name: NAME,
        init: init_v11,
        devices: process::devices,
        get_properties: properties::get::<P, DEVICE_HOST>,
        listen: listen_v11,
        connect: connect_v11,
        transfers: TRANSFERS,
        finalize: process::nothing_to_do,
        set_net_attr: None,
    }
}

const TRANSFERS: Transfers = Transfers {
    accept,
    reg_mr: register,
    reg_mr_dma_buf: register_dma_buf,
    dereg_mr: objects::close_child,
    isend: send,
    irecv: receive,
    iflush: flush,
    test,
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
    /// What NCCL gets for each request id: `test` is given nothing else.
    requests: [Request; MAX_REQUESTS],
}

struct Request {
    connection: usize,
    id: usize,
}

fn keep(inner: net::Connection) -> Opaque {
    let connection = Arc::new_cyclic(|weak: &Weak<Connection>| Connection {
        inner: Mutex::new(inner),
        requests: std::array::from_fn(|id| Request { connection: weak.as_ptr() as usize, id }),
    });
    objects::keep(null_mut(), connection)
}

/// The workers live as long as any listener or connection.
fn network() -> Result<Arc<Network>> {
    static NETWORK: Mutex<Weak<Network>> = Mutex::new(Weak::new());
    let mut shared = NETWORK.lock();
    let network = shared.upgrade().map_or_else(|| Network::new(&process()?.settings), Ok)?;
    *shared = Arc::downgrade(&network);
    Ok(network)
}

extern "C" fn init_v10(logger: Option<Logger>, _profiler: Unused) -> Status {
    entry("init", || process::start(logger))
}

unsafe extern "C" fn init_v11(
    context: *mut Opaque,
    communicator: u64,
    _: *const Config,
    logger: Option<Logger>,
    _profiler: Unused,
) -> Status {
    // SAFETY: NCCL's terms.
    unsafe { process::init(context, communicator, logger) }
}

unsafe extern "C" fn listen_v10(
    device: c_int,
    handle: *mut c_void,
    listening: *mut Opaque,
) -> Status {
    entry("listen", || {
        // SAFETY: NCCL's terms.
        let (handle, listening) =
            unsafe { (Output::<[u8; HANDLE_BYTES]>::new(handle.cast())?, Output::new(listening)?) };
        let acceptor = network()?.listen(&process()?.adapter(device)?.device)?;
        handle.set(acceptor.handle().to_bytes());
        listening.set(objects::keep(null_mut(), Arc::new(Mutex::new(acceptor))));
        Ok(())
    })
}

unsafe extern "C" fn listen_v11(
    _: Opaque,
    device: c_int,
    handle: *mut c_void,
    listening: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's terms.
    unsafe { listen_v10(device, handle, listening) }
}

/// NCCL calls this again with the same handle until it has a connection.
unsafe extern "C" fn connect_v10(
    _device: c_int,
    _: *const Config,
    handle: *mut c_void,
    connection: *mut Opaque,
    _: *mut *mut DeviceHandle,
) -> Status {
    static UNDER_WAY: LazyLock<Mutex<HashMap<Handle, Connector>>> = LazyLock::new(Mutex::default);
    entry("connect", || {
        // SAFETY: NCCL's terms.
        let (handle, output) = unsafe { (read_handle(handle)?, Output::new(connection)?) };
        output.set(null_mut());
        let begun = UNDER_WAY.lock().remove(&handle);
        let mut connector = begun.map_or_else(|| network()?.connect(&handle), Ok)?;
        match connector.poll()? {
            Some(connection) => output.set(keep(connection)),
            None => drop(UNDER_WAY.lock().insert(handle, connector)),
        }
        Ok(())
    })
}

unsafe extern "C" fn connect_v11(
    _: Opaque,
    device: c_int,
    handle: *mut c_void,
    connection: *mut Opaque,
    device_handle: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: NCCL's terms.
    unsafe { connect_v10(device, std::ptr::null(), handle, connection, device_handle) }
}

unsafe extern "C" fn accept(
    listening: Opaque,
    connection: *mut Opaque,
    _: *mut *mut DeviceHandle,
) -> Status {
    entry("accept", || {
        // SAFETY: NCCL's terms.
        let output = unsafe { Output::new(connection)? };
        output.set(
            objects::find::<Mutex<Acceptor>>(listening, "listener")?
                .lock()
                .poll()?
                .map_or(null_mut(), keep),
        );
        Ok(())
    })
}

unsafe extern "C" fn register(
    _: Opaque,
    _: *mut c_void,
    _: usize,
    pointer_type: c_int,
    region: *mut Opaque,
) -> Status {
    entry("regMr", || {
        if memory_kind(pointer_type)? != MemoryKind::Host {
            return Err(Error::Usage("over TCP the net table takes host memory only".to_owned()));
        }
        // SAFETY: NCCL's terms.
        unsafe { Output::new(region)? }.set(null_mut());
        Ok(())
    })
}

unsafe extern "C" fn register_dma_buf(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    _offset: u64,
    _descriptor: c_int,
    region: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's terms.
    unsafe { register(connection, data, size, pointer_type, region) }
}

/// # Safety
/// NCCL's terms.
unsafe fn post(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    request: *mut Opaque,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        let (connection, output) =
            (input(connection.cast::<Connection>(), "connection")?, Output::new(request)?);
        let id = connection.inner.lock().post(data as u64, size)?;
        output.set(
            id.map_or(null_mut(), |id| (&raw const connection.requests[id]).cast_mut().cast()),
        );
    }
    Ok(())
}

unsafe extern "C" fn send(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    _tag: c_int,
    _region: Opaque,
    _profiler: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's terms.
    entry("isend", || unsafe { post(connection, data, size, request) })
}

unsafe extern "C" fn receive(
    connection: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    _tags: *mut c_int,
    _regions: *mut Opaque,
    _profiler: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    entry("irecv", || {
        if count != 1 {
            return Err(Error::Usage(format!("a receive takes 1 buffer, not {count}")));
        }
        // SAFETY: NCCL's terms.
        unsafe {
            post(
                connection,
                *input(data, "list of buffers")?,
                *input(sizes, "list of sizes")?,
                request,
            )
        }
    })
}

unsafe extern "C" fn flush(
    _: Opaque,
    _: c_int,
    _: *mut *mut c_void,
    _: *mut c_int,
    _: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's terms.
    entry("iflush", || unsafe { Output::new(request) }.map(|request| request.set(null_mut())))
}

unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: NCCL's terms; a request lies within its connection.
    entry("test", || unsafe {
        let (request, done) = (input(request.cast::<Request>(), "request")?, Output::new(done)?);
        let size = (*(request.connection as *const Connection)).inner.lock().test(request.id)?;
        done.set(size.is_some().into());
        if let Some(size) = size.filter(|_| !sizes.is_null()) {
            sizes.write(size as c_int);
        }
        Ok(())
    })
}

//! The RMA tables, on which `ncclPutSignal` and NCCL's proxy backend run. Their calls post the same work
//! requests as kernels do, to queues in host memory.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use genever_gin_abi::gin::Upkeep;
use genever_gin_abi::nccl::{DEVICE_GIN_PROXY, MAX_REQUESTS, Opaque, Status};
use genever_gin_abi::rma::{
    Config, ConfigV17, FeaturesV16, SIGNAL_ADD, SIGNAL_INCREMENT, TableV14, TableV17,
};
use genever_transport::{
    Error, Group, Peers, Place, Poster, QueueOptions, Queues, Result, Ticket, Window,
};
use parking_lot::Mutex;

use crate::edge::{NAME, Output, entry, input, unsigned};
use crate::{group, objects, process, properties};

/// Our `maxRecvs`, by which NCCL multiplies the requests that it keeps outstanding on one queue.
pub const REQUEST_GROUPS: usize = 2;
const REQUESTS_PER_QUEUE: usize = REQUEST_GROUPS * MAX_REQUESTS;

#[unsafe(export_name = "ncclRmaPlugin_v14")]
static V14: TableV14 = TableV14 {
    name: NAME,
    init: process::init,
    devices: process::devices,
    get_properties: properties::get::<_, DEVICE_GIN_PROXY>,
    listen: group::listen,
    connect: group::connect,
    create_context: create_context_v14,
    reg_mr_sym: register,
    reg_mr_sym_dma_buf: register_dma_buf,
    dereg_mr_sym: objects::close_child,
    destroy_context: objects::close,
    close_coll: objects::close,
    close_listen: objects::close,
    iput: put,
    iput_signal: put_signal,
    iget: get,
    iflush: flush,
    test,
    upkeep: UPKEEP,
};

/// NCCL 2.32.7 tells only this version which peers it will address.
#[unsafe(export_name = "ncclRmaPlugin_v17")]
static V17: TableV17 = TableV17 {
    name: NAME,
    init: process::init,
    devices: process::devices,
    get_rma_properties: features,
    get_properties: properties::get::<_, DEVICE_GIN_PROXY>,
    listen: group::listen,
    connect: group::connect_abortably,
    create_context: create_context_v17,
    reg_mr_sym: register,
    reg_mr_sym_dma_buf: register_dma_buf,
    dereg_mr_sym: objects::close_child,
    destroy_context: objects::close,
    close_coll: objects::close,
    close_listen: objects::close,
    iput: put_v15,
    iput_signal: put_signal_v15,
    iget: get_v15,
    iflush: flush,
    test,
    upkeep: UPKEEP,
};

const UPKEEP: Upkeep = Upkeep {
    progress: process::nothing_to_do,
    query_last_error: group::query_last_error::<Context>,
    finalize: process::nothing_to_do,
};

/// NCCL's `rmaCtx`.
struct Context {
    poster: Arc<Poster>,
    /// The requests of each queue, indexed by [`Ticket::queue`].
    queues: Vec<Requests>,
}

/// A queue's requests, used round-robin. If one is reused before NCCL has tested it, the test then
/// waits for a later operation of the same queue. That is safe, because a queue completes in order.
struct Requests {
    next: AtomicUsize,
    all: [Request; REQUESTS_PER_QUEUE],
}

struct Request {
    poster: Arc<Poster>,
    ticket: Mutex<Ticket>,
}

impl AsRef<Queues> for Context {
    fn as_ref(&self) -> &Queues {
        self.poster.queues()
    }
}

/// A signal publishes the puts of its own queue only, which is also what NCCL assumes of version 14.
unsafe extern "C" fn features(_connection: Opaque, features: *mut FeaturesV16) -> Status {
    let ours = FeaturesV16 { flushes_all_puts_on_any_signal: false };
    entry("getRmaProperties", || {
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(features) }.map(|features| features.set(ours))
    })
}

unsafe extern "C" fn create_context_v14(
    connection: Opaque,
    config: *const Config,
    context: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_context(connection, context, || {
            let config = input(config, "configuration")?;
            Ok((config.contexts, config.traffic_class, group::strided_peers(config.rank_stride)?))
        })
    }
}

unsafe extern "C" fn create_context_v17(
    connection: Opaque,
    config: *const ConfigV17,
    context: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        create_context(connection, context, || {
            let config = input(config, "configuration")?;
            let peers = group::listed_peers(config.peers, config.peer_count)?;
            Ok((config.contexts, config.traffic_class, peers))
        })
    }
}

/// The body of every `createContext`. `request` gives the number of contexts, the traffic class and
/// the peers.
///
/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn create_context(
    connection: Opaque,
    context: *mut Opaque,
    request: impl FnOnce() -> Result<(c_int, c_int, Peers)>,
) -> Status {
    entry("createContext", || {
        let (contexts, traffic_class, peers) = request()?;
        // SAFETY: passed on to the caller.
        let output = unsafe { Output::new(context)? };
        let group = &group::find(connection)?.group;
        let contexts = unsigned(contexts, "number of contexts")?;
        // A put with a signal takes two slots.
        let options = QueueOptions {
            contexts,
            depth: 2 * REQUESTS_PER_QUEUE,
            traffic_class,
            ..QueueOptions::default()
        };
        // NCCL creates a context with the first window, whether or not the job will use RMA.
        let poster = Arc::new(Poster::on_demand(group, &options, &peers)?);
        let request = |_| Request { poster: poster.clone(), ticket: Mutex::default() };
        let requests =
            |_| Requests { next: AtomicUsize::new(0), all: std::array::from_fn(request) };
        let queues = (0..contexts * poster.queues().peers().len()).map(requests).collect();
        output.set(objects::keep(connection, Arc::new(Context { poster, queues })));
        Ok(())
    })
}

unsafe extern "C" fn register(
    connection: Opaque,
    data: *mut c_void,
    size: usize,
    pointer_type: c_int,
    flags: u64,
    window: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    entry("regMrSym", || unsafe {
        Output::new(window)?.set(objects::keep(
            connection,
            group::register(Group::register_with, connection, data, size, pointer_type, flags)?,
        ));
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
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { register(connection, data, size, pointer_type, flags, window) }
}

/// The body of every call that starts an operation on the queue of context `index` to `peer`.
///
/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn post(
    slot: &str,
    (context, index, peer): (Opaque, c_int, u32),
    request: *mut Opaque,
    operation: impl FnOnce(&Poster, usize, usize) -> Result<Ticket>,
) -> Status {
    entry(slot, || {
        // SAFETY: passed on to the caller.
        let (context, output) =
            unsafe { (input(context.cast::<Context>(), "context")?, Output::new(request)?) };
        let (index, peer) = (unsigned(index, "context's index")?, peer as usize);
        // This also checks the index and the peer.
        let ticket = operation(&context.poster, index, peer)?;
        let requests = &context.queues[ticket.queue()];
        let request =
            &requests.all[requests.next.fetch_add(1, Ordering::Relaxed) % REQUESTS_PER_QUEUE];
        *request.ticket.lock() = ticket;
        output.set(std::ptr::from_ref(request).cast_mut().cast());
        Ok(())
    })
}

/// A window and an offset in it.
type WindowOffset = (Opaque, u64);

/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn place((window, offset): WindowOffset) -> Result<Place> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { input(window.cast::<Window>(), "window")? }.at(offset))
}

/// # Safety
/// The caller must follow NCCL's API contract. The windows of an empty transfer may be null.
unsafe fn transfer(
    local: WindowOffset,
    remote: WindowOffset,
    size: usize,
) -> Result<(Place, Place, u64)> {
    if size == 0 {
        return Ok(Default::default());
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { (place(local)?, place(remote)?, size as u64) })
}

unsafe extern "C" fn put(
    context: Opaque,
    index: c_int,
    source_offset: u64,
    source: Opaque,
    size: usize,
    target_offset: u64,
    target: Opaque,
    peer: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        post("iput", (context, index, peer), request, |poster, index, peer| {
            poster.put(
                index,
                peer,
                transfer((source, source_offset), (target, target_offset), size)?,
                None,
            )
        })
    }
}

/// Ignores `strong`: every signal is strong, which means that it follows all earlier puts of its
/// queue.
unsafe extern "C" fn put_signal(
    context: Opaque,
    index: c_int,
    source_offset: u64,
    source: Opaque,
    size: usize,
    target_offset: u64,
    target: Opaque,
    peer: u32,
    signal_offset: u64,
    signal: Opaque,
    value: u64,
    operation: u32,
    _strong: bool,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        post("iputSignal", (context, index, peer), request, |poster, index, peer| {
            let addend = match operation {
                SIGNAL_INCREMENT => 1,
                SIGNAL_ADD => value,
                _ => {
                    return Err(Error::Usage(format!(
                        "signal operation {operation} is neither increment (1) nor add (2)"
                    )));
                }
            };
            let bytes = transfer((source, source_offset), (target, target_offset), size)?;
            poster.put(index, peer, bytes, Some((place((signal, signal_offset))?, addend)))
        })
    }
}

unsafe extern "C" fn get(
    context: Opaque,
    index: c_int,
    source_offset: u64,
    source: Opaque,
    size: usize,
    target_offset: u64,
    target: Opaque,
    peer: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        post("iget", (context, index, peer), request, |poster, index, peer| {
            poster.get(
                index,
                peer,
                transfer((target, target_offset), (source, source_offset), size)?,
            )
        })
    }
}

/// From version 15 on, operations have flags. They are hints, which NCCL itself drops for version 14.
unsafe extern "C" fn put_v15(
    context: Opaque,
    index: c_int,
    source_offset: u64,
    source: Opaque,
    size: usize,
    target_offset: u64,
    target: Opaque,
    peer: u32,
    _flags: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        put(context, index, source_offset, source, size, target_offset, target, peer, request)
    }
}

unsafe extern "C" fn put_signal_v15(
    context: Opaque,
    index: c_int,
    source_offset: u64,
    source: Opaque,
    size: usize,
    target_offset: u64,
    target: Opaque,
    peer: u32,
    signal_offset: u64,
    signal: Opaque,
    value: u64,
    operation: u32,
    strong: bool,
    _flags: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        put_signal(
            context,
            index,
            source_offset,
            source,
            size,
            target_offset,
            target,
            peer,
            signal_offset,
            signal,
            value,
            operation,
            strong,
            request,
        )
    }
}

unsafe extern "C" fn get_v15(
    context: Opaque,
    index: c_int,
    source_offset: u64,
    source: Opaque,
    size: usize,
    target_offset: u64,
    target: Opaque,
    peer: u32,
    _flags: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe {
        get(context, index, source_offset, source, size, target_offset, target, peer, request)
    }
}

/// A get is visible once it is complete, so a flush only waits.
unsafe extern "C" fn flush(
    context: Opaque,
    index: c_int,
    _window: Opaque,
    peer: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { post("iflush", (context, index, peer), request, Poster::flush) }
}

unsafe extern "C" fn test(_connection: Opaque, request: Opaque, done: *mut c_int) -> Status {
    entry("test", || {
        // SAFETY: the caller follows NCCL's API contract.
        let (request, done) =
            unsafe { (input(request.cast::<Request>(), "request")?, Output::new(done)?) };
        done.set(request.poster.is_done(*request.ticket.lock())?.into());
        Ok(())
    })
}

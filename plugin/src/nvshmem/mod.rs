//! NVSHMEM's transport. It takes the place of the `ibgda` transport, and also serves NVSHMEM's host calls and
//! its proxy thread, so that all atomics on a word take one path.
//!
//! NVSHMEM calls `nvshmemt_init`, then `can_reach_peer` for each rank, then `connect_endpoints`. For each new
//! piece of its heap it calls `get_mem_handle` and `add_device_remote_mem_handles`. It copies the device
//! state to the GPU after each of those last three. At the end it stops its proxy thread, releases the
//! handles and calls `finalize`.
//!
//! Every function here relies on that contract: a pointer is null or valid, and the transport is one that
//! `nvshmemt_init` has made.

mod connection;
mod device_state;
mod host_calls;
mod keys;
mod options;
mod regions;
mod release;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use genever_gin_abi::mlx5::MAX_TRANSFER;
use genever_gin_abi::nccl::Status;
use genever_gin_abi::nvshmem::{
    self, AmoBytes, AmoTarget, AmoVerb, Body, Head, LastOperations, Memory, MemoryHandle,
    Operations, RmaBytes, RmaVerb, TransportV3, TransportV4, VERSION_SCALE, Vector,
};
use genever_transport::{Error, Result, is_forked};

use self::connection::Connection;
use self::release::Interface;
use crate::edge::{self, Output, input, inputs, unsigned};
use crate::logger;
use crate::process::process;

/// What `Body::state` points to.
type State = OnceLock<Connection>;

/// Runs the body of an operation. An error is logged, and NVSHMEM treats all alike.
fn entry(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    if edge::entry(name, body) == Status::SUCCESS { 0 } else { nvshmem::ERROR_INTERNAL }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvshmemt_init(
    transport: *mut *mut Head,
    _cuda_functions: *mut c_void,
    api_version: c_int,
) -> c_int {
    entry("nvshmemt_init", || {
        logger::install(None);
        // SAFETY: see the module's comment.
        let output = unsafe { Output::new(transport)? };
        let interface = Interface::of_caller(api_version)?;
        process()?;
        output.set(new_transport(interface));
        Ok(())
    })
}

fn new_transport(interface: Interface) -> *mut Head {
    let api_version = interface as c_int * VERSION_SCALE;
    let head = Head { api_version, kind: nvshmem::TYPE_IBGDA, cap: null_mut() };
    let body = Body {
        state: Box::into_raw(Box::new(State::new())).cast(),
        attr: nvshmem::ATTRIBUTE_CONNECTED,
        atomics_complete_on_quiet: true,
        is_successfully_initialized: true,
        max_op_len: MAX_TRANSFER,
        atomic_host_endian_min_size: 8,
        // SAFETY: all fields are numbers, flags and raw pointers.
        ..unsafe { std::mem::zeroed() }
    };
    // One queue carries all host calls to a peer in order, so they need no fence.
    let operations = Operations {
        get_mem_handle,
        release_mem_handle,
        finalize,
        show_info,
        progress,
        rma,
        amo,
        fence: None,
        quiet,
    };
    let last = LastOperations { enforce_cst: [None; 2], add_device_remote_mem_handles };
    match interface {
        Interface::V3 => {
            let connect_endpoints = connect_endpoints_v3;
            let transport =
                TransportV3 { head, can_reach_peer, connect_endpoints, operations, last, body };
            Box::into_raw(Box::new(transport)).cast()
        }
        Interface::V4 => {
            let connect_endpoints = connect_endpoints_v4;
            let transport = TransportV4 {
                head,
                body,
                can_reach_peer,
                connect_endpoints,
                operations,
                put_signal,
                last,
            };
            Box::into_raw(Box::new(transport)).cast()
        }
    }
}

/// # Safety
/// `transport` is null, or comes from [`new_transport`] and is not finalized during `'a`.
unsafe fn open<'a>(transport: *mut Head) -> Result<(Interface, &'a Body, &'a State)> {
    // SAFETY: the version says which structure the head is part of, and the state lives as long as that.
    unsafe {
        let major = input(transport, "transport")?.api_version / VERSION_SCALE;
        let (interface, body) = if major == Interface::V3 as c_int {
            (Interface::V3, &(*transport.cast::<TransportV3>()).body)
        } else {
            (Interface::V4, &(*transport.cast::<TransportV4>()).body)
        };
        Ok((interface, body, &*body.state.cast()))
    }
}

/// # Safety
/// As for [`open`].
unsafe fn connected<'a>(transport: *mut Head) -> Result<&'a Connection> {
    // SAFETY: passed on to the caller.
    let (.., state) = unsafe { open(transport)? };
    if is_forked() {
        return Err(Error::Usage("a forked process cannot use its parent's transport".to_owned()));
    }
    state.get().ok_or_else(|| Error::Usage("the transport is not connected".to_owned()))
}

unsafe extern "C" fn can_reach_peer(access: *mut c_int, _: *mut c_void, _: *mut Head) -> c_int {
    entry("can_reach_peer", || {
        // SAFETY: see the module's comment.
        unsafe { Output::new(access)? }.set(nvshmem::CPU_CAPABILITIES | nvshmem::GPU_CAPABILITIES);
        Ok(())
    })
}

/// A further call makes no queues, so the handles of `nvshmemx_qp_create` keep naming the default ones.
unsafe extern "C" fn connect_endpoints_v3(
    transport: *mut Head,
    _: *const c_int,
    _: c_int,
) -> c_int {
    entry("connect_endpoints", || {
        // SAFETY: see the module's comment.
        let (interface, body, state) = unsafe { open(transport)? };
        if state.get().is_none() {
            // SAFETY: NVSHMEM has set its fields, and keeps what they point to until after `finalize`.
            let connection = unsafe { Connection::new(interface, body)? };
            state.get_or_init(|| connection);
        }
        Ok(())
    })
}

unsafe extern "C" fn connect_endpoints_v4(
    transport: *mut Head,
    devices: *const c_int,
    count: c_int,
    _: *mut c_int,
    _: c_int,
) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe { connect_endpoints_v3(transport, devices, count) }
}

unsafe extern "C" fn get_mem_handle(
    handle: *mut MemoryHandle,
    address: u64,
    length: usize,
    transport: *mut Head,
    local_only: bool,
) -> c_int {
    entry("get_mem_handle", || {
        // SAFETY: NVSHMEM releases the handle before it frees the memory.
        unsafe {
            Output::new(handle)?.set(connected(transport)?.register(
                address,
                length as u64,
                local_only,
            )?);
        }
        Ok(())
    })
}

unsafe extern "C" fn add_device_remote_mem_handles(
    transport: *mut Head,
    stride: c_int,
    handles: *const MemoryHandle,
    offset: u64,
    length: usize,
) -> c_int {
    entry("add_device_remote_mem_handles", || {
        // SAFETY: see the module's comment.
        let ((_, body, _), connection) = unsafe { (open(transport)?, connected(transport)?) };
        let own = unsigned(body.my_pe * stride + body.index, "handle's index")?;
        // SAFETY: the array has `stride` handles for each rank.
        let handle = unsafe { &inputs(handles, own + 1, "array of handles")?[own] };
        connection.publish(handle, body.heap_base, offset..offset + length as u64)
    })
}

unsafe extern "C" fn release_mem_handle(
    handle: *const MemoryHandle,
    transport: *mut Head,
) -> c_int {
    // SAFETY: see the module's comment.
    entry("release_mem_handle", || unsafe {
        connected(transport)?.release(input(handle, "handle")?)
    })
}

unsafe extern "C" fn rma(
    transport: *mut Head,
    peer: c_int,
    verb: RmaVerb,
    remote: *const Memory,
    local: *const Memory,
    bytes: RmaBytes,
    _queue: c_int,
) -> c_int {
    // SAFETY: see the module's comment.
    entry("rma", || unsafe {
        let ends = (input(remote, "remote end")?, input(local, "local end")?);
        connected(transport)?.host_calls.rma(unsigned(peer, "PE")?, verb, ends, bytes)
    })
}

unsafe extern "C" fn amo(
    transport: *mut Head,
    peer: c_int,
    _: *mut c_void,
    verb: AmoVerb,
    target: *const AmoTarget,
    bytes: AmoBytes,
    _queue: c_int,
) -> c_int {
    // SAFETY: see the module's comment.
    entry("amo", || unsafe {
        let target = input(target, "atomic's target")?;
        connected(transport)?.host_calls.amo(unsigned(peer, "PE")?, verb, target, bytes)
    })
}

/// # Safety
/// `vector` is null, or valid for `'a`.
unsafe fn elements<'a, T>(vector: *const Vector<T>) -> Result<&'a [T]> {
    // SAFETY: passed on to the caller. A vector that is not empty has both ends in one allocation.
    unsafe {
        let &Vector { begin, end, .. } = input(vector, "vector")?;
        if begin == end {
            Ok(&[])
        } else {
            inputs(begin, end.offset_from_unsigned(begin), "vector")
        }
    }
}

unsafe extern "C" fn put_signal(
    transport: *mut Head,
    peer: c_int,
    write: RmaVerb,
    remote: *const Vector<Memory>,
    local: *const Vector<Memory>,
    bytes: *const Vector<RmaBytes>,
    signal: AmoVerb,
    target: *const AmoTarget,
    signal_bytes: AmoBytes,
    _queue: c_int,
) -> c_int {
    // SAFETY: see the module's comment.
    entry("put_signal", || unsafe {
        let (calls, peer) = (&connected(transport)?.host_calls, unsigned(peer, "PE")?);
        let ends = elements(remote)?.iter().zip(elements(local)?);
        for (ends, &bytes) in ends.zip(elements(bytes)?) {
            calls.rma(peer, write, ends, bytes)?;
        }
        calls.amo(peer, signal, input(target, "signal")?, signal_bytes)
    })
}

unsafe extern "C" fn quiet(transport: *mut Head, peer: c_int, _queue: c_int) -> c_int {
    // SAFETY: see the module's comment.
    entry("quiet", || unsafe { connected(transport)? }.host_calls.quiet(unsigned(peer, "PE")?))
}

unsafe extern "C" fn progress(transport: *mut Head) -> c_int {
    // SAFETY: see the module's comment.
    entry("progress", || unsafe { connected(transport)? }.progress())
}

/// The transport has no variables of its own to print.
extern "C" fn show_info(_: *mut Head, _style: c_int) -> c_int {
    0
}

unsafe extern "C" fn finalize(transport: *mut Head) -> c_int {
    entry("finalize", || {
        if is_forked() {
            return Ok(());
        }
        // SAFETY: both boxes come from `new_transport`, and NVSHMEM uses neither again.
        unsafe {
            let (interface, &Body { state, .. }, _) = open(transport)?;
            drop(Box::from_raw(state.cast::<State>()));
            match interface {
                Interface::V3 => drop(Box::from_raw(transport.cast::<TransportV3>())),
                Interface::V4 => drop(Box::from_raw(transport.cast::<TransportV4>())),
            }
        }
        Ok(())
    })
}

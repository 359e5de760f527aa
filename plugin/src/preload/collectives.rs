//! The collectives, sends and receives that Genever can serve.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use genever_collectives::{Call, Collective, Datatype, Operation, RawStream, Request, Transfer};
use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use super::nccl::{self, Comm, Pointer};
use super::shadow::Shadow;
use super::{calls, group, held, intercept_on, set_up};

/// `ncclFloat8e4m3` and `ncclFloat8e5m2`, which can be moved as bytes but not reduced.
const FLOAT8: [c_int; 2] = [10, 11];

fn numbered<T: Copy>(all: &[T], number: c_int) -> Option<T> {
    all.get(usize::try_from(number).ok()?).copied()
}

/// The arguments of any of the functions. A send or a receive has one buffer, and its peer for a root.
#[derive(Clone, Copy)]
struct Arguments {
    input: Pointer,
    output: Pointer,
    count: usize,
    datatype: c_int,
    op: c_int,
    root: c_int,
    comm: Comm,
    stream: RawStream,
}

impl Arguments {
    /// Returns the type, or bytes for one that Genever lacks, and whether the call is supported all the same.
    fn datatype(&self, reduces: bool) -> (Datatype, bool) {
        let known = numbered(&Datatype::ALL, self.datatype);
        (
            known.unwrap_or(Datatype::U8),
            known.is_some() || !reduces && FLOAT8.contains(&self.datatype),
        )
    }

    /// Also returns whether Genever supports the call.
    fn collective(&self, kind: fn(Call) -> Request, collective: Collective) -> (Request, bool) {
        let (datatype, has_type) = self.datatype(collective.reduces());
        let operation = numbered(&Operation::ALL, self.op);
        let call =
            Call::new(collective, self.input as u64, self.output as u64, self.count, datatype);
        // A negative root wraps to a huge rank, which `Request::check` refuses.
        let call = Call {
            operation: operation.unwrap_or(Operation::Sum),
            root: self.root as usize,
            ..call
        };
        (kind(call), has_type && operation.is_some())
    }

    fn transfer(&self, kind: fn(Transfer) -> Request) -> (Request, bool) {
        let (datatype, is_supported) = self.datatype(false);
        let bytes = self.count.saturating_mul(datatype.bytes());
        (kind(Transfer::new(self.input as u64, bytes, self.root as usize)), is_supported)
    }
}

/// A call as the application has made it.
#[derive(Clone, Copy)]
pub struct Asked {
    arguments: Arguments,
    /// NCCL's function.
    real: unsafe fn(Arguments) -> Result<Status>,
    /// If Genever lacks the type or the operation, this has bytes and a sum in their place.
    request: Request,
    is_supported: bool,
}

impl Asked {
    /// Runs an entry point.
    ///
    /// # Safety
    /// Here and below: the caller must follow NCCL's API contract for the call.
    unsafe fn enter(self, name: &str) -> Status {
        // SAFETY: passed on to the caller.
        intercept_on(self.arguments.comm, name, |shadow| unsafe {
            if nccl::is_reentering() {
                return (self.real)(self.arguments);
            }
            if self.request.transfer().is_some() {
                set_up::HAS_TRANSFERS.store(true, Ordering::Relaxed);
            }
            if group::is_open() && held::hold(self, &shadow) {
                return Ok(Status::SUCCESS);
            }
            if let Some(shadow) = shadow.as_ref().filter(|it| self.starts_set_up(it)) {
                match set_up::before_first_call([shadow.clone()])? {
                    Status::SUCCESS => {}
                    failure => return Ok(failure),
                }
            }
            self.make(shadow)
        })
    }

    /// Returns true if the communicator must be set up before this call. All ranks make a collective, and by NCCL's
    /// rules all capture it or none does.
    pub unsafe fn starts_set_up(&self, shadow: &Shadow) -> bool {
        shadow.awaits_set_up()
            && shadow.failed_set_up().is_none()
            && self.request.transfer().is_none()
            // SAFETY: passed on to the caller.
            && !unsafe { self.arguments.stream.is_capturing() }
    }

    /// Serves the call, or else passes it on.
    pub unsafe fn make(self, shadow: Option<Arc<Shadow>>) -> Result<Status> {
        if let Some(status) = shadow.as_ref().and_then(|shadow| shadow.failed_set_up()) {
            return Ok(status);
        }
        let stream = self.arguments.stream;
        // SAFETY: passed on to the caller.
        unsafe {
            match shadow {
                Some(shadow) if shadow.accept(&self.request, self.is_supported) => {
                    calls::serve(shadow, self.request, stream).map(|()| Status::SUCCESS)
                }
                _ => {
                    let _span = shadow.as_ref().map(|shadow| shadow.count_passed_on(&self.request));
                    calls::pass_on(shadow, stream, || (self.real)(self.arguments))
                }
            }
        }
    }
}

/// Defines the entry point of a collective. `$extra` names those of `op` and `root` that the function has.
macro_rules! collective {
    ($name:ident($($extra:ident),*) = $real:path, $kind:ident($collective:ident)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: Pointer,
            output: Pointer,
            count: usize,
            datatype: c_int,
            $($extra: c_int,)*
            comm: Comm,
            stream: RawStream,
        ) -> Status {
            unsafe fn real(it: Arguments) -> Result<Status> {
                // SAFETY: passed on to the caller.
                unsafe { $real(it.input, it.output, it.count, it.datatype, $(it.$extra,)* it.comm, it.stream) }
            }
            let plain = Arguments { input, output, count, datatype, op: 0, root: 0, comm, stream };
            let arguments = Arguments { $($extra,)* ..plain };
            let (request, is_supported) = arguments.collective(Request::$kind, Collective::$collective);
            // SAFETY: the caller follows NCCL's API contract.
            unsafe { Asked { arguments, real, request, is_supported }.enter(stringify!($name)) }
        }
    };
}

collective!(ncclAllReduce(op) = nccl::all_reduce, Collective(AllReduce));
collective!(ncclReduceScatter(op) = nccl::reduce_scatter, Collective(ReduceScatter));
collective!(ncclAllGather() = nccl::all_gather, Collective(AllGather));
collective!(ncclAlltoAll() = nccl::all_to_all, Collective(AllToAll));
collective!(ncclBroadcast(root) = nccl::broadcast, Collective(Broadcast));
collective!(ncclReduce(op, root) = nccl::reduce, Reduce(AllReduce));

macro_rules! transfer {
    ($name:ident = $real:path, $kind:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: Pointer,
            count: usize,
            datatype: c_int,
            root: c_int,
            comm: Comm,
            stream: RawStream,
        ) -> Status {
            unsafe fn real(it: Arguments) -> Result<Status> {
                // SAFETY: passed on to the caller.
                unsafe { $real(it.input, it.count, it.datatype, it.root, it.comm, it.stream) }
            }
            let arguments =
                Arguments { input, output: input, count, datatype, op: 0, root, comm, stream };
            let (request, is_supported) = arguments.transfer(Request::$kind);
            // SAFETY: the caller follows NCCL's API contract.
            unsafe { Asked { arguments, real, request, is_supported }.enter(stringify!($name)) }
        }
    };
}

transfer!(ncclSend = nccl::send, Send);
transfer!(ncclRecv = nccl::receive, Receive);

/// One rank may call this while another calls `ncclBroadcast`, so both functions must make the same
/// choice between Genever and NCCL.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    buffer: Pointer,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: Comm,
    stream: RawStream,
) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { ncclBroadcast(buffer, buffer, count, datatype, root, comm, stream) }
}

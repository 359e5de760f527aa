//! The collectives, sends and receives that Genever can serve.

use std::ffi::c_int;
use std::sync::Arc;

use genever_collectives::{Call, Collective, Datatype, Operation, RawStream, Request, Transfer};
use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use super::nccl::{self, Comm, Pointer};
use super::shadow::Shadow;
use super::{calls, intercept_on};

/// `ncclFloat8e4m3` and `ncclFloat8e5m2`, which can be moved as bytes but not reduced.
const FLOAT8: [c_int; 2] = [10, 11];

fn numbered<T: Copy>(all: &[T], number: c_int) -> Option<T> {
    all.get(usize::try_from(number).ok()?).copied()
}

/// A call as the application has made it.
struct Asked {
    /// If Genever lacks the type or the operation, this has bytes and a sum in their place.
    request: Request,
    is_supported: bool,
}

impl Asked {
    /// Returns the type, or bytes for one that Genever lacks, and whether the call is supported all the same.
    fn datatype(number: c_int, reduces: bool) -> (Datatype, bool) {
        let known = numbered(&Datatype::ALL, number);
        (known.unwrap_or(Datatype::U8), known.is_some() || !reduces && FLOAT8.contains(&number))
    }

    fn collective(
        kind: fn(Call) -> Request,
        (collective, operation, root): (Collective, c_int, c_int),
        (input, output, count, datatype): (Pointer, Pointer, usize, c_int),
    ) -> Self {
        let (datatype, has_type) = Self::datatype(datatype, collective.reduces());
        let operation = numbered(&Operation::ALL, operation);
        let call = Call::new(collective, input as u64, output as u64, count, datatype);
        // A negative root wraps to a huge rank, which `Request::check` refuses.
        let call =
            Call { operation: operation.unwrap_or(Operation::Sum), root: root as usize, ..call };
        Self { request: kind(call), is_supported: has_type && operation.is_some() }
    }

    fn transfer(
        kind: fn(Transfer) -> Request,
        buffer: Pointer,
        count: usize,
        datatype: c_int,
        peer: c_int,
    ) -> Self {
        let (datatype, is_supported) = Self::datatype(datatype, false);
        let transfer =
            Transfer::new(buffer as u64, count.saturating_mul(datatype.bytes()), peer as usize);
        Self { request: kind(transfer), is_supported }
    }

    /// Serves the call, or else calls `real`, which is NCCL's function.
    ///
    /// # Safety
    /// The caller must follow NCCL's API contract for the call.
    unsafe fn run(
        self,
        shadow: Option<Arc<Shadow>>,
        stream: RawStream,
        real: impl FnOnce() -> Result<Status>,
    ) -> Result<Status> {
        if nccl::is_reentering() {
            return real();
        }
        if let Some(status) = shadow.as_ref().and_then(|shadow| shadow.failed_set_up()) {
            return Ok(status);
        }
        // SAFETY: passed on to the caller.
        unsafe {
            match shadow {
                Some(shadow) if shadow.accept(&self.request, self.is_supported) => {
                    calls::serve(shadow, self.request, stream).map(|()| Status::SUCCESS)
                }
                _ => {
                    let _span = shadow.as_ref().map(|shadow| shadow.count_passed_on(&self.request));
                    calls::pass_on(shadow, stream, real)
                }
            }
        }
    }
}

/// Defines the entry point of a collective. `$extra` names the operation and root arguments that the function
/// has, and `$meaning` is the collective with its operation and root.
macro_rules! collective {
    ($name:ident($($extra:ident),*) = $real:path, $kind:ident $meaning:expr) => {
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
            let asked = Asked::collective(Request::$kind, $meaning, (input, output, count, datatype));
            // SAFETY: the caller follows NCCL's API contract.
            intercept_on(comm, stringify!($name), |shadow| unsafe {
                asked.run(shadow, stream, || $real(input, output, count, datatype, $($extra,)* comm, stream))
            })
        }
    };
}

collective!(ncclAllReduce(op) = nccl::all_reduce, Collective(Collective::AllReduce, op, 0));
collective!(
    ncclReduceScatter(op) = nccl::reduce_scatter,
    Collective(Collective::ReduceScatter, op, 0)
);
collective!(ncclAllGather() = nccl::all_gather, Collective(Collective::AllGather, 0, 0));
collective!(ncclAlltoAll() = nccl::all_to_all, Collective(Collective::AllToAll, 0, 0));
collective!(ncclBroadcast(root) = nccl::broadcast, Collective(Collective::Broadcast, 0, root));
collective!(ncclReduce(op, root) = nccl::reduce, Reduce(Collective::AllReduce, op, root));

macro_rules! transfer {
    ($name:ident = $real:path, $kind:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            buffer: Pointer,
            count: usize,
            datatype: c_int,
            peer: c_int,
            comm: Comm,
            stream: RawStream,
        ) -> Status {
            let asked = Asked::transfer(Request::$kind, buffer, count, datatype, peer);
            // SAFETY: the caller follows NCCL's API contract.
            intercept_on(comm, stringify!($name), |shadow| unsafe {
                asked.run(shadow, stream, || $real(buffer, count, datatype, peer, comm, stream))
            })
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

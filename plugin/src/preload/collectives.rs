//! The collectives that Genever can serve.

use std::ffi::c_int;

use genever_collectives::{Call, Collective, Datatype, Operation, RawStream};
use genever_gin_abi::nccl::Status;
use genever_transport::Result;

use super::nccl::{self, Comm, Pointer};
use super::shadow::Shadow;
use super::{group, intercept};

/// `ncclFloat8e4m3` and `ncclFloat8e5m2`, which can be moved as bytes but not reduced.
const FLOAT8: [c_int; 2] = [10, 11];

fn numbered<T: Copy>(all: &[T], number: c_int) -> Option<T> {
    all.get(usize::try_from(number).ok()?).copied()
}

/// What the five calls have in common.
struct Request {
    input: Pointer,
    output: Pointer,
    count: usize,
    datatype: c_int,
    comm: Comm,
    stream: RawStream,
}

impl Request {
    fn call(&self, collective: Collective, operation: c_int, root: c_int) -> Option<Call> {
        let as_bytes = !collective.reduces() && FLOAT8.contains(&self.datatype);
        let datatype =
            if as_bytes { Datatype::U8 } else { numbered(&Datatype::ALL, self.datatype)? };
        let call =
            Call::new(collective, self.input as u64, self.output as u64, self.count, datatype);
        // A negative root wraps to a huge rank, which `Call::check` refuses.
        Some(Call { operation: numbered(&Operation::ALL, operation)?, root: root as usize, ..call })
    }

    /// # Safety
    /// The caller must follow NCCL's API contract for the call.
    unsafe fn serve(
        &self,
        (collective, operation, root): (Collective, c_int, c_int),
        pass_on: impl FnOnce() -> Result<Status>,
    ) -> Result<Status> {
        let Some(shadow) = Shadow::find(self.comm) else { return pass_on() };
        if let Some(status) = shadow.failed_set_up() {
            return Ok(status);
        }
        let Some(call) = shadow.accept(self.call(collective, operation, root)) else {
            // The types that Genever lacks have one byte.
            let datatype = numbered(&Datatype::ALL, self.datatype).unwrap_or(Datatype::U8);
            let _span = shadow.pass_on(&Call::new(collective, 0, 0, self.count, datatype));
            return pass_on();
        };
        // SAFETY: passed on to the caller.
        unsafe { group::launch(shadow, call, self.stream) }.map(|()| Status::SUCCESS)
    }
}

/// Defines an entry point. `$extra` names the operation or root argument, if the function has one,
/// and `$meaning` is the collective with its operation and root.
macro_rules! entry_point {
    ($name:ident($($extra:ident)?) = $real:path, $meaning:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            input: Pointer,
            output: Pointer,
            count: usize,
            datatype: c_int,
            $($extra: c_int,)?
            comm: Comm,
            stream: RawStream,
        ) -> Status {
            let request = Request { input, output, count, datatype, comm, stream };
            // SAFETY: the caller follows NCCL's API contract.
            intercept(stringify!($name), || unsafe {
                request.serve($meaning, || $real(input, output, count, datatype, $($extra,)? comm, stream))
            })
        }
    };
}

entry_point!(ncclAllReduce(op) = nccl::all_reduce, (Collective::AllReduce, op, 0));
entry_point!(ncclReduceScatter(op) = nccl::reduce_scatter, (Collective::ReduceScatter, op, 0));
entry_point!(ncclAllGather() = nccl::all_gather, (Collective::AllGather, 0, 0));
entry_point!(ncclAlltoAll() = nccl::all_to_all, (Collective::AllToAll, 0, 0));
entry_point!(ncclBroadcast(root) = nccl::broadcast, (Collective::Broadcast, 0, root));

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

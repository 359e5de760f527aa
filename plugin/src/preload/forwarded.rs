//! The entry points that only pass their call on to NCCL.
//!
//! vLLM and SGLang open the library that their setting names, and look up all their functions in it at once.
//! These are the ones that Genever would otherwise lack. The list is no longer than they need, because under
//! `LD_PRELOAD` each name also answers a program that asks the loader whether its NCCL has that function.

use std::ffi::{c_char, c_int};

use genever_gin_abi::nccl::Status;

use super::intercept;
use super::nccl::{Comm, Function, Pointer};

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            static REAL: Function<unsafe extern "C" fn($($type),*) -> Status> =
                Function::new(concat!("p", stringify!($name)));
            // SAFETY: the type is that of `nccl.h`, and the caller follows NCCL's API contract.
            intercept(stringify!($name), || unsafe { REAL.call(|real| real($($argument),*)) })
        }
    )*};
}

forward! {
    ncclGetVersion(version: *mut c_int);
    ncclGetUniqueId(id: Pointer);
    ncclCommQueryProperties(comm: Comm, properties: Pointer);
    ncclCommSuspend(comm: Comm, flags: c_int);
    ncclCommResume(comm: Comm);
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    static REAL: Function<unsafe extern "C" fn(Status) -> *const c_char> =
        Function::new("pncclGetErrorString");
    let mut text = std::ptr::null();
    let outcome = intercept("ncclGetErrorString", || {
        // SAFETY: the type is that of `nccl.h`, and the function takes any number.
        text = unsafe { REAL.call(|real| real(status))? };
        Ok(Status::SUCCESS)
    });
    match outcome {
        Status::SUCCESS => text,
        _ => c"Genever cannot call NCCL, and has logged why".as_ptr(),
    }
}

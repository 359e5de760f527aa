//! The C edge: containing panics, reporting errors, and checking pointers and integers.

use std::ffi::{CStr, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use genever_gin_abi::nccl::{HANDLE_BYTES, Name, PTR_CUDA, PTR_HOST, Status};
use genever_transport::{Error, Handle, MemoryKind, Result, panic_message};

/// The name of all our tables, which NCCL logs and `NCCL_NET` selects.
pub const NAME: Name = name(c"Genever");

const fn name(text: &'static CStr) -> Name {
    // SAFETY: a C string has at least its terminator.
    Name(unsafe { &*text.as_ptr() })
}

/// Runs the body of the table slot `slot`. An error is logged and becomes NCCL's status.
pub fn entry(slot: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::SUCCESS,
        Ok(Err(error)) => error,
        Err(payload) => Error::Internal(format!("panic: {}", panic_message(&*payload))),
    };
    tracing::warn!("{slot}: {error}");
    match error {
        Error::Usage(_) => Status::INVALID_USAGE,
        Error::System(_) => Status::SYSTEM_ERROR,
        Error::Cuda(_) => Status::CUDA_ERROR,
        Error::Remote(_) => Status::REMOTE_ERROR,
        Error::Internal(_) => Status::INTERNAL_ERROR,
    }
}

#[cold]
fn null(what: &str) -> Error {
    Error::Usage(format!("the {what} is a null pointer"))
}

/// # Safety
/// `pointer` is null, or valid for `'a`.
pub unsafe fn input<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    // SAFETY: passed on to the caller.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(what))
}

/// # Safety
/// `pointer` is null, or valid for `count` elements and for `'a`.
pub unsafe fn inputs<'a, T>(pointer: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if pointer.is_null() {
        return Err(null(what));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// A call's output pointer. It is checked before the call acts, so that a null pointer leaks no
/// result.
pub struct Output<T>(*mut T);

impl<T> Output<T> {
    /// # Safety
    /// `pointer` is null, or valid for writing until the call returns.
    pub unsafe fn new(pointer: *mut T) -> Result<Self> {
        if pointer.is_null() { Err(null("output")) } else { Ok(Self(pointer)) }
    }

    pub fn set(&self, value: T) {
        // SAFETY: the caller of `new` vouches for the pointer.
        unsafe { self.0.write(value) }
    }
}

/// # Safety
/// `handle` is null, or points to a listen handle.
pub unsafe fn read_handle(handle: *const c_void) -> Result<Handle> {
    // SAFETY: passed on to the caller.
    Handle::from_bytes(unsafe { input(handle.cast::<[u8; HANDLE_BYTES]>(), "handle")? })
}

/// Converts a count or an index from C, and refuses a negative one.
pub fn unsigned(value: c_int, what: &str) -> Result<usize> {
    usize::try_from(value)
        .map_err(|_| Error::Usage(format!("the {what} is {value}, which is negative")))
}

/// Converts NCCL's pointer type.
pub fn memory_kind(pointer_type: c_int) -> Result<MemoryKind> {
    match pointer_type {
        PTR_HOST => Ok(MemoryKind::Host),
        PTR_CUDA => Ok(MemoryKind::Gpu),
        _ => Err(Error::Usage(format!(
            "memory type {pointer_type} is neither NCCL_PTR_HOST nor NCCL_PTR_CUDA"
        ))),
    }
}

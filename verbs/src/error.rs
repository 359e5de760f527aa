//! libibverbs' errors, and the two ways in which it reports them: a status, or a null pointer.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::{fmt, io};

/// The result of a call into libibverbs.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of libibverbs. Callers add the device and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The library is absent, or lacks a symbol that every release has.
    #[error("libibverbs cannot be used: {0} (install rdma-core's libibverbs and its providers)")]
    Library(String),
    /// The library predates an optional feature.
    #[error("this libibverbs has no {0} (install a newer rdma-core)")]
    Missing(&'static str),
    /// A call was refused.
    #[error("{call} failed: {errno}")]
    Call {
        /// The C function.
        call: &'static str,
        /// Its reason.
        errno: Errno,
    },
}

/// An `errno` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)
    }
}

impl Error {
    /// The `errno` of a refused call.
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Call { errno, .. } => Some(errno.0),
            _ => None,
        }
    }

    pub(crate) fn last(call: &'static str) -> Self {
        Self::Call { call, errno: Errno(io::Error::last_os_error().raw_os_error().unwrap_or(0)) }
    }
}

/// Reads a status, which is an `errno` (negated by some providers) or -1 with `errno` set.
pub fn check(call: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(Error::last(call)),
        errno => Err(Error::Call { call, errno: Errno(errno.saturating_abs()) }),
    }
}

/// Reads the result of a constructor, which is null with `errno` set on failure.
pub fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::last(call))
}

/// Reads the status of a destructor. `Drop` can only log a failure.
pub fn released(call: &'static str, status: c_int) {
    if let Err(error) = check(call, status) {
        tracing::warn!("{error}");
    }
}

//! Completion queues and their entries.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::error::{created, released};
use crate::library::Library;
use crate::sys::*;
use crate::{Context, Errno, Error, Result};

/// Where finished work requests are reported (`ibv_cq`).
pub struct CompletionQueue {
    pub(crate) raw: NonNull<ibv_cq>,
    context: Arc<Context>,
}

// SAFETY: providers lock a completion queue while polling it.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// Creates a queue with room for at least `capacity` entries.
    pub fn new(context: &Arc<Context>, capacity: usize) -> Result<Arc<Self>> {
        let capacity = capacity.try_into().unwrap_or(c_int::MAX);
        let none = ptr::null_mut();
        // SAFETY: the context is open; the user pointer and the channel are optional.
        let raw = unsafe {
            (context.library.ibv_create_cq)(context.raw.as_ptr(), capacity, none, none, 0)
        };
        Ok(Arc::new(Self { raw: created("ibv_create_cq", raw)?, context: context.clone() }))
    }

    /// Takes as many entries as are ready and fit, and returns them.
    pub fn poll<'a>(&self, room: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let capacity = room.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the queue is alive, and `room` holds `capacity` transparent `ibv_wc`s.
        let count = unsafe {
            (self.context.operations().poll_cq)(
                self.raw.as_ptr(),
                capacity,
                room.as_mut_ptr().cast(),
            )
        };
        let taken = usize::try_from(count).ok().and_then(|count| room.get(..count));
        taken.ok_or(Error::Call { call: "ibv_poll_cq", errno: Errno(libc::EIO) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair held an `Arc` to this queue, so none is left.
        released("ibv_destroy_cq", unsafe {
            (self.context.library.ibv_destroy_cq)(self.raw.as_ptr())
        });
    }
}

/// A finished work request (`ibv_wc`).
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Completion(ibv_wc);

impl Completion {
    /// The number that the work request was posted with.
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of its queue pair.
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    /// Why it failed, if it did. The fields below mean nothing then.
    pub fn failure(&self) -> Option<Status> {
        let status = Status { code: self.0.status, vendor_code: self.0.vendor_err };
        (status.code != IBV_WC_SUCCESS).then_some(status)
    }

    /// For a receive, how many bytes the peer sent or wrote.
    pub fn byte_len(&self) -> usize {
        self.0.byte_len as usize
    }

    /// For a receive, the peer's immediate value.
    pub fn immediate(&self) -> Option<u32> {
        (self.0.wc_flags & IBV_WC_WITH_IMM != 0).then(|| u32::from_be(self.0.imm_data))
    }
}

/// Why a work request failed (`ibv_wc_status`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    code: u32,
    vendor_code: u32,
}

impl Status {
    /// The peer never acknowledged it.
    pub fn is_unanswered(self) -> bool {
        self.code == IBV_WC_RETRY_EXC_ERR
    }

    /// One of the two NICs rejected a key or a range.
    pub fn is_access_violation(self) -> bool {
        matches!(self.code, IBV_WC_LOC_PROT_ERR | IBV_WC_REM_ACCESS_ERR)
    }

    /// It was discarded because the queue pair had already failed.
    pub fn is_flushed(self) -> bool {
        self.code == IBV_WC_WR_FLUSH_ERR
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Ok(library) = Library::get() {
            // SAFETY: it returns a static string for every value.
            let text = unsafe { CStr::from_ptr((library.ibv_wc_status_str)(self.code)) };
            write!(f, "{}, ", text.to_string_lossy())?;
        }
        write!(f, "status {}, vendor code {:#x}", self.code, self.vendor_code)
    }
}

//! Address handles. Making one has Linux find a RoCE peer's MAC address.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::error::{created, released};
use crate::{Error, ProtectionDomain, ReceivePath, Result};

/// A resolved path (`ibv_ah`).
pub struct AddressHandle {
    raw: NonNull<c_void>,
    domain: Arc<ProtectionDomain>,
}

impl AddressHandle {
    /// Resolves `path`, which on RoCE can take a second.
    pub fn new(domain: &Arc<ProtectionDomain>, path: &ReceivePath) -> Result<Self> {
        const CALL: &str = "ibv_create_ah";
        let create = domain.context.library.ibv_create_ah.ok_or(Error::Missing(CALL))?;
        // SAFETY: the domain is alive, and the result keeps it so.
        let raw = unsafe { create(domain.raw.as_ptr(), &mut path.address()) };
        Ok(Self { raw: created(CALL, raw)?, domain: domain.clone() })
    }

    /// The `ibv_ah`, for a provider's own library.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if let Some(destroy) = self.domain.context.library.ibv_destroy_ah {
            // SAFETY: we own the handle.
            released("ibv_destroy_ah", unsafe { destroy(self.raw.as_ptr()) });
        }
    }
}

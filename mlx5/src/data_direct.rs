//! Detecting Data Direct: a second PCI function of a ConnectX, which reaches a GPU without crossing the CPU.

use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;

use genever_rdma::Nic;
use libloading::Library;

type IsSupported = unsafe extern "C" fn(*mut c_void) -> bool;
type GetPath = unsafe extern "C" fn(*mut c_void, *mut c_char, usize) -> c_int;

/// Returns true if NCCL would find Data Direct on this port's device. Genever does not use it.
pub fn has_data_direct(nic: &Nic) -> bool {
    // SAFETY: libmlx5's constructors ask nothing of us.
    static LIBRARY: LazyLock<Option<Library>> =
        LazyLock::new(|| unsafe { Library::new("libmlx5.so.1") }.ok());
    let Some(library) = &*LIBRARY else { return false };
    // SAFETY: the types are those of `mlx5dv.h`.
    let (Ok(is_supported), Ok(get_path)) = (unsafe {
        let is_supported = library.get::<IsSupported>(b"mlx5dv_is_supported");
        (is_supported, library.get::<GetPath>(b"mlx5dv_get_data_direct_sysfs_path"))
    }) else {
        return false;
    };
    let context = nic.domain().context();
    let mut path = [0; libc::PATH_MAX as usize];
    // SAFETY: the context is open and keeps its device alive, and the buffer has the given length.
    let has_path = unsafe {
        is_supported(context.device_ptr())
            && get_path(context.as_ptr(), path.as_mut_ptr(), path.len()) == 0
    };
    // The function takes GPU memory only as a dma-buf.
    has_path && nic.properties().dma_buf
}

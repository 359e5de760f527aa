//! Finds libibverbs' functions by name and version.
//!
//! Most names exist twice, as `IBVERBS_1.0` and `IBVERBS_1.1`, with different structures. Only
//! `dlvsym` says which one we get, and libloading does not offer it. The library is never closed:
//! it loads providers that keep pointers into it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::sys::*;
use crate::{Error, Result};

macro_rules! functions {
    (
        required { $($name:ident($($arg:ty),*) $(-> $out:ty)?;)* }
        optional { $($new:ident($($new_arg:ty),*) -> $new_out:ty, $version:literal, $loss:literal;)* }
    ) => {
        pub(crate) struct Library {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $out)?,)*
            $(pub $new: Option<unsafe extern "C" fn($($new_arg),*) -> $new_out>,)*
        }

        impl Library {
            /// # Safety
            /// `handle` is libibverbs, opened by `dlopen` and never closed.
            unsafe fn resolve(handle: *mut c_void) -> Result<Self> {
                Ok(Self {
                    // SAFETY: the declared type is the header's for this version of the symbol.
                    $($name: unsafe { find(handle, concat!(stringify!($name), "\0"), c"IBVERBS_1.1") }
                        .ok_or_else(loader_error)?,)*
                    // SAFETY: as above.
                    $($new: unsafe { find(handle, concat!(stringify!($new), "\0"), $version) }
                        .or_else(|| {
                            tracing::info!("libibverbs has no {}: {}", stringify!($new), $loss);
                            None
                        }),)*
                })
            }
        }
    };
}

functions! {
    required {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut c_void, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_wc_status_str(u32) -> *const c_char;
    }
    optional {
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr,
            c"IBVERBS_1.8", "relaxed ordering is off";
        ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int,
            c"IBVERBS_1.10", "connections offer no ECE options";
        ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int,
            c"IBVERBS_1.10", "connections accept no ECE options";
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int,
            c"IBVERBS_1.11", "GID types are read from sysfs";
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr,
            c"IBVERBS_1.12", "dma-buf registration is off";
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int,
            c"IBVERBS_1.1", "queues do not fail over";
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut c_void,
            c"IBVERBS_1.1", "the mlx5 link cannot use RoCE";
        ibv_destroy_ah(*mut c_void) -> c_int,
            c"IBVERBS_1.1", "the mlx5 link cannot use RoCE";
        ibv_query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int,
            c"IBVERBS_1.16", "a port's speed is its lane rate times its width";
    }
}

impl Library {
    /// Opens the library on first use.
    pub(crate) fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        // SAFETY: the name is a C string, and libibverbs' constructors ask nothing of us.
        let handle = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            return Err(loader_error());
        }
        // SAFETY: just opened, and never closed.
        let library = unsafe { Self::resolve(handle) }?;
        // Applications fork, for example to start data loaders. On older Linux, copy-on-write would
        // then move registered pages from under the NIC.
        // SAFETY: takes no arguments, and refuses if it is too late.
        if unsafe { (library.ibv_fork_init)() } != 0 {
            tracing::info!("ibv_fork_init failed: fork is safe only if Linux copies pinned pages");
        }
        Ok(library)
    }
}

/// # Safety
/// `handle` is open, `name` ends with NUL and `F` is the symbol's function pointer type.
unsafe fn find<F>(handle: *mut c_void, name: &str, version: &CStr) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: passed on to the caller.
    unsafe {
        let symbol = libc::dlvsym(handle, name.as_ptr().cast(), version.as_ptr());
        (!symbol.is_null()).then(|| std::mem::transmute_copy(&symbol))
    }
}

fn loader_error() -> Error {
    // SAFETY: dlerror returns null or a string that lasts until this thread's next loader call.
    let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    Error::Library(reason.unwrap_or(c"no reason given").to_string_lossy().into_owned())
}

//! Finds libmlx5's functions. The library is never closed: libibverbs also uses it, as a provider.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use crate::sys::*;
use crate::{Error, Result};

/// An `ibv_device`, an `ibv_context` or an `mlx5dv_devx_obj`.
type Opaque = *mut c_void;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $out:ty)?;)*) => {
        pub(crate) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $out)?,)*
            /// From rdma-core 35.
            pub mlx5dv_devx_umem_reg_ex: Option<
                unsafe extern "C" fn(Opaque, *mut mlx5dv_devx_umem_in) -> *mut mlx5dv_devx_umem,
            >,
            /// From rdma-core 25.
            pub events: Option<EventCalls>,
            _handle: libloading::Library,
        }

        impl Library {
            fn open() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: libmlx5's constructors ask nothing of us, and the declared types are the
                // header's for the default version of each symbol.
                unsafe {
                    let handle = libloading::Library::new("libmlx5.so.1")?;
                    Ok(Self {
                        $($name: *handle.get(stringify!($name).as_bytes())?,)*
                        mlx5dv_devx_umem_reg_ex:
                            handle.get(b"mlx5dv_devx_umem_reg_ex").ok().map(|symbol| *symbol),
                        events: EventCalls::find(&handle),
                        _handle: handle,
                    })
                }
            }
        }
    };
}

functions! {
    mlx5dv_is_supported(Opaque) -> bool;
    mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
    mlx5dv_devx_general_cmd(Opaque, *const u32, usize, *mut u32, usize) -> c_int;
    mlx5dv_devx_query_eqn(Opaque, u32, *mut u32) -> c_int;
    mlx5dv_devx_obj_create(Opaque, *const u32, usize, *mut u32, usize) -> Opaque;
    mlx5dv_devx_obj_modify(Opaque, *const u32, usize, *mut u32, usize) -> c_int;
    mlx5dv_devx_obj_query(Opaque, *const u32, usize, *mut u32, usize) -> c_int;
    mlx5dv_devx_obj_destroy(Opaque) -> c_int;
    mlx5dv_devx_alloc_uar(Opaque, u32) -> *mut mlx5dv_devx_uar;
    mlx5dv_devx_free_uar(*mut mlx5dv_devx_uar);
    mlx5dv_devx_umem_reg(Opaque, *mut c_void, usize, u32) -> *mut mlx5dv_devx_umem;
    mlx5dv_devx_umem_dereg(*mut mlx5dv_devx_umem) -> c_int;
}

type Channel = *mut mlx5dv_devx_event_channel;

/// The functions for event channels.
#[derive(Clone, Copy)]
pub(crate) struct EventCalls {
    pub create: unsafe extern "C" fn(Opaque, u32) -> Channel,
    pub destroy: unsafe extern "C" fn(Channel),
    /// `(channel, object, size of the events in bytes, events, cookie)`
    pub subscribe: unsafe extern "C" fn(Channel, Opaque, u16, *const u16, u64) -> c_int,
    /// `(channel, event, its size)`
    pub next: unsafe extern "C" fn(Channel, *mut u64, usize) -> isize,
}

impl EventCalls {
    fn find(handle: &libloading::Library) -> Option<Self> {
        // SAFETY: the declared types are the header's.
        unsafe {
            Some(Self {
                create: *handle.get(b"mlx5dv_devx_create_event_channel").ok()?,
                destroy: *handle.get(b"mlx5dv_devx_destroy_event_channel").ok()?,
                subscribe: *handle.get(b"mlx5dv_devx_subscribe_devx_event").ok()?,
                next: *handle.get(b"mlx5dv_devx_get_event").ok()?,
            })
        }
    }
}

impl Library {
    /// Opens the library on first use.
    pub(crate) fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        let open = || Self::open().map_err(|error| Error::Library(error.to_string()));
        LIBRARY.get_or_init(open).as_ref().map_err(Error::clone)
    }
}

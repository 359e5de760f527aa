//! The C API of `include/genever.h`, which states each function's contract.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use genever_gin_abi::nccl::{Opaque, Status};
use genever_kernels::channel::Handle;
use genever_kernels::{DeviceMemory, RawStream};
use genever_transport::{
    Endpoint, EndpointOptions, Error, Group, MemoryKind, OwnedWindow, Result, Space, Window,
};

use crate::edge::{Output, entry};
use crate::gpunetio::GpunetioQueues;
use crate::process::process;
use crate::{logger, objects};

type AllGather = unsafe extern "C" fn(*mut c_void, *const c_void, *mut c_void, usize) -> c_int;

/// `genever_endpoint`.
pub struct OpenEndpoint {
    endpoint: Endpoint,
    pub gpunetio: OnceLock<GpunetioQueues>,
    pub group: Group,
}

/// `genever_window`.
pub enum AnyWindow {
    Allocated(OwnedWindow),
    /// The window is dropped before its memory.
    OnHost(Window, #[expect(dead_code, reason = "freed when dropped")] DeviceMemory),
    Registered(Window),
}

impl AnyWindow {
    pub fn window(&self) -> &Window {
        match self {
            Self::Allocated(allocated) => allocated.window(),
            Self::OnHost(window, _) | Self::Registered(window) => window,
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `body` through [`entry`], and keeps the message of a failure for `genever_last_error`.
pub fn call(name: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let mut cause = None;
    let status = entry(name, || {
        logger::install(None);
        body().inspect_err(|error| cause = Some(error.to_string()))
    });
    if status != Status::SUCCESS {
        let text = format!("{name}: {}", cause.as_deref().unwrap_or("internal error; see the log"));
        // This fails only on a thread that is exiting, which has no use for the message.
        let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(text).unwrap_or_default()));
    }
    status
}

pub fn find(endpoint: Opaque) -> Result<Arc<OpenEndpoint>> {
    objects::find(endpoint, "endpoint")
}

pub fn find_window(window: Opaque) -> Result<Arc<AnyWindow>> {
    objects::find(window, "window")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_connect(
    rank: c_uint,
    ranks: c_uint,
    contexts: c_uint,
    signals: c_uint,
    all_gather: Option<AllGather>,
    user: *mut c_void,
    endpoint: *mut Opaque,
) -> Status {
    call("genever_connect", || {
        const MAX_RANKS: c_uint = 65_536;
        // SAFETY: the caller follows `genever.h`.
        let output = unsafe { Output::new(endpoint)? };
        let all_gather =
            all_gather.ok_or_else(|| Error::Usage("all_gather is a null pointer".to_owned()))?;
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(Error::Usage(format!(
                "there is no rank {rank} of {ranks}, in a job of at most {MAX_RANKS}"
            )));
        }
        let exchange = |mine: &[u8]| {
            let mut all = vec![0u8; mine.len() * ranks as usize];
            // SAFETY: the caller follows `genever.h`; `all` has room for every rank.
            match unsafe {
                all_gather(user, mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len())
            } {
                0 => Ok(all),
                code => Err(Error::Remote(format!("the application's all_gather returned {code}"))),
            }
        };
        let settings = &process()?.settings;
        let group =
            Group::join(rank as usize, &Space::current(settings)?, settings, exchange, &|| false)?;
        let options = EndpointOptions {
            contexts: contexts as usize,
            signals: signals as usize,
            timeout: None,
        };
        let endpoint = Endpoint::new(&group, &options)?;
        let open = OpenEndpoint { endpoint, gpunetio: OnceLock::new(), group };
        output.set(objects::keep(null_mut(), Arc::new(open)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_get_device(endpoint: Opaque, device: *mut Handle) -> Status {
    call("genever_get_device", || {
        // SAFETY: the caller follows `genever.h`.
        unsafe { Output::new(device)? }.set(find(endpoint)?.endpoint.device_handle());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn genever_check(endpoint: Opaque) -> Status {
    call("genever_check", || {
        let open = find(endpoint)?;
        open.gpunetio.get().map_or(Ok(()), GpunetioQueues::check)?;
        open.endpoint.check()
    })
}

#[unsafe(no_mangle)]
extern "C" fn genever_abort(endpoint: Opaque) -> Status {
    call("genever_abort", || find(endpoint).map(|connected| connected.endpoint.abort()))
}

pub fn close<T: Send + Sync + 'static>(name: &str, object: Opaque, what: &str) -> Status {
    match call(name, || {
        if object.is_null() { Ok(()) } else { objects::find::<T>(object, what).map(drop) }
    }) {
        Status::SUCCESS => objects::close(object),
        failure => failure,
    }
}

#[unsafe(no_mangle)]
extern "C" fn genever_close(endpoint: Opaque) -> Status {
    close::<OpenEndpoint>("genever_close", endpoint, "endpoint")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_window_allocate(
    endpoint: Opaque,
    bytes: usize,
    memory: *mut u64,
    window: *mut Opaque,
) -> Status {
    call("genever_window_allocate", || {
        // SAFETY: the caller follows `genever.h`.
        let (memory, window) = unsafe { (Output::new(memory)?, Output::new(window)?) };
        let allocated = find(endpoint)?.group.allocate_window(bytes)?;
        memory.set(allocated.memory().address());
        window.set(objects::keep(endpoint, Arc::new(AnyWindow::Allocated(allocated))));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_window_allocate_host(
    endpoint: Opaque,
    bytes: usize,
    memory: *mut u64,
    window: *mut Opaque,
) -> Status {
    call("genever_window_allocate_host", || {
        // SAFETY: the caller follows `genever.h`.
        let (memory, window) = unsafe { (Output::new(memory)?, Output::new(window)?) };
        let group = &find(endpoint)?.group;
        let context = group.space().context().ok_or(Error::Usage("there is no GPU".to_owned()));
        let allocated = context.and_then(|context| Ok(DeviceMemory::on_host(context, bytes)?));
        let allocated = group.agree("allocating a window in host memory", allocated)?;
        let address = allocated.address();
        // SAFETY: the memory is new, the CPU may write it, and it is kept with the window.
        let registered = unsafe {
            (address as *mut u8).write_bytes(0, bytes);
            group.register_with(address, bytes as u64, MemoryKind::Gpu, true)?
        };
        memory.set(address);
        window.set(objects::keep(endpoint, Arc::new(AnyWindow::OnHost(registered, allocated))));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_window_register(
    endpoint: Opaque,
    memory: *mut c_void,
    bytes: usize,
    window: *mut Opaque,
) -> Status {
    call("genever_window_register", || {
        // The window is strictly ordered, because any of its words may serve as a signal.
        // SAFETY: `genever.h` requires that the memory outlives the window.
        let (window, registered) = unsafe {
            let window = Output::new(window)?;
            (
                window,
                find(endpoint)?.group.register_with(
                    memory as u64,
                    bytes as u64,
                    MemoryKind::Gpu,
                    true,
                )?,
            )
        };
        window.set(objects::keep(endpoint, Arc::new(AnyWindow::Registered(registered))));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_window_get_device(window: Opaque, device: *mut u64) -> Status {
    call("genever_window_get_device", || {
        let handle = find_window(window)?.window().device_handle();
        // SAFETY: the caller follows `genever.h`.
        unsafe { Output::new(device)? }.set(handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn genever_window_close(window: Opaque) -> Status {
    close::<AnyWindow>("genever_window_close", window, "window")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_compute_stream_create(stream: *mut RawStream) -> Status {
    call("genever_compute_stream_create", || {
        // SAFETY: the caller follows `genever.h`.
        let stream = unsafe { Output::new(stream)? };
        let space = Space::current(&process()?.settings)?;
        let context = space.context().ok_or_else(|| Error::Usage("there is no GPU".to_owned()))?;
        stream.set(context.create_compute_stream()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn genever_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

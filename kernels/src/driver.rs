//! Finding the CUDA driver, and its errors.

use std::ffi::CStr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

/// The embedded PTX loads on this driver version and later ones.
const OLDEST_DRIVER: i32 = 12_040;

/// A failure of the CUDA driver.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A driver call failed.
    #[error("{call} failed: {name}")]
    Call {
        /// The driver function.
        call: &'static str,
        /// The driver's name for the error.
        name: String,
    },
    /// The driver or the GPU cannot do what Genever needs.
    #[error("{0}")]
    Unsupported(String),
}

/// The result of a driver call.
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut name = std::ptr::null();
    // SAFETY: the driver leaves null or a static C string in `name`.
    let name = unsafe {
        sys::cuGetErrorName(status, &mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    };
    Err(Error::Call { call, name: name.unwrap_or_else(|| format!("error {}", status as u32)) })
}

/// Calls a driver function and names it in the error.
macro_rules! cuda {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
pub(crate) use cuda;

/// Logs a failure to release something, since `Drop` cannot return it.
pub(crate) fn released(result: Result<()>) {
    if let Err(error) = result {
        tracing::info!("while releasing a GPU resource: {error}");
    }
}

/// The number of visible GPUs: 0 without a driver, an error with one that cannot be used.
pub fn gpu_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    COUNT.get_or_init(count_gpus).clone()
}

fn count_gpus() -> Result<usize> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: no driver function is called unless the library is present, and outputs are locals.
    unsafe {
        if !sys::is_culib_present() {
            return Ok(0);
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
            status => check("cuInit", status)?,
        }
        cuda!(cuDriverGetVersion(&mut version))?;
        cuda!(cuDeviceGetCount(&mut count))?;
    }
    if version < OLDEST_DRIVER {
        return Err(Error::Unsupported(format!(
            "the driver supports CUDA {}.{}, and Genever needs 12.4 or newer",
            version / 1000,
            version % 1000 / 10
        )));
    }
    Ok(count as usize)
}

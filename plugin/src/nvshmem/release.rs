//! Finding out which NVSHMEM has loaded the transport, and refusing one whose interface is not known.

use std::ffi::c_int;

use genever_gin_abi::nvshmem::{
    GET_RELEASE, GetRelease, HOST_LIBRARY, Release, SUPPORTED, VERSION_SCALE,
};
use genever_transport::{Error, Result};
use libloading::os::unix::{Library, RTLD_LAZY};

/// A supported major version of the transport interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    V3 = 3,
    V4 = 4,
}

impl Interface {
    /// The interface of the NVSHMEM that has passed `api_version`.
    pub fn of_caller(api_version: c_int) -> Result<Self> {
        let (major, release) = (api_version / VERSION_SCALE, loaded_release());
        let name = release.map_or("of an unknown release".to_owned(), |it| it.to_string());
        let number = Release([major, api_version % VERSION_SCALE / 100, api_version % 100]);
        // Only 3.5 has version 4, so that needs no release to confirm it.
        let interface = match (major, release.map(Release::supported_major)) {
            (3, Some(Some(3))) => Self::V3,
            (4, Some(Some(4)) | None) => Self::V4,
            _ => {
                return Err(Error::Usage(format!(
                    "NVSHMEM {name}, with transport interface {number}, is not supported: \
                     install one of {SUPPORTED}, or run without --nvshmem"
                )));
            }
        };
        tracing::info!("serving NVSHMEM {name}, with transport interface {number}");
        Ok(interface)
    }
}

/// Asks the host library. PyTorch loads that locally, and a program may have it linked in.
fn loaded_release() -> Option<Release> {
    // SAFETY: the library is opened only if it is loaded, so none of its code runs.
    let loaded = unsafe { Library::open(Some(HOST_LIBRARY), RTLD_LAZY | libc::RTLD_NOLOAD) };
    let library = loaded.unwrap_or_else(|_| Library::this());
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: the type is that of NVSHMEM's public header, and the outputs are locals.
    unsafe {
        library.get::<GetRelease>(GET_RELEASE.as_bytes()).ok()?(&mut major, &mut minor, &mut patch)
    };
    Some(Release([major, minor, patch]))
}

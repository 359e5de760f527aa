//! NVML, the driver's management library, opened at run time. It knows how the host's GPUs are connected,
//! also those that `CUDA_VISIBLE_DEVICES` hides.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;

use crate::driver::{Error, Result, released};
use crate::gpu::format_uuid;

/// `nvmlDevice_t`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Device(*mut c_void);

/// `nvmlGpuP2PCapsIndex_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) enum Capability {
    Read = 0,
    Write = 1,
    NvLink = 2,
    Atomics = 3,
}

/// `NVML_TOPOLOGY_SINGLE`: one PCIe switch lies between two GPUs.
pub(crate) const TOPOLOGY_SINGLE: c_int = 10;
/// `NVML_TOPOLOGY_MULTIPLE`: several switches do, but no host bridge.
pub(crate) const TOPOLOGY_MULTIPLE: c_int = 20;
/// `NVML_TOPOLOGY_NODE`: host bridges of one NUMA node do.
pub(crate) const TOPOLOGY_NODE: c_int = 40;
const P2P_STATUS_OK: c_int = 0;

struct Functions {
    init: unsafe extern "C" fn() -> c_int,
    shutdown: unsafe extern "C" fn() -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    by_uuid: unsafe extern "C" fn(*const c_char, *mut Device) -> c_int,
    p2p_status: unsafe extern "C" fn(Device, Device, Capability, *mut c_int) -> c_int,
    common_ancestor: unsafe extern "C" fn(Device, Device, *mut c_int) -> c_int,
    _library: Library,
}

impl Functions {
    fn load() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the library is made to be loaded, and the fields have the types that nvml.h declares.
        unsafe {
            let library = Library::new("libnvidia-ml.so.1")?;
            Ok(Self {
                init: *library.get(b"nvmlInit_v2")?,
                shutdown: *library.get(b"nvmlShutdown")?,
                error_string: *library.get(b"nvmlErrorString")?,
                by_uuid: *library.get(b"nvmlDeviceGetHandleByUUID")?,
                p2p_status: *library.get(b"nvmlDeviceGetP2PStatus")?,
                common_ancestor: *library.get(b"nvmlDeviceGetTopologyCommonAncestor")?,
                _library: library,
            })
        }
    }

    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVML returns a static C string for any status.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(Error::Call { call, name: name.to_string_lossy().into_owned() })
    }
}

/// One use of NVML. The library counts its users, so ending this one does not disturb NCCL's.
pub(crate) struct Nvml(&'static Functions);

impl Nvml {
    pub fn open() -> Result<Self> {
        static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(|| {
            Functions::load().map_err(|error| Error::Unsupported(error.to_string()))
        });
        let functions = FUNCTIONS.as_ref().map_err(Clone::clone)?;
        // SAFETY: the call has no arguments, and any thread may make it.
        functions.check("nvmlInit_v2", unsafe { (functions.init)() })?;
        Ok(Self(functions))
    }

    pub fn device(&self, uuid: [u8; 16]) -> Result<Device> {
        let name = CString::new(format_uuid(uuid)).unwrap_or_default();
        let mut device = Device(null_mut());
        // SAFETY: the name is a C string, and the output is a local.
        let status = unsafe { (self.0.by_uuid)(name.as_ptr(), &mut device) };
        self.0.check("nvmlDeviceGetHandleByUUID", status).map(|()| device)
    }

    /// Returns true if `from` has `capability` toward `to`.
    pub fn has(&self, from: Device, to: Device, capability: Capability) -> Result<bool> {
        let mut answer = 0;
        // SAFETY: the devices are NVML's, and the output is a local.
        let status = unsafe { (self.0.p2p_status)(from, to, capability, &mut answer) };
        self.0.check("nvmlDeviceGetP2PStatus", status).map(|()| answer == P2P_STATUS_OK)
    }

    /// Returns the `nvmlGpuTopologyLevel_t` of the PCIe path between two GPUs, which grows with its length.
    pub fn topology_level(&self, from: Device, to: Device) -> Result<c_int> {
        let mut level = 0;
        // SAFETY: the devices are NVML's, and the output is a local.
        let status = unsafe { (self.0.common_ancestor)(from, to, &mut level) };
        self.0.check("nvmlDeviceGetTopologyCommonAncestor", status).map(|()| level)
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: this ends the use that `open` began.
        released(self.0.check("nvmlShutdown", unsafe { (self.0.shutdown)() }));
    }
}

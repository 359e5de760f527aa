//! Listing devices, opening one, and reading its limits.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use crate::Result;
use crate::error::{check, created, released};
use crate::library::Library;
use crate::sys::*;

/// Lists this machine's RDMA devices, opening libibverbs on first use.
pub fn devices() -> Result<Vec<Device>> {
    let library = Library::get()?;
    let mut count = 0;
    // SAFETY: `count` is writable.
    let raw = created("ibv_get_device_list", unsafe { (library.ibv_get_device_list)(&mut count) });
    let list = match raw {
        Ok(raw) => Rc::new(DeviceList { library, raw }),
        // Linux has no RDMA modules loaded.
        Err(error) if error.errno() == Some(libc::ENOSYS) => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    let device = |index| {
        // SAFETY: the list has `count` entries.
        Device { raw: unsafe { list.raw.add(index).read() }, list: list.clone() }
    };
    Ok((0..usize::try_from(count).unwrap_or(0)).map(device).collect())
}

struct DeviceList {
    library: &'static Library,
    raw: NonNull<*mut ibv_device>,
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: no `Device` is left, and an open context holds its own reference to its device.
        unsafe { (self.library.ibv_free_device_list)(self.raw.as_ptr()) }
    }
}

/// A device that has not been opened.
pub struct Device {
    raw: *mut ibv_device,
    list: Rc<DeviceList>,
}

impl Device {
    fn fields(&self) -> &ibv_device {
        // SAFETY: the list keeps the device alive, and these fields never change.
        unsafe { &*self.raw }
    }

    /// The device's name in Linux, such as `mlx5_0`.
    pub fn name(&self) -> String {
        text(&self.fields().name).to_string_lossy().into_owned()
    }

    /// Whether it speaks InfiniBand's transport, as RoCE devices do and iWARP and EFA do not.
    pub fn has_infiniband_transport(&self) -> bool {
        self.fields().transport_type == IBV_TRANSPORT_IB
    }

    /// Opens the device.
    pub fn open(&self) -> Result<Arc<Context>> {
        let library = self.list.library;
        // SAFETY: the list keeps the device alive.
        let raw = created("ibv_open_device", unsafe { (library.ibv_open_device)(self.raw) })?;
        let context = Context { library, raw, sysfs: text(&self.fields().ibdev_path).into() };
        // SAFETY: the context is open and owns this descriptor.
        check("fcntl on the event queue", unsafe {
            libc::fcntl((*raw.as_ptr()).async_fd, libc::F_SETFL, libc::O_NONBLOCK)
        })?;
        Ok(Arc::new(context))
    }
}

fn text(field: &[c_char]) -> &OsStr {
    // SAFETY: `c_char` is a byte.
    let bytes = unsafe { std::slice::from_raw_parts(field.as_ptr().cast(), field.len()) };
    OsStr::from_bytes(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes))
}

/// An open device (`ibv_context`).
pub struct Context {
    pub(crate) library: &'static Library,
    pub(crate) raw: NonNull<ibv_context>,
    sysfs: PathBuf,
}

// SAFETY: libibverbs' calls on a context are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// What a device can do.
#[derive(Clone, Copy, Debug)]
pub struct DeviceAttributes {
    /// The node GUID.
    pub guid: u64,
    /// Ports are numbered from 1 to this.
    pub ports: u8,
    /// How many reads and atomics one queue pair can have in flight, in either role.
    pub read_depth: u8,
    /// Whether it executes 64-bit atomics.
    pub atomics: bool,
}

/// What NCCL's topology is told of a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceIdentity {
    /// The system image GUID, which all functions of a card share. Unlike the node GUID, it is never
    /// left 0 on a virtual function.
    pub system_image_guid: u64,
    /// The most queue pairs.
    pub max_queue_pairs: u32,
}

impl Context {
    /// The device's folder under `/sys/class/infiniband`.
    pub fn sysfs_path(&self) -> &Path {
        &self.sysfs
    }

    /// The `ibv_context`, for a provider's own library.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }

    /// The `ibv_device` that it was opened on.
    pub fn device_ptr(&self) -> *mut c_void {
        // SAFETY: the context is open, and the field never changes.
        unsafe { (*self.raw.as_ptr()).device.cast() }
    }

    /// Queries the device.
    pub fn attributes(&self) -> Result<DeviceAttributes> {
        let raw = self.raw_attributes()?;
        let read_depth = raw.max_qp_rd_atom.min(raw.max_qp_init_rd_atom).max(0);
        Ok(DeviceAttributes {
            guid: u64::from_be(raw.node_guid),
            ports: raw.phys_port_cnt,
            read_depth: read_depth.try_into().unwrap_or(u8::MAX),
            atomics: raw.atomic_cap != IBV_ATOMIC_NONE,
        })
    }

    /// Queries the device's identity.
    pub fn identity(&self) -> Result<DeviceIdentity> {
        let raw = self.raw_attributes()?;
        Ok(DeviceIdentity {
            system_image_guid: u64::from_be(raw.sys_image_guid),
            max_queue_pairs: raw.max_qp.try_into().unwrap_or(0),
        })
    }

    fn raw_attributes(&self) -> Result<ibv_device_attr> {
        let mut raw = ibv_device_attr::default();
        // SAFETY: the context is open and `raw` is writable.
        check("ibv_query_device", unsafe {
            (self.library.ibv_query_device)(self.raw.as_ptr(), &mut raw)
        })?;
        Ok(raw)
    }

    pub(crate) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table is fixed from then on.
        unsafe { &(*self.raw.as_ptr()).ops }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every child held an `Arc` to this context, so none is left.
        released("ibv_close_device", unsafe { (self.library.ibv_close_device)(self.raw.as_ptr()) });
    }
}

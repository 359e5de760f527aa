//! What is read once for the whole process: the settings and the devices.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use genever_gin_abi::nccl::{Logger, Opaque, Status};
use genever_telemetry::trace;
use genever_transport::{Device, Error, Result, Settings};

use crate::edge::{Output, entry};
use crate::logger;

pub struct Process {
    pub settings: Settings,
    devices: Vec<Adapter>,
}

/// A device with the strings that NCCL keeps pointers to.
pub struct Adapter {
    pub device: Device,
    pub net_name: CString,
    /// NCCL merges devices of equal name across tables, and would then take the net device's GPU
    /// support from the GIN device. So the one-sided tables use another name.
    pub one_sided_name: CString,
    pub pci_path: Option<CString>,
}

pub fn process() -> Result<&'static Process> {
    static PROCESS: OnceLock<Result<Process>> = OnceLock::new();
    PROCESS.get_or_init(Process::read).as_ref().map_err(Clone::clone)
}

impl Process {
    fn read() -> Result<Self> {
        let settings = Settings::from_environment()?;
        settings.trace.as_deref().map_or(Ok(()), trace::start).map_err(Error::Usage)?;
        let devices = genever_transport::devices(&settings)?;
        let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
        tracing::info!("version {}, using {}", env!("CARGO_PKG_VERSION"), names.join(", "));
        let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let adapter = |device: Device| Adapter {
            net_name: text(device.name.as_bytes()),
            one_sided_name: text(format!("{}-gin", device.name).as_bytes()),
            pci_path: device.pci_path.as_ref().map(|path| text(path.as_os_str().as_bytes())),
            device,
        };
        Ok(Self { settings, devices: devices.into_iter().map(adapter).collect() })
    }

    pub fn adapter(&self, index: c_int) -> Result<&Adapter> {
        let adapter = usize::try_from(index).ok().and_then(|index| self.devices.get(index));
        adapter.ok_or_else(|| {
            Error::Usage(format!("there is no device {index}: there are {}", self.devices.len()))
        })
    }
}

/// The body of every `init`.
pub fn start(logger: Option<Logger>) -> Result<()> {
    logger::install(logger);
    process().map(drop)
}

/// `init` of the GIN and RMA tables. NCCL passes later calls a null context or the wrong table's, so
/// the context holds nothing.
pub unsafe extern "C" fn init(
    context: *mut Opaque,
    _communicator: u64,
    logger: Option<Logger>,
) -> Status {
    entry("init", || {
        start(logger)?;
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(context)? }.set(std::ptr::dangling_mut());
        Ok(())
    })
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    entry("devices", || {
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(count)? }.set(process()?.devices.len() as c_int);
        Ok(())
    })
}

/// An entry that does nothing. It serves as `finalize`, because threads end with the objects that
/// need them, and as `ginProgress` and `rmaProgress`, because Genever's own threads make the
/// progress.
pub extern "C" fn nothing_to_do(_: Opaque) -> Status {
    Status::SUCCESS
}

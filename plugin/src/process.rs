//! What is read once for the whole process: the settings and the devices.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use genever_gin_abi::nccl::{Logger, Opaque, Status};
use genever_kernels::Gpu;
use genever_telemetry::trace;
use genever_transport::aside::{self, NetPlugins};
use genever_transport::{Carrier, Device, Error, Result, Settings, Variables};

use crate::edge::{Output, entry};
use crate::logger;

pub struct Process {
    pub settings: Settings,
    pub devices: Vec<Adapter>,
    aside_notice: OnceLock<Option<String>>,
    has_told_of_aside: AtomicBool,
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
        // NCCL will not call the tables then, so only the drop-in gets to say this.
        if let Some(conflict) = NetPlugins::read(&Variables::read()).conflict() {
            tracing::warn!("{conflict}; start the job with `genever run`");
        }
        let devices = genever_transport::devices(&settings)?;
        let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
        tracing::info!("version {}, using {}", env!("CARGO_PKG_VERSION"), names.join(", "));
        let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let adapter = |device: Device| Adapter {
            net_name: text(device.name.as_bytes()),
            one_sided_name: text(format!("{}-gin", device.name).as_bytes()),
            pci_path: device.card_path().map(|path| text(path.as_os_str().as_bytes())),
            device,
        };
        let devices = devices.into_iter().map(adapter).collect();
        Ok(Self {
            settings,
            devices,
            aside_notice: OnceLock::new(),
            has_told_of_aside: AtomicBool::new(false),
        })
    }

    /// Returns why NCCL's host traffic is better off without the net and RMA tables, if it is.
    fn aside_notice(&self) -> Option<&str> {
        let decide = || {
            let variables = Variables::read();
            if !aside::is_named_for_gin_only(&variables) {
                return aside::when_loaded(&self.settings, &variables);
            }
            // Whoever has named Genever for GIN only knows it already.
            self.has_told_of_aside.store(true, Ordering::Relaxed);
            aside::at_launch(&self.settings, &variables).as_deref().map(aside::notice)
        };
        self.aside_notice.get_or_init(decide).as_deref()
    }

    /// Returns true if there is such a notice, and warns of it unless the user has had it.
    fn steps_aside(&self) -> bool {
        let Some(notice) = self.aside_notice() else { return false };
        if !self.has_told_of_aside.swap(true, Ordering::Relaxed) {
            tracing::warn!("{notice}");
        }
        true
    }

    /// What carries the net table's messages.
    pub fn net_carrier(&self) -> Carrier {
        let is_rdma = self.devices.iter().any(|it| it.device.rdma_identity().is_some());
        if is_rdma { Carrier::NetOnRdma } else { Carrier::NetOnTcp }
    }

    /// Fails if the queues would be in the memory of a GPU on which Genever's kernels cannot run.
    fn check_gpu(&self) -> Result<()> {
        if !self.settings.host_memory
            && let Some(gpu) = Gpu::current()?
        {
            gpu.check_support()?;
        }
        Ok(())
    }

    pub fn adapter(&self, index: c_int) -> Result<&Adapter> {
        let adapter = usize::try_from(index).ok().and_then(|index| self.devices.get(index));
        adapter.ok_or_else(|| {
            Error::Usage(format!("there is no device {index}: there are {}", self.devices.len()))
        })
    }
}

/// The body of every net table's `init`. It fails where Genever steps aside. NCCL then goes on to its next
/// network, and does not ask again.
pub fn start(logger: Option<Logger>) -> Result<()> {
    logger::install(logger);
    let process = process()?;
    let Some(notice) = process.aside_notice() else { return Ok(()) };
    // The error is logged.
    process.has_told_of_aside.store(true, Ordering::Relaxed);
    Err(Error::Usage(notice.to_owned()))
}

/// `init` of the GIN and RMA tables. NCCL passes later calls a null context or the wrong table's, so
/// the context holds nothing.
///
/// On a driver or a GPU that is too old it fails, so that NCCL takes its own backends while it still can.
pub unsafe extern "C" fn init(
    context: *mut Opaque,
    _communicator: u64,
    logger: Option<Logger>,
) -> Status {
    static WARNING: Once = Once::new();
    let mut gpu = Ok(());
    let status = entry("init", || {
        logger::install(logger);
        let process = process()?;
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(context)? }.set(std::ptr::dangling_mut());
        gpu = process.check_gpu();
        Ok(())
    });
    let Err(error) = gpu else { return status };
    WARNING.call_once(|| tracing::warn!("GIN and RMA are left to NCCL: {error}"));
    Status::CUDA_ERROR
}

/// `devices` of the tables that carry NCCL's host traffic. They have none where Genever steps aside.
pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { count_devices(count, Process::steps_aside) }
}

/// `devices` of the GIN tables.
pub unsafe extern "C" fn gin_devices(count: *mut c_int) -> Status {
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { count_devices(count, |_| false) }
}

/// # Safety
/// The caller must follow NCCL's API contract.
unsafe fn count_devices(count: *mut c_int, hides_them: fn(&Process) -> bool) -> Status {
    entry("devices", || {
        // SAFETY: passed on to the caller.
        let (output, process) = (unsafe { Output::new(count)? }, process()?);
        output.set(if hides_them(process) { 0 } else { process.devices.len() as c_int });
        Ok(())
    })
}

/// An entry that does nothing. It serves as `finalize`, because threads end with the objects that
/// need them, and as `ginProgress` and `rmaProgress`, because Genever's own threads make the
/// progress.
pub extern "C" fn nothing_to_do(_: Opaque) -> Status {
    Status::SUCCESS
}

//! Reserving SMs for Genever's kernels: one green context has them, and another has the rest.
//!
//! A reservation holds for the whole process, since the application may keep streams on the rest.
//! The calls are newer than the oldest supported driver, so they are looked up here.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUdevResource, CUdevResourceType, CUdevice, CUdevice_attribute, CUgreenCtx,
    CUgreenCtxCreate_flags, CUresult, CUstream,
};
use parking_lot::Mutex;

use crate::driver::{Error, Result, check, cuda};
use crate::{Context, Gpu};

/// `cuGreenCtxStreamCreate`, from CUDA 12.5.
type CreateStream = unsafe extern "C" fn(*mut CUstream, CUgreenCtx, c_uint, c_int) -> CUresult;

/// `CU_DEV_RESOURCE_TYPE_WORKQUEUE_CONFIG` and `CU_WORKQUEUE_SCOPE_GREEN_CTX_BALANCED`, from CUDA 13.1.
const WORK_QUEUE_CONFIG: c_uint = 1000;
const SCOPE_BALANCED: c_uint = 1;
/// One work queue each for the engine kernel, the copy kernel and two communicators' collectives.
const WORK_QUEUES: c_uint = 4;

/// `CUdevResource`, with a type that cudarc's enum for CUDA 12.4 could not hold. The details begin with
/// the count of SMs, or with the device, the concurrency and the scope of work queues.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
struct Resource {
    kind: c_uint,
    internal: [u8; 92],
    details: [c_uint; 12],
}

const _: () = assert!(size_of::<Resource>() == size_of::<CUdevResource>());

impl Resource {
    const EMPTY: Self = Self { kind: 0, internal: [0; 92], details: [0; 12] };

    fn of(gpu: Gpu, kind: c_uint) -> Result<Self> {
        type Get = unsafe extern "C" fn(CUdevice, *mut Resource, c_uint) -> CUresult;
        let mut resource = Self::EMPTY;
        // SAFETY: this is the function's signature, and the output is a local.
        let status =
            unsafe { symbol::<Get>("cuDeviceGetDevResource")?(gpu.0, &mut resource, kind) };
        check("cuDeviceGetDevResource", status).map(|()| resource)
    }
}

/// # Safety
/// `F` must be the function's type.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the driver is loaded, since there is a GPU, and stays so.
    let found = unsafe { sys::culib().get::<F>(name.as_bytes()) };
    found.map(|function| *function).map_err(|_| {
        Error::Unsupported(format!("the driver has no {name}, which came with CUDA 12.5"))
    })
}

/// One of the two parts into which a GPU's SMs are split, as a green context.
#[derive(Debug)]
pub(crate) struct SmPartition {
    green: CUgreenCtx,
    create_stream: CreateStream,
    pub sms: u32,
}

// SAFETY: creating streams in a green context does not make it current, and any thread may do so.
unsafe impl Send for SmPartition {}
// SAFETY: as above.
unsafe impl Sync for SmPartition {}

impl SmPartition {
    /// Creates a green context from `resources`, of which the first must be the SMs.
    fn new(gpu: Gpu, resources: &mut [Resource]) -> Result<Self> {
        let (mut description, mut green) = (null_mut(), null_mut());
        let flags = CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as c_uint;
        let (list, count) = (resources.as_mut_ptr().cast(), resources.len() as c_uint);
        // SAFETY: the type is the function's, the resources are the driver's, and outputs are locals.
        let create_stream = unsafe {
            let create_stream = symbol("cuGreenCtxStreamCreate")?;
            cuda!(cuDevResourceGenerateDesc(&mut description, list, count))?;
            cuda!(cuGreenCtxCreate(&mut green, description, gpu.0, flags))?;
            create_stream
        };
        Ok(Self { green, create_stream, sms: resources[0].details[0] })
    }

    pub fn stream(&self, flags: c_uint, priority: c_int) -> Result<CUstream> {
        let mut stream = null_mut();
        // SAFETY: the output is a local, and the green context is never destroyed.
        let status = unsafe { (self.create_stream)(&mut stream, self.green, flags, priority) };
        check("cuGreenCtxStreamCreate", status).map(|()| stream)
    }
}

/// The outcome of `GENEVER_SMS` on one GPU.
#[derive(Debug)]
pub(crate) struct Reservation {
    context: Arc<Context>,
    /// Genever's partition and the application's. `None` if the driver cannot split the GPU.
    pub partitions: Option<[SmPartition; 2]>,
}

static RESERVATIONS: Mutex<Vec<&Reservation>> = Mutex::new(Vec::new());

fn split(gpu: Gpu, sms: u32) -> Result<[SmPartition; 2]> {
    // SAFETY: the type is the function's.
    unsafe { symbol::<CreateStream>("cuGreenCtxStreamCreate")? };
    let all = Resource::of(gpu, CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM as c_uint)?;
    let mut ours = Resource::EMPTY;
    let mut rest = Resource::EMPTY;
    let mut groups = 1;
    let (to, from, left) =
        ((&raw mut ours).cast(), (&raw const all).cast(), (&raw mut rest).cast());
    // SAFETY: all are locals, with room for one group.
    unsafe { cuda!(cuDevSmResourceSplitByCount(to, &mut groups, from, left, 0, sms))? };
    let with_queues = Resource::of(gpu, WORK_QUEUE_CONFIG).and_then(|mut queues| {
        queues.details[1..3].copy_from_slice(&[WORK_QUEUES, SCOPE_BALANCED]);
        SmPartition::new(gpu, &mut [ours, queues])
    });
    let queues = if with_queues.is_ok() { "their own" } else { "shared (CUDA 13.1 can part them)" };
    let ours = with_queues.or_else(|_| SmPartition::new(gpu, &mut [ours]))?;
    let rest = SmPartition::new(gpu, &mut [rest])?;
    tracing::info!("{} SMs are reserved and {} left; work queues are {queues}", ours.sms, rest.sms);
    Ok([ours, rest])
}

impl Gpu {
    /// Sets at least `sms` SMs aside for the engines and collectives that start after this. The first
    /// call for a GPU decides. If the driver cannot, they run on high-priority streams instead.
    pub fn reserve(self, sms: usize) -> Result<()> {
        let mut reservations = RESERVATIONS.lock();
        if sms == 0 || reservations.iter().any(|made| made.context.gpu() == self) {
            return Ok(());
        }
        let all = self.sms()?;
        if sms >= all as usize {
            return Err(Error::Unsupported(format!(
                "GENEVER_SMS={sms} leaves nothing of the {all} SMs of {}",
                self.name()?
            )));
        }
        let context = self.primary_context()?;
        let partitions = context.enter(|| split(self, sms as u32)).inspect_err(|error| {
            tracing::warn!(
                "GENEVER_SMS={sms} gets a high-priority stream and no SMs of its own: {error}"
            );
        });
        reservations
            .push(Box::leak(Box::new(Reservation { context, partitions: partitions.ok() })));
        Ok(())
    }

    fn sms(self) -> Result<u32> {
        Ok(self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32)
    }
}

impl Context {
    /// Returns the reservation on this context's GPU. A private context has none, because green
    /// contexts derive from the primary one.
    pub(crate) fn reservation(&self) -> Option<&'static Reservation> {
        let reservations = RESERVATIONS.lock();
        reservations.iter().copied().find(|made| self.primary && made.context.gpu() == self.gpu())
    }

    pub(crate) fn partitions(&self) -> Option<&'static [SmPartition; 2]> {
        self.reservation()?.partitions.as_ref()
    }

    /// How many SMs Genever's kernels can run on.
    pub fn usable_sms(&self) -> Result<u32> {
        self.partitions().map_or_else(|| self.gpu().sms(), |[ours, _]| Ok(ours.sms))
    }
}

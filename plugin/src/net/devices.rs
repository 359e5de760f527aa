//! The net table's devices: those of the process, and after them the ones that NCCL has had merged.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use genever_gin_abi::nccl::{Logger, Opaque, Status, Unused};
use genever_transport::{Error, Result};
use parking_lot::Mutex;

use crate::edge::{Output, entry, input};
use crate::process::{self, Adapter, process};

/// NCCL keeps pointers into a device's properties, so a merged device lives as long as the process.
struct Merged {
    /// By the indices of their members, as NCCL listed them.
    made: BTreeMap<Vec<c_int>, &'static Adapter>,
    /// Those that NCCL knows, in the order of their indices.
    offered: Vec<&'static Adapter>,
    /// The table's open contexts.
    contexts: usize,
}

static MERGED: Mutex<Merged> =
    Mutex::new(Merged { made: BTreeMap::new(), offered: Vec::new(), contexts: 0 });

/// Whether the NCCL in this process gives up GIN and RMA once a device is merged.
static MERGING_COSTS_GIN: AtomicBool = AtomicBool::new(false);

/// The variables by which a user asks for merged devices.
const ASKS_FOR_MERGING: [&str; 3] =
    ["NCCL_IB_MERGE_NICS", "NCCL_NET_FORCE_MERGE", "NCCL_NET_MERGE_LEVEL"];

/// Returns the device with this index.
pub fn adapter(index: c_int) -> Result<&'static Adapter> {
    let process = process()?;
    let place =
        usize::try_from(index).ok().and_then(|index| index.checked_sub(process.devices.len()));
    let merged = place.and_then(|place| MERGED.lock().offered.get(place).copied());
    merged.map_or_else(|| process.adapter(index), Ok)
}

/// Forgets the merged devices unless a context is open. The library outlives NCCL's last communicator, and the
/// next one takes every device that it finds for a physical one.
pub(super) fn start_afresh() {
    let mut merged = MERGED.lock();
    if merged.contexts == 0 {
        merged.offered.clear();
    }
}

pub(super) fn open_context() {
    start_afresh();
    MERGED.lock().contexts += 1;
}

pub(super) fn close_context() {
    let mut merged = MERGED.lock();
    merged.contexts = merged.contexts.saturating_sub(1);
}

/// `init` of the GIN tables of NCCL 2.29 to 2.30.4, which use no GIN beside a merged device.
pub unsafe extern "C" fn init_gin_without_merging(
    context: *mut Opaque,
    communicator: u64,
    logger: Option<Logger>,
) -> Status {
    MERGING_COSTS_GIN.store(true, Ordering::Relaxed);
    // SAFETY: the caller follows NCCL's API contract.
    unsafe { process::init(context, communicator, logger) }
}

pub(super) unsafe extern "C" fn count(count: *mut c_int) -> Status {
    entry("devices", || {
        let all = process()?.devices.len() + MERGED.lock().offered.len();
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(count)? }.set(all as c_int);
        Ok(())
    })
}

/// `ncclNetVDeviceProps_t`.
#[repr(C)]
struct Members<const FUSED: usize> {
    count: c_int,
    indices: [c_int; FUSED],
}

/// Returns `makeVDevice` for a table whose devices have up to `FUSED` members.
pub(super) const fn merge_slot<const FUSED: usize>() -> Unused {
    let function: unsafe extern "C" fn(*mut c_int, *const Members<FUSED>) -> Status = merge;
    // SAFETY: the slot only holds the address, and NCCL calls it with these arguments.
    Some(unsafe { std::mem::transmute::<*const (), unsafe extern "C" fn()>(function as *const ()) })
}

unsafe extern "C" fn merge<const FUSED: usize>(
    index: *mut c_int,
    members: *const Members<FUSED>,
) -> Status {
    let mut is_declined = false;
    let status = entry("makeVDevice", || {
        // SAFETY: the caller follows NCCL's API contract.
        let (output, members) =
            unsafe { (Output::new(index)?, input(members, "list of devices")?) };
        let indices =
            usize::try_from(members.count).ok().and_then(|count| members.indices.get(..count));
        let Some(indices @ [first, others @ ..]) = indices else {
            return Err(Error::Usage(format!(
                "a device has 1 to {FUSED} members, not {}",
                members.count
            )));
        };
        let process = process()?;
        let first = process.adapter(*first)?;
        let others = others.iter().map(|&index| process.adapter(index));
        let others = others.collect::<Result<Vec<_>>>()?;
        if let Some(reason) = reason_to_decline(first, &others).filter(|_| !others.is_empty()) {
            tracing::info!("devices {indices:?} stay apart, since {reason}");
            is_declined = true;
            return Ok(());
        }
        let mut merged = MERGED.lock();
        let adapter = match merged.made.get(indices) {
            Some(&made) => made,
            None if others.is_empty() => first,
            None => Box::leak(Box::new(join(first, &others)?)),
        };
        merged.made.insert(indices.to_vec(), adapter);
        let index = process.devices.len() + merged.offered.len();
        merged.offered.push(adapter);
        tracing::info!("device {index} is {}", adapter.device.name);
        output.set(index as c_int);
        Ok(())
    });
    // NCCL then uses the devices one by one, which needs no warning.
    if is_declined { Status::INVALID_USAGE } else { status }
}

fn reason_to_decline(first: &Adapter, others: &[&Adapter]) -> Option<&'static str> {
    let is_asked = || ASKS_FOR_MERGING.iter().any(|name| std::env::var_os(name).is_some());
    if first.device.identity().is_none() {
        Some("only RDMA ports can be merged")
    } else if !first.device.may_merge() {
        Some("NCCL_IB_MERGE_NICS is 0")
    } else if others.iter().chain([&first]).any(|member| member.pci_path.is_none()) {
        // NCCL takes all such devices for the ports of one card, and then finds no path to the merged one.
        Some("one of them has no place on PCIe")
    } else if MERGING_COSTS_GIN.load(Ordering::Relaxed) && !is_asked() {
        Some("this NCCL would give up GIN (set NCCL_IB_MERGE_NICS=1 to merge them anyway)")
    } else {
        None
    }
}

fn join(first: &Adapter, others: &[&Adapter]) -> Result<Adapter> {
    let device =
        first.device.merge(&others.iter().map(|other| &other.device).collect::<Vec<_>>())?;
    let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
    Ok(Adapter {
        net_name: text(device.name.as_bytes()),
        // The one-sided tables offer no merged device.
        one_sided_name: CString::default(),
        pci_path: device.card_path().map(|path| text(path.as_os_str().as_bytes())),
        device,
    })
}

//! A device's properties, computed once and converted to each version's structure.

use std::ffi::c_int;

use genever_gin_abi::nccl::{
    DEVICE_GIN_PROXY, DEVICE_HOST, PTR_CUDA, PTR_DMABUF, PTR_HOST, Properties, PropertiesV10,
    PropertiesV11, PropertiesV12, Status,
};
use genever_transport::net::MAX_MESSAGE_BYTES;
use genever_transport::{GpuAccess, Result};

use crate::edge::{Output, entry};
use crate::process::{Adapter, process};
use crate::{net, rma};

/// The properties structure of one table version.
pub trait Version: Sized {
    fn of(index: c_int, device_type: c_int) -> Result<Self>;
}

/// Only the net table has merged devices.
fn adapter(index: c_int, device_type: c_int) -> Result<&'static Adapter> {
    if device_type == DEVICE_HOST {
        net::devices::adapter(index)
    } else {
        process()?.adapter(index)
    }
}

/// Returns the indices of the physical devices that `adapter` is made of.
fn members(adapter: &Adapter) -> Result<Vec<c_int>> {
    let physical = &process()?.devices;
    let index = |name: &String| physical.iter().position(|one| one.device.name == *name);
    Ok(adapter.device.member_names().iter().filter_map(index).map(|index| index as c_int).collect())
}

impl<const FUSED: usize> Version for Properties<FUSED> {
    fn of(index: c_int, device_type: c_int) -> Result<Self> {
        let adapter = adapter(index, device_type)?;
        let is_net = device_type == DEVICE_HOST;
        let GpuAccess { by_address, dma_buf } = adapter.device.gpu_access();
        let bit = |set: bool, bit: c_int| if set { bit } else { 0 };
        let (identity, members) = (adapter.device.identity(), members(adapter)?);
        let groups = match device_type {
            DEVICE_HOST => adapter.device.max_group(),
            DEVICE_GIN_PROXY => rma::REQUEST_GROUPS,
            _ => 1,
        };
        Ok(Self {
            name: if is_net { &adapter.net_name } else { &adapter.one_sided_name }.as_ptr(),
            pci_path: adapter.pci_path.as_ref().map_or(std::ptr::null(), |path| path.as_ptr()),
            // NCCL leaves a GUID in the byte order of libibverbs, and topology files hold it so.
            guid: identity.map_or(index as u64, |identity| identity.guid.to_be()),
            // Given host memory only, NCCL's kernels fill pinned buffers themselves, in a pipeline.
            // Without the dma-buf bit it refuses windows of several segments. The one-sided tables take
            // any memory by its address, so for them the bit depends on no device.
            ptr_support: PTR_HOST
                | bit(by_address || !is_net, PTR_CUDA)
                | bit(dma_buf || !is_net, PTR_DMABUF),
            reg_is_global: 0,
            force_flush: 0,
            speed: adapter.device.speed_mbps.try_into().unwrap_or(c_int::MAX),
            port: identity.map_or(0, |identity| identity.port as c_int),
            latency: 0.0,
            max_comms: identity.map_or(65_536, |identity| identity.max_queue_pairs as c_int),
            max_recvs: groups as c_int,
            device_type,
            device_version: 0,
            fused_count: members.len().min(FUSED) as c_int,
            fused: std::array::from_fn(|place| members.get(place).copied().unwrap_or(0)),
            max_p2p_bytes: MAX_MESSAGE_BYTES,
            max_coll_bytes: MAX_MESSAGE_BYTES,
        })
    }
}

impl Version for PropertiesV11 {
    fn of(index: c_int, device_type: c_int) -> Result<Self> {
        Ok(Self { base: PropertiesV10::of(index, device_type)?, max_multi_request_size: 1 })
    }
}

impl Version for PropertiesV12 {
    fn of(index: c_int, device_type: c_int) -> Result<Self> {
        let identity = adapter(index, device_type)?.device.identity();
        Ok(Self {
            base: Properties::of(index, device_type)?,
            max_multi_request_size: 1,
            rail_id: identity.and_then(|identity| identity.rail).unwrap_or(-1),
            plane_id: identity.and_then(|identity| identity.plane).unwrap_or(-1),
        })
    }
}

/// `getProperties` of a table whose devices have the type `TYPE`.
pub unsafe extern "C" fn get<P: Version, const TYPE: c_int>(
    index: c_int,
    properties: *mut P,
) -> Status {
    entry("getProperties", || {
        // SAFETY: the caller follows NCCL's API contract.
        unsafe { Output::new(properties)? }.set(P::of(index, TYPE)?);
        Ok(())
    })
}

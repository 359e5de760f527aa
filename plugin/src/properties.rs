//! A device's properties, computed once and converted to each version's structure.

use std::ffi::c_int;

use genever_gin_abi::nccl::{
    DEVICE_GIN_PROXY, DEVICE_HOST, PTR_CUDA, PTR_DMABUF, PTR_HOST, Properties, PropertiesV10,
    PropertiesV11, PropertiesV12, Status,
};
use genever_transport::net::MAX_MESSAGE_BYTES;
use genever_transport::{GpuAccess, Result};

use crate::edge::{Output, entry};
use crate::process::process;
use crate::rma;

/// The properties structure of one table version.
pub trait Version: Sized {
    fn of(index: c_int, device_type: c_int) -> Result<Self>;
}

impl<const FUSED: usize> Version for Properties<FUSED> {
    fn of(index: c_int, device_type: c_int) -> Result<Self> {
        let adapter = process()?.adapter(index)?;
        let is_net = device_type == DEVICE_HOST;
        let GpuAccess { by_address, dma_buf } = adapter.device.gpu_access();
        let bit = |set: bool, bit: c_int| if set { bit } else { 0 };
        let (guid, port) = adapter.device.rdma_identity().unwrap_or((index as u64, 0));
        let groups = match device_type {
            DEVICE_HOST => adapter.device.max_group(),
            DEVICE_GIN_PROXY => rma::REQUEST_GROUPS,
            _ => 1,
        };
        Ok(Self {
            name: if is_net { &adapter.net_name } else { &adapter.one_sided_name }.as_ptr(),
            pci_path: adapter.pci_path.as_ref().map_or(std::ptr::null(), |path| path.as_ptr()),
            guid,
            // Given host memory only, NCCL's kernels fill pinned buffers themselves, in a pipeline.
            // Without the dma-buf bit it refuses windows of several segments. The one-sided tables take
            // any memory by its address, so for them the bit depends on no device.
            ptr_support: PTR_HOST
                | bit(by_address || !is_net, PTR_CUDA)
                | bit(dma_buf || !is_net, PTR_DMABUF),
            reg_is_global: 0,
            force_flush: 0,
            speed: adapter.device.speed_mbps.try_into().unwrap_or(c_int::MAX),
            port: port.into(),
            latency: 0.0,
            max_comms: 65_536,
            max_recvs: groups as c_int,
            device_type,
            device_version: 0,
            fused_count: 1,
            fused: std::array::from_fn(|place| if place == 0 { index } else { 0 }),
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
        Ok(Self {
            base: Properties::of(index, device_type)?,
            max_multi_request_size: 1,
            rail_id: -1,
            plane_id: -1,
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

//! What the driver says of itself and its GPUs, for `genever doctor` and the choice of a NIC.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use serde::{Deserialize, Serialize};

use crate::driver::{Result, cuda, gpu_count};
use crate::gpu::Gpu;

/// `CU_COMPUTEMODE_EXCLUSIVE_PROCESS`.
const EXCLUSIVE_PROCESS: i32 = 3;

/// A driver that Genever can use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriverFacts {
    /// The newest CUDA that it supports, as 1000 × major + 10 × minor.
    pub cuda: u32,
    /// Whether it has the green contexts that `GENEVER_SMS` needs.
    pub green_contexts: bool,
    /// The visible GPUs. There is at least one.
    pub gpus: Vec<GpuFacts>,
}

/// A GPU's attributes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuFacts {
    /// The product's name.
    pub name: String,
    /// Its compute capability.
    pub capability: (u32, u32),
    /// As sysfs writes it, such as `0000:1b:00.0`.
    pub pci_address: String,
    /// Whether it has `cuMemCreate`, from which windows come.
    pub virtual_memory: bool,
    /// Whether it reports GPUDirect RDMA for such memory.
    pub gpu_direct: bool,
    /// Whether it exports memory as a dma-buf.
    pub dma_buf: bool,
    /// Whether only one process may use it at a time.
    pub exclusive: bool,
}

impl DriverFacts {
    /// `None` if there is no driver, or no GPU is visible. It creates no context.
    pub fn read() -> Result<Option<Self>> {
        let gpus = (0..gpu_count()?).map(|index| GpuFacts::read(Gpu::new(index)?));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        if gpus.is_empty() {
            return Ok(None);
        }
        let mut cuda = 0;
        // SAFETY: the driver is loaded, the output is a local, and the symbol is not used.
        let green_contexts = unsafe {
            cuda!(cuDriverGetVersion(&mut cuda))?;
            sys::culib().get::<*const ()>(b"cuGreenCtxStreamCreate").is_ok()
        };
        Ok(Some(Self { cuda: cuda as u32, green_contexts, gpus }))
    }
}

impl Gpu {
    /// Its PCI address as sysfs writes it, such as `0000:1b:00.0`.
    pub fn pci_address(self) -> Result<String> {
        Ok(format!(
            "{:04x}:{:02x}:{:02x}.0",
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
        ))
    }
}

impl GpuFacts {
    fn read(gpu: Gpu) -> Result<Self> {
        let has = |attribute| gpu.attribute(attribute).map(|value| value != 0);
        let minor = gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            name: gpu.name()?,
            capability: (gpu.architecture()?, minor as u32),
            pci_address: gpu.pci_address()?,
            virtual_memory: has(
                Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            )?,
            gpu_direct: has(
                Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            )?,
            dma_buf: has(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)?,
            exclusive: gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)?
                == EXCLUSIVE_PROCESS,
        })
    }
}

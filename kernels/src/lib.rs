//! Genever's CUDA kernels, and the driver calls that load and launch them.
//!
//! The sources are in `cuda/`. The library embeds the PTX in `ptx/`, which `ci/kernels` regenerates,
//! so building needs no CUDA toolkit. The driver is opened at run time.

pub mod channel;
pub mod collective;
mod copy_engines;
mod dma_buf;
mod driver;
pub mod engine;
mod facts;
mod gpu;
mod held;
mod launch;
mod launch_order;
mod memory;
mod nvml;
mod peer;
pub mod port;
pub mod probe;
mod register;
mod release;
mod reservation;
mod resident;
mod segments;
pub mod traffic;

pub use copy_engines::{CopyEngines, SCRATCH_BYTES};
pub use driver::{Error, Result, gpu_count};
pub use facts::{DriverFacts, GpuFacts};
pub use gpu::{Context, Gpu, format_uuid};
pub use held::{GPU_MEMORY, Gauge, PINNED_MEMORY};
pub use launch::{RawStream, Stream};
pub use memory::{DeviceMemory, Export, PinnedMemory};
pub use peer::{Distance, PeerPath};
pub use register::MappedRegister;
pub use release::{Postponement, release_postponed};
pub use resident::Resident;
pub use segments::Segment;

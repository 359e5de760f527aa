//! This host's network interfaces and RDMA ports, and which of them a rank uses.

mod device;
mod location;
mod port;
pub mod survey;

pub use device::{Device, GpuAccess, devices};
pub(crate) use device::{choose_device, with_local_scope};
pub use location::Location;
pub(crate) use port::{Port, export_pages};

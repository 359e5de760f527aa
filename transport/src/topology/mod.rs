//! This host's GPUs, network interfaces and RDMA ports, and which of them a rank uses.
//!
//! `pci` reads where devices are, and `interface` and `port` list the network's. `host` tells the compute
//! ports from the others and numbers the rails. `assign` gives one to each `seat`. `device` joins these steps,
//! and `merge` makes one device of several ports. `paths` says which interfaces may carry TCP traffic together,
//! and `spares` which further RDMA ports a rank may use.

pub mod aside;
mod assign;
mod device;
mod host;
mod interface;
mod location;
mod merge;
mod paths;
mod pci;
mod port;
mod seat;
mod spares;
pub mod survey;
#[cfg(test)]
mod tests;

pub use device::{Device, GpuAccess, choose_device, devices};
pub(crate) use interface::with_local_scope;
pub use location::Location;
pub(crate) use location::ProbePeers;
pub(crate) use merge::nic_name;
pub(crate) use paths::PathInterface;
pub(crate) use port::{Port, export_pages};
pub use seat::launcher_local_rank;
pub(crate) use spares::MAX_PORTS;

//! Making RDMA connections, and watching their port. The engine, the net table and `mlx5` build on this.

mod exchange;
mod manager;
mod port_monitor;

pub(crate) use exchange::{ConnectError, Exchange};
pub(crate) use manager::{ConnectionManager, Connector, Pending};
pub(crate) use port_monitor::{MONITOR_PERIOD, PortMonitor, outage_patience};

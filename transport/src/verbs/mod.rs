//! Making RDMA connections, watching their ports, and leaving a path that fails. The engine, the net table and
//! `mlx5` build on this.
//!
//! | Module | Job |
//! |---|---|
//! | `exchange` | One connection's addresses, over TCP |
//! | `jobs`, `manager` | A group's connections, made in the background |
//! | `passive` | The ends that peers have connected to |
//! | `paths`, `health` | Which paths lead to a peer, and which of them work |
//! | `requests` | What one rank asks of another when a path fails |
//! | `port_monitor` | A port's events |

mod exchange;
mod health;
mod jobs;
mod manager;
mod passive;
mod paths;
mod port_monitor;
mod requests;

pub(crate) use exchange::{ConnectError, Exchange, Patience};
pub(crate) use health::Outage;
pub(crate) use jobs::Pending;
pub(crate) use manager::{ConnectionManager, Connector, Dialled};
pub(crate) use passive::PassiveEnds;
pub(crate) use paths::{PeerPaths, PortInfo, Tenancy, watch_peers};
pub(crate) use port_monitor::{MONITOR_PERIOD, PortMonitor, outage_patience};
pub(crate) use requests::{Halt, Progress};

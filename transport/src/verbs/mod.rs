//! The `verbs` link: queues and messages over the reliable connections of any RDMA NIC.
//!
//! Where both ends of an operation are registered with the NICs, it becomes one verb. Where they are
//! not, or the NICs have no atomics, the stream protocol carries it over an RDMA byte pipe and the
//! owner applies it. Connections are made at their first use, by an exchange of addresses over TCP.

mod broker;
mod exchange;
mod path;
mod port;

pub(crate) use broker::{Broker, Dialler, Pending};
pub(crate) use exchange::Exchange;
pub(crate) use path::{Fabric, NicPath, Sink, Verb};
pub(crate) use port::{Port, export_pages};

//! RDMA connections over standard reliable-connection verbs, on InfiniBand and RoCE.
//!
//! [`discover`] finds the usable ports. A [`Handshake`] joins two of them, given any way to carry
//! two [`Address`]es, and yields one of three kinds of connection:
//!
//! - [`OneSided`]: writes, reads and adds on the peer's registered memory;
//! - [`RdmaStream`]: a byte stream, for memory that cannot be registered;
//! - [`Sender`] and [`Receiver`]: tagged zero-copy messages, as NCCL's net table wants them.
//!
//! There are no threads or sockets here, and no call waits for the peer, so one thread may drive
//! both ends. Once connected, nothing allocates except to report an error. After a connection has
//! failed, every call returns its first error.

mod address;
mod connection;
mod discovery;
mod error;
mod gid;
mod handshake;
mod hca_list;
mod health;
mod host_buffer;
mod identity;
mod merge;
mod net;
mod nic;
mod one_sided;
mod other_transports;
mod outage;
mod packets;
mod port;
mod probe;
mod region;
mod retry;
mod route;
mod send_queue;
mod settings;
mod stream;
mod subnet;
mod transitions;
mod variables;

pub use address::{Address, PortList};
pub use discovery::{Discovery, Inventory, ListedPort, discover, inventory};
pub use error::{Error, Result};
pub use genever_verbs::{LinkLayer, MAX_INLINE};
pub use handshake::{ConnectOptions, Endpoint, Handshake};
pub use identity::Identity;
pub use merge::MAX_MEMBERS;
pub use net::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, Receiver, RequestId, Sender};
pub use nic::{Nic, Properties};
pub use one_sided::{Landed, OneSided};
pub use other_transports::other_transports;
pub use region::{
    DmaBuf, MemoryOrdering, Region, RegisterOptions, RemoteRegion, WeakRegion, ZeroBasedRegion,
};
pub use route::{Origin, PortAddress, Route};
pub use settings::{Settings, Traffic, TrafficClass};
pub use stream::RdmaStream;

// The names that these types had in release 0.1.0, which programs may still use.
pub use {PortAddress as Site, RdmaStream as Pipe};

/// The most bytes that one write, read or send may move.
pub const MAX_TRANSFER: usize = 1 << 30;

const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<Nic>();
    shared::<Region>();
    shared::<Error>();
};

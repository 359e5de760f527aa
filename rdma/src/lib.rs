//! RDMA connections over standard reliable-connection verbs, on InfiniBand and RoCE.
//!
//! [`discover`] finds the usable ports. A [`Handshake`] joins two of them, given any way to carry
//! two [`Address`]es, and yields one of three kinds of connection:
//!
//! - [`OneSided`]: writes, reads and adds on the peer's registered memory;
//! - [`Pipe`]: a byte stream, for memory that cannot be registered;
//! - [`Sender`] and [`Receiver`]: tagged zero-copy messages, as NCCL's net table wants them.
//!
//! There are no threads or sockets here, and no call waits for the peer, so one thread may drive
//! both ends. Once connected, only errors allocate. A failed connection repeats its first error.

mod address;
mod discovery;
mod error;
mod gid;
mod handshake;
mod hca_list;
mod health;
mod host_buffer;
mod lane;
mod link;
mod net;
mod nic;
mod one_sided;
mod pipe;
mod port;
mod probe;
mod region;
mod route;
mod settings;

pub use address::Address;
pub use discovery::{Discovery, discover};
pub use error::{Error, Result};
pub use genever_verbs::{LinkLayer, MAX_INLINE};
pub use handshake::{ConnectOptions, Endpoint, Handshake};
pub use net::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, Receiver, RequestId, Sender};
pub use nic::{Nic, Properties};
pub use one_sided::OneSided;
pub use pipe::Pipe;
pub use region::{DmaBuf, MemoryOrdering, Region, RegisterOptions, RemoteRegion, ZeroBasedRegion};
pub use route::{Origin, Route, Site};
pub use settings::{Settings, Traffic, TrafficClass};

/// The most bytes that one write, read or send may move.
pub const MAX_TRANSFER: usize = 1 << 30;

const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<Nic>();
    shared::<Region>();
    shared::<Error>();
};

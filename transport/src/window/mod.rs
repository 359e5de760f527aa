//! Windows: memory that every rank of a group registers together, and that peers may then access.
//!
//! This layer holds what every backend shares: the table of windows, and mapping the windows of the
//! other ranks of the host.

mod access;
mod backing;
mod nic;
mod proof;
mod registry;
mod revoke;
pub(crate) mod share;
mod stores;
mod subset;
mod table;

pub(crate) use access::{Grant, HostPeer, PeerAccess};
pub(crate) use backing::{Backing, Users};
pub(crate) use nic::{NicRegion, RemoteKey, ZeroBasedKey};
pub(crate) use registry::WindowRegistry;
pub(crate) use revoke::Revoker;
pub(crate) use stores::{StoreMapping, StoreTable};
pub(crate) use subset::Subset;
pub(crate) use table::{Entry, Part, WindowTable};

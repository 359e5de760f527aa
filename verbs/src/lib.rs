//! libibverbs, opened at run time, with one owner type for each object.
//!
//! Building needs neither rdma-core nor libclang. Every child keeps its parents alive, so owners
//! may be dropped in any order. Only reliable-connection queue pairs are covered, and no policy:
//! which port, GID or timeout to use is the caller's business.

mod address_handle;
mod batch;
mod completion;
mod device;
mod error;
mod event;
#[cfg(test)]
mod layout_tests;
mod library;
mod memory;
mod port;
mod queue_pair;
mod sys;

pub use address_handle::AddressHandle;
pub use batch::{Batch, LocalSpan, MAX_INLINE, Operation, RemoteAddress};
pub use completion::{Completion, CompletionQueue, Status};
pub use device::{Context, Device, DeviceAttributes, DeviceIdentity, devices};
pub use error::{Errno, Error, Result, check, created, released};
pub use event::{AsyncEvent, Event};
pub use memory::{Access, MemoryRegion, ProtectionDomain};
pub use port::{Gid, GidEntry, GidType, LinkLayer, Mtu, PortAttributes, PortState};
pub use queue_pair::{Ece, GlobalRoute, QueuePair, ReceivePath, SendPolicy};

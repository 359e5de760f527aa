//! Queues that kernels write, and the links that carry what they ask for.
//!
//! Ranks exchange [`Listener`] handles by any means and [`Group::connect`]. In a group they register
//! [`Window`]s and create [`Queues`]. Kernels, or CPU threads through a [`Poster`], write mlx5 work
//! requests to the queues, and one engine for each GPU of the process executes them. [`net`] carries
//! two-sided messages over the same networks.

mod device;
mod endpoint;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod group;
mod memory;
mod mlx5;
pub mod net;
mod queue;
mod rendezvous;
mod settings;
mod shared_file;
mod stream;
pub mod survey;
mod sync;
mod threads;
mod verbs;
mod window;

pub use device::{Device, GpuAccess, devices};
pub use endpoint::{Endpoint, EndpointOptions, OwnedWindow};
pub use error::{Error, Result};
pub use group::{Group, Link, StepDown};
pub use memory::{Buffer, MemoryKind, Space};
pub use mlx5::{CardChoice, RingPlace};
pub use queue::{Layout, Peers, Poster, QueueOptions, Queues, Ticket};
pub use rendezvous::{Handle, Listener, is_forked};
pub use settings::{Assignment, Doorbell, DropIn, LinkChoice, Settings, Variables};
pub use threads::panic_message;
pub use window::{Place, Window};

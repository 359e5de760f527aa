//! The public objects: a group, its windows and its queues. They work the same on every backend.

mod connect;
mod endpoint;
mod group;
mod hosts;
mod map;
mod poster;
mod queues;
mod raw;
mod register;
mod select;
mod teardown;
mod window;

pub use endpoint::{Endpoint, EndpointOptions};
pub use group::Group;
pub use poster::{Poster, Ticket};
pub use queues::Queues;
pub use raw::{RawOptions, RawQueue, RawQueues};
pub use window::{OwnedWindow, Window};

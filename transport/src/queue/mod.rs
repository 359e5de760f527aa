//! Send queues: making them, posting to them, and reading what was posted.

mod create;
mod directory;
mod draft;
mod layout;
mod poster;
mod ring;
mod wqe;

pub use create::{QueueOptions, Queues};
pub(crate) use create::{QueueStates, Rings, Shape, posted};
pub(crate) use directory::{Directory, Tables};
pub(crate) use draft::Draft;
pub use layout::Layout;
pub(crate) use layout::{Description, Way};
pub use poster::{Poster, Ticket};
pub(crate) use ring::Ring;
pub(crate) use wqe::{MAX_INLINE, Operation, Refusal, Request, decode};

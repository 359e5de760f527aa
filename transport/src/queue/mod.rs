//! Send queues: making them, posting to them, and reading what was posted.

mod create;
mod directory;
mod draft;
mod layout;
mod peers;
mod poster;
mod ring;
mod shape;
mod strays;
mod wqe;

pub use create::{QueueOptions, Queues};
pub(crate) use create::{QueueStates, Rings, posted};
pub(crate) use directory::{Directory, Tables};
pub(crate) use draft::Draft;
pub use layout::Layout;
pub(crate) use layout::{Description, Way};
pub use peers::Peers;
pub use poster::{Poster, Ticket};
pub(crate) use ring::{Ring, completion, slot_address};
pub(crate) use shape::Shape;
pub(crate) use strays::Strays;
pub(crate) use wqe::{MAX_INLINE, Operation, Refusal, Request, decode};

//! How ranks find and trust each other.
//!
//! A rank's [`Handle`] holds its addresses and a random secret. Every connection opens with a
//! [`Hello`] that repeats the secret; nothing else is parsed before that. Ranks agree on things
//! through a tree of connections, which also tells them when one of them dies.

mod exit;
mod fork;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handle;
mod journal;
mod listener;
mod neighbour;
mod operator;
mod recall;
mod switchboard;
mod tree;
mod vicinity;

pub(crate) use exit::LastWords;
pub use fork::is_forked;
pub use handle::Handle;
pub(crate) use handle::{Dial, Hello, Purpose, notice_silence};
pub(crate) use listener::Arrival;
pub use listener::Listener;
pub(crate) use recall::{Recaller, heed_recalls};
pub(crate) use switchboard::{Alert, DESCRIPTORS_PER_ROUND, Switchboard};
pub(crate) use tree::CONNECT;
pub(crate) use vicinity::Vicinity;

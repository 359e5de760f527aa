//! Several paths to a peer: see `docs/paths.md`.
//!
//! A *path* leads from one of this host's interfaces to one of a peer's addresses. A connection takes one path
//! at a time, and moves by reconnecting, so its user's resumption keeps every byte in order. The data path
//! knows nothing of this: the control thread watches the paths, and ends a connection that must move.
//!
//! | Module | Job | Depends on TCP |
//! |---|---|---|
//! | `addresses` | What a handle says of its listener's interfaces, and listening on them | Yes |
//! | `pairing` | Which interface leads to which address | No |
//! | `carrier`, `probe` | Finding out whether a path works | `probe` |
//! | `health`, `speed` | Which paths are used, and for how many connections each | No |
//! | `peer` | Moving one peer's connections, and saying so | Yes |
//! | `monitor` | The process's paths, and the tasks that look after them | Yes |

mod addresses;
mod carrier;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzzing;
mod health;
mod monitor;
mod pairing;
mod peer;
mod probe;
mod speed;

pub(super) use addresses::{PathAddresses, listen_on_paths};
pub(crate) use monitor::shared_paths;
pub(super) use monitor::{Monitor, Placement};
pub(super) use pairing::Route;
pub(crate) use peer::describe_slowness;
#[cfg(any(test, fuzzing))]
pub(super) use probe::NoticeReader;

/// The most paths to one peer. A handle has no room for more addresses.
const MAX_PATHS: usize = 4;

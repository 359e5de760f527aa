//! Operations over a byte stream: the `tcp` link, and the others for memory that they cannot reach.
//!
//! A connection has an initiator, which sends operations, and a target, which applies them to its
//! own memory in order and counts them. It acknowledges that count once they are visible, so a
//! completion means that the bytes have landed. Bytes pass through pinned staging blocks, where the
//! engine kernel fills or empties one while the socket works on another.
//!
//! When a TCP connection has been made again, each end goes on at the byte where the other's last
//! one ended. So nothing is applied twice. The bytes are read from their windows again, where they
//! must stay until their operation completes.

mod channel;
mod connection;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod inbox;
mod line;
mod outage;
mod outbox;
mod pipe;
mod rdma_pipe;
mod roles;
mod staging;
mod wire;

pub(crate) use channel::{Channel, Outlet};
pub(crate) use connection::{Connection, Tools};
pub(crate) use frame::Stripes;
pub(crate) use line::{Callee, Line, Note, Watcher};
pub(crate) use staging::Staging;
#[cfg(test)]
pub(crate) use wire::raises_sigpipe;
pub(crate) use wire::{receive_some, send_some};

/// Unit tests and fuzzers have small stripes, blocks and rings, so that short inputs cross their ends.
const IS_MINIATURE: bool = cfg!(any(test, fuzzing));

//! Operations over a byte stream: the `tcp` link, and the others for memory that they cannot reach.
//!
//! A connection has an initiator, which sends operations, and a target, which applies them to its
//! own memory in order and counts them. It acknowledges that count once they are visible, so a
//! completion means that the bytes have landed. Bytes pass through pinned staging blocks, where the
//! engine kernel fills or empties one while the socket works on another.
//!
//! When a connection has been made again, on the same path or another, each end goes on at the byte where the other's last
//! one ended. So nothing is applied twice. The bytes are read from their windows again, where they
//! must stay until their operation completes. The old value that an atomic has fetched cannot be read again, so the
//! target keeps it.

mod byte_stream;
mod connection;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod inbox;
mod legs;
mod operations;
mod outbox;
mod roles;
mod shm;
mod staging;

pub(super) use connection::{Connection, Resources};
pub(super) use frame::Stripes;
pub(super) use legs::Pipe;
pub(super) use operations::{OperationReceiver, OperationSender};
pub(super) use staging::Staging;

/// Unit tests and fuzzers have small stripes, blocks and rings, so that short inputs cross their ends.
const HAS_TEST_SIZES: bool = cfg!(any(test, fuzzing));

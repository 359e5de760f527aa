//! Tagged zero-copy messages, with the rules of NCCL's net table.
//!
//! The receiver sends a clear-to-send (CTS) message for each group of buffers that it posts. The
//! sender matches its messages to the oldest CTS by tag and writes straight into the buffers, one
//! *stripe* on each queue pair, and so on each port of a merged NIC. A stripe ends with an immediate
//! value, whose completion publishes all of it. Nobody polls memory, so neither relaxed ordering nor
//! adaptive routing can show data early.

mod receiver;
mod sender;
mod wire;

pub use receiver::Receiver;
pub use sender::Sender;

use genever_verbs::LocalSpan;

use crate::{Nic, Region, Result};

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// The most receives that may be outstanding on a [`Receiver`], and likewise flushes.
pub const MAX_RECEIVES: usize = 32;
/// The most sends that may be outstanding on a [`Sender`]. Every [`RequestId`] is below this.
pub const MAX_REQUESTS: usize = MAX_RECEIVES * MAX_GROUP;

/// Names a request on its own sender or receiver, until `test` reports it done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub usize);

/// A message to send, or room to receive one.
#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    /// Its first byte.
    pub address: u64,
    /// Its size. Room beyond [`MAX_TRANSFER`](crate::MAX_TRANSFER) is never used.
    pub len: usize,
    /// Pairs a message with a buffer of a group.
    pub tag: i32,
    /// The region that holds it. An empty buffer needs none.
    pub region: Option<&'a Region>,
}

impl Buffer<'_> {
    fn span(&self, nic: &Nic) -> Result<LocalSpan> {
        match self.region {
            _ if self.len == 0 => Ok(LocalSpan::default()),
            Some(region) => region.span_at(nic, self.address, self.len),
            None => Err(nic.bad_request(format!("a buffer of {} bytes has no region", self.len))),
        }
    }

    fn lkey(&self, port: usize) -> u32 {
        self.region.map_or(0, |region| region.lkey(port))
    }

    fn rkey(&self, port: usize) -> u32 {
        self.region.map_or(0, |region| region.rkey(port))
    }
}

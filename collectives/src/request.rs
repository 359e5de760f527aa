//! Everything that a communicator can be asked to do.

use genever_transport::{Error, Result};

use crate::{Call, Collective};

/// One end of a message between two ranks.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Where the bytes start.
    pub address: u64,
    /// Their length, which must be the same at both ends.
    pub bytes: usize,
    /// The other rank, or this one.
    pub peer: usize,
}

impl Transfer {
    /// `bytes` bytes at `address`, for or from `peer`.
    pub fn new(address: u64, bytes: usize, peer: usize) -> Self {
        Self { address, bytes, peer }
    }
}

/// One call of a group: see [`Communicator::enqueue_group`](crate::Communicator::enqueue_group).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Request {
    /// A collective.
    Collective(Call),
    /// An all-reduce whose result only its root gets. The other ranks need no output.
    Reduce(Call),
    /// Sends a message. Those to one peer meet its receives in their order.
    Send(Transfer),
    /// Receives a message.
    Receive(Transfer),
}

impl Request {
    /// The name of each [kind](Request::kind).
    pub const NAMES: [&str; 8] = {
        let [first, second, third, fourth, fifth] = Collective::NAMES;
        [first, second, third, fourth, fifth, "reduce", "send", "receive"]
    };

    /// Its index in [`Request::NAMES`].
    pub fn kind(&self) -> usize {
        match self {
            Self::Collective(call) => call.collective as usize,
            Self::Reduce(_) => 5,
            Self::Send(_) => 6,
            Self::Receive(_) => 7,
        }
    }

    /// The length of the longer buffer.
    pub fn size(&self, ranks: usize) -> u64 {
        match self {
            Self::Collective(call) | Self::Reduce(call) => call.size(ranks),
            Self::Send(transfer) | Self::Receive(transfer) => transfer.bytes as u64,
        }
    }

    /// Returns the message of a send or a receive.
    pub fn transfer(&self) -> Option<&Transfer> {
        if let Self::Send(transfer) | Self::Receive(transfer) = self {
            Some(transfer)
        } else {
            None
        }
    }

    /// Checks what does not depend on the communicator's links.
    pub fn check(&self, rank: usize, ranks: usize) -> Result<()> {
        let fault = match *self {
            Self::Collective(call) => return call.check(rank, ranks),
            Self::Reduce(call) if call.collective != Collective::AllReduce => {
                format!("its call must be an all-reduce, and is {}", call.collective)
            }
            Self::Reduce(call) if call.root == rank => return call.check(rank, ranks),
            Self::Reduce(call) => return Call { output: call.input, ..call }.check(rank, ranks),
            Self::Send(it) | Self::Receive(it) if it.peer >= ranks => {
                format!("peer {} is not one of {ranks} ranks", it.peer)
            }
            Self::Send(it) | Self::Receive(it) if it.bytes > 0 && it.address == 0 => {
                "the buffer is a null pointer".to_owned()
            }
            Self::Send(_) | Self::Receive(_) => return Ok(()),
        };
        Err(Error::Usage(format!("{}: {fault}", Self::NAMES[self.kind()])))
    }
}

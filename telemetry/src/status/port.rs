//! The status of packet ports.

use serde::{Deserialize, Serialize};

/// One queue of a packet port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PortQueue {
    /// The port's id, which is unique in the process.
    pub id: u32,
    /// The UDP address that the port has bound, or the interface of a port of frames.
    pub port: String,
    /// The queue's number within the port.
    pub queue: u32,
    /// Its counts.
    #[serde(flatten)]
    pub counts: PacketCounts,
    /// The last error that its socket has reported, or empty.
    pub last_error: String,
}

/// What a queue has done, or all queues of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PacketCounts {
    /// Packets that have been put into the receive ring.
    pub received: u64,
    /// Their bytes in the ring.
    pub received_bytes: u64,
    /// Those of `received` that were longer than a slot, and are flagged.
    pub truncated: u64,
    /// Those of `received` whose slots are free again.
    pub released: u64,
    /// Packets that found the receive ring full.
    pub dropped_ring: u64,
    /// Packets that Linux dropped at the socket, mostly because its buffer was full.
    pub dropped_socket: u64,
    /// Packets that have been handed to Linux.
    pub sent: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Packets that Linux refused to send.
    pub send_errors: u64,
}

impl PacketCounts {
    /// The packets that were dropped for either reason.
    pub fn dropped(&self) -> u64 {
        self.dropped_ring.saturating_add(self.dropped_socket)
    }
}

impl std::iter::Sum for PacketCounts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            received: sum.received + it.received,
            received_bytes: sum.received_bytes + it.received_bytes,
            truncated: sum.truncated + it.truncated,
            released: sum.released + it.released,
            dropped_ring: sum.dropped_ring + it.dropped_ring,
            dropped_socket: sum.dropped_socket + it.dropped_socket,
            sent: sum.sent + it.sent,
            sent_bytes: sum.sent_bytes + it.sent_bytes,
            send_errors: sum.send_errors + it.send_errors,
        })
    }
}

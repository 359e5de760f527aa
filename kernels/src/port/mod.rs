//! The host's side of `include/genever/port.cuh`, through which kernels receive and send packets.
//!
//! Each queue has a receive ring and a send ring. Their counters run freely, and are masked to pick a slot.
//!
//! | Word | Lies in | Written by | Says |
//! |---|---|---|---|
//! | [`Rings::published`] | GPU memory | The CPU, after the slots | So many packets have arrived |
//! | [`Rings::claimed`] | GPU memory | Kernels, by compare-and-swap | So many have been taken |
//! | [`Rings::releases`] | Pinned memory | Kernels, at a batch's first slot | Where that batch ends |
//! | [`Rings::reserved`] | GPU memory | Kernels, by adding | So many send slots have been taken |
//! | [`Header::sequence`] | Pinned memory | Kernels, after the slot | The send slot's number, plus 1 |
//! | [`Rings::sent`] | Pinned memory | The CPU | So many send slots are free again |

pub mod traffic;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a kernel receives by value: `genever_port_device`.
#[repr(C)]
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
pub struct Handle {
    /// Points to the [`Rings`] of each queue.
    pub rings: u64,
    /// Points to a pinned word that is 0 until an operation fails. Any other value ends all waits.
    pub status: u64,
    /// How long a send may wait for a slot.
    pub timeout_ns: u64,
    /// The number of queues.
    pub queues: u32,
    /// The slots of each receive ring, a power of two.
    pub slots: u32,
    /// The slots of each send ring, a power of two or 0.
    pub send_slots: u32,
    /// The most bytes of a packet.
    pub max_bytes: u32,
    /// The distance between slots.
    pub stride: u32,
    /// Zero.
    pub unused: u32,
}

/// Where a packet comes from, or goes to: `PortAddress`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Address {
    /// An IPv6 address, an IPv4 address that is mapped to one, or an Ethernet address and zeros.
    pub bytes: [u8; 16],
    /// The index of the interface, for a link-local IPv6 address.
    pub scope: u32,
    /// The UDP port.
    pub port: u32,
}

/// The start of a slot, which the packet's bytes follow: `PortPacket`.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Header {
    /// In a send slot, the word that publishes it.
    pub sequence: u64,
    /// When Linux received the packet, by `CLOCK_REALTIME`.
    pub arrival_ns: u64,
    /// The bytes in the slot.
    pub length: u32,
    /// The bytes that arrived.
    pub full_length: u32,
    /// The source of a received packet, or the destination of one that is sent.
    pub peer: Address,
    /// Zero.
    pub unused: [u64; 2],
}

/// One queue's words in GPU memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
pub struct Rings {
    /// The packets that have been put into the receive ring.
    pub published: u64,
    /// Keeps the copy engines' word on a cache line of its own.
    pub unused0: [u64; 15],
    /// Points to the receive ring.
    pub receive_slots: u64,
    /// Points to the send ring.
    pub send_slots: u64,
    /// Points to a word for each receive slot. The one of a released batch's first slot holds the batch's end.
    pub releases: u64,
    /// Points to the count of packets that have left the send ring.
    pub sent: u64,
    /// The packets that kernels have taken.
    pub claimed: u64,
    /// The send slots that kernels have taken.
    pub reserved: u64,
    /// A recent value of the word at `sent`.
    pub sent_seen: u64,
    /// When a kernel last read the status word.
    pub checked_ns: u64,
    /// 1 once a kernel has found the status word set.
    pub ended: u64,
    /// Zero.
    pub unused1: [u64; 7],
}

const _: () = assert!(size_of::<Handle>() == 48 && size_of::<Header>() == 64);
const _: () = assert!(size_of::<Rings>() == 256);

/// Why an operation on a port failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Failure {
    #[error("there is no queue {0}")]
    NoSuchQueue(u64),
    #[error("a packet of {0} bytes cannot be sent, since it is longer than max_bytes")]
    TooLong(u64),
    #[error("queue {0} cannot send, since the port was opened with send_slots 0")]
    CannotSend(u64),
    #[error("the send ring of queue {0} did not move in time")]
    SendTimedOut(u64),
}

impl Failure {
    /// Reads a status word. An abort is no failure, since it is how a resident kernel is stopped.
    pub fn of_status(status: u64) -> Option<Self> {
        let subject = status >> 8;
        Some(match status & 0xff {
            1 => Self::NoSuchQueue(subject),
            2 => Self::TooLong(subject),
            3 => Self::CannotSend(subject),
            4 => Self::SendTimedOut(subject),
            _ => return None,
        })
    }
}

//! What a port is opened with.

use std::net::SocketAddr;
use std::time::Duration;

use crate::{Error, Result};

const MAX_QUEUES: u32 = 64;
const MAX_SLOTS: u32 = 1 << 22;
const MAX_PACKET_BYTES: u32 = 65_535;
/// Linux doubles the size of a socket's buffer, and keeps it in an `int`.
const MAX_SOCKET_BYTES: usize = (1 << 30) - 1;

/// What a [`Port`](crate::Port) binds, and the sizes of its rings. Start from [`PortOptions::udp`] or
/// [`PortOptions::frames`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortOptions {
    /// The UDP address to bind. A multicast group is joined, and port 0 takes a free one. `None` opens a port
    /// of whole frames.
    pub address: Option<SocketAddr>,
    /// The only interface to use. A port of frames needs one.
    pub interface: Option<String>,
    /// Which frames to take: what `tcpdump -ddd EXPRESSION` prints. `None` takes all.
    pub filter: Option<String>,
    /// The socket's buffer, for each queue.
    pub socket_bytes: usize,
    /// Each queue has a CPU thread, and Linux hashes each flow to one.
    pub queues: u32,
    /// The packets in a receive ring, a power of two.
    pub slots: u32,
    /// The packets in a send ring, a power of two. With 0 the port cannot send.
    pub send_slots: u32,
    /// A longer packet is truncated and flagged.
    pub max_bytes: u32,
    /// Whether Linux may hand over many datagrams at once (`UDP_GRO`). That is faster, but Linux counts their
    /// loss at a full socket as one drop.
    pub gro: bool,
    /// Whether a port of frames also takes those for other Ethernet addresses.
    pub promiscuous: bool,
    /// How long a send may wait for a slot.
    pub send_timeout: Duration,
}

impl Default for PortOptions {
    /// Names neither an address nor an interface.
    fn default() -> Self {
        Self {
            address: None,
            interface: None,
            filter: None,
            socket_bytes: 4 << 20,
            queues: 1,
            slots: 4096,
            send_slots: 0,
            max_bytes: 2048,
            gro: false,
            promiscuous: false,
            send_timeout: Duration::from_secs(30),
        }
    }
}

impl PortOptions {
    /// UDP datagrams to `address`, which needs no privilege.
    pub fn udp(address: SocketAddr) -> Self {
        Self { address: Some(address), ..Self::default() }
    }

    /// The frames that arrive on `interface`, which needs `CAP_NET_RAW`.
    pub fn frames(interface: &str) -> Self {
        Self { interface: Some(interface.to_owned()), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { address, socket_bytes, queues, slots, send_slots, max_bytes, .. } = *self;
        let is_ring = |slots: u32| slots.is_power_of_two() && slots <= MAX_SLOTS;
        let problem = if address.is_none() && self.interface.is_none() {
            "a port needs a UDP address, or an interface for whole frames".to_owned()
        } else if !(1..=MAX_QUEUES).contains(&queues) {
            format!("queues is {queues}, and must be from 1 to {MAX_QUEUES}")
        } else if !is_ring(slots) {
            format!("slots is {slots}, and must be a power of two up to {MAX_SLOTS}")
        } else if send_slots != 0 && !is_ring(send_slots) {
            format!("send_slots is {send_slots}, and must be 0 or a power of two up to {MAX_SLOTS}")
        } else if !(1..=MAX_PACKET_BYTES).contains(&max_bytes) {
            format!("max_bytes is {max_bytes}, and must be from 1 to {MAX_PACKET_BYTES}")
        } else if !(1..=MAX_SOCKET_BYTES).contains(&socket_bytes) {
            format!("socket_bytes is {socket_bytes}, and must be from 1 to {MAX_SOCKET_BYTES}")
        } else if address.is_some() && (self.filter.is_some() || self.promiscuous) {
            "filter and promiscuous are for a port of frames, which has no UDP address".to_owned()
        } else if address.is_none() && self.gro {
            "gro is for a port with a UDP address".to_owned()
        } else if address.is_some_and(|it| it.ip().is_multicast()) && queues > 1 {
            "a multicast port has one queue, since Linux would give each queue every datagram"
                .to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Usage(problem))
    }
}

//! What Linux has counted of a TCP connection.

use std::os::fd::{AsFd, AsRawFd};

/// The counts stay readable after the connection has failed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TcpInfo {
    /// The bytes that the peer's host has acknowledged.
    pub acknowledged: u64,
    pub received: u64,
    /// The bytes that have been sent and not acknowledged. Those that this host has dropped stay in the count.
    pub in_flight: u64,
    /// Whether more packets are in flight than a delayed acknowledgement explains.
    pub is_busy: bool,
    /// Whether nothing is in flight, and the peer has no room for a full packet.
    pub waits_for_reader: bool,
    /// The payload of a full packet.
    pub segment: u64,
    /// The MTU that Linux assumes of the path.
    pub mtu: u32,
}

impl TcpInfo {
    /// Counts that the kernel does not keep are 0.
    pub fn read(socket: impl AsFd) -> Self {
        let descriptor = socket.as_fd().as_raw_fd();
        // SAFETY: any bytes make a `tcp_info`, and the call writes at most the stated size.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (room, mut size) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, room, &mut size);
            info
        };
        let sent = info.tcpi_bytes_sent.saturating_sub(info.tcpi_bytes_retrans);
        let in_flight = sent.saturating_sub(info.tcpi_bytes_acked);
        let segment = u64::from(info.tcpi_snd_mss);
        Self {
            acknowledged: info.tcpi_bytes_acked,
            received: info.tcpi_bytes_received,
            in_flight,
            is_busy: info.tcpi_unacked > 2 && in_flight > 2 * segment,
            waits_for_reader: info.tcpi_unacked == 0 && info.tcpi_snd_wnd <= info.tcpi_snd_mss,
            segment,
            mtu: info.tcpi_pmtu,
        }
    }
}

//! Counting a queue pair's packets, so that its peer's sequence number tells which requests have taken effect.
//!
//! A write, a send or a read takes one packet sequence number (PSN) for each MTU of its length, and at least one.
//! An atomic takes one. A responder executes packets in that order, and knows which PSN it expects next.

/// A PSN has 24 bits.
const PSN_MASK: u64 = (1 << 24) - 1;

/// While this many packets are incomplete, no operation starts. The longest has as many again at the smallest MTU,
/// so a PSN never stands for two of them.
pub(crate) const MAX_INCOMPLETE: u64 = 1 << 22;
const _: () = assert!(MAX_INCOMPLETE + (crate::MAX_TRANSFER as u64 / 256 + 1) <= PSN_MASK);

/// The packets of the requests that a queue pair has been given.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Packets {
    /// The number of the next packet. It never wraps, and its low 24 bits are the PSN.
    pub next: u64,
    log_mtu: u32,
}

impl Packets {
    pub fn new(first_psn: u32, mtu: u32) -> Self {
        Self { next: first_psn.into(), log_mtu: mtu.ilog2() }
    }

    /// Counts a request of `len` bytes.
    pub fn add(&mut self, len: u32) {
        self.next += u64::from(len.saturating_sub(1) >> self.log_mtu) + 1;
    }

    /// Returns the number of the packet with this PSN, if it is one from `oldest` up to the next.
    pub fn find(&self, oldest: u64, psn: u32) -> Option<u64> {
        let number = oldest + (u64::from(psn).wrapping_sub(oldest) & PSN_MASK);
        (number <= self.next).then_some(number)
    }

    /// Returns the payload of `count` full packets.
    pub fn bytes(&self, count: u64) -> u64 {
        count << self.log_mtu
    }
}

/// Returns the PSN of the packet with this number.
pub(crate) fn psn(number: u64) -> u32 {
    (number & PSN_MASK) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_takes_a_packet_for_each_mtu_and_at_least_one() {
        let count = |len| {
            let mut packets = Packets::new(0, 1024);
            packets.add(len);
            packets.next
        };
        assert_eq!([0, 1, 8, 1024, 1025, 4096].map(count), [1, 1, 1, 1, 2, 4]);
    }

    #[test]
    fn a_psn_is_found_across_the_wrap_and_only_among_incomplete_packets() {
        let mut packets = Packets::new(0xff_fffe, 4096);
        packets.add(4 * 4096);
        let find = |psn| packets.find(0xff_ffff, psn);
        assert_eq!([0xff_ffff, 0, 2].map(find), [0xff_ffff, 0x100_0000, 0x100_0002].map(Some));
        assert_eq!([0xff_fffe, 3].map(find), [None, None]);
    }
}

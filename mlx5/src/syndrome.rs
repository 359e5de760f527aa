//! Why an HCA failed a work request.

/// The two syndromes of an error completion. It prints with its meaning and what to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome {
    /// `MLX5_CQE_SYNDROME_*`.
    pub code: u8,
    /// The vendor syndrome, which only the HCA's vendor can interpret.
    pub vendor: u8,
}

impl Syndrome {
    /// Whether the work request itself was wrong, as opposed to the network or the peer.
    pub fn is_misuse(self) -> bool {
        matches!(self.code, 0x01 | 0x02 | 0x04 | 0x12 | 0x13)
    }

    /// Whether the request was flushed, because its queue pair had already failed.
    pub fn is_flushed(self) -> bool {
        self.code == 0x05
    }
}

impl std::fmt::Display for Syndrome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let meaning = match self.code {
            0x01 => "local length error: the request is too long",
            0x02 => "local operation error: the request is malformed",
            0x04 => "local protection error: its local key or range is in no window",
            0x05 => "flushed: the queue pair had already failed",
            0x10 => "bad response: the peer's card answered out of turn",
            0x11 => "local access error",
            0x12 => "remote invalid request: such as an add that is not aligned to 8 bytes",
            0x13 => "remote access error: its remote key or range is in no window of the peer",
            0x14 => "remote operation error: the peer's card could not reach its memory",
            0x15 => {
                "retries exceeded: the peer has gone or its link is down; on a congested fabric \
                 raise NCCL_IB_TIMEOUT"
            }
            0x16 => "the peer was not ready to receive",
            0x22 => "the peer aborted the operation",
            _ => "an unknown error",
        };
        write!(
            formatter,
            "{meaning} (syndrome {:#04x}, vendor syndrome {:#04x})",
            self.code, self.vendor
        )
    }
}

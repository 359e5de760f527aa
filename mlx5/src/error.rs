//! Every failure, with what to try.

use genever_verbs as verbs;

/// The result of a call to the HCA.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. `nic` names a device and a port, or both ends of a path.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// The library is absent, or too old.
    #[error("libmlx5 cannot be used: {0} (install rdma-core's providers)")]
    Library(String),

    /// The NIC is of another kind.
    #[error("{nic} is not a ConnectX")]
    OtherNic { nic: String },

    /// The HCA lacks something that is needed.
    #[error("{nic}: {problem}")]
    Unsupported { nic: String, problem: String },

    /// The library or Linux refused a call.
    #[error("{nic}: {action}: {cause} ({advice})")]
    Driver { nic: String, action: &'static str, cause: verbs::Error, advice: &'static str },

    /// The firmware refused a command.
    #[error(
        "{nic}: the firmware refused {command}: {} (status {status:#x}, syndrome {syndrome:#x})",
        meaning(*status)
    )]
    Refused { nic: String, command: &'static str, status: u8, syndrome: u32 },

    /// A port, a route or a limit is at fault.
    #[error(transparent)]
    Rdma(#[from] genever_rdma::Error),
}

/// `MLX5_CMD_STAT_*`.
fn meaning(status: u8) -> &'static str {
    match status {
        0x01 => "an internal error",
        0x02 => "it does not know or allow the operation",
        0x03 => "a bad parameter",
        0x04 => "the card is in a bad state",
        0x05 => "a resource that does not exist or belongs to another user",
        0x06 => "a resource is busy",
        0x08 => "a limit is exceeded",
        0x09 => "a resource is in the wrong state",
        0x0a => "a bad index",
        0x0f => "it has no resources left; ask for fewer contexts",
        0x10 => "the queue pair is in the wrong state",
        0x50 => "a bad input length",
        0x51 => "a bad output length",
        _ => "an unknown status",
    }
}

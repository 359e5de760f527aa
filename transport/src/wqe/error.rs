//! Why a WQE is not executed.

use genever_gin_abi::mlx5::syndrome;
use genever_kernels::engine::SINK_KEY;

use super::Place;

/// Which rank's memory an operand names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Local,
    Remote,
}

impl std::fmt::Display for Side {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(if *self == Self::Local { "local" } else { "remote" })
    }
}

/// Why the bytes that a key and an offset name cannot be accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum AccessError {
    #[error("no window of this communicator has that key")]
    Key,
    #[error("that overruns a window of {0} bytes")]
    Range(u64),
    #[error("that is not aligned to 8 bytes")]
    Alignment,
    #[error("that is not aligned to 4 bytes")]
    NarrowAlignment,
    #[error("that address lies before the window, which starts at {0:#x}")]
    BeforeOrigin(u64),
}

impl AccessError {
    /// Checks that an atomic of `bytes`, which are 4 or 8, may work at `address`.
    #[inline(always)]
    pub fn check_alignment(address: u64, bytes: u64) -> Result<(), Self> {
        match bytes {
            4 if !address.is_multiple_of(4) => Err(Self::NarrowAlignment),
            8 if !address.is_multiple_of(8) => Err(Self::Alignment),
            _ => Ok(()),
        }
    }
}

/// Why the engine fails a queue at a WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum WqeError {
    #[error(
        "the slot holds WQE {index} of queue {number:#x}: the ring was overrun, or rung before it was written"
    )]
    Stale { index: u16, number: u32 },
    #[error("opcode {0:#04x} is not one that GIN uses")]
    Opcode(u8),
    #[error(
        "opcode {opcode:#04x} has {segments} segments and modifier {modifier}, not {expected} and 0"
    )]
    Segments { opcode: u8, segments: u32, modifier: u8, expected: u32 },
    #[error(
        "masked atomic {opcode:#04x} has modifier {modifier}, not 8 (for 4 bytes) or 9 (for 8 bytes)"
    )]
    Width { opcode: u8, modifier: u8 },
    #[error(
        "masked atomic {opcode:#04x} with modifier {modifier} has {segments} segments, not {expected}"
    )]
    MaskedSegments { opcode: u8, modifier: u8, segments: u32, expected: u32 },
    #[error(
        "opcode {opcode:#04x} has {slots} slots, but this queue has a completion for each slot, and so takes WQEs of one"
    )]
    TooManySlots { opcode: u8, slots: u32 },
    #[error("an atomic of {width} bytes has a result of {length} bytes")]
    ResultLength { length: u32, width: u32 },
    #[error("length {length} is not between 1 and {most}")]
    Length { length: u32, most: u64 },
    #[error(
        "the result goes to {length} bytes at offset {} of key {:#x}, but the sink (key {SINK_KEY:#x}) is one word at offset 0",
        place.offset,
        place.key
    )]
    NotSink { length: u32, place: Place },
    #[error("{name} of {length} bytes at offset {} of {side} key {:#x}: {cause}", place.offset, place.key)]
    Access { name: &'static str, length: u32, side: Side, place: Place, cause: AccessError },
    #[error("WAIT names queue {0:#x}, of which this is not the companion")]
    NotCompanion(u32),
    #[error("queue {0:#x}, which it waits for, has failed")]
    AwaitedFailed(u32),
}

/// The result of decoding or checking a WQE. Were the error not boxed, its fields would overlap those of the
/// operation, which then passes through memory in pieces. That costs the dispatcher a tenth of its speed.
pub(crate) type WqeResult<T> = Result<T, Box<WqeError>>;

impl WqeError {
    #[cold]
    pub fn boxed(self) -> Box<Self> {
        Box::new(self)
    }

    /// Returns the syndrome that a ConnectX would put in the error completion.
    pub fn syndrome(&self) -> u8 {
        match self {
            Self::Stale { .. }
            | Self::Opcode(_)
            | Self::Segments { .. }
            | Self::Width { .. }
            | Self::MaskedSegments { .. }
            | Self::TooManySlots { .. }
            | Self::NotCompanion(_) => syndrome::LOCAL_OPERATION,
            Self::Length { .. } | Self::ResultLength { .. } => syndrome::LOCAL_LENGTH,
            Self::NotSink { .. } | Self::Access { side: Side::Local, .. } => {
                syndrome::LOCAL_PROTECTION
            }
            Self::Access {
                cause: AccessError::Alignment | AccessError::NarrowAlignment, ..
            } => syndrome::REMOTE_INVALID_REQUEST,
            Self::Access { side: Side::Remote, .. } => syndrome::REMOTE_ACCESS,
            Self::AwaitedFailed(_) => syndrome::FLUSHED,
        }
    }
}

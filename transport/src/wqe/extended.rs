//! Decoding the WQEs that NCCL's device code does not write: atomics other than an add without a result, and
//! the NOPs, DUMPs and long inline puts of NVSHMEM. Some of them go on in the next slots of the ring.

use arrayvec::ArrayVec;
use genever_gin_abi::mlx5::{
    ControlSegment, DataSegment, INLINE, MASKED_4_BYTES, MASKED_8_BYTES, RemoteSegment,
    SEGMENT_BYTES, SLOT_BYTES, opcode,
};
use genever_kernels::engine::SINK_KEY;
use zerocopy::transmute;

use super::decode::{sink, within};
use super::{Atomic, MAX_INLINE, Place, Width, WqeError, WqeResult};

/// The longest inline put of a raw queue. NVSHMEM combines 8 bytes from each thread of a warp.
pub(crate) const MAX_LONG_INLINE: usize = 256;
/// Where an inline put's bytes start.
const INLINE_START: usize = SLOT_BYTES - MAX_INLINE;
const MAX_SLOTS: usize = (INLINE_START + MAX_LONG_INLINE).div_ceil(SLOT_BYTES);

type Slot = [u8; SLOT_BYTES];

/// What a queue takes beyond the WQEs that every queue takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    /// Whether a WQE may have more than one slot.
    pub has_long_wqes: bool,
    /// On a raw queue: the place that stands for the sink. Only such a queue has long inline puts.
    pub raw_sink: Option<Place>,
}

/// A well-formed WQE. Its keys and ranges are not checked yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "the data path does not allocate")]
pub(crate) enum Extended {
    Nothing,
    /// A DUMP, which only completes if this rank has these bytes.
    Dump {
        local: Place,
        length: u32,
    },
    Atomic {
        atomic: Atomic,
        remote: Place,
        result: Option<Place>,
    },
    PutInline {
        bytes: ArrayVec<u8, MAX_LONG_INLINE>,
        remote: Place,
    },
}

/// Decodes a WQE whose `first` slot [`decode`](super::decode) has found to be extended, and returns it with the
/// number of its slots. `later` copies the slot that is so many places after the first. If that has not been
/// posted yet, it and this function return `None`.
pub(crate) fn decode_extended(
    first: &Slot,
    dialect: Dialect,
    later: impl Fn(u32) -> Option<Slot>,
) -> WqeResult<Option<(Extended, u32)>> {
    let [control, remote, data, _]: [[u8; SEGMENT_BYTES]; 4] = transmute!(*first);
    let (control, remote, data): (ControlSegment, RemoteSegment, DataSegment) =
        (transmute!(control), transmute!(remote), transmute!(data));
    let remote = Place { key: remote.key.get(), offset: remote.address.get() };
    let inline = data.length.get() & !INLINE;
    let segments = count_segments(&control, inline, dialect)?;
    let slots = (segments * SEGMENT_BYTES).div_ceil(SLOT_BYTES) as u32;
    if slots > 1 && !dialect.has_long_wqes {
        return Err(WqeError::TooManySlots { opcode: control.opcode, slots }.boxed());
    }
    let mut wqe = [*first; MAX_SLOTS];
    for at in 1..slots {
        let Some(slot) = later(at) else { return Ok(None) };
        wqe[at as usize] = slot;
    }
    let wqe = wqe.as_flattened();
    let last: DataSegment = transmute!(wqe.as_chunks::<SEGMENT_BYTES>().0[segments - 1]);
    let request = match control.opcode {
        opcode::NOP => Extended::Nothing,
        opcode::DUMP => {
            let length = within(last.length.get(), 8)?;
            target(last, 1, dialect)?
                .map_or(Extended::Nothing, |local| Extended::Dump { local, length })
        }
        opcode::RDMA_WRITE => {
            let bytes = wqe[INLINE_START..][..inline as usize].iter().copied().collect();
            Extended::PutInline { bytes, remote }
        }
        _ => {
            let atomic = read_atomic(&control, &wqe[2 * SEGMENT_BYTES..]);
            let (result, length) = (target(last, atomic.bytes(), dialect)?, last.length.get());
            if result.is_some() && length != atomic.bytes() {
                return Err(WqeError::ResultLength { length, width: atomic.bytes() }.boxed());
            }
            Extended::Atomic { atomic, remote, result }
        }
    };
    Ok(Some((request, slots)))
}

/// Checks the modifier and the number of segments, and returns that number.
fn count_segments(control: &ControlSegment, inline: u32, dialect: Dialect) -> WqeResult<usize> {
    let ControlSegment { opcode, modifier, .. } = *control;
    let segments = control.queue_and_segments.get() & 0xff;
    let is_masked = matches!(opcode, opcode::ATOMIC_MASKED_CS | opcode::ATOMIC_MASKED_FA);
    if is_masked && !matches!(modifier, MASKED_4_BYTES | MASKED_8_BYTES) {
        return Err(WqeError::Width { opcode, modifier }.boxed());
    }
    let expected = match opcode {
        opcode::NOP | opcode::DUMP => 2,
        opcode::RDMA_WRITE => {
            let most = if dialect.raw_sink.is_some() { MAX_LONG_INLINE } else { MAX_INLINE };
            2 + (4 + within(inline, most as u64)?).div_ceil(SEGMENT_BYTES as u32)
        }
        opcode::ATOMIC_MASKED_CS if modifier == MASKED_8_BYTES => 5,
        _ => 4,
    };
    if is_masked && segments != expected {
        return Err(WqeError::MaskedSegments { opcode, modifier, segments, expected }.boxed());
    } else if !is_masked && (segments != expected || modifier != 0) {
        return Err(WqeError::Segments { opcode, segments, modifier, expected }.boxed());
    }
    Ok(segments as usize)
}

/// Reads the big-endian operands, which have the word's width and follow one another.
fn read_atomic(control: &ControlSegment, operands: &[u8]) -> Atomic {
    let (width, bytes) =
        if control.modifier == MASKED_4_BYTES { (Width::U32, 4) } else { (Width::U64, 8) };
    let operand = |index: usize| {
        operands[index * bytes..][..bytes].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    };
    match control.opcode {
        opcode::ATOMIC_FA => Atomic::add(width, operand(0)),
        opcode::ATOMIC_CS => Atomic::compare_swap(width, operand(1), operand(0)),
        opcode::ATOMIC_MASKED_FA => Atomic::masked_add(width, operand(0), operand(1)),
        _ => Atomic::masked_compare_swap(width, (operand(1), operand(3)), (operand(0), operand(2))),
    }
}

/// Returns the place that a data segment names, or `None` for the sink, of which it must name `least` bytes.
fn target(data: DataSegment, least: u32, dialect: Dialect) -> WqeResult<Option<Place>> {
    let place = Place { key: data.key.get(), offset: data.address.get() };
    if place.key == SINK_KEY {
        return sink(data, least).map(|()| None);
    }
    let is_sink = dialect.raw_sink == Some(place) && (least..=8).contains(&data.length.get());
    Ok((!is_sink).then_some(place))
}

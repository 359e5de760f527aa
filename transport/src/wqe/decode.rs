//! Decoding work requests. A WQE is untrusted input: this is where its bytes become a value.

use genever_gin_abi::mlx5::{
    AtomicSegment, ControlSegment, DataSegment, INLINE, MAX_TRANSFER, RemoteSegment, SEGMENT_BYTES,
    SLOT_BYTES, WaitSegment, opcode,
};
use genever_kernels::engine::SINK_KEY;
use zerocopy::transmute;

use super::{AtomicOperation, Place, WqeError, WqeResult};

/// The longest inline put: what fits in a slot after the control segment, the remote segment and the length.
pub(crate) const MAX_INLINE: usize = SLOT_BYTES - 2 * SEGMENT_BYTES - 4;

/// An access to a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Put {
        local: Place,
        remote: Place,
        length: u32,
    },
    PutInline {
        bytes: [u8; MAX_INLINE],
        remote: Place,
        length: u32,
    },
    Get {
        local: Place,
        remote: Place,
        length: u32,
    },
    /// A 64-bit add whose result is discarded.
    Add {
        remote: Place,
        addend: u64,
    },
    /// Any other atomic.
    Atomic(AtomicOperation),
}

// With its stripes, an operation fills one cache line of a stream's ring.
const _: () = assert!(size_of::<Operation>() == 56);

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Put { .. } => "put",
            Self::PutInline { .. } => "inline put",
            Self::Get { .. } => "get",
            Self::Add { .. } => "add",
            Self::Atomic(_) => "atomic",
        }
    }

    /// How many bytes of the peer's memory it touches.
    #[inline(always)]
    pub fn length(&self) -> u64 {
        match *self {
            Self::Put { length, .. }
            | Self::PutInline { length, .. }
            | Self::Get { length, .. } => length.into(),
            Self::Add { .. } => 8,
            Self::Atomic(operation) => operation.atomic().bytes().into(),
        }
    }

    #[inline(always)]
    pub fn is_atomic(&self) -> bool {
        matches!(self, Self::Add { .. } | Self::Atomic(_))
    }

    #[inline(always)]
    pub fn local(&self) -> Option<Place> {
        match *self {
            Self::Put { local, .. } | Self::Get { local, .. } => Some(local),
            Self::PutInline { .. } | Self::Add { .. } => None,
            Self::Atomic(operation) => operation.result(),
        }
    }

    /// Returns the operation with the peer's own key. It is built field by field, because reading a whole
    /// operation just after a store into it stalls the CPU.
    #[inline(always)]
    pub fn with_remote_key(self, key: u32) -> Self {
        let at = |remote| Place { key, ..remote };
        match self {
            Self::Put { local, remote, length } => Self::Put { local, remote: at(remote), length },
            Self::PutInline { bytes, remote, length } => {
                Self::PutInline { bytes, remote: at(remote), length }
            }
            Self::Get { local, remote, length } => Self::Get { local, remote: at(remote), length },
            Self::Add { remote, addend } => Self::Add { remote: at(remote), addend },
            Self::Atomic(operation) => Self::Atomic(operation.with_remote_key(key)),
        }
    }

    /// Returns `length` bytes of a put or a get, from byte `start` on. Other operations cannot be cut.
    pub fn piece(self, start: u32, length: u32) -> Self {
        let cut = |place: Place| place.after(start.into());
        match self {
            Self::Put { local, remote, .. } => {
                Self::Put { local: cut(local), remote: cut(remote), length }
            }
            Self::Get { local, remote, .. } => {
                Self::Get { local: cut(local), remote: cut(remote), length }
            }
            Self::PutInline { .. } | Self::Add { .. } | Self::Atomic(_) => self,
        }
    }

    #[inline(always)]
    pub fn remote(self) -> Place {
        match self {
            Self::Put { remote, .. }
            | Self::PutInline { remote, .. }
            | Self::Get { remote, .. }
            | Self::Add { remote, .. } => remote,
            Self::Atomic(operation) => operation.remote(),
        }
    }
}

/// A well-formed WQE. Its keys and ranges are not checked yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// A NOP or a DUMP, which only completes. A DUMP has nothing to flush, since a completed get is visible.
    Nothing,
    /// Holds the queue until queue `number` has completed the WQE with these low 32 index bits.
    Wait {
        number: u32,
        index: u32,
    },
    Operation(Operation),
    /// The slot starts a WQE that is left to [`decode_extended`](super::decode_extended), and may be malformed.
    Extended,
}

/// Decodes a copy of the slot that should hold WQE `index` of queue `number`.
#[inline(always)]
pub(crate) fn decode(slot: &[u8; SLOT_BYTES], number: u32, index: u64) -> WqeResult<Request> {
    let [control, first, second, third]: [[u8; SEGMENT_BYTES]; 4] = transmute!(*slot);
    let control: ControlSegment = transmute!(control);
    let (its_number, segments) =
        (control.queue_and_segments.get() >> 8, control.queue_and_segments.get() & 0xff);
    if control.index.get() != index as u16 || its_number != number {
        return Err(WqeError::Stale { index: control.index.get(), number: its_number }.boxed());
    }
    let remote: RemoteSegment = transmute!(first);
    let remote = Place { key: remote.key.get(), offset: remote.address.get() };
    let data: DataSegment = transmute!(second);
    let (local, length) =
        (Place { key: data.key.get(), offset: data.address.get() }, data.length.get());

    let (request, expected_segments) = match control.opcode {
        opcode::NOP if segments == 2 => return Ok(Request::Extended),
        opcode::NOP => (Request::Nothing, 1),
        opcode::DUMP if !has_sink_key(first) => return Ok(Request::Extended),
        opcode::DUMP => (sink(transmute!(first), 1).map(|()| Request::Nothing)?, 2),
        opcode::WAIT => {
            let wait: WaitSegment = transmute!(first);
            (Request::Wait { number: wait.queue.get(), index: wait.index.get() }, 2)
        }
        opcode::RDMA_WRITE if length & INLINE != 0 => {
            if length & !INLINE > MAX_INLINE as u32 {
                return Ok(Request::Extended);
            }
            let length = within(length & !INLINE, MAX_INLINE as u64)?;
            let bytes = std::array::from_fn(|at| slot[SLOT_BYTES - MAX_INLINE + at]);
            let segments = 2 + (4 + length).div_ceil(SEGMENT_BYTES as u32);
            (Request::Operation(Operation::PutInline { bytes, remote, length }), segments)
        }
        opcode::RDMA_WRITE => (
            Request::Operation(Operation::Put {
                local,
                remote,
                length: within(length, MAX_TRANSFER)?,
            }),
            3,
        ),
        opcode::RDMA_READ => (
            Request::Operation(Operation::Get {
                local,
                remote,
                length: within(length, MAX_TRANSFER)?,
            }),
            3,
        ),
        opcode::ATOMIC_FA if has_sink_key(third) => {
            sink(transmute!(third), 8)?;
            let atomic: AtomicSegment = transmute!(second);
            (Request::Operation(Operation::Add { remote, addend: atomic.addend.get() }), 4)
        }
        opcode::ATOMIC_FA
        | opcode::ATOMIC_CS
        | opcode::ATOMIC_MASKED_FA
        | opcode::ATOMIC_MASKED_CS => return Ok(Request::Extended),
        unknown => return Err(WqeError::Opcode(unknown).boxed()),
    };
    if segments != expected_segments || control.modifier != 0 {
        let (opcode, modifier) = (control.opcode, control.modifier);
        return Err(
            WqeError::Segments { opcode, segments, modifier, expected: expected_segments }.boxed()
        );
    }
    Ok(request)
}

/// Length 0 is refused because a ConnectX reads it as 2 GiB; an empty transfer is a NOP.
pub(super) fn within(length: u32, most: u64) -> WqeResult<u32> {
    if length == 0 || u64::from(length) > most {
        return Err(WqeError::Length { length, most }.boxed());
    }
    Ok(length)
}

#[inline(always)]
fn has_sink_key(data: [u8; SEGMENT_BYTES]) -> bool {
    let data: DataSegment = transmute!(data);
    data.key == SINK_KEY
}

/// Checks the range of a result that goes to the sink. Nobody reads those, so the links do not carry them back.
#[inline(always)]
pub(super) fn sink(data: DataSegment, least: u32) -> WqeResult<()> {
    if data.address != 0 || !(least..=8).contains(&data.length.get()) {
        let place = Place { key: data.key.get(), offset: data.address.get() };
        return Err(WqeError::NotSink { length: data.length.get(), place }.boxed());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Writes big-endian fields at the byte offsets of rdma-core's `mlx5dv.h`, over `noise`.
    fn slot(
        noise: [u8; 64],
        index: u64,
        opcode: u8,
        segments: u32,
        fields: &[(usize, &[u8])],
    ) -> [u8; 64] {
        let mut slot = noise;
        slot[..4]
            .copy_from_slice(&((index as u32 & 0xffff) << 8 | u32::from(opcode)).to_be_bytes());
        slot[4..8].copy_from_slice(&(NUMBER << 8 | segments).to_be_bytes());
        for (at, bytes) in fields {
            slot[*at..at + bytes.len()].copy_from_slice(bytes);
        }
        slot
    }

    const NUMBER: u32 = 0x1a2;

    fn place() -> impl Strategy<Value = Place> {
        any::<(u32, u64)>().prop_map(|(key, offset)| Place { key, offset })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn transfers_decode_whatever_the_reserved_bytes_hold(
            noise: [u8; 64], index: u64, local in place(), remote in place(), length in 1u32..=1 << 30,
        ) {
            let fields: [(usize, &[u8]); 5] = [
                (16, &remote.offset.to_be_bytes()),
                (24, &remote.key.to_be_bytes()),
                (32, &length.to_be_bytes()),
                (36, &local.key.to_be_bytes()),
                (40, &local.offset.to_be_bytes()),
            ];
            let decoded = |opcode| decode(&slot(noise, index, opcode, 3, &fields), NUMBER, index);
            prop_assert_eq!(decoded(0x08), Ok(Request::Operation(Operation::Put { local, remote, length })));
            prop_assert_eq!(decoded(0x10), Ok(Request::Operation(Operation::Get { local, remote, length })));
        }

        #[test]
        fn adds_and_waits_decode(noise: [u8; 64], index: u64, remote in place(), addend: u64, awaited: (u32, u32)) {
            let add = slot(noise, index, 0x12, 4, &[
                (16, &remote.offset.to_be_bytes()),
                (24, &remote.key.to_be_bytes()),
                (32, &addend.to_be_bytes()),
                (48, &[0, 0, 0, 8, 0, 0, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0]),
            ]);
            prop_assert_eq!(decode(&add, NUMBER, index), Ok(Request::Operation(Operation::Add { remote, addend })));
            let wait = slot(noise, index, 0x0f, 2, &[(24, &awaited.0.to_be_bytes()), (28, &awaited.1.to_be_bytes())]);
            prop_assert_eq!(decode(&wait, NUMBER, index), Ok(Request::Wait { index: awaited.0, number: awaited.1 }));
        }

        #[test]
        fn inline_bytes_follow_their_length(noise: [u8; 64], length in 1u32..=28) {
            let segments = if length <= 12 { 3 } else { 4 };
            let wqe = slot(noise, 0, 0x08, segments, &[(32, &(length | 1 << 31).to_be_bytes())]);
            let Ok(Request::Operation(Operation::PutInline { bytes, length: decoded, .. })) = decode(&wqe, NUMBER, 0) else {
                panic!("not decoded as an inline put");
            };
            prop_assert_eq!(&bytes[..decoded as usize], &noise[36..36 + length as usize]);
        }

        #[test]
        fn noise_is_refused_or_within_limits(noise: [u8; 64], opcode in 0u8..0x30, segments in 0u32..6) {
            match decode(&slot(noise, 7, opcode, segments, &[]), NUMBER, 7) {
                Ok(Request::Operation(operation)) => prop_assert!((1..=1 << 30).contains(&operation.length())),
                Ok(Request::Extended) => prop_assert!(matches!(opcode, 0 | 0x08 | 0x11 | 0x12 | 0x14 | 0x15 | 0x23)),
                Ok(_) => prop_assert!(matches!((opcode, segments), (0, 1) | (0x0f, 2))),
                Err(refusal) => prop_assert!(refusal.syndrome() != 0 && !refusal.to_string().is_empty()),
            }
        }

        #[test]
        fn a_slot_of_another_lap_or_queue_is_refused(index in 0u64..1 << 40, laps in 1u64..512) {
            let nop = slot([0; 64], index, 0, 1, &[]);
            prop_assert_eq!(decode(&nop, NUMBER, index), Ok(Request::Nothing));
            prop_assert!(decode(&nop, NUMBER, index + 128 * laps).is_err());
            prop_assert!(decode(&nop, NUMBER + 1, index).is_err());
        }
    }
}

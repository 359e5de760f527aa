//! Writing WQEs on the CPU.

use std::mem::offset_of;

use arrayvec::ArrayVec;
use genever_gin_abi::mlx5::{
    AtomicSegment, COMPLETION_WANTED, ControlSegment, DataSegment, FENCE, MASKED_4_BYTES,
    MASKED_8_BYTES, MAX_TRANSFER, RemoteSegment, SEGMENT_BYTES, WaitSegment, opcode,
};
use zerocopy::{FromZeros, transmute};

use super::{Atomic, Place, slot_address};

type Segment = [u8; SEGMENT_BYTES];

const UNUSED: Segment = [0; SEGMENT_BYTES];

/// A WQE that is not in a queue yet. Its keys must be those that the queue's backend understands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WqeBuilder {
    opcode: u8,
    flags: u8,
    segments: u32,
    body: [Segment; 3],
}

impl WqeBuilder {
    /// An RDMA write or read, in as many WQEs as its length needs.
    pub fn transfer(
        opcode: u8,
        (local, remote, length): (Place, Place, u64),
    ) -> impl Iterator<Item = Self> {
        (0..length).step_by(MAX_TRANSFER as usize).map(move |at| {
            let data = data_segment(local.after(at), (length - at).min(MAX_TRANSFER) as u32);
            Self {
                opcode,
                flags: 0,
                segments: 3,
                body: [remote_segment(remote.after(at)), data, UNUSED],
            }
        })
    }

    pub fn add(place: Place, addend: u64, sink_key: u32) -> Self {
        let atomic = AtomicSegment { addend: addend.into(), compare: 0.into() };
        let body = [remote_segment(place), transmute!(atomic), sink_segment(sink_key, 8)];
        Self { opcode: opcode::ATOMIC_FA, flags: 0, segments: 4, body }
    }

    /// An add to a region with relaxed ordering, where it could pass earlier writes on PCIe. A read
    /// cannot, so the add waits for a read of its word.
    pub fn add_after_read(place: Place, addend: u64, sink_key: u32) -> [Self; 2] {
        [
            Self::read_to_sink(place, sink_key),
            Self { flags: FENCE, ..Self::add(place, addend, sink_key) },
        ]
    }

    /// A read of the 64-bit word at `place`, whose value is discarded.
    pub fn read_to_sink(place: Place, sink_key: u32) -> Self {
        let body = [remote_segment(place), sink_segment(sink_key, 8), UNUSED];
        Self { opcode: opcode::RDMA_READ, flags: 0, segments: 3, body }
    }

    /// The slots of an atomic on `word`, whose old value goes to `result`. It is a masked one only if it must be.
    /// If it `is_fenced`, it waits for the reads before it.
    pub fn atomic(
        word: Place,
        atomic: Atomic,
        result: Place,
        is_fenced: bool,
    ) -> ArrayVec<AtomicSlot, 2> {
        let [value, _, boundaries, _] = atomic.operands;
        let (add, swap) = ([value, boundaries], atomic.operands);
        let width = if atomic.is_wide() { MASKED_8_BYTES } else { MASKED_4_BYTES };
        let (opcode, modifier, operands) = match (atomic.is_standard(), atomic.compares()) {
            (true, false) => (opcode::ATOMIC_FA, 0, &add[..]),
            (true, true) => (opcode::ATOMIC_CS, 0, &swap[..2]),
            (false, false) => (opcode::ATOMIC_MASKED_FA, width, &add[..]),
            (false, true) => (opcode::ATOMIC_MASKED_CS, width, &swap[..]),
        };
        let (mut packed, bytes) = ([UNUSED; 2], atomic.bytes() as usize);
        for (field, operand) in packed.as_flattened_mut().chunks_mut(bytes).zip(operands) {
            field.copy_from_slice(&operand.to_be_bytes()[8 - bytes..]);
        }
        let (remote, result) = (remote_segment(word), data_segment(result, atomic.bytes()));
        let flags = if is_fenced { FENCE } else { 0 };
        let slot = |segments, body| AtomicSlot::First {
            wqe: Self { opcode, flags, segments, body },
            modifier,
        };
        if operands.len() * bytes <= SEGMENT_BYTES {
            return ArrayVec::from_iter([slot(4, [remote, packed[0], result])]);
        }
        [slot(5, [remote, packed[0], packed[1]]), AtomicSlot::Second(result)].into()
    }

    /// A fenced DUMP. It holds later WQEs back until earlier reads are done, and flushes their bytes to the GPU.
    pub fn flush(sink_key: u32) -> Self {
        Self {
            opcode: opcode::DUMP,
            flags: FENCE,
            segments: 2,
            body: [sink_segment(sink_key, 1), UNUSED, UNUSED],
        }
    }

    /// A WAIT, which holds later WQEs back until completion queue `queue` has the completion of WQE `index`.
    pub fn wait(queue: u32, index: u32) -> Self {
        let awaited = WaitSegment { reserved: [0; 8], index: index.into(), queue: queue.into() };
        Self {
            opcode: opcode::WAIT,
            flags: 0,
            segments: 2,
            body: [transmute!(awaited), UNUSED, UNUSED],
        }
    }
}

/// What fills one slot of a send ring.
pub(crate) trait Slot: Sized {
    /// Returns its segments in slot `index` of queue `number`.
    fn segments(self, number: u32, index: u64) -> [Segment; 4];

    /// Writes it to slot `index` of queue `number`, whose send ring has `depth` slots at `ring`.
    ///
    /// # Safety
    /// The ring must be in host memory, and the slot must be the caller's.
    #[inline(always)]
    unsafe fn write(self, number: u32, ring: u64, depth: u32, index: u64) {
        let slot = slot_address(ring, depth, index);
        // SAFETY: the slot lies in the ring, and the caller vouches for the rest.
        unsafe { (slot as *mut [Segment; 4]).write(self.segments(number, index)) };
    }
}

impl Slot for WqeBuilder {
    #[inline(always)]
    fn segments(self, number: u32, index: u64) -> [Segment; 4] {
        let control: Segment = transmute!(ControlSegment {
            index: (index as u16).into(),
            opcode: self.opcode,
            queue_and_segments: (number << 8 | self.segments).into(),
            flags: COMPLETION_WANTED | self.flags,
            ..ControlSegment::new_zeroed()
        });
        let [first, second, third] = self.body;
        [control, first, second, third]
    }
}

/// A slot of an atomic, or of a WQE that goes with one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AtomicSlot {
    First {
        wqe: WqeBuilder,
        modifier: u8,
    },
    /// The fifth segment of the WQE before it.
    Second(Segment),
}

impl From<WqeBuilder> for AtomicSlot {
    fn from(wqe: WqeBuilder) -> Self {
        Self::First { wqe, modifier: 0 }
    }
}

impl Slot for AtomicSlot {
    fn segments(self, number: u32, index: u64) -> [Segment; 4] {
        match self {
            Self::First { wqe, modifier } => {
                let mut segments = wqe.segments(number, index);
                segments[0][offset_of!(ControlSegment, modifier)] = modifier;
                segments
            }
            Self::Second(segment) => [segment, UNUSED, UNUSED, UNUSED],
        }
    }
}

fn remote_segment(place: Place) -> Segment {
    transmute!(RemoteSegment {
        address: place.offset.into(),
        key: place.key.into(),
        reserved: [0; 4]
    })
}

fn data_segment(place: Place, length: u32) -> Segment {
    transmute!(DataSegment {
        length: length.into(),
        key: place.key.into(),
        address: place.offset.into()
    })
}

fn sink_segment(key: u32, length: u32) -> Segment {
    data_segment(Place { key, offset: 0 }, length)
}

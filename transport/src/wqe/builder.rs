//! Writing WQEs on the CPU.

use genever_gin_abi::mlx5::{
    AtomicSegment, COMPLETION_WANTED, ControlSegment, DataSegment, FENCE, MAX_TRANSFER,
    RemoteSegment, SEGMENT_BYTES, WaitSegment, opcode,
};
use zerocopy::{FromZeros, transmute};

use super::{Place, slot_address};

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
        let body = [remote_segment(place), sink_segment(sink_key, 8), UNUSED];
        let read = Self { opcode: opcode::RDMA_READ, flags: 0, segments: 3, body };
        [read, Self { flags: FENCE, ..Self::add(place, addend, sink_key) }]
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

    /// Writes it as WQE `index` of queue `number`, whose send ring has `depth` slots at `ring`.
    ///
    /// # Safety
    /// The ring must be in host memory, and the slot must be the caller's.
    pub unsafe fn write(self, number: u32, ring: u64, depth: u32, index: u64) {
        let control: Segment = transmute!(ControlSegment {
            index: (index as u16).into(),
            opcode: self.opcode,
            queue_and_segments: (number << 8 | self.segments).into(),
            flags: COMPLETION_WANTED | self.flags,
            ..ControlSegment::new_zeroed()
        });
        let slot = slot_address(ring, depth, index);
        let [first, second, third] = self.body;
        // SAFETY: the slot lies in the ring, and the caller vouches for the rest.
        unsafe { (slot as *mut [Segment; 4]).write([control, first, second, third]) };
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

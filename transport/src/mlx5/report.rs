//! Putting a set's queues and failures into words.

use genever_gin_abi::mlx5::{
    ControlSegment, DataSegment, INLINE, RemoteSegment, SEGMENT_BYTES, SLOT_BYTES, opcode,
};
use zerocopy::{IntoBytes, transmute};

use super::progress::Progress;
use super::set::Set;
use crate::error::{Error, Result};

impl Set {
    /// Reports the first failure, preferring one that has a cause of its own. Returns whether there is any.
    pub(super) fn report_failures(&self, all: &[Progress]) -> bool {
        let failed = all
            .iter()
            .enumerate()
            .filter_map(|(place, it)| Some((place, it.completed, it.failure?)));
        let Some((place, index, syndrome)) =
            failed.min_by_key(|(_, _, syndrome)| syndrome.is_flushed())
        else {
            return false;
        };
        if syndrome.is_flushed() {
            self.report_bystander(place);
            return true;
        }
        let request =
            self.describe(place, index).unwrap_or_else(|error| format!("unreadable: {error}"));
        let text = format!("{}: WQE {index} ({request}) failed: {syndrome}", self.name(place));
        if syndrome.is_misuse() {
            self.fault.raise(Error::Usage(text))
        } else {
            self.alert.raise(text)
        }
        true
    }

    /// Reports a queue pair that has failed though none of its own requests did.
    pub(super) fn report_bystander(&self, place: usize) {
        self.fault.raise(Error::Remote(format!(
            "{}: the queue pair is in error, and its completions show no cause; if the card has refused a \
             request of the peer, the peer's log says why",
            self.name(place)
        )));
    }

    pub(super) fn name(&self, place: usize) -> String {
        let ((peer, context, companion), number) =
            (self.shape.locate(place), self.queues[place].number);
        let role = if companion { "companion " } else { "" };
        format!(
            "rank {}, peer {peer} (mlx5), context {context}, {role}queue {number:#x}",
            self.rank
        )
    }

    /// WQE `index` in words.
    pub(super) fn describe(&self, place: usize, index: u64) -> Result<String> {
        let (queue, mut slot) = (&self.queues[place], [[0_u8; SEGMENT_BYTES]; 4]);
        let address = queue.requests + index % u64::from(queue.depth) * SLOT_BYTES as u64;
        self.rings.read(address, slot.as_mut_bytes())?;
        let (control, remote): (ControlSegment, RemoteSegment) =
            (transmute!(slot[0]), transmute!(slot[1]));
        let data: DataSegment = transmute!(slot[2]);
        let far = format!("offset {} of key {:#x}", remote.address, remote.key.get());
        let near = format!("offset {} of key {:#x}", data.address, data.key.get());
        let length = data.length.get();
        Ok(match control.opcode {
            _ if control.index.get() != index as u16 => "its slot has been used again".to_owned(),
            opcode::RDMA_WRITE if length & INLINE != 0 => {
                format!("a write of {} inline bytes to {far}", length & !INLINE)
            }
            opcode::RDMA_WRITE => format!("a write of {length} bytes from {near} to {far}"),
            opcode::RDMA_READ => format!("a read of {length} bytes from {far} to {near}"),
            opcode::ATOMIC_FA => format!("an add to {far}"),
            opcode::WAIT => "a wait for its main queue".to_owned(),
            other => format!("opcode {other:#04x}"),
        })
    }
}

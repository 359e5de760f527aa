//! Putting a WQE into words, for failures and stall reports on every link.

use genever_gin_abi::mlx5::{
    AtomicSegment, ControlSegment, DataSegment, INLINE, RemoteSegment, SEGMENT_BYTES, SLOT_BYTES,
    WaitSegment, opcode,
};
use zerocopy::transmute;

/// Describes a slot that should hold WQE `index` of queue `number`. Unlike decoding, this checks no length
/// or key, so that a WQE which has failed for one of them is shown with its operands.
pub(crate) fn describe(slot: &[u8; SLOT_BYTES], number: u32, index: u64) -> String {
    let [control, first, second, _]: [[u8; SEGMENT_BYTES]; 4] = transmute!(*slot);
    let control: ControlSegment = transmute!(control);
    let its_number = control.queue_and_segments.get() >> 8;
    if control.index.get() != index as u16 || its_number != number {
        return format!("its slot holds WQE {} of queue {its_number:#x}", control.index);
    }
    let remote: RemoteSegment = transmute!(first);
    let remote = format!("offset {} of remote key {:#x}", remote.address, remote.key.get());
    let data: DataSegment = transmute!(second);
    let local = format!("offset {} of local key {:#x}", data.address, data.key.get());
    let length = data.length.get();
    match control.opcode {
        opcode::RDMA_WRITE if length & INLINE != 0 => {
            format!("inline put of {} bytes to {remote}", length & !INLINE)
        }
        opcode::RDMA_WRITE => format!("put of {length} bytes from {local} to {remote}"),
        opcode::RDMA_READ => format!("get of {length} bytes from {remote} to {local}"),
        opcode::ATOMIC_FA => {
            let atomic: AtomicSegment = transmute!(second);
            format!("add of {} to {remote}", atomic.addend)
        }
        opcode::ATOMIC_CS => format!("compare-and-swap at {remote}"),
        opcode::ATOMIC_MASKED_CS => format!("masked compare-and-swap at {remote}"),
        opcode::ATOMIC_MASKED_FA => format!("masked add to {remote}"),
        opcode::WAIT => {
            let wait: WaitSegment = transmute!(first);
            format!("WAIT for WQE {} of queue {:#x}", wait.index, wait.queue.get())
        }
        opcode::NOP | opcode::DUMP => "a NOP or a DUMP".to_owned(),
        other => format!("opcode {other:#04x}"),
    }
}

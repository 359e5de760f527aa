//! Queues for device code that keeps its own structures, as NVSHMEM's does.

use super::{Group, Queues, Window};
use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::queue::{Connecting, Peers, QueueOptions, Writers};

/// Each result buffer starts at a multiple of this from the first.
const RESULT_ALIGNMENT: usize = 256;
/// The most that the result buffers of a set may take.
const MAX_RESULT_BYTES: usize = 4 << 30;

/// What [`RawQueues`] have.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawOptions {
    /// The number of queues to each rank, this one included.
    pub contexts: usize,
    /// The minimum number of slots in each queue, or 0 for the default.
    pub depth: usize,
    /// The minimum size of each queue's result buffer.
    pub result_bytes: usize,
    /// The RDMA traffic class, or a negative number for the default.
    pub traffic_class: i32,
}

impl Default for RawOptions {
    fn default() -> Self {
        Self { contexts: 1, depth: 0, result_bytes: RESULT_ALIGNMENT, traffic_class: -1 }
    }
}

/// What is needed to post to one of the [`RawQueues`]. The group's GPU, or on host memory its CPU, reaches
/// all the addresses.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawQueue {
    /// The queue's number, which its WQEs carry.
    pub number: u32,
    /// The slots of its send ring: a power of two.
    pub depth: u32,
    /// The address of the send ring.
    pub requests: u64,
    /// The address of the doorbell record's send word.
    pub record: u64,
    /// The address to which any 8 bytes other than zeros are stored after the record.
    pub doorbell: u64,
    /// The address of its one CQE. All its bytes are 0xff at first, and then its counter is the index of the
    /// last slot that has completed.
    pub completion: u64,
    /// The address of its result buffer. The old value of an atomic is discarded if it goes to the first byte.
    pub results: u64,
    /// The result buffer's lkey.
    pub result_key: u32,
}

/// Queues with collapsed completion queues, whose WQEs name bytes by [`Window::key`] and by their addresses in
/// their owners' processes. A WQE may have several slots.
///
/// Dropping it waits briefly for what is still posted.
#[derive(Debug)]
pub struct RawQueues {
    /// The fields are dropped in this order, so that nothing writes a result to memory that is gone.
    queues: Queues,
    window: Window,
    results: Buffer,
    stride: u64,
}

impl RawQueues {
    /// Creates queues to all ranks. Every rank of the group must call this, with the same counts. The engine
    /// executes them, so the group's link cannot be `mlx5`.
    pub fn new(group: &Group, options: &RawOptions) -> Result<Self> {
        let RawOptions { contexts, depth, traffic_class, .. } = *options;
        let (window, results, stride) =
            group.agree("allocating result buffers", allocate_results(group, options))?;
        let options = QueueOptions { contexts, depth, traffic_class, ..QueueOptions::default() };
        let writers = Writers::Raw { key: window.key(), results: results.address(), stride };
        let queues =
            Queues::for_writers(group, &options, &Peers::All, writers, Connecting::AtOnce)?;
        Ok(Self { queues, window, results, stride })
    }

    /// Describes the queue to `peer` in `context`.
    pub fn queue(&self, context: usize, peer: usize) -> Result<RawQueue> {
        let position = self.queues.find(context, peer)?;
        let info = self.queues.set.open(position)?;
        Ok(RawQueue {
            number: info.number,
            depth: info.depth,
            requests: info.requests,
            record: info.record,
            doorbell: info.doorbell,
            completion: info.completions,
            results: self.results.address() + position as u64 * self.stride,
            result_key: self.window.key(),
        })
    }

    /// The first fault of these queues or of their group.
    pub fn check(&self) -> Result<()> {
        self.queues.check()
    }
}

/// Allocates and registers all queues' result buffers. Also returns the distance from one to the next.
fn allocate_results(group: &Group, options: &RawOptions) -> Result<(Window, Buffer, u64)> {
    if group.0.backend.post_rules().uses_nic_keys {
        return Err(Error::Usage(
            "queues with collapsed completion queues need the engine, but this group's link is mlx5: \
             set GENEVER_LINK=verbs"
                .to_owned(),
        ));
    }
    let queues = options.contexts.max(1).saturating_mul(group.ranks());
    let stride =
        options.result_bytes.clamp(1, 2 * MAX_RESULT_BYTES).next_multiple_of(RESULT_ALIGNMENT);
    let length = stride.saturating_mul(queues);
    if length > MAX_RESULT_BYTES {
        return Err(Error::Usage(format!(
            "{queues} result buffers of {} bytes need more than {} GiB: ask for fewer contexts or shorter buffers",
            options.result_bytes,
            MAX_RESULT_BYTES >> 30
        )));
    }
    let memory = group.space().allocate(length)?;
    // SAFETY: both here and in `RawQueues` the memory is dropped after the window.
    let window = unsafe { group.register_local(memory.address(), length as u64, memory.kind())? };
    Ok((window, memory, stride as u64))
}

//! What a kernel finds in place of a queue to a rank that is not among a set's peers.
//!
//! NCCL's device code indexes its array of queues by rank, and checks nothing. The entries of all such
//! ranks share one queue that has failed from the start: nothing reads its send ring, and its completion
//! ring is full of errors. Its doorbell is a word of host memory, in which the host sees that a kernel
//! has posted, and for which rank.

use std::sync::atomic::{AtomicU64, Ordering};

use genever_gin_abi::mlx5::{CQE_ERROR, Completion, SLOT_BYTES, syndrome};
use zerocopy::{FromZeros, IntoBytes};

use super::{QueueInfo, QueueShape};
use crate::error::{Error, Fault, Result};
use crate::memory::{Buffer, Space};

#[derive(Debug)]
pub(crate) struct StrayQueue {
    /// The completion ring, the send ring and the doorbell record.
    rings: Buffer,
    doorbell: Buffer,
    rank: usize,
    shape: QueueShape,
}

impl StrayQueue {
    /// Returns `None` if the set has queues to every rank.
    pub fn new(space: &Space, rank: usize, shape: &QueueShape) -> Result<Option<Self>> {
        if shape.addresses_all() {
            return Ok(None);
        }
        let rings = space.allocate_private(2 * shape.depth * SLOT_BYTES + size_of::<u64>())?;
        let error = |index| Completion {
            syndrome: if index == 0 { syndrome::LOCAL_OPERATION } else { syndrome::FLUSHED },
            wqe_counter: (index as u16).into(),
            op_own: CQE_ERROR << 4,
            ..Completion::new_zeroed()
        };
        let errors: Vec<_> = (0..shape.depth).map(error).collect();
        rings.write(0, errors.as_bytes())?;
        let doorbell = space.allocate_pinned(size_of::<u64>())?;
        Ok(Some(Self { rings, doorbell, rank, shape: shape.clone() }))
    }

    /// The entry for `peer`. A doorbell carries its queue's number, so the number names the peer.
    pub fn describe(&self, peer: usize) -> QueueInfo {
        let (start, ring_bytes) = (self.rings.address(), (self.shape.depth * SLOT_BYTES) as u64);
        QueueInfo {
            number: peer as u32 + 1,
            depth: self.shape.depth as u32,
            completions: start,
            requests: start + ring_bytes,
            record: start + 2 * ring_bytes,
            doorbell: self.doorbell.address(),
            ..QueueInfo::default()
        }
    }

    /// Raises `fault` if a kernel has posted.
    pub fn watch(&self, fault: &Fault) {
        // SAFETY: the doorbell is an aligned word of host memory, which kernels only store to.
        let doorbell = unsafe { AtomicU64::from_ptr(self.doorbell.address() as *mut u64) };
        if doorbell.load(Ordering::Relaxed) != 0 {
            self.report(doorbell.swap(0, Ordering::Relaxed), fault);
        }
    }

    #[cold]
    fn report(&self, doorbell: u64, fault: &Fault) {
        let [.., high, middle, low, _] = doorbell.to_ne_bytes();
        // Another thread may have taken the doorbell first.
        let Some(peer) = u32::from_be_bytes([0, high, middle, low]).checked_sub(1) else { return };
        fault.raise(Error::Usage(format!(
            "rank {}: a kernel has posted to rank {peer}, but its contexts were created for only {} of the {} ranks, \
             and that is not one of them: create the device communicator with NCCL_GIN_CONNECTION_FULL",
            self.rank,
            self.shape.peers.len(),
            self.shape.ranks
        )));
    }
}

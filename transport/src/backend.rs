//! The interface to whatever executes a group's send queues.
//!
//! There are two backends. [`engine`](crate::engine) is software, and reaches each peer over `local`, `tcp`
//! or `verbs`. [`mlx5`](crate::mlx5) is a ConnectX. A group chooses one as it connects, and after that
//! nothing above this layer asks which it has.

use std::fmt::Debug;
use std::sync::Arc;

use genever_rdma::MemoryOrdering;

use crate::error::{Fault, Result};
use crate::memory::Space;
use crate::queue::{
    Connecting, Layout, Peers, QueueInfo, QueueShape, RingMemory, ValueTables, Writers,
};
use crate::ranks::Ranks;
use crate::topology::Port;
use crate::window::{Backing, NicRegion};

/// Executes the queues of one group. It is dropped after the group's windows and queues, and after the rank
/// has left the bootstrap tree.
pub(crate) trait Backend: Send + Sync {
    /// Returns the first fault after which the backend executes nothing.
    fn check(&self) -> Result<()>;

    /// The RDMA port, if the backend uses one.
    fn port(&self) -> Option<&Port>;

    fn post_rules(&self) -> PostRules;

    /// Registers this rank's part of a window with the NIC. Returns `None` if no NIC will access it.
    ///
    /// # Safety
    /// The memory must outlive the region.
    unsafe fn register(
        &self,
        part: &Backing,
        ordering: MemoryOrdering,
    ) -> Result<Option<NicRegion>>;

    /// Makes a window that was just added to the table usable.
    fn publish_windows(&self) -> Result<()> {
        Ok(())
    }

    /// Waits until nothing touches a window that was just removed from the table.
    fn quiesce_windows(&self) {}

    /// Returns the ranks, in rising order, that a new set needs queues to if this rank addresses `mine`.
    /// Every rank calls this, with the same `step`.
    fn choose_peers(
        &self,
        ranks: &Ranks,
        _step: &str,
        mine: Result<Peers>,
    ) -> Result<Arc<[usize]>> {
        let (mine, rank) = (mine?, ranks.member.rank);
        Ok((0..ranks.peers.len()).filter(|&peer| mine.includes(rank, peer)).collect())
    }

    /// Creates a set of queues and starts to execute it. Every rank calls this.
    fn create_queues(self: Arc<Self>, ranks: &Ranks, spec: &QueueSpec)
    -> Result<Arc<dyn QueueSet>>;

    /// Gets ready for a kernel that is about to post. This only saves time.
    fn prepare(&self, _rings: RingMemory) {}

    /// Returns a number that changes while a long operation moves bytes, though it completes nothing.
    fn activity(&self) -> u64 {
        0
    }

    /// Does what the peers need of this rank, in a process that exits without closing the group.
    fn finish_at_exit(&self) {}
}

/// A set of queues that a backend executes. A queue is named by its position in the [`QueueShape`].
pub(crate) trait QueueSet: Debug + Send + Sync {
    /// The address of NCCL's context array, or 0 if the set has none because it connects on demand.
    fn contexts(&self) -> u64;

    /// Returns what is needed to post to a queue. A set that connects on demand starts to do so.
    fn open(&self, queue: usize) -> Result<QueueInfo>;

    /// The set's first bad WQE or broken connection.
    fn fault(&self) -> &Fault;

    /// Tells the executor of the WQEs before `end`, as a kernel would.
    ///
    /// # Safety
    /// The set must be in host memory, and one thread at a time may ring for a queue.
    unsafe fn ring(&self, queue: usize, end: u64);

    /// Returns true if the WQEs before `end` have succeeded.
    ///
    /// # Safety
    /// The set must be in host memory.
    unsafe fn has_completed(&self, queue: usize, end: u64) -> bool;

    /// Reads how far each queue has come. In GPU memory this copies, and so waits while the application
    /// blocks its context.
    fn progress(&self) -> Result<Vec<QueueProgress>>;

    /// Stops executing the set. This is called once, before the windows of its signals and counters go.
    fn close(&self);
}

/// What a backend is asked to create.
pub(crate) struct QueueSpec<'a> {
    pub shape: &'a QueueShape,
    pub layout: Layout,
    pub writers: Writers,
    pub connecting: Connecting,
    /// Where the rings go: the group's space, or host memory for CPU writers.
    pub space: &'a Space,
    pub tables: ValueTables,
}

/// What a CPU thread must know to write WQEs for a backend.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PostRules {
    /// The lkey to which the results of adds go.
    pub sink_key: u32,
    /// True if WQEs carry the NICs' keys, so that the poster checks and translates each place. Otherwise they
    /// carry the window table's keys, and the backend checks those.
    pub uses_nic_keys: bool,
    /// True if a get's bytes are visible only after a DUMP that follows it.
    pub flushes_gets: bool,
}

/// How far one queue has come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueProgress {
    /// WQEs before this index are written.
    pub posted: u64,
    /// WQEs before this index have succeeded.
    pub completed: u64,
    pub has_failed: bool,
}

//! What a set of queues is asked to be.

use super::Layout;

/// What a set of queues has. Each context has one queue to each peer, and signals and counters of its own.
#[derive(Clone, Copy, Debug)]
pub struct QueueOptions {
    /// The layout that kernels expect.
    pub layout: Layout,
    /// The number of contexts.
    pub contexts: usize,
    /// Signals in each context.
    pub signals: usize,
    /// Counters in each context. With any, each queue has a companion that counts its completions.
    pub counters: usize,
    /// The minimum number of slots in each queue, or 0 for the default.
    pub depth: usize,
    /// Keep the rings in host memory, for a [`Poster`](crate::Poster), even if the group has a GPU.
    pub for_cpu: bool,
    /// The RDMA traffic class, or a negative number for the default.
    pub traffic_class: i32,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            layout: Layout::V2,
            contexts: 1,
            signals: 0,
            counters: 0,
            depth: 0,
            for_cpu: false,
            traffic_class: -1,
        }
    }
}

/// Where the rings lie that kernels post to, if the engine executes them. On `mlx5` the probe decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RingMemory {
    /// In GPU memory, where the engine kernel reads them.
    Gpu,
    /// In pinned memory, where the dispatcher reads them. A post then takes longer, but operations that the
    /// CPU or a NIC can execute need no second kernel, and so no free SM.
    Pinned,
}

/// Who posts to a set, which decides the doorbell modes that it can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writers {
    /// NCCL's device code.
    Nccl,
    /// Kernels that use `genever.cuh`, and whether several senders may add to one of their signals.
    Header { shares_signals: bool, rings: RingMemory },
    /// A `Poster`.
    Cpu,
    /// Code that keeps its own structures. The queues' result buffers lie `stride` bytes apart from the address
    /// `results` on, in the window with `key`.
    Raw { key: u32, results: u64, stride: u64 },
}

/// When a set's queues get their connections, on a backend that has one for each queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Connecting {
    /// As the set is created. Kernels need this, since they post without telling the host.
    AtOnce,
    /// At the first operation between two ranks.
    OnDemand,
}

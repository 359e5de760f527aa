//! Creating and destroying a set of queues, with its signals and counters.

use std::sync::Arc;

use genever_gin_abi::device::Table;
use genever_rdma::Traffic;

use super::{Group, Window, teardown};
use crate::backend::{QueueSet, QueueSpec};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Space};
use crate::queue::{Connecting, Peers, QueueOptions, QueueShape, ValueTables, Writers};

/// A set of queues to ranks of a group: what NCCL calls a GIN context.
///
/// Dropping it waits briefly for what is still posted.
#[derive(Debug)]
pub struct Queues {
    /// Dropped first, so that the queues have stopped before their signals and counters go.
    pub(crate) set: Arc<dyn QueueSet>,
    pub(super) shape: QueueShape,
    pub(super) signals: Option<Values>,
    _counters: Option<Values>,
    pub(super) group: Group,
}

/// The signals or the counters of all contexts.
#[derive(Debug)]
pub(super) struct Values {
    /// Dropped first, so that peers lose access before the memory is freed.
    pub window: Window,
    pub memory: Buffer,
    pub per_context: usize,
}

impl Values {
    fn new(
        group: &Group,
        space: &Space,
        contexts: usize,
        per_context: usize,
        what: &str,
    ) -> Result<Option<Self>> {
        if per_context == 0 {
            return Ok(None);
        }
        let memory = group
            .agree(&format!("allocating {what}"), space.allocate(8 * contexts * per_context))?;
        // SAFETY: the memory is dropped after the window.
        let window = unsafe {
            group.register_with(memory.address(), memory.length() as u64, memory.kind(), true)?
        };
        Ok(Some(Self { window, memory, per_context }))
    }

    fn table(&self) -> (Table, usize) {
        let (rkeys, lkey) = (self.window.keys_address(), self.window.local_key.into());
        (Table { buffer: self.memory.address(), rkeys, lkey, offset: 0 }, self.per_context)
    }
}

impl Queues {
    /// Creates queues. Every rank of the group must call this, with the same counts.
    pub fn new(group: &Group, options: &QueueOptions) -> Result<Self> {
        Self::with_peers(group, options, &Peers::All)
    }

    /// As [`Queues::new`], with queues to `peers` only, which may differ from rank to rank. A kernel that
    /// posts to another rank gets error completions, and [`Queues::check`] then fails.
    pub fn with_peers(group: &Group, options: &QueueOptions, peers: &Peers) -> Result<Self> {
        let writers = if options.for_cpu { Writers::Cpu } else { Writers::Nccl };
        Self::for_writers(group, options, peers, writers, Connecting::AtOnce)
    }

    pub(super) fn for_writers(
        group: &Group,
        options: &QueueOptions,
        peers: &Peers,
        writers: Writers,
        connecting: Connecting,
    ) -> Result<Self> {
        let QueueOptions { layout, contexts, signals, counters, .. } = *options;
        let step =
            format!("creating {contexts} contexts with {signals} signals and {counters} counters");
        let _step = genever_telemetry::trace::step(&step);
        let _entered = group.0.span.enter();
        let shape = agree_on_shape(group, &step, options, peers)?;
        let space = if options.for_cpu { Space::host() } else { group.space().clone() };
        let signals = Values::new(group, &space, contexts, signals, "signals")?;
        let counters = Values::new(group, &space, contexts, counters, "counters")?;
        let tables = ValueTables {
            signals: signals.as_ref().map(Values::table),
            counters: counters.as_ref().map(Values::table),
            sink_key: group.0.backend.post_rules().sink_key,
        };
        let spec = QueueSpec { shape: &shape, layout, writers, connecting, space: &space, tables };
        let queues = group.0.backend.clone().create_queues(&group.0.ranks, &spec).map(|set| {
            group.0.teardown.sets.lock().push(set.clone());
            Self { set, shape, signals, _counters: counters, group: group.clone() }
        });
        group.agree("starting the queues", queues)
    }

    /// The address of NCCL's context array, which kernels receive.
    pub fn device_handle(&self) -> u64 {
        self.set.contexts()
    }

    /// The number of contexts.
    pub fn contexts(&self) -> usize {
        self.shape.contexts
    }

    /// The ranks that each context has a queue to, in rising order. On `mlx5` they include the ranks
    /// that have this one among their own peers.
    pub fn peers(&self) -> &[usize] {
        &self.shape.peers
    }

    /// Returns the position of the queue to `peer`.
    #[inline]
    pub(super) fn find(&self, context: usize, peer: usize) -> Result<usize> {
        self.shape.position(context, peer).ok_or_else(|| self.no_such_queue(context, peer))
    }

    #[cold]
    fn no_such_queue(&self, context: usize, peer: usize) -> Error {
        let QueueShape { ranks, contexts, ref peers, .. } = self.shape;
        let cause = if context >= contexts || peer >= ranks {
            format!("there are {ranks} ranks and {contexts} contexts")
        } else {
            format!("it was created for only {} of the {ranks} ranks", peers.len())
        };
        Error::Usage(format!("there is no queue to rank {peer} in context {context}: {cause}"))
    }

    /// The first fault of these queues or of their group.
    pub fn check(&self) -> Result<()> {
        if let Err(error) = self.set.fault().check() {
            self.group.0.ranks.abort.await_spread();
            return Err(error);
        }
        self.group.check()
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        let _entered = self.group.0.span.enter();
        teardown::drain(&self.group, &*self.set);
        self.group.0.teardown.sets.lock().retain(|set| !Arc::ptr_eq(set, &self.set));
        self.set.close();
    }
}

/// Checks the options. Every rank must call this with the same `step`, and it succeeds on all or on none.
fn agree_on_shape(
    group: &Group,
    step: &str,
    options: &QueueOptions,
    peers: &Peers,
) -> Result<QueueShape> {
    let backend = &group.0.backend;
    let peers = backend.choose_peers(&group.0.ranks, step, peers.checked(group.ranks()));
    let shape = peers.and_then(|peers| {
        let class =
            backend.port().map(|port| port.traffic_class(Traffic::Gin, options.traffic_class));
        QueueShape::new(options, group.ranks(), peers, class.transpose()?.unwrap_or_default())
    });
    group.agree(step, shape)
}

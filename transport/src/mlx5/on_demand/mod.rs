//! A set for CPU posters whose queue pairs to a peer are made at the first operation between the two ranks.
//!
//! The poster makes its own queue pairs and writes its WQEs at once, but the doorbell waits. The RDMA thread
//! sends the peer their numbers. The peer makes and connects its own unless it has done so, and replies with
//! their numbers. Then this rank connects, and rings. Both ranks may ask at the same time, and they still
//! have one queue pair in each context.

mod connector;
mod peer;
mod view;

use std::sync::{Arc, OnceLock};

pub(super) use connector::Connector;
use genever_telemetry::{Watch, watch_queues};
use peer::PeerQueues;
use view::OnDemandView;

use super::Mlx5Backend;
use super::pairs::QueuePairs;
use crate::backend::{QueueProgress, QueueSet, QueueSpec};
use crate::error::{Error, Fault, Result};
use crate::queue::{Layout, QueueInfo, QueueShape, ValueTables, Writers};
use crate::ranks::Ranks;

/// The queue pairs that a set has made so far.
struct Made {
    shape: QueueShape,
    /// In the order of the shape's peers.
    by_peer: Vec<OnceLock<Result<PeerQueues>>>,
}

impl Made {
    /// Returns the queue pairs among which `queue` is, if they exist, and its position among them.
    fn find(&self, queue: usize) -> Option<(&PeerQueues, usize)> {
        let width = self.by_peer.len();
        Some((self.by_peer[queue % width].get()?.as_ref().ok()?, queue / width))
    }

    fn all(&self) -> impl Iterator<Item = &PeerQueues> {
        self.by_peer.iter().filter_map(|queues| queues.get()?.as_ref().ok())
    }
}

/// What a set's posters share with the RDMA thread.
struct Set {
    made: Arc<Made>,
    layout: Layout,
    tables: ValueTables,
    fault: Arc<Fault>,
    backend: Arc<Mlx5Backend>,
}

impl Set {
    /// Returns the queue pairs to `peer`, and makes them if there are none.
    fn toward(&self, peer: usize) -> Result<&PeerQueues> {
        let Made { shape, by_peer } = &*self.made;
        let column = shape.position(0, peer);
        let column = column.ok_or_else(|| Error::Usage(format!("rank {peer} is not a peer")))?;
        let make = || {
            let uars = self.backend.uars(Writers::Cpu, self.layout);
            let shape = shape.toward(peer);
            let mut pairs =
                QueuePairs::new(&self.backend, uars, self.layout, &shape, &self.tables)?;
            Arc::get_mut(&mut pairs).expect("nothing else has them yet").fault = self.fault.clone();
            Ok(PeerQueues::new(pairs))
        };
        by_peer[column].get_or_init(make).as_ref().map_err(Error::clone)
    }
}

pub(super) struct OnDemandQueues {
    _watch: Watch,
    /// All ranks give a group's sets the same numbers.
    number: u64,
    set: Arc<Set>,
}

impl OnDemandQueues {
    /// Creates a set without queue pairs. Every rank must call this.
    pub fn new(backend: Arc<Mlx5Backend>, ranks: &Ranks, spec: &QueueSpec) -> Result<Self> {
        let QueueSpec { shape, layout, tables, .. } = *spec;
        let by_peer = shape.peers.iter().map(|_| OnceLock::new()).collect();
        let made = Arc::new(Made { shape: shape.clone(), by_peer });
        let set = Set { made: made.clone(), layout, tables, fault: Arc::default(), backend };
        let set = Arc::new(set);
        let number = Connector::add_set(ranks, &set)?;
        let watch = watch_queues(ranks.member.group, Arc::new(OnDemandView(made)));
        Ok(Self { _watch: watch, number, set })
    }
}

impl QueueSet for OnDemandQueues {
    fn contexts(&self) -> u64 {
        0
    }

    fn open(&self, queue: usize) -> Result<QueueInfo> {
        let (peer, context, _) = self.set.made.shape.locate(queue);
        let queues = self.set.toward(peer).inspect_err(|error| {
            let rank = self.set.backend.member.rank;
            let cause = format!("rank {rank} cannot make queue pairs to rank {peer}: {error}");
            // The peer may be waiting for the operation.
            self.set.backend.abort.raise(cause);
        })?;
        queues.asked.call_once(|| Connector::ask(&self.set.backend, self.number, peer));
        Ok(queues.pairs.queues[context])
    }

    fn fault(&self) -> &Fault {
        &self.set.fault
    }

    unsafe fn ring(&self, queue: usize, end: u64) {
        if let Some((queues, context)) = self.set.made.find(queue) {
            // SAFETY: passed on to the caller.
            unsafe { queues.publish(context, end) }
        }
    }

    unsafe fn has_completed(&self, queue: usize, end: u64) -> bool {
        match self.set.made.find(queue) {
            Some((queues, context)) => queues.pairs.has_completed(context, end),
            None => end == 0,
        }
    }

    fn progress(&self) -> Result<Vec<QueueProgress>> {
        let made = &self.set.made;
        let unused = QueueProgress { posted: 0, completed: 0, has_failed: false };
        let mut all = vec![unused; made.shape.queues()];
        for column in 0..made.by_peer.len() {
            let Some((PeerQueues { pairs, .. }, _)) = made.find(column) else { continue };
            let states = pairs.read_progress()?;
            pairs.report_failures(&states);
            for (progress, state) in
                all[column..].iter_mut().step_by(made.by_peer.len()).zip(states)
            {
                let has_failed = state.failure.is_some();
                *progress =
                    QueueProgress { posted: state.posted, completed: state.completed, has_failed };
            }
        }
        Ok(all)
    }

    fn close(&self) {
        let Set { made, backend, .. } = &*self.set;
        Connector::remove_set(backend, self.number);
        made.all().for_each(|queues| backend.remove_set(&queues.pairs));
    }
}

impl std::fmt::Debug for OnDemandQueues {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.set.made.shape.fmt(formatter)
    }
}

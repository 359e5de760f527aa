//! A set of queues that a ConnectX executes, and connecting its queue pairs to the peers'.

use std::sync::Arc;
use std::time::Instant;

use genever_telemetry::{Watch, watch_queues};

use super::Mlx5Backend;
use super::connect::{Faced, Gathering, Options, connect_pairs};
use super::pairs::QueuePairs;
use super::progress::PairState;
use super::view::QueueView;
use crate::backend::{QueueProgress, QueueSet, QueueSpec};
use crate::bootstrap::AbortHandle;
use crate::error::{Error, Fault, Result};
use crate::queue::{QueueInfo, QueueShape};
use crate::ranks::Ranks;

pub(super) struct Mlx5Queues {
    set: Arc<QueuePairs>,
    _watch: Watch,
    backend: Arc<Mlx5Backend>,
}

impl Mlx5Queues {
    /// Creates the queue pairs and connects them. Every rank must call this.
    pub fn connect(backend: Arc<Mlx5Backend>, ranks: &Ranks, spec: &QueueSpec) -> Result<Self> {
        let QueueSpec { shape, layout, writers, ref tables, .. } = *spec;
        let rank = ranks.member.rank;
        let set = QueuePairs::new(&backend, backend.uars(writers, layout), layout, shape, tables);
        let numbers = exchange_numbers(ranks, shape, set.as_deref())?;
        let set = set?;

        let face = |position| {
            let (peer, context, companion) = shape.locate(position);
            // A companion faces itself, as does the queue to this rank.
            let (peer, number) = if companion {
                (rank, set.queues[position].number)
            } else {
                (peer, numbers[position])
            };
            Faced { peer, number, turn: rank + peer + context }
        };
        let faced: Vec<_> = (0..set.pairs.len()).map(face).collect();
        // A peer may post as soon as all are connected, so the events are asked for first.
        let watched = backend.monitor.prepare(set.clone());
        // A rank gives up before the others do, so that they learn the cause.
        let deadline = Instant::now().checked_add(backend.timeout.mul_f32(0.75));
        connect_pairs(&backend, &set, &faced, deadline, &mut (ranks, &backend.abort))?;
        backend.add_set(watched);
        let watch = watch_queues(ranks.member.group, Arc::new(QueueView::new(set.clone())));
        Ok(Self { set, _watch: watch, backend })
    }
}

impl Gathering for (&Ranks, &AbortHandle) {
    fn gather(&mut self, mine: Result<Options>) -> Result<Vec<Options>> {
        self.0.all_gather("connecting queue pairs", mine)
    }

    fn must_stop(&self) -> bool {
        self.1.fault().check().is_err()
    }
}

impl QueueSet for Mlx5Queues {
    fn contexts(&self) -> u64 {
        self.set.contexts()
    }

    fn open(&self, queue: usize) -> Result<QueueInfo> {
        Ok(self.set.queues[queue])
    }

    fn fault(&self) -> &Fault {
        &self.set.fault
    }

    unsafe fn ring(&self, queue: usize, end: u64) {
        // SAFETY: passed on to the caller.
        unsafe { self.set.publish(queue, end) }
    }

    unsafe fn has_completed(&self, queue: usize, end: u64) -> bool {
        self.set.has_completed(queue, end)
    }

    fn progress(&self) -> Result<Vec<QueueProgress>> {
        let states = self.set.read_progress()?;
        self.set.report_failures(&states);
        let progress = |PairState { posted, completed, failure }| QueueProgress {
            posted,
            completed,
            has_failed: failure.is_some(),
        };
        Ok(states.into_iter().map(progress).collect())
    }

    fn close(&self) {
        self.set.watch_strays();
        self.backend.remove_set(&self.set);
    }
}

impl std::fmt::Debug for Mlx5Queues {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.set.fmt(formatter)
    }
}

/// Returns the number of the queue pair that each main queue faces: the queue of a context from rank A to
/// rank B faces the one from B to A. If any rank has no set, all fail.
fn exchange_numbers(
    ranks: &Ranks,
    shape: &QueueShape,
    set: Result<&QueuePairs, &Error>,
) -> Result<Vec<u32>> {
    let width = shape.peers.len();
    let numbers = |set: &QueuePairs, column: usize| -> Vec<u32> {
        set.queues[column..shape.main_queues()].iter().step_by(width).map(|it| it.number).collect()
    };
    let by_peer = |set| (0..width).map(|at| (shape.peers[at], numbers(set, at))).collect();
    let theirs = ranks.exchange("creating queue pairs", set.map(by_peer).map_err(Clone::clone))?;
    let faced = |position| {
        let (peer, context, _) = shape.locate(position);
        let number = theirs.get(&peer).and_then(|numbers| numbers.get(context).copied());
        number
            .ok_or_else(|| Error::Internal(format!("rank {peer} has no queue pair for this rank")))
    };
    (0..shape.main_queues()).map(faced).collect()
}

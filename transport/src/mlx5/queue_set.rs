//! A set of queues that a ConnectX executes, and connecting its queue pairs to the peers'.

use std::sync::Arc;

use genever_telemetry::{Watch, watch_queues};

use super::Mlx5Backend;
use super::pairs::QueuePairs;
use super::progress::PairState;
use super::view::QueueView;
use crate::backend::{QueueProgress, QueueSet, QueueSpec};
use crate::error::{Error, Fault, Result};
use crate::queue::{QueueInfo, QueueShape};
use crate::ranks::{Member, Ranks};

/// The most queue pair numbers, of all ranks together, in one exchange.
const MAX_NUMBERS: usize = 4 << 20;

pub(super) struct Mlx5Queues {
    set: Arc<QueuePairs>,
    _watch: Watch,
    backend: Arc<Mlx5Backend>,
}

impl Mlx5Queues {
    /// Creates the queue pairs and connects them. Every rank must call this.
    pub fn connect(backend: Arc<Mlx5Backend>, ranks: &Ranks, spec: &QueueSpec) -> Result<Self> {
        let QueueSpec { shape, layout, writers, ref tables, .. } = *spec;
        let Member { group, rank } = ranks.member;
        let set = QueuePairs::new(&backend, backend.uars(writers, layout), layout, shape, tables);
        let faced = exchange_numbers(ranks, shape, set.as_deref())?;
        let set = set?;

        // A companion faces itself, as does the queue to this rank.
        let connected = set.pairs.iter().enumerate().try_for_each(|(position, pair)| {
            let (peer, context, companion) = shape.locate(position);
            let (peer, number) =
                if companion { (rank, pair.number()) } else { (peer, faced[position]) };
            let turn = (peer != rank).then_some((rank + peer + context) as u32);
            Ok(pair.connect(&*backend.path(peer, shape.class)?, number, turn)?)
        });
        ranks.agree("connecting queue pairs", connected)?;
        backend.add_set(&set);
        let watch = watch_queues(group, Arc::new(QueueView::new(set.clone())));
        Ok(Self { set, _watch: watch, backend })
    }
}

impl QueueSet for Mlx5Queues {
    fn contexts(&self) -> u64 {
        self.set.contexts()
    }

    fn queues(&self) -> &[QueueInfo] {
        &self.set.queues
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
    let mut faced = Vec::with_capacity(shape.main_queues());
    let mut bootstrap = ranks.bootstrap();
    let (width, at_once) = (shape.peers.len(), (MAX_NUMBERS / shape.ranks / shape.ranks).max(1));
    let all_peers: Vec<Vec<usize>> =
        bootstrap.all_gather("listing peers", Ok(shape.peers.to_vec()), &|| false)?;
    for first in (0..shape.contexts).step_by(at_once) {
        let contexts = at_once.min(shape.contexts - first);
        let numbers = |set: &QueuePairs| {
            set.queues[first * width..][..contexts * width].iter().map(|it| it.number).collect()
        };
        let mine = set.map(numbers).map_err(Clone::clone);
        let all: Vec<Vec<u32>> = bootstrap.all_gather("creating queue pairs", mine, &|| false)?;
        for context in 0..contexts {
            for &peer in &*shape.peers {
                let column = all_peers[peer].binary_search(&ranks.member.rank).ok();
                let position = column.map(|column| context * all_peers[peer].len() + column);
                faced.push(*position.and_then(|position| all[peer].get(position)).ok_or_else(
                    || Error::Internal(format!("rank {peer} has no queue pair for this rank")),
                )?);
            }
        }
    }
    Ok(faced)
}

//! Connecting a set of queues to its peers'.

use std::sync::Arc;

use genever_telemetry::{Watch, watch_queues};

use super::Fabric;
use super::set::Set;
use super::view::View;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::queue::{Layout, Shape, Tables};

/// The most queue pair numbers, of all ranks together, in one exchange.
const MAX_NUMBERS: usize = 4 << 20;

/// Who posts to a set, which decides how it can be rung.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writers {
    /// NCCL's device code.
    Nccl,
    /// Kernels that use `genever.cuh`, and whether several senders may add to one of their signals.
    Header { shares_signals: bool },
    /// A `Poster`.
    Cpu,
}

/// Queues that a card executes. Dropping them waits briefly for what is still posted.
#[derive(Debug)]
pub(crate) struct CardQueues {
    pub set: Arc<Set>,
    group: Group,
    _watch: Watch,
}

impl CardQueues {
    /// Every rank must call this.
    pub fn connect(
        group: &Group,
        fabric: &Fabric,
        writers: Writers,
        layout: Layout,
        shape: &Shape,
        tables: &Tables,
    ) -> Result<Self> {
        let rank = group.rank();
        let set = Set::new(fabric, fabric.bells(writers, layout), layout, shape, tables);
        let faced = exchange_numbers(group, shape, set.as_deref())?;
        let set = set?;

        // A companion faces itself, as does the queue to this rank.
        let connected = set.pairs.iter().enumerate().try_for_each(|(place, pair)| {
            let (peer, context, companion) = shape.locate(place);
            let (peer, number) =
                if companion { (rank, pair.number()) } else { (peer, faced[place]) };
            let turn = (peer != rank).then_some((rank + peer + context) as u32);
            Ok(pair.connect(&*fabric.path(peer, shape.class)?, number, turn)?)
        });
        group.agree("connecting queue pairs", connected)?;
        fabric.serve(&set);
        let watch = watch_queues(group.id(), Arc::new(View::new(set.clone())));
        Ok(Self { set, group: group.clone(), _watch: watch })
    }
}

/// Returns the number of the queue pair that each main queue faces: the queue of a context from rank A to
/// rank B faces the one from B to A. If any rank has no set, all fail.
fn exchange_numbers(group: &Group, shape: &Shape, set: Result<&Set, &Error>) -> Result<Vec<u32>> {
    let (mut faced, mut switchboard) =
        (Vec::with_capacity(shape.main_queues()), group.switchboard());
    let (width, at_once) = (shape.peers.len(), (MAX_NUMBERS / shape.ranks / shape.ranks).max(1));
    let all_peers: Vec<Vec<usize>> =
        switchboard.all_gather("listing peers", Ok(shape.peers.to_vec()), &|| false)?;
    for first in (0..shape.contexts).step_by(at_once) {
        let contexts = at_once.min(shape.contexts - first);
        let numbers = |set: &Set| {
            set.queues[first * width..][..contexts * width].iter().map(|it| it.number).collect()
        };
        let mine = set.map(numbers).map_err(Clone::clone);
        let all: Vec<Vec<u32>> = switchboard.all_gather("creating queue pairs", mine, &|| false)?;
        for context in 0..contexts {
            for &peer in &*shape.peers {
                let column = all_peers[peer].binary_search(&group.rank()).ok();
                let place = column.map(|column| context * all_peers[peer].len() + column);
                faced.push(*place.and_then(|place| all[peer].get(place)).ok_or_else(|| {
                    Error::Internal(format!("rank {peer} has no queue pair for this rank"))
                })?);
            }
        }
    }
    Ok(faced)
}

impl Drop for CardQueues {
    fn drop(&mut self) {
        self.group.drain_while(self.set.unfinished());
        self.set.watch_strays();
        self.group.card_fabric().inspect(|fabric| fabric.retire(&self.set));
    }
}

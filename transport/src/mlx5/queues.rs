//! Connecting a set of queues to every rank's.

use std::sync::Arc;

use genever_telemetry::{Watch, watch_queues};

use super::Fabric;
use super::set::Set;
use super::view::View;
use crate::error::Result;
use crate::group::Group;
use crate::queue::{Layout, Shape, Tables};

/// The most queue pair numbers, of all ranks together, in one exchange.
const MAX_NUMBERS: usize = 4 << 20;

/// Who posts to a set, which decides how it can be rung.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writers {
    /// NCCL's device code.
    Nccl,
    /// Kernels that use `genever.cuh`.
    Header,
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
        shape: Shape,
        tables: &Tables,
    ) -> Result<Self> {
        let (Shape { ranks, class, .. }, rank, main) = (shape, group.rank(), shape.main_queues());
        let set = Set::new(fabric, fabric.bells(writers, layout), layout, shape, tables);

        // The queue of a context from rank A to rank B faces the one from B to A.
        let (mut faced, mut switchboard) = (Vec::with_capacity(main), group.switchboard());
        let at_once = (MAX_NUMBERS / ranks / ranks).max(1) * ranks;
        for first in (0..main).step_by(at_once) {
            let places = first..main.min(first + at_once);
            let numbers =
                |set: &Arc<Set>| places.clone().map(|place| set.queues[place].number).collect();
            let mine = set.as_ref().map(numbers).map_err(Clone::clone);
            let all: Vec<Vec<u32>> =
                switchboard.all_gather("creating queue pairs", mine, &|| false)?;
            faced.extend((0..places.len()).map(|at| all[at % ranks][at - at % ranks + rank]));
        }
        drop(switchboard);
        let set = set?;

        // A companion faces itself, as does the queue to this rank.
        let connected = set.pairs.iter().enumerate().try_for_each(|(place, pair)| {
            let (peer, context, companion) = set.locate(place);
            let (peer, number) =
                if companion { (rank, pair.number()) } else { (peer, faced[place]) };
            let turn = (peer != rank).then_some((rank + peer + context) as u32);
            Ok(pair.connect(&*fabric.path(peer, class)?, number, turn)?)
        });
        group.agree("connecting queue pairs", connected)?;
        fabric.serve(&set);
        let watch = watch_queues(group.id(), Arc::new(View::new(set.clone())));
        Ok(Self { set, group: group.clone(), _watch: watch })
    }
}

impl Drop for CardQueues {
    fn drop(&mut self) {
        self.group.drain_while(self.set.unfinished());
        self.group.card_fabric().inspect(|fabric| fabric.retire(&self.set));
    }
}

//! Schedules of two levels: stores within a host, and queues along the rails between hosts.
//!
//! Each part has one *agent* on every host, and only its agents send it between hosts. The other ranks
//! of a host hand their share of the part to that agent, and get the result from it. So no byte enters
//! or leaves a host twice, and every NIC carries an equal share.
//!
//! | File | Job |
//! |---|---|
//! | `builder.rs` | Slots, and packing steps into few stages |
//! | `within_host.rs` | The two steps within a host: collecting at the agents, and sharing from them |
//! | `by_rank.rs` | Schedules with a part for each rank, whose agents talk to those of all other hosts |
//! | `by_rail.rs` | Schedules with a part for each rail: short all-reduces, trees, broadcasts and reductions to a root |
//! | `tree.rs` | The trees of hosts |

mod builder;
mod by_rail;
mod by_rank;
#[cfg(test)]
mod tests;
mod tree;
mod within_host;

use builder::{Builder, FIRST_QUEUE_SLOT};
use tree::Tree;

use super::{Cluster, Outline, Program};
use crate::Collective;

/// Over how many rails a vector is spread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rails {
    /// A short vector gains nothing from more, and one rail needs the fewest messages.
    One,
    All,
}

/// The schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TwoLevel {
    AllGather,
    ReduceScatter,
    AllToAll,
    /// An all-reduce of one hop between hosts: each sends its sum to all others.
    OneShot(Rails),
    /// An all-reduce of two hops, a reduce-scatter and an all-gather. It sends as few bytes as a ring.
    TwoShot,
    /// An all-reduce up and down two binary trees of hosts. No host is an inner node of both.
    Tree(Rails),
    Broadcast {
        root: u32,
        rails: Rails,
    },
    /// It is also the only schedule of its kind for a single host, and for hosts of one rank.
    Reduce {
        root: u32,
        rails: Rails,
    },
}

impl TwoLevel {
    /// Every schedule for this many ranks.
    pub fn all(ranks: u32) -> impl Iterator<Item = Self> {
        let by_rail = [Rails::One, Rails::All].into_iter().flat_map(move |rails| {
            let rooted = (0..ranks).flat_map(move |root| {
                [Self::Broadcast { root, rails }, Self::Reduce { root, rails }]
            });
            [Self::OneShot(rails), Self::Tree(rails)].into_iter().chain(rooted)
        });
        [Self::AllGather, Self::ReduceScatter, Self::AllToAll, Self::TwoShot]
            .into_iter()
            .chain(by_rail)
    }

    pub fn collective(self) -> Collective {
        match self {
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::AllToAll => Collective::AllToAll,
            Self::OneShot(_) | Self::TwoShot | Self::Tree(_) | Self::Reduce { .. } => {
                Collective::AllReduce
            }
            Self::Broadcast { .. } => Collective::Broadcast,
        }
    }

    /// For a schedule with a part for each rail: the ranks whose agents carry those parts.
    fn owners<'a>(&'a self, cluster: &'a Cluster) -> Option<&'a [u32]> {
        match self {
            Self::AllGather | Self::ReduceScatter | Self::AllToAll | Self::TwoShot => None,
            Self::Broadcast { root, rails: Rails::One }
            | Self::Reduce { root, rails: Rails::One } => Some(std::slice::from_ref(root)),
            Self::OneShot(Rails::One) | Self::Tree(Rails::One) => Some(&cluster.widest()[..1]),
            Self::OneShot(_) | Self::Tree(_) | Self::Broadcast { .. } | Self::Reduce { .. } => {
                Some(cluster.widest())
            }
        }
    }

    pub(super) fn program(self, cluster: &Cluster, rank: u32) -> Program {
        let owners = self.owners(cluster);
        // A variant is either a turn of the agents, or one of the two trees.
        let (turns, trees) = match self {
            Self::Tree(_) => (1, 2),
            Self::Broadcast { rails, .. } | Self::Reduce { rails, .. } => {
                (1, if rails == Rails::All && cluster.hosts() > 2 { 2 } else { 1 })
            }
            Self::OneShot(Rails::One) => (1, 1),
            _ => (cluster.turns(), 1),
        };
        let root = if let Self::Broadcast { root, .. } | Self::Reduce { root, .. } = self {
            root
        } else {
            0
        };
        let top = cluster.host_of(root);
        let build = |variant| {
            let mut builder = Builder::new(cluster, rank, variant % turns);
            let (owners, is_mirrored) = (owners.unwrap_or_default(), variant % trees == 1);
            match self {
                Self::AllGather => builder.all_gather(),
                Self::ReduceScatter => builder.reduce_scatter(),
                Self::AllToAll => builder.all_to_all(),
                Self::TwoShot => builder.two_shot(),
                Self::OneShot(_) => builder.one_shot(owners),
                Self::Tree(_) => builder.tree(owners, Tree::Binary { is_mirrored }),
                Self::Broadcast { rails: Rails::One, .. } => {
                    builder.broadcast(root, owners, Tree::Shallow { top })
                }
                Self::Broadcast { .. } => {
                    builder.broadcast(root, owners, Tree::Below { top, is_mirrored })
                }
                Self::Reduce { .. } => {
                    builder.reduce_to(root, owners, Tree::Below { top, is_mirrored })
                }
            }
            builder
        };
        let builders: Vec<_> = (0..turns * trees).map(build).collect();
        let (collective, ranks) = (self.collective(), cluster.ranks());
        let outline = Outline {
            collective,
            root,
            is_for_root: matches!(self, Self::Reduce { .. }),
            ranks: ranks as u32,
            registered: false,
            works_in_place: true,
            parts: owners.map_or(ranks, <[u32]>::len) as u32,
            store_slots: builders[0].store_slots,
            queue_slots: builders[0].queue_slots,
            first_queue_slot: FIRST_QUEUE_SLOT,
            has_partials: collective.reduces(),
        };
        Program { outline, variants: builders.into_iter().map(|builder| builder.stages).collect() }
    }
}

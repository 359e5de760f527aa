//! Choosing a schedule. The choice may depend only on what is the same on all ranks.

use crate::schedule::{Cluster, Rails, Schedule, ScheduleSpec, TwoLevel};
use crate::{Algorithm, Call, Collective};

/// The most thread blocks of a call.
pub const MAX_CHANNELS: usize = 32;
/// The largest host on which every rank may talk to every other.
const MAX_MESH_RANKS: usize = 32;
/// The largest host on which the root of a long broadcast sends to every rank itself.
const MAX_STAR_RANKS: usize = 8;
/// Beyond this many hosts a long all-reduce takes the trees. Their busiest NIC then carries at most 6% more
/// than a ring's, and their messages do not shrink as the job grows.
const MAX_TWO_SHOT_HOSTS: usize = 16;
/// Beyond this many hosts even the shortest all-reduce takes the trees.
const MAX_ONE_SHOT_HOSTS: usize = 64;
/// The longest vector that takes a single rail.
const MAX_ONE_RAIL_BYTES: usize = 32 << 10;
/// Up to these many bytes, sending everything to everyone costs a rank less than a second hop.
pub const MAX_ONE_SHOT_STORED: usize = 1 << 20;
const MAX_ONE_SHOT_POSTED: usize = 128 << 10;

/// How the ranks reach one another.
#[derive(Clone, Debug)]
pub struct Topology {
    pub cluster: Cluster,
    /// Whether every rank's kernels can store to every other rank's memory.
    pub mapped: bool,
    /// Whether the queue slots lie in pinned memory, because the link cannot reach the GPU's.
    pub pinned: bool,
}

impl Topology {
    /// Returns true if there are several hosts, and one of them has several ranks.
    pub fn has_two_levels(&self) -> bool {
        self.cluster.hosts() > 1 && self.cluster.widest().len() > 1
    }

    /// The most channels. Stores need many blocks to fill the link within a host. A network needs few, and
    /// is faster with long messages. If it needs pinned memory, it is too slow to wait for the stores.
    pub fn max_channels(&self) -> usize {
        match self {
            Self { mapped: true, .. } => MAX_CHANNELS,
            Self { pinned: false, .. } if self.has_two_levels() => 16,
            _ => 8,
        }
    }

    /// The shortest piece that is worth a channel. For direct stores it is one load for each thread
    /// of a block. For a queue it is a message that is long enough to outweigh the cost of posting
    /// it.
    pub fn min_piece_bytes(&self) -> usize {
        match self {
            Self { mapped: true, .. } => 8 << 10,
            Self { pinned: true, .. } => 64 << 10,
            _ if self.has_two_levels() => 16 << 10,
            _ => 128 << 10,
        }
    }

    /// The longest piece. From 512 KiB the engine would stripe it, and its signal would wait a round trip.
    pub fn max_piece_bytes(&self) -> usize {
        if self.pinned { 480 << 10 } else { usize::MAX }
    }

    /// Returns true if `call` should use registered buffers directly. For a short call, staging costs less
    /// than waiting for a peer to signal that its output is free.
    pub fn uses_windows(&self, call: &Call) -> bool {
        self.can_use_windows() && call.bytes() >= 4 * self.min_piece_bytes()
    }

    /// Returns true if any call uses registered buffers directly. With pinned queue slots none does, because
    /// the kernel stages faster than the engine would.
    pub fn can_use_windows(&self) -> bool {
        !self.has_two_levels() && !self.pinned
    }

    /// Every schedule that it may choose.
    pub fn schedules(&self) -> Vec<Schedule> {
        let ranks = self.cluster.ranks() as u32;
        let flat =
            ScheduleSpec::all(ranks).filter(|spec| self.can_use_windows() || !spec.registered);
        let two_level = TwoLevel::all(ranks);
        if self.has_two_levels() {
            return two_level.map(Schedule::TwoLevel).collect();
        }
        let is_tree = |it: &TwoLevel| {
            matches!(it, TwoLevel::Tree(Rails::All) | TwoLevel::Broadcast { rails: Rails::All, .. })
        };
        let trees = two_level.filter(|it| {
            matches!(it, TwoLevel::Reduce { .. }) || self.cluster.hosts() > 2 && is_tree(it)
        });
        flat.map(Schedule::Flat).chain(trees.map(Schedule::TwoLevel)).collect()
    }

    /// Returns the schedule for `call`. A flat one is for buffers that are not registered.
    pub fn choose(&self, call: &Call) -> Schedule {
        if self.has_two_levels() {
            return Schedule::TwoLevel(self.two_level(call));
        }
        let (ranks, hosts) = (self.cluster.ranks(), self.cluster.hosts());
        let root = if call.collective == Collective::Broadcast { call.root as u32 } else { 0 };
        let limit = if self.mapped { MAX_ONE_SHOT_STORED } else { MAX_ONE_SHOT_POSTED };
        let is_short = call.bytes().saturating_mul(ranks - 1) <= limit;
        let algorithm = match (call.algorithm, call.collective) {
            (Some(algorithm), _) => algorithm,
            (_, Collective::AllReduce)
                if hosts > MAX_ONE_SHOT_HOSTS || hosts > MAX_TWO_SHOT_HOSTS && !is_short =>
            {
                return Schedule::TwoLevel(TwoLevel::Tree(Rails::All));
            }
            (_, Collective::Broadcast) if hosts > MAX_ONE_SHOT_HOSTS || hosts > 2 && !is_short => {
                return Schedule::TwoLevel(TwoLevel::Broadcast { root, rails: Rails::All });
            }
            (_, Collective::AllReduce | Collective::Broadcast)
                if hosts == 1 && ranks > MAX_MESH_RANKS =>
            {
                Algorithm::Tree
            }
            // Through a queue, reading costs a round trip that writing does not.
            (_, Collective::AllReduce | Collective::ReduceScatter) if !is_short && self.mapped => {
                Algorithm::Pull
            }
            // Between two ranks, one hop sends no more bytes than two.
            (_, Collective::AllReduce) if !is_short && ranks > 2 => Algorithm::TwoShot,
            (_, Collective::Broadcast) if ranks > MAX_STAR_RANKS && !is_short => Algorithm::Tree,
            _ => Algorithm::OneShot,
        };
        let collective = call.collective;
        Schedule::Flat(ScheduleSpec {
            collective,
            algorithm,
            registered: false,
            root,
            ranks: ranks as u32,
        })
    }

    /// Returns the schedule for an all-reduce whose result only its root gets.
    pub fn choose_for_root(call: &Call) -> Schedule {
        Schedule::TwoLevel(TwoLevel::Reduce { root: call.root as u32, rails: rails_for(call) })
    }

    /// A call's own algorithm says how an all-reduce crosses between the hosts.
    fn two_level(&self, call: &Call) -> TwoLevel {
        let rails = rails_for(call);
        match (call.collective, call.algorithm) {
            (Collective::AllGather, _) => TwoLevel::AllGather,
            (Collective::ReduceScatter, _) => TwoLevel::ReduceScatter,
            (Collective::AllToAll, _) => TwoLevel::AllToAll,
            (Collective::Broadcast, _) => TwoLevel::Broadcast { root: call.root as u32, rails },
            (Collective::AllReduce, Some(Algorithm::OneShot)) => TwoLevel::OneShot(rails),
            (Collective::AllReduce, Some(Algorithm::TwoShot | Algorithm::Pull)) => {
                TwoLevel::TwoShot
            }
            (Collective::AllReduce, Some(Algorithm::Tree)) => TwoLevel::Tree(rails),
            (Collective::AllReduce, None) => self.all_reduce(call, rails),
        }
    }

    fn all_reduce(&self, call: &Call, rails: Rails) -> TwoLevel {
        let (hosts, widening) = (self.cluster.hosts(), call.datatype.widening());
        let sent = call.bytes().saturating_mul(widening * (hosts - 1));
        let is_short =
            |rails: usize| hosts <= MAX_ONE_SHOT_HOSTS && sent / rails <= MAX_ONE_SHOT_POSTED;
        // Between two hosts, one hop sends no more bytes than two, unless partial results are wider.
        let is_as_cheap = hosts == 2 && widening == 1;
        match rails {
            Rails::One if is_short(1) => TwoLevel::OneShot(Rails::One),
            _ if is_short(self.cluster.widest().len()) || is_as_cheap => {
                TwoLevel::OneShot(Rails::All)
            }
            _ if hosts <= MAX_TWO_SHOT_HOSTS => TwoLevel::TwoShot,
            _ => TwoLevel::Tree(rails),
        }
    }
}

fn rails_for(call: &Call) -> Rails {
    if call.bytes() <= MAX_ONE_RAIL_BYTES { Rails::One } else { Rails::All }
}

/// Says for the log how the collectives move their data.
impl std::fmt::Display for Topology {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let within = if self.cluster.stores { "store" } else { "use queues" };
        match self.cluster.hosts() {
            1 if self.mapped => write!(formatter, "store to all peers")?,
            _ if !self.has_two_levels() => write!(formatter, "use queues")?,
            hosts => write!(formatter, "on {hosts} hosts {within} within each host")?,
        }
        formatter.write_str(if self.pinned { ", and send from pinned memory" } else { "" })
    }
}

//! Adding up the counts of sources, open and closed, into a snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::sources::engine::SlowPaths;
use crate::status::{
    Collective, Counts, Engine, Group, Net, Path, Peer, PortQueue, Process, Queue,
};

/// The most queues in a snapshot, and the most connections.
const MAX_DETAILS: usize = 4096;

/// A group as it was registered.
#[derive(Clone)]
pub struct GroupInfo {
    pub rank: usize,
    pub ranks: usize,
    /// Names the link to a peer.
    pub link: Arc<dyn Fn(usize) -> String + Send + Sync>,
}

/// Sums that sources add to.
#[derive(Clone, Default)]
pub struct Tally {
    pub groups: BTreeMap<u32, GroupInfo>,
    /// By group and peer.
    pub peers: BTreeMap<(u32, usize), Counts>,
    /// Those of `peers` whose bytes are not all counted.
    pub unmeasured: BTreeSet<(u32, usize)>,
    /// By peer, link and direction.
    pub net: BTreeMap<(String, &'static str, &'static str), Counts>,
    pub collectives: BTreeMap<&'static str, Collective>,
    pub verdicts: BTreeSet<String>,
    pub ports: Vec<PortQueue>,
    /// By GPU. Times are added as durations, because a sum of floats depends on its order and could
    /// fall when an engine closes, which Prometheus would take for a reset.
    pub engines: BTreeMap<String, (Engine, SlowPaths)>,
    /// Whether single queues and connections are kept.
    pub detailed: bool,
    queues: Vec<(u32, Queue)>,
    connections: Vec<Net>,
    /// By peer and interface.
    paths: BTreeMap<(String, String), Path>,
    omitted: u64,
}

impl Tally {
    pub fn list_queue(&mut self, group: u32, queue: Queue) {
        if self.has_room(self.queues.len(), &queue.counts) {
            self.queues.push((group, queue));
        }
    }

    pub fn list_connection(&mut self, connection: Net) {
        if self.has_room(self.connections.len(), &connection.counts) {
            self.connections.push(connection);
        }
    }

    /// Adds a path. Several ranks of one host may be reached over it, and it shows the state in which it is used.
    pub fn add_path(&mut self, mut path: Path) {
        let sum = self.paths.entry((path.peer.clone(), path.interface.clone())).or_default();
        if path.connections >= sum.connections {
            std::mem::swap(sum, &mut path);
        }
        sum.connections += path.connections;
        sum.bytes += path.bytes;
        sum.moves += path.moves;
    }

    /// Returns true if one more queue or connection can be listed, and otherwise counts it as
    /// omitted. Half of the room is reserved for those that are stalled or have failed.
    fn has_room(&mut self, listed: usize, counts: &Counts) -> bool {
        let room = if counts.stalled + counts.errors > 0 { MAX_DETAILS } else { MAX_DETAILS / 2 };
        self.omitted += u64::from(self.detailed && listed >= room);
        self.detailed && listed < room
    }

    /// Zeroes `in_flight` and `stalled`, and forgets the peers of closed groups. It is called after
    /// a closed source has added its last counts.
    pub fn clear_gauges(&mut self) {
        self.peers.retain(|(group, _), _| self.groups.contains_key(group));
        self.unmeasured.retain(|(group, _)| self.groups.contains_key(group));
        for counts in self.peers.values_mut().chain(self.net.values_mut()) {
            (counts.in_flight, counts.stalled) = (0, 0);
        }
        self.engines.values_mut().for_each(|(engine, _)| engine.stalled = 0);
    }

    pub fn into_snapshot(self, identity: Process) -> Process {
        let group = |(&id, GroupInfo { rank, ranks, link }): (&u32, &GroupInfo)| {
            let peer = |(&(_, peer), &counts): (&(u32, usize), &Counts)| Peer {
                peer,
                link: link(peer),
                counts,
                bytes_unmeasured: self.unmeasured.contains(&(id, peer)),
            };
            let queues = self.queues.iter().filter(|(group, _)| *group == id);
            Group {
                id,
                rank: *rank,
                ranks: *ranks,
                peers: self.peers.range((id, 0)..=(id, usize::MAX)).map(peer).collect(),
                queues: queues.map(|(_, queue)| queue.clone()).collect(),
            }
        };
        let groups: Vec<_> = self.groups.iter().map(group).collect();
        let net = self.net.into_iter().map(|((peer, link, direction), counts)| Net {
            peer,
            link: link.to_owned(),
            direction: direction.to_owned(),
            number: None,
            counts,
        });
        let engines = self.engines.into_values().map(|(engine, times)| Engine {
            cpu_seconds: times.cpu.as_secs_f64(),
            private_kernel_seconds: times.private_kernel.as_secs_f64(),
            ..engine
        });
        Process {
            rank: identity.rank.or(groups.first().map(|group| group.rank)),
            groups,
            net: net.collect(),
            connections: self.connections,
            paths: self.paths.into_values().collect(),
            collectives: self.collectives.into_values().collect(),
            ports: self.ports,
            verdicts: self.verdicts.into_iter().collect(),
            engines: engines.collect(),
            omitted: self.omitted,
            ..identity
        }
    }
}

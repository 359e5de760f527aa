//! The flat algorithms.

use super::Span::{Input, Output, Partial, Slot};
use super::{Algorithm, Fetch, Message, Move, Phase, Reduction, ScheduleSpec, Span};
use crate::Collective;

/// A tree's slots: one for each child, one for what goes up, and one for what comes down.
const UP: u32 = 2;
const DOWN: u32 = 3;

impl ScheduleSpec {
    /// How many parts the longer buffer has.
    pub fn parts(&self) -> u32 {
        match (self.collective, self.algorithm) {
            (Collective::Broadcast, _) => 1,
            (Collective::AllReduce, Algorithm::OneShot | Algorithm::Tree) => 1,
            _ => self.ranks,
        }
    }

    /// How many slots a round uses on each rank, at most.
    pub fn slots(&self) -> u32 {
        let peers = self.ranks - 1;
        match (self.collective, self.algorithm, self.registered) {
            (Collective::Broadcast, ..) => 1,
            (Collective::AllReduce, Algorithm::Tree, _) => DOWN + 1,
            (Collective::AllReduce, Algorithm::TwoShot | Algorithm::Pull, false) => 3 * peers + 1,
            (Collective::AllReduce, Algorithm::OneShot, _) | (Collective::AllGather, _, false) => {
                peers + 1
            }
            (Collective::ReduceScatter | Collective::AllToAll, _, false) => 2 * peers.max(1),
            (Collective::AllReduce | Collective::ReduceScatter, _, true) => peers.max(1),
            (Collective::AllGather | Collective::AllToAll, _, true) => 1,
        }
    }

    /// Whether slots must have room for partial results.
    pub fn has_partials(&self) -> bool {
        (self.collective, self.algorithm) == (Collective::AllReduce, Algorithm::Tree)
    }

    /// The schedule of `rank`.
    pub fn phases(&self, rank: u32) -> Vec<Phase> {
        let builder = ScheduleBuilder { spec: *self, me: rank };
        let mut phases = match (self.collective, self.algorithm) {
            (Collective::AllReduce, Algorithm::OneShot) => builder.one_shot(),
            (Collective::AllReduce, Algorithm::TwoShot | Algorithm::Pull) => builder.two_shot(),
            (Collective::AllReduce, Algorithm::Tree) => builder.tree(),
            (Collective::ReduceScatter, _) if builder.pulls() => builder.pull_and_release(),
            (Collective::ReduceScatter, _) => builder.reduce_scatter(),
            (Collective::AllGather, _) => builder.exchange(|_| rank),
            (Collective::AllToAll, _) => builder.exchange(|receiver| receiver),
            (Collective::Broadcast, Algorithm::Tree) => builder.broadcast(2),
            (Collective::Broadcast, _) => builder.broadcast(self.ranks),
        };
        phases.retain(|phase| *phase != Phase::default());
        phases
    }
}

fn signal(peer: u32) -> Message {
    Message { peer, data: None, via: None }
}

fn put(peer: u32, part: u32, from: Span, to: Span, via: Option<u32>) -> Message {
    Message { peer, data: Some(Move { part, from, to }), via }
}

/// Builds the schedule of the rank `me`.
struct ScheduleBuilder {
    spec: ScheduleSpec,
    me: u32,
}

impl ScheduleBuilder {
    /// The other ranks, starting after this one, so that the ranks do not all send to the same peer
    /// at once.
    fn peers(&self) -> impl Iterator<Item = u32> {
        (1..self.spec.ranks).map(|distance| (self.me + distance) % self.spec.ranks)
    }

    /// The slot that `owner` keeps for `other`. Slots come in rows, each with one slot for every
    /// other rank.
    fn slot(&self, row: u32, owner: u32, other: u32) -> u32 {
        row * (self.spec.ranks - 1) + other - u32::from(other > owner)
    }

    /// The first slot after `rows` rows.
    fn after(&self, rows: u32) -> u32 {
        rows * (self.spec.ranks - 1)
    }

    fn unless_registered(&self, slot: u32) -> Option<u32> {
        (!self.spec.registered).then_some(slot)
    }

    fn to_all(&self, message: impl Fn(u32) -> Message) -> Phase {
        Phase { sends: self.peers().map(message).collect(), ..Phase::default() }
    }

    fn wait_for_all(&self) -> Phase {
        Phase { waits: self.peers().collect(), ..Phase::default() }
    }

    /// Waits for the first row of slots, and reduces it with this rank's input in the order of the ranks.
    fn reduce_arrivals(&self, part: u32) -> Phase {
        let me = self.me;
        let term = |rank| if rank == me { Input(part) } else { Slot(self.slot(0, me, rank)) };
        let terms = (0..self.spec.ranks).map(term).collect();
        Phase {
            reduction: Some(Reduction { part, terms, to: Output(part) }),
            ..self.wait_for_all()
        }
    }

    /// The one-shot all-reduce. Its input is always staged: in place, the result would overwrite an
    /// input that a queue may still be reading.
    fn one_shot(&self) -> Vec<Phase> {
        let inbox = |peer| Slot(self.slot(0, peer, self.me));
        let sends = self.to_all(|peer| put(peer, 0, Input(0), inbox(peer), Some(self.after(1))));
        vec![sends, self.reduce_arrivals(0)]
    }

    fn pulls(&self) -> bool {
        self.spec.algorithm == Algorithm::Pull && self.spec.registered
    }

    /// The pulling reduce-scatter. It ends with an exchange of signals, because a rank may finish
    /// only when the others have read its input.
    fn pull_and_release(&self) -> Vec<Phase> {
        let mut phases = self.reduce_scatter();
        phases[1].sends = self.peers().map(signal).collect();
        phases.push(self.wait_for_all());
        phases
    }

    fn reduce_scatter(&self) -> Vec<Phase> {
        if self.pulls() {
            // A peer's input is ready once the peer has begun.
            let fetch = |peer| Fetch { peer, via: self.slot(0, self.me, peer) };
            let fetches = self.peers().map(fetch).collect();
            return vec![self.to_all(signal), Phase { fetches, ..self.reduce_arrivals(self.me) }];
        }
        let scatter = self.to_all(|peer| {
            let via = self.unless_registered(self.slot(1, self.me, peer));
            put(peer, peer, Input(peer), Slot(self.slot(0, peer, self.me)), via)
        });
        vec![scatter, self.reduce_arrivals(self.me)]
    }

    fn two_shot(&self) -> Vec<Phase> {
        let me = self.me;
        let registered = self.spec.registered;
        let mut phases = self.reduce_scatter();
        let share = |peer| {
            let to = if registered { Output(me) } else { Slot(self.slot(2, peer, me)) };
            put(peer, me, Output(me), to, self.unless_registered(self.after(3)))
        };
        phases[1].sends = self.peers().map(share).collect();
        let collect =
            |peer| Move { part: peer, from: Slot(self.slot(2, me, peer)), to: Output(peer) };
        let copies = self.peers().filter(|_| !registered).map(collect).collect();
        phases.push(Phase { copies, ..self.wait_for_all() });
        phases
    }

    /// Gives each rank one part of this rank's input, as part `me` of its output.
    fn exchange(&self, part_for: impl Fn(u32) -> u32) -> Vec<Phase> {
        let me = self.me;
        let own = Move { part: part_for(me), from: Input(part_for(me)), to: Output(me) };
        let send = |peer, to, via| put(peer, part_for(peer), Input(part_for(peer)), to, via);
        if self.spec.registered {
            // A peer's output is free once the peer has begun.
            let sends = self.peers().map(|peer| send(peer, Output(me), None)).collect();
            let last = Phase { copies: vec![own], ..self.wait_for_all() };
            return vec![self.to_all(signal), Phase { sends, ..self.wait_for_all() }, last];
        }
        let gathers = self.spec.collective == Collective::AllGather;
        let via = |peer| if gathers { self.after(1) } else { self.slot(1, me, peer) };
        let sends = self.to_all(|peer| send(peer, Slot(self.slot(0, peer, me)), Some(via(peer))));
        let collect = |peer| {
            let part = if gathers { peer } else { me };
            Move { part, from: Slot(self.slot(0, me, peer)), to: Output(peer) }
        };
        let last = Phase { copies: self.peers().map(collect).collect(), ..self.wait_for_all() };
        vec![sends, Phase { copies: vec![own], ..Phase::default() }, last]
    }

    /// This rank's parent and children, in a heap that starts at the root.
    fn parent_and_children(&self, fan_out: u32) -> (Option<u32>, Vec<u32>) {
        let [ranks, root, fan_out] = [self.spec.ranks, self.spec.root, fan_out].map(u64::from);
        let place = (u64::from(self.me) + ranks - root) % ranks;
        let rank = |place: u64| ((place + root) % ranks) as u32;
        let children = place * fan_out + 1..ranks.min((place + 1) * fan_out + 1);
        (place.checked_sub(1).map(|place| rank(place / fan_out)), children.map(rank).collect())
    }

    /// Passes the root's output down to `children`, through `slot` unless the output is registered.
    fn pass_down(&self, parent: Option<u32>, children: &[u32], slot: u32) -> [Phase; 2] {
        let target = if self.spec.registered { Output(0) } else { Slot(slot) };
        let forward = |&child: &u32| match parent {
            Some(_) => put(child, 0, target, target, None),
            None => put(child, 0, Output(0), target, self.unless_registered(slot)),
        };
        let sends = children.iter().map(forward).collect();
        let keep = parent.filter(|_| !self.spec.registered);
        let copies = Vec::from_iter(keep.map(|_| Move { part: 0, from: target, to: Output(0) }));
        [
            Phase { waits: Vec::from_iter(parent), sends, ..Phase::default() },
            Phase { copies, ..Phase::default() },
        ]
    }

    /// Ready signals go up the tree to the root, which thus learns that all ranks have begun. The
    /// data then goes down.
    fn broadcast(&self, fan_out: u32) -> Vec<Phase> {
        let (parent, children) = self.parent_and_children(fan_out);
        let own = parent.is_none().then_some(Move { part: 0, from: Input(0), to: Output(0) });
        let down = self.pass_down(parent, &children, 0);
        let copies = Vec::from_iter(own);
        let sends = Vec::from_iter(parent.map(signal));
        [Phase { waits: children, copies, sends, ..Phase::default() }]
            .into_iter()
            .chain(down)
            .collect()
    }

    fn tree(&self) -> Vec<Phase> {
        let (parent, children) = self.parent_and_children(2);
        // A leaf sends its elements as they are.
        let inbox = |child: u32| {
            let slot = (child - 1) % 2;
            if 2 * child + 1 < self.spec.ranks { Partial(slot) } else { Slot(slot) }
        };
        let terms = [Input(0)].into_iter().chain(children.iter().copied().map(inbox)).collect();
        let (to, send) = match parent {
            None => (Some(Output(0)), None),
            Some(parent) if children.is_empty() => {
                (None, Some(put(parent, 0, Input(0), inbox(self.me), self.unless_registered(UP))))
            }
            Some(parent) => {
                (Some(Partial(UP)), Some(put(parent, 0, Partial(UP), inbox(self.me), None)))
            }
        };
        let down = self.pass_down(parent, &children, DOWN);
        let reduction = to.map(|to| Reduction { part: 0, terms, to });
        let up =
            Phase { waits: children, reduction, sends: Vec::from_iter(send), ..Phase::default() };
        [up].into_iter().chain(down).collect()
    }
}

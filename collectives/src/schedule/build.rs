//! The algorithms.

use super::Span::{Input, Output, Partial, Slot};
use super::{Algorithm, Fetch, Message, Move, Phase, Reduction, Shape, Span};
use crate::Collective;

/// A tree's slots: one for each child, one for what goes up, and one for what comes down.
const UP: u32 = 2;
const DOWN: u32 = 3;

impl Shape {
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
        let view = View { shape: *self, me: rank };
        let mut phases = match (self.collective, self.algorithm) {
            (Collective::AllReduce, Algorithm::OneShot) => view.one_shot(),
            (Collective::AllReduce, Algorithm::TwoShot | Algorithm::Pull) => view.two_shot(),
            (Collective::AllReduce, Algorithm::Tree) => view.tree(),
            (Collective::ReduceScatter, _) if view.pulls() => view.pull_and_release(),
            (Collective::ReduceScatter, _) => view.reduce_scatter(),
            (Collective::AllGather, _) => view.exchange(|_| rank),
            (Collective::AllToAll, _) => view.exchange(|receiver| receiver),
            (Collective::Broadcast, Algorithm::Tree) => view.broadcast(2),
            (Collective::Broadcast, _) => view.broadcast(self.ranks),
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

/// A schedule as one rank sees it.
struct View {
    shape: Shape,
    me: u32,
}

impl View {
    /// Starting after this rank, so that not all address the same peer at once.
    fn peers(&self) -> impl Iterator<Item = u32> {
        (1..self.shape.ranks).map(|distance| (self.me + distance) % self.shape.ranks)
    }

    /// The slot of `owner` that stands for `other`, in one of several rows of slots.
    fn slot(&self, row: u32, owner: u32, other: u32) -> u32 {
        row * (self.shape.ranks - 1) + other - u32::from(other > owner)
    }

    /// The first slot after `rows` rows.
    fn after(&self, rows: u32) -> u32 {
        rows * (self.shape.ranks - 1)
    }

    fn unless_registered(&self, slot: u32) -> Option<u32> {
        (!self.shape.registered).then_some(slot)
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
        let terms = (0..self.shape.ranks).map(term).collect();
        Phase {
            reduction: Some(Reduction { part, terms, to: Output(part) }),
            ..self.wait_for_all()
        }
    }

    /// Always staged: in place, the result would overwrite an input that a queue may still be reading.
    fn one_shot(&self) -> Vec<Phase> {
        let inbox = |peer| Slot(self.slot(0, peer, self.me));
        let sends = self.to_all(|peer| put(peer, 0, Input(0), inbox(peer), Some(self.after(1))));
        vec![sends, self.reduce_arrivals(0)]
    }

    fn pulls(&self) -> bool {
        self.shape.algorithm == Algorithm::Pull && self.shape.registered
    }

    /// A rank may end only when the others have read its input.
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
        let (me, registered) = (self.me, self.shape.registered);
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
        if self.shape.registered {
            // A peer's output is free once the peer has begun.
            let sends = self.peers().map(|peer| send(peer, Output(me), None)).collect();
            let last = Phase { copies: vec![own], ..self.wait_for_all() };
            return vec![self.to_all(signal), Phase { sends, ..self.wait_for_all() }, last];
        }
        let gathers = self.shape.collective == Collective::AllGather;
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
    fn family(&self, fan_out: u32) -> (Option<u32>, Vec<u32>) {
        let [ranks, root, fan_out] = [self.shape.ranks, self.shape.root, fan_out].map(u64::from);
        let place = (u64::from(self.me) + ranks - root) % ranks;
        let rank = |place: u64| ((place + root) % ranks) as u32;
        let children = place * fan_out + 1..ranks.min((place + 1) * fan_out + 1);
        (place.checked_sub(1).map(|place| rank(place / fan_out)), children.map(rank).collect())
    }

    /// Passes the root's output down to `children`, through `slot` unless the output is registered.
    fn pass_down(&self, parent: Option<u32>, children: &[u32], slot: u32) -> [Phase; 2] {
        let landing = if self.shape.registered { Output(0) } else { Slot(slot) };
        let forward = |&child: &u32| match parent {
            Some(_) => put(child, 0, landing, landing, None),
            None => put(child, 0, Output(0), landing, self.unless_registered(slot)),
        };
        let sends = children.iter().map(forward).collect();
        let keep = parent.filter(|_| !self.shape.registered);
        let copies = Vec::from_iter(keep.map(|_| Move { part: 0, from: landing, to: Output(0) }));
        [
            Phase { waits: Vec::from_iter(parent), sends, ..Phase::default() },
            Phase { copies, ..Phase::default() },
        ]
    }

    /// Word that all have begun goes up, and the data comes down.
    fn broadcast(&self, fan_out: u32) -> Vec<Phase> {
        let (parent, children) = self.family(fan_out);
        let own = parent.is_none().then_some(Move { part: 0, from: Input(0), to: Output(0) });
        let down = self.pass_down(parent, &children, 0);
        let (copies, sends) = (Vec::from_iter(own), Vec::from_iter(parent.map(signal)));
        [Phase { waits: children, copies, sends, ..Phase::default() }]
            .into_iter()
            .chain(down)
            .collect()
    }

    fn tree(&self) -> Vec<Phase> {
        let (parent, children) = self.family(2);
        // A leaf sends its elements as they are.
        let inbox = |child: u32| {
            let slot = (child - 1) % 2;
            if 2 * child + 1 < self.shape.ranks { Partial(slot) } else { Slot(slot) }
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

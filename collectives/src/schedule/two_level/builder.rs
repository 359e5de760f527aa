//! Writing one rank's stages: numbering slots, and packing steps into as few stages as their order allows.

use std::collections::HashSet;

use super::within_host::SlotSet;
use crate::schedule::{Cluster, Message, Move, Phase, Reduction, Span, Stage};

/// Queue slots are numbered from here, so that both kinds can be reserved as the schedule grows.
pub const FIRST_QUEUE_SLOT: u32 = 1 << 24;

/// One part, as one host handles it.
#[derive(Clone, Copy, Debug)]
pub struct Duty {
    pub part: u32,
    pub agent: u32,
    /// Its index among the parts of its list that have this agent.
    pub seat: u32,
}

/// The kinds of step, in their order within a phase.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Kind {
    Wait,
    Reduce,
    Copy,
    Send,
}

/// Builds the stages of the rank `me`. All ranks reserve the same slots in the same order, so each knows
/// where its messages go.
pub struct Builder<'a> {
    pub cluster: &'a Cluster,
    pub me: u32,
    pub host: usize,
    turn: u32,
    pub stages: Vec<Stage>,
    latest: Option<Kind>,
    pub store_slots: u32,
    pub queue_slots: u32,
    /// The slots of the steps within the host, which alternate between two sets.
    pub sets: Vec<SlotSet>,
    pub steps_within_host: usize,
    /// Whether there are more than two such steps.
    pub reuses_sets: bool,
}

impl<'a> Builder<'a> {
    pub fn new(cluster: &'a Cluster, me: u32, turn: u32) -> Self {
        Self {
            cluster,
            me,
            host: cluster.host_of(me),
            turn,
            stages: Vec::new(),
            latest: None,
            store_slots: 0,
            queue_slots: 0,
            sets: Vec::new(),
            steps_within_host: 0,
            reuses_sets: false,
        }
    }

    /// Returns how `host` handles `parts`, each of which is a part's number and its owner.
    pub fn duties(&self, host: usize, parts: impl Iterator<Item = (u32, u32)>) -> Vec<Duty> {
        let mut duties: Vec<Duty> = Vec::new();
        for (part, owner) in parts {
            let agent = self.cluster.agent(host, owner, self.turn);
            let seat = duties.iter().filter(|duty| duty.agent == agent).count() as u32;
            duties.push(Duty { part, agent, seat });
        }
        duties
    }

    /// Reserves `count` slots for messages between hosts, and returns the first.
    pub fn reserve_for_queues(&mut self, count: u32) -> u32 {
        self.queue_slots += count;
        FIRST_QUEUE_SLOT + self.queue_slots - count
    }

    /// Reserves `count` slots for messages within a host, and returns the first.
    pub fn reserve_within_host(&mut self, count: u32) -> u32 {
        if !self.cluster.stores {
            return self.reserve_for_queues(count);
        }
        self.store_slots += count;
        self.store_slots - count
    }

    /// Returns the stage for a step of this kind: the last one, if the step may still follow in it.
    fn stage_for(&mut self, kind: Kind) -> &mut Stage {
        if self.latest.replace(kind).is_none_or(|latest| latest >= kind) {
            self.stages.push(Stage::default());
        }
        self.stages.last_mut().expect("the first step adds a stage")
    }

    fn phase_for(&mut self, kind: Kind) -> &mut Phase {
        &mut self.stage_for(kind).phase
    }

    /// Waits for one signal of each of `peers`, however often it is named.
    pub fn wait(&mut self, peers: impl IntoIterator<Item = u32>) {
        let peers = distinct(peers);
        if !peers.is_empty() {
            self.phase_for(Kind::Wait).waits = peers;
        }
    }

    pub fn reduce(&mut self, part: u32, terms: Vec<Span>, to: Span) {
        self.phase_for(Kind::Reduce).reduction = Some(Reduction { part, terms, to });
    }

    /// Makes copies that do not depend on one another.
    pub fn copy(&mut self, moves: impl IntoIterator<Item = Move>) {
        let moves: Vec<_> = moves.into_iter().filter(|it| it.from != it.to).collect();
        if !moves.is_empty() {
            self.phase_for(Kind::Copy).copies = moves;
        }
    }

    /// Sends `data`, and then one signal to each of its receivers.
    pub fn send(&mut self, data: Vec<(u32, Move)>) {
        self.send_and_signal(data, []);
    }

    pub fn signal(&mut self, peers: impl IntoIterator<Item = u32>) {
        self.send_and_signal(Vec::new(), peers);
    }

    /// Sends `data`, and then one signal to each of its receivers and of `others`.
    pub fn send_and_signal(
        &mut self,
        data: Vec<(u32, Move)>,
        others: impl IntoIterator<Item = u32>,
    ) {
        let receivers = distinct(data.iter().map(|&(peer, _)| peer));
        let peers = distinct(receivers.iter().copied().chain(others));
        let message = |(peer, data)| Message { peer, data: Some(data), via: None };
        let mut messages: Vec<_> = data.into_iter().map(message).collect();
        if messages.len() > receivers.len() {
            let stage = self.stage_for(Kind::Send);
            stage.phase.sends = std::mem::take(&mut messages);
            stage.is_silent = true;
        }
        let signal = |&peer| Message { peer, data: None, via: None };
        messages.extend(peers[messages.len()..].iter().map(signal));
        if !messages.is_empty() {
            self.phase_for(Kind::Send).sends = messages;
        }
    }

    /// Puts what this host contributes to each part into a queue slot. An item is the part, its terms
    /// and the slot. Returns the spans, which are as [`contribution`] says.
    pub fn contribute(&mut self, items: Vec<(u32, Vec<Span>, u32)>) -> Vec<Span> {
        let (mut spans, mut copies) = (Vec::new(), Vec::new());
        for (part, terms, slot) in items {
            let to = contribution(terms.len(), slot);
            match terms[..] {
                [from] => copies.push(Move { part, from, to }),
                _ => self.reduce(part, terms, to),
            }
            spans.push(to);
        }
        self.copy(copies);
        spans
    }
}

/// Returns the span in `slot` for the reduction of this many terms. A lone input travels as it is, which
/// for 16-bit floats is half the bytes of a partial result.
pub fn contribution(terms: usize, slot: u32) -> Span {
    if terms == 1 { Span::Slot(slot) } else { Span::Partial(slot) }
}

/// Returns the span in `slot` that can take a copy of `source`.
pub fn like(source: Span, slot: u32) -> Span {
    if matches!(source, Span::Partial(_)) { Span::Partial(slot) } else { Span::Slot(slot) }
}

/// Returns the first occurrence of each peer, in their order.
fn distinct(peers: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let mut seen = HashSet::new();
    peers.into_iter().filter(|&peer| seen.insert(peer)).collect()
}

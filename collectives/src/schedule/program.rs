//! The form in which runners and the checker take a schedule of either family.

use super::two_level::TwoLevel;
use super::{Cluster, Message, Move, Phase, ScheduleSpec, Span};
use crate::Collective;

/// Names a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    /// It treats all peers alike.
    Flat(ScheduleSpec),
    /// It knows the hosts.
    TwoLevel(TwoLevel),
}

/// A phase, and whether its messages carry signals.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    pub phase: Phase,
    /// If true, the messages are data alone, and several may go to one peer. The next signal to that
    /// peer covers them.
    pub is_silent: bool,
}

/// What is the same in the programs of all ranks.
///
/// Slots are of two kinds. *Queue slots* may be the source or the target of any message, and may hold
/// partial results. *Store slots* are reached only by the stores of ranks of the same host. So the
/// first kind can lie in pinned memory, where sockets reach it, while the second stays on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outline {
    pub collective: Collective,
    pub root: u32,
    /// Whether only the root has an output.
    pub is_for_root: bool,
    pub ranks: u32,
    pub registered: bool,
    pub works_in_place: bool,
    /// How many parts the longer buffer has.
    pub parts: u32,
    /// They are numbered from 0.
    pub store_slots: u32,
    /// They are numbered from `first_queue_slot`.
    pub queue_slots: u32,
    pub first_queue_slot: u32,
    pub has_partials: bool,
}

impl Outline {
    /// Returns the index among the queue slots of `slot`, if it is one.
    pub fn queue_slot(&self, slot: u32) -> Option<u32> {
        slot.checked_sub(self.first_queue_slot)
    }
}

impl From<&ScheduleSpec> for Outline {
    fn from(spec: &ScheduleSpec) -> Self {
        Self {
            collective: spec.collective,
            root: spec.root,
            is_for_root: false,
            ranks: spec.ranks,
            registered: spec.registered,
            works_in_place: spec.works_in_place(),
            parts: spec.parts(),
            store_slots: 0,
            queue_slots: spec.slots(),
            first_queue_slot: 0,
            has_partials: spec.has_partials(),
        }
    }
}

/// One rank's share of a schedule.
#[derive(Clone, Debug)]
pub struct Program {
    pub outline: Outline,
    /// Successive pieces take these in turn, so that work which one round cannot spread evenly is even
    /// over several.
    pub variants: Vec<Vec<Stage>>,
}

impl Schedule {
    pub fn program(&self, cluster: &Cluster, rank: u32) -> Program {
        match self {
            Self::Flat(spec) => {
                let stage = |phase| Stage { phase, is_silent: false };
                let stages = spec.phases(rank).into_iter().map(stage).collect();
                Program { outline: spec.into(), variants: vec![stages] }
            }
            Self::TwoLevel(two_level) => two_level.program(cluster, rank),
        }
    }
}

impl Program {
    /// The stages for piece number `piece`.
    pub fn variant(&self, piece: usize) -> &[Stage] {
        &self.variants[piece % self.variants.len()]
    }

    /// The ranks that it sends to or fetches from, with repeats.
    pub fn peers(&self) -> impl Iterator<Item = u32> {
        self.variants.iter().flatten().flat_map(|Stage { phase, .. }| {
            let sent_to = phase.sends.iter().map(|message| message.peer);
            sent_to.chain(phase.fetches.iter().map(|fetch| fetch.peer))
        })
    }
}

impl Stage {
    /// The data that this stage moves between its rank and others, each with that other rank.
    pub fn transfers(&self) -> impl Iterator<Item = (u32, Move)> {
        let Phase { fetches, reduction, sends, .. } = &self.phase;
        let part = reduction.as_ref().map_or(0, |reduction| reduction.part);
        let fetched = fetches.iter().map(move |fetch| {
            (fetch.peer, Move { part, from: Span::Input(part), to: Span::Slot(fetch.via) })
        });
        sends.iter().filter_map(|&Message { peer, data, .. }| Some((peer, data?))).chain(fetched)
    }
}

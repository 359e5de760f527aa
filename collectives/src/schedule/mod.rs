//! Schedules: what each rank does in one round of a collective, as data.
//!
//! The vectors are divided into parts, and a round moves one piece of every part. A rank's schedule is a
//! list of [`Phase`]s over [`Span`]s, with no sizes or addresses, so one proof by [`check`] holds for
//! every count and type.
//!
//! The public schedules are *flat*: they treat all peers alike. A communicator with several ranks on each
//! of several hosts runs schedules of two levels instead, which are made of the same phases.
//!
//! # Scratch memory needs no credits
//!
//! Rounds alternate between two sets of slots, and in every schedule no rank ends a round before all
//! have begun it. A rank that writes to a slot in round `k + 2` has ended round `k + 1`. So every rank
//! has begun that round and ended round `k`, the last to use these slots, and has had all its messages.
//! That holds from one call to the next, whatever their schedules.

mod build;
mod check;
mod cluster;
mod program;
mod two_level;

// The name that this type had in release 0.1.0, which programs may still use.
pub use ScheduleSpec as Shape;
pub use check::{Flaw, check};
pub(crate) use cluster::Cluster;
pub(crate) use program::{Outline, Program, Schedule, Stage};
pub(crate) use two_level::{Rails, TwoLevel};

use crate::Collective;

/// How a collective moves its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Data goes straight to whoever needs it, in one hop.
    OneShot,
    /// A reduce-scatter and an all-gather of one hop each: the least traffic.
    TwoShot,
    /// Up and down a binary tree: three connections a rank, whatever the job's size.
    Tree,
    /// Each rank reduces its part straight from the others' inputs: the least memory traffic. It needs
    /// windows, and without them the call takes the same parts through scratch memory.
    Pull,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 4] = [Self::OneShot, Self::TwoShot, Self::Tree, Self::Pull];

    /// Whether there is such a schedule for `collective`.
    pub fn serves(self, collective: Collective) -> bool {
        match self {
            Self::OneShot => true,
            Self::TwoShot => collective == Collective::AllReduce,
            Self::Tree => matches!(collective, Collective::AllReduce | Collective::Broadcast),
            Self::Pull => collective.reduces(),
        }
    }

    /// Its name in messages and options.
    pub fn name(self) -> &'static str {
        match self {
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
            Self::Tree => "tree",
            Self::Pull => "pull",
        }
    }
}

impl std::fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Specifies a schedule: [`ScheduleSpec::phases`] builds it for any rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "Shape")]
pub struct ScheduleSpec {
    /// The collective.
    pub collective: Collective,
    /// The algorithm.
    pub algorithm: Algorithm,
    /// Whether the input and the output lie in windows, at the same offsets on every rank.
    pub registered: bool,
    /// A broadcast's root, and otherwise 0.
    pub root: u32,
    /// The number of ranks.
    pub ranks: u32,
}

impl ScheduleSpec {
    /// Every schedule for this many ranks.
    pub fn all(ranks: u32) -> impl Iterator<Item = Self> {
        let pairs = Collective::ALL.into_iter().flat_map(|it| Algorithm::ALL.map(|how| (it, how)));
        pairs.filter(|&(it, how)| how.serves(it)).flat_map(move |(collective, algorithm)| {
            let roots = if collective == Collective::Broadcast { ranks } else { 1 };
            (0..roots).flat_map(move |root| {
                [false, true].map(|registered| Self {
                    collective,
                    algorithm,
                    registered,
                    root,
                    ranks,
                })
            })
        })
    }

    /// Whether the output may be the input. Only an all-to-all between windows cannot allow that.
    pub fn works_in_place(&self) -> bool {
        !(self.registered && self.collective == Collective::AllToAll)
    }
}

/// The location of one piece on a rank: in its input, its output or its scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Span {
    /// In this part of the input. The input of an all-gather is part `rank`.
    Input(u32),
    /// In this part of the output. The output of a reduce-scatter is part `rank`.
    Output(u32),
    /// A slot of scratch memory that holds elements.
    Slot(u32),
    /// A slot of scratch memory that holds a partial result, as wide as the accumulator.
    Partial(u32),
}

/// Moves a piece of `part`, which sets its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// Which part the piece belongs to.
    pub part: u32,
    /// The source.
    pub from: Span,
    /// The target.
    pub to: Span,
}

/// Reduces pieces of `part`, from the first to the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// Which part the pieces belong to.
    pub part: u32,
    /// The operands.
    pub terms: Vec<Span>,
    /// The target. Unless it is partial, the result is averaged and rounded.
    pub to: Span,
}

/// A message: optional data, then a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The receiver.
    pub peer: u32,
    /// What moves from this rank to the peer. Without `via`, the source is read at some time before the
    /// peer's wait ends, and must lie in a window.
    pub data: Option<Move>,
    /// A slot in which the data may be staged, so that the source is read at once. Consecutive messages
    /// with the same source may share one.
    pub via: Option<u32>,
}

/// Makes a slot stand for a piece of a peer's input, in one phase's reduction. Toward a mapped peer the
/// slot is never filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// Whose input is read, in the reduction's part. It must lie in a window.
    pub peer: u32,
    /// The slot.
    pub via: u32,
}

/// What a rank does next, in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Phase {
    /// Waits for the next message of each of these peers.
    pub waits: Vec<u32>,
    /// Reads from peers, at most once from each.
    pub fetches: Vec<Fetch>,
    /// Reduces.
    pub reduction: Option<Reduction>,
    /// Copies within this rank.
    pub copies: Vec<Move>,
    /// Sends, at most once to each peer.
    pub sends: Vec<Message>,
}

//! What a subtree tells its parent of the ranks that have reached a step.

use serde::{Deserialize, Serialize};

/// A rank's error at a step, after its rank.
pub(super) type Failure = (usize, String);

/// Puts a rank's error at `step` into words.
pub(super) fn describe(step: &str, (rank, error): &Failure) -> String {
    format!("{step} failed on rank {rank}: {error}")
}

/// The result of a step: the values that the ranks have brought, by rank, or the lowest rank's error.
pub(super) type Outcome = Result<Vec<Vec<u8>>, Failure>;

/// Ranks that have reached a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Present {
    Rank(usize),
    /// This rank, and all below it.
    Subtree(usize),
}

/// The ranks that have reached a step since the sender's last message, and what they have brought.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Arrivals {
    pub step: String,
    /// A rank that is at the step, for errors to name.
    pub first: usize,
    /// Whether the sender's whole subtree is now there. In that case `present` is empty.
    pub is_complete: bool,
    pub present: Vec<Present>,
    values: Vec<(usize, Vec<u8>)>,
    failure: Option<Failure>,
}

impl Arrivals {
    /// Returns a rank's own arrival. It brings a value to an all-gather, and none to an agreement.
    pub fn of_rank(rank: usize, step: &str, brought: Result<Option<Vec<u8>>, String>) -> Self {
        let mut own =
            Self { step: step.to_owned(), first: rank, is_complete: true, ..Self::default() };
        match brought {
            Ok(value) => own.values.extend(value.map(|value| (rank, value))),
            Err(error) => own.failure = Some((rank, error)),
        }
        own
    }

    /// Returns no arrivals at the same step.
    pub fn emptied(&self) -> Self {
        Self { step: self.step.clone(), first: self.first, ..Self::default() }
    }

    /// Adds other arrivals at the same step. Only the lowest rank's error is kept.
    pub fn add(&mut self, other: Self) {
        self.present.extend(other.present);
        self.values.extend(other.values);
        self.failure = self.failure.take().into_iter().chain(other.failure).min();
    }

    /// Returns the result, once all ranks are there.
    pub fn outcome(mut self) -> Outcome {
        self.values.sort_unstable_by_key(|&(rank, _)| rank);
        self.failure.map_or_else(|| Ok(self.values.into_iter().map(|it| it.1).collect()), Err)
    }
}

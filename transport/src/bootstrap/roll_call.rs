//! Finding out who holds up a step that reaches its timeout.
//!
//! A frozen rank passes nothing on, so the ranks below it look late to rank 0, and rank 0 looks silent to
//! them. Shortly before the timeout rank 0 therefore asks all ranks to answer, and every other rank that waits
//! asks its parent. A rank is named only if the way to it is known to be open.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::arrivals::Present;
use super::tree::{CONNECT, parent};

/// The longest time that ranks get to answer.
const MAX_ANSWER_TIME: Duration = Duration::from_secs(5);
/// The most ranks that a message lists.
const MAX_NAMED: usize = 8;

/// One rank's watch over a step, from the first arrival that it hears of until the result.
#[derive(Debug)]
pub(super) struct RollCall {
    step: String,
    timeout: Duration,
    /// When to ask, or after that when the answers must be there.
    pub due: Instant,
    /// The ranks that have answered, once they have been asked.
    answered: Option<HashSet<usize>>,
}

impl RollCall {
    pub fn new(step: &str, timeout: Duration, now: Instant) -> Self {
        let due = now + (timeout - answer_time(timeout));
        Self { step: step.to_owned(), timeout, due, answered: None }
    }

    /// Notes that `asker` is asking now. Earlier answers no longer count.
    pub fn ask(&mut self, asker: usize, now: Instant) {
        (self.due, self.answered) = (now + answer_time(self.timeout), Some([asker].into()));
    }

    pub fn note_answer(&mut self, rank: usize) {
        if let Some(answered) = &mut self.answered {
            answered.insert(rank);
        }
    }

    /// Returns true if `rank` has been asked, and has not answered.
    pub fn is_silent(&self, rank: usize) -> bool {
        self.answered.as_ref().is_some_and(|answered| !answered.contains(&rank))
    }

    pub fn has_asked(&self) -> bool {
        self.answered.is_some()
    }

    /// At rank 0: names the ranks that hold the step up, given those that are known to be there.
    pub fn blame(&self, ranks: usize, present: &[Present]) -> String {
        let present: HashSet<_> = present.iter().copied().collect();
        let is_absent = |&rank: &usize| {
            let mut path = std::iter::successors(Some(rank), |&rank| parent(rank));
            !present.contains(&Present::Rank(rank))
                && !path.any(|root| present.contains(&Present::Subtree(root)))
        };
        let in_reach =
            (0..ranks).filter(|&rank| !parent(rank).is_some_and(|it| self.is_silent(it)));
        let late: Vec<_> = in_reach.clone().filter(is_absent).collect();
        let silent: Vec<_> = in_reach.filter(|&rank| self.is_silent(rank)).collect();
        if late.is_empty() {
            return self.blame_silent(&silent);
        }
        let Self { step, timeout, .. } = self;
        let text = format!(
            "{} did not arrive at {step} within {timeout:?} (GENEVER_TIMEOUT)",
            list(&late)
        );
        if silent.is_empty() || step == CONNECT {
            return text;
        }
        format!("{text}; stopped or out of reach: {}", list(&silent))
    }

    /// Names ranks that have not answered, of which nothing else is known.
    pub fn blame_silent(&self, silent: &[usize]) -> String {
        let Self { step, timeout, .. } = self;
        let or_late = if step == CONNECT { "late, " } else { "" };
        format!(
            "{} did not answer at {step} within {timeout:?} (GENEVER_TIMEOUT): {or_late}stopped or out of reach",
            list(silent)
        )
    }
}

fn answer_time(timeout: Duration) -> Duration {
    MAX_ANSWER_TIME.min(timeout / 3)
}

fn list(ranks: &[usize]) -> String {
    let named: Vec<_> = ranks.iter().take(MAX_NAMED).map(|rank| format!("rank {rank}")).collect();
    match ranks.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

//! Getting the cause of a group's failure to every rank before any application acts on it.
//!
//! An application may end its process as soon as it sees the error. A rank that had not heard the cause by then
//! would blame that healthy process. So each rank tells a neighbour once all ranks on its own side have the
//! cause, and shows the error only when every neighbour has said the same.
//!
//! A neighbour that is gone, frozen or not yet connected passes nothing on. The ranks beyond it get a *notice*
//! at their listeners instead. So does a silent neighbour itself: Linux keeps the notice until that rank runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::tree::neighbours;

/// A rank that has not confirmed the cause after this long is bypassed.
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(200);
/// The error is shown after this long, even if some ranks may not have the cause.
pub(super) const SPREAD_TIMEOUT: Duration = Duration::from_secs(2);

/// The cause of a failure, sent straight to a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Notice {
    pub cause: String,
    /// The receiver's neighbour on the way to the sender. The sender sees to the ranks on that side.
    pub side: usize,
}

/// One rank's part in spreading a failure. It has no sockets and no clock.
#[derive(Debug)]
pub(super) struct Spread {
    rank: usize,
    ranks: usize,
    cause: String,
    deadline: Instant,
    /// The ranks that have been sent the cause and have not confirmed it, each with its time limit.
    unconfirmed: BTreeMap<usize, Instant>,
    /// The neighbours that have yet to say that their side has the cause.
    awaited: BTreeSet<usize>,
    /// The neighbours that have yet to be told the same of this side.
    owed: BTreeSet<usize>,
    /// The ranks that need no further notice.
    covered: BTreeSet<usize>,
    /// The notices to send, each with its receiver.
    pub notices: Vec<(usize, Notice)>,
}

impl Spread {
    /// Starts as the rank sends `cause` to its neighbours.
    pub fn new(rank: usize, ranks: usize, cause: String, now: Instant) -> Self {
        let near: BTreeSet<_> = neighbours(rank, ranks).collect();
        Self {
            rank,
            ranks,
            cause,
            deadline: now + SPREAD_TIMEOUT,
            unconfirmed: near.iter().map(|&other| (other, now + CONFIRM_TIMEOUT)).collect(),
            covered: [rank].into(),
            awaited: near.clone(),
            owed: near,
            notices: Vec::new(),
        }
    }

    /// Notes that `rank` has the cause, and so passes it on.
    pub fn confirm(&mut self, rank: usize) {
        self.unconfirmed.remove(&rank);
    }

    /// Notes that the ranks on the side of `neighbour` need nothing more from this one.
    pub fn finish_side(&mut self, neighbour: usize) {
        self.confirm(neighbour);
        self.awaited.remove(&neighbour);
    }

    /// Gives up on `rank`. Unless it has confirmed the cause, its other neighbours get notices.
    pub fn bypass(&mut self, rank: usize, now: Instant) {
        self.awaited.remove(&rank);
        if self.unconfirmed.remove(&rank).is_some() {
            self.covered.insert(rank);
            neighbours(rank, self.ranks).for_each(|to| self.notify(to, rank, now));
        }
    }

    fn notify(&mut self, to: usize, side: usize, now: Instant) {
        if self.covered.insert(to) {
            self.unconfirmed.insert(to, now + CONFIRM_TIMEOUT);
            self.notices.push((to, Notice { cause: self.cause.clone(), side }));
        }
    }

    /// Returns when [`Spread::check_time`] next has something to do.
    pub fn due(&self) -> Option<Instant> {
        let deadline = (!self.is_finished()).then_some(self.deadline);
        self.unconfirmed.values().copied().chain(deadline).min()
    }

    pub fn check_time(&mut self, now: Instant) {
        if now >= self.deadline {
            self.unconfirmed.clear();
            self.awaited.clear();
        }
        let overdue = self.unconfirmed.iter().filter(|(_, due)| now >= **due);
        for rank in overdue.map(|(&rank, _)| rank).collect::<Vec<_>>() {
            // Only a neighbour has had no notice yet. It stays unconfirmed while that is on its way.
            let needs_notice = !self.covered.contains(&rank);
            self.bypass(rank, now);
            if needs_notice {
                self.covered.remove(&rank);
                self.notify(rank, self.rank, now);
            }
        }
    }

    /// Returns the neighbours that can now be told that all ranks on this side have the cause.
    pub fn take_informable(&mut self) -> Vec<usize> {
        let is_ready = |to: &usize| {
            self.awaited.iter().chain(self.unconfirmed.keys()).all(|pending| pending == to)
        };
        self.owed.extract_if(.., is_ready).collect()
    }

    /// Returns true once the error may be shown.
    pub fn is_finished(&self) -> bool {
        self.awaited.is_empty() && self.unconfirmed.is_empty()
    }
}

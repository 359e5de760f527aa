//! All-gather and fault reports over a binary tree of ranks, without sockets or a clock.
//!
//! Each rank's contribution travels to rank 0 on its own, whether or not the ranks on the way have
//! arrived. So rank 0 knows exactly who is late, and tells everyone.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// What neighbours send each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    /// Toward rank 0: one rank has reached `step`.
    Arrived { rank: usize, step: String, contribution: Vec<u8> },
    /// From rank 0: everyone's contribution.
    Gathered(Vec<Vec<u8>>),
    /// In every direction: the group is broken.
    Failed(String),
    /// The sender is closing the group in an orderly way.
    Leaving,
}

pub(super) fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|rank| rank / 2)
}

/// One rank's part of the tree. What it wants sent collects in `outbox`; its own rank there stands
/// for the thread that waits for the result.
#[derive(Debug)]
pub(super) struct Tree {
    rank: usize,
    ranks: usize,
    timeout: Duration,
    round: Option<Round>,
    left: Vec<usize>,
    failed: bool,
    pub outbox: Vec<(usize, Message)>,
}

/// What rank 0 has of the current all-gather.
#[derive(Debug)]
struct Round {
    step: String,
    first: usize,
    due: Instant,
    contributions: Vec<Option<Vec<u8>>>,
    missing: usize,
}

impl Tree {
    pub fn new(rank: usize, ranks: usize, timeout: Duration) -> Self {
        Self {
            rank,
            ranks,
            timeout,
            round: None,
            left: Vec::new(),
            failed: false,
            outbox: Vec::new(),
        }
    }

    pub fn children(&self) -> impl Iterator<Item = usize> + use<> {
        2 * self.rank + 1..self.ranks.min(2 * self.rank + 3)
    }

    pub fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        parent(self.rank).into_iter().chain(self.children())
    }

    /// Takes a message from a neighbour, or from this rank itself.
    pub fn receive(&mut self, from: usize, message: Message, now: Instant) {
        match message {
            _ if self.failed => {}
            Message::Arrived { rank, step, contribution } => {
                match (self.left.first(), parent(self.rank)) {
                    (Some(gone), _) => self.fail(format!(
                        "rank {gone} has closed the group, and rank {rank} is at {step}"
                    )),
                    (None, Some(parent)) => {
                        self.outbox.push((parent, Message::Arrived { rank, step, contribution }))
                    }
                    (None, None) => self.collect(rank, step, contribution, now),
                }
            }
            Message::Gathered(_) => {
                self.outbox
                    .extend(self.children().chain([self.rank]).map(|to| (to, message.clone())));
            }
            Message::Failed(cause) => self.fail(cause),
            Message::Leaving => {
                self.left.push(from);
                if let Some(round) = &self.round {
                    self.fail(format!(
                        "rank {from} closed the group while others were at {}",
                        round.step
                    ));
                }
            }
        }
    }

    /// Notes that the connection to a neighbour has ended.
    pub fn disconnected(&mut self, neighbour: usize, cause: impl std::fmt::Display) {
        if !self.left.contains(&neighbour) {
            self.fail(format!(
                "rank {neighbour} is gone: rank {} lost its connection to it ({cause})",
                self.rank
            ));
        }
    }

    /// When [`Tree::check_time`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.round.as_ref().map(|round| round.due)
    }

    pub fn check_time(&mut self, now: Instant) {
        let Some(round) = self.round.take_if(|round| now >= round.due) else { return };
        // A rank that never connected also cuts off those below it, which are not to blame.
        let absent = |rank: usize| round.contributions[rank].is_none();
        let blameless = |rank| round.step == CONNECT && parent(rank).is_some_and(absent);
        let late: Vec<_> =
            (0..self.ranks).filter(|&rank| absent(rank) && !blameless(rank)).collect();
        let named: Vec<_> = late.iter().take(8).map(|rank| format!("rank {rank}")).collect();
        let more = if late.len() > named.len() {
            format!(" and {} more", late.len() - named.len())
        } else {
            String::new()
        };
        self.fail(format!(
            "{}{more} did not arrive at {} within {:?} (GENEVER_TIMEOUT)",
            named.join(", "),
            round.step,
            self.timeout
        ));
    }

    fn collect(&mut self, rank: usize, step: String, contribution: Vec<u8>, now: Instant) {
        let round = self.round.get_or_insert_with(|| Round {
            step: step.clone(),
            first: rank,
            due: now + self.timeout,
            contributions: vec![None; self.ranks],
            missing: self.ranks,
        });
        if round.step != step {
            let cause =
                format!("rank {rank} is at {step}, but rank {} is at {}", round.first, round.step);
            return self.fail(cause);
        }
        match round.contributions.get_mut(rank) {
            Some(place @ None) => *place = Some(contribution),
            _ => {
                return self.fail(format!(
                    "two processes claim rank {rank}, or it is not one of {}",
                    self.ranks
                ));
            }
        }
        round.missing -= 1;
        if let Some(round) = self.round.take_if(|round| round.missing == 0) {
            self.receive(
                self.rank,
                Message::Gathered(round.contributions.into_iter().flatten().collect()),
                now,
            );
        }
    }

    fn fail(&mut self, cause: String) {
        self.round = None;
        if !std::mem::replace(&mut self.failed, true) {
            self.outbox.extend(
                self.neighbours().chain([self.rank]).map(|to| (to, Message::Failed(cause.clone()))),
            );
        }
    }
}

/// The step at which the tree's own connections are made.
pub(crate) const CONNECT: &str = "connect";

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(5);

    /// Trees joined by perfect links, with what each has told its own rank.
    struct Forest {
        trees: Vec<Tree>,
        told: Vec<Vec<Message>>,
        start: Instant,
    }

    impl Forest {
        fn new(ranks: usize) -> Self {
            let trees = (0..ranks).map(|rank| Tree::new(rank, ranks, TIMEOUT)).collect();
            Self { trees, told: vec![Vec::new(); ranks], start: Instant::now() }
        }

        fn arrive(&mut self, rank: usize, step: &str) {
            let message =
                Message::Arrived { rank, step: step.to_owned(), contribution: vec![rank as u8] };
            self.trees[rank].receive(rank, message, self.start);
            self.settle();
        }

        fn settle(&mut self) {
            while let Some(from) = self.trees.iter().position(|tree| !tree.outbox.is_empty()) {
                match self.trees[from].outbox.remove(0) {
                    (to, message) if to == from => self.told[to].push(message),
                    (to, message) => self.trees[to].receive(from, message, self.start),
                }
            }
        }

        fn all_were_told(&self, expected: Message) {
            assert_eq!(self.told, vec![vec![expected]; self.trees.len()]);
        }
    }

    #[test]
    fn every_rank_gets_every_contribution() {
        for ranks in 1..20 {
            let mut forest = Forest::new(ranks);
            (0..ranks).rev().for_each(|rank| forest.arrive(rank, "step"));
            forest.all_were_told(Message::Gathered(
                (0..ranks as u8).map(|rank| vec![rank]).collect(),
            ));
        }
    }

    #[test]
    fn a_late_rank_is_named_to_all() {
        let mut forest = Forest::new(9);
        (0..9).filter(|&rank| rank != 3).for_each(|rank| forest.arrive(rank, "registration"));
        forest.trees[0].check_time(forest.start + TIMEOUT);
        forest.settle();
        let cause = "rank 3 did not arrive at registration within 5s (GENEVER_TIMEOUT)";
        forest.all_were_told(Message::Failed(cause.to_owned()));
    }

    #[test]
    fn ranks_at_different_steps_are_told_so() {
        let mut forest = Forest::new(3);
        forest.arrive(2, "one");
        forest.arrive(1, "another");
        forest.all_were_told(Message::Failed(
            "rank 1 is at another, but rank 2 is at one".to_owned(),
        ));
    }

    #[test]
    fn only_an_unannounced_end_is_a_fault() {
        let mut forest = Forest::new(7);
        forest.trees[2].receive(5, Message::Leaving, forest.start);
        forest.trees[2].disconnected(5, "closed");
        forest.settle();
        assert!(forest.told.iter().all(Vec::is_empty));
        forest.trees[2].disconnected(6, "reset");
        forest.settle();
        forest.all_were_told(Message::Failed(
            "rank 6 is gone: rank 2 lost its connection to it (reset)".to_owned(),
        ));
    }
}

//! All-gather and fault reports over a binary tree of ranks, without sockets or a clock.
//!
//! Each rank's contribution travels to rank 0 on its own, whether or not the ranks on the way have
//! arrived. So rank 0 knows exactly who is late, and tells everyone.

use std::collections::BTreeMap;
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
    /// The sender's process has called `exit` with this status, and the group is still open.
    Exiting(i32),
    /// In every direction: a rank has closed the group, or has exited with status 0.
    Left { rank: usize, exited: bool },
}

pub(super) fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|rank| rank / 2)
}

/// One rank's part of the tree. Messages to send collect in `outbox`, each with its receiver. A message to
/// the rank itself is for the thread that waits for the result.
#[derive(Debug)]
pub(super) struct Tree {
    rank: usize,
    ranks: usize,
    timeout: Duration,
    round: Option<Round>,
    /// The step whose result this rank is waiting for.
    awaited: Option<String>,
    /// Each neighbour's latest `Leaving` or `Exiting` message.
    departures: BTreeMap<usize, Message>,
    /// What became of a rank that has left. No step can succeed after that.
    absence: Option<String>,
    /// Whether a rank has exited, and until when the others may go on without it.
    has_exit: bool,
    exit_due: Option<(usize, Instant)>,
    /// Whether the group has failed, or this rank has left it.
    is_over: bool,
    pub outbox: Vec<(usize, Message)>,
}

/// What rank 0 has received of the current all-gather.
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
            awaited: None,
            departures: BTreeMap::new(),
            absence: None,
            has_exit: false,
            exit_due: None,
            is_over: false,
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
            _ if self.is_over => {}
            Message::Arrived { rank, step, contribution } => {
                if from == self.rank {
                    self.awaited = Some(step.clone());
                }
                match (&self.absence, parent(self.rank)) {
                    (Some(absence), _) => {
                        self.fail(format!("{absence}, and rank {rank} is at {step}"))
                    }
                    (None, Some(parent)) => {
                        self.outbox.push((parent, Message::Arrived { rank, step, contribution }))
                    }
                    (None, None) => self.collect(rank, step, contribution, now),
                }
            }
            Message::Gathered(_) => {
                self.awaited = None;
                self.outbox
                    .extend(self.children().chain([self.rank]).map(|to| (to, message.clone())));
            }
            Message::Failed(cause) => self.fail(cause),
            Message::Leaving => {
                self.departures.insert(from, message);
                self.note_absence(from, from, false, now);
            }
            Message::Exiting(_) => drop(self.departures.insert(from, message)),
            Message::Left { rank, exited } => self.note_absence(from, rank, exited, now),
        }
    }

    /// Passes on only the first absence and the first exit, so a group closes in linear time.
    fn note_absence(&mut self, from: usize, rank: usize, exited: bool, now: Instant) {
        if self.has_exit || self.absence.is_some() && !exited {
            return;
        }
        let absence =
            format!("rank {rank} has {}", if exited { "exited" } else { "closed the group" });
        // A waiting rank fails the group itself, since rank 0 or a rank on the way to it may be the one that
        // left. An all-gather's result always arrives before the news that one of its receivers has left.
        let own = self.awaited.as_ref().map(|step| (self.rank, step));
        if let Some((waiter, step)) = own.or(self.round.as_ref().map(|it| (it.first, &it.step))) {
            return self.fail(format!("{absence}, and rank {waiter} is at {step}"));
        }
        (self.absence, self.has_exit) = (Some(absence), exited);
        self.exit_due = exited.then_some((rank, now + self.timeout));
        let others = self.neighbours().filter(|&neighbour| neighbour != from);
        self.outbox.extend(others.map(|to| (to, Message::Left { rank, exited })));
    }

    pub fn has_absence(&self) -> bool {
        self.absence.is_some()
    }

    pub fn tell_neighbours(&mut self, message: &Message) {
        self.outbox.extend(self.neighbours().map(|to| (to, message.clone())));
    }

    /// Leaves the group. This rank ignores all later messages and failures.
    pub fn leave(&mut self) {
        self.tell_neighbours(&Message::Leaving);
        (self.round, self.exit_due, self.is_over) = (None, None, true);
    }

    /// Notes that a neighbour cannot be reached any more.
    pub fn disconnected(&mut self, neighbour: usize, cause: &str, now: Instant) {
        match self.departures.get(&neighbour) {
            _ if self.is_over => {}
            Some(Message::Exiting(0)) => self.note_absence(neighbour, neighbour, true, now),
            Some(Message::Exiting(status)) => {
                self.fail(format!("rank {neighbour} has exited with status {status}"))
            }
            Some(_) => {}
            None => self.fail(format!(
                "rank {neighbour} is gone: rank {} lost its connection to it ({cause})",
                self.rank
            )),
        }
    }

    /// Returns when [`Tree::check_time`] next has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.round.as_ref().map(|round| round.due).or(self.exit_due.map(|(_, due)| due))
    }

    /// Returns a cause, once, if a rank exited as long ago as the timeout. A kernel may still be waiting
    /// for its signal, and only the timeout can reveal that.
    pub fn check_time(&mut self, now: Instant) -> Option<String> {
        if let Some(round) = self.round.take_if(|round| now >= round.due) {
            self.name_the_late(&round);
        }
        let (rank, _) = self.exit_due.take_if(|(_, due)| now >= *due)?;
        Some(format!(
            "rank {rank} exited without closing the group, over {:?} ago (GENEVER_TIMEOUT)",
            self.timeout
        ))
    }

    fn name_the_late(&mut self, round: &Round) {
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

    pub fn fail(&mut self, cause: String) {
        (self.round, self.exit_due) = (None, None);
        if !std::mem::replace(&mut self.is_over, true) {
            let failed = Message::Failed(cause);
            self.tell_neighbours(&failed);
            self.outbox.push((self.rank, failed));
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
                self.pass_one(from);
            }
        }

        fn pass_one(&mut self, from: usize) {
            match self.trees[from].outbox.remove(0) {
                (to, message) if to == from => self.told[to].push(message),
                (to, message) => self.trees[to].receive(from, message, self.start),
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
    fn an_exit_matters_only_after_the_timeout_or_at_the_next_step() {
        let mut forest = Forest::new(7);
        let start = forest.start;
        forest.trees[2].receive(5, Message::Exiting(0), start);
        forest.trees[2].disconnected(5, "closed", start);
        forest.settle();
        assert_eq!(forest.trees[3].check_time(start + TIMEOUT / 2), None);
        assert!(forest.trees[3].check_time(start + TIMEOUT).unwrap().starts_with("rank 5 exited"));
        assert!(forest.told.iter().all(Vec::is_empty));
        forest.arrive(4, "step");
        forest
            .all_were_told(Message::Failed("rank 5 has exited, and rank 4 is at step".to_owned()));
    }

    #[test]
    fn a_rank_that_closes_is_named_to_one_that_already_waits_wherever_they_are() {
        let pairs = (0..7).flat_map(|waiter| (0..7).map(move |leaver| (waiter, leaver)));
        for (waiter, leaver) in pairs.filter(|(waiter, leaver)| waiter != leaver) {
            let mut forest = Forest::new(7);
            forest.arrive(waiter, "step");
            forest.trees[leaver].leave();
            forest.settle();
            let cause = format!("rank {leaver} has closed the group, and rank {waiter} is at step");
            assert_eq!(forest.told[waiter], [Message::Failed(cause)]);
        }
    }

    proptest::proptest! {
        #[test]
        fn word_of_closing_never_overtakes_the_last_result(turns: Vec<u8>) {
            let (mut forest, mut turns) = (Forest::new(7), turns.into_iter());
            (1..7).for_each(|rank| forest.arrive(rank, "step"));
            let last = Message::Arrived { rank: 0, step: "step".to_owned(), contribution: vec![0] };
            forest.trees[0].receive(0, last, forest.start);
            let mut next = |forest: &Forest| {
                let first = turns.next().map_or(0, usize::from);
                (first..first + 7).map(|it| it % 7).find(|&it| !forest.trees[it].outbox.is_empty())
            };
            while let Some(from) = next(&forest) {
                forest.pass_one(from);
                if forest.told[from].len() == 1 && !forest.trees[from].is_over {
                    forest.trees[from].leave();
                }
            }
            forest.all_were_told(Message::Gathered((0..7).map(|rank| vec![rank]).collect()));
        }
    }

    #[test]
    fn only_an_unannounced_end_is_a_fault() {
        let mut forest = Forest::new(7);
        forest.trees[2].receive(5, Message::Leaving, forest.start);
        forest.trees[2].disconnected(5, "closed", forest.start);
        forest.settle();
        assert!(forest.told.iter().all(Vec::is_empty));
        forest.trees[2].disconnected(6, "reset", forest.start);
        forest.settle();
        forest.all_were_told(Message::Failed(
            "rank 6 is gone: rank 2 lost its connection to it (reset)".to_owned(),
        ));
    }
}

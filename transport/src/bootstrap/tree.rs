//! Agreements, all-gathers and fault reports over a binary tree of ranks, without sockets or a clock.
//!
//! A rank tells its parent in one message that its whole subtree has reached a step. If some of the subtree
//! are late, it passes on the others after a moment. So rank 0 knows exactly who is late, and tells everyone.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::arrivals::{Arrivals, Outcome, Present};

/// How long a rank holds arrivals back for the rest of its subtree. Over the 16 levels of the largest tree,
/// this stays within the grace that waiting ranks give rank 0.
const HOLD: Duration = Duration::from_millis(40);

/// What neighbours send each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    /// Toward rank 0: ranks have reached a step.
    Arrived(Arrivals),
    /// From rank 0: all ranks have reached the step.
    Finished(Outcome),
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

/// What a rank has received of the current step, until its whole subtree is there.
#[derive(Debug)]
struct Round {
    /// What the parent has not been told.
    held: Arrivals,
    /// The children whose subtrees are there, and this rank if it is.
    complete: Vec<usize>,
    /// When `held` is passed on, or at rank 0 when the late ranks are named.
    due: Option<Instant>,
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
            Message::Arrived(arrivals) => {
                let Arrivals { step, first, .. } = &arrivals;
                if from == self.rank {
                    self.awaited = Some(step.clone());
                }
                match &self.absence {
                    Some(absence) => self.fail(format!("{absence}, and rank {first} is at {step}")),
                    None => self.collect(from, arrivals, now),
                }
            }
            Message::Finished(_) => {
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
        // left. A step's result always arrives before the news that one of its receivers has left.
        let own = self.awaited.as_ref().map(|step| (self.rank, step));
        let below = self.round.as_ref().map(|round| (round.held.first, &round.held.step));
        if let Some((waiter, step)) = own.or(below) {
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
        self.round.as_ref().and_then(|round| round.due).or(self.exit_due.map(|(_, due)| due))
    }

    /// Returns a cause, once, if a rank exited as long ago as the timeout. A kernel may still be waiting
    /// for its signal, and only the timeout can reveal that.
    pub fn check_time(&mut self, now: Instant) -> Option<String> {
        if let Some(round) = &mut self.round
            && round.due.take_if(|due| now >= *due).is_some()
        {
            let none = round.held.emptied();
            let held = std::mem::replace(&mut round.held, none);
            match parent(self.rank) {
                Some(parent) => self.outbox.push((parent, Message::Arrived(held))),
                None => self.name_the_late(&held),
            }
        }
        let (rank, _) = self.exit_due.take_if(|(_, due)| now >= *due)?;
        Some(format!(
            "rank {rank} exited without closing the group, over {:?} ago (GENEVER_TIMEOUT)",
            self.timeout
        ))
    }

    fn name_the_late(&mut self, arrivals: &Arrivals) {
        let present: HashSet<_> = arrivals.present.iter().copied().collect();
        let absent = |rank: usize| {
            let mut path = std::iter::successors(Some(rank), |&rank| parent(rank));
            !present.contains(&Present::Rank(rank))
                && !path.any(|root| present.contains(&Present::Subtree(root)))
        };
        // A rank that never connected also cuts off those below it, which are not to blame.
        let blameless = |rank| arrivals.step == CONNECT && parent(rank).is_some_and(absent);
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
            arrivals.step,
            self.timeout
        ));
    }

    fn collect(&mut self, from: usize, arrivals: Arrivals, now: Instant) {
        let (parent, expected) = (parent(self.rank), 1 + self.children().count());
        let round = self.round.get_or_insert_with(|| Round {
            held: arrivals.emptied(),
            complete: Vec::new(),
            due: None,
        });
        if round.held.step != arrivals.step {
            let (Arrivals { step, first, .. }, held) = (arrivals, &round.held);
            let cause =
                format!("rank {first} is at {step}, but rank {} is at {}", held.first, held.step);
            return self.fail(cause);
        }
        if round.complete.contains(&from) || parent == Some(from) {
            return self.fail(format!("two processes claim rank {from}"));
        }
        if arrivals.is_complete {
            let present = if from == self.rank { Present::Rank } else { Present::Subtree };
            round.held.present.push(present(from));
            round.complete.push(from);
        }
        round.held.add(arrivals);
        round.due.get_or_insert(now + if parent.is_some() { HOLD } else { self.timeout });
        let Some(Round { mut held, .. }) = self.round.take_if(|it| it.complete.len() == expected)
        else {
            return;
        };
        (held.is_complete, held.present) = (true, Vec::new());
        match parent {
            Some(parent) => self.outbox.push((parent, Message::Arrived(held))),
            None => self.receive(self.rank, Message::Finished(held.outcome()), now),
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
        /// The length of each message between two ranks.
        lengths: Vec<usize>,
        start: Instant,
    }

    impl Forest {
        fn new(ranks: usize) -> Self {
            let trees = (0..ranks).map(|rank| Tree::new(rank, ranks, TIMEOUT)).collect();
            let told = vec![Vec::new(); ranks];
            Self { trees, told, lengths: Vec::new(), start: Instant::now() }
        }

        fn arrive(&mut self, rank: usize, step: &str) {
            self.bring(rank, step, Ok(Some(vec![rank as u8])));
        }

        fn bring(&mut self, rank: usize, step: &str, brought: Result<Option<Vec<u8>>, String>) {
            let message = Message::Arrived(Arrivals::of_rank(rank, step, brought));
            self.trees[rank].receive(rank, message, self.start);
            self.settle();
        }

        /// Lets the ranks pass on what they hold, children before their parents.
        fn end_holds(&mut self) {
            for rank in (1..self.trees.len()).rev() {
                self.trees[rank].check_time(self.start + HOLD);
                self.settle();
            }
        }

        fn settle(&mut self) {
            while let Some(from) = self.trees.iter().position(|tree| !tree.outbox.is_empty()) {
                self.pass_one(from);
            }
        }

        fn pass_one(&mut self, from: usize) {
            match self.trees[from].outbox.remove(0) {
                (to, message) if to == from => self.told[to].push(message),
                (to, message) => {
                    self.lengths.push(postcard::to_stdvec(&message).unwrap().len());
                    self.trees[to].receive(from, message, self.start);
                }
            }
        }

        fn all_were_told(&self, expected: Message) {
            assert_eq!(self.told, vec![vec![expected]; self.trees.len()]);
        }
    }

    #[test]
    fn every_rank_gets_every_contribution_however_late_some_are() {
        for (ranks, pause_after) in (1..20).flat_map(|ranks| (0..ranks).map(move |it| (ranks, it)))
        {
            let mut forest = Forest::new(ranks);
            (pause_after..ranks).for_each(|rank| forest.arrive(rank, "step"));
            forest.end_holds();
            (0..pause_after).for_each(|rank| forest.arrive(rank, "step"));
            let all = (0..ranks as u8).map(|rank| vec![rank]).collect();
            forest.all_were_told(Message::Finished(Ok(all)));
        }
    }

    #[test]
    fn an_agreement_is_one_short_message_each_way_on_each_connection() {
        let mut forest = Forest::new(1024);
        (0..1024).for_each(|rank| forest.bring(rank, "step", Ok(None)));
        forest.all_were_told(Message::Finished(Ok(Vec::new())));
        assert_eq!(forest.lengths.len(), 2 * 1023);
        assert_eq!(forest.lengths.iter().max(), Some(&12));
    }

    #[test]
    fn all_get_the_error_of_the_lowest_rank_that_has_one() {
        let mut forest = Forest::new(20);
        for rank in (0..20).rev() {
            let error = [17, 4, 9].contains(&rank).then(|| format!("error {rank}"));
            forest.bring(rank, "step", error.map_or(Ok(None), Err));
        }
        forest.all_were_told(Message::Finished(Err((4, "error 4".to_owned()))));
    }

    #[test]
    fn late_ranks_are_named_to_all_wherever_they_are() {
        for (one, other) in (0..12).flat_map(|one| (one + 1..12).map(move |other| (one, other))) {
            let mut forest = Forest::new(12);
            let on_time = (0..12).filter(|rank| ![one, other].contains(rank));
            on_time.for_each(|rank| forest.arrive(rank, "registration"));
            forest.end_holds();
            forest.trees[0].check_time(forest.start + TIMEOUT);
            forest.settle();
            forest.all_were_told(Message::Failed(format!(
                "rank {one}, rank {other} did not arrive at registration within 5s (GENEVER_TIMEOUT)"
            )));
        }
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
            let last = Message::Arrived(Arrivals::of_rank(0, "step", Ok(Some(vec![0]))));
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
            forest.all_were_told(Message::Finished(Ok((0..7).map(|rank| vec![rank]).collect())));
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

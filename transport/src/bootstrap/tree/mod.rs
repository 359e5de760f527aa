//! Agreements, all-gathers and fault reports over a binary tree of ranks, without sockets or a clock.
//!
//! A rank tells its parent in one message that its whole subtree has reached a step. If some of the subtree
//! are late, it passes on the others after a moment. So rank 0 knows who is late, and tells everyone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::arrivals::{Arrivals, Outcome, Present, describe};
use super::roll_call::RollCall;
use super::spread::{Notice, Spread};

/// How long a rank holds arrivals back for the rest of its subtree.
const HOLD: Duration = Duration::from_millis(40);
/// A rank that ends this soon after a step has failed may have ended because of that.
const AFTERMATH: Duration = Duration::from_secs(5);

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
    /// From rank 0 to all ranks, or from a child to its parent alone: a step is near its timeout.
    RollCall,
    /// Toward whoever has asked: this rank is running.
    Answer(usize),
    /// After `Failed`: all ranks on the sender's side have the cause. To the rank itself: all ranks have it.
    Informed,
}

pub(super) fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|rank| rank / 2)
}

fn children(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    2 * rank + 1..ranks.min(2 * rank + 3)
}

pub(super) fn neighbours(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    parent(rank).into_iter().chain(children(rank, ranks))
}

/// One rank's part of the tree. Messages to send collect in `outbox`, each with its receiver. A message to
/// the rank itself is for the thread that waits for the result.
#[derive(Debug)]
pub(super) struct Tree {
    rank: usize,
    ranks: usize,
    timeout: Duration,
    round: Option<Round>,
    roll_call: Option<RollCall>,
    /// Why the latest step has failed, if it has, and when.
    failed_step: Option<(String, Instant)>,
    /// The step whose result this rank is waiting for.
    awaited: Option<String>,
    /// Each neighbour's latest `Leaving` or `Exiting` message.
    departures: BTreeMap<usize, Message>,
    /// The neighbours that cannot be reached any more.
    lost: BTreeSet<usize>,
    /// What became of a rank that has left. No step can succeed after that.
    absence: Option<String>,
    /// Whether a rank has exited, and until when the others may go on without it.
    has_exit: bool,
    exit_due: Option<(usize, Instant)>,
    /// Whether the group has failed, or this rank has left it.
    is_over: bool,
    /// Present once the group has failed.
    spread: Option<Spread>,
    /// Whether this rank has been told that the failure has spread.
    is_informed: bool,
    pub outbox: Vec<(usize, Message)>,
}

/// What a rank has received of the current step, until its whole subtree is there.
#[derive(Debug)]
struct Round {
    /// What the parent has not been told.
    held: Arrivals,
    /// The children whose subtrees are there, and this rank if it is.
    complete: Vec<usize>,
    /// When `held` is passed on.
    due: Option<Instant>,
}

impl Tree {
    pub fn new(rank: usize, ranks: usize, timeout: Duration) -> Self {
        Self {
            rank,
            ranks,
            timeout,
            round: None,
            roll_call: None,
            failed_step: None,
            awaited: None,
            lost: BTreeSet::new(),
            departures: BTreeMap::new(),
            absence: None,
            has_exit: false,
            exit_due: None,
            is_over: false,
            spread: None,
            is_informed: false,
            outbox: Vec::new(),
        }
    }

    pub fn children(&self) -> impl Iterator<Item = usize> + use<> {
        children(self.rank, self.ranks)
    }

    pub fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        neighbours(self.rank, self.ranks)
    }

    /// Takes a message from a neighbour, or from this rank itself.
    pub fn receive(&mut self, from: usize, message: Message, now: Instant) {
        match message {
            Message::Failed(cause) => {
                self.fail(cause, now);
                self.update_spread(|spread| spread.confirm(from));
            }
            Message::Informed => self.update_spread(|spread| spread.finish_side(from)),
            _ if self.is_over => {}
            Message::Arrived(arrivals) => {
                let Arrivals { step, first, .. } = &arrivals;
                if from == self.rank {
                    self.awaited = Some(step.clone());
                }
                match &self.absence {
                    Some(absence) => {
                        self.fail(format!("{absence}, and rank {first} is at {step}"), now)
                    }
                    None => self.collect(from, arrivals, now),
                }
            }
            Message::Finished(ref outcome) => {
                let (step, failure) = (self.awaited.take(), outcome.as_ref().err());
                self.failed_step = step.zip(failure).map(|(step, it)| (describe(&step, it), now));
                self.roll_call = None;
                self.outbox
                    .extend(self.children().chain([self.rank]).map(|to| (to, message.clone())));
            }
            Message::Leaving => {
                self.departures.insert(from, message);
                self.note_absence(from, from, false, now);
            }
            Message::Exiting(_) => drop(self.departures.insert(from, message)),
            Message::Left { rank, exited } => self.note_absence(from, rank, exited, now),
            Message::RollCall => {
                self.outbox.push((from, Message::Answer(self.rank)));
                if parent(self.rank) == Some(from) {
                    self.outbox.extend(self.children().map(|to| (to, Message::RollCall)));
                }
            }
            Message::Answer(rank) => match (parent(self.rank), &mut self.roll_call) {
                (Some(parent), _) if parent != from => self.outbox.push((parent, message)),
                (_, Some(roll_call)) => roll_call.note_answer(rank),
                (_, None) => {}
            },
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
            return self.fail(format!("{absence}, and rank {waiter} is at {step}"), now);
        }
        (self.absence, self.has_exit) = (Some(absence), exited);
        self.exit_due = exited.then_some((rank, now + self.timeout));
        let others = self.neighbours().filter(|&neighbour| neighbour != from);
        self.outbox.extend(others.map(|to| (to, Message::Left { rank, exited })));
    }

    /// Returns true if no further step can succeed.
    pub fn is_doomed(&self) -> bool {
        self.absence.is_some() || self.spread.is_some()
    }

    pub fn tell_neighbours(&mut self, message: &Message) {
        self.outbox.extend(self.neighbours().map(|to| (to, message.clone())));
    }

    /// Leaves the group. This rank ignores all later failures, but finishes spreading an earlier one.
    pub fn leave(&mut self) {
        self.tell_neighbours(&Message::Leaving);
        self.end();
    }

    fn end(&mut self) {
        (self.round, self.roll_call, self.exit_due, self.is_over) = (None, None, None, true);
    }

    /// Notes that a neighbour cannot be reached any more.
    pub fn disconnected(&mut self, neighbour: usize, cause: &str, now: Instant) {
        self.lost.insert(neighbour);
        let end = match self.departures.get(&neighbour) {
            _ if self.is_over => return self.bypass(neighbour, now),
            Some(Message::Exiting(0)) => return self.note_absence(neighbour, neighbour, true, now),
            Some(Message::Exiting(status)) => {
                format!("rank {neighbour} has exited with status {status}")
            }
            Some(_) => return,
            None => format!(
                "rank {neighbour} is gone: rank {} lost its connection to it ({cause})",
                self.rank
            ),
        };
        match self.failed_step.take_if(|(_, then)| now < *then + AFTERMATH) {
            Some((failure, _)) => self.fail(format!("{failure}; after that, {end}"), now),
            None => self.fail(end, now),
        }
    }

    /// Returns when [`Tree::check_time`] next has something to do.
    pub fn due(&self) -> Option<Instant> {
        let all = [
            self.round.as_ref().and_then(|round| round.due),
            self.roll_call.as_ref().map(|roll_call| roll_call.due),
            self.exit_due.map(|(_, due)| due),
            self.spread.as_ref().and_then(Spread::due),
        ];
        all.into_iter().flatten().min()
    }

    /// Returns a cause, once, if a rank exited as long ago as the timeout. A kernel may still be waiting
    /// for its signal, and only the timeout can reveal that.
    pub fn check_time(&mut self, now: Instant) -> Option<String> {
        if let (Some(round), Some(parent)) = (&mut self.round, parent(self.rank))
            && round.due.take_if(|due| now >= *due).is_some()
        {
            let none = round.held.emptied();
            self.outbox.push((parent, Message::Arrived(std::mem::replace(&mut round.held, none))));
        }
        if let Some(cause) = self.call_roll(now) {
            self.fail(cause, now);
        }
        self.update_spread(|spread| spread.check_time(now));
        let (rank, _) = self.exit_due.take_if(|(_, due)| now >= *due)?;
        Some(format!(
            "rank {rank} exited without closing the group, over {:?} ago (GENEVER_TIMEOUT)",
            self.timeout
        ))
    }

    /// Asks for answers when that is due. Returns who is to blame once the step has timed out. A rank whose
    /// parent answers asks again, since a rank above it will find out more.
    fn call_roll(&mut self, now: Instant) -> Option<String> {
        let roll_call = self.roll_call.as_mut().filter(|roll_call| now >= roll_call.due)?;
        let asked: Vec<_> = match parent(self.rank) {
            Some(parent) if roll_call.is_silent(parent) => {
                return Some(roll_call.blame_silent(&[parent]));
            }
            Some(parent) => vec![parent],
            None if roll_call.has_asked() => {
                let present = self.round.as_ref().map_or(&[][..], |round| &round.held.present);
                return Some(roll_call.blame(self.ranks, present));
            }
            None => children(self.rank, self.ranks).collect(),
        };
        roll_call.ask(self.rank, now);
        self.outbox.extend(asked.into_iter().map(|to| (to, Message::RollCall)));
        None
    }

    fn collect(&mut self, from: usize, arrivals: Arrivals, now: Instant) {
        let (parent, expected) = (parent(self.rank), 1 + self.children().count());
        self.roll_call.get_or_insert_with(|| RollCall::new(&arrivals.step, self.timeout, now));
        let round = self.round.get_or_insert_with(|| Round {
            held: arrivals.emptied(),
            complete: Vec::new(),
            due: None,
        });
        if round.held.step != arrivals.step {
            let (Arrivals { step, first, .. }, held) = (arrivals, &round.held);
            let cause =
                format!("rank {first} is at {step}, but rank {} is at {}", held.first, held.step);
            return self.fail(cause, now);
        }
        if round.complete.contains(&from) || parent == Some(from) {
            return self.fail(format!("two processes claim rank {from}"), now);
        }
        if arrivals.is_complete {
            let present = if from == self.rank { Present::Rank } else { Present::Subtree };
            round.held.present.push(present(from));
            round.complete.push(from);
        }
        round.held.add(arrivals);
        round.due = round.due.or(parent.map(|_| now + HOLD));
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

    /// Fails the group, unless it is over already. This rank is told `Failed` now, and `Informed` later.
    pub fn fail(&mut self, cause: String, now: Instant) {
        self.fail_knowing(cause, None, now);
    }

    /// Fails the group with a cause that has come straight from another rank.
    pub fn take_notice(&mut self, Notice { cause, side }: Notice, now: Instant) {
        self.fail_knowing(cause, Some(side), now);
    }

    /// The ranks on the side of the neighbour `informed` need nothing from this one.
    fn fail_knowing(&mut self, cause: String, informed: Option<usize>, now: Instant) {
        if !self.is_over {
            self.end();
            self.spread = Some(Spread::new(self.rank, self.ranks, cause.clone(), now));
            let failed = Message::Failed(cause);
            self.tell_neighbours(&failed);
            self.outbox.push((self.rank, failed));
        }
        let lost = self.lost.clone();
        self.update_spread(|spread| {
            informed.into_iter().for_each(|side| spread.finish_side(side));
            lost.into_iter().for_each(|neighbour| spread.bypass(neighbour, now));
        });
    }

    /// Returns the notices that are to be sent, each with its receiver.
    pub fn take_notices(&mut self) -> Vec<(usize, Notice)> {
        self.spread.as_mut().map_or(Vec::new(), |spread| std::mem::take(&mut spread.notices))
    }

    /// Notes that `rank` has had its notice.
    pub fn notified(&mut self, rank: usize) {
        self.update_spread(|spread| spread.confirm(rank));
    }

    /// Notes that the cause of the failure cannot get to `rank`.
    pub fn bypass(&mut self, rank: usize, now: Instant) {
        self.update_spread(|spread| spread.bypass(rank, now));
    }

    /// Returns true while the group has failed, and some ranks may not have the cause.
    pub fn is_spreading(&self) -> bool {
        self.spread.is_some() && !self.is_informed
    }

    /// Applies `change` if the group has failed, and sends what that makes possible.
    fn update_spread(&mut self, change: impl FnOnce(&mut Spread)) {
        let Some(spread) = &mut self.spread else { return };
        change(spread);
        self.outbox.extend(spread.take_informable().into_iter().map(|to| (to, Message::Informed)));
        if spread.is_finished() && !std::mem::replace(&mut self.is_informed, true) {
            self.outbox.push((self.rank, Message::Informed));
        }
    }
}

/// The step at which the tree's own connections are made.
pub(crate) const CONNECT: &str = "connect";

#[cfg(test)]
mod tests;

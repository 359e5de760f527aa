//! Proving a schedule correct.
//!
//! The checker simulates one round on symbols instead of numbers, in one order that the waits
//! allow. Vector clocks show that every two conflicting accesses are ordered by messages; then all
//! orders give the same result, and one simulation stands for them all.

mod mail;
mod memory;
#[cfg(test)]
mod tests;
mod values;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use mail::Mailboxes;
use memory::{Access, Memory, Time};
use values::{Value, Values};

use super::{Cluster, Fetch, Message, Move, Outline, Phase, ScheduleSpec, Span};
use crate::Collective;

/// What is wrong with a schedule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Flaw {
    #[error("rank {rank} waits for a message that rank {peer} never sends")]
    UnmetWait { rank: u32, peer: u32 },
    #[error("rank {rank} never waits for a message of rank {peer}")]
    StrayMessage { rank: u32, peer: u32 },
    #[error(
        "rank {rank} names rank {peer}, which is itself, does not exist, or is named twice in a phase"
    )]
    BadPeer { rank: u32, peer: u32 },
    #[error("{span:?} of rank {rank} does not exist, or may not be used that way")]
    BadSpan { rank: u32, span: Span },
    #[error("{span:?} of rank {rank} is read before its data is sure to be there")]
    ReadTooEarly { rank: u32, span: Span },
    #[error("{span:?} of rank {rank} is written while it may still be in use")]
    ReusedEarly { rank: u32, span: Span },
    #[error("{span:?} of rank {rank} holds another part, or another width, than the step says")]
    Mismatch { rank: u32, span: Span },
    #[error("rank {rank} reduces the contribution of rank {of} twice")]
    Duplicate { rank: u32, of: u32 },
    #[error("rank {rank} rounds a result that lacks contributions")]
    Incomplete { rank: u32 },
    #[error("part {part} of rank {rank}'s output is not what the collective asks for")]
    WrongResult { rank: u32, part: u32 },
    #[error("rank {rank} gets part {part} in another order of operations than rank 0")]
    Diverges { rank: u32, part: u32 },
    #[error("rank {rank} can end the round before rank {peer} has begun it")]
    RunsAhead { rank: u32, peer: u32 },
    #[error("rank {rank} can end the round while a peer still reads its input")]
    LeavesEarly { rank: u32 },
}

/// Proves of `schedules`, one for each rank, that each contribution arrives exactly once, all ranks
/// get the same bits, no memory is read early or reused early, every wait is met, and no rank ends
/// before all have begun. It does so with separate buffers, and in place where `spec` allows that.
pub fn check(spec: &ScheduleSpec, schedules: &[Vec<Phase>]) -> Result<(), Flaw> {
    assert_eq!(schedules.len(), spec.ranks as usize, "one schedule for each rank");
    let steps = schedules.iter().map(|phases| phases.iter().map(|phase| (phase, false)).collect());
    let rules = Rules { outline: spec.into(), stores_within: None, copies_at_once: false };
    rules.prove(&Vec::from_iter(steps))
}

/// Proves the same of every variant of a schedule, under the rules of the kernel.
#[cfg(test)]
pub(crate) fn prove(schedule: super::Schedule, cluster: &Cluster) -> Result<(), Flaw> {
    let programs: Vec<_> =
        (0..cluster.ranks() as u32).map(|rank| schedule.program(cluster, rank)).collect();
    let has_stores = cluster.stores && matches!(schedule, super::Schedule::TwoLevel(_));
    prove_programs(&programs, has_stores.then_some(cluster))
}

#[cfg(test)]
pub(crate) fn prove_programs(
    programs: &[super::Program],
    stores_within: Option<&Cluster>,
) -> Result<(), Flaw> {
    let (outline, variants) = (programs[0].outline, programs[0].variants.len());
    assert!(programs.iter().all(|it| (it.outline, it.variants.len()) == (outline, variants)));
    (0..variants).try_for_each(|variant| {
        let steps = programs.iter().map(|program| {
            program.variants[variant].iter().map(|stage| (&stage.phase, stage.is_silent)).collect()
        });
        Rules { outline, stores_within, copies_at_once: true }.prove(&Vec::from_iter(steps))
    })
}

/// A phase, and whether its messages lack signals.
type Step<'a> = (&'a Phase, bool);

/// How a schedule is run.
#[derive(Clone, Copy)]
struct Rules<'a> {
    outline: Outline,
    /// If set, messages within its hosts are stores, which read their source at once.
    stores_within: Option<&'a Cluster>,
    /// Whether the copies of a phase may run in any order.
    copies_at_once: bool,
}

impl Rules<'_> {
    fn prove(self, schedules: &[Vec<Step>]) -> Result<(), Flaw> {
        Simulation::new(self, false).run(schedules)?;
        if self.outline.works_in_place {
            Simulation::new(self, true).run(schedules)
        } else {
            Ok(())
        }
    }
}

struct Simulation<'a> {
    rules: Rules<'a>,
    memory: Memory,
    values: Values,
    /// For each rank, the latest phase of every rank that it knows to have run. Phases count from 1.
    clocks: Vec<Vec<Time>>,
    mail: Mailboxes,
    /// By receiver and sender: the silent messages that no signal has followed yet.
    unsignalled: HashMap<(u32, u32), Vec<u32>>,
    /// By a message's number: the silent ones that its signal covers.
    covered: HashMap<u32, Vec<u32>>,
}

impl<'a> Simulation<'a> {
    fn new(rules: Rules<'a>, in_place: bool) -> Self {
        let ranks = rules.outline.ranks as usize;
        Self {
            rules,
            memory: Memory::new(&rules.outline, in_place),
            values: Values::default(),
            clocks: vec![vec![0; ranks]; ranks],
            mail: Mailboxes::new(ranks),
            unsignalled: HashMap::new(),
            covered: HashMap::new(),
        }
    }

    fn run(mut self, schedules: &[Vec<Step>]) -> Result<(), Flaw> {
        let mut remaining: Vec<&[Step]> = schedules.iter().map(Vec::as_slice).collect();
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (rank, phases) in (0..).zip(&mut remaining) {
                while phases.first().is_some_and(|next| self.missing(rank, next.0).is_none()) {
                    self.step(rank, phases[0])?;
                    (*phases, moved) = (&phases[1..], true);
                }
            }
        }
        for (rank, phases) in (0..).zip(remaining) {
            if let Some(peer) = phases.first().and_then(|next| self.missing(rank, next.0)) {
                return Err(Flaw::UnmetWait { rank, peer });
            }
        }
        let unsignalled = self.unsignalled.keys().min().copied();
        if let Some((rank, peer)) = self.mail.first_unreceived().or(unsignalled) {
            return Err(Flaw::StrayMessage { rank, peer });
        }
        self.check_results()?;
        for (rank, clock) in (0..).zip(&self.clocks) {
            if let Some((peer, _)) = (0..).zip(clock).find(|&(peer, &at)| peer != rank && at == 0) {
                return Err(Flaw::RunsAhead { rank, peer });
            }
            if !self.memory.has_no_readers(rank, clock) {
                return Err(Flaw::LeavesEarly { rank });
            }
        }
        Ok(())
    }

    /// A peer whose message the phase still lacks.
    fn missing(&self, rank: u32, phase: &Phase) -> Option<u32> {
        phase.waits.iter().copied().find(|&peer| !self.mail.has(rank, peer))
    }

    /// Checks that `peers` are distinct ranks other than `rank`. They must be distinct because the
    /// kernel handles each peer of a phase in a different thread.
    fn check_peers(&self, rank: u32, mut peers: impl Iterator<Item = u32>) -> Result<(), Flaw> {
        let mut seen = HashSet::from([rank]);
        let bad = peers.find(|&peer| peer >= self.rules.outline.ranks || !seen.insert(peer));
        bad.map_or(Ok(()), |peer| Err(Flaw::BadPeer { rank, peer }))
    }

    fn step(&mut self, rank: u32, (phase, is_silent): Step) -> Result<(), Flaw> {
        self.check_peers(rank, phase.waits.iter().copied())?;
        self.check_peers(rank, phase.fetches.iter().map(|fetch| fetch.peer))?;
        // Silent messages may repeat a peer, since their order does not matter.
        for messages in phase.sends.chunks(if is_silent { 1 } else { usize::MAX }) {
            self.check_peers(rank, messages.iter().map(|message| message.peer))?;
        }
        let mut clock = std::mem::take(&mut self.clocks[rank as usize]);
        clock[rank as usize] += 1;
        let time = clock[rank as usize];
        let now = Access::Phase { rank, time };
        for &peer in &phase.waits {
            let (number, theirs) = self.mail.take(rank, peer).expect("the phase can run");
            clock.iter_mut().zip(&*theirs).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
            for number in self.covered.remove(&number).into_iter().flatten().chain([number]) {
                self.memory.deliver(number, rank, time);
            }
        }
        if let Some(reduction) = &phase.reduction {
            let mut fetched = HashMap::new();
            for &Fetch { peer, via } in &phase.fetches {
                let span = Span::Input(reduction.part);
                if !self.rules.outline.registered {
                    return Err(Flaw::BadSpan { rank: peer, span });
                }
                let value = self.read(peer, span, reduction.part, now, &clock)?;
                self.memory.write(rank, Span::Slot(via), None, now, &clock)?;
                fetched.insert(Span::Slot(via), value);
            }
            let read = |span: &Span| match fetched.get(span) {
                Some(&value) => Ok(value),
                None => self.read(rank, *span, reduction.part, now, &clock),
            };
            let terms = reduction.terms.iter().map(read).collect::<Result<Vec<_>, _>>()?;
            let value = self.values.reduce(rank, reduction.part, terms)?;
            if !matches!(reduction.to, Span::Partial(_)) && !self.is_complete(value) {
                return Err(Flaw::Incomplete { rank });
            }
            self.memory.write(rank, reduction.to, Some(value), now, &clock)?;
        }
        if self.rules.copies_at_once {
            self.check_independent(rank, &phase.copies)?;
        }
        for copy in &phase.copies {
            let value = self.take(rank, copy, now, &clock)?;
            self.memory.write(rank, copy.to, Some(value), now, &clock)?;
        }
        let sender_clock = Rc::<[Time]>::from(clock.as_slice());
        let mut staged = None;
        for message in &phase.sends {
            let number = self.post(rank, message.peer, (!is_silent).then(|| sender_clock.clone()));
            self.send(rank, message, Access::Message(number), &mut staged, &clock)?;
        }
        self.clocks[rank as usize] = clock;
        Ok(())
    }

    /// Checks that no copy writes what another reads or writes.
    fn check_independent(&self, rank: u32, copies: &[Move]) -> Result<(), Flaw> {
        let mut writers = HashMap::new();
        for (number, &Move { to: span, .. }) in copies.iter().enumerate() {
            if writers.insert(self.memory.index(rank, span)?, number).is_some() {
                return Err(Flaw::ReusedEarly { rank, span });
            }
        }
        for (number, &Move { from: span, .. }) in copies.iter().enumerate() {
            if writers.get(&self.memory.index(rank, span)?).is_some_and(|&writer| writer != number)
            {
                return Err(Flaw::ReusedEarly { rank, span });
            }
        }
        Ok(())
    }

    /// Returns the number of a new message. One with a signal brings its sender's clock.
    fn post(&mut self, rank: u32, peer: u32, signal: Option<Rc<[Time]>>) -> u32 {
        let Some(sender_clock) = signal else {
            let number = self.mail.number_silent();
            self.unsignalled.entry((peer, rank)).or_default().push(number);
            return number;
        };
        let number = self.mail.post(peer, rank, sender_clock);
        if let Some(silent) = self.unsignalled.remove(&(peer, rank)) {
            self.covered.insert(number, silent);
        }
        number
    }

    fn send(
        &mut self,
        rank: u32,
        &Message { peer, data, via }: &Message,
        transfer: Access,
        staged: &mut Option<(u32, Span)>,
        clock: &[Time],
    ) -> Result<(), Flaw> {
        let Some(data) = data else { return Ok(()) };
        let Rules { outline, stores_within, .. } = self.rules;
        let is_store = stores_within.is_some_and(|it| it.host_of(rank) == it.host_of(peer));
        // Stores reach only store slots of a peer, and queues only queue slots and registered buffers.
        let in_window = |rank, span| {
            let is_reachable = match span {
                Span::Input(_) | Span::Output(_) => outline.registered,
                Span::Slot(slot) | Span::Partial(slot) => {
                    outline.queue_slot(slot).is_none() == is_store
                }
            };
            if is_reachable { Ok(()) } else { Err(Flaw::BadSpan { rank, span }) }
        };
        in_window(peer, data.to)?;
        let now = Access::Phase { rank, time: clock[rank as usize] };
        let value = if is_store {
            self.take(rank, &data, now, clock)?
        } else if let Some(slot) = via {
            let value = self.take(rank, &data, now, clock)?;
            // Nothing else may read the slot: toward a mapped peer it is never filled.
            if staged.replace((slot, data.from)) != Some((slot, data.from)) {
                self.memory.write(rank, Span::Slot(slot), None, now, clock)?;
            }
            self.memory.read(rank, Span::Slot(slot), transfer, clock)?;
            value
        } else {
            in_window(rank, data.from)?;
            self.take(rank, &data, transfer, clock)?
        };
        self.memory.write(peer, data.to, Some(value), transfer, clock)
    }

    /// Reads the source of a move, which copies bytes and cannot change their width.
    fn take(
        &mut self,
        rank: u32,
        data: &Move,
        access: Access,
        clock: &[Time],
    ) -> Result<Value, Flaw> {
        if matches!(data.from, Span::Partial(_)) != matches!(data.to, Span::Partial(_)) {
            return Err(Flaw::Mismatch { rank, span: data.from });
        }
        self.read(rank, data.from, data.part, access, clock)
    }

    fn read(
        &mut self,
        rank: u32,
        span: Span,
        part: u32,
        access: Access,
        clock: &[Time],
    ) -> Result<Value, Flaw> {
        let value = self.memory.read(rank, span, access, clock)?;
        let value = value.ok_or(Flaw::ReadTooEarly { rank, span })?;
        if value.part() == part { Ok(value) } else { Err(Flaw::Mismatch { rank, span }) }
    }

    fn is_complete(&self, value: Value) -> bool {
        self.values.contributions(value) == self.rules.outline.ranks as usize
    }

    fn check_results(&self) -> Result<(), Flaw> {
        let Outline { collective, root, ranks, .. } = self.rules.outline;
        for rank in 0..ranks {
            for part in self.memory.output_parts(rank) {
                let got = self.memory.output(rank, part);
                let right = match collective {
                    Collective::AllReduce | Collective::ReduceScatter => {
                        got.is_some_and(|got| got.part() == part && self.is_complete(got))
                    }
                    Collective::AllGather => got == Some(Value::Input { rank: part, part }),
                    Collective::AllToAll => got == Some(Value::Input { rank: part, part: rank }),
                    Collective::Broadcast => got == Some(Value::Input { rank: root, part }),
                };
                if !right {
                    return Err(Flaw::WrongResult { rank, part });
                }
                if collective == Collective::AllReduce && got != self.memory.output(root, part) {
                    return Err(Flaw::Diverges { rank, part });
                }
            }
        }
        Ok(())
    }
}

//! Running schedules in the calling thread, as one channel of `kernels/cuda/collective.cu` does.

use std::collections::HashMap;

use genever_transport::{Error, Group, Place, Poster, QueueOptions, Result};

use crate::communicator::{Plan, Region};
use crate::reduce::{Operand, Reducer};
use crate::schedule::{Fetch, Message, Move, Phase, ScheduleSpec, Span};

#[derive(Debug)]
pub struct Runner {
    /// Signal `r` counts the messages of rank `r`.
    poster: Poster,
    schedules: HashMap<ScheduleSpec, Vec<Phase>>,
    awaited: Vec<u64>,
    rounds: usize,
    rank: usize,
    /// The error of a call that failed partway. It left the ranks' message counts out of step, so
    /// later calls fail too.
    failure: Option<Error>,
}

impl Runner {
    pub fn new(group: &Group) -> Result<Self> {
        let (rank, ranks) = (group.rank(), group.ranks());
        let poster =
            Poster::new(group, &QueueOptions { signals: ranks, ..QueueOptions::default() })?;
        let schedules =
            ScheduleSpec::all(ranks as u32).map(|it| (it, it.phases(rank as u32))).collect();
        Ok(Self { poster, schedules, awaited: vec![0; ranks], rounds: 0, rank, failure: None })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or_else(|| self.poster.queues().check(), Err)
    }

    /// # Safety
    /// The plan's regions must be host memory of the lengths that it implies.
    pub unsafe fn run(&mut self, plan: &Plan) -> Result<()> {
        self.run_rounds(plan).inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn run_rounds(&mut self, plan: &Plan) -> Result<()> {
        let phases = &self.schedules[&plan.spec];
        for start in (0..plan.geometry.part_bytes).step_by(plan.geometry.piece_bytes) {
            let round = Round { plan, start, half: self.rounds % 2 * plan.scratch.half_bytes };
            self.rounds += 1;
            for phase in phases {
                for peer in phase.waits.iter().map(|&peer| peer as usize) {
                    self.awaited[peer] += 1;
                    self.poster.wait_signal(0, peer, self.awaited[peer])?;
                }
                self.fetch(&round, phase)?;
                round.reduce(phase);
                phase.copies.iter().for_each(|copy| round.copy(copy));
                self.send(&round, &phase.sends)?;
            }
        }
        if plan.spec.registered {
            // The application may change its buffers once the call returns.
            for message in phases.iter().flat_map(|phase| &phase.sends) {
                self.flush(message.peer)?;
            }
        }
        Ok(())
    }

    fn fetch(&self, round: &Round, phase: &Phase) -> Result<()> {
        let Some(part) = phase.reduction.as_ref().map(|reduction| reduction.part) else {
            return Ok(());
        };
        let length = round.plan.geometry.length(part, round.start) as u64;
        for &Fetch { peer, via } in &phase.fetches {
            let transfer = (round.place(Span::Slot(via)), round.place(Span::Input(part)), length);
            self.poster.get(0, peer as usize, transfer)?;
        }
        phase.fetches.iter().try_for_each(|fetch| self.flush(fetch.peer))
    }

    fn flush(&self, peer: u32) -> Result<()> {
        self.poster.wait(self.poster.flush(0, peer as usize)?)
    }

    fn send(&self, round: &Round, messages: &[Message]) -> Result<()> {
        let (signal, mut staged) = (self.poster.signal(0, self.rank)?, None);
        for &Message { peer, data, via } in messages {
            let transfer = data.map(|data| {
                let source = via.map_or(data.from, Span::Slot);
                if via.is_some() && std::mem::replace(&mut staged, via) != via {
                    round.copy(&Move { to: source, ..data });
                }
                (round.place(source), round.place(data.to), round.moved(&data) as u64)
            });
            self.poster.put(0, peer as usize, transfer.unwrap_or_default(), Some((signal, 1)))?;
        }
        Ok(())
    }
}

/// Exists only within [`Runner::run`], whose caller vouches for the plan's memory.
struct Round<'a> {
    plan: &'a Plan<'a>,
    start: usize,
    half: usize,
}

impl Round<'_> {
    fn locate(&self, span: Span) -> (&Region<'_>, u64) {
        let [input, output, scratch] = &self.plan.regions;
        let (region, first) = match span {
            Span::Input(_) => (input, 0),
            Span::Output(_) => (output, 0),
            Span::Slot(_) | Span::Partial(_) => (scratch, self.half),
        };
        (region, (first + self.plan.geometry.offset(span, self.start)) as u64)
    }

    fn operand(&self, span: Span) -> Operand {
        let (region, offset) = self.locate(span);
        Operand {
            address: region.base.wrapping_add(offset),
            partial: matches!(span, Span::Partial(_)),
        }
    }

    fn place(&self, span: Span) -> Place {
        let (region, offset) = self.locate(span);
        let held =
            region.window.expect("the checker proves that only windows are sent from and to");
        held.window.at(held.offset.wrapping_add(offset))
    }

    fn moved(&self, data: &Move) -> usize {
        let geometry = &self.plan.geometry;
        let widening = if matches!(data.from, Span::Partial(_)) { geometry.widening } else { 1 };
        geometry.length(data.part, self.start) * widening
    }

    fn copy(&self, data: &Move) {
        let (from, to) = (self.operand(data.from).address, self.operand(data.to).address);
        if from != to {
            // SAFETY: both spans lie in the plan's memory, and the checker proves them free of races.
            unsafe { (from as *const u8).copy_to(to as *mut u8, self.moved(data)) };
        }
    }

    fn reduce(&self, phase: &Phase) {
        let Some(reduction) = &phase.reduction else { return };
        let Plan { call, spec, geometry, .. } = self.plan;
        let reducer = Reducer {
            datatype: call.datatype,
            operation: call.operation,
            ranks: spec.ranks as usize,
            count: geometry.length(reduction.part, self.start) / call.datatype.bytes(),
        };
        let terms = reduction.terms.iter().map(|&term| self.operand(term));
        // SAFETY: as in `copy`.
        unsafe { reducer.run(terms, self.operand(reduction.to)) };
    }
}

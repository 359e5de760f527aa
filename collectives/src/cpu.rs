//! Running schedules in the calling thread, as one channel of `kernels/cuda/collective.cu` does.

use std::sync::atomic::{AtomicU64, Ordering};

use genever_transport::{Error, Group, Peers, Place, Poster, QueueOptions, Result};

use crate::plan::{InWindow, Plan, Region};
use crate::reduce::{Operand, Reducer};
use crate::schedule::{Fetch, Message, Move, Phase, Span, Stage};

#[derive(Debug)]
pub struct Runner {
    poster: Poster,
    /// By peer: how many of its signals have been waited for. Those that have arrived are counted in the
    /// scratch memory.
    awaited: Vec<u64>,
    rounds: usize,
    rank: u32,
    /// The error of a call that failed partway. It left the ranks' message counts out of step, so
    /// later calls fail too.
    failure: Option<Error>,
}

impl Runner {
    pub fn new(group: &Group, peers: &Peers) -> Result<Self> {
        let poster = Poster::with_peers(group, &QueueOptions::default(), peers)?;
        let (rank, awaited) = (group.rank() as u32, vec![0; group.ranks()]);
        Ok(Self { poster, awaited, rounds: 0, rank, failure: None })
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
        for (piece, start) in plan.geometry.starts().enumerate() {
            let round = Round { plan, start, half: self.rounds % 2 * plan.scratch.main.half_bytes };
            self.rounds += 1;
            for Stage { phase, is_silent } in plan.program.variant(piece) {
                phase.waits.iter().try_for_each(|&peer| self.wait(&round, peer))?;
                self.fetch(&round, phase)?;
                round.reduce(phase);
                phase
                    .copies
                    .iter()
                    .for_each(|copy| round.copy(copy, round.operand(copy.to).address));
                self.send(&round, &phase.sends, *is_silent)?;
            }
        }
        if plan.program.outline.registered {
            // The application may change its buffers once the call returns.
            plan.program.peers().try_for_each(|peer| self.flush(peer))?;
        }
        Ok(())
    }

    fn wait(&mut self, round: &Round, peer: u32) -> Result<()> {
        self.awaited[peer as usize] += 1;
        let (arrived, awaited) = (round.counter(self.rank, peer), self.awaited[peer as usize]);
        self.poster.wait_word(arrived, awaited, format_args!("a message from rank {peer}"))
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

    fn send(&self, round: &Round, messages: &[Message], is_silent: bool) -> Result<()> {
        let signal = round.scratch().window.at(round.counter_offset(self.rank));
        let mut staged = None;
        for &Message { peer, data, via } in messages {
            if round.scratch().mapping.has(peer) {
                if let Some(data) = data {
                    round.copy(&data, round.mapped(data.to, peer));
                }
                if !is_silent {
                    round.counter(peer, self.rank).fetch_add(1, Ordering::Release);
                }
                continue;
            }
            let transfer = data.map(|data| {
                let source = via.map_or(data.from, Span::Slot);
                if via.is_some() && std::mem::replace(&mut staged, via) != via {
                    round.copy(&data, round.operand(source).address);
                }
                let length = round.plan.geometry.moved(&data, round.start) as u64;
                (round.place(source), round.place(data.to), length)
            });
            let signal = (!is_silent).then_some((signal, 1));
            self.poster.put(0, peer as usize, transfer.unwrap_or_default(), signal)?;
        }
        Ok(())
    }
}

/// Exists only within [`Runner::run`], whose caller vouches for the plan's memory. All slots lie in one
/// window, since without a GPU nothing is pinned.
struct Round<'a> {
    plan: &'a Plan<'a>,
    start: usize,
    half: usize,
}

impl Round<'_> {
    fn locate(&self, span: Span) -> (&Region<'_>, u64) {
        let Plan { regions: [input, output, scratch], geometry, program, .. } = self.plan;
        let in_part = |part| part as usize * geometry.part_bytes + self.start;
        let (region, offset) = match span {
            Span::Input(part) => (input, in_part(part)),
            Span::Output(part) => (output, in_part(part)),
            Span::Slot(slot) | Span::Partial(slot) => {
                let in_half = match program.outline.queue_slot(slot) {
                    Some(index) => {
                        geometry.queue_slots_at + index as usize * geometry.queue_slot_bytes()
                    }
                    None => slot as usize * geometry.piece_bytes,
                };
                (scratch, self.half + in_half)
            }
        };
        (region, offset as u64)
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

    fn scratch(&self) -> InWindow<'_> {
        self.plan.regions[2].window.expect("scratch memory is a window")
    }

    /// The address of a slot of a mapped peer. Schedules of one level, which also send to outputs, map none.
    fn mapped(&self, slot: Span, peer: u32) -> u64 {
        self.scratch().mapping.addresses[peer as usize] + self.locate(slot).1
    }

    /// Where each rank's scratch memory counts the signals of `sender`.
    fn counter_offset(&self, sender: u32) -> u64 {
        (2 * self.plan.scratch.main.half_bytes + sender as usize * size_of::<u64>()) as u64
    }

    /// The count of the signals of `sender` on `owner`, which is this rank or a mapped peer.
    fn counter(&self, owner: u32, sender: u32) -> &AtomicU64 {
        let address =
            self.scratch().mapping.addresses[owner as usize] + self.counter_offset(sender);
        // SAFETY: the counters are aligned words of the scratch memory, which are only accessed atomically.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }
    }

    fn copy(&self, data: &Move, to: u64) {
        let (from, length) =
            (self.operand(data.from).address, self.plan.geometry.moved(data, self.start));
        if from != to {
            // SAFETY: both spans lie in the plan's memory, and the checker proves them free of races.
            unsafe { (from as *const u8).copy_to(to as *mut u8, length) };
        }
    }

    fn reduce(&self, phase: &Phase) {
        let Some(reduction) = &phase.reduction else { return };
        let Plan { call, program, geometry, .. } = self.plan;
        let reducer = Reducer {
            datatype: call.datatype,
            operation: call.operation,
            ranks: program.outline.ranks as usize,
            count: geometry.length(reduction.part, self.start) / call.datatype.bytes(),
        };
        let terms = reduction.terms.iter().map(|&term| self.operand(term));
        // SAFETY: as in `copy`.
        unsafe { reducer.run(terms, self.operand(reduction.to)) };
    }
}

//! Every rank's spans as the checker sees them: what they hold, and who touched them last.

use std::num::NonZeroU32;
use std::ops::Range;

use super::Flaw;
use super::values::Value;
use crate::Collective;
use crate::schedule::{Outline, Span};

/// Counts a rank's phases from 1. Time 0 is before the round.
pub type Time = u16;

#[derive(Clone, Copy)]
pub enum Access {
    /// Made by a rank itself.
    Phase { rank: u32, time: Time },
    /// Made by a transfer, at any moment until its receiver has waited for it.
    Message(u32),
}

/// A place in [`Memory::reads`], plus one.
type ListIndex = Option<NonZeroU32>;

#[derive(Clone, Copy)]
struct Cell {
    value: Option<Value>,
    partial: bool,
    written: Access,
    /// The latest read since `written`.
    read: ListIndex,
}

pub struct Memory {
    outline: Outline,
    in_place: bool,
    /// By rank: the inputs, the outputs, the store slots, then the queue slots.
    cells: Vec<Vec<Cell>>,
    /// All reads, each linked to the previous read of the same cell. With thousands of ranks there
    /// are too many cells to give each a vector.
    reads: Vec<(Access, ListIndex)>,
    /// By message: the rank and the phase that waited for it.
    delivered: Vec<Option<(u32, Time)>>,
}

impl Memory {
    pub fn new(outline: &Outline, in_place: bool) -> Self {
        let mut memory = Self {
            outline: *outline,
            in_place,
            cells: Vec::new(),
            reads: Vec::new(),
            delivered: Vec::new(),
        };
        for rank in 0..outline.ranks {
            let empty = |time| Cell {
                value: None,
                partial: false,
                written: Access::Phase { rank, time },
                read: None,
            };
            // The application has its buffers until the rank begins. Slots are free before that.
            let mut cells = vec![empty(1); 2 * outline.parts as usize];
            cells.resize(
                cells.len() + (outline.store_slots + outline.queue_slots) as usize,
                empty(0),
            );
            for part in memory.input_parts(rank) {
                cells[part as usize].value = Some(Value::Input { rank, part });
            }
            memory.cells.push(cells);
        }
        memory
    }

    fn input_parts(&self, rank: u32) -> Range<u32> {
        match self.outline.collective {
            Collective::AllGather => rank..rank + 1,
            Collective::Broadcast if rank != self.outline.root => 0..0,
            _ => 0..self.outline.parts,
        }
    }

    pub fn output_parts(&self, rank: u32) -> Range<u32> {
        match self.outline.collective {
            Collective::ReduceScatter => rank..rank + 1,
            _ if self.outline.is_for_root && rank != self.outline.root => 0..0,
            _ => 0..self.outline.parts,
        }
    }

    pub fn output(&self, rank: u32, part: u32) -> Option<Value> {
        self.cells[rank as usize][self.index(rank, Span::Output(part)).ok()?].value
    }

    /// Returns the cell of `span`. In place, an input and an output may share one.
    pub fn index(&self, rank: u32, span: Span) -> Result<usize, Flaw> {
        let Outline { parts, store_slots, queue_slots, has_partials, .. } = self.outline;
        let in_queue_slots = |slot| {
            let index = self.outline.queue_slot(slot).filter(|&index| index < queue_slots);
            index.map(|index| 2 * parts + store_slots + index).ok_or(Flaw::BadSpan { rank, span })
        };
        Ok(match span {
            Span::Input(part) if self.input_parts(rank).contains(&part) => part,
            Span::Output(part) if self.output_parts(rank).contains(&part) => {
                if self.in_place {
                    part
                } else {
                    parts + part
                }
            }
            Span::Slot(slot) if slot < store_slots => 2 * parts + slot,
            Span::Slot(slot) => in_queue_slots(slot)?,
            Span::Partial(slot) if has_partials => in_queue_slots(slot)?,
            _ => return Err(Flaw::BadSpan { rank, span }),
        } as usize)
    }

    pub fn deliver(&mut self, message: u32, rank: u32, time: Time) {
        self.delivered.resize(self.delivered.len().max(message as usize + 1), None);
        self.delivered[message as usize] = Some((rank, time));
    }

    fn reads(&self, cell: &Cell) -> impl Iterator<Item = Access> {
        let follow = |link: ListIndex| link.map(|it| self.reads[it.get() as usize - 1]);
        std::iter::successors(follow(cell.read), move |read| follow(read.1)).map(|read| read.0)
    }

    /// Whether a rank with this clock knows that `access` is over.
    fn is_over(&self, access: Access, clock: &[Time]) -> bool {
        let end = match access {
            Access::Phase { rank, time } => Some((rank, time)),
            Access::Message(number) => self.delivered.get(number as usize).copied().flatten(),
        };
        end.is_some_and(|(rank, time)| clock[rank as usize] >= time)
    }

    /// Whether `rank`, ending with this clock, knows that all fetches from its input are over.
    pub fn has_no_readers(&self, rank: u32, clock: &[Time]) -> bool {
        let inputs = &self.cells[rank as usize][..self.outline.parts as usize];
        // A rank flushes its own transfers before it ends.
        let is_over = |access| matches!(access, Access::Message(_)) || self.is_over(access, clock);
        inputs.iter().flat_map(|cell| self.reads(cell)).all(is_over)
    }

    pub fn read(
        &mut self,
        rank: u32,
        span: Span,
        access: Access,
        clock: &[Time],
    ) -> Result<Option<Value>, Flaw> {
        let index = self.index(rank, span)?;
        if !self.is_over(self.cells[rank as usize][index].written, clock) {
            return Err(Flaw::ReadTooEarly { rank, span });
        }
        let cell = &mut self.cells[rank as usize][index];
        if cell.value.is_some() && cell.partial != matches!(span, Span::Partial(_)) {
            return Err(Flaw::Mismatch { rank, span });
        }
        self.reads.push((access, cell.read));
        cell.read = NonZeroU32::new(self.reads.len() as u32);
        Ok(cell.value)
    }

    pub fn write(
        &mut self,
        rank: u32,
        span: Span,
        value: Option<Value>,
        access: Access,
        clock: &[Time],
    ) -> Result<(), Flaw> {
        if matches!(span, Span::Input(_)) {
            return Err(Flaw::BadSpan { rank, span });
        }
        let index = self.index(rank, span)?;
        let cell = &self.cells[rank as usize][index];
        // In place, a rank's own part is where it belongs already, and nothing is copied.
        let stays =
            self.in_place && matches!((span, access), (Span::Output(_), Access::Phase { .. }));
        if stays && value == cell.value {
            return Ok(());
        }
        if !self.reads(cell).chain([cell.written]).all(|earlier| self.is_over(earlier, clock)) {
            return Err(Flaw::ReusedEarly { rank, span });
        }
        let partial = matches!(span, Span::Partial(_));
        self.cells[rank as usize][index] = Cell { value, partial, written: access, read: None };
        Ok(())
    }
}

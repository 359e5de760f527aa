//! Executing the host's copies and atomics through the copy engines.
//!
//! A batch first downloads all that it reads of GPU memory, and then uploads all that it writes, in order.
//! It ends before a command that reads what an earlier one writes. A copy within GPU memory goes down and
//! up too, since the driver would make it with a kernel. An atomic other than an add is a batch of its own.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use genever_kernels::CopyEngines;
use genever_kernels::engine::{AtomicCommand, COMMAND_RINGS, COMMANDS_PER_RING, Control};

use crate::engine::gates::Gates;
use crate::error::Result;
use crate::memory::{Buffer, Space};
use crate::wqe::Atomic;

const BATCH: usize = 64;
const BOUNCE_BYTES: u64 = 512 << 10;

/// What a command does. The engine kernel has no need to know where an address lies, but the CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum CommandKind {
    Add,
    Upload,
    Download,
    WithinGpu,
    Atomic,
}

/// The kind of the command in each slot of the rings. It is published along with the command.
#[derive(Debug)]
pub(in crate::engine) struct CommandKinds([[AtomicU8; COMMANDS_PER_RING]; COMMAND_RINGS]);

impl Default for CommandKinds {
    fn default() -> Self {
        Self([const { [const { AtomicU8::new(0) }; _] }; _])
    }
}

impl CommandKinds {
    pub fn set(&self, ring: usize, slot: usize, kind: CommandKind) {
        self.0[ring][slot].store(kind as u8, Ordering::Relaxed);
    }

    fn get(&self, ring: usize, slot: usize) -> CommandKind {
        use CommandKind::{Add, Download, Upload, WithinGpu};
        let kind = self.0[ring][slot].load(Ordering::Relaxed);
        [Add, Upload, Download, WithinGpu, CommandKind::Atomic][usize::from(kind)]
    }
}

#[derive(Clone, Copy, Debug)]
struct Step {
    kind: CommandKind,
    source: u64,
    target: u64,
    amount: u64,
    /// Where the bytes of an add or of a copy within GPU memory wait between the download and the upload.
    bounce: u64,
}

impl Step {
    fn length(&self) -> u64 {
        if self.kind == CommandKind::Add { 8 } else { self.amount }
    }

    fn reads(&self) -> Range<u64> {
        let start = if self.kind == CommandKind::Add { self.target } else { self.source };
        start..start + self.length()
    }

    fn writes(&self) -> Range<u64> {
        self.target..self.target + self.length()
    }

    fn adds_with(&self, other: &Self) -> bool {
        [self.kind, other.kind] == [CommandKind::Add; 2] && self.target == other.target
    }

    /// Whether this step's download would overtake the upload of an `earlier` one.
    fn must_follow(&self, earlier: &Self) -> bool {
        let overlap = |a: Range<u64>, b: Range<u64>| a.start < b.end && b.start < a.end;
        let is_hazard = overlap(self.reads(), earlier.writes())
            || self.kind == CommandKind::Download && overlap(self.writes(), earlier.reads());
        is_hazard && !self.adds_with(earlier)
    }
}

#[derive(Debug)]
pub(super) struct Commands {
    batch: Vec<Step>,
    bounce: Buffer,
}

impl Commands {
    pub fn new(space: &Space) -> Result<Self> {
        let bounce = space.allocate_pinned(BOUNCE_BYTES as usize)?;
        Ok(Self { batch: Vec::with_capacity(BATCH), bounce })
    }

    fn waiting(control: &Control, ring: usize) -> Range<u64> {
        control.executed[ring].load(Ordering::Acquire)..control.posted[ring].load(Ordering::Acquire)
    }

    pub fn are_waiting(control: &Control) -> bool {
        (0..COMMAND_RINGS).any(|ring| !Self::waiting(control, ring).is_empty())
    }

    /// Executes a batch of each ring. Returns whether any had commands.
    pub fn serve(
        &mut self,
        copies: &mut CopyEngines,
        control: &Control,
        kinds: &CommandKinds,
        gates: &Gates,
    ) -> Result<bool> {
        let mut found = false;
        for ring in 0..COMMAND_RINGS {
            let waiting = Self::waiting(control, ring);
            if waiting.is_empty() {
                continue;
            }
            found = true;
            self.gather(waiting.clone().map(|index| {
                let slot = index as usize % COMMANDS_PER_RING;
                let command = &control.commands[ring][slot];
                let [source, target, amount] = [&command.source, &command.target, &command.amount]
                    .map(|word| word.load(Ordering::Relaxed));
                Step { kind: kinds.get(ring, slot), source, target, amount, bounce: 0 }
            }));
            let is_atomic =
                |step: &Step| matches!(step.kind, CommandKind::Add | CommandKind::Atomic);
            let has_atomics = self.batch.iter().any(is_atomic);
            let mut execute = || self.execute(copies);
            let executed = if has_atomics { gates.while_closed(execute) } else { Some(execute()) };
            if executed.transpose()?.is_some() {
                let end = waiting.start + self.batch.len() as u64;
                control.executed[ring].store(end, Ordering::Release);
            }
        }
        Ok(found)
    }

    /// Makes a batch of the first commands. A copy that is longer than the bounce buffer stands alone.
    fn gather(&mut self, steps: impl Iterator<Item = Step>) {
        self.batch.clear();
        let mut used = 0;
        for mut step in steps.take(BATCH) {
            step.bounce = self.bounce.address() + used;
            if step.kind == CommandKind::Atomic {
                if self.batch.is_empty() {
                    self.batch.push(step);
                }
                return;
            } else if let Some(earlier) = self.batch.iter().find(|earlier| step.adds_with(earlier))
            {
                step.bounce = earlier.bounce;
            } else if matches!(step.kind, CommandKind::Add | CommandKind::WithinGpu) {
                used += step.length().next_multiple_of(8);
            }
            let is_full = used > BOUNCE_BYTES && !self.batch.is_empty();
            if is_full || self.batch.iter().any(|earlier| step.must_follow(earlier)) {
                return;
            }
            self.batch.push(step);
        }
    }

    fn execute(&self, copies: &mut CopyEngines) -> Result<()> {
        let first = self.batch[0];
        if first.kind == CommandKind::Atomic {
            return execute_atomic(first, copies);
        } else if first.kind != CommandKind::WithinGpu || first.amount <= BOUNCE_BYTES {
            return execute(&self.batch, copies);
        }
        let (mut target, end) = (first.target, first.writes().end);
        while target < end {
            // No part ends within a word.
            let amount = (BOUNCE_BYTES - target % 8).min(end - target);
            let source = first.source + (target - first.target);
            execute(&[Step { source, target, amount, ..first }], copies)?;
            target += amount;
        }
        Ok(())
    }
}

fn execute_atomic(step: Step, copies: &mut CopyEngines) -> Result<()> {
    // SAFETY: the amount of such a command points to its rest, which stays until it counts as executed.
    let rest = unsafe { &*(step.amount as *const AtomicCommand) };
    let operands = rest.operands.each_ref().map(|operand| operand.load(Ordering::Relaxed));
    let atomic = Atomic::of_form(rest.form.load(Ordering::Relaxed) as u8, operands);
    // SAFETY: as in `execute`.
    let old = unsafe {
        copies.download(step.target, step.bounce, atomic.bytes().into())?;
        copies.finish_downloads()?;
        match atomic.is_wide() {
            true => (step.bounce as *const u64).read_volatile(),
            false => (step.bounce as *const u32).read_volatile().into(),
        }
    };
    rest.old.store(old, Ordering::Relaxed);
    // SAFETY: as in `execute`. The host has checked that the word and the result are aligned.
    let mut write = |target, value| unsafe {
        match atomic.is_wide() {
            true => copies.write(target, value),
            false => copies.write_u32(target, value as u32),
        }
    };
    let (new, result) = (atomic.apply(old), rest.result.load(Ordering::Relaxed));
    if new != old {
        write(step.target, new)?;
    }
    if result != 0 {
        write(result, if atomic.is_wide() { old } else { (old as u32).to_be().into() })?;
    }
    Ok(copies.finish_uploads()?)
}

fn execute(batch: &[Step], copies: &mut CopyEngines) -> Result<()> {
    // SAFETY: whoever posts a command keeps its ranges valid until it counts as executed, and each step's
    // bounce bytes lie in the buffer, which only this thread uses.
    unsafe {
        for (at, step) in batch.iter().enumerate() {
            match step.kind {
                CommandKind::Upload => {}
                CommandKind::Add if batch[..at].iter().any(|earlier| step.adds_with(earlier)) => {}
                CommandKind::Download => copies.download(step.source, step.target, step.amount)?,
                _ => copies.download(step.reads().start, step.bounce, step.length())?,
            }
        }
        // Uploads that need nothing from the downloads run beside them.
        let early = batch.iter().take_while(|step| step.kind == CommandKind::Upload).count();
        for step in &batch[..early] {
            copies.upload(step.source, step.target, step.amount)?;
        }
        copies.send_words()?;
        copies.finish_downloads()?;
        for (at, step) in batch.iter().enumerate().skip(early) {
            match step.kind {
                CommandKind::Download | CommandKind::Atomic => {}
                CommandKind::Upload => copies.upload(step.source, step.target, step.amount)?,
                CommandKind::WithinGpu => copies.upload(step.bounce, step.target, step.amount)?,
                CommandKind::Add => {
                    let sum = (step.bounce as *const u64).read_volatile().wrapping_add(step.amount);
                    (step.bounce as *mut u64).write_volatile(sum);
                    if !batch.get(at + 1).is_some_and(|next| next.adds_with(step)) {
                        copies.write(step.target, sum)?;
                    }
                }
            }
        }
    }
    if batch.iter().any(|step| step.kind != CommandKind::Download) {
        copies.finish_uploads()?;
    }
    Ok(())
}

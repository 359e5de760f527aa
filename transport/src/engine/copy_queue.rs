//! Touching registered memory: host memory with the CPU, GPU memory through commands to the engine kernel
//! or to the CPU in its place.
//!
//! Every atomic on GPU memory is thus the GPU's and every atomic on host memory the CPU's, whichever
//! link brought it. The two kinds are not atomic against each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_kernels::engine::{ADD_TO_OWN, ATOMIC, AtomicCommand, COMMANDS_PER_RING};

use super::cpu::CommandKind;
use super::launcher::KernelLauncher;
use super::words;
use crate::error::{Error, Fault, Result};
use crate::memory::{Address, MemoryKind};
use crate::wqe::Atomic;

/// One thread's means of copying and adding. An add becomes visible only after all earlier
/// operations. Operations on GPU memory are counted, and that count serves as a ticket.
#[derive(Debug)]
pub(crate) struct CopyQueue {
    /// On a GPU: the kernel's launcher, and the index of this queue's command ring.
    gpu: Option<(Arc<KernelLauncher>, usize)>,
    fault: Arc<Fault>,
    written: u64,
    posted: u64,
}

impl CopyQueue {
    pub(super) fn new(
        launcher: Option<Arc<KernelLauncher>>,
        ring: usize,
        fault: Arc<Fault>,
    ) -> Self {
        Self { gpu: launcher.map(|launcher| (launcher, ring)), fault, written: 0, posted: 0 }
    }

    /// Copies `length` bytes, and writes each aligned word whole and once. The ranges may overlap only in
    /// host memory.
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy queue has reached its next ticket. If either is GPU
    /// memory, the other must be GPU or pinned memory.
    #[inline(always)]
    pub unsafe fn copy(&mut self, source: Address, target: Address, length: u64) -> Result<()> {
        let kind = match (source.kind, target.kind) {
            (MemoryKind::Host, MemoryKind::Host) => {
                // SAFETY: passed on to the caller.
                unsafe { words::copy(source.at, target.at, length) };
                return Ok(());
            }
            (MemoryKind::Host, MemoryKind::Gpu) => CommandKind::Upload,
            (MemoryKind::Gpu, MemoryKind::Host) => CommandKind::Download,
            (MemoryKind::Gpu, MemoryKind::Gpu) => CommandKind::WithinGpu,
        };
        self.command(kind, source.at, target.at, length)
    }

    /// As [`CopyQueue::copy`], into a staging block, whose words nobody polls.
    ///
    /// # Safety
    /// As for [`CopyQueue::copy`], and the ranges must not overlap.
    #[inline(always)]
    pub unsafe fn stage(&mut self, source: Address, block: Address, length: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            if source.kind == MemoryKind::Gpu || length == 8 {
                return self.copy(source, block, length);
            }
            (source.at as *const u8).copy_to_nonoverlapping(block.at as *mut u8, length as usize);
        }
        Ok(())
    }

    /// Adds to a 64-bit value once all earlier copies are visible.
    ///
    /// # Safety
    /// `target` must be aligned, and stay valid until the copy queue has reached its next ticket.
    pub unsafe fn add(&mut self, target: Address, addend: u64) -> Result<()> {
        if target.kind == MemoryKind::Gpu {
            return self.command(CommandKind::Add, 0, target.at, addend);
        }
        self.wait(self.written)?;
        // SAFETY: the caller vouches for the address.
        unsafe { AtomicU64::from_ptr(target.at as *mut u64) }.fetch_add(addend, Ordering::AcqRel);
        Ok(())
    }

    /// As [`CopyQueue::add`], in one of this rank's own windows.
    ///
    /// # Safety
    /// As for [`CopyQueue::add`].
    #[inline]
    pub unsafe fn add_to_own(&mut self, target: Address, addend: u64) -> Result<()> {
        match target.kind {
            MemoryKind::Gpu => self.command(CommandKind::Add, ADD_TO_OWN, target.at, addend),
            // SAFETY: passed on to the caller.
            MemoryKind::Host => unsafe { self.add(target, addend) },
        }
    }

    /// Applies an atomic once all earlier copies are visible, and stores the word's old value at `result`.
    ///
    /// # Safety
    /// The word and the result must be in the same kind of memory, be aligned to the atomic's width, and stay
    /// valid until the copy queue has reached its next ticket.
    #[inline(never)]
    pub unsafe fn atomic(
        &mut self,
        word: Address,
        atomic: Atomic,
        result: Option<Address>,
    ) -> Result<()> {
        if word.kind == MemoryKind::Gpu {
            return self.atomic_command(word.at, atomic, result.map_or(0, |result| result.at));
        }
        // SAFETY: passed on to the caller.
        let old = atomic.result(unsafe { self.fetch(word, atomic)? });
        if let Some(result) = result {
            // SAFETY: the caller vouches for the result, and `old` has at least that many bytes.
            unsafe { words::copy(old.as_ptr() as u64, result.at, atomic.bytes().into()) };
        }
        Ok(())
    }

    /// Applies an atomic once all earlier copies are visible, waits for that, and returns the word's old value.
    ///
    /// # Safety
    /// The word must be valid, and aligned to the atomic's width.
    pub unsafe fn fetch(&mut self, word: Address, atomic: Atomic) -> Result<u64> {
        if word.kind == MemoryKind::Host {
            self.wait(self.written)?;
            // SAFETY: passed on to the caller.
            return Ok(unsafe { words::apply(word.at, atomic) });
        }
        let index = self.written;
        self.atomic_command(word.at, atomic, 0)?;
        self.wait(self.written)?;
        Ok(self.atomic_slot(index)?.old.load(Ordering::Relaxed))
    }

    fn atomic_command(&mut self, word: u64, atomic: Atomic, result: u64) -> Result<()> {
        self.wait_for_slot()?;
        let rest = self.atomic_slot(self.written)?;
        for (field, operand) in rest.operands.iter().zip(atomic.operands) {
            field.store(operand, Ordering::Relaxed);
        }
        rest.form.store(atomic.form.into(), Ordering::Relaxed);
        rest.result.store(result, Ordering::Relaxed);
        let rest = std::ptr::from_ref(rest) as u64;
        self.command(CommandKind::Atomic, ATOMIC, word, rest)
    }

    /// Returns the place for the rest of command `index`, should that be an atomic.
    fn atomic_slot(&self, index: u64) -> Result<&AtomicCommand> {
        let (launcher, ring) = self.launcher()?;
        Ok(&launcher.atomics()[*ring][index as usize % COMMANDS_PER_RING])
    }

    /// Returns the ticket that covers all operations so far.
    pub fn ticket(&self) -> u64 {
        self.written
    }

    /// The highest ticket whose operations have all taken effect.
    pub fn reached(&self) -> u64 {
        self.gpu.as_ref().map_or(0, |(launcher, ring)| {
            launcher.control().executed[*ring].load(Ordering::Acquire)
        })
    }

    /// Publishes the written commands to the kernel. Returns true while the kernel has not finished them.
    pub fn commit(&mut self) -> bool {
        let Some((launcher, ring)) = &self.gpu else { return false };
        if self.posted != self.written {
            self.posted = self.written;
            launcher.control().posted[*ring].store(self.posted, Ordering::Release);
            launcher.ring();
        }
        self.reached() != self.posted && launcher.poll()
    }

    /// Waits for `ticket`. The kernel never waits for the host, so this ends unless the GPU fails.
    pub fn wait(&mut self, ticket: u64) -> Result<()> {
        while self.reached() < ticket {
            self.commit();
            self.fault.check()?;
            std::thread::yield_now();
        }
        Ok(())
    }

    #[inline(always)]
    fn wait_for_slot(&mut self) -> Result<()> {
        self.wait((self.written + 1).saturating_sub(COMMANDS_PER_RING as u64))
    }

    #[inline(always)]
    fn launcher(&self) -> Result<&(Arc<KernelLauncher>, usize)> {
        self.gpu.as_ref().ok_or_else(|| Error::Internal("GPU memory without a GPU".to_owned()))
    }

    fn command(&mut self, kind: CommandKind, source: u64, target: u64, amount: u64) -> Result<()> {
        self.wait_for_slot()?;
        let (launcher, ring) = self.launcher()?;
        let slot = self.written as usize % COMMANDS_PER_RING;
        launcher.cpu().kinds.set(*ring, slot, kind);
        let command = &launcher.control().commands[*ring][slot];
        command.source.store(source, Ordering::Relaxed);
        command.target.store(target, Ordering::Relaxed);
        command.amount.store(amount, Ordering::Relaxed);
        self.written += 1;
        Ok(())
    }
}

//! Posting from a CPU thread as NVSHMEM's device code does. The opcodes and offsets are those of its
//! `ibgda_device.cuh`, for an RC queue. The CPU can reach the emulated GPU's memory.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use genever_harness::tables::wait_for;
use genever_transport::RawQueue;

/// A key and an address.
pub type At = (u32, u64);

/// What NVSHMEM does to a word.
#[derive(Clone, Copy, Debug)]
pub enum Amo {
    Add(u64),
    /// The same, but of 8 bytes it is not a masked one.
    FetchAdd(u64),
    Xor(u64),
    And(u64),
    Or(u64),
    Set(u64),
    /// The expected value and the new one.
    CompareSwap(u64, u64),
}

/// A WQE without its index and its queue's number.
#[derive(Clone, Debug)]
pub struct Wqe {
    pub opcode: u8,
    pub modifier: u8,
    /// The segments after the control segment.
    pub body: Vec<u8>,
}

fn remote((key, address): At) -> Vec<u8> {
    [&address.to_be_bytes()[..], &key.to_be_bytes(), &[0; 4]].concat()
}

fn data((key, address): At, length: usize) -> Vec<u8> {
    [&(length as u32).to_be_bytes()[..], &key.to_be_bytes(), &address.to_be_bytes()].concat()
}

impl Wqe {
    fn new(opcode: u8, modifier: u8, parts: &[&[u8]]) -> Self {
        let mut body = parts.concat();
        body.resize(body.len().next_multiple_of(16), 0);
        Self { opcode, modifier, body }
    }

    pub fn nop() -> Self {
        Self::new(0x00, 0, &[&[0xee; 16]])
    }

    pub fn dump(local: At) -> Self {
        Self::new(0x23, 0, &[&data(local, 1)])
    }

    pub fn write(local: At, to: At, length: usize) -> Self {
        Self::new(0x08, 0, &[&remote(to), &data(local, length)])
    }

    pub fn read(local: At, from: At, length: usize) -> Self {
        Self { opcode: 0x10, ..Self::write(local, from, length) }
    }

    pub fn inline(bytes: &[u8], to: At) -> Self {
        Self::new(0x08, 0, &[&remote(to), &(bytes.len() as u32 | 1 << 31).to_be_bytes(), bytes])
    }

    pub fn atomic(amo: Amo, bytes: usize, word: At, result: At) -> Self {
        let (opcode, operands) = match (amo, bytes) {
            (Amo::FetchAdd(value), 8) => (0x12, vec![value]),
            (Amo::CompareSwap(expected, value), 8) => (0x11, vec![value, expected]),
            (Amo::Add(value) | Amo::FetchAdd(value), _) => (0x15, vec![value, 0]),
            (Amo::Xor(value), _) => (0x15, vec![value, !0]),
            (Amo::And(value), _) => (0x14, vec![value, 0, !value, 0]),
            (Amo::Or(value), _) => (0x14, vec![value, 0, value, 0]),
            (Amo::Set(value), _) => (0x14, vec![value, 0, !0, 0]),
            (Amo::CompareSwap(expected, value), _) => (0x14, vec![value, expected, !0, !0]),
        };
        let field = |operand: u64| operand.to_be_bytes().into_iter().skip(8 - bytes);
        let mut operands: Vec<_> = operands.into_iter().flat_map(field).collect();
        operands.resize(operands.len().next_multiple_of(16), 0);
        let modifier = if opcode < 0x14 { 0 } else { 7 + bytes as u8 / 4 };
        Self::new(opcode, modifier, &[&remote(word), &operands, &data(result, bytes)])
    }

    /// Its bytes as WQE `index` of queue `number`.
    pub fn bytes(&self, number: u32, index: u64) -> Vec<u8> {
        let head =
            u32::from(self.modifier) << 24 | u32::from(index as u16) << 8 | u32::from(self.opcode);
        let size = number << 8 | (1 + self.body.len() as u32 / 16);
        [&head.to_be_bytes()[..], &size.to_be_bytes(), &[0; 8], &self.body].concat()
    }
}

pub struct Queue {
    pub raw: RawQueue,
    /// The index of the next slot.
    pub next: u64,
}

impl Queue {
    pub fn new(raw: RawQueue) -> Self {
        Self { raw, next: 0 }
    }

    /// The place for results that nobody reads.
    pub fn sink(&self) -> At {
        (self.raw.result_key, self.raw.results)
    }

    /// The first place for a result that is read.
    pub fn result(&self) -> At {
        (self.raw.result_key, self.raw.results + 256)
    }

    /// Returns the result of an atomic of so many bytes.
    pub fn fetched(&self, bytes: usize) -> u64 {
        // SAFETY: the word lies in the result buffer.
        let word = unsafe { AtomicU64::from_ptr(self.result().1 as _) }.load(Ordering::Acquire);
        if bytes == 4 { (word as u32).swap_bytes().into() } else { word }
    }

    /// Writes a WQE to the next slots, once those are free.
    pub fn write(&mut self, wqe: &Wqe) {
        let depth = u64::from(self.raw.depth);
        for slot in wqe.bytes(self.raw.number, self.next).chunks(64) {
            if self.next >= depth {
                self.wait(self.next + 1 - depth).unwrap();
            }
            let address = self.raw.requests + self.next % depth * 64;
            // SAFETY: the slot lies in the ring, and its last WQE has completed.
            unsafe { slot.as_ptr().copy_to(address as *mut u8, slot.len()) };
            self.next += 1;
        }
    }

    /// Announces the slots before `end`.
    pub fn ring(&self, end: u64) {
        // SAFETY: both are aligned words of the queue's.
        unsafe {
            AtomicU32::from_ptr(self.raw.record as _)
                .store((end as u32 & 0xffff).to_be(), Ordering::SeqCst);
            AtomicU64::from_ptr(self.raw.doorbell as _)
                .store(self.raw.number.into(), Ordering::SeqCst);
        }
    }

    pub fn post(&mut self, wqes: &[Wqe]) {
        for wqe in wqes {
            self.write(wqe);
            self.ring(self.next);
        }
    }

    /// Returns `None` while a slot before `end` is incomplete, and then the syndrome of any error.
    pub fn poll(&self, end: u64) -> Option<Result<(), u8>> {
        // SAFETY: these are the last two words of the CQE.
        let words = unsafe { &*((self.raw.completion + 48) as *const [AtomicU64; 2]) };
        let [.., high, low, _, op_own] = words[1].load(Ordering::Acquire).to_ne_bytes();
        let missing = (end as u16).wrapping_sub(u16::from_be_bytes([high, low])).wrapping_sub(2);
        let syndrome = words[0].load(Ordering::Relaxed).to_ne_bytes()[7];
        (u32::from(missing) >= self.raw.depth).then_some(if op_own >> 4 == 13 {
            Err(syndrome)
        } else {
            Ok(())
        })
    }

    fn wait(&self, end: u64) -> Result<(), u8> {
        wait_for("a completion", || self.poll(end))
    }

    pub fn quiet(&self) -> Result<(), u8> {
        self.wait(self.next)
    }
}

//! A progress thread's pinned blocks, through which bytes pass between windows and streams.
//!
//! A block for sending stays with its connection until the stream has taken it. A block for receiving
//! is emptied without waiting for any peer, so receiving always goes on and senders cannot deadlock.

use genever_kernels::engine::NARROW_COPY_BYTES;

use crate::error::Result;
use crate::memory::{Address, Buffer, MemoryKind, Space};

/// PCIe limits staging copies, so a block is too short to make the engine launch the copy kernel.
pub(super) const BLOCK_BYTES: usize = if super::HAS_TEST_SIZES { 256 } else { NARROW_COPY_BYTES };
const SEND_BLOCKS: usize = 16;
const RECEIVE_BLOCKS: usize = 4;

/// Exclusive access to one block. It lives no longer than its [`Staging`].
#[derive(Debug)]
pub(super) struct Block(u64);

impl Block {
    pub fn address(&self, offset: usize) -> Address {
        Address { at: self.0 + offset as u64, kind: MemoryKind::Host }
    }

    /// # Safety
    /// The engine kernel must not be writing within `range`, nor reading it if the caller writes.
    pub unsafe fn bytes(&mut self, range: std::ops::Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= BLOCK_BYTES);
        // SAFETY: the range lies in the block, of which `self` is the only owner on the CPU.
        unsafe { std::slice::from_raw_parts_mut((self.0 as *mut u8).add(range.start), range.len()) }
    }
}

#[derive(Debug)]
pub(crate) struct Staging {
    /// Free blocks for sending. The last is the one most likely in the cache.
    pub(super) for_sending: Vec<Block>,
    /// Blocks for receiving, each with the copy queue's ticket from which it is free.
    pub(super) for_receiving: [(Block, u64); RECEIVE_BLOCKS],
    _memory: Buffer,
}

impl Staging {
    pub fn new(space: &Space) -> Result<Self> {
        let memory = space.allocate_pinned((SEND_BLOCKS + RECEIVE_BLOCKS) * BLOCK_BYTES)?;
        let block = |index: usize| Block(memory.address() + (index * BLOCK_BYTES) as u64);
        Ok(Self {
            for_sending: (0..SEND_BLOCKS).map(block).collect(),
            for_receiving: std::array::from_fn(|index| (block(SEND_BLOCKS + index), 0)),
            _memory: memory,
        })
    }
}

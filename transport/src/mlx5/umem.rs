//! Memory for rings and doorbell records: one allocation and one umem for a whole set.

use std::os::fd::AsFd;
use std::sync::Arc;

use genever_mlx5::{Hca, Umem, UmemOffset};

use crate::error::{Error, Result};
use crate::memory::{Buffer, Space};
use crate::topology::export_pages;

/// The pages that nvidia-peermem pins, which are also the largest of any host.
const PAGE_BYTES: usize = 64 << 10;

/// Where the rings of kernels' queues lie, and how the card reaches them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingPlace {
    /// In GPU memory, through a dma-buf.
    DmaBuf,
    /// In GPU memory, by address: through nvidia-peermem.
    PeerMemory,
    /// In host memory.
    Host,
}

impl std::fmt::Display for RingPlace {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::DmaBuf => "GPU memory by dma-buf",
            Self::PeerMemory => "GPU memory by address",
            Self::Host => "host memory",
        })
    }
}

/// Zeroed whole pages that the card can reach. Its queue pairs must be dropped before it.
pub(super) struct RingMemory {
    /// Dropped first, so that the card has let go before the memory is freed.
    registered: Arc<Umem>,
    buffer: Buffer,
    start: usize,
    pub place: RingPlace,
}

impl RingMemory {
    /// Allocates in GPU memory if the space has a GPU and `on_gpu` is set, and otherwise in host memory.
    pub fn new(card: &Arc<Hca>, space: &Space, on_gpu: bool, length: usize) -> Result<Self> {
        let length = length.next_multiple_of(PAGE_BYTES);
        let Some(context) = space.context().filter(|_| on_gpu) else {
            let buffer = space.allocate_pinned(length + PAGE_BYTES)?;
            let address = buffer.address().next_multiple_of(PAGE_BYTES as u64);
            // SAFETY: the range lies in the buffer, which outlives the registration.
            let registered = unsafe { Umem::at(card, address, length)? };
            let start = (address - buffer.address()) as usize;
            return Ok(Self { registered, buffer, start, place: RingPlace::Host });
        };
        let buffer = space.allocate(length)?;
        let pages = export_pages(context, buffer.address(), length);
        // SAFETY: as above.
        let first =
            match pages.map(|pages| unsafe { Umem::of_dma_buf(card, pages.as_fd(), length) }) {
                Some(Ok(registered)) => {
                    return Ok(Self { registered, buffer, start: 0, place: RingPlace::DmaBuf });
                }
                Some(Err(error)) => error.to_string(),
                None => "the GPU's driver gives none".to_owned(),
            };
        // SAFETY: as above.
        let registered = unsafe { Umem::at(card, buffer.address(), length) }.map_err(|error| {
            Error::System(format!(
                "the card cannot reach rings in GPU memory: as a dma-buf, {first}; through nvidia-peermem, {error}"
            ))
        })?;
        Ok(Self { registered, buffer, start: 0, place: RingPlace::PeerMemory })
    }

    /// Returns `offset` as firmware commands name it.
    pub fn umem_offset(&self, offset: usize) -> UmemOffset {
        UmemOffset { memory: self.registered.clone(), offset }
    }

    pub fn address(&self, offset: usize) -> u64 {
        self.buffer.address() + (self.start + offset) as u64
    }

    /// Fills `bytes` from `address`, which [`RingMemory::address`] has given.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.buffer.read((address - self.buffer.address()) as usize, bytes)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.buffer.write(self.start + offset, bytes)
    }
}

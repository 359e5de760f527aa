//! A port's rings and words. `genever_kernels::port` says who writes each.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use genever_kernels::channel::ABORTED;
use genever_kernels::port::{Header, Rings};
use genever_transport::{Buffer, MemoryKind};
use zerocopy::IntoBytes;

use crate::{DeviceHandle, PortOptions, Result, Space};

const WORD: usize = size_of::<u64>();
pub const HEADER_BYTES: usize = size_of::<Header>();

/// The memory of all queues, which no reference ever covers as a whole.
pub struct Memory {
    pub handle: DeviceHandle,
    pub queues: Vec<QueueMemory>,
    status: Buffer,
    _rings: Buffer,
}

pub struct QueueMemory {
    /// Where its [`Rings`] are, in the port's space.
    rings: u64,
    /// The receive ring as the CPU fills it.
    staging: Slots,
    /// The copy of that ring which kernels read. On host memory, its readers read `staging` itself.
    pub on_gpu: Option<Slots>,
    send: Slots,
    releases: Buffer,
    sent: Buffer,
}

/// A ring of slots, whose number is a power of two.
pub struct Slots {
    buffer: Buffer,
    count: u64,
    stride: u64,
}

impl Slots {
    /// The address of the slot of packet `index`.
    pub fn at(&self, index: u64) -> u64 {
        self.buffer.address() + (index & (self.count - 1)) * self.stride
    }
}

/// # Safety
/// `address` must be an aligned word of host memory that lives for `'a`, and is only accessed atomically.
unsafe fn word<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: passed on to the caller.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

impl Memory {
    pub fn new(space: &Space, options: &PortOptions) -> Result<Self> {
        let PortOptions { queues, slots, send_slots, max_bytes, .. } = *options;
        let stride = HEADER_BYTES + (max_bytes as usize).next_multiple_of(HEADER_BYTES);
        let ring = |count: u32, allocate: fn(&Space, usize) -> Result<Buffer>| -> Result<_> {
            let buffer = allocate(space, count as usize * stride)?;
            Ok(Slots { buffer, count: count.into(), stride: stride as u64 })
        };
        let rings = space.allocate_private(queues as usize * size_of::<Rings>())?;
        let has_gpu = space.kind() == MemoryKind::Gpu;
        let queue = |number: usize| -> Result<_> {
            let offset = number * size_of::<Rings>();
            let queue = QueueMemory {
                rings: rings.address() + offset as u64,
                staging: ring(slots, Space::allocate_pinned)?,
                on_gpu: has_gpu.then(|| ring(slots, Space::allocate_private)).transpose()?,
                send: ring(send_slots.max(1), Space::allocate_pinned)?,
                releases: space.allocate_pinned(slots as usize * WORD)?,
                sent: space.allocate_pinned(WORD)?,
            };
            let words = Rings {
                receive_slots: queue.on_gpu.as_ref().unwrap_or(&queue.staging).at(0),
                send_slots: queue.send.at(0),
                releases: queue.releases.address(),
                sent: queue.sent.address(),
                ..Rings::default()
            };
            rings.write(offset, words.as_bytes())?;
            Ok(queue)
        };
        let all = (0..queues as usize).map(queue).collect::<Result<_>>()?;
        let status = space.allocate_pinned(WORD)?;
        let handle = DeviceHandle {
            rings: rings.address(),
            status: status.address(),
            timeout_ns: options.send_timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            queues,
            slots,
            send_slots,
            max_bytes,
            stride: stride as u32,
            unused: 0,
        };
        Ok(Self { handle, queues: all, status, _rings: rings })
    }

    fn status_word(&self) -> &AtomicU64 {
        // SAFETY: the buffer is one word of host memory.
        unsafe { word(self.status.address()) }
    }

    /// Returns 0 until the port is aborted or an operation fails.
    pub fn status(&self) -> u64 {
        self.status_word().load(Ordering::Acquire)
    }

    /// Ends all waits. An earlier failure is kept, since it says more.
    pub fn abort(&self) {
        let _ =
            self.status_word().compare_exchange(0, ABORTED, Ordering::Release, Ordering::Relaxed);
    }
}

impl QueueMemory {
    /// The slot in host memory of received packet `index`.
    pub fn received(&self, index: u64) -> *mut Header {
        self.staging.at(index) as *mut Header
    }

    /// The slot of packet `index` of those that are sent.
    pub fn outgoing(&self, index: u64) -> *mut Header {
        self.send.at(index) as *mut Header
    }

    /// The word that publishes that slot.
    pub fn sequence(&self, index: u64) -> &AtomicU64 {
        // SAFETY: the send ring is host memory, and nobody copies this field with the rest of a header.
        unsafe { word(self.send.at(index) + offset_of!(Header, sequence) as u64) }
    }

    /// The word that receives the end of a batch which starts at packet `first`.
    pub fn release(&self, first: u64) -> &AtomicU64 {
        let slot = first & (self.staging.count - 1);
        // SAFETY: the buffer is host memory, with a word for each slot.
        unsafe { word(self.releases.address() + slot * WORD as u64) }
    }

    pub fn sent(&self) -> &AtomicU64 {
        // SAFETY: the buffer is one word of host memory.
        unsafe { word(self.sent.address()) }
    }

    pub fn published_address(&self) -> u64 {
        self.rings + offset_of!(Rings, published) as u64
    }

    /// Returns the words of [`Rings`], if they are in host memory.
    pub fn host_words(&self) -> Option<HostWords<'_>> {
        // SAFETY: without a GPU the structure is in host memory, which the port keeps as long as its queues.
        let field = |offset: usize| unsafe { word(self.rings + offset as u64) };
        self.on_gpu.is_none().then(|| HostWords {
            published: field(offset_of!(Rings, published)),
            claimed: field(offset_of!(Rings, claimed)),
            reserved: field(offset_of!(Rings, reserved)),
        })
    }
}

#[derive(Clone, Copy)]
pub struct HostWords<'a> {
    pub published: &'a AtomicU64,
    pub claimed: &'a AtomicU64,
    pub reserved: &'a AtomicU64,
}

//! Work requests, gathered so that one call posts them all.

use std::ptr;

use crate::sys::*;

/// The most bytes that [`Batch::push_inline_write`] takes. Every queue pair has room for them.
pub const MAX_INLINE: usize = 28;

/// Bytes of a local memory region. The default is empty and needs no region.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalSpan {
    /// The first byte.
    pub address: u64,
    /// How many bytes.
    pub len: u32,
    /// The region's local key.
    pub lkey: u32,
}

impl From<LocalSpan> for ibv_sge {
    fn from(span: LocalSpan) -> Self {
        Self { addr: span.address, length: span.len, lkey: span.lkey }
    }
}

/// A place in a peer's memory region.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteAddress {
    /// The first byte.
    pub address: u64,
    /// The region's remote key.
    pub rkey: u32,
}

/// What a work request does with its local span.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Sends it into the peer's next posted receive.
    Send,
    /// Writes it to the peer's memory.
    Write(RemoteAddress),
    /// Writes it, then completes the peer's next posted receive with this value.
    WriteWithImmediate(RemoteAddress, u32),
    /// Fills it from the peer's memory.
    Read(RemoteAddress),
    /// Adds to a 64-bit word of the peer's, and stores the old value in it.
    FetchAdd(RemoteAddress, u64),
}

struct Entry {
    request: ibv_send_wr,
    span: ibv_sge,
    inline: [u8; MAX_INLINE],
}

/// Work requests that have not been posted yet. Within its capacity it never allocates.
pub struct Batch {
    entries: Vec<Entry>,
}

// SAFETY: the entries' pointers are set and used only while posting, under `&mut`.
unsafe impl Send for Batch {}

impl Batch {
    /// An empty batch with room for `capacity` requests.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { entries: Vec::with_capacity(capacity) }
    }

    /// Whether there is nothing to post.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Appends a request. A fenced one starts only when earlier reads and atomics have finished.
    pub fn push(&mut self, id: u64, operation: Operation, local: LocalSpan, fenced: bool) {
        let flags = if fenced { IBV_SEND_FENCE } else { 0 };
        let request = encode(id, operation, local, flags);
        self.entries.push(Entry { request, span: local.into(), inline: [0; MAX_INLINE] });
    }

    /// Appends a write of bytes that travel inside the request.
    ///
    /// # Panics
    /// If there are more than [`MAX_INLINE`] of them.
    pub fn push_inline_write(&mut self, id: u64, bytes: &[u8], to: RemoteAddress) {
        let mut inline = [0; MAX_INLINE];
        inline[..bytes.len()].copy_from_slice(bytes);
        let local = LocalSpan { len: bytes.len() as u32, ..LocalSpan::default() };
        let request = encode(id, Operation::Write(to), local, IBV_SEND_INLINE);
        self.entries.push(Entry { request, span: local.into(), inline });
    }

    /// Marks the last request as signalled. Its completion implies that of all earlier requests.
    pub fn signal_last(&mut self) {
        if let Some(entry) = self.entries.last_mut() {
            entry.request.send_flags |= IBV_SEND_SIGNALED;
        }
    }

    /// Links the requests into a list, lends its head to `post` and empties the batch.
    pub(crate) fn drain_into<T>(&mut self, post: impl FnOnce(*mut ibv_send_wr) -> T) -> T {
        let mut head = ptr::null_mut();
        for entry in self.entries.iter_mut().rev() {
            if entry.request.send_flags & IBV_SEND_INLINE != 0 {
                entry.span.addr = entry.inline.as_ptr() as u64;
            }
            entry.request.sg_list = &raw mut entry.span;
            entry.request.next = head;
            head = &raw mut entry.request;
        }
        let outcome = post(head);
        self.entries.clear();
        outcome
    }
}

fn encode(id: u64, operation: Operation, local: LocalSpan, flags: u32) -> ibv_send_wr {
    let rdma = |at: RemoteAddress| rdma_target { remote_addr: at.address, rkey: at.rkey };
    let mut request = ibv_send_wr::default();
    request.wr_id = id;
    request.send_flags = flags;
    // Some NICs read a segment of length 0 as 2 GiB, so an empty request has none.
    request.num_sge = (local.len != 0).into();
    request.opcode = match operation {
        Operation::Send => IBV_WR_SEND,
        Operation::Write(to) => {
            request.wr.rdma = rdma(to);
            IBV_WR_RDMA_WRITE
        }
        Operation::WriteWithImmediate(to, value) => {
            request.wr.rdma = rdma(to);
            request.imm_data = value.to_be();
            IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Operation::Read(from) => {
            request.wr.rdma = rdma(from);
            IBV_WR_RDMA_READ
        }
        Operation::FetchAdd(RemoteAddress { address, rkey }, value) => {
            request.wr.atomic =
                atomic_target { remote_addr: address, compare_add: value, swap: 0, rkey };
            IBV_WR_ATOMIC_FETCH_AND_ADD
        }
    };
    request
}

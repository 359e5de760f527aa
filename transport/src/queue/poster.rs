//! Posting WQEs from the CPU: what a kernel does, for queues in host memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use genever_gin_abi::mlx5::{
    AtomicSegment, COMPLETION_WANTED, ControlSegment, DataSegment, MAX_TRANSFER, RemoteSegment,
    SEGMENT_BYTES, SLOT_BYTES, opcode,
};
use genever_kernels::engine::{Queue, SINK_KEY};
use parking_lot::Mutex;
use zerocopy::{FromZeros, transmute};

use super::ring::Progress;
use super::{QueueOptions, Queues};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::window::Place;

type Segment = [u8; SEGMENT_BYTES];

/// Stands for everything posted to one queue up to some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    queue: usize,
    end: u64,
}

/// Queues that CPU threads post to. Any number of threads may share them.
#[derive(Debug)]
pub struct Poster {
    queues: Queues,
    writers: Vec<Writer>,
}

#[derive(Debug)]
struct Writer {
    queue: Queue,
    address: u64,
    next: Mutex<u64>,
}

impl Writer {
    fn progress(&self) -> &Progress {
        // SAFETY: the queue is in host memory, and lives as long as the poster that owns the writer.
        unsafe { &*(self.address as *const Progress) }
    }
}

impl Poster {
    /// Creates queues in host memory. Every rank of the group must call this.
    pub fn new(group: &Group, options: &QueueOptions) -> Result<Self> {
        let queues = Queues::new(group, &QueueOptions { for_cpu: true, counters: 0, ..*options })?;
        let writers = queues.states.read()?.into_iter().zip(queues.states.addresses());
        let writers = writers
            .map(|(queue, address)| Writer { queue, address, next: Mutex::new(0) })
            .collect();
        Ok(Self { queues, writers })
    }

    /// The queues.
    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Copies bytes to `peer`, then adds to a 64-bit value there if `signal` names one. Whoever sees
    /// the sum sees the bytes. Waits only if the queue is full.
    pub fn put(
        &self,
        context: usize,
        peer: usize,
        (local, remote, length): (Place, Place, u64),
        signal: Option<(Place, u64)>,
    ) -> Result<Ticket> {
        let add = signal.map(|(place, addend)| {
            let atomic = AtomicSegment { addend: addend.into(), compare: 0.into() };
            let sink = data_segment(Place { key: SINK_KEY, offset: 0 }, 8);
            (opcode::ATOMIC_FA, 4, [remote_segment(place), transmute!(atomic), sink])
        });
        self.post(context, peer, transfer(opcode::RDMA_WRITE, local, remote, length).chain(add))
    }

    /// Copies bytes from `peer`.
    pub fn get(
        &self,
        context: usize,
        peer: usize,
        (local, remote, length): (Place, Place, u64),
    ) -> Result<Ticket> {
        self.post(context, peer, transfer(opcode::RDMA_READ, local, remote, length))
    }

    /// A ticket for everything posted to `peer` on `context` so far.
    pub fn flush(&self, context: usize, peer: usize) -> Result<Ticket> {
        self.post(context, peer, std::iter::empty())
    }

    /// Whether all that `ticket` stands for has succeeded.
    pub fn is_done(&self, ticket: Ticket) -> Result<bool> {
        // The faults first: what completed before one still counts.
        let (health, progress) = (self.queues.check(), self.writers[ticket.queue].progress());
        let done = progress.completed.load(Ordering::Acquire) >= ticket.end;
        if done { Ok(true) } else { health.map(|()| false) }
    }

    /// Waits until all that `ticket` stands for has succeeded.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        let peer = self.writers[ticket.queue].queue.peer;
        self.until(format_args!("the queue to rank {peer}"), || self.is_done(ticket))
    }

    /// Where signal `index` of `context` is, on any rank.
    pub fn signal(&self, context: usize, index: usize) -> Result<Place> {
        match &self.queues.signals {
            Some(signals) if context < self.queues.contexts() && index < signals.per_context => {
                Ok(signals.window.at(8 * (context * signals.per_context + index) as u64))
            }
            _ => Err(Error::Usage(format!("there is no signal {index} in context {context}"))),
        }
    }

    /// Waits until this rank's signal has reached `least`.
    pub fn wait_signal(&self, context: usize, index: usize, least: u64) -> Result<()> {
        let offset = self.signal(context, index)?.offset;
        let base = self.queues.signals.as_ref().map_or(0, |signals| signals.memory.address());
        // SAFETY: `signal` has checked that the value lies in the signals' host memory.
        let value = unsafe { &*((base + offset) as *const AtomicU64) };
        self.until(format_args!("signal {index} of context {context}"), || {
            Ok(value.load(Ordering::Acquire) >= least)
        })
    }

    fn until(
        &self,
        what: std::fmt::Arguments,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let (group, mut since) = (&self.queues.group, None);
        while !done()? {
            self.queues.check()?;
            let timeout = group.settings().timeout;
            if since.get_or_insert_with(Instant::now).elapsed() > timeout {
                let rank = group.rank();
                return Err(Error::Remote(format!(
                    "rank {rank} waited {timeout:?} for {what} (GENEVER_TIMEOUT)"
                )));
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    fn post(
        &self,
        context: usize,
        peer: usize,
        wqes: impl Iterator<Item = (u8, u32, [Segment; 3])>,
    ) -> Result<Ticket> {
        let (contexts, ranks) = (self.queues.shape.contexts, self.queues.shape.ranks);
        if context >= contexts || peer >= ranks {
            return Err(Error::Usage(format!(
                "there is no queue to rank {peer} in context {context}: there are {ranks} ranks and {contexts} contexts"
            )));
        }
        let place = context * ranks + peer;
        let writer = &self.writers[place];
        let depth = u64::from(writer.queue.depth);
        let mut next = writer.next.lock();
        let ring = |end: u64| {
            writer.progress().record.store(u32::from(end as u16).to_be(), Ordering::Release);
            self.queues.group.engine().wake();
        };
        for (opcode, segments, [first, second, third]) in wqes {
            let credit = Ticket { queue: place, end: (*next + 1).saturating_sub(depth) };
            if !self.is_done(credit)? {
                ring(*next);
                self.wait(credit)?;
            }
            let control: Segment = transmute!(ControlSegment {
                index: (*next as u16).into(),
                opcode,
                queue_and_segments: (writer.queue.number << 8 | segments).into(),
                flags: COMPLETION_WANTED,
                ..ControlSegment::new_zeroed()
            });
            let slot = writer.queue.requests + (*next & (depth - 1)) * SLOT_BYTES as u64;
            // SAFETY: the slot lies in the ring; its last WQE is complete and the lock is ours.
            unsafe { (slot as *mut [Segment; 4]).write([control, first, second, third]) };
            *next += 1;
        }
        ring(*next);
        Ok(Ticket { queue: place, end: *next })
    }
}

fn transfer(
    opcode: u8,
    local: Place,
    remote: Place,
    length: u64,
) -> impl Iterator<Item = (u8, u32, [Segment; 3])> {
    (0..length).step_by(MAX_TRANSFER as usize).map(move |at| {
        let data = data_segment(local.after(at), (length - at).min(MAX_TRANSFER) as u32);
        (opcode, 3, [remote_segment(remote.after(at)), data, [0; SEGMENT_BYTES]])
    })
}

fn remote_segment(place: Place) -> Segment {
    transmute!(RemoteSegment {
        address: place.offset.into(),
        key: place.key.into(),
        reserved: [0; 4]
    })
}

fn data_segment(place: Place, length: u32) -> Segment {
    transmute!(DataSegment {
        length: length.into(),
        key: place.key.into(),
        address: place.offset.into()
    })
}

//! Posting WQEs from the CPU: what a kernel does, for queues in host memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use arrayvec::ArrayVec;
use genever_gin_abi::mlx5::opcode;
use genever_kernels::engine::SINK_KEY;
use parking_lot::Mutex;

use super::create::Executor;
use super::ring::Progress;
use super::{Description, Draft, Peers, QueueOptions, Queues, Shape};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::window::Place;

/// Stands for everything posted to one queue up to some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    queue: usize,
    end: u64,
}

impl Ticket {
    /// The index of its queue, by context and then by position in [`Queues::peers`].
    pub fn queue(self) -> usize {
        self.queue
    }
}

/// Queues that CPU threads post to. Any number of threads may share them.
#[derive(Debug)]
pub struct Poster {
    queues: Queues,
    writers: Vec<Writer>,
}

#[derive(Debug)]
struct Writer {
    queue: Description,
    cursor: Mutex<Cursor>,
}

#[derive(Debug, Default)]
struct Cursor {
    next: u64,
    /// WQEs before this index are known to have a free slot. Asking for each would take a cache line
    /// from the engine.
    limit: u64,
}

impl Poster {
    /// Creates queues in host memory. Every rank of the group must call this.
    pub fn new(group: &Group, options: &QueueOptions) -> Result<Self> {
        Self::with_peers(group, options, &Peers::All)
    }

    /// The same, with queues to `peers` only.
    pub fn with_peers(group: &Group, options: &QueueOptions, peers: &Peers) -> Result<Self> {
        let options = QueueOptions { for_cpu: true, counters: 0, ..*options };
        let queues = Queues::with_peers(group, &options, peers)?;
        let described = match &queues.executor {
            Executor::Engine(_, described) => described,
            Executor::Card(queues) => &queues.set.queues,
        };
        let writers =
            described.iter().map(|&queue| Writer { queue, cursor: Mutex::default() }).collect();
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
        let queue = self.find(context, peer)?;
        let transfer = self.resolve(peer, (local, remote, length))?;
        let add = signal.map(|(place, addend)| self.add(peer, place, addend)).transpose()?;
        self.post(
            queue,
            Draft::transfer(opcode::RDMA_WRITE, transfer).chain(add.into_iter().flatten()),
        )
    }

    /// Copies bytes from `peer`.
    pub fn get(
        &self,
        context: usize,
        peer: usize,
        (local, remote, length): (Place, Place, u64),
    ) -> Result<Ticket> {
        let queue = self.find(context, peer)?;
        let transfer = self.resolve(peer, (local, remote, length))?;
        let settle = self.queues.group.card_fabric().map(|fabric| Draft::settle(fabric.sink_key()));
        self.post(queue, Draft::transfer(opcode::RDMA_READ, transfer).chain(settle))
    }

    /// A ticket for everything posted to `peer` on `context` so far.
    pub fn flush(&self, context: usize, peer: usize) -> Result<Ticket> {
        self.post(self.find(context, peer)?, std::iter::empty())
    }

    /// Whether all that `ticket` stands for has succeeded.
    pub fn is_done(&self, ticket: Ticket) -> Result<bool> {
        // The faults first: what completed before one still counts.
        let health = self.queues.check();
        let done = match &self.queues.executor {
            Executor::Engine(..) => {
                self.progress(ticket.queue).completed.load(Ordering::Acquire) >= ticket.end
            }
            Executor::Card(queues) => queues.set.has_completed(ticket.queue, ticket.end),
        };
        if done { Ok(true) } else { health.map(|()| false) }
    }

    /// Waits until all that `ticket` stands for has succeeded.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        let (peer, ..) = self.queues.shape.locate(ticket.queue);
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

    fn find(&self, context: usize, peer: usize) -> Result<usize> {
        self.queues.shape.place(context, peer).ok_or_else(|| self.no_such_queue(context, peer))
    }

    #[cold]
    fn no_such_queue(&self, context: usize, peer: usize) -> Error {
        let Shape { ranks, contexts, ref peers, .. } = self.queues.shape;
        let cause = if context >= contexts || peer >= ranks {
            format!("there are {ranks} ranks and {contexts} contexts")
        } else {
            format!("it was created for only {} of the {ranks} ranks", peers.len())
        };
        Error::Usage(format!("there is no queue to rank {peer} in context {context}: {cause}"))
    }

    /// A card has keys of its own for a window. The engine takes ours, and checks them itself.
    fn resolve(&self, peer: usize, transfer: (Place, Place, u64)) -> Result<(Place, Place, u64)> {
        match self.queues.group.card_fabric() {
            Some(fabric) if transfer.2 > 0 => {
                fabric.regions.transfer(peer, transfer).map_err(|error| self.refuse(error))
            }
            _ => Ok(transfer),
        }
    }

    fn add(&self, peer: usize, place: Place, addend: u64) -> Result<ArrayVec<Draft, 2>> {
        let Some(fabric) = self.queues.group.card_fabric() else {
            return Ok(ArrayVec::from_iter([Draft::add(place, addend, SINK_KEY)]));
        };
        Ok(match fabric.regions.word(peer, place).map_err(|error| self.refuse(error))? {
            (word, true) => Draft::add_after_read(word, addend, fabric.sink_key()).into(),
            (word, false) => ArrayVec::from_iter([Draft::add(word, addend, fabric.sink_key())]),
        })
    }

    /// Fails the queues, as the engine does for a bad WQE.
    fn refuse(&self, error: Error) -> Error {
        if let Executor::Card(queues) = &self.queues.executor {
            queues.set.fault.raise(error.clone());
        }
        error
    }

    /// Only for the engine's queues, whose record is the start of their progress.
    fn progress(&self, queue: usize) -> &Progress {
        const { assert!(std::mem::offset_of!(Progress, record) == 0) };
        // SAFETY: the queue is in host memory, and lives as long as the poster.
        unsafe { &*(self.writers[queue].queue.record as *const Progress) }
    }

    fn post(&self, queue: usize, wqes: impl Iterator<Item = Draft>) -> Result<Ticket> {
        let writer = &self.writers[queue];
        let (depth, Cursor { next, limit }) =
            (u64::from(writer.queue.depth), &mut *writer.cursor.lock());
        let ring = |end: u64| match &self.queues.executor {
            Executor::Engine(..) => {
                self.progress(queue).record.store(u32::from(end as u16).to_be(), Ordering::Release);
                self.queues.group.engine().wake();
            }
            // SAFETY: the set is in host memory, and the lock is ours.
            Executor::Card(queues) => unsafe { queues.set.publish(queue, end) },
        };
        for wqe in wqes {
            if *next == *limit {
                let room =
                    |slots: u64| Ticket { queue, end: (*next + slots).saturating_sub(depth) };
                let half = depth.div_ceil(2);
                let slots = if self.is_done(room(half)) == Ok(true) { half } else { 1 };
                if !self.is_done(room(slots))? {
                    ring(*next);
                    self.wait(room(slots))?;
                }
                *limit = *next + slots;
            }
            // SAFETY: the ring is in host memory; the slot's last WQE is complete and the lock is ours.
            unsafe { wqe.write(&writer.queue, *next) };
            *next += 1;
        }
        ring(*next);
        Ok(Ticket { queue, end: *next })
    }
}

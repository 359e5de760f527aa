//! Posting WQEs from the CPU: what a kernel does, for queues in host memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use arrayvec::ArrayVec;
use genever_gin_abi::mlx5::opcode;
use parking_lot::Mutex;

use super::{Group, Queues};
use crate::backend::PostRules;
use crate::error::{Error, Result};
use crate::queue::{Connecting, Peers, QueueInfo, QueueOptions, Writers};
use crate::window::{RemoteKey, ZeroBasedKey};
use crate::wqe::{AccessError, Atomic, AtomicSlot, Place, Side, Slot, WqeBuilder};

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
#[doc(alias = "HostQueues")]
pub struct Poster {
    queues: Queues,
    /// By queue.
    cursors: Vec<Mutex<Cursor>>,
    rules: PostRules,
}

#[derive(Debug, Default)]
struct Cursor {
    /// It is set before the first WQE is written.
    info: QueueInfo,
    next: u64,
    /// WQEs before this index are known to have a free slot. Asking about each slot would take a cache line
    /// from the engine.
    limit: u64,
}

impl Poster {
    /// Creates queues in host memory. Every rank of the group must call this.
    pub fn new(group: &Group, options: &QueueOptions) -> Result<Self> {
        Self::with_peers(group, options, &Peers::All)
    }

    /// As [`Poster::new`], with queues to `peers` only.
    pub fn with_peers(group: &Group, options: &QueueOptions, peers: &Peers) -> Result<Self> {
        Self::create(group, options, peers, Connecting::AtOnce)
    }

    /// As [`Poster::with_peers`], for queues that may never be used. On `mlx5`, two ranks make their queue pairs
    /// only at the first operation between them, and nothing but this poster can post to those. Every rank
    /// of the group must call this same function.
    pub fn on_demand(group: &Group, options: &QueueOptions, peers: &Peers) -> Result<Self> {
        Self::create(group, options, peers, Connecting::OnDemand)
    }

    fn create(
        group: &Group,
        options: &QueueOptions,
        peers: &Peers,
        connecting: Connecting,
    ) -> Result<Self> {
        let options = QueueOptions { for_cpu: true, counters: 0, ..*options };
        let queues = Queues::for_writers(group, &options, peers, Writers::Cpu, connecting)?;
        let cursors = (0..queues.shape.queues()).map(|_| Mutex::default()).collect();
        Ok(Self { queues, cursors, rules: group.0.backend.post_rules() })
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
        let queue = self.queues.find(context, peer)?;
        let transfer = self.resolve(peer, (local, remote, length))?;
        let add = signal.map(|(place, addend)| self.add(peer, place, addend)).transpose()?;
        self.post(
            queue,
            WqeBuilder::transfer(opcode::RDMA_WRITE, transfer).chain(add.into_iter().flatten()),
        )
    }

    /// Copies bytes from `peer`.
    pub fn get(
        &self,
        context: usize,
        peer: usize,
        (local, remote, length): (Place, Place, u64),
    ) -> Result<Ticket> {
        let queue = self.queues.find(context, peer)?;
        let transfer = self.resolve(peer, (local, remote, length))?;
        let flush = self.rules.flushes_gets.then(|| WqeBuilder::flush(self.rules.sink_key));
        self.post(queue, WqeBuilder::transfer(opcode::RDMA_READ, transfer).chain(flush))
    }

    /// Applies an atomic to `word` on `peer`, after all earlier puts. Once the ticket is done, this rank has
    /// the word's old value at `result`, in the form that [`Atomic::fetched`] reads. Both places must be aligned
    /// to the atomic's width.
    ///
    /// On `mlx5` there are only the add and the compare-and-swap of a whole 64-bit word.
    pub fn atomic(
        &self,
        context: usize,
        peer: usize,
        mut word: Place,
        atomic: Atomic,
        mut result: Option<Place>,
    ) -> Result<Ticket> {
        let queue = self.queues.find(context, peer)?;
        let PostRules { sink_key, uses_nic_keys, flushes_gets } = self.rules;
        let mut read = None;
        if uses_nic_keys {
            if !atomic.is_standard() {
                return Err(Error::Usage(
                    "on mlx5 the only atomics are the add and the compare-and-swap of 8 bytes: \
                     set GENEVER_LINK=verbs for the others"
                        .to_owned(),
                ));
            }
            if let Some(place) = &mut result {
                (*place, _) = self.translate(peer, Side::Local, *place, 8, true)?;
            }
            let (translated, key) = self.translate(peer, Side::Remote, word, 8, true)?;
            word = translated;
            // As in `WqeBuilder::add_after_read`.
            read = key.is_relaxed.then(|| WqeBuilder::read_to_sink(word, sink_key));
        }
        let flush = (flushes_gets && result.is_some()).then(|| WqeBuilder::flush(sink_key));
        let result = result.unwrap_or(Place { key: sink_key, offset: 0 });
        let slots = WqeBuilder::atomic(word, atomic, result, read.is_some());
        let [read, flush] = [read, flush].map(|wqe| wqe.map(AtomicSlot::from));
        self.post(queue, read.into_iter().chain(slots).chain(flush))
    }

    /// A ticket for everything posted to `peer` on `context` so far.
    pub fn flush(&self, context: usize, peer: usize) -> Result<Ticket> {
        self.post(self.queues.find(context, peer)?, std::iter::empty::<WqeBuilder>())
    }

    /// Whether all that `ticket` stands for has succeeded.
    pub fn is_done(&self, ticket: Ticket) -> Result<bool> {
        // The faults are read first, so that everything that completed before one still counts.
        let health = self.queues.check();
        // SAFETY: a poster's set is in host memory.
        let done = unsafe { self.queues.set.has_completed(ticket.queue, ticket.end) };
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
        self.wait_word(value, least, format_args!("signal {index} of context {context}"))
    }

    /// Waits until `word`, to which peers add, has reached `least`. An error calls the word `what`.
    pub fn wait_word(&self, word: &AtomicU64, least: u64, what: std::fmt::Arguments) -> Result<()> {
        self.until(what, || Ok(word.load(Ordering::Acquire) >= least))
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

    /// Gives both ends of a transfer the keys that the backend understands.
    fn resolve(
        &self,
        peer: usize,
        (local, remote, length): (Place, Place, u64),
    ) -> Result<(Place, Place, u64)> {
        if !self.rules.uses_nic_keys || length == 0 {
            return Ok((local, remote, length));
        }
        let (local, _) = self.translate(peer, Side::Local, local, length, false)?;
        let (remote, _) = self.translate(peer, Side::Remote, remote, length, false)?;
        Ok((local, remote, length))
    }

    /// Returns the WQEs of an add.
    fn add(&self, peer: usize, place: Place, addend: u64) -> Result<ArrayVec<WqeBuilder, 2>> {
        let sink_key = self.rules.sink_key;
        let mut word = place;
        if self.rules.uses_nic_keys {
            let (translated, key) = self.translate(peer, Side::Remote, place, 8, true)?;
            if key.is_relaxed {
                return Ok(WqeBuilder::add_after_read(translated, addend, sink_key).into());
            }
            word = translated;
        }
        Ok(ArrayVec::from_iter([WqeBuilder::add(word, addend, sink_key)]))
    }

    /// Checks `length` bytes at `place`, and returns the place as the NIC names it, with its key. A bad place
    /// fails the queues, as a bad WQE does in the engine.
    fn translate(
        &self,
        peer: usize,
        side: Side,
        place: Place,
        length: u64,
        is_atomic: bool,
    ) -> Result<(Place, ZeroBasedKey)> {
        let parts = &self.queues.group.0;
        let (member, table) = (parts.ranks.member, parts.windows.table.read());
        let owner = if side == Side::Local { member.rank } else { peer };
        let key = table.part(member.group, owner, place, length).and_then(|part| {
            if is_atomic {
                part.aligned(place, length)?;
            }
            let key = match side {
                Side::Local => table.local_key(member.group, place),
                Side::Remote => part.rkey.and_then(RemoteKey::zero_based_key),
            };
            key.ok_or(AccessError::Key)
        });
        match key {
            Ok(key) => {
                Ok((Place { key: key.key, offset: u64::from(key.start) + place.offset }, key))
            }
            Err(cause) => Err(self.refuse(peer, side, place, length, cause)),
        }
    }

    #[cold]
    fn refuse(
        &self,
        peer: usize,
        side: Side,
        place: Place,
        length: u64,
        cause: AccessError,
    ) -> Error {
        let (group, Place { key, offset }) = (&self.queues.group, place);
        let error = Error::Usage(format!(
            "rank {}, peer {peer} ({}): a request names {length} bytes at {side} offset {offset} of key {key:#x}, but {cause}",
            group.rank(),
            group.link(peer)
        ));
        self.queues.set.fault().raise(error.clone());
        error
    }

    fn post(&self, queue: usize, wqes: impl Iterator<Item = impl Slot>) -> Result<Ticket> {
        let Cursor { info, next, limit } = &mut *self.cursors[queue].lock();
        // SAFETY: the set is in host memory, and this thread holds the queue's lock.
        let ring = |end: u64| unsafe { self.queues.set.ring(queue, end) };
        for wqe in wqes {
            if *next == *limit {
                if *next == 0 {
                    *info = self.queues.set.open(queue)?;
                }
                let depth = u64::from(info.depth);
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
            unsafe { wqe.write(info.number, info.requests, info.depth, *next) };
            *next += 1;
        }
        ring(*next);
        Ok(Ticket { queue, end: *next })
    }
}

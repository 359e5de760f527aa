//! Passing the WQEs of rings in GPU memory to the dispatcher, and writing their completions. This is what
//! `kernels/cuda/engine/relay.cuh` does, except that every WQE goes to the dispatcher.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use genever_gin_abi::mlx5::{ControlSegment, SLOT_BYTES, opcode, syndrome};
use genever_kernels::CopyEngines;
use genever_kernels::engine::{Control, FAILED, HOST_HAS_WORK, Mailbox, Queue};

use crate::engine::queue_set::{QueueStates, Rings};
use crate::engine::ring::{completion, written_cqes};
use crate::error::Result;
use crate::memory::{Buffer, Space};
use crate::wqe::{Request, decode, slot_address};

/// [`Queue::state`] while the host holds no WQE.
const RUNNING: u32 = 0;
/// How many slots of the queue that was last in use are fetched along with the doorbell records.
const GUESSED: u64 = 8;
/// How long the dispatcher has to turn WQEs into commands before another scan would hold those up. NCCL's
/// device code rings twice, so that scan mostly finds nothing.
const HEAD_START: Duration = Duration::from_micros(4);

#[derive(Debug)]
pub(super) struct Set {
    /// During a run, the state and the counts here are the true ones.
    queues: Vec<Queue>,
    /// By queue: how many WQEs a scan is fetching.
    taken: Vec<u64>,
    with_host: usize,
    /// Where the queues lie in GPU memory, and their latest copy.
    address: u64,
    copy: Buffer,
    states: Arc<QueueStates>,
}

impl Set {
    pub fn new(space: &Space, rings: &Rings) -> Result<Self> {
        let queues: Vec<_> = rings.rings.iter().map(|ring| ring.queue).collect();
        Ok(Self {
            taken: vec![0; queues.len()],
            with_host: 0,
            address: rings.states.addresses().next().unwrap_or_default(),
            copy: space.allocate_pinned(size_of_val(&*queues))?,
            states: rings.states.clone(),
            queues,
        })
    }

    fn copied(&self, position: usize) -> Queue {
        assert!(position < self.queues.len());
        // SAFETY: the buffer has that many queues, and no download to it is under way.
        unsafe { (self.copy.address() as *const Queue).add(position).read() }
    }

    /// How many of the WQEs taken from a queue can go to the dispatcher. That cannot settle a WAIT, so one
    /// whose WQE has succeeded becomes a NOP, and one whose WQE is in flight stays behind.
    fn settle_waits(&self, position: usize) -> u64 {
        let (queue, taken) = (&self.queues[position], self.taken[position]);
        let Some(offset) = queue.awaited.checked_sub(self.address) else { return taken };
        let main = &self.queues[offset as usize / size_of::<Queue>()];
        for at in queue.fetched..queue.fetched + taken {
            // SAFETY: the slot lies in the mirror ring, beyond what the dispatcher has been told of.
            let slot = unsafe { &mut *(mirror_slot(queue, at) as *mut [u8; SLOT_BYTES]) };
            match decode(slot, queue.number, at) {
                Ok(Request::Wait { number, index }) if number == main.number => {
                    if (main.completed as u32).wrapping_sub(index) as i32 > 0 {
                        slot[offset_of!(ControlSegment, opcode)] = opcode::NOP;
                        slot[offset_of!(ControlSegment, queue_and_segments) + 3] = 1;
                    } else if main.state != FAILED {
                        return at - queue.fetched;
                    }
                }
                _ => {}
            }
        }
        taken
    }
}

#[derive(Debug, Default)]
pub(super) struct Relay {
    sets: Vec<Set>,
    /// Whether this run has read the queues' state.
    has_state: bool,
    /// Whether the last scan left WQEs behind, and whether a completion has made room for them since.
    has_more: bool,
    must_scan: bool,
    /// The set and the position of the queue that last had WQEs.
    latest: Option<(usize, usize)>,
    /// When the last scan ended, if it found WQEs.
    announced: Option<Instant>,
}

impl Relay {
    pub fn add(&mut self, set: Set) {
        self.sets.push(set);
    }

    /// Returns whether the set was there.
    pub fn remove(&mut self, states: &Arc<QueueStates>) -> bool {
        self.sets.extract_if(.., |set| Arc::ptr_eq(&set.states, states)).next().is_some()
    }

    pub fn begin(&mut self) {
        (self.has_state, self.must_scan, self.latest) = (false, true, None);
        self.sets.iter_mut().for_each(|set| set.with_host = 0);
    }

    /// Returns whether anything moved.
    pub fn pass(&mut self, copies: &mut CopyEngines, control: &Control) -> Result<bool> {
        let mut moved = false;
        let is_rung = control.doorbell.load(Ordering::Acquire) != 0
            && self.announced.is_none_or(|time| time.elapsed() > HEAD_START);
        if std::mem::take(&mut self.must_scan) || is_rung {
            // A kernel rings after it has written its record, so the scan sees all that has rung so far.
            control.doorbell.store(0, Ordering::SeqCst);
            moved = self.scan(copies)?;
            self.announced = moved.then(Instant::now);
        }
        let completed = self.collect(copies)?;
        self.must_scan = completed && self.has_more;
        copies.send_words()?;
        Ok(moved || completed)
    }

    /// Reads all doorbell records, and hands the WQEs that they announce to the dispatcher.
    fn scan(&mut self, copies: &mut CopyEngines) -> Result<bool> {
        for set in self.sets.iter().filter(|set| !set.queues.is_empty()) {
            // SAFETY: the set keeps both buffers.
            unsafe { copies.download(set.address, set.copy.address(), set.copy.length() as u64)? };
        }
        // These slots are read after the record, so they are whole as far as it announces them.
        let (guess, mut guessed) = (self.latest, 0);
        if let Some(queue) = guess.map(|(set, position)| &self.sets[set].queues[position]) {
            guessed = room(queue).min(GUESSED);
            fetch(copies, queue, 0..guessed)?;
        }
        copies.finish_downloads()?;

        let is_first = !std::mem::replace(&mut self.has_state, true);
        let (mut moved, mut is_fetching) = (false, false);
        self.has_more = false;
        for (number, set) in self.sets.iter_mut().enumerate() {
            for position in 0..set.queues.len() {
                let Queue { record, state, fetched, completed, .. } = set.copied(position);
                let queue = &mut set.queues[position];
                if is_first {
                    (queue.state, queue.fetched, queue.completed) = (state, fetched, completed);
                    set.with_host += usize::from(state == HOST_HAS_WORK);
                }
                let posted = (u32::from_be(record) as u16).wrapping_sub(queue.fetched as u16);
                let posted = u64::from(posted);
                if posted == 0 {
                    continue;
                } else if queue.state == FAILED {
                    let end = queue.fetched + posted.min(queue.depth.into());
                    complete(copies, queue, queue.fetched..end, syndrome::FLUSHED)?;
                    (queue.fetched, moved) = (end, true);
                    continue;
                }
                let count = posted.min(room(queue));
                let known = if guess == Some((number, position)) { guessed } else { 0 };
                fetch(copies, queue, known..count)?;
                is_fetching |= count > known;
                self.has_more |= count < posted;
                (set.taken[position], self.latest) = (count, Some((number, position)));
            }
        }
        if is_fetching {
            copies.finish_downloads()?;
        }
        Ok(self.announce() || moved)
    }

    /// Tells the dispatcher of the WQEs that a scan has fetched.
    fn announce(&mut self) -> bool {
        let mut moved = false;
        for set in &mut self.sets {
            for position in 0..set.queues.len() {
                if set.taken[position] == 0 {
                    continue;
                }
                let count = set.settle_waits(position);
                self.has_more |= count < std::mem::take(&mut set.taken[position]);
                let queue = &mut set.queues[position];
                if count == 0 {
                    continue;
                } else if queue.state == RUNNING {
                    mailbox(queue).first.store(queue.fetched, Ordering::Relaxed);
                    set.with_host += 1;
                }
                (queue.state, queue.fetched, moved) = (HOST_HAS_WORK, queue.fetched + count, true);
                mailbox(queue).end.store(queue.fetched, Ordering::Release);
            }
        }
        moved
    }

    /// Completes what the dispatcher has finished. Returns whether there was anything.
    fn collect(&mut self, copies: &mut CopyEngines) -> Result<bool> {
        let mut moved = false;
        for set in self.sets.iter_mut().filter(|set| set.with_host > 0) {
            for queue in &mut set.queues {
                let Some((done, failure)) = news(queue) else { continue };
                complete(copies, queue, queue.completed..done, 0)?;
                (queue.completed, moved) = (done, true);
                if failure != 0 {
                    complete(copies, queue, done..done + 1, failure)?;
                    complete(copies, queue, done + 1..queue.fetched, syndrome::FLUSHED)?;
                    queue.state = FAILED;
                } else if done == queue.fetched {
                    queue.state = RUNNING;
                }
                set.with_host -= usize::from(queue.state != HOST_HAS_WORK);
            }
        }
        Ok(moved)
    }

    /// Whether the dispatcher has finished something that has not been completed.
    pub fn has_news(&self) -> bool {
        let waiting = self.sets.iter().filter(|set| set.with_host > 0);
        waiting.flat_map(|set| &set.queues).any(|queue| news(queue).is_some())
    }

    /// Leaves the queues' state in GPU memory.
    pub fn end(&mut self, copies: &mut CopyEngines) -> Result<()> {
        for set in self.sets.iter().filter(|_| self.has_state) {
            for (position, queue) in set.queues.iter().enumerate() {
                let old = set.copied(position);
                let at = |offset| set.address + (position * size_of::<Queue>() + offset) as u64;
                if (old.state, old.fetched, old.completed)
                    != (queue.state, queue.fetched, queue.completed)
                {
                    // SAFETY: the words are the queue's, which the set keeps.
                    unsafe {
                        copies.write(at(offset_of!(Queue, fetched)), queue.fetched)?;
                        copies.write(at(offset_of!(Queue, completed)), queue.completed)?;
                        copies.write_u32(at(offset_of!(Queue, state)), queue.state)?;
                    }
                }
            }
        }
        Ok(copies.finish_uploads()?)
    }
}

fn mailbox(queue: &Queue) -> &Mailbox {
    // SAFETY: a queue in GPU memory has a mailbox, which its set keeps.
    unsafe { &*(queue.mailbox as *const Mailbox) }
}

/// How far the dispatcher has come, and the syndrome with which it has failed there or 0, if that is new.
fn news(queue: &Queue) -> Option<(u64, u8)> {
    let word =
        (queue.state == HOST_HAS_WORK).then(|| mailbox(queue).done.load(Ordering::Acquire))?;
    let (done, failure) = (word >> 8, word as u8);
    (done > queue.completed || failure != 0).then_some((done, failure))
}

/// How many slots of the mirror ring are free.
fn room(queue: &Queue) -> u64 {
    (queue.completed + u64::from(queue.mirror_depth)).saturating_sub(queue.fetched)
}

fn mirror_slot(queue: &Queue, index: u64) -> u64 {
    slot_address(queue.mirror, queue.mirror_depth, index)
}

/// Starts to copy WQEs, counted from the next one, to the mirror ring. Its depth divides that of the send ring.
fn fetch(copies: &mut CopyEngines, queue: &Queue, wqes: Range<u64>) -> Result<()> {
    let (mut index, end) = (queue.fetched + wqes.start, queue.fetched + wqes.end);
    while index < end {
        let next = end.min((index + 1).next_multiple_of(queue.mirror_depth.into()));
        let slot = slot_address(queue.requests, queue.depth, index);
        let length = (next - index) * SLOT_BYTES as u64;
        // SAFETY: the slots lie in the two rings, which the set keeps.
        unsafe { copies.download(slot, mirror_slot(queue, index), length)? };
        index = next;
    }
    Ok(())
}

/// Writes CQEs, each after the one before.
fn complete(copies: &mut CopyEngines, queue: &Queue, wqes: Range<u64>, syndrome: u8) -> Result<()> {
    for index in written_cqes(queue, wqes) {
        let (address, [body, ownership]) = completion(queue, index, syndrome);
        // SAFETY: the words lie in the completion ring, which the set keeps.
        unsafe {
            // The first word is zero in all CQEs until a queue fails.
            if syndrome != 0 {
                copies.write(address, body)?;
            }
            copies.write(address + 8, ownership)?;
        }
    }
    Ok(())
}

//! The doorbell proxy: a thread that rings the card for kernels that cannot. All groups of a process share it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use genever_gin_abi::mlx5::ControlSegment;
use parking_lot::Mutex;

use super::RingPlace;
use super::pairs::QueuePairs;
use crate::error::{Fault, Result};
use crate::runtime::{PerProcess, Poller, Thread, idle_backoff};
use crate::wqe::slot_address;

/// For this long after a doorbell the job counts as active.
const ACTIVE: Duration = Duration::from_secs(1);

/// An assisted set, and the index that each of its queues was last rung with.
type Served = (Arc<QueuePairs>, Vec<u64>);

pub(super) struct DoorbellProxy {
    sets: Arc<Mutex<Vec<Served>>>,
    poller: Arc<Poller>,
    fault: Arc<Fault>,
    _thread: Thread,
}

impl DoorbellProxy {
    /// Returns the process's proxy. It starts one if there is none that works.
    pub fn shared() -> Result<Arc<Self>> {
        static PROXIES: PerProcess<DoorbellProxy> = PerProcess::new();
        PROXIES.get(|proxy| proxy.check().is_ok(), Self::start)
    }

    fn start() -> Result<Self> {
        let sets = Arc::new(Mutex::new(Vec::<Served>::new()));
        let poller = Arc::new(Poller::new()?);
        let (served, pacer) = (sets.clone(), poller.clone());
        let work = move || {
            let backoff = |idle| if served.lock().is_empty() { Duration::MAX } else { pause(idle) };
            pacer.run(backoff, || {
                Ok(served.lock().iter_mut().fold(false, |busy, set| busy | pass(set)))
            })
        };
        let fault = Arc::new(Fault::default());
        let thread = Thread::spawn("genever-dbproxy", fault.clone(), work)?;
        Ok(Self { sets, poller, fault, _thread: thread })
    }

    pub fn check(&self) -> Result<()> {
        self.fault.check()
    }

    /// Starts to ring for a set, which must be assisted.
    pub fn add(&self, set: &Arc<QueuePairs>) {
        self.sets.lock().push((set.clone(), vec![0; set.queues.len()]));
        self.poller.wake();
    }

    pub fn remove(&self, set: &Arc<QueuePairs>) {
        self.sets.lock().retain(|(other, _)| !Arc::ptr_eq(other, set));
    }
}

impl Drop for DoorbellProxy {
    fn drop(&mut self) {
        self.poller.stop();
    }
}

/// Returns how long to sleep after `idle` without a doorbell. An active job's next put would wait for all of a nap.
fn pause(idle: Duration) -> Duration {
    if idle >= ACTIVE {
        return idle_backoff(idle);
    }
    std::thread::yield_now();
    Duration::ZERO
}

/// Rings for each of the set's queues that has new WQEs. Returns true if there was any.
fn pass((set, rung): &mut Served) -> bool {
    let mut busy = false;
    for (position, rung) in rung.iter_mut().enumerate() {
        // SAFETY: the set is assisted.
        let mut end = unsafe { set.word(position) }.load(Ordering::Acquire);
        if set.rings.place == RingPlace::Host {
            end = (*rung..end).find(|&index| !has_arrived(set, position, index)).unwrap_or(end);
        }
        if end > *rung {
            // SAFETY: an assisted queue's record is in host memory, and only this thread rings for it.
            unsafe { set.ring(position, end) };
            (*rung, busy) = (end, true);
        }
    }
    busy
}

/// Returns true if WQE `index` is in host memory. NCCL's kernels fence for their own GPU only, so a doorbell
/// may reach host memory before its WQE.
fn has_arrived(set: &QueuePairs, position: usize, index: u64) -> bool {
    let queue = &set.queues[position];
    let slot = slot_address(queue.requests, queue.depth, index);
    // SAFETY: the ring is in host memory, and any bytes are a control segment.
    let control = unsafe { (slot as *const ControlSegment).read_volatile() };
    control.index.get() == index as u16 && control.queue_and_segments.get() >> 8 == queue.number
}

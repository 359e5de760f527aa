//! The CPU-assisted doorbell: a thread that rings the card for kernels that cannot.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use genever_gin_abi::mlx5::{ControlSegment, SLOT_BYTES};
use parking_lot::Mutex;

use super::RingPlace;
use super::set::Set;
use crate::engine::nap;
use crate::error::{Fault, Result};
use crate::threads::{Poller, Thread};

/// An assisted set, and the index that each of its queues was last rung with.
type Served = (Arc<Set>, Vec<u64>);

pub(super) struct Ringer {
    sets: Arc<Mutex<Vec<Served>>>,
    poller: Arc<Poller>,
    _thread: Thread,
}

impl Ringer {
    pub fn start(fault: Arc<Fault>) -> Result<Self> {
        let (sets, poller) = (Arc::new(Mutex::new(Vec::<Served>::new())), Arc::new(Poller::new()?));
        let (served, pacer) = (sets.clone(), poller.clone());
        let work = move || {
            let nap = |idle| if served.lock().is_empty() { Duration::MAX } else { nap(idle) };
            pacer
                .run(nap, || Ok(served.lock().iter_mut().fold(false, |busy, set| busy | pass(set))))
        };
        Ok(Self { sets, poller, _thread: Thread::spawn("genever-ring", fault, work)? })
    }

    /// `set` must be assisted.
    pub fn add(&self, set: &Arc<Set>) {
        self.sets.lock().push((set.clone(), vec![0; set.queues.len()]));
        self.poller.wake();
    }

    pub fn remove(&self, set: &Arc<Set>) {
        self.sets.lock().retain(|(other, _)| !Arc::ptr_eq(other, set));
    }
}

impl Drop for Ringer {
    fn drop(&mut self) {
        self.poller.stop();
    }
}

/// Returns whether it has rung.
fn pass((set, rung): &mut Served) -> bool {
    let mut busy = false;
    for (place, rung) in rung.iter_mut().enumerate() {
        // SAFETY: the set is assisted.
        let mut end = unsafe { set.word(place) }.load(Ordering::Acquire);
        if set.rings.place == RingPlace::Host {
            end = (*rung..end).find(|&index| !has_arrived(set, place, index)).unwrap_or(end);
        }
        if end > *rung {
            // SAFETY: an assisted queue's record is in host memory, and only this thread rings for it.
            unsafe { set.ring(place, end) };
            (*rung, busy) = (end, true);
        }
    }
    busy
}

/// NCCL's kernels fence for their own GPU only, so a doorbell may reach host memory before its WQE.
fn has_arrived(set: &Set, place: usize, index: u64) -> bool {
    let queue = &set.queues[place];
    let slot = queue.requests + index % u64::from(queue.depth) * SLOT_BYTES as u64;
    // SAFETY: the ring is in host memory, and any bytes are a control segment.
    let control = unsafe { (slot as *const ControlSegment).read_volatile() };
    control.index.get() == index as u16 && control.queue_and_segments.get() >> 8 == queue.number
}

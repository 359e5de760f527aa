//! A rank's end of its group's control thread: set-up steps, and failing the group.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::neighbour::Neighbour;
use super::operator::{Event, FAREWELL, Operator, Order};
use super::tree::{Message, Tree, parent};
use super::{Arrival, Handle, LastWords, Listener};
use crate::error::{Error, Fault, Result};
use crate::threads::{Alarm, Thread};

/// A waiting rank gives rank 0 this much longer than the timeout, since rank 0 can say who is late.
const GRACE: Duration = Duration::from_secs(1);
/// How often a waiting rank looks at its abort flag.
const ABORT_POLL: Duration = Duration::from_millis(20);

/// The most descriptors that a rank passes to a peer in one round. A rank holds those of two rounds at
/// most, from each of its local peers.
pub(crate) const DESCRIPTORS_PER_ROUND: usize = 16;

/// Lets any thread fail the group, on all ranks.
#[derive(Clone, Debug)]
pub(crate) struct Alert {
    orders: Sender<Order>,
    alarm: Arc<Alarm>,
    fault: Arc<Fault>,
}

impl Alert {
    /// Does nothing if the group has failed already.
    pub fn raise(&self, cause: String) {
        if self.fault.check().is_ok() {
            self.order(Order::Tree(Message::Failed(cause)));
        }
    }

    /// The group's fault on this rank.
    pub fn fault(&self) -> Arc<Fault> {
        self.fault.clone()
    }

    fn order(&self, order: Order) {
        // If the thread has ended, its fault says why.
        let _ = self.orders.send(order);
        self.alarm.ring();
    }
}

/// The rank's end of its control thread. Dropping it tells the neighbours that the rank is leaving.
pub(crate) struct Switchboard {
    rank: usize,
    timeout: Duration,
    alert: Alert,
    has_absence: Arc<AtomicBool>,
    events: Receiver<Event>,
    descriptors: HashMap<(usize, u32), OwnedFd>,
    /// The number of the current round's first descriptor. Those below it are not wanted any more.
    first_open: u32,
    _last_words: LastWords,
    _thread: Thread,
}

impl Switchboard {
    /// Joins the tree. `adopt` gets the connections that carry queues' operations; faults of any
    /// rank are raised as `fault`.
    pub fn start(
        listener: Listener,
        handles: &[Handle],
        rank: usize,
        timeout: Duration,
        fault: Arc<Fault>,
        adopt: impl Fn(Arrival) + Send + 'static,
    ) -> Result<Self> {
        let tree = Tree::new(rank, handles.len(), timeout);
        let neighbour = |other: usize| Neighbour::new(rank, other, handles[other], timeout);
        let neighbours = tree.neighbours().map(neighbour).collect();
        let ((orders, order_inbox), (event_outbox, events)) = (channel(), channel());
        let (alarm, has_absence) = (Arc::new(Alarm::new()?), Arc::<AtomicBool>::default());
        let operator = Operator {
            rank,
            listener,
            tree,
            neighbours,
            orders: order_inbox,
            events: event_outbox,
            fault: fault.clone(),
            has_absence: has_absence.clone(),
            adopt: Box::new(adopt),
        };
        let thread_alarm = alarm.clone();
        let thread =
            Thread::spawn("genever-control", fault.clone(), move || operator.run(&thread_alarm))?;
        let alert = Alert { orders, alarm, fault };
        let messenger = alert.clone();
        let last_words = LastWords::new(move |status| {
            let (waiter, told) = channel();
            messenger.order(Order::Exit(status, waiter));
            let _ = told.recv_timeout(FAREWELL);
        });
        Ok(Self {
            rank,
            timeout,
            alert,
            has_absence,
            events,
            descriptors: HashMap::new(),
            first_open: 0,
            _last_words: last_words,
            _thread: thread,
        })
    }

    pub fn alert(&self) -> Alert {
        self.alert.clone()
    }

    /// Whether the next all-gather must fail, and will say why. A wait between two steps ends at this.
    pub fn is_doomed(&self) -> bool {
        self.alert.fault.check().is_err() || self.has_absence.load(Ordering::Relaxed)
    }

    /// Gives every rank every rank's value. If any rank brings an error, all get it.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Vec<T>> {
        let _step = genever_telemetry::trace::step(format_args!("all ranks: {step}"));
        let garbled = |error| Error::Internal(format!("a message at {step} is garbled: {error}"));
        let contribution = postcard::to_stdvec(&mine).map_err(garbled)?;
        let arrived = Message::Arrived { rank: self.rank, step: step.to_owned(), contribution };
        self.alert.order(Order::Tree(arrived));
        let due = Instant::now() + self.timeout + GRACE;
        let gathered = loop {
            if let Some(gathered) = self.wait(step, due, aborted)? {
                break gathered;
            }
        };
        mine?;
        let read = |(rank, bytes): (usize, &Vec<u8>)| {
            let theirs: Result<T> = postcard::from_bytes(bytes).map_err(garbled)?;
            theirs.map_err(|error| Error::Remote(format!("{step} failed on rank {rank}: {error}")))
        };
        gathered.iter().enumerate().map(read).collect()
    }

    /// The number under which descriptor `index` of the current round is passed.
    pub fn descriptor_number(&self, index: usize) -> u32 {
        self.first_open + index as u32
    }

    /// Descriptor `index` of those that rank `from` has passed in the current round.
    pub fn descriptor(&mut self, from: usize, index: usize) -> Result<OwnedFd> {
        let (number, due) = (self.descriptor_number(index), Instant::now() + self.timeout);
        loop {
            if let Some(descriptor) = self.descriptors.remove(&(from, number)) {
                return Ok(descriptor);
            }
            self.wait(&format!("the wait for rank {from}'s memory"), due, &|| false)?;
        }
    }

    /// Closes the descriptors that are left of the current round, which hold their owners' memory. All
    /// ranks must end the same rounds.
    pub fn end_round(&mut self) {
        self.first_open += DESCRIPTORS_PER_ROUND as u32;
        self.descriptors.retain(|&(_, number), _| number >= self.first_open);
    }

    /// Waits briefly for one event, and returns it if it is the result of an all-gather.
    fn wait(
        &mut self,
        step: &str,
        due: Instant,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let rank = self.rank;
        let cause = match self.events.recv_timeout(ABORT_POLL) {
            Ok(Event::Tree(Message::Gathered(gathered))) => return Ok(Some(gathered)),
            Ok(Event::Descriptor { from, number, descriptor }) => {
                if number >= self.first_open {
                    self.descriptors.insert((from, number), descriptor);
                }
                return Ok(None);
            }
            _ if self.alert.fault.check().is_err() => {
                return self.alert.fault.check().map(|()| None);
            }
            _ if aborted() => format!("rank {rank} was aborted at {step}"),
            _ if Instant::now() > due => format!(
                "rank {} did not answer rank {rank} at {step} within {:?} (GENEVER_TIMEOUT), \
                 or could not reach rank 0",
                parent(rank).unwrap_or(0),
                self.timeout
            ),
            _ => return Ok(None),
        };
        self.alert.raise(cause.clone());
        self.alert.fault.note(Error::Remote(cause.clone()));
        Err(Error::Remote(cause))
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.alert.order(Order::Leave);
    }
}

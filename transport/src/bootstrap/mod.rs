//! The bootstrap network: a binary tree of TCP connections, over which the ranks of a group agree on each
//! step of set-up, and learn that one of them has failed or died.

mod arrivals;
mod exchange;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod neighbour;
mod notices;
mod replay;
mod roll_call;
mod setup;
mod spread;
mod task;
mod tree;

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use arrivals::{Arrivals, Outcome, describe};
use exchange::Exchanges;
use neighbour::Neighbour;
use notices::Notices;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use setup::Setup;
use spread::SPREAD_TIMEOUT;
use task::{BootstrapTask, Command, Event};
use tracing::Span;
pub(crate) use tree::CONNECT;
use tree::{Message, Tree};

use crate::error::{Error, Fault, Result};
use crate::runtime::{CONTROL, ExitHook, Interest, TaskHandle, Waker, is_forked};
use crate::socket::{Accepted, Calls, Handle, Listener, Purpose};

/// How often a waiting rank looks at its abort flag.
const ABORT_POLL: Duration = Duration::from_millis(20);

/// The most descriptors that a rank passes to a peer in one round.
const DESCRIPTORS_PER_ROUND: usize = 16;
/// The most descriptors that a rank gets in one round, unless it has more peers than this. It holds those of
/// two rounds at most.
const RECEIVED_PER_ROUND: usize = 128;

/// Returns how many descriptors a rank may pass to each of its `peers` in one round.
pub(crate) fn descriptors_per_round(peers: usize) -> usize {
    (RECEIVED_PER_ROUND / peers.max(1)).clamp(1, DESCRIPTORS_PER_ROUND)
}

/// Lets any thread fail the group, on all ranks.
#[derive(Clone, Debug)]
pub(crate) struct AbortHandle {
    commands: Sender<Command>,
    waker: Waker,
    fault: Arc<Fault>,
    /// Set once this rank has begun to fail the group.
    is_raised: Arc<AtomicBool>,
}

impl AbortHandle {
    /// Fails the group with `cause`, unless it has failed already.
    pub fn raise(&self, cause: String) {
        if self.fault.check().is_ok() {
            self.is_raised.store(true, Ordering::Release);
            self.command(Command::Tree(Message::Failed(cause)));
        }
    }

    /// If this rank has failed the group, waits until the other ranks have the cause. Call this before showing
    /// the application an error that may end its process.
    #[cold]
    pub fn await_spread(&self) {
        let due = Instant::now() + SPREAD_TIMEOUT;
        while self.is_raised.load(Ordering::Acquire) && self.fault.check().is_ok() {
            if Instant::now() > due {
                return self.is_raised.store(false, Ordering::Relaxed);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The group's fault on this rank.
    pub fn fault(&self) -> &Arc<Fault> {
        &self.fault
    }

    fn command(&self, command: Command) {
        // If the task has ended, its fault says why.
        let _ = self.commands.send(command);
        self.waker.wake();
    }
}

/// A rank's end of the tree. Dropping it tells the neighbours that the rank is leaving, and closes the listener.
pub(crate) struct Bootstrap {
    rank: usize,
    ranks: usize,
    timeout: Duration,
    abort: AbortHandle,
    is_doomed: Arc<AtomicBool>,
    events: Receiver<Event>,
    descriptors: HashMap<(usize, u32), OwnedFd>,
    /// The number of the current round's first descriptor. Those below it are not wanted any more.
    first_open: u32,
    exchanges: Exchanges,
    _exit_hook: ExitHook,
    _task: TaskHandle,
}

impl Bootstrap {
    /// Joins the tree of the ranks whose listeners made `handles`.
    pub fn start(
        mut listener: Listener,
        handles: &[Handle],
        rank: usize,
        timeout: Duration,
        span: Span,
    ) -> Result<Self> {
        let fault = Arc::new(Fault::default());
        let task = TaskHandle::new(CONTROL, fault.clone(), span)?;
        let waker = task.waker();
        listener.subscribe(waker.subscription(Interest::Readable))?;
        let tree = Tree::new(rank, handles.len(), timeout);
        let changes = || waker.subscription(Interest::Changes);
        let neighbour = |other| Neighbour::new(rank, other, handles[other], timeout, changes());
        let (commands, their_commands) = channel();
        let (their_events, events) = channel();
        let is_doomed = Arc::<AtomicBool>::default();
        task.start(BootstrapTask {
            rank,
            listener,
            is_listener_polled: false,
            neighbours: tree.neighbours().map(neighbour).collect::<Result<_>>()?,
            tree,
            calls: Calls::new(changes(), timeout),
            notices: Notices {
                rank,
                handles: handles.to_vec(),
                calls: Calls::new(changes(), timeout),
            },
            commands: their_commands,
            events: their_events,
            fault: fault.clone(),
            failure: None,
            is_doomed: is_doomed.clone(),
            acceptors: Vec::new(),
            unclaimed: Vec::new(),
            waiters: Vec::new(),
        });
        let abort = AbortHandle { commands, waker, fault, is_raised: Arc::default() };
        let at_exit = abort.clone();
        let exit_hook = ExitHook::new(move |status| {
            let (waiter, told) = channel();
            at_exit.command(Command::Exit(status, waiter));
            let _ = told.recv_timeout(SPREAD_TIMEOUT);
        });
        Ok(Self {
            rank,
            ranks: handles.len(),
            timeout,
            abort,
            is_doomed,
            events,
            descriptors: HashMap::new(),
            first_open: 0,
            exchanges: Exchanges::default(),
            _exit_hook: exit_hook,
            _task: task,
        })
    }

    /// `GENEVER_TIMEOUT`.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn abort_handle(&self) -> &AbortHandle {
        &self.abort
    }

    /// Gives `acceptor` the connections that peers open for `purpose`, also those that have come already.
    /// It runs on the control thread, and must not block.
    pub fn accept(&self, purpose: Purpose, acceptor: impl Fn(Accepted) + Send + 'static) {
        self.abort.command(Command::Accept(purpose, Box::new(acceptor)));
    }

    /// Returns true if the next step will fail and say why. A wait between two steps must then end.
    pub fn has_failed(&self) -> bool {
        self.abort.fault.check().is_err() || self.is_doomed.load(Ordering::Relaxed)
    }

    /// Gives every rank every rank's value. If any rank brings an error, all get it.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Vec<T>> {
        let encode = |value| postcard::to_stdvec(&value).map_err(|error| garbled(step, error));
        let all = self.take_step(step, mine.and_then(encode).map(Some), aborted)?;
        if all.len() != self.ranks {
            return Err(garbled(step, "some ranks have brought no value"));
        }
        all.iter()
            .map(|it| postcard::from_bytes(it).map_err(|error| garbled(step, error)))
            .collect()
    }

    /// Waits for all ranks, and returns `mine` only if each has a success. This is a reduction, so its
    /// messages do not grow with the group.
    pub fn agree<T>(
        &mut self,
        step: &str,
        mine: Result<T>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<T> {
        self.take_step(step, mine.as_ref().map(|_| None).map_err(Clone::clone), aborted)?;
        mine
    }

    /// Waits for all ranks, and returns the values that they have brought. A rank's own error comes first.
    fn take_step(
        &mut self,
        step: &str,
        mine: Result<Option<Vec<u8>>>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Vec<Vec<u8>>> {
        let _step = genever_telemetry::trace::step(format_args!("all ranks: {step}"));
        let own_error = mine.as_ref().err().cloned();
        let arrival = Arrivals::of_rank(self.rank, step, mine.map_err(|error| error.to_string()));
        self.abort.command(Command::Tree(Message::Arrived(arrival)));
        // The tree ends a step that times out.
        let outcome = loop {
            if let Some(outcome) = self.wait(step, aborted)? {
                break outcome;
            }
        };
        outcome.map_err(|failure| own_error.unwrap_or(Error::Remote(describe(step, &failure))))
    }

    /// The number under which descriptor `index` of the current round is passed.
    fn descriptor_number(&self, index: usize) -> u32 {
        self.first_open + index as u32
    }

    /// Passes descriptor `index` of the current round to the local rank that has `handle`. It gives up before
    /// the other ranks do, so that they learn the cause.
    pub fn pass_descriptor(
        &self,
        handle: &Handle,
        index: usize,
        descriptor: BorrowedFd,
    ) -> io::Result<()> {
        let hello = handle.hello(Purpose::Window, self.rank, self.descriptor_number(index));
        handle.pass(hello, descriptor, self.timeout / 2, &self.abort.fault).map(drop)
    }

    /// Waits for descriptor `index` of those that rank `from` has passed in the current round.
    pub fn descriptor(&mut self, from: usize, index: usize) -> Result<OwnedFd> {
        let (number, due) = (self.descriptor_number(index), Instant::now() + self.timeout);
        loop {
            if let Some(descriptor) = self.descriptors.remove(&(from, number)) {
                return Ok(descriptor);
            }
            if Instant::now() > due {
                self.abort.raise(format!(
                    "rank {from} did not pass on its memory within {:?} (GENEVER_TIMEOUT)",
                    self.timeout
                ));
            }
            self.wait("the wait for a peer's memory", &|| false)?;
        }
    }

    /// Closes the descriptors that are left of the current round, which hold their owners' memory. All
    /// ranks must end the same rounds.
    pub fn end_round(&mut self) {
        self.first_open += DESCRIPTORS_PER_ROUND as u32;
        self.descriptors.retain(|&(_, number), _| number >= self.first_open);
    }

    /// Waits briefly for one event, and returns it if it is the result of a step.
    fn wait(&mut self, step: &str, aborted: &dyn Fn() -> bool) -> Result<Option<Outcome>> {
        let rank = self.rank;
        let cause = match self.events.recv_timeout(ABORT_POLL) {
            Ok(Event::Tree(Message::Finished(outcome))) => return Ok(Some(outcome)),
            Ok(Event::Received { from, message }) => {
                self.exchanges.receive(from, &message);
                return Ok(None);
            }
            Ok(Event::Delivered(id, outcome)) => {
                self.exchanges.confirm(id, outcome);
                return Ok(None);
            }
            Ok(Event::Descriptor { from, number, descriptor }) => {
                if number >= self.first_open {
                    self.descriptors.insert((from, number), descriptor);
                }
                return Ok(None);
            }
            _ if self.abort.fault.check().is_err() => {
                return self.abort.fault.check().map(|()| None);
            }
            _ if aborted() => format!("rank {rank} was aborted at {step}"),
            _ => return Ok(None),
        };
        self.abort.raise(cause.clone());
        self.abort.fault.note(Error::Remote(cause.clone()));
        Err(Error::Remote(cause))
    }
}

fn garbled(step: &str, cause: impl std::fmt::Display) -> Error {
    Error::Internal(format!("a message at {step} is garbled: {cause}"))
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        if !is_forked() {
            let (waiter, told) = channel();
            self.abort.command(Command::Leave(waiter));
            // The task drops the sender within `SPREAD_TIMEOUT`.
            let _ = told.recv();
        }
    }
}

//! A group's control thread: it answers the listener and keeps the tree's connections.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Socket, TcpKeepalive};

use super::tree::{Message, Tree, parent};
use super::{Arrival, Dial, Handle, Listener, Purpose};
use crate::error::{Error, Fault, Result};
use crate::stream::{receive_some, send_some};
use crate::threads::{Alarm, Thread};

/// Far above the largest all-gather of the largest group.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// A waiting rank gives rank 0 this much longer than the timeout, since rank 0 can say who is late.
const GRACE: Duration = Duration::from_secs(1);
/// How often a waiting rank looks at its abort flag.
const ABORT_POLL: Duration = Duration::from_millis(20);

/// What the thread tells the rank.
enum Event {
    Tree(Message),
    Descriptor { from: usize, number: u32, descriptor: OwnedFd },
}

/// Lets any thread fail the group, on all ranks.
#[derive(Clone, Debug)]
pub(crate) struct Alert {
    orders: Sender<Message>,
    alarm: Arc<Alarm>,
    fault: Arc<Fault>,
}

impl Alert {
    /// Does nothing if the group has failed already.
    pub fn raise(&self, cause: String) {
        if self.fault.check().is_ok() {
            self.order(Message::Failed(cause));
        }
    }

    /// The group's fault on this rank.
    pub fn fault(&self) -> Arc<Fault> {
        self.fault.clone()
    }

    fn order(&self, message: Message) {
        // If the thread has ended, its fault says why.
        let _ = self.orders.send(message);
        self.alarm.ring();
    }
}

/// The rank's end of its control thread. Dropping it tells the neighbours that the rank is leaving.
pub(crate) struct Switchboard {
    rank: usize,
    timeout: Duration,
    alert: Alert,
    events: Receiver<Event>,
    descriptors: HashMap<(usize, u32), OwnedFd>,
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
        let mut neighbours: Vec<_> = tree.neighbours().map(Neighbour::new).collect();
        if let Some(parent) = parent(rank) {
            let dial = Dial::start(&handles[parent], handles[parent].hello(Purpose::Tree, rank, 0));
            neighbours[0].line = Line::Dialling(dial.map_err(|error| {
                Error::Remote(format!(
                    "rank {rank} cannot reach rank {parent} at {}: {error}",
                    handles[parent].address()
                ))
            })?);
        }
        let ((orders, order_inbox), (event_outbox, events)) = (channel(), channel());
        let alarm = Arc::new(Alarm::new()?);
        let operator = Operator {
            rank,
            timeout,
            listener,
            tree,
            neighbours,
            orders: order_inbox,
            events: event_outbox,
            fault: fault.clone(),
            adopt: Box::new(adopt),
        };
        let thread_alarm = alarm.clone();
        let thread =
            Thread::spawn("genever-control", fault.clone(), move || operator.run(&thread_alarm))?;
        let alert = Alert { orders, alarm, fault };
        Ok(Self { rank, timeout, alert, events, descriptors: HashMap::new(), _thread: thread })
    }

    pub fn alert(&self) -> Alert {
        self.alert.clone()
    }

    /// Gives every rank every rank's value. If any rank brings an error, all get it.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
        aborted: &dyn Fn() -> bool,
    ) -> Result<Vec<T>> {
        let garbled = |error| Error::Internal(format!("a message at {step} is garbled: {error}"));
        let contribution = postcard::to_stdvec(&mine).map_err(garbled)?;
        self.alert.order(Message::Arrived { rank: self.rank, step: step.to_owned(), contribution });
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

    /// The descriptor that rank `from` has passed for the group's registration `number`.
    pub fn descriptor(&mut self, from: usize, number: u32) -> Result<OwnedFd> {
        let due = Instant::now() + self.timeout;
        loop {
            if let Some(descriptor) = self.descriptors.remove(&(from, number)) {
                return Ok(descriptor);
            }
            self.wait(&format!("the wait for rank {from}'s memory"), due, &|| false)?;
        }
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
                self.descriptors.insert((from, number), descriptor);
                return Ok(None);
            }
            Err(RecvTimeoutError::Timeout) if aborted() => {
                format!("rank {rank} was aborted at {step}")
            }
            Err(RecvTimeoutError::Timeout) if Instant::now() > due => format!(
                "rank {} did not answer rank {rank} at {step} within {:?} (GENEVER_TIMEOUT), \
                 or could not reach rank 0",
                parent(rank).unwrap_or(0),
                self.timeout
            ),
            _ => return self.alert.fault.check().map(|()| None),
        };
        self.alert.raise(cause.clone());
        self.alert.fault.note(Error::Remote(cause.clone()));
        Err(Error::Remote(cause))
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.alert.order(Message::Leaving);
    }
}

/// The thread's state.
struct Operator {
    rank: usize,
    timeout: Duration,
    listener: Listener,
    tree: Tree,
    neighbours: Vec<Neighbour>,
    orders: Receiver<Message>,
    events: Sender<Event>,
    fault: Arc<Fault>,
    adopt: Box<dyn Fn(Arrival) + Send>,
}

impl Operator {
    fn run(mut self, alarm: &Alarm) -> Result<()> {
        let mut leave_by = None;
        loop {
            alarm.arm();
            let now = Instant::now();
            while let Ok(order) = self.orders.try_recv() {
                if order == Message::Leaving {
                    self.neighbours.iter_mut().for_each(|neighbour| neighbour.queue(&order));
                    leave_by = Some(now + GRACE);
                } else {
                    self.tree.receive(self.rank, order, now);
                }
            }
            for arrival in self.listener.poll()? {
                self.admit(arrival);
            }
            self.tree.check_time(now);
            self.exchange(now, leave_by.is_some());
            if leave_by.is_some_and(|time| {
                now > time || !self.neighbours.iter().any(Neighbour::wants_to_send)
            }) {
                return Ok(());
            }
            let mut ready = vec![alarm.readiness()];
            ready.extend(self.listener.sockets().map(|socket| PollFd::new(socket, PollFlags::IN)));
            ready.extend(self.neighbours.iter().filter_map(Neighbour::readiness));
            let due = leave_by.or(self.tree.due());
            alarm.sleep(
                &mut ready,
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(now)),
            );
        }
    }

    fn admit(&mut self, arrival: Arrival) {
        let (from, number) = (arrival.hello.from.get() as usize, arrival.hello.number.get());
        match arrival.hello.purpose {
            Purpose::Tree => {
                let awaited = |child: &&mut Neighbour| {
                    child.rank == from && matches!(child.line, Line::Awaited)
                };
                if let Some(child) = self.neighbours.iter_mut().find(awaited) {
                    child.open(arrival.socket, self.timeout);
                }
            }
            Purpose::Window => {
                if let Some(descriptor) = arrival.descriptor {
                    let _ = self.events.send(Event::Descriptor { from, number, descriptor });
                }
            }
            _ => (self.adopt)(arrival),
        }
    }

    /// Moves messages between the tree and the sockets until neither has any.
    fn exchange(&mut self, now: Instant, leaving: bool) {
        loop {
            for neighbour in &mut self.neighbours {
                let mut messages = Vec::new();
                let result = neighbour.exchange(&mut messages, self.timeout);
                messages
                    .into_iter()
                    .for_each(|message| self.tree.receive(neighbour.rank, message, now));
                if let Err(error) = result {
                    neighbour.line = Line::Closed;
                    self.tree.disconnected(neighbour.rank, error);
                }
            }
            if self.tree.outbox.is_empty() || leaving {
                return;
            }
            for (to, message) in self.tree.outbox.drain(..) {
                if let Some(neighbour) =
                    self.neighbours.iter_mut().find(|neighbour| neighbour.rank == to)
                {
                    neighbour.queue(&message);
                    continue;
                }
                if let Message::Failed(cause) = &message {
                    self.fault.raise(Error::Remote(format!("rank {}: {cause}", self.rank)));
                }
                let _ = self.events.send(Event::Tree(message));
            }
        }
    }
}

/// The connection to the parent or a child. Messages have a 32-bit length before them.
struct Neighbour {
    rank: usize,
    line: Line,
    input: Vec<u8>,
    output: Vec<u8>,
}

enum Line {
    Awaited,
    Dialling(Dial),
    Open(Socket),
    Closed,
}

impl Neighbour {
    fn new(rank: usize) -> Self {
        Self { rank, line: Line::Awaited, input: Vec::new(), output: Vec::new() }
    }

    /// Keep-alive probes find a silent host within `timeout`. Its kernel answers them, so a process
    /// that is merely slow or stopped stays in the group.
    fn open(&mut self, socket: Socket, timeout: Duration) {
        let interval = (timeout / 5).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        let probes =
            TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(3);
        if let Err(error) = socket.set_tcp_keepalive(&probes) {
            log::info!(
                "a silent rank {} will not be noticed: TCP keep-alive failed: {error}",
                self.rank
            );
        }
        self.line = Line::Open(socket);
    }

    fn queue(&mut self, message: &Message) {
        let bytes = postcard::to_stdvec(message).expect("messages serialise");
        self.output.extend((bytes.len() as u32).to_le_bytes());
        self.output.extend(bytes);
    }

    fn wants_to_send(&self) -> bool {
        !self.output.is_empty() && matches!(self.line, Line::Dialling(_) | Line::Open(_))
    }

    fn readiness(&self) -> Option<PollFd<'_>> {
        match &self.line {
            Line::Dialling(dial) => Some(PollFd::new(&dial.socket, PollFlags::OUT)),
            Line::Open(socket) if self.output.is_empty() => {
                Some(PollFd::new(socket, PollFlags::IN))
            }
            Line::Open(socket) => Some(PollFd::new(socket, PollFlags::IN | PollFlags::OUT)),
            Line::Awaited | Line::Closed => None,
        }
    }

    /// Sends and receives what it can. Messages that came before an error are still delivered.
    fn exchange(&mut self, messages: &mut Vec<Message>, timeout: Duration) -> io::Result<()> {
        if let Line::Dialling(dial) = &mut self.line
            && dial.poll()?
            && let Line::Dialling(dial) = std::mem::replace(&mut self.line, Line::Closed)
        {
            self.open(dial.socket, timeout);
        }
        let Line::Open(socket) = &self.line else { return Ok(()) };
        let mut piece = [0; 16 << 10];
        while let received @ 1.. = receive_some(socket, &mut piece)? {
            self.input.extend(&piece[..received]);
            while let Some((length, rest)) = self.input.split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(io::Error::other(format!(
                        "it announced a message of {length} bytes"
                    )));
                }
                let Some(bytes) = rest.get(..length) else { break };
                messages.push(postcard::from_bytes(bytes).map_err(io::Error::other)?);
                self.input.drain(..4 + length);
            }
        }
        if !self.output.is_empty() {
            let sent = send_some(socket, &[IoSlice::new(&self.output)])?;
            self.output.drain(..sent);
        }
        Ok(())
    }
}

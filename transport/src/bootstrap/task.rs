//! A group's task on the control thread: it answers the listener and keeps the tree's connections.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::exchange::MessageId;
use super::neighbour::{Loss, Neighbour};
use super::notices::Notices;
use super::spread::SPREAD_TIMEOUT;
use super::tree::{Message, Tree};
use crate::error::{Error, Fault, Result};
use crate::runtime::Task;
use crate::socket::{Accepted, Calls, DialTarget, Listener, Purpose};

/// How long a rank that closes or exits waits for its neighbours to acknowledge that.
const LINGER: Duration = Duration::from_secs(1);
const LISTENER_POLL: Duration = Duration::from_millis(10);

/// Takes the connections of one purpose. It runs on the control thread, and must not block.
pub(super) type Acceptor = Box<dyn Fn(Accepted) + Send>;

/// What the rank tells the task.
pub(super) enum Command {
    Tree(Message),
    Accept(Purpose, Acceptor),
    /// Sends a message of an exchange straight to its rank.
    Send(MessageId, DialTarget, Vec<u8>),
    /// The process exits with this status. The sender is dropped once the neighbours know.
    Exit(i32, Sender<()>),
    /// The rank closes the group. The sender is dropped once the neighbours know.
    Leave(Sender<()>),
}

/// What the task tells the rank.
pub(super) enum Event {
    Tree(Message),
    Descriptor {
        from: usize,
        number: u32,
        descriptor: OwnedFd,
    },
    /// A peer's message of an exchange. The peer learns of its delivery only after this event.
    Received {
        from: usize,
        message: Vec<u8>,
    },
    /// The outcome of a [`Command::Send`].
    Delivered(MessageId, io::Result<()>),
}

pub(super) struct BootstrapTask {
    pub rank: usize,
    /// Dropped before the neighbours, so that it is closed by the time that they reconnect.
    pub listener: Listener,
    /// Set once the listener has failed, after which a timer takes the place of its events.
    pub is_listener_polled: bool,
    pub tree: Tree,
    pub neighbours: Vec<Neighbour>,
    pub calls: Calls<MessageId>,
    pub notices: Notices,
    pub commands: Receiver<Command>,
    pub events: Sender<Event>,
    pub fault: Arc<Fault>,
    /// The group's failure, from when it is logged until it becomes the fault.
    pub failure: Option<Error>,
    /// Set once a rank has left or the group has failed.
    pub is_doomed: Arc<AtomicBool>,
    pub acceptors: Vec<(Purpose, Acceptor)>,
    /// Connections that came before their purpose had an acceptor.
    pub unclaimed: Vec<Accepted>,
    /// Threads that wait until the neighbours have every message, each with its deadline.
    pub waiters: Vec<(Instant, Sender<()>)>,
}

impl Task for BootstrapTask {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        while let Ok(command) = self.commands.try_recv() {
            self.obey(command, now);
        }
        match self.listener.poll() {
            Ok(arrivals) => arrivals.into_iter().for_each(|accepted| self.admit(accepted, now)),
            Err(error) => {
                let rank = self.rank;
                self.tree
                    .fail(format!("the listener of rank {rank} is out of order: {error}"), now);
                // A listener stays readable for as long as it cannot accept, and the thread would spin.
                self.listener.unsubscribe_all();
                self.is_listener_polled = true;
            }
        }
        let retry = self.is_listener_polled.then(|| now + LISTENER_POLL);
        self.pass_direct_messages();
        self.notices.serve(&mut self.tree, now);
        // What has arrived counts before any timeout, since this process may have been stopped.
        self.exchange(now);
        if let Some(cause) = self.tree.check_time(now) {
            self.fault.postpone(Error::Remote(format!("rank {}: {cause}", self.rank)));
        }
        self.exchange(now);
        self.is_doomed.store(self.tree.is_doomed(), Ordering::Relaxed);
        let is_settled =
            !self.tree.is_spreading() && self.neighbours.iter().all(Neighbour::is_settled);
        self.waiters.retain(|&(due, _)| !is_settled && now < due);
        let waiters = self.waiters.iter().map(|&(due, _)| due);
        let neighbours = self.neighbours.iter().filter_map(|neighbour| neighbour.due(now));
        let others = [self.tree.due(), self.calls.due(now), self.notices.due(now), retry];
        Ok(neighbours.chain(waiters).chain(others.into_iter().flatten()).min())
    }
}

impl BootstrapTask {
    fn obey(&mut self, command: Command, now: Instant) {
        match command {
            Command::Tree(message) => self.tree.receive(self.rank, message, now),
            Command::Accept(purpose, acceptor) => {
                let early = self.unclaimed.extract_if(.., |it| it.hello.purpose == purpose);
                early.for_each(&acceptor);
                self.acceptors.push((purpose, acceptor));
            }
            Command::Send(id, target, message) => self.calls.call(id, target, &message),
            Command::Exit(status, waiter) => {
                self.tree.tell_neighbours(&Message::Exiting(status));
                self.add_waiter(waiter, now);
            }
            Command::Leave(waiter) => {
                self.tree.leave();
                self.add_waiter(waiter, now);
            }
        }
    }

    fn add_waiter(&mut self, waiter: Sender<()>, now: Instant) {
        let limit = if self.tree.is_spreading() { SPREAD_TIMEOUT } else { LINGER };
        self.waiters.push((now + limit, waiter));
    }

    fn neighbour(&mut self, rank: usize) -> Option<&mut Neighbour> {
        self.neighbours.iter_mut().find(|neighbour| neighbour.rank == rank)
    }

    fn admit(&mut self, arrival: Accepted, now: Instant) {
        let (from, number) = (arrival.hello.from.get() as usize, arrival.hello.number.get());
        match arrival.hello.purpose {
            Purpose::Tree => {
                if let Some(neighbour) = self.neighbour(from) {
                    neighbour.admit(arrival);
                }
            }
            Purpose::Exchange => self.calls.admit(arrival),
            Purpose::Notice => self.notices.admit(arrival),
            Purpose::Window => match arrival.descriptor {
                Some(descriptor) => {
                    let _ = self.events.send(Event::Descriptor { from, number, descriptor });
                }
                // Linux drops a descriptor that the process has no room for.
                None => self.tree.fail(
                    format!(
                        "rank {} cannot take a window of rank {from} (raise ulimit -n)",
                        self.rank
                    ),
                    now,
                ),
            },
            purpose => match self.acceptors.iter().find(|(its_own, _)| *its_own == purpose) {
                Some((_, acceptor)) => acceptor(arrival),
                None => self.unclaimed.push(arrival),
            },
        }
    }

    fn pass_direct_messages(&mut self) {
        self.calls.serve(|from, message| {
            let _ = self.events.send(Event::Received { from, message: message.to_vec() });
            Vec::new()
        });
        for (id, reply) in self.calls.advance() {
            let _ = self.events.send(Event::Delivered(id, reply.map(drop)));
        }
    }

    /// Moves messages between the tree and the sockets until neither has any. The rank's own messages come
    /// last, because its process may end as soon as it has them.
    fn exchange(&mut self, now: Instant) {
        let mut own = Vec::new();
        loop {
            for (to, message) in std::mem::take(&mut self.tree.outbox) {
                match self.neighbour(to) {
                    Some(neighbour) => neighbour.send(&message),
                    None => match message {
                        Message::Failed(cause) => self.log_failure(&cause),
                        message => own.push(message),
                    },
                }
            }
            for neighbour in &mut self.neighbours {
                let mut messages = Vec::new();
                let result = neighbour.exchange(&mut messages, now);
                for message in messages {
                    self.tree.receive(neighbour.rank, message, now);
                }
                match result {
                    Ok(()) => {}
                    Err(Loss::Gone(cause)) => self.tree.disconnected(neighbour.rank, &cause, now),
                    Err(Loss::Shortage(error)) => {
                        let rank = self.rank;
                        self.tree
                            .fail(format!("rank {rank} cannot keep a connection: {error}"), now);
                    }
                }
            }
            self.notices.send(&mut self.tree, now);
            if self.tree.outbox.is_empty() {
                break;
            }
        }
        for message in own {
            if let Some(error) = self.failure.take_if(|_| message == Message::Informed) {
                self.fault.note(error);
            }
            let _ = self.events.send(Event::Tree(message));
        }
    }

    /// Logs the cause at once, so that it comes before whatever follows from it.
    fn log_failure(&mut self, cause: &str) {
        let error = Error::Remote(format!("rank {}: {cause}", self.rank));
        self.fault.announce(&error);
        self.failure = Some(error);
    }
}

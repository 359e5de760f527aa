//! A group's control thread: it answers the listener and keeps the tree's connections.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::neighbour::Neighbour;
use super::tree::{Message, Tree};
use super::{Arrival, Listener, Purpose};
use crate::error::{Error, Fault, Result};
use crate::threads::Alarm;

/// How long a rank that closes or exits waits for its neighbours to acknowledge that.
pub(super) const FAREWELL: Duration = Duration::from_secs(1);

/// What the rank tells the thread.
#[derive(Debug)]
pub(super) enum Order {
    Tree(Message),
    /// The process exits with this status. The sender is dropped once the neighbours know.
    Exit(i32, Sender<()>),
    Leave,
}

/// What the thread tells the rank.
pub(super) enum Event {
    Tree(Message),
    Descriptor { from: usize, number: u32, descriptor: OwnedFd },
}

/// The thread's state.
pub(super) struct Operator {
    pub rank: usize,
    /// Before the neighbours, so that it is closed by the time that they call again.
    pub listener: Listener,
    pub tree: Tree,
    pub neighbours: Vec<Neighbour>,
    pub orders: Receiver<Order>,
    pub events: Sender<Event>,
    pub fault: Arc<Fault>,
    /// Set once a rank has left.
    pub has_absence: Arc<AtomicBool>,
    pub adopt: Box<dyn Fn(Arrival) + Send>,
}

impl Operator {
    pub fn run(mut self, alarm: &Alarm) -> Result<()> {
        let (mut leave_by, mut exiting) = (None, None);
        loop {
            alarm.arm();
            let now = Instant::now();
            while let Ok(order) = self.orders.try_recv() {
                match order {
                    Order::Tree(message) => self.tree.receive(self.rank, message, now),
                    Order::Exit(status, waiter) => {
                        self.tree.tell_neighbours(&Message::Exiting(status));
                        exiting = Some(waiter);
                    }
                    Order::Leave => {
                        self.tree.leave();
                        leave_by = Some(now + FAREWELL);
                    }
                }
            }
            match self.listener.poll() {
                Ok(arrivals) => arrivals.into_iter().for_each(|arrival| self.admit(arrival, now)),
                Err(error) => {
                    self.tree.fail(format!(
                        "the listener of rank {} is out of order: {error}",
                        self.rank
                    ));
                    // The listener stays ready for as long as it cannot accept.
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
            if let Some(cause) = self.tree.check_time(now) {
                self.fault.postpone(Error::Remote(format!("rank {}: {cause}", self.rank)));
            }
            self.exchange(now);
            self.has_absence.store(self.tree.has_absence(), Ordering::Relaxed);
            let is_settled = self.neighbours.iter().all(Neighbour::is_settled);
            if leave_by.is_some_and(|time| is_settled || now >= time) {
                return Ok(());
            }
            exiting.take_if(|_| is_settled);

            let mut ready = vec![alarm.readiness()];
            ready.extend(self.listener.sockets().map(|socket| PollFd::new(socket, PollFlags::IN)));
            ready.extend(self.neighbours.iter().filter_map(Neighbour::readiness));
            let times = self.neighbours.iter().filter_map(Neighbour::due);
            let due = times.chain(leave_by).chain(self.tree.due()).min();
            alarm.sleep(
                &mut ready,
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(now)),
            );
        }
    }

    fn neighbour(&mut self, rank: usize) -> Option<&mut Neighbour> {
        self.neighbours.iter_mut().find(|neighbour| neighbour.rank == rank)
    }

    fn admit(&mut self, arrival: Arrival, now: Instant) {
        let (from, number) = (arrival.hello.from.get() as usize, arrival.hello.number.get());
        match arrival.hello.purpose {
            Purpose::Tree => {
                if let Some(neighbour) = self.neighbour(from) {
                    neighbour.admit(arrival.socket, number, now);
                }
            }
            Purpose::Window => match arrival.descriptor {
                Some(descriptor) => {
                    let _ = self.events.send(Event::Descriptor { from, number, descriptor });
                }
                // The kernel drops a descriptor that the process has no room for.
                None => self.tree.fail(format!(
                    "rank {} cannot take a window of rank {from} (raise ulimit -n)",
                    self.rank
                )),
            },
            _ => (self.adopt)(arrival),
        }
    }

    /// Moves messages between the tree and the sockets until neither has any.
    fn exchange(&mut self, now: Instant) {
        loop {
            for (to, message) in std::mem::take(&mut self.tree.outbox) {
                if let Some(neighbour) = self.neighbour(to) {
                    neighbour.send(&message);
                    continue;
                }
                if let Message::Failed(cause) = &message {
                    self.fault.raise(Error::Remote(format!("rank {}: {cause}", self.rank)));
                }
                let _ = self.events.send(Event::Tree(message));
            }
            for neighbour in &mut self.neighbours {
                let mut messages = Vec::new();
                let result = neighbour.exchange(&mut messages, now);
                for message in messages {
                    self.tree.receive(neighbour.rank, message, now);
                }
                if let Err(cause) = result {
                    self.tree.disconnected(neighbour.rank, &cause, now);
                }
            }
            if self.tree.outbox.is_empty() {
                return;
            }
        }
    }
}

//! The TCP connections to one peer that the stream threads drive.
//!
//! An operation goes whole to one of them, or is striped over those that carry its bytes. All connections
//! share one sequence of tickets, and a ticket is complete when no connection has an earlier one outstanding.

use std::collections::VecDeque;

use super::executor::PassContext;
use super::link::{Destination, Failure};
use crate::engine::stream::{Connection, OperationSender, Stripes};
use crate::wqe::Operation;

#[derive(Debug, Default)]
pub(super) struct Bulk {
    streams: Vec<Stream>,
    tickets: u64,
    /// The connection that was last given to a queue.
    dealt: u8,
}

#[derive(Debug)]
struct Stream {
    sender: OperationSender,
    submitted: u64,
    /// The tickets of the latest operations, down to the oldest that is not known to be complete.
    outstanding: VecDeque<u64>,
}

impl Stream {
    fn forget_completed(&mut self) {
        let left = (self.submitted - self.sender.completed()) as usize;
        self.outstanding.drain(..self.outstanding.len().saturating_sub(left));
    }
}

impl Bulk {
    fn count(pass: &PassContext) -> u8 {
        pass.routing.streams.min(pass.core.threads.len() - 1) as u8
    }

    /// Picks the connection for the next queue that needs one, in round-robin order.
    pub fn next_stream(&mut self, pass: &PassContext) -> u8 {
        self.dealt = (self.dealt + 1) % Self::count(pass);
        self.dealt
    }

    /// Opens connections until there are `count`.
    #[cold]
    fn open(&mut self, count: u8, to: &Destination, pass: &mut PassContext) {
        for thread in self.streams.len() + 1..=usize::from(count) {
            let (sender, operations) =
                OperationSender::new(pass.core.poller(thread), pass.core.poller(0), true);
            let outstanding = VecDeque::with_capacity(sender.window());
            self.streams.push(Stream { sender, submitted: 0, outstanding });
            pass.opened.extend(Connection::open(pass.routing, to, pass.class, thread, operations));
        }
    }

    /// Sends `operation` on connection `only`, or else striped. Returns its ticket, or `None` if it has
    /// to wait.
    pub fn submit(
        &mut self,
        operation: Operation,
        only: Option<u8>,
        to: &Destination,
        pass: &mut PassContext,
    ) -> Option<u64> {
        let count = Self::count(pass);
        let needed = only.map_or(count, |only| count.max(only + 1));
        if self.streams.len() < needed.into() {
            self.open(needed, to, pass);
        }
        let share = |index| match only {
            Some(only) => (index == only).then_some(Stripes::ALL),
            None => Some(Stripes { index, count }).filter(|stripes| {
                index < count && stripes.touch(operation.remote().offset, operation.length())
            }),
        };
        let is_full = |(index, stream): (u8, &Stream)| {
            share(index).is_some() && !stream.sender.has_room(stream.submitted)
        };
        if (0..).zip(&self.streams).any(is_full) {
            return None;
        }
        self.tickets += 1;
        for (index, stream) in (0..).zip(&mut self.streams) {
            let Some(stripes) = share(index) else { continue };
            stream.forget_completed();
            stream.sender.push(operation, stripes, true);
            stream.submitted += 1;
            stream.outstanding.push_back(self.tickets);
        }
        Some(self.tickets)
    }

    /// Returns the highest ticket up to which connection `only`, or else every one, has completed everything,
    /// and any failure.
    pub fn progress(&mut self, only: Option<u8>) -> (u64, Failure) {
        let (mut reached, mut failure) = (self.tickets, None);
        for (index, stream) in (0..).zip(&mut self.streams) {
            if only.is_some_and(|only| only != index) {
                continue;
            }
            // The failure is read first, so that everything that completed before it still counts.
            failure = failure.or(stream.sender.failure());
            stream.forget_completed();
            reached = stream.outstanding.front().map_or(reached, |oldest| reached.min(oldest - 1));
        }
        (reached, failure)
    }
}

//! The TCP connections to one peer that the bulk lanes drive.
//!
//! An operation goes whole to one of them, or is striped over those that carry its bytes. One count of
//! tickets covers them all, so a ticket is reached when no connection has an earlier one outstanding.

use std::collections::VecDeque;

use super::executor::Turn;
use crate::error::Result;
use crate::group::Peer;
use crate::queue::Operation;
use crate::stream::{Channel, Connection, Stripes};

#[derive(Debug, Default)]
pub(super) struct Bulk {
    streams: Vec<Stream>,
    tickets: u64,
    /// The connection that was last given to a queue.
    dealt: u8,
}

#[derive(Debug)]
struct Stream {
    channel: Channel,
    submitted: u64,
    /// The tickets of the latest operations, down to the oldest that is not known to be complete.
    outstanding: VecDeque<u64>,
}

impl Stream {
    fn forget_completed(&mut self) {
        let left = (self.submitted - self.channel.completed()) as usize;
        self.outstanding.drain(..self.outstanding.len().saturating_sub(left));
    }
}

impl Bulk {
    fn count(turn: &Turn) -> u8 {
        turn.routing.streams.min(turn.core.lanes.len() - 1) as u8
    }

    /// The connection for the next queue that needs one.
    pub fn deal(&mut self, turn: &Turn) -> u8 {
        self.dealt = (self.dealt + 1) % Self::count(turn);
        self.dealt
    }

    #[cold]
    fn open(&mut self, peer: &Peer, turn: &mut Turn) {
        for lane in 1..=usize::from(Self::count(turn)) {
            let (channel, outlet) = Channel::new(turn.core.poller(lane), turn.core.poller(0), true);
            let outstanding = VecDeque::with_capacity(channel.window());
            self.streams.push(Stream { channel, submitted: 0, outstanding });
            turn.opened.extend(Connection::open(turn.routing, peer, turn.class, lane, outlet));
        }
    }

    /// Sends `operation` on connection `only`, or else striped. Returns its ticket, or `None` if it has
    /// to wait.
    pub fn submit(
        &mut self,
        operation: Operation,
        only: Option<u8>,
        peer: &Peer,
        turn: &mut Turn,
    ) -> Option<u64> {
        if self.streams.is_empty() {
            self.open(peer, turn);
        }
        let count = self.streams.len() as u8;
        let share = |index| match only {
            Some(only) => (index == only).then_some(Stripes::ALL),
            None => Some(Stripes { index, count })
                .filter(|stripes| stripes.touch(operation.remote().offset, operation.length())),
        };
        let is_full = |(index, stream): (u8, &Stream)| {
            share(index).is_some() && !stream.channel.has_room(stream.submitted)
        };
        if (0..).zip(&self.streams).any(is_full) {
            return None;
        }
        self.tickets += 1;
        for (index, stream) in (0..).zip(&mut self.streams) {
            let Some(stripes) = share(index) else { continue };
            stream.forget_completed();
            stream.channel.push(operation, stripes, true);
            stream.submitted += 1;
            stream.outstanding.push_back(self.tickets);
        }
        Some(self.tickets)
    }

    /// The highest ticket up to which connection `only`, or else every one, has completed everything,
    /// and whether more can complete.
    pub fn progress(&mut self, only: Option<u8>) -> (u64, Result<()>) {
        let (mut reached, mut health) = (self.tickets, Ok(()));
        for (index, stream) in (0..).zip(&mut self.streams) {
            if only.is_some_and(|only| only != index) {
                continue;
            }
            // The fault first: what a channel completed before it broke still counts.
            health = health.and(stream.channel.check());
            stream.forget_completed();
            reached = stream.outstanding.front().map_or(reached, |oldest| reached.min(oldest - 1));
        }
        (reached, health)
    }
}

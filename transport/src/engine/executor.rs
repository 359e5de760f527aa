//! Executing one queue on the CPU: WQEs in, operations out, completions in order.

use std::collections::VecDeque;

use genever_gin_abi::mlx5::syndrome;

use super::route::{Path, Route};
use super::{Core, Mover};
use crate::error::{Error, Fault, Result};
use crate::group::Traffic;
use crate::queue::{Operation, Refusal, Request, Ring, decode};
use crate::stream::Connection;
use crate::window::WindowTable;

/// WQEs that one queue may take in a turn, so that it cannot starve the others.
const TURN: u64 = 64;
/// WQEs that one queue may have in flight.
const MAX_IN_FLIGHT: usize = 256;

/// What a queue works with during one turn.
pub(super) struct Turn<'a> {
    pub core: &'a Core,
    pub windows: &'a WindowTable,
    pub mover: &'a mut Mover,
    pub route: &'a mut Route,
    /// For a companion, its main queue.
    pub awaited: Option<&'a Executor>,
    pub fault: &'a Fault,
    /// Connections that were opened, for their lanes to adopt.
    pub opened: &'a mut Vec<Connection>,
    pub traffic: Traffic,
}

#[derive(Debug)]
pub(super) struct Executor {
    ring: Ring,
    context: usize,
    /// The path of all that is in flight, and whether it is gets. A peer reads memory for a get
    /// only as it replies, so gets and other operations do not share the path.
    course: (Path, bool),
    /// The ticket of each incomplete WQE, oldest first.
    in_flight: VecDeque<u64>,
    /// The syndrome of the WQE that follows those in flight.
    failure: Option<u8>,
}

impl Executor {
    pub fn new(ring: Ring, context: usize) -> Self {
        let in_flight = VecDeque::with_capacity(MAX_IN_FLIGHT.min(ring.queue.depth as usize));
        Self { ring, context, course: (Path::Memory, false), in_flight, failure: None }
    }

    /// Whether a turn could do anything.
    pub fn has_work(&mut self) -> bool {
        !self.in_flight.is_empty() || self.ring.posted() > 0
    }

    /// Whether the engine kernel writes this queue's completions.
    pub fn is_mirrored(&self) -> bool {
        self.ring.queue.mailbox != 0
    }

    /// Returns whether anything moved. An error is the engine's, not the queue's.
    pub fn serve(&mut self, turn: &mut Turn) -> Result<bool> {
        let mut moved = self.retire(turn);
        if self.failure.is_none() {
            for _ in 0..self.ring.posted().min(TURN) {
                if self.in_flight.len() == self.in_flight.capacity() || !self.start_next(turn)? {
                    break;
                }
                moved = true;
            }
            moved |= self.retire(turn);
        }
        if let Some(syndrome) = self.failure.filter(|_| self.in_flight.is_empty()) {
            moved |= self.ring.fail(syndrome);
        }
        Ok(moved)
    }

    fn retire(&mut self, turn: &Turn) -> bool {
        if self.in_flight.is_empty() {
            return false;
        }
        let (reached, health) = turn.route.progress(self.course.0, turn.mover);
        let done = self.in_flight.partition_point(|&ticket| ticket <= reached);
        if done > 0 {
            self.in_flight.drain(..done);
            self.ring.complete(done as u64);
        }
        if let Some(error) = health.err().filter(|_| !self.in_flight.is_empty()) {
            self.in_flight.clear();
            let syndrome = if matches!(error, Error::Usage(_)) {
                syndrome::REMOTE_ACCESS
            } else {
                syndrome::RETRIES_EXCEEDED
            };
            self.fail(turn, self.ring.completed(), syndrome, Error::Remote, &error);
        }
        done > 0
    }

    /// Starts the next WQE. Returns false if it must wait or has failed.
    fn start_next(&mut self, turn: &mut Turn) -> Result<bool> {
        let index = self.ring.fetched();
        let ticket = match decode(&self.ring.peek(), self.ring.queue.number, index) {
            Ok(Request::Nothing) => Ok(Some(self.last_ticket())),
            Ok(Request::Wait { number, index }) => self
                .has_completed(turn.awaited, number, index)
                .map(|done| done.then(|| self.last_ticket())),
            Ok(Request::Operation(operation)) => self.start(turn, operation)?,
            Err(refusal) => Err(refusal),
        };
        match ticket {
            Ok(Some(ticket)) => {
                self.in_flight.push_back(ticket);
                self.ring.advance();
                turn.traffic.requests += 1;
                return Ok(true);
            }
            Ok(None) => {}
            Err(Refusal { syndrome, reason }) => {
                self.fail(turn, index, syndrome, Error::Usage, &reason)
            }
        }
        Ok(false)
    }

    fn last_ticket(&self) -> u64 {
        self.in_flight.back().copied().unwrap_or(0)
    }

    fn start(
        &mut self,
        turn: &mut Turn,
        operation: Operation,
    ) -> Result<Result<Option<u64>, Refusal>> {
        let checked = match turn.route.check(turn.windows, operation) {
            Ok(checked) => checked,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let course = (
            checked.path,
            checked.path != Path::Memory && matches!(operation, Operation::Get { .. }),
        );
        // Ticket 0 is complete on every path.
        if course != self.course && self.last_ticket() != 0 {
            return Ok(Ok(None));
        }
        self.course = course;
        // SAFETY: `turn.windows` is the locked table that checked the operation.
        let ticket = unsafe { turn.route.submit(&checked, turn.mover, turn.core, turn.opened)? };
        if ticket.is_some() && !matches!(operation, Operation::Add { .. }) {
            turn.traffic.bytes += operation.length();
        }
        Ok(Ok(ticket))
    }

    /// Whether the WQE that a WAIT names has succeeded. The engine kernel settles the WAITs of its own
    /// queues, and passes on only those that are in error.
    fn has_completed(
        &self,
        awaited: Option<&Self>,
        number: u32,
        index: u32,
    ) -> Result<bool, Refusal> {
        let Some(main) = awaited.filter(|main| main.ring.queue.number == number) else {
            let reason =
                format_args!("WAIT names queue {number:#x}, of which this is not the companion");
            return Err(Refusal::new(syndrome::LOCAL_OPERATION, reason));
        };
        let done =
            !self.is_mirrored() && (main.ring.completed() as u32).wrapping_sub(index) as i32 > 0;
        if !done && main.failure.is_some() && main.in_flight.is_empty() {
            return Err(Refusal::new(
                syndrome::FLUSHED,
                format_args!("queue {number:#x}, which it waits for, has failed"),
            ));
        }
        Ok(done)
    }

    #[cold]
    fn fail(
        &mut self,
        turn: &Turn,
        index: u64,
        syndrome: u8,
        sort: fn(String) -> Error,
        reason: &dyn std::fmt::Display,
    ) {
        self.failure = Some(syndrome);
        let Route { member, peer, .. } = &*turn.route;
        let role = if turn.awaited.is_some() { "companion " } else { "" };
        let error = sort(format!(
            "rank {}, peer {} ({}), context {}, {role}queue {:#x}, WQE {index}: {reason}",
            member.rank, peer.rank, peer.link, self.context, self.ring.queue.number
        ));
        // Each queue's failure is logged, not only the set's first.
        log::warn!("{error}");
        turn.fault.note(error);
    }
}

//! Executing one queue on the CPU: WQEs in, operations out, completions in order.

use std::collections::VecDeque;

use genever_gin_abi::mlx5::syndrome;
use genever_kernels::engine::Queue;
use genever_rdma::TrafficClass;
use genever_telemetry::trace;

use super::check::{Checked, Path};
use super::extended::{LongInline, Work, WqeReader};
use super::link::{LinkError, Traffic};
use super::route::Route;
use super::{CopyQueue, Core, Routing};
use crate::engine::ring::Ring;
use crate::engine::stream::Connection;
use crate::error::{Error, Fault, Result};
use crate::window::WindowTable;
use crate::wqe::{Dialect, Operation, Place, Request, WqeError, WqeResult, decode};

/// WQEs that one queue may take in a turn, so that it cannot starve the others.
const MAX_PER_TURN: u64 = 64;
/// WQEs that one queue may have in flight.
const MAX_IN_FLIGHT: usize = 256;
/// A shorter operation, such as a signal, ends a run of puts or gets.
const BULK_BYTES: u64 = 2 << 10;

/// What the queues of one set work with during a pass.
pub(super) struct PassContext<'a> {
    pub core: &'a Core,
    pub windows: &'a WindowTable,
    pub copy_queue: &'a mut CopyQueue,
    pub routing: &'a Routing,
    pub class: TrafficClass,
    pub fault: &'a Fault,
    /// Connections that were opened, for their progress threads to adopt.
    pub opened: &'a mut Vec<Connection>,
    pub traffic: Traffic,
}

/// An operation that is not complete.
#[derive(Debug)]
struct InFlight {
    ticket: u64,
    /// What it adds to its route's backlog.
    bulk_bytes: u32,
    /// The slots of the ring that complete with it. A piece of a WQE has none, unless it is the last.
    slots: u32,
}

#[derive(Debug)]
pub(super) struct Executor {
    ring: Ring,
    context: usize,
    /// The path of all that is in flight, and whether it is gets. A peer reads memory for a get
    /// only as it replies, so gets and other operations do not share the path.
    in_flight_on: (Path, bool),
    /// Oldest first.
    in_flight: VecDeque<InFlight>,
    /// Only a raw queue has this. It holds the long inline put of which some pieces have been started, and the
    /// number of its slots.
    raw: Option<Box<Option<(LongInline, u32)>>>,
    /// On `tcp` and `verbs`: the bytes of the WQEs that have been started since the queue was idle or had a short one.
    run: u64,
    /// The syndrome of the WQE that follows those in flight.
    failure: Option<u8>,
}

impl Executor {
    pub fn new(ring: Ring, context: usize) -> Self {
        let in_flight = VecDeque::with_capacity(MAX_IN_FLIGHT.min(ring.queue.depth as usize));
        Self {
            raw: ring.queue.is_raw().then(Box::default),
            ring,
            context,
            in_flight_on: (Path::Memory, false),
            in_flight,
            run: 0,
            failure: None,
        }
    }

    /// Returns true if WQEs are posted or in flight.
    pub fn has_work(&mut self) -> bool {
        !self.in_flight.is_empty() || self.ring.posted() > 0
    }

    /// Stops waiting for the oldest `count` operations, and returns the number of their slots.
    #[inline(always)]
    fn forget(&mut self, count: usize, route: &mut Route) -> u64 {
        let (bytes, slots) = self.in_flight.drain(..count).fold((0, 0), |(bytes, slots), it| {
            (bytes + i64::from(it.bulk_bytes), slots + u64::from(it.slots))
        });
        if bytes > 0 {
            route.add_backlog(self.in_flight_on.0, -bytes);
        }
        slots
    }

    /// Gives up what is in flight, as the queue is destroyed.
    pub fn abandon(&mut self, routes: &mut [Route]) {
        self.forget(self.in_flight.len(), &mut routes[self.ring.queue.peer as usize]);
    }

    /// Whether the engine kernel writes this queue's completions.
    pub fn is_mirrored(&self) -> bool {
        self.ring.queue.mailbox != 0
    }

    /// Gives the queue a turn, and returns whether anything moved. For a companion, `awaited` is its main queue.
    /// A returned error fails the whole engine; a bad WQE fails only the queue, and returns none.
    pub fn serve(
        &mut self,
        route: &mut Route,
        awaited: Option<&Self>,
        pass: &mut PassContext,
    ) -> Result<bool> {
        let mut moved = self.retire(route, pass);
        if self.failure.is_none() {
            // This comes first, since it may skip the WQEs that the engine kernel has executed.
            let posted = self.ring.posted();
            let end = self.ring.fetched() + posted.min(MAX_PER_TURN);
            while self.ring.fetched() < end {
                if self.in_flight.len() == self.in_flight.capacity()
                    || !self.start_next(route, awaited, pass)?
                {
                    break;
                }
                moved = true;
            }
            moved |= self.retire(route, pass);
        }
        if let Some(syndrome) = self.failure.filter(|_| self.in_flight.is_empty()) {
            moved |= self.ring.fail(syndrome);
        }
        Ok(moved)
    }

    /// Completes the WQEs whose operations are done. Returns whether there were any.
    fn retire(&mut self, route: &mut Route, pass: &mut PassContext) -> bool {
        if self.in_flight.is_empty() {
            return false;
        }
        let (reached, failure) = route.progress(self.in_flight_on.0, pass);
        let done = self.in_flight.partition_point(|it| it.ticket <= reached);
        if done > 0 {
            let slots = self.forget(done, route);
            self.ring.complete(slots);
            if !self.has_work() {
                self.run = 0;
            }
        }
        if let Some(error) = failure.filter(|_| !self.in_flight.is_empty()) {
            self.fail_in_flight(&error, route, pass);
        }
        done > 0
    }

    /// Starts the next WQE. Returns false if it must wait or has failed.
    ///
    /// Puts and adds each get an inlined copy of all the steps, so that the operation stays in registers
    /// and no step asks for its kind again.
    fn start_next(
        &mut self,
        route: &mut Route,
        awaited: Option<&Self>,
        pass: &mut PassContext,
    ) -> Result<bool> {
        if self.raw.is_some() {
            return self.start_any(route, awaited, pass);
        }
        match decode(&self.ring.peek(), self.ring.queue.number, self.ring.fetched()) {
            Ok(Request::Operation(Operation::Put { local, remote, length })) => {
                self.start(Operation::Put { local, remote, length }, 1, route, pass)
            }
            Ok(Request::Operation(Operation::Add { remote, addend })) => {
                self.start(Operation::Add { remote, addend }, 1, route, pass)
            }
            other => self.start_other(other, 1, route, awaited, pass),
        }
    }

    /// As [`Executor::start_next`], for a WQE that is extended or in a raw queue. Of a long inline put it starts
    /// one piece.
    #[inline(never)]
    fn start_any(
        &mut self,
        route: &mut Route,
        awaited: Option<&Self>,
        pass: &mut PassContext,
    ) -> Result<bool> {
        let (mut put, slots) = match self.raw.as_mut().and_then(|begun| begun.take()) {
            Some(begun) => begun,
            None => match self.read_any(route, pass) {
                Ok(Some((Work::LongInline(put), slots))) => (put, slots),
                Ok(Some((Work::Request(request), slots))) => {
                    return self.start_other(Ok(request), slots, route, awaited, pass);
                }
                Ok(None) => return Ok(false),
                Err(error) => return Ok(self.refuse(&error, route, pass)),
            },
        };
        let (piece, is_last) = put.piece();
        let (piece, its_slots) = (Request::Operation(piece), if is_last { slots } else { 0 });
        let is_started = self.start_other(Ok(piece), its_slots, route, awaited, pass)?;
        if is_started {
            put.advance();
        }
        if let Some(begun) = self.raw.as_deref_mut().filter(|_| !(is_started && is_last)) {
            *begun = Some((put, slots));
        }
        Ok(is_started)
    }

    fn read_any(&mut self, route: &Route, pass: &PassContext) -> WqeResult<Option<(Work, u32)>> {
        let (posted, queue) = (self.ring.posted(), &self.ring.queue);
        let dialect = Dialect {
            // In any other queue the engine kernel could take a WQE's second slot for a WQE.
            has_long_wqes: queue.is_raw() || !self.is_mirrored(),
            raw_sink: queue.raw_sink().map(|(key, offset)| Place { key, offset }),
        };
        let (member, peer) = (pass.routing.member, route.to.peer.rank);
        let reader =
            WqeReader { windows: pass.windows, member, peer, number: queue.number, dialect };
        let slot =
            |distance| (u64::from(distance) < posted).then(|| self.ring.peek_after(distance));
        reader.read(self.ring.fetched(), slot)
    }

    #[inline(never)]
    fn start_other(
        &mut self,
        request: WqeResult<Request>,
        slots: u32,
        route: &mut Route,
        awaited: Option<&Self>,
        pass: &mut PassContext,
    ) -> Result<bool> {
        let may_pass = match request {
            Ok(Request::Operation(operation)) => return self.start(operation, slots, route, pass),
            Ok(Request::Extended) => return self.start_any(route, awaited, pass),
            Ok(Request::Nothing) => Ok(true),
            Ok(Request::Wait { number, index }) => self.has_completed(awaited, number, index),
            Err(error) => Err(error),
        };
        let may_pass = may_pass.unwrap_or_else(|error| self.refuse(&error, route, pass));
        if may_pass {
            self.take(InFlight { ticket: self.last_ticket(), bulk_bytes: 0, slots }, pass);
        }
        Ok(may_pass)
    }

    #[inline(always)]
    fn start(
        &mut self,
        operation: Operation,
        slots: u32,
        route: &mut Route,
        pass: &mut PassContext,
    ) -> Result<bool> {
        let mut checked =
            match Checked::new(operation, pass.windows, pass.routing.member, &route.to) {
                Ok(checked) => checked,
                Err(error) => return Ok(self.refuse(&error, route, pass)),
            };
        let mut bulk_bytes = 0;
        if route.has_choice(pass) {
            if operation.length() >= BULK_BYTES {
                bulk_bytes = operation.length();
            } else {
                self.run = 0;
            }
            let current = (self.last_ticket() != 0).then_some(self.in_flight_on.0);
            checked.path = route.spread(&checked, current, self.run + bulk_bytes, pass);
        }
        let path = checked.path;
        let in_flight_on =
            (path, path != Path::Memory && matches!(operation, Operation::Get { .. }));
        // Ticket 0 is complete on every path.
        if in_flight_on != self.in_flight_on && self.last_ticket() != 0 {
            return Ok(false);
        }
        self.in_flight_on = in_flight_on;
        let Some(ticket) = route.submit(checked, pass)? else { return Ok(false) };
        if !operation.is_atomic() {
            pass.traffic.bytes += operation.length();
        }
        if bulk_bytes > 0 {
            self.run += bulk_bytes;
            route.add_backlog(path, bulk_bytes as i64);
        }
        self.take(InFlight { ticket, bulk_bytes: bulk_bytes as u32, slots }, pass);
        Ok(true)
    }

    /// Moves on from a WQE that has been started.
    #[inline(always)]
    fn take(&mut self, started: InFlight, pass: &mut PassContext) {
        self.ring.advance(started.slots);
        pass.traffic.requests += u64::from(started.slots > 0);
        self.in_flight.push_back(started);
    }

    /// Fails the queue at the next WQE. Returns false.
    #[cold]
    fn refuse(&mut self, error: &WqeError, route: &Route, pass: &PassContext) -> bool {
        let text = self.fail(route, pass, self.ring.fetched(), error.syndrome(), error);
        pass.fault.note(Error::Usage(text));
        false
    }

    /// Fails the queue at its oldest incomplete WQE, whose path has failed.
    #[cold]
    fn fail_in_flight(&mut self, error: &LinkError, route: &mut Route, pass: &PassContext) {
        self.forget(self.in_flight.len(), route);
        let is_refusal = error.is_refusal();
        let syndrome =
            if is_refusal { syndrome::REMOTE_ACCESS } else { syndrome::RETRIES_EXCEEDED };
        let text = self.fail(route, pass, self.ring.completed(), syndrome, error);
        if !is_refusal {
            // The peer may be waiting for the lost operations, and other ranks for the peer.
            pass.routing.abort.raise(text.clone());
        }
        pass.fault.note(Error::Remote(text));
    }

    fn last_ticket(&self) -> u64 {
        self.in_flight.back().map_or(0, |it| it.ticket)
    }

    /// Whether the WQE that a WAIT names has succeeded. The engine kernel settles the WAITs of its own
    /// queues, and passes on only those that are in error.
    fn has_completed(&self, awaited: Option<&Self>, number: u32, index: u32) -> WqeResult<bool> {
        let Some(main) = awaited.filter(|main| main.ring.queue.number == number) else {
            return Err(WqeError::NotCompanion(number).boxed());
        };
        let done =
            !self.is_mirrored() && (main.ring.completed() as u32).wrapping_sub(index) as i32 > 0;
        if !done && main.failure.is_some() && main.in_flight.is_empty() {
            return Err(WqeError::AwaitedFailed(number).boxed());
        }
        Ok(done)
    }

    /// Fails the queue at WQE `index`, and returns what it has logged.
    #[cold]
    fn fail(
        &mut self,
        route: &Route,
        pass: &PassContext,
        index: u64,
        syndrome: u8,
        reason: &dyn std::fmt::Display,
    ) -> String {
        self.failure = Some(syndrome);
        let Queue { rank, peer, number, awaited, .. } = self.ring.queue;
        let (link, context, role) =
            (route.to.peer.link, self.context, if awaited == 0 { "" } else { "companion " });
        let text = format!(
            "rank {rank}, peer {peer} ({link}), context {context}, {role}queue {number:#x}, WQE {index}: {reason}"
        );
        // Each queue's failure is logged, not only the set's first.
        trace::mark("fault", &text);
        tracing::warn!(parent: &pass.routing.span, "{text}");
        text
    }
}

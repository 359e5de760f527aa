//! Long transfers, cut into pieces for the lanes. A transfer is complete when no lane has a piece of it or of an
//! earlier one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::Detour;
use super::lane::Lane;
use crate::engine::link::{Failure, LinkError};
use crate::verbs::{ByLane, Shares};
use crate::wqe::Operation;

/// The most transfers that wait to be cut, and the most pieces on one lane.
const DEPTH: usize = 256;
/// A lane that has this much in flight takes no more. It keeps a 400 Gb/s port busy for 170 us, and it is all that a
/// lane which turns out slow has to finish.
const LANE_BYTES: u64 = 8 << 20;

struct Piece {
    /// The ticket of its transfer.
    transfer: u64,
    /// Its ticket on its lane.
    ticket: u64,
    length: u64,
}

pub(super) struct Stripes {
    /// What is left of the latest transfers, oldest first.
    waiting: VecDeque<Operation>,
    tickets: u64,
    pieces: ByLane<VecDeque<Piece>>,
    in_flight: ByLane<u64>,
    shares: Shares,
    /// When the lanes were last looked at.
    looked: Instant,
    failure: Failure,
}

impl Default for Stripes {
    fn default() -> Self {
        Self {
            waiting: VecDeque::with_capacity(DEPTH),
            tickets: 0,
            pieces: std::array::from_fn(|_| VecDeque::with_capacity(DEPTH)),
            in_flight: [0; _],
            shares: Shares::default(),
            looked: Instant::now(),
            failure: None,
        }
    }
}

impl Stripes {
    /// Takes a put or a get. Returns its ticket, or `None` if it has to wait.
    pub fn submit(&mut self, operation: Operation) -> Option<u64> {
        if self.failure.is_some() {
            return Some(u64::MAX);
        } else if self.waiting.len() == DEPTH {
            return None;
        }
        self.waiting.push_back(operation);
        self.tickets += 1;
        Some(self.tickets)
    }

    /// Moves the transfers on. Returns the highest complete ticket, and any failure.
    pub fn progress(&mut self, lanes: &mut [Lane], detour: &mut Detour) -> (u64, Failure) {
        if self.failure.is_none() {
            self.failure = self.advance(lanes, detour).err();
        }
        let oldest = self.pieces.iter().filter_map(|pieces| Some(pieces.front()?.transfer - 1));
        (oldest.fold(self.tickets - self.waiting.len() as u64, u64::min), self.failure.clone())
    }

    fn advance(&mut self, lanes: &mut [Lane], detour: &mut Detour) -> Result<(), Arc<LinkError>> {
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut self.looked, now);
        for lane in (0..lanes.len()).filter(|&lane| self.in_flight[lane] > 0) {
            self.shares.record(lane, elapsed, 0);
        }
        let working = std::array::from_fn(|lane| lanes.get(lane).is_some_and(Lane::works));
        let mut is_stale = self.shares.is_stale(working, now);
        if is_stale && self.in_flight == [0; _] {
            self.shares.deal(working, now);
            (0..lanes.len())
                .for_each(|it| lanes[it].paths.ledger.set_slowness(it, self.shares.slowness(it)));
            is_stale = false;
        }
        while !is_stale && self.start_piece(lanes, detour)? {}
        for (index, lane) in lanes.iter_mut().enumerate() {
            let pieces = &mut self.pieces[index];
            if pieces.is_empty() {
                continue;
            }
            let (reached, failure) = lane.progress(detour);
            let done = pieces.partition_point(|piece| piece.ticket <= reached);
            let bytes = pieces.drain(..done).map(|piece| piece.length).sum();
            self.in_flight[index] -= bytes;
            self.shares.record(index, Default::default(), bytes);
            failure.filter(|_| !pieces.is_empty()).map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Returns false if there is no next piece, or it has to wait.
    fn start_piece(&mut self, lanes: &mut [Lane], detour: &mut Detour) -> Result<bool, LinkError> {
        let transfer = self.tickets + 1 - self.waiting.len() as u64;
        let Some(rest) = self.waiting.front_mut() else { return Ok(false) };
        let (lane, most) = self.shares.locate(rest.remote().offset);
        let length = rest.length().min(most);
        if self.in_flight[lane] >= LANE_BYTES || self.pieces[lane].len() == DEPTH {
            return Ok(false);
        }
        let piece = detour.check(rest.piece(0, length as u32))?;
        let Some(ticket) = lanes[lane].submit(&piece, detour) else { return Ok(false) };
        self.pieces[lane].push_back(Piece { transfer, ticket, length });
        self.in_flight[lane] += length;
        *rest = rest.piece(length as u32, (rest.length() - length) as u32);
        if rest.length() == 0 {
            self.waiting.pop_front();
        }
        Ok(true)
    }
}

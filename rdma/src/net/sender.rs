//! The sending end of a net connection.

use std::collections::VecDeque;

use genever_verbs::{LocalSpan, Operation, RemoteAddress};
use zerocopy::IntoBytes;

use super::wire::{BLOCK, Offer, StripeEnd};
use super::{Buffer, MAX_GROUP, MAX_RECEIVES, MAX_REQUESTS, Receiver, RequestId};
use crate::Result;
use crate::handshake::Role;
use crate::lane::{DEEP, part};
use crate::link::{Arrival, Link, Shape};

/// Messages are not split finer than this: small ones take turns on the queue pairs instead.
const MIN_STRIPE: u32 = 8 * BLOCK;

/// The sending end of a connection for tagged messages.
pub struct Sender {
    link: Link,
    /// Oldest first.
    offers: VecDeque<Offer>,
    /// Which buffers of the oldest offer have been sent to.
    matched: [bool; MAX_GROUP],
    /// The size of each outstanding send, by id.
    sizes: [Option<usize>; MAX_REQUESTS],
    free: Vec<usize>,
    /// For each id and lane, the mark that the send waits for.
    marks: Vec<u64>,
    next_lane: usize,
}

impl Role for Sender {
    const SHAPE: &'static Shape = &Shape {
        role: "Sender",
        striped: true,
        loopback: false,
        // Two requests for every send, and the heartbeat.
        send_depth: DEEP + 1,
        receive_depth: MAX_RECEIVES,
        receive_len: size_of::<Offer>(),
        own_len: 0,
    };
    type Peer = Receiver;

    fn from_link(link: Link) -> Self {
        Self {
            offers: VecDeque::with_capacity(MAX_RECEIVES),
            matched: [false; MAX_GROUP],
            sizes: [None; MAX_REQUESTS],
            free: (0..MAX_REQUESTS).rev().collect(),
            marks: vec![0; MAX_REQUESTS * link.width],
            next_lane: 0,
            link,
        }
    }
}

impl Sender {
    /// Sends a message into the buffer with its tag in the receiver's oldest unfilled group.
    /// `None` means "not now": there is no such buffer yet, or no room.
    pub fn send(&mut self, message: Buffer<'_>) -> Result<Option<RequestId>> {
        self.link.progress()?;
        let local = message.span(&self.link.nic)?;
        while let Some(arrival) = self.link.next_arrival()? {
            self.accept_offer(&arrival)?;
        }
        let (Some((offer, buffer)), Some(&id)) = (self.find(message.tag), self.free.last()) else {
            return self.link.heartbeat().map(|()| None);
        };
        let (target, count) = (offer.targets[buffer], usize::from(offer.count.get()));
        if local.len > target.len.get() {
            return Err(self.link.nic.bad_request(format!(
                "a message of {} bytes with tag {} exceeds its receive buffer of {} bytes \
                 (do all ranks call the same collective with the same size?)",
                local.len, message.tag, target.len
            )));
        }
        let remote = match local.len {
            0 => self.link.peer_at(0),
            _ => RemoteAddress { address: target.address.get(), rkey: target.rkey.get() },
        };
        if !self.post_stripes(id, (local, remote), offer.slot.get().into(), buffer)? {
            return Ok(None);
        }
        self.free.pop();
        self.sizes[id] = Some(message.len);
        self.matched[buffer] = true;
        if !self.matched[..count].contains(&false) {
            self.offers.pop_front();
            self.matched = [false; MAX_GROUP];
        }
        Ok(Some(RequestId(id)))
    }

    /// The message's size once it has been delivered. The id is free from then on.
    pub fn test(&mut self, RequestId(id): RequestId) -> Result<Option<usize>> {
        self.link.progress()?;
        let Some(Some(size)) = self.sizes.get(id).copied() else {
            return Err(self.link.nic.bad_request(format!("send {id} is not outstanding")));
        };
        let marks = &self.marks[id * self.link.width..];
        if !self.link.lanes.iter().zip(marks).all(|(lane, &mark)| lane.has_completed(mark)) {
            return Ok(None);
        }
        self.sizes[id] = None;
        self.free.push(id);
        Ok(Some(size))
    }

    fn accept_offer(&mut self, arrival: &Arrival) -> Result<()> {
        let mut offer = Offer::default();
        self.link.memory.read(Self::SHAPE.slot_offset(arrival.slot), offer.as_mut_bytes());
        let count = usize::from(offer.count.get());
        let valid = arrival.lane == 0
            && (1..=MAX_GROUP).contains(&count)
            && arrival.len == offer.wire_len()
            && usize::from(offer.slot.get()) < MAX_RECEIVES
            && self.offers.len() < MAX_RECEIVES
            && offer.targets[..count]
                .iter()
                .all(|target| target.address.get().checked_add(target.len.get().into()).is_some());
        if !valid {
            let problem = format!("a bad offer of {count} buffers for receive {}", offer.slot);
            return Err(self.link.protocol_error(problem));
        }
        self.offers.push_back(offer);
        self.link.repost(arrival.lane, arrival.slot)
    }

    fn find(&self, tag: i32) -> Option<(&Offer, usize)> {
        let offer = self.offers.front()?;
        let mut buffers = 0..usize::from(offer.count.get());
        Some((offer, buffers.find(|&at| !self.matched[at] && offer.targets[at].tag == tag)?))
    }

    /// Posts all of a message, or returns false if there is no room for all of it.
    fn post_stripes(
        &mut self,
        id: usize,
        whole: (LocalSpan, RemoteAddress),
        slot: usize,
        buffer: usize,
    ) -> Result<bool> {
        let (len, width, max_message) = (whole.0.len, self.link.width, self.link.peer.max_message);
        let stripe_len = len.div_ceil(width as u32).max(MIN_STRIPE).next_multiple_of(BLOCK);
        let stripes = len.div_ceil(stripe_len).max(1) as usize;
        let first_lane = self.next_lane;
        let plan = (0..stripes).map(|stripe| {
            let start = stripe as u32 * stripe_len;
            let len = stripe_len.min(len - start);
            let bulk = len.saturating_sub(1) / BLOCK * BLOCK;
            let (bulk, tail) = (part(whole, start, bulk), part(whole, start + bulk, len - bulk));
            ((first_lane + stripe) % width, bulk, tail)
        });
        let lanes = &self.link.lanes;
        if plan.clone().any(|(lane, (bulk, _), _)| {
            lanes[lane].room() <= bulk.len.div_ceil(max_message) as usize
        }) {
            return Ok(false);
        }
        // A lane that this send skips keeps the mark of the id's last send, long since completed.
        for (index, bulk, (tail, tail_target)) in plan {
            let end = StripeEnd { slot, buffer, stripes, blocks: bulk.0.len / BLOCK };
            let lane = &mut self.link.lanes[index];
            lane.push_pieces(Operation::Write, bulk, max_message);
            lane.push(Operation::WriteWithImmediate(tail_target, end.into()), tail);
            self.marks[id * width + index] = lane.mark();
            self.link.post(index)?;
        }
        self.next_lane = (first_lane + stripes) % width;
        Ok(true)
    }
}

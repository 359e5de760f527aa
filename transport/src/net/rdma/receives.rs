//! The receiving end's requests. Each is kept until it is done, since a new leg may have to post it again.

use std::sync::Arc;

use arrayvec::ArrayVec;
use genever_rdma::{Buffer, MAX_GROUP, MAX_RECEIVES, Nic, Receiver, Region, RequestId};

use super::{Condition, Kept, SILENCE, region_on};
use crate::error::{Error, Result};

type Group<T> = ArrayVec<T, MAX_GROUP>;

struct Receive {
    /// Each buffer, and its message's size if that came on an earlier leg.
    buffers: Group<(Kept, Option<usize>)>,
    /// How many buffers came before its first. Its buffers are numbered from the low bits of this.
    first: u64,
    /// The request for its empty buffers, if it has any.
    on_leg: Option<RequestId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Flush {
    Free,
    /// Without a request, the leg was broken.
    Pending(Option<RequestId>),
    Done,
}

pub(super) struct Receives {
    leg: Box<Receiver>,
    pub condition: Condition,
    /// The NIC with which the caller registers memory.
    home: Arc<Nic>,
    /// By id. The ids of the flushes follow.
    all: Vec<Option<Receive>>,
    flushes: [Flush; MAX_RECEIVES],
    count: u64,
}

impl Receives {
    pub fn new(leg: Receiver, condition: Condition) -> Self {
        let (home, all) = (leg.nic().clone(), (0..MAX_RECEIVES).map(|_| None).collect());
        Self { leg: Box::new(leg), condition, home, all, flushes: [Flush::Free; _], count: 0 }
    }

    /// Calls the leg with `buffers`, under their regions on its NIC.
    fn with_leg(
        &mut self,
        buffers: &[Buffer],
        call: impl FnOnce(&mut Receiver, &[Buffer]) -> genever_rdma::Result<Option<RequestId>>,
    ) -> Result<Option<RequestId>> {
        if !self.condition.is_usable()? {
            return Ok(None);
        } else if Arc::ptr_eq(self.leg.nic(), &self.home) || buffers.len() > MAX_GROUP {
            return self.condition.absorb(call(&mut self.leg, buffers));
        }
        // SAFETY: the regions are dropped within this call.
        let regions = buffers.iter().map(|buffer| unsafe { region_on(self.leg.nic(), buffer) });
        let regions: Group<_> = regions.collect::<genever_rdma::Result<_>>()?;
        let moved = buffers
            .iter()
            .zip(&regions)
            .map(|(it, region)| Buffer { region: region.as_ref(), ..*it });
        self.condition.absorb(call(&mut self.leg, &moved.collect::<Group<_>>()))
    }

    /// As [`Receiver::receive`].
    pub fn receive(&mut self, buffers: &[Buffer]) -> Result<Option<usize>> {
        let Some(id) = self.all.iter().position(Option::is_none) else { return Ok(None) };
        let numbers = std::array::from_fn(|index| (self.count + index as u64) as u32);
        let on_leg =
            self.with_leg(buffers, |leg, buffers| leg.receive_numbered(buffers, &numbers))?;
        if on_leg.is_none() {
            return Ok(self.wait());
        }
        let kept = buffers.iter().map(|buffer| (Kept::new(buffer), None)).collect();
        self.all[id] = Some(Receive { buffers: kept, first: self.count, on_leg });
        self.count += buffers.len() as u64;
        Ok(Some(id))
    }

    /// As [`Receiver::flush`].
    pub fn flush(&mut self, buffers: &[Buffer]) -> Result<Option<usize>> {
        let Some(slot) = self.flushes.iter().position(|&flush| flush == Flush::Free) else {
            return Err(Error::Usage(format!("more than {MAX_RECEIVES} flushes are outstanding")));
        };
        let on_leg = self.with_leg(buffers, Receiver::flush)?;
        if on_leg.is_none() && self.condition.broken.is_none() {
            return Ok(None);
        }
        self.flushes[slot] = Flush::Pending(on_leg);
        Ok(Some(MAX_RECEIVES + slot))
    }

    /// As [`Receiver::test`].
    pub fn test(&mut self, id: usize) -> Result<Option<Group<usize>>> {
        let flush = id.checked_sub(MAX_RECEIVES).and_then(|slot| self.flushes.get_mut(slot));
        let (on_leg, is_done) = match (self.all.get(id), flush.as_deref()) {
            (Some(Some(receive)), _) => (receive.on_leg, receive.on_leg.is_none()),
            (_, Some(&Flush::Pending(on_leg))) => (on_leg, false),
            (_, Some(Flush::Done)) => (None, true),
            _ => return Err(Error::Usage(format!("request {id} is not outstanding"))),
        };
        let sizes = match on_leg {
            _ if is_done => Some(&[][..]),
            _ if !self.condition.is_usable()? => None,
            Some(on_leg) => self.condition.absorb(self.leg.test(on_leg))?,
            None => None,
        };
        let Some(mut sizes) = sizes.map(|sizes| sizes.iter().copied()) else {
            return Ok(self.wait());
        };
        if let Some(flush) = flush {
            *flush = Flush::Free;
            return Ok(Some(Group::new()));
        }
        let buffers = self.all[id].iter().flat_map(|receive| &receive.buffers);
        let sizes = buffers.filter_map(|(_, size)| size.or_else(|| sizes.next())).collect();
        self.all[id] = None;
        Ok(Some(sizes))
    }

    /// Looks for trouble, and returns "not now".
    fn wait<T>(&mut self) -> Option<T> {
        let now = self.condition.is_time_to_look()?;
        let is_silent = self.leg.silence() > SILENCE;
        self.condition.record(self.leg.nic(), is_silent, now);
        None
    }

    /// Goes on over a new leg. Returns the numbers of the buffers that are still empty, which it has posted there.
    pub fn turn_to(&mut self, leg: Receiver) -> Result<Vec<u32>> {
        self.leg.halt()?;
        let old = std::mem::replace(&mut *self.leg, leg);
        self.condition.start_afresh();
        // Halting has flushed the old ports' writes.
        self.flushes
            .iter_mut()
            .filter(|flush| **flush != Flush::Free)
            .for_each(|flush| *flush = Flush::Done);
        let mut ids: Vec<_> = (0..MAX_RECEIVES).filter(|&id| self.all[id].is_some()).collect();
        ids.sort_unstable_by_key(|&id| self.all[id].as_ref().map(|receive| receive.first));
        let mut empty = Vec::new();
        for id in ids {
            let Some(mut receive) = self.all[id].take() else { continue };
            let posted = self.post_again(&mut receive, &old);
            self.all[id] = Some(receive);
            empty.extend(posted?);
        }
        Ok(empty)
    }

    /// Notes what `old` has received of a request, and posts the rest. Returns the numbers of its buffers.
    fn post_again(&mut self, receive: &mut Receive, old: &Receiver) -> Result<Group<u32>> {
        if let Some(on_old) = receive.on_leg.take() {
            let posted = receive.buffers.iter_mut().filter(|(_, size)| size.is_none());
            posted.enumerate().for_each(|(index, (_, size))| *size = old.arrived(on_old, index));
        }
        let empty = (receive.first..).zip(&receive.buffers).filter(|(_, (_, size))| size.is_none());
        let (numbers, kept): (Group<_>, Group<_>) =
            empty.map(|(number, (kept, _))| (number as u32, kept)).unzip();
        if !kept.is_empty() {
            let regions: Group<Option<Region>> =
                kept.iter().map(|it| it.region()).collect::<Result<_>>()?;
            let buffers: Group<_> =
                kept.iter().zip(&regions).map(|(it, region)| it.buffer(region.as_ref())).collect();
            let padded = std::array::from_fn(|index| numbers.get(index).copied().unwrap_or(0));
            // A new leg has room for all. If it has broken already, the next one finds nothing under this id.
            let on_leg =
                self.with_leg(&buffers, |leg, buffers| leg.receive_numbered(buffers, &padded))?;
            receive.on_leg = on_leg.or(Some(RequestId(MAX_RECEIVES)));
        }
        Ok(numbers)
    }
}

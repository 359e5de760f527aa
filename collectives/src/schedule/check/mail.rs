//! The messages that have been sent and not yet waited for.
//!
//! An exchange between all pairs of 4,096 ranks has 16 million of them at once, so each pair's
//! queue is a linked list within one shared vector.

use std::num::NonZeroU32;
use std::rc::Rc;

use super::memory::Time;

/// A message's number, plus one.
type ListIndex = Option<NonZeroU32>;

struct PendingMessage {
    /// The sender's vector clock, until the message is taken.
    sender_clock: Option<Rc<[Time]>>,
    /// The pair's next message.
    next: ListIndex,
}

pub struct Mailboxes {
    ranks: usize,
    /// By receiver and sender: the oldest message and the newest.
    ends: Vec<[ListIndex; 2]>,
    /// By number.
    messages: Vec<PendingMessage>,
}

impl Mailboxes {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, ends: vec![[None; 2]; ranks * ranks], messages: Vec::new() }
    }

    fn pair(&self, to: u32, from: u32) -> usize {
        to as usize * self.ranks + from as usize
    }

    /// Returns the number of a message without a signal, which nobody waits for.
    pub fn number_silent(&mut self) -> u32 {
        self.messages.push(PendingMessage { sender_clock: None, next: None });
        self.messages.len() as u32 - 1
    }

    /// Returns the message's number. They count from 0.
    pub fn post(&mut self, to: u32, from: u32, sender_clock: Rc<[Time]>) -> u32 {
        let number = self.messages.len() as u32;
        let pair = self.pair(to, from);
        let link = NonZeroU32::new(number + 1);
        let [oldest, newest] = &mut self.ends[pair];
        match (*oldest, std::mem::replace(newest, link)) {
            (Some(_), Some(before)) => self.messages[before.get() as usize - 1].next = link,
            _ => *oldest = link,
        }
        self.messages.push(PendingMessage { sender_clock: Some(sender_clock), next: None });
        number
    }

    /// Returns true if `to` has a message from `from`, which may be a rank that does not exist.
    pub fn has(&self, to: u32, from: u32) -> bool {
        (from as usize) < self.ranks && self.ends[self.pair(to, from)][0].is_some()
    }

    /// The pair's oldest message: its number, and its sender's vector clock.
    pub fn take(&mut self, to: u32, from: u32) -> Option<(u32, Rc<[Time]>)> {
        let pair = self.pair(to, from);
        let number = self.ends[pair][0]?.get() - 1;
        let message = &mut self.messages[number as usize];
        self.ends[pair][0] = message.next;
        Some((number, message.sender_clock.take()?))
    }

    /// The first receiver and sender that have a message left.
    pub fn first_unreceived(&self) -> Option<(u32, u32)> {
        let pair = self.ends.iter().position(|[oldest, _]| oldest.is_some())?;
        Some(((pair / self.ranks) as u32, (pair % self.ranks) as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pair_gets_its_messages_in_order() {
        let mut mail = Mailboxes::new(3);
        for (time, (to, from)) in (10..).zip([(2, 1), (1, 2), (2, 1), (2, 1)]) {
            mail.post(to, from, [time].into());
        }
        let mut take = || mail.take(2, 1).map(|(number, sender_clock)| (number, sender_clock[0]));
        assert_eq!([(); 4].map(|()| take()), [Some((0, 10)), Some((2, 12)), Some((3, 13)), None]);
        assert_eq!(mail.post(2, 1, [14].into()), 4);
        assert_eq!(mail.take(2, 1).map(|(number, _)| number), Some(4));
        assert_eq!(mail.first_unreceived(), Some((1, 2)));
        // Rank 5 of receiver 0 would be where rank 2 of receiver 1 is.
        assert!(mail.has(1, 2) && !mail.has(0, 5));
    }
}

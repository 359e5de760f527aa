//! The target's end of a stream that has legs. It follows the initiator.

use std::io::{self, IoSlice};

use super::{ByteStream, Leg, Pipe, Result, ResumeToken, Subscription};

pub(in crate::engine::stream) struct Answering {
    current: Option<Leg>,
    /// The number of the latest leg that the initiator has turned to.
    number: u64,
    offered: Vec<Leg>,
    subscription: Option<Subscription>,
}

impl Answering {
    pub fn new(first: Pipe) -> Self {
        Self { current: None, number: 0, offered: vec![Leg::new(first)], subscription: None }
    }

    /// Turns to an offered leg if the initiator has, and drops those that it has given up.
    #[cold]
    fn follow(&mut self) -> io::Result<()> {
        let is_settled = |leg: &mut Leg| leg.hear().is_some() || leg.broken.is_some();
        for mut leg in self.offered.extract_if(.., is_settled) {
            let number = leg.hear().map_or(0, |greeting| greeting.number.get());
            if number > self.number {
                leg.subscribe(self.subscription.as_ref()).map_err(io::Error::other)?;
                (self.current, self.number) = (Some(leg), number);
            }
        }
        Ok(())
    }
}

impl ByteStream for Answering {
    fn subscribe(&mut self, subscription: &Subscription) -> Result<()> {
        self.subscription = Some(subscription.clone());
        Ok(())
    }

    fn offered_legs(&mut self) -> Option<&mut Vec<Leg>> {
        Some(&mut self.offered)
    }

    fn is_down(&mut self, _: &dyn Fn() -> bool) -> io::Result<bool> {
        if !self.offered.is_empty() {
            self.follow()?;
        }
        self.current.take_if(|leg| leg.broken.is_some());
        Ok(!self.current.as_ref().is_some_and(Leg::is_open))
    }

    fn resume(&mut self, mine: &ResumeToken, _: bool) -> io::Result<Option<ResumeToken>> {
        let Some(leg) = &mut self.current else { return Ok(None) };
        leg.greet(self.number, mine);
        Ok(leg.hear().map(|greeting| greeting.token))
    }

    fn hang_up(&mut self) {
        self.current = None;
    }

    fn is_idle(&self) -> bool {
        self.current.is_none()
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send_parts(&[IoSlice::new(bytes)])
    }

    fn send_parts(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        Ok(self.current.as_mut().map_or(0, |leg| leg.send(parts)))
    }

    fn receive(&mut self, room: &mut [u8], signalled: &mut bool) -> io::Result<usize> {
        Ok(self.current.as_mut().map_or(0, |leg| leg.receive(room, signalled)))
    }

    fn holds_bytes(&mut self) -> bool {
        self.current.as_mut().is_some_and(Leg::holds_bytes)
    }
}

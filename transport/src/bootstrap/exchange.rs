//! A step at which each rank tells each of some peers something else.
//!
//! These messages go straight to their ranks. Through the tree, those of all pairs of ranks would pass its
//! root. An agreement ends the step, so a rank need not know who will write to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::task::Command;
use super::{Bootstrap, garbled};
use crate::error::{Error, Result};
use crate::socket::{DialTarget, Handle, Purpose};

/// Names a message by the number of its exchange, and by the rank at its other end.
pub(super) type MessageId = (u64, usize);

/// A rank's exchanges. All ranks number them alike.
#[derive(Default)]
pub(super) struct Exchanges {
    current: u64,
    /// A peer may already be at the next exchange.
    received: BTreeMap<MessageId, Vec<u8>>,
    /// The peers that have not confirmed their message of the current exchange.
    unconfirmed: BTreeSet<usize>,
    failure: Option<Error>,
}

impl Exchanges {
    /// Keeps a peer's message, which starts with the number of its exchange.
    pub fn receive(&mut self, from: usize, message: &[u8]) {
        if let Ok((number, bytes)) = postcard::take_from_bytes(message)
            && number >= self.current
        {
            self.received.insert((number, from), bytes.to_vec());
        }
    }

    /// Notes that a peer has this rank's message, or why it cannot get it.
    pub fn confirm(&mut self, (number, peer): MessageId, outcome: io::Result<()>) {
        if number == self.current
            && self.unconfirmed.remove(&peer)
            && let Err(error) = outcome
        {
            let error = Error::Remote(format!("connecting to rank {peer} failed: {error}"));
            self.failure.get_or_insert(error);
        }
    }

    /// Ends the current exchange, and returns its messages.
    fn finish(&mut self) -> BTreeMap<MessageId, Vec<u8>> {
        let current = self.current + 1;
        let received = self.received.split_off(&(current, 0));
        std::mem::replace(self, Self { current, received, ..Self::default() }).received
    }
}

impl Bootstrap {
    /// Gives each listed rank its value, and returns the values for this rank by their senders. Every rank must
    /// call this. If any rank brings an error, all get it.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<Vec<(usize, Handle, T)>>,
    ) -> Result<BTreeMap<usize, T>> {
        let sent = mine.and_then(|values| self.send_all(step, values));
        let agreed = self.agree(step, sent, &|| false);
        let received = self.exchanges.finish();
        agreed?;
        let read = |((_, from), bytes): (MessageId, Vec<u8>)| {
            Ok((from, postcard::from_bytes(&bytes).map_err(|error| garbled(step, error))?))
        };
        received.into_iter().map(read).collect()
    }

    /// Waits until the peers have their values. It gives up before the other ranks do, so that they learn
    /// the cause.
    fn send_all<T: Serialize>(
        &mut self,
        step: &str,
        mut values: Vec<(usize, Handle, T)>,
    ) -> Result<()> {
        let (from, number, start) = (self.rank, self.exchanges.current, Instant::now());
        // Each rank starts with the one after it, so that they do not all call the same.
        values.sort_by_key(|&(peer, ..)| peer.wrapping_sub(from));
        for (peer, handle, value) in values {
            let message = postcard::to_stdvec(&(number, value)).map_err(|it| garbled(step, it))?;
            if peer == from {
                self.exchanges.receive(from, &message);
                continue;
            }
            let target = DialTarget { handle, purpose: Purpose::Exchange, from, number: 0 };
            self.exchanges.unconfirmed.insert(peer);
            self.abort.command(Command::Send((number, peer), target, message));
        }
        while let Some(&peer) = self.exchanges.unconfirmed.first()
            && self.exchanges.failure.is_none()
        {
            if self.has_failed() || start.elapsed() > self.timeout.mul_f32(0.9) {
                return Err(Error::Remote(format!("rank {peer} did not answer")));
            }
            self.wait(step, &|| false)?;
        }
        self.exchanges.failure.take().map_or(Ok(()), Err)
    }
}

//! Carrying the [notices](super::spread) of a failure, each as a call to its receiver's listener.

use std::time::Instant;

use super::tree::Tree;
use crate::socket::{Accepted, Calls, DialTarget, Handle, Purpose};

pub(super) struct Notices {
    pub rank: usize,
    /// By rank.
    pub handles: Vec<Handle>,
    /// Each is known by its receiver.
    pub calls: Calls<usize>,
}

impl Notices {
    pub fn admit(&mut self, accepted: Accepted) {
        self.calls.admit(accepted);
    }

    /// Gives `tree` the notices that have come.
    pub fn serve(&mut self, tree: &mut Tree, now: Instant) {
        self.calls.serve(|_, request| {
            if let Ok(notice) = postcard::from_bytes(request) {
                tree.take_notice(notice, now);
            }
            Vec::new()
        });
    }

    /// Sends the notices of `tree`, and tells it what has become of them.
    pub fn send(&mut self, tree: &mut Tree, now: Instant) {
        loop {
            for (to, notice) in tree.take_notices() {
                let (handle, from) = (self.handles[to], self.rank);
                let target = DialTarget { handle, purpose: Purpose::Notice, from, number: 0 };
                self.calls.call(
                    to,
                    target,
                    &postcard::to_stdvec(&notice).expect("notices serialise"),
                );
            }
            let ended = self.calls.advance();
            if ended.is_empty() {
                return;
            }
            for (to, reply) in ended {
                match reply {
                    Ok(_) => tree.notified(to),
                    Err(_) => tree.bypass(to, now),
                }
            }
        }
    }

    /// Returns when [`Notices::send`] must be called again, even without an event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        self.calls.due(now)
    }
}

//! Warning of a sender that does not come.

use std::time::{Duration, Instant};

use crate::rendezvous::Handle;

/// The wait for a net connection's sender. It may be late for a good reason, since NCCL connects at a
/// collective's first use and first waits for the sender's other peers. So this only warns.
#[derive(Default)]
pub(super) struct Vigil {
    since: Option<Instant>,
    has_warned: bool,
}

impl Vigil {
    pub fn keep(&mut self, handle: &Handle, timeout: Duration) {
        if !self.has_warned && self.since.get_or_insert_with(Instant::now).elapsed() > timeout {
            self.has_warned = true;
            tracing::warn!(
                "no sender has connected to {} within {timeout:?} (GENEVER_TIMEOUT), and the wait \
                 goes on: a rank is late, or cannot reach that address",
                handle.address()
            );
        }
    }
}

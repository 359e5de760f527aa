//! The byte stream to one peer that the dispatcher's own thread drives.

use super::executor::PassContext;
use super::link::{Destination, Failure};
use super::stream::{Connection, OperationSender, Stripes};
use crate::wqe::Operation;

/// It is opened at its first use.
#[derive(Debug, Default)]
pub(super) struct MainStream {
    sender: Option<OperationSender>,
    submitted: u64,
}

impl MainStream {
    /// Sends an operation that has the peer's own key. Returns its ticket, or `None` if it has to wait.
    #[inline(always)]
    pub fn submit(
        &mut self,
        operation: Operation,
        to: &Destination,
        pass: &mut PassContext,
    ) -> Option<u64> {
        let sender = self.sender.get_or_insert_with(|| open(to, pass));
        if !sender.has_room(self.submitted) {
            return None;
        }
        sender.push(operation, Stripes::ALL, false);
        self.submitted += 1;
        Some(self.submitted)
    }

    /// Returns the highest complete ticket, and any failure.
    pub fn progress(&self) -> (u64, Failure) {
        self.sender.as_ref().map_or((0, None), |sender| {
            // The failure is read first, so that everything that completed before it still counts.
            let failure = sender.failure();
            (sender.completed(), failure)
        })
    }
}

#[cold]
fn open(to: &Destination, pass: &mut PassContext) -> OperationSender {
    let (sender, receiver) = OperationSender::new(pass.core.poller(0), pass.core.poller(0), false);
    pass.opened.extend(Connection::open(pass.routing, to, pass.class, 0, receiver));
    sender
}

//! A Genever communicator, and what the drop-in keeps beside it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;

use genever_collectives::tuning::Gains;
use genever_collectives::{Communicator, Monitor, RawStream, Registration, Request};
use genever_transport::Result;
use parking_lot::Mutex;

use super::ticket::Ticket;

/// Which calls Genever serves, among those that it supports.
#[derive(Debug, PartialEq, Eq)]
pub enum Policy {
    Always,
    Where(Gains),
}

pub struct Service {
    pub policy: Policy,
    pub monitor: Monitor,
    pub communicator: Mutex<Communicator>,
    /// The registered windows, by NCCL's handle.
    pub windows: Mutex<BTreeMap<usize, Registration>>,
    /// The streams on which NCCL has yet to launch its share of a non-blocking call.
    pub unjoined: Mutex<Vec<RawStream>>,
    /// Whether a non-blocking `ncclCommFinalize` waits for our kernels.
    pub is_finalizing: AtomicBool,
    _ticket: Option<Ticket>,
}

impl Service {
    pub fn new(communicator: Communicator, policy: Policy, ticket: Option<Ticket>) -> Self {
        Self {
            policy,
            monitor: communicator.monitor(),
            communicator: Mutex::new(communicator),
            windows: Mutex::default(),
            unjoined: Mutex::default(),
            is_finalizing: AtomicBool::new(false),
            _ticket: ticket,
        }
    }

    /// `has_windows` says whether NCCL has been asked for a symmetric window.
    pub fn wants(&self, request: &Request, has_windows: bool) -> bool {
        match (&self.policy, request) {
            (Policy::Always, _) => {
                request.transfer().is_none_or(|it| self.communicator.lock().can_transfer(it.peer))
            }
            // On windows, NCCL runs other kernels than those that were measured.
            (Policy::Where(gains), Request::Collective(call)) => !has_windows && gains.covers(call),
            (Policy::Where(_), _) => false,
        }
    }

    /// Joins the streams that [`Shadow::join`](super::shadow::Shadow::join) has left for later. NCCL must have launched its kernels.
    pub fn join_late(&self) -> Result<()> {
        let mut streams = self.unjoined.lock();
        if streams.is_empty() {
            return Ok(());
        }
        // SAFETY: the application keeps a call's streams until it has seen that the call has finished, which
        // it learns only after this.
        let joined = unsafe { self.communicator.lock().enqueue_group(&[], &streams) };
        streams.clear();
        joined
    }
}

//! Operations as verbs to one peer, in one traffic class.
//!
//! | Module | Job |
//! |---|---|
//! | `wire` | One connection: posting, and when a completion means that the bytes are visible |
//! | `lane` | One path: its connection, and finishing what that leaves undone when the path fails |
//! | `stripes` | Spreading long transfers over the lanes, by their speeds |
//!
//! A queue changes its [`Path`] only when it has nothing in flight. So a lane need only finish what it has been
//! given, and every operation keeps its order through a failover and a return.

mod lane;
mod stripes;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;

use genever_rdma::TrafficClass;
use lane::Lane;
use stripes::Stripes;
pub(super) use wire::Verb;

use super::check::{Checked, Path};
use super::executor::PassContext;
use super::link::{Destination, Failure, LinkError};
use super::main_stream::MainStream;
use crate::verbs::PeerPaths;
use crate::wqe::Operation;

/// The way around a path that has failed: the byte stream, which finds a path of its own.
pub(super) struct Detour<'a, 'p> {
    pub stream: &'a mut MainStream,
    pub to: &'a Destination,
    pub pass: &'a mut PassContext<'p>,
}

impl<'p> Detour<'_, 'p> {
    /// Checks an operation again that has waited since an earlier pass.
    fn check(&self, operation: Operation) -> Result<Checked<'p>, LinkError> {
        Checked::new(operation, self.pass.windows, self.pass.routing.member, self.to)
            .map_err(LinkError::Deregistered)
    }
}

/// The verbs to one peer in one traffic class.
pub(super) struct Nics {
    pub class: TrafficClass,
    /// One for each path that shares the traffic.
    lanes: Vec<Lane>,
    /// From the first long transfer on, if there are several lanes.
    stripes: Option<Box<Stripes>>,
}

impl Nics {
    #[cold]
    pub fn new(paths: &Arc<PeerPaths>, class: TrafficClass) -> Self {
        let lanes = (0..paths.ledger.shared).map(|path| Lane::new(paths, path, class)).collect();
        Self { class, lanes, stripes: None }
    }

    /// Chooses the path of an operation whose memory is registered. `is_long` says that it may be striped.
    ///
    /// Only the ranks' own ports make adds, since the adds of two NICs are not atomic against each other.
    #[inline(always)]
    pub fn choose(&mut self, checked: &Checked, is_long: bool, detour: &mut Detour) -> Path {
        let Some((own, others)) = self.lanes.split_first_mut() else { return Path::Stream };
        let is_usable = own.is_usable(detour);
        if (is_long || !is_usable)
            && checked.is_on_all_ports()
            && !matches!(checked.operation, Operation::Add { .. })
        {
            let working =
                (1..).zip(others).filter_map(|(path, lane)| lane.is_usable(detour).then_some(path));
            let (count, first) =
                working.fold((0, None), |(count, first), path| (count + 1, first.or(Some(path))));
            match first {
                Some(_) if is_long && count + usize::from(is_usable) > 1 => return Path::Nics,
                Some(path) if !is_usable => return Path::Nic(path),
                _ => {}
            }
        }
        if is_usable { Path::Nic(0) } else { Path::Stream }
    }

    /// Starts an operation on its path. Returns its ticket there, or `None` if it has to wait.
    pub fn submit(&mut self, checked: &Checked, detour: &mut Detour) -> Option<u64> {
        match checked.path {
            Path::Nic(path) => self.lanes[usize::from(path)].submit(checked, detour),
            _ => self.stripes.get_or_insert_default().submit(checked.operation),
        }
    }

    /// Returns the highest complete ticket of `path`, and any failure.
    pub fn progress(&mut self, path: Path, detour: &mut Detour) -> (u64, Failure) {
        match (path, &mut self.stripes) {
            (Path::Nic(path), _) => self.lanes[usize::from(path)].progress(detour),
            (_, Some(stripes)) => stripes.progress(&mut self.lanes, detour),
            (_, None) => (0, None),
        }
    }

    /// Takes a step toward flushing the NIC's puts into the peer's GPU. Returns true once they are there, so
    /// that a signal on a stream may follow them, and any failure. The other lanes flush each put.
    pub fn flush_puts(&mut self, detour: &mut Detour) -> (bool, Failure) {
        self.lanes[0].flush_puts(detour)
    }
}

impl std::fmt::Debug for Nics {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Nics({} lanes, {:?})", self.lanes.len(), self.class)
    }
}

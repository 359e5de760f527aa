//! The kinds of things that are watched.

pub mod calls;
pub mod engine;
pub mod group;
pub mod messages;
pub mod paths;
pub mod port;
pub mod queues;
pub mod verdict;

use std::time::Duration;

use crate::refresh::Refresh;
use crate::stall::Trigger;
use crate::tally::Tally;

/// Something that the watcher counts and checks for stalls. No method may block.
pub trait Source: Send {
    /// Adds its counts.
    fn count(&self, tally: &mut Tally);

    /// Looks at its progress, and returns the lines to log.
    fn inspect(&mut self, _: Trigger, _: &Tally) -> Vec<String> {
        Vec::new()
    }

    /// Starts a read of GPU memory if one is needed and the last is this old. Returns the latest read.
    fn refresh(&mut self, _interval: Duration) -> Option<Refresh> {
        None
    }

    /// The group that it belongs to.
    fn group(&self) -> Option<u32> {
        None
    }

    /// Leaves its last counts in the sums of what has closed.
    fn close(&self, closed: &mut Tally) {
        self.count(closed);
    }
}

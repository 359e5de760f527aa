//! The steps that the ranks of a group take together while it connects.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Span;

use super::{AbortHandle, Bootstrap};
use crate::error::Result;

/// A group that is connecting, which the application may abort at any time.
pub(crate) struct Setup<'a> {
    pub bootstrap: &'a mut Bootstrap,
    pub rank: usize,
    pub aborted: &'a dyn Fn() -> bool,
    /// The context of the group's log lines.
    pub span: &'a Span,
}

impl Setup<'_> {
    /// Gives every rank every rank's value. If any rank brings an error, all get it.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        step: &str,
        mine: Result<T>,
    ) -> Result<Vec<T>> {
        self.bootstrap.all_gather(step, mine, self.aborted)
    }

    /// Waits for all ranks, and returns `mine` only if each has a success.
    pub fn agree<T>(&mut self, step: &str, mine: Result<T>) -> Result<T> {
        self.bootstrap.agree(step, mine, self.aborted)
    }

    pub fn abort_handle(&self) -> &AbortHandle {
        self.bootstrap.abort_handle()
    }

    /// Returns true if a wait between two steps must end, because the next step will fail.
    pub fn must_stop(&self) -> bool {
        (self.aborted)() || self.bootstrap.has_failed()
    }

    /// Returns true if the group is still sound after a failed step, so that it can try another link.
    pub fn can_fall_back(&self) -> bool {
        self.abort_handle().fault().check().is_ok() && !(self.aborted)()
    }
}

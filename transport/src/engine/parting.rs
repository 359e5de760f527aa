//! What the engine does for a peer that takes a window back, and for a process that exits.

use std::mem::offset_of;
use std::time::{Duration, Instant};

use genever_kernels::engine::View;

use super::{Core, Engine};
use crate::error::Result;
use crate::group::Member;

/// How long a closing group may take to send its last acknowledgements, on all lanes together.
const FAREWELL: Duration = Duration::from_secs(1);

impl Engine {
    /// A function that takes a peer and its key for a window. When it returns, the engine no longer
    /// touches that peer's part through a mapping, and so the peer decides on every operation.
    pub fn unmapper(
        &self,
        member: Member,
    ) -> impl Fn(usize, u32) -> Result<()> + Send + Sync + use<> {
        let core = self.core.clone();
        move |peer, key| core.unmap(member, peer, key)
    }

    /// Acknowledges what has been applied for the group's peers, and closes nothing.
    pub fn acknowledge(&self, member: Member) {
        let (windows, due) = (self.core.windows.read(), Instant::now() + FAREWELL);
        for shared in &self.core.lanes {
            self.core.survive(shared.lane.lock().acknowledge(member, &windows, due));
        }
    }
}

impl Core {
    fn unmap(&self, member: Member, peer: usize, key: u32) -> Result<()> {
        let published = self.published.lock();
        let Some(views) = self.windows.write().unmap(member.group, peer, key) else {
            return Ok(());
        };
        // A running kernel may read this half written. Unlike the base, it is harmless then.
        let length = views + (peer * size_of::<View>() + offset_of!(View, length)) as u64;
        // SAFETY: a window's views are freed only after its release has been published.
        unsafe { self.space.zero(length, size_of::<u64>())? };
        drop(published);
        self.catch_up();
        Ok(())
    }
}

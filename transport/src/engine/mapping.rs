//! Telling kernels which peers they can reach without a queue.

use genever_kernels::engine::DIRECT;

use crate::{Group, MemoryKind, Window};

impl Group {
    /// Where `peer`'s part of `window` starts in this process, if this GPU can store there and its
    /// atomics hold there.
    pub fn mapped_address(&self, window: &Window, peer: usize) -> Option<u64> {
        let windows = self.engine().core.windows.read();
        let part = windows.part(self.id(), peer, window.at(0), 0).ok()?;
        let reachable = self.engine_flags(Some(peer)) & DIRECT == DIRECT;
        part.mapped.filter(|_| reachable && part.kind == MemoryKind::Gpu)
    }
}

//! Groups of ranks. Each is named by an id that is unique in the process.

use std::sync::Arc;

use super::Source;
use crate::hub::{Hub, Watch};
use crate::tally::{GroupInfo, Tally};

struct Group(u32);

impl Source for Group {
    fn count(&self, _: &mut Tally) {}

    fn close(&self, closed: &mut Tally) {
        closed.groups.remove(&self.0);
    }
}

/// Shows group `id`, in which this process is `rank`. `links` has the link to each rank.
pub fn watch_group(
    id: u32,
    rank: usize,
    links: Vec<impl ToString + Send + Sync + 'static>,
) -> Watch {
    let ranks = links.len();
    let link = move |peer: usize| links.get(peer).map(ToString::to_string).unwrap_or_default();
    let hub = Hub::shared();
    let group_info = GroupInfo { rank, ranks, link: Arc::new(link) };
    hub.registry().base.groups.insert(id, group_info);
    hub.watch(Group(id))
}

/// Counts a broken connection to `peer` that has been made again. It takes a lock.
pub fn count_reconnect(group: u32, peer: usize) {
    if let Some(hub) = Hub::running() {
        hub.registry().base.peers.entry((group, peer)).or_default().reconnects += 1;
    }
}

/// Has the group's incomplete work logged, by the watcher's thread.
pub fn report_abort(group: u32) {
    if let Some(hub) = Hub::running() {
        hub.registry().aborted.insert(group);
        hub.wake();
    }
}

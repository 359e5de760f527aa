//! What a rank owes its peers as it closes a window or a queue, or exits without closing.

use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Group;
use crate::backend::QueueSet;
use crate::runtime::{CloseTimeout, ExitHook};
use crate::socket::{Handle, Purpose};
use crate::window::Revoker;

/// Posted work is given up when it has not moved for this long and its window or queue is closing.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest that one group holds up an exit. The application may have left its GPU blocked.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Teardown {
    /// The group's open sets of queues.
    pub sets: Mutex<Vec<Arc<dyn QueueSet>>>,
    revoker: Revoker,
    drain_timeout: CloseTimeout,
    exit_hook: OnceLock<ExitHook>,
}

impl Default for Teardown {
    fn default() -> Self {
        Self {
            sets: Mutex::default(),
            revoker: Revoker::default(),
            drain_timeout: CloseTimeout::new(DRAIN_TIMEOUT, DRAIN_TIMEOUT / 50),
            exit_hook: OnceLock::new(),
        }
    }
}

/// Waits for what is posted to any of the group's queues now. A kernel may end before its last signal has
/// left, and the peer still needs it.
pub(super) fn drain_all(group: &Group) {
    let sets = group.0.teardown.sets.lock().clone();
    sets.iter().for_each(|set| drain(group, &**set));
}

/// Waits for what is posted to `set` now, for as long as WQEs complete or their bytes move.
pub(super) fn drain(group: &Group, set: &dyn QueueSet) {
    let Ok(mut queues) = set.progress() else { return };
    let ends: Vec<_> = queues.iter().map(|queue| queue.posted).collect();
    let mut least_left = u64::MAX;
    let mut last_activity = 0;
    let mut last_progress = Instant::now();
    while group.check().is_ok() {
        let live = queues.iter().zip(&ends).filter(|(queue, _)| !queue.has_failed);
        let left: u64 = live.map(|(queue, end)| end.saturating_sub(queue.completed)).sum();
        let activity = group.0.backend.activity();
        if left == 0 {
            return;
        } else if left < least_left || activity != last_activity {
            least_left = least_left.min(left);
            last_activity = activity;
            last_progress = Instant::now();
        } else if group.0.teardown.drain_timeout.has_expired(last_progress) {
            return tracing::warn!(
                parent: &group.0.span,
                "rank {} closes a window or a queue with {left} work requests incomplete",
                group.rank()
            );
        }
        std::thread::sleep(Duration::from_micros(100));
        let Ok(now) = set.progress() else { return };
        queues = now;
    }
}

/// Revokes this rank's part of window `key` from `peers`, and waits for them.
pub(super) fn revoke(group: &Group, key: u32, peers: impl Iterator<Item = (Purpose, Handle)>) {
    let Teardown { revoker, drain_timeout, .. } = &group.0.teardown;
    // A stopped peer holds up draining and revoking in turn. Each must take its long timeout only once.
    drain_timeout.suspend_during(|| revoker.revoke(group.rank(), key, peers));
}

/// Makes an exit with status 0 deliver what is posted and acknowledge what has come, as closing does. A
/// program may end as soon as its own last wait is over.
pub(super) fn finish_at_exit(group: &Group) {
    let parts = Arc::downgrade(&group.0);
    let hook = move |status| {
        let Some(group) = parts.upgrade().map(Group).filter(|_| status == 0) else { return };
        let (busy, finished) = channel::<()>();
        // The thread is not joined, since it may be stuck in a CUDA call.
        let _ = std::thread::Builder::new().name("genever-exit".to_owned()).spawn(move || {
            drain_all(&group);
            group.0.backend.finish_at_exit();
            drop(busy);
        });
        let _ = finished.recv_timeout(EXIT_TIMEOUT);
    };
    group.0.teardown.exit_hook.get_or_init(|| ExitHook::new(hook));
}

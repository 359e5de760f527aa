//! The process's list of what is watched. It exists, with its thread, while that list is not empty.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use genever_fork::Process;
use parking_lot::{Mutex, MutexGuard};

use crate::sources::Source;
use crate::stall::Trigger;
use crate::tally::Tally;
use crate::trace;
use crate::watcher::Watcher;

/// How long closing waits for a read of GPU memory.
const CLOSE_REFRESH_TIMEOUT: Duration = Duration::from_millis(500);

/// The watcher's thread never takes this lock, so it cannot hold it across a fork.
static HUB: Mutex<Weak<Hub>> = Mutex::new(Weak::new());

/// The sources that are watched. The watcher uses a source only while it holds the registry's lock,
/// so a source is never dropped on the watcher's thread.
#[derive(Default)]
pub struct Registry {
    pub sources: BTreeMap<u64, Box<dyn Source>>,
    /// The groups, and the sums of sources that have closed.
    pub base: Tally,
    /// Groups whose abort is yet to be reported.
    pub aborted: BTreeSet<u32>,
    next_key: u64,
}

pub struct Hub {
    registry: Arc<Mutex<Registry>>,
    watcher: Option<Watcher>,
    process: Process,
}

impl Hub {
    /// The hub, started if there is none.
    pub fn shared() -> Arc<Self> {
        let mut shared = HUB.lock();
        let hub = shared.upgrade().filter(|hub| hub.is_ours()).unwrap_or_else(|| {
            let registry = Arc::default();
            let watcher = Watcher::start(Arc::clone(&registry))
                .inspect_err(|error| tracing::warn!("stalls will not be reported: {error}"));
            Arc::new(Self { registry, watcher: watcher.ok(), process: Process::current() })
        });
        *shared = Arc::downgrade(&hub);
        hub
    }

    pub fn running() -> Option<Arc<Self>> {
        HUB.lock().upgrade().filter(|hub| hub.is_ours())
    }

    /// Returns false in a forked child, which inherits its parent's hub without the thread, and
    /// perhaps with the lock held.
    fn is_ours(&self) -> bool {
        self.process.is_current()
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    pub fn wake(&self) {
        if let Some(watcher) = &self.watcher {
            watcher.wake();
        }
    }

    pub fn watch(self: Arc<Self>, source: impl Source + 'static) -> Watch {
        let mut registry = self.registry();
        let key = registry.next_key;
        registry.next_key += 1;
        registry.sources.insert(key, Box::new(source));
        drop(registry);
        Watch { hub: self, key }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if !self.is_ours() {
            std::mem::forget(self.watcher.take());
        }
    }
}

/// Keeps something watched until it is dropped.
#[must_use]
pub struct Watch {
    hub: Arc<Hub>,
    key: u64,
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.hub.is_ours() {
            return;
        }
        // Refresh twice, because the first read may have begun before the last work was done.
        for _ in 0..2 {
            let refresh = (self.hub.registry().sources.get_mut(&self.key))
                .and_then(|source| source.refresh(Duration::ZERO));
            if let Some(refresh) = refresh {
                refresh.wait(CLOSE_REFRESH_TIMEOUT);
            }
        }
        let mut registry = self.hub.registry();
        let Some(mut source) = registry.sources.remove(&self.key) else { return };
        let aborted = source.group().is_some_and(|group| registry.aborted.contains(&group));
        let trigger = if aborted { Trigger::Abort } else { Trigger::Close };
        let reports = source.inspect(trigger, &registry.base);
        source.close(&mut registry.base);
        registry.base.clear_gauges();
        drop(registry);
        log_reports(&reports);
    }
}

impl std::fmt::Debug for Watch {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Watch({})", self.key)
    }
}

pub fn log_reports(reports: &[String]) {
    for report in reports {
        trace::mark("stall", report);
        tracing::warn!("{report}");
    }
}

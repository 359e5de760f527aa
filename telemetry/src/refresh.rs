//! Reading GPU memory without letting a blocked read stall the watcher.
//!
//! A CUDA copy blocks for as long as the application blocks its context, which may be for ever. So
//! each read has a thread of its own, a source has one read at a time, and waits for it are short.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// A read that has been started.
#[derive(Clone, Debug)]
pub struct Refresh {
    started: Instant,
    ended: Arc<(Mutex<bool>, Condvar)>,
}

impl Refresh {
    /// Runs `read` on a new thread. Returns `None` if no thread can be started. The closure is
    /// dropped before the read counts as ended.
    pub fn start(read: impl FnOnce() + Send + 'static) -> Option<Self> {
        let refresh = Self { started: Instant::now(), ended: Arc::default() };
        let ended = refresh.ended.clone();
        let work = move || {
            read();
            *ended.0.lock() = true;
            ended.1.notify_all();
        };
        std::thread::Builder::new().name("genever-read".to_owned()).spawn(work).ok()?;
        Some(refresh)
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Waits until it has ended, or has taken `timeout` in all. Returns whether it has ended.
    pub fn wait(&self, timeout: Duration) -> bool {
        let (ended, changed) = &*self.ended;
        let mut ended = ended.lock();
        changed.wait_while_until(&mut ended, |ended| !*ended, self.started + timeout);
        *ended
    }
}

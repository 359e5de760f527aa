//! Living in someone else's process: threads, the event loop, `fork`, `exit` and shared memory.

mod close_timeout;
mod exit;
mod fork;
mod poller;
mod service;
pub(crate) mod shared_file;
mod thread;

use std::sync::{Arc, Weak};

pub(crate) use close_timeout::CloseTimeout;
pub(crate) use exit::ExitHook;
pub use fork::is_forked;
pub(crate) use fork::keep_from_children;
use parking_lot::Mutex;
pub(crate) use poller::{Interest, Poller, Subscription, idle_backoff};
pub(crate) use service::{CONTROL, RDMA, ServiceName, Task, TaskHandle, Waker, next_tick};
pub(crate) use thread::Thread;
pub use thread::panic_message;

use crate::error::Result;

/// The objects of one type that a process shares. Each lives for as long as it has users, so no thread or
/// memory is left when the last communicator has closed.
pub(crate) struct PerProcess<T>(Mutex<Vec<Weak<T>>>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Returns a living object, if there is one.
    pub fn find(&self) -> Option<Arc<T>> {
        self.0.lock().iter().find_map(Weak::upgrade)
    }

    /// Returns the living object that `fits`, or else a new one from `create`.
    pub fn get(
        &self,
        fits: impl Fn(&T) -> bool,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut all = self.0.lock();
        all.retain(|object| object.strong_count() > 0);
        if let Some(object) = all.iter().filter_map(Weak::upgrade).find(|object| fits(object)) {
            return Ok(object);
        }
        let object = Arc::new(create()?);
        all.push(Arc::downgrade(&object));
        Ok(object)
    }
}

//! How much memory this process has taken from the driver.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Counts one kind of memory.
#[derive(Debug)]
pub struct Gauge {
    now: AtomicUsize,
    most: AtomicUsize,
}

/// GPU memory, without what a private context takes.
pub static GPU_MEMORY: Gauge = Gauge::new();
/// Pinned host memory.
pub static PINNED_MEMORY: Gauge = Gauge::new();

impl Gauge {
    const fn new() -> Self {
        Self { now: AtomicUsize::new(0), most: AtomicUsize::new(0) }
    }

    /// The most bytes that were held at once.
    pub fn most(&self) -> usize {
        self.most.load(Ordering::Relaxed)
    }

    pub(crate) fn hold(&'static self, bytes: usize) -> Held {
        self.most
            .fetch_max(self.now.fetch_add(bytes, Ordering::Relaxed) + bytes, Ordering::Relaxed);
        Held(self, bytes)
    }
}

/// Bytes that count until this is dropped.
#[derive(Debug)]
pub(crate) struct Held(&'static Gauge, usize);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.now.fetch_sub(self.1, Ordering::Relaxed);
    }
}

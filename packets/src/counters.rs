//! What one queue has done.

use std::io;
use std::sync::atomic::{AtomicI32, Ordering};

use genever_telemetry::Counter;

use crate::PacketCounts;

/// Only the queue's thread writes these. [`PacketCounts`] explains them.
#[derive(Default)]
#[repr(align(128))]
pub struct Counters {
    pub received: Counter,
    pub received_bytes: Counter,
    pub truncated: Counter,
    pub released: Counter,
    pub dropped_ring: Counter,
    pub sent: Counter,
    pub sent_bytes: Counter,
    pub send_errors: Counter,
    last_errno: AtomicI32,
}

impl Counters {
    pub fn note(&self, error: &io::Error) {
        self.last_errno.store(error.raw_os_error().unwrap_or(libc::EIO), Ordering::Relaxed);
    }

    pub fn last_error(&self) -> String {
        match self.last_errno.load(Ordering::Relaxed) {
            0 => String::new(),
            errno => io::Error::from_raw_os_error(errno).to_string(),
        }
    }

    pub fn read(&self, dropped_socket: u64) -> PacketCounts {
        let mut counts = PacketCounts::default();
        counts.released = self.released.get();
        counts.received = self.received.get();
        counts.received_bytes = self.received_bytes.get();
        counts.truncated = self.truncated.get();
        counts.dropped_ring = self.dropped_ring.get();
        counts.dropped_socket = dropped_socket;
        counts.sent = self.sent.get();
        counts.sent_bytes = self.sent_bytes.get();
        counts.send_errors = self.send_errors.get();
        counts
    }
}

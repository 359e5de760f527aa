//! A device's asynchronous events, turned into warnings and into state that any number of pollers can read.
//!
//! An event can be taken only once, and taking it is a system call. So whichever poller comes first
//! after [`INTERVAL`] takes them for everyone. No other data depends on the atomics, so they are
//! relaxed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use genever_verbs::{Context, Event};
use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Health {
    /// The device's name.
    name: String,
    context: Arc<Context>,
    opened: Instant,
    /// When the events are next due to be read, in microseconds after `opened`.
    next_reading: AtomicU64,
    /// Held while taking events, so that they are applied in order.
    reading: Mutex<()>,
    failed: AtomicBool,
    /// By port number.
    ports: Vec<PortHealth>,
}

#[derive(Default)]
pub(crate) struct PortHealth {
    pub down: AtomicBool,
    /// How often it has gone down. A connection fails when this changes.
    pub outages: AtomicU64,
}

impl Health {
    pub fn new(name: String, context: Arc<Context>, ports: u8) -> Self {
        Self {
            name,
            context,
            opened: Instant::now(),
            next_reading: AtomicU64::new(0),
            reading: Mutex::new(()),
            failed: AtomicBool::new(false),
            ports: (0..=ports).map(|_| PortHealth::default()).collect(),
        }
    }

    pub fn port(&self, number: u8) -> &PortHealth {
        &self.ports[usize::from(number)]
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    pub fn refresh_if_due(&self, now: Instant) {
        let age = now.saturating_duration_since(self.opened);
        if age.as_micros() as u64 >= self.next_reading.load(Relaxed)
            && let Some(_reading) = self.reading.try_lock()
        {
            self.next_reading.store((age + INTERVAL).as_micros() as u64, Relaxed);
            self.take_events();
        }
    }

    pub fn refresh(&self) {
        let _reading = self.reading.lock();
        self.take_events();
    }

    fn take_events(&self) {
        loop {
            let event = match self.context.next_async_event() {
                Ok(Some(event)) => event,
                Ok(None) => return,
                // The event queue itself fails once the device has been removed.
                Err(_) => return self.failed.store(true, Relaxed),
            };
            if !event.is_routine() {
                tracing::warn!("{}: {event}", self.name);
            }
            match event.kind() {
                Event::PortDown(number) => self.record(number, true),
                Event::PortUp(number) => self.record(number, false),
                Event::DeviceFailed => return self.failed.store(true, Relaxed),
                // A failed queue pair also flushes its receives, which tells its own connection.
                Event::Other => {}
            }
        }
    }

    fn record(&self, number: u8, down: bool) {
        if let Some(port) = self.ports.get(usize::from(number)) {
            port.down.store(down, Relaxed);
            port.outages.fetch_add(down.into(), Relaxed);
        }
    }
}

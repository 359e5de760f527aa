//! Bounding the time that closing spends on a peer that is stuck.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The timeout of a wait that repeats for every window or connection that closes. After one wait has timed
/// out, those that follow it get a short timeout, so that an abort does not take the long one for each.
#[derive(Debug)]
pub(crate) struct CloseTimeout {
    long: Duration,
    short: Duration,
    last_expiry: Mutex<Option<Instant>>,
}

impl CloseTimeout {
    pub fn new(long: Duration, short: Duration) -> Self {
        Self { long, short, last_expiry: Mutex::default() }
    }

    /// Returns the timeout of a wait that began at `start`.
    pub fn limit(&self, start: Instant) -> Duration {
        let follows_expiry = self.last_expiry.lock().is_some_and(|time| start < time + self.long);
        if follows_expiry { self.short } else { self.long }
    }

    /// Gives the next wait the long timeout again, once the peer has answered in time.
    pub fn reset(&self) {
        *self.last_expiry.lock() = None;
    }

    /// Runs `wait`, which is a wait of another kind. Its time does not count toward the return of the long timeout.
    pub fn suspend_during(&self, wait: impl FnOnce()) {
        let start = Instant::now();
        wait();
        if let Some(expiry) = &mut *self.last_expiry.lock() {
            *expiry += start.elapsed();
        }
    }

    /// Returns true, and records the expiry, if a wait that began at `start` must be given up.
    pub fn has_expired(&self, start: Instant) -> bool {
        let has_expired = start.elapsed() >= self.limit(start);
        if has_expired {
            *self.last_expiry.lock() = Some(Instant::now());
        }
        has_expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_waits_soon_after_an_expiry_are_short() {
        let (long, short) = (Duration::from_millis(5), Duration::from_millis(1));
        let timeout = CloseTimeout::new(long, short);
        let start = Instant::now();
        assert_eq!(timeout.limit(start), long);
        std::thread::sleep(long);
        let before_expiry = Instant::now();
        assert!(timeout.has_expired(start));
        assert_eq!(timeout.limit(before_expiry), short);
        assert_eq!(timeout.limit(Instant::now() + long), long);
        timeout.reset();
        assert_eq!(timeout.limit(before_expiry), long);
    }

    #[test]
    fn a_wait_of_another_kind_does_not_bring_the_long_timeout_back() {
        let (long, short) = (Duration::from_millis(5), Duration::from_millis(1));
        let timeout = CloseTimeout::new(long, short);
        let start = Instant::now();
        std::thread::sleep(long);
        let before_expiry = Instant::now();
        assert!(timeout.has_expired(start));
        timeout.suspend_during(|| std::thread::sleep(2 * long));
        assert_eq!(timeout.limit(before_expiry + 2 * long), short);
    }
}

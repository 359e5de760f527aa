//! How a thread waits for a word that a kernel writes, which wakes nobody.

use std::time::{Duration, Instant};

/// A thread spins for this long after its last work, which covers a kernel's answer to a packet.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

/// A time without work.
#[derive(Default)]
pub struct Idle(Option<Instant>);

impl Idle {
    /// Returns how long to sleep before the next look, which grows with the time without work. While the thread
    /// is to spin, it yields and returns `None`.
    pub fn pause(&mut self) -> Option<Duration> {
        let time = self.0.get_or_insert_with(Instant::now).elapsed();
        if time < SPIN {
            std::thread::yield_now();
            return None;
        }
        Some((time / 16).min(LONGEST_PAUSE))
    }
}

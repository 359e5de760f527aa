//! When to dial again after a connection has broken, and when to give up.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

/// An attempt that has no answer by then is begun afresh, since the kernel's own pauses grow long.
const ATTEMPT: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A host that turns this many attempts away in a row has lost the process. That takes 2.5 s if it
/// hangs up, and an eighth of a second if it refuses.
const STRIKES: u32 = 32;
const REFUSAL_STRIKES: u32 = 4;

/// The attempts to connect since a connection was last whole.
#[derive(Debug)]
pub(super) struct Outage {
    pub since: Instant,
    /// How long the host may stay out of reach.
    patience: Duration,
    deadline: Instant,
    /// When the current attempt began, or the next may.
    attempt: Instant,
    looked: Instant,
    failures: u32,
    strikes: u32,
}

impl Outage {
    pub fn new(now: Instant, patience: Duration) -> Self {
        let deadline = now + patience;
        Self { since: now, patience, deadline, attempt: now, looked: now, failures: 0, strikes: 0 }
    }

    /// Call before anything else. Time in which this process did not run is not held against the peer.
    pub fn look(&mut self, now: Instant) {
        let absence = now - std::mem::replace(&mut self.looked, now);
        if absence > 5 * LONGEST_PAUSE {
            self.deadline += absence;
        }
    }

    pub fn may_dial(&self, now: Instant) -> bool {
        now >= self.attempt
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        now >= self.deadline.min(self.attempt + ATTEMPT)
    }

    /// How soon to look again.
    pub fn pause(&self, now: Instant) -> Duration {
        ((now - self.since) / 4).clamp(Duration::from_millis(1), LONGEST_PAUSE)
    }

    /// Notes that an attempt has failed, perhaps after the host had `accepted` it. Returns an error if
    /// it was the last.
    pub fn setback(&mut self, error: io::Error, accepted: bool, now: Instant) -> io::Result<()> {
        if accepted {
            self.deadline = now + self.patience;
            // It was waiting for a slow peer.
            if now > self.attempt + ATTEMPT / 2 {
                (self.failures, self.strikes) = (0, 0);
            }
        }
        self.strikes += match error.kind() {
            ErrorKind::ConnectionRefused => REFUSAL_STRIKES,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => 1,
            _ => 0,
        };
        if self.strikes >= STRIKES {
            return Err(error);
        }
        if now >= self.deadline {
            let patience = self.patience;
            let text = format!("{error}, for {patience:.1?} (a third of GENEVER_TIMEOUT)");
            return Err(io::Error::new(error.kind(), text));
        }
        self.attempt = now + LONGEST_PAUSE.min(Duration::from_millis(1 << self.failures.min(7)));
        self.failures += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(40);

    /// How long an outage lasts if every attempt fails alike after `each`, up to an hour.
    fn endurance(kind: ErrorKind, accepted: bool, each: Duration) -> Option<Duration> {
        let start = Instant::now();
        let mut outage = Outage::new(start, PATIENCE);
        while outage.attempt - start < Duration::from_secs(3600) {
            let now = outage.attempt + each;
            if outage.setback(kind.into(), accepted, now).is_err() {
                return Some(now - start);
            }
        }
        None
    }

    #[test]
    fn a_dead_process_is_given_up_within_seconds() {
        let refused = endurance(ErrorKind::ConnectionRefused, false, Duration::ZERO).unwrap();
        let hung_up = endurance(ErrorKind::UnexpectedEof, true, Duration::ZERO).unwrap();
        assert!(refused.as_millis() < 200 && hung_up.as_secs() < 3, "{refused:?}, {hung_up:?}");
    }

    #[test]
    fn a_host_out_of_reach_has_all_of_the_patience() {
        let lasted = endurance(ErrorKind::HostUnreachable, false, Duration::ZERO).unwrap();
        assert!((PATIENCE..=PATIENCE + LONGEST_PAUSE).contains(&lasted), "{lasted:?}");
    }

    #[test]
    fn a_process_that_was_stopped_tries_again() {
        let start = Instant::now();
        let (mut outage, later) = (Outage::new(start, PATIENCE), start + 2 * PATIENCE);
        outage.look(later);
        assert!(outage.setback(ErrorKind::TimedOut.into(), false, later).is_ok());
    }

    #[test]
    fn a_slow_peer_is_never_given_up() {
        assert_eq!(endurance(ErrorKind::ConnectionReset, true, Duration::from_secs(5)), None);
    }
}

//! The one policy for reconnecting: when to dial again, and when to give up.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::is_shortage;

/// An attempt without an answer is restarted after this long, since Linux's own retries grow far apart.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The peer's process is gone if its host accepts and closes this many attempts in a row, which takes 2.5 s.
const MAX_REJECTIONS: u32 = 32;
/// A refused attempt counts as this many, so that refusals end the attempts after an eighth of a second.
const REFUSAL_WEIGHT: u32 = 4;

/// The attempts to connect since a connection was last open.
#[derive(Debug)]
pub(super) struct Backoff {
    pub since: Instant,
    /// How long the host may stay out of reach.
    timeout: Duration,
    deadline: Instant,
    /// When the current attempt began, or the next may.
    attempt: Instant,
    polled: Instant,
    failures: u32,
    rejections: u32,
    /// How many rejections a refused attempt counts as.
    refusal_weight: u32,
}

impl Backoff {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        let deadline = now + timeout;
        Self {
            since: now,
            timeout,
            deadline,
            attempt: now,
            polled: now,
            failures: 0,
            rejections: 0,
            refusal_weight: REFUSAL_WEIGHT,
        }
    }

    /// Makes the first refused attempt the last.
    pub fn ending_at_first_refusal(self) -> Self {
        Self { refusal_weight: MAX_REJECTIONS, ..self }
    }

    /// Puts the first attempt off by `delay`.
    pub fn delayed_by(self, delay: Duration) -> Self {
        Self { attempt: self.attempt + delay, deadline: self.deadline + delay, ..self }
    }

    /// Extends the deadline by any time in which this process did not run. Call it before the other methods.
    pub fn skip_suspension(&mut self, now: Instant) {
        let absence = now - std::mem::replace(&mut self.polled, now);
        if absence > 5 * LONGEST_PAUSE {
            self.deadline += absence;
        }
    }

    pub fn may_dial(&self, now: Instant) -> bool {
        now >= self.attempt
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        let limit = if self.attempt < self.deadline { self.deadline } else { self.last_moment() };
        now >= limit.min(self.attempt + ATTEMPT_TIMEOUT)
    }

    /// Returns when the last attempt ends. That begins at the deadline, since Linux repeats a SYN only after a
    /// second, and so an earlier one can miss the end of an outage.
    fn last_moment(&self) -> Instant {
        self.deadline + ATTEMPT_TIMEOUT.min(self.timeout / 3)
    }

    /// Returns how soon the socket should be polled again.
    pub fn pause(&self, now: Instant) -> Duration {
        ((now - self.since) / 4).clamp(Duration::from_millis(1), LONGEST_PAUSE)
    }

    /// Records a failed attempt, which the peer's host may have `accepted` first. Returns an error if no
    /// further attempt should be made.
    pub fn record_failure(
        &mut self,
        error: io::Error,
        accepted: bool,
        now: Instant,
    ) -> io::Result<()> {
        if accepted {
            self.deadline = now + self.timeout;
            // A connection that lasted this long was waiting for a slow peer, and is no rejection.
            if now > self.attempt + ATTEMPT_TIMEOUT / 2 {
                (self.failures, self.rejections) = (0, 0);
            }
        }
        self.rejections += match error.kind() {
            ErrorKind::ConnectionRefused => self.refusal_weight,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => 1,
            _ => 0,
        };
        if self.rejections >= MAX_REJECTIONS {
            return Err(error);
        }
        if now >= self.last_moment() {
            let timeout = self.timeout;
            let text = format!("{error}, for {timeout:.1?} (a third of GENEVER_TIMEOUT)");
            if is_shortage(&error) {
                let advice =
                    "this process is short of descriptors, ports or memory (see ulimit -n)";
                return Err(io::Error::new(ErrorKind::OutOfMemory, format!("{text}: {advice}")));
            }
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

    const TIMEOUT: Duration = Duration::from_secs(40);

    /// How long the attempts last if every attempt fails alike after `each`, up to an hour.
    fn time_to_give_up(kind: ErrorKind, accepted: bool, each: Duration) -> Option<Duration> {
        let start = Instant::now();
        let mut backoff = Backoff::new(start, TIMEOUT);
        while backoff.attempt - start < Duration::from_secs(3600) {
            let now = backoff.attempt + each;
            if backoff.record_failure(kind.into(), accepted, now).is_err() {
                return Some(now - start);
            }
        }
        None
    }

    #[test]
    fn a_dead_process_is_given_up_within_seconds() {
        let refused = time_to_give_up(ErrorKind::ConnectionRefused, false, Duration::ZERO).unwrap();
        let hung_up = time_to_give_up(ErrorKind::UnexpectedEof, true, Duration::ZERO).unwrap();
        assert!(refused.as_millis() < 200 && hung_up.as_secs() < 3, "{refused:?}, {hung_up:?}");
    }

    #[test]
    fn a_host_out_of_reach_has_the_whole_timeout() {
        let lasted = time_to_give_up(ErrorKind::HostUnreachable, false, Duration::ZERO).unwrap();
        let whole = TIMEOUT + ATTEMPT_TIMEOUT;
        assert!((whole..=whole + LONGEST_PAUSE).contains(&lasted), "{lasted:?}");
    }

    /// An attempt that begins in an outage gets no answer.
    #[test]
    fn an_attempt_begins_after_any_outage_within_the_timeout() {
        for timeout in [1, 3, 40].map(Duration::from_secs) {
            let mut now = Instant::now();
            let (mut backoff, outage_end) = (Backoff::new(now, timeout), now + timeout);
            while backoff.attempt < outage_end {
                now += Duration::from_millis(10);
                if backoff.is_overdue(now) {
                    backoff.record_failure(ErrorKind::TimedOut.into(), false, now).unwrap();
                }
            }
            assert!(!backoff.is_overdue(backoff.attempt + LONGEST_PAUSE));
        }
    }

    #[test]
    fn a_process_that_was_stopped_tries_again() {
        let start = Instant::now();
        let (mut backoff, later) = (Backoff::new(start, TIMEOUT), start + 2 * TIMEOUT);
        backoff.skip_suspension(later);
        assert!(backoff.record_failure(ErrorKind::TimedOut.into(), false, later).is_ok());
    }

    #[test]
    fn a_slow_peer_is_never_given_up() {
        assert_eq!(time_to_give_up(ErrorKind::ConnectionReset, true, Duration::from_secs(5)), None);
    }
}

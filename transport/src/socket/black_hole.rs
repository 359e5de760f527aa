//! Recognising a path that connects but carries no data, so that a socket does not reconnect for ever.
//!
//! Where a switch has a lower MTU than the hosts, greetings and keep-alives pass, and full packets vanish. The
//! connection times out, the next one opens at once, and it times out on the same bytes.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::tcp_info::TcpInfo;

/// Every network carries packets with this much payload.
const SHORT_BYTES: u64 = 536;
/// A connection that has delivered no more has delivered little but its greeting and its resume token.
const GREETING_BYTES: u64 = 2048;

/// The error of a socket whose path drops long packets.
#[derive(Debug, thiserror::Error)]
#[error(
    "it connects but carries no data: short packets arrive, and those of up to {mtu} bytes do not. \
     Check that the MTU of both hosts fits every switch between them"
)]
pub(crate) struct BlackHole {
    mtu: u32,
}

impl BlackHole {
    /// Returns true if `error` is a [`BlackHole`].
    pub fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

/// Follows how the connections of one socket end.
#[derive(Debug, Default)]
pub(super) struct BlackHoleDetector {
    opened: Option<Instant>,
    /// Whether a connection has timed out on long packets, and none has carried data since.
    is_suspect: bool,
    found: Option<BlackHole>,
}

impl BlackHoleDetector {
    pub fn record_opening(&mut self, now: Instant) {
        self.opened = Some(now);
    }

    /// Records the end of the connection that was opened last. `timeout` is `GENEVER_TIMEOUT`, of which a
    /// connection takes half to time out.
    pub fn record_end(&mut self, cause: ErrorKind, info: TcpInfo, timeout: Duration, now: Instant) {
        let Some(opened) = self.opened.take() else { return };
        let is_stuck = cause == ErrorKind::TimedOut && info.in_flight > SHORT_BYTES;
        let has_carried_data = info.acknowledged > GREETING_BYTES;
        // A connection that has lasted longer was idle at first, and has met a second outage.
        let was_stuck_at_once = now - opened < timeout * 3 / 4 + Duration::from_secs(2);
        if self.is_suspect && is_stuck && !has_carried_data && was_stuck_at_once {
            self.found = Some(BlackHole { mtu: info.mtu });
        }
        self.is_suspect = is_stuck || self.is_suspect && !has_carried_data;
    }

    /// Returns the error once, if the path has turned out to be a black hole.
    pub fn check(&mut self) -> io::Result<()> {
        self.found.take().map_or(Ok(()), |found| Err(io::Error::other(found)))
    }
}

#[cfg(test)]
mod tests {
    use ErrorKind::{ConnectionReset, TimedOut};

    use super::*;

    /// Each connection has its cause, its acknowledged bytes, its bytes in flight, and the seconds it lasted.
    fn is_found(connections: &[(ErrorKind, u64, u64, u64)]) -> bool {
        let (mut detector, mut now) = (BlackHoleDetector::default(), Instant::now());
        for &(cause, acknowledged, in_flight, seconds) in connections {
            detector.record_opening(now);
            now += Duration::from_secs(seconds);
            let info = TcpInfo { acknowledged, in_flight, ..TcpInfo::default() };
            detector.record_end(cause, info, Duration::from_secs(120), now);
        }
        detector.check().is_err_and(|error| BlackHole::is_cause_of(&error))
    }

    const STUCK: (ErrorKind, u64, u64, u64) = (TimedOut, 154, 90_000, 54);

    #[test]
    fn the_second_timeout_on_the_same_bytes_is_the_last() {
        assert!(!is_found(&[STUCK]));
        assert!(is_found(&[STUCK, STUCK]));
        assert!(is_found(&[(TimedOut, 1 << 40, 90_000, 9999), STUCK]));
        assert!(is_found(&[STUCK, (ConnectionReset, 154, 90_000, 54), STUCK]));
    }

    #[test]
    fn outages_and_late_receivers_are_no_black_holes() {
        assert!(!is_found(&[STUCK, (TimedOut, 500_000, 90_000, 54)]));
        assert!(!is_found(&[STUCK, (TimedOut, 154, 90_000, 600)]));
        assert!(!is_found(&[STUCK, (ConnectionReset, 500_000, 0, 54), STUCK]));
        assert!(!is_found(&[(TimedOut, 154, 40, 54); 5]));
        assert!(!is_found(&[(TimedOut, 3 << 20, 0, 54); 5]));
    }
}

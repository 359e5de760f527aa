//! Trying again to address a peer.
//!
//! On RoCE, Linux looks up the peer's MAC address and gives up after a second. When thousands of
//! ranks start at once, some answers take longer.

use std::time::{Duration, Instant};

use genever_verbs as verbs;
use rustix::io::Errno;

use crate::Nic;

/// How soon a step is tried again while its port is down.
const OUTAGE_PAUSE: Duration = Duration::from_millis(100);

/// The `NCCL_IB_MQP_RETRY_*` variables.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryPolicy {
    /// How often a step is tried again.
    pub count: u32,
    /// Retry number n follows a pause of n times this.
    pub pause: Duration,
    /// Whether errors other than a timeout are retried too.
    pub any_error: bool,
}

/// The retries of one step.
pub(crate) struct Retries {
    policy: RetryPolicy,
    used: u32,
    /// No retry starts after this. `None` leaves it to the count.
    deadline: Option<Instant>,
}

impl Retries {
    pub fn new(policy: RetryPolicy, deadline: Option<Instant>) -> Self {
        Self { policy, used: 0, deadline }
    }

    /// Starts the count afresh for another step. The deadline stays.
    pub fn reset(&mut self) {
        self.used = 0;
    }

    /// Returns when to try again after `error` on the path `name` from `port`, or `None` to give up. While the
    /// port is down, any error is retried until the deadline, and no try counts.
    pub fn after_on(&mut self, port: &Nic, name: &str, error: &verbs::Error) -> Option<Instant> {
        let due = Instant::now() + OUTAGE_PAUSE;
        if self.deadline.is_some_and(|deadline| due <= deadline) && port.is_in_outage(Duration::MAX)
        {
            return Some(due);
        }
        self.after(name, error)
    }

    fn after(&mut self, name: &str, error: &verbs::Error) -> Option<Instant> {
        let RetryPolicy { count, pause, any_error } = self.policy;
        let timed_out = error.errno() == Some(Errno::TIMEDOUT.raw_os_error());
        if self.used == count || !(timed_out || any_error) {
            return None;
        }
        self.used += 1;
        let pause = pause.saturating_mul(self.used);
        let due = Instant::now().checked_add(pause)?;
        if self.deadline.is_some_and(|deadline| due > deadline) {
            return None;
        }
        tracing::info!("{name}: {error}; retry {} of {count} follows in {pause:?}", self.used);
        Some(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::settings;

    /// Returns the pauses in minutes, rounded up, for a step that always fails with `errno`.
    fn pauses(assignments: &str, errno: Errno, limit: Option<Duration>) -> Vec<u128> {
        let errno = verbs::Errno(errno.raw_os_error());
        let error = verbs::Error::Call { call: "ibv_modify_qp", errno };
        let start = Instant::now();
        let policy = settings(assignments).unwrap().retry;
        let mut retries = Retries::new(policy, limit.map(|limit| start + limit));
        let next = || Some(retries.after("path", &error)?.duration_since(Instant::now()));
        std::iter::from_fn(next).map(|pause| pause.as_millis().div_ceil(60_000)).collect()
    }

    /// The figures are those of `wrap_ibv_modify_qp` in NCCL's `misc/ibvwrap.cc`.
    #[test]
    fn timeouts_are_retried_on_nccls_schedule() {
        assert_eq!(settings("").unwrap().retry.pause, Duration::from_millis(100));
        assert_eq!(pauses("", Errno::TIMEDOUT, None).len(), 34);
        assert_eq!(pauses("", Errno::INVAL, None), []);
        let tuned =
            "NCCL_IB_MQP_RETRY_CNT=3 NCCL_IB_MQP_RETRY_SLEEP_MSEC=60000 NCCL_IB_MQP_RETRY_ALL=1";
        assert_eq!(pauses(tuned, Errno::INVAL, None), [1, 2, 3]);
        assert_eq!(pauses(tuned, Errno::INVAL, Some(Duration::from_secs(150))), [1, 2]);
    }
}

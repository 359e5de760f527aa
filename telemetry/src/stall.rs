//! Deciding that something has stalled. The time comes from the caller.

use std::ops::Range;
use std::time::{Duration, Instant};

/// How long work may stand still before it is reported.
pub const STALL_THRESHOLD: Duration = Duration::from_secs(10);

/// Why a source is being checked for incomplete work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    Periodic,
    Abort,
    Close,
}

/// Follows the progress of one queue, connection or engine.
#[derive(Clone, Copy, Debug, Default)]
pub struct StallDetector {
    /// The position at which work is waiting, and when it was first seen waiting there.
    waiting_since: Option<(u64, Instant)>,
    stalled: bool,
    /// Whether an abort or a close has already reported the work at this position.
    is_end_reported: bool,
    stalls: u32,
}

impl StallDetector {
    /// Records an observation, and returns the words to report it with if it must be reported.
    ///
    /// `waiting_at` is the position reached if work is waiting, and otherwise `None`. `times` runs
    /// from when that position was read until now.
    pub fn observe(
        &mut self,
        waiting_at: Option<u64>,
        times: Range<Instant>,
        trigger: Trigger,
    ) -> Option<String> {
        if waiting_at != self.waiting_since.map(|(position, _)| position) {
            let waiting_since = waiting_at.map(|position| (position, times.end));
            *self = Self { waiting_since, stalls: self.stalls, ..Self::default() };
        }
        let waited = times.start.saturating_duration_since(self.waiting_since?.1);
        match trigger {
            Trigger::Periodic if waited >= STALL_THRESHOLD && !self.stalled => {
                (self.stalled, self.stalls) = (true, self.stalls + 1);
                Some(format!("stalled for {} s", waited.as_secs()))
            }
            Trigger::Periodic => None,
            _ if std::mem::replace(&mut self.is_end_reported, true) => None,
            Trigger::Abort => Some("aborted with work incomplete".to_owned()),
            Trigger::Close => Some("closed with work incomplete".to_owned()),
        }
    }

    /// Returns the number of stalls so far, and 1 if it is stalled now or else 0.
    pub fn stalls(&self) -> (u64, u64) {
        (self.stalls.into(), self.stalled.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a report is made, when the position is looked at once a second.
    fn reports(position: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
        let (start, mut detector) = (Instant::now(), StallDetector::default());
        let time = |second| start + Duration::from_secs(second);
        (0..100)
            .filter(|&at| {
                detector.observe(position(at), time(at)..time(at), Trigger::Periodic).is_some()
            })
            .collect()
    }

    #[test]
    fn a_stall_is_reported_once_and_again_only_after_progress() {
        assert_eq!(reports(|_| Some(7)), [10]);
        assert_eq!(reports(|second| Some(second / 40)), [10, 50, 90]);
    }

    #[test]
    fn idleness_and_slow_progress_are_no_stall() {
        assert!(reports(|_| None).is_empty());
        assert!(reports(|second| Some(second / 10)).is_empty());
        assert_eq!(reports(|second| (second >= 60).then_some(0)), [70]);
    }

    #[test]
    fn old_news_neither_starts_a_stall_early_nor_confirms_one() {
        let (start, mut detector) = (Instant::now(), StallDetector::default());
        let time = |second| start + Duration::from_secs(second);
        let mut reports = |known, now| {
            detector.observe(Some(1), time(known)..time(now), Trigger::Periodic).is_some()
        };
        assert!(!reports(0, 60) && !reports(61, 61) && !reports(61, 99));
        assert!(reports(70, 99));
    }

    #[test]
    fn an_abort_repeats_a_report_and_the_close_after_it_does_not() {
        let (start, mut detector) = (Instant::now(), StallDetector::default());
        detector.observe(Some(1), start..start, Trigger::Periodic);
        let later = start + STALL_THRESHOLD;
        let mut report = |trigger| detector.observe(Some(1), later..later, trigger);
        assert_eq!(report(Trigger::Periodic).unwrap(), "stalled for 10 s");
        assert_eq!(report(Trigger::Abort).unwrap(), "aborted with work incomplete");
        assert_eq!(report(Trigger::Close), None);
    }
}

//! Deciding that something has stalled. The time comes from the caller.

use std::ops::Range;
use std::time::{Duration, Instant};

/// How long work may stand still before it is reported.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Why work is being looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Routine,
    Abort,
    Close,
}

/// Follows the progress of one queue, connection or engine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Where it stood when work was first seen waiting there, and when that was.
    standing: Option<(u64, Instant)>,
    stalled: bool,
    /// Whether an abort or a close has reported it where it stands.
    ended: bool,
    stalls: u32,
}

impl Progress {
    /// Takes how far it has come if work waits, and else `None`. `times` runs from when that was last
    /// known to be true until now. Returns what to call it if it is to be reported.
    pub fn observe(
        &mut self,
        waiting_at: Option<u64>,
        times: Range<Instant>,
        occasion: Occasion,
    ) -> Option<String> {
        if waiting_at != self.standing.map(|(position, _)| position) {
            let standing = waiting_at.map(|position| (position, times.end));
            *self = Self { standing, stalls: self.stalls, ..Self::default() };
        }
        let waited = times.start.saturating_duration_since(self.standing?.1);
        match occasion {
            Occasion::Routine if waited >= PATIENCE && !self.stalled => {
                (self.stalled, self.stalls) = (true, self.stalls + 1);
                Some(format!("stalled for {} s", waited.as_secs()))
            }
            Occasion::Routine => None,
            _ if std::mem::replace(&mut self.ended, true) => None,
            Occasion::Abort => Some("aborted with work incomplete".to_owned()),
            Occasion::Close => Some("closed with work incomplete".to_owned()),
        }
    }

    /// How many stalls it has had, and 1 if it is in one.
    pub fn stalls(&self) -> (u64, u64) {
        (self.stalls.into(), self.stalled.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a report is made, when the position is looked at once a second.
    fn reports(position: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
        let (start, mut progress) = (Instant::now(), Progress::default());
        let time = |second| start + Duration::from_secs(second);
        (0..100)
            .filter(|&at| {
                progress.observe(position(at), time(at)..time(at), Occasion::Routine).is_some()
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
        let (start, mut progress) = (Instant::now(), Progress::default());
        let time = |second| start + Duration::from_secs(second);
        let mut reports = |known, now| {
            progress.observe(Some(1), time(known)..time(now), Occasion::Routine).is_some()
        };
        assert!(!reports(0, 60) && !reports(61, 61) && !reports(61, 99));
        assert!(reports(70, 99));
    }

    #[test]
    fn an_abort_repeats_a_report_and_the_close_after_it_does_not() {
        let (start, mut progress) = (Instant::now(), Progress::default());
        progress.observe(Some(1), start..start, Occasion::Routine);
        let later = start + PATIENCE;
        let mut report = |occasion| progress.observe(Some(1), later..later, occasion);
        assert_eq!(report(Occasion::Routine).unwrap(), "stalled for 10 s");
        assert_eq!(report(Occasion::Abort).unwrap(), "aborted with work incomplete");
        assert_eq!(report(Occasion::Close), None);
    }
}

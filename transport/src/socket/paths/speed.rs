//! Measuring the speeds of a peer's paths, and dealing its connections out by them.
//!
//! The connections of one transfer carry equal shares, so the slowest path sets the pace, and the others idle.
//! Their rates therefore say nothing. A path's speed is its bytes divided by the time in which it had packets in
//! flight, and that time is found by sampling.

use std::time::{Duration, Instant};

use super::MAX_PATHS;

/// The time between the samples of a measurement.
pub(super) const SAMPLE_PERIOD: Duration = Duration::from_millis(4);
/// A measurement ends when one path has been busy in this many samples.
const BUSY_SAMPLES: u32 = 32;
/// It is given up after this many, since the network is then not what limits the job.
const MAX_SAMPLES: u32 = 3 * BUSY_SAMPLES;
/// A path that delivers nothing counts as busy for only this many samples in a row. One lost packet can stop
/// it for 200 ms, which does not make it slow.
const MAX_STALLED_SAMPLES: u32 = 8;
/// A path that has carried less, and was not busy either, has not been measured.
const MIN_BYTES: u64 = 32 << 10;
/// The pause between measurements that change nothing.
const REST: Duration = Duration::from_millis(500);
/// A path with this part of the best one's speed counts as its equal. Equal shares still gain then.
const EQUAL: f64 = 0.6;
/// Below this part, one measurement is proof enough.
const FAR_SLOWER: f64 = 0.125;
/// Otherwise this many in a row must agree. On a host that is short of cores, single ones are off fivefold.
const MEASUREMENTS: u32 = 4;
/// A path that has lost its connections gets them back for a measurement after this long, and then ever more
/// seldom. Each time costs the job about a sixth of a second.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LAST_RETRY: Duration = Duration::from_secs(320);

/// What one path has done since the last sample.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sample {
    pub bytes: u64,
    /// Whether it has packets in flight now, or data is awaited on it.
    pub is_busy: bool,
}

impl Sample {
    /// Returns true if the path carries more than short messages.
    pub fn is_worth_measuring(&self) -> bool {
        self.is_busy || self.bytes >= MIN_BYTES
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Meter {
    bytes: u64,
    busy: u32,
    stalled: u32,
}

impl Meter {
    fn add(&mut self, Sample { bytes, is_busy }: Sample) {
        self.bytes += bytes;
        self.stalled = if bytes == 0 { self.stalled + u32::from(is_busy) } else { 0 };
        self.busy += u32::from(is_busy && self.stalled <= MAX_STALLED_SAMPLES);
    }

    fn speed(&self) -> Option<f64> {
        let is_measured = self.bytes >= MIN_BYTES || self.busy >= BUSY_SAMPLES;
        is_measured.then(|| self.bytes as f64 / f64::from(self.busy.max(1)))
    }
}

#[derive(Clone, Copy, Debug)]
struct Estimate {
    /// Its part of the best path's speed, as last measured.
    measured: f64,
    /// The same for dealing. It is 1 while the path is tried again.
    weight: f64,
    /// How many measurements in a row have disagreed with `weight`.
    doubts: u32,
    retry_at: Option<Instant>,
    retry_after: Duration,
}

impl Estimate {
    const UNKNOWN: Self =
        Self { measured: 1.0, weight: 1.0, doubts: 0, retry_at: None, retry_after: FIRST_RETRY };

    fn update(&mut self, part: f64, now: Instant) {
        let part = if part >= EQUAL { 1.0 } else { part };
        let differs = part.max(self.weight) > 1.5 * part.min(self.weight);
        self.doubts =
            if differs && part >= FAR_SLOWER { (self.doubts + 1) % MEASUREMENTS } else { 0 };
        if self.doubts > 0 {
            return;
        }
        if part == 1.0 {
            *self = Self::UNKNOWN;
        } else if differs {
            (self.measured, self.weight) = (part, part);
        }
        self.retry_at = (self.weight < 1.0).then(|| now + self.retry_after);
    }
}

/// The speeds of one peer's paths.
#[derive(Debug)]
pub(super) struct Speeds {
    estimates: [Estimate; MAX_PATHS],
    /// The measurement that is under way, with its number of samples.
    measurement: Option<([Meter; MAX_PATHS], u32)>,
    rests_until: Instant,
}

impl Speeds {
    pub fn new(now: Instant) -> Self {
        Self { estimates: [Estimate::UNKNOWN; _], measurement: None, rests_until: now }
    }

    /// Returns the path's part of the best one's speed, if it is known to be slower.
    pub fn slowness(&self, path: usize) -> Option<f64> {
        Some(self.estimates[path].measured).filter(|&part| part < 1.0)
    }

    pub fn forget(&mut self, path: usize) {
        (self.estimates[path], self.measurement) = (Estimate::UNKNOWN, None);
    }

    pub fn is_measuring(&self) -> bool {
        self.measurement.is_some()
    }

    /// Starts a measurement, unless one is under way or has only just ended.
    pub fn measure(&mut self, now: Instant) {
        if now >= self.rests_until {
            self.measurement.get_or_insert_default();
        }
    }

    /// Takes a sample of each path. Returns true if the connections may have to be dealt anew.
    pub fn record(&mut self, samples: [Sample; MAX_PATHS], now: Instant) -> bool {
        let Some((meters, count)) = &mut self.measurement else { return self.retry(now) };
        meters.iter_mut().zip(samples).for_each(|(meter, sample)| meter.add(sample));
        *count += 1;
        let speeds = meters.map(|meter| meter.speed());
        let is_whole = meters.iter().any(|meter| meter.busy >= BUSY_SAMPLES)
            && speeds.iter().flatten().count() > 1;
        if is_whole {
            let best = speeds.iter().flatten().copied().fold(1.0, f64::max);
            for (estimate, speed) in self.estimates.iter_mut().zip(speeds) {
                speed.into_iter().for_each(|speed| estimate.update(speed / best, now));
            }
        }
        // A path that is always busy may take longer, until the others have had their turn.
        let is_futile =
            meters.iter().all(|meter| meter.busy < BUSY_SAMPLES) || *count >= 8 * MAX_SAMPLES;
        if is_whole || *count >= MAX_SAMPLES && is_futile {
            if !is_whole {
                self.estimates.iter_mut().for_each(|estimate| estimate.doubts = 0);
            }
            let is_doubted = self.estimates.iter().any(|it| it.doubts > 0);
            (self.measurement, self.rests_until) = (is_doubted.then(Default::default), now + REST);
        }
        is_whole
    }

    fn retry(&mut self, now: Instant) -> bool {
        let mut is_due = false;
        for estimate in &mut self.estimates {
            if estimate.retry_at.take_if(|due| now >= *due).is_some() {
                (estimate.weight, is_due) = (1.0, true);
                estimate.retry_after = LAST_RETRY.min(2 * estimate.retry_after);
            }
        }
        is_due
    }

    /// Returns the path of a transfer's connection number `lane`, out of `paths`. Each connection in turn takes
    /// the path that would finish it first. So however many a transfer uses, it is never slower than on the best
    /// path alone.
    pub fn deal(&self, paths: &[usize], lane: usize) -> Option<usize> {
        let (mut loads, mut last) = ([0.0; MAX_PATHS], None);
        for _ in 0..=lane {
            let time = |path: usize| (loads[path] + 1.0) / self.estimates[path].weight;
            let path = paths.iter().copied().min_by(|&a, &b| time(a).total_cmp(&time(b)))?;
            loads[path] += 1.0;
            last = Some(path);
        }
        last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two paths that carry one transfer after another, each over four connections.
    struct Job {
        speeds: Speeds,
        now: Instant,
        left: [u64; 2],
    }

    impl Job {
        fn new() -> Self {
            let now = Instant::now();
            Self { speeds: Speeds::new(now), now, left: [0; 2] }
        }

        fn lanes(&self) -> [usize; 4] {
            std::array::from_fn(|lane| self.speeds.deal(&[0, 1], lane).unwrap())
        }

        /// Runs for `seconds`, with paths that carry `rates` kB between two samples. Returns the mean of both.
        fn run(&mut self, rates: [u64; 2], seconds: u32) -> u64 {
            let (mut total, count) = (0, 250 * seconds);
            for _ in 0..count {
                if self.left == [0; 2] {
                    self.lanes().into_iter().for_each(|path| self.left[path] += 3000);
                }
                let mut samples = [Sample::default(); MAX_PATHS];
                for ((sample, left), rate) in samples.iter_mut().zip(&mut self.left).zip(rates) {
                    let moved = rate.min(*left);
                    *sample = Sample { bytes: 1000 * moved, is_busy: *left > 0 };
                    (*left, total) = (*left - moved, total + moved);
                }
                self.now += SAMPLE_PERIOD;
                let before = self.lanes();
                if before.contains(&0) && before.contains(&1) {
                    self.speeds.measure(self.now);
                }
                self.speeds.record(samples, self.now);
                if self.lanes() != before {
                    self.left = [0; 2];
                }
            }
            total / u64::from(count)
        }
    }

    #[test]
    fn connections_are_dealt_by_speed_and_no_path_slows_the_job() {
        for (rates, lanes, least) in [
            ([500, 500], [0, 1, 0, 1], 1000),
            ([500, 400], [0, 1, 0, 1], 800),
            ([500, 200], [0, 0, 1, 0], 650),
            ([500, 10], [0; 4], 490),
            ([10, 500], [1; 4], 490),
        ] {
            let mut job = Job::new();
            let rate = job.run(rates, 60);
            assert!(rate >= least && job.lanes() == lanes, "{rates:?}: {rate}, {:?}", job.lanes());
        }
    }

    #[test]
    fn a_slow_path_gets_its_share_back_when_it_is_fast_again() {
        let mut job = Job::new();
        job.run([500, 10], 2);
        assert_eq!(job.speeds.slowness(1).map(|part| (100.0 * part).round()), Some(2.0));
        job.run([500, 500], 10);
        assert_eq!((job.lanes(), job.speeds.slowness(1)), ([0, 1, 0, 1], None));
    }

    #[test]
    fn a_path_that_stands_still_for_a_moment_is_not_slow() {
        let mut job = Job::new();
        for _ in 0..5 {
            job.run([500, 0], 1);
            job.run([500, 500], 1);
            assert_eq!(job.speeds.slowness(1), None);
        }
    }
}

//! What share of the long transfers to a peer each lane carries, by the lanes' measured speeds. A lane is a path of
//! the queues, or a port of a merged NIC.
//!
//! A lane's speed is its bytes divided by the time in which it was busy, so the shares settle where all lanes are busy
//! equally long. For the queues, a window is cut into periods, and each lane has one stripe of every period. Transfers to
//! the same bytes therefore take the same lane, and keep their order.

use std::time::{Duration, Instant};

use genever_rdma::MAX_MEMBERS;

/// A stripe is a whole number of units, so it never ends within a word.
const UNIT: u64 = 4 << 10;
const UNITS: u32 = 128;
/// A measurement ends when a lane has been busy for this long.
const MEASUREMENT: Duration = Duration::from_millis(20);
/// Changing the stripes costs a round trip, so it must promise to save this part of the time.
const LEAST_GAIN: f64 = 0.04;
/// A lane that is too slow for one unit gets one again after this long, to be measured.
const RETRY: Duration = Duration::from_secs(10);
/// A lane below this part of the best one's stripe counts as slow.
const SLOW: f64 = 0.6;

pub(crate) type ByLane<T> = [T; MAX_MEMBERS];

#[derive(Debug, Default)]
pub(crate) struct Shares {
    /// The units of each period.
    units: ByLane<u32>,
    /// The lanes that worked when those were dealt, and when that was.
    working: ByLane<bool>,
    dealt: Option<Instant>,
    bytes: ByLane<u64>,
    busy: ByLane<Duration>,
    /// Better units, which apply once nothing is in flight.
    proposal: Option<ByLane<u32>>,
}

/// Divides a period's units in proportion to `speeds`. What rounding leaves goes to the fastest lane.
fn divide(speeds: ByLane<f64>) -> ByLane<u32> {
    let sum: f64 = speeds.iter().sum();
    let mut units = speeds.map(|speed| (f64::from(UNITS) * speed / sum) as u32);
    let fastest = (0..MAX_MEMBERS).rev().max_by(|&a, &b| speeds[a].total_cmp(&speeds[b]));
    units[fastest.unwrap_or(0)] += UNITS - units.iter().sum::<u32>();
    units
}

impl Shares {
    /// Returns the lane of the byte at `offset`, and how many bytes from there on are that lane's.
    pub fn locate(&self, offset: u64) -> (usize, u64) {
        let (within, mut end) = (offset % (UNIT * u64::from(UNITS)), 0);
        for (lane, &units) in self.units.iter().enumerate() {
            end += UNIT * u64::from(units);
            if within < end {
                return (lane, if units == UNITS { u64::MAX } else { end - within });
            }
        }
        (0, u64::MAX)
    }

    /// Records that a lane was busy for `time`, and has completed `bytes`.
    pub fn record(&mut self, lane: usize, time: Duration, bytes: u64) {
        self.busy[lane] += time;
        self.bytes[lane] += bytes;
    }

    /// Returns true if the stripes should change. Nothing more may then start until they have been [dealt](Self::deal).
    pub fn is_stale(&mut self, working: ByLane<bool>, now: Instant) -> bool {
        if self.proposal.is_none() && self.busy.iter().any(|&busy| busy >= MEASUREMENT) {
            self.proposal = self.propose(now);
        }
        self.proposal.is_some() || working != self.working
    }

    fn propose(&mut self, now: Instant) -> Option<ByLane<u32>> {
        // A busy lane that has completed nothing yet has no speed.
        if self.busy.iter().zip(self.bytes).any(|(busy, bytes)| !busy.is_zero() && bytes == 0) {
            return None;
        }
        let (busy, bytes) = (std::mem::take(&mut self.busy), std::mem::take(&mut self.bytes));
        // Transfers that miss a lane's stripes say nothing of it.
        if self.units.iter().zip(bytes).any(|(&units, bytes)| units > 0 && bytes == 0) {
            return None;
        }
        let speeds: ByLane<f64> =
            std::array::from_fn(|lane| bytes[lane] as f64 / busy[lane].as_secs_f64().max(1e-9));
        let time = |units: ByLane<u32>| {
            let times = units.iter().zip(speeds).filter(|&(&units, _)| units > 0);
            times.map(|(&units, speed)| f64::from(units) / speed).fold(0.0, f64::max)
        };
        let ideal = divide(speeds);
        if time(ideal) < (1.0 - LEAST_GAIN) * time(self.units) {
            return Some(self.step_toward(ideal));
        }
        let idle = (0..MAX_MEMBERS).find(|&lane| self.working[lane] && self.units[lane] == 0);
        let idle = idle.filter(|_| self.dealt.is_some_and(|dealt| now >= dealt + RETRY))?;
        let mut units = self.units;
        *units.iter_mut().max()? -= 1;
        units[idle] = 1;
        Some(units)
    }

    /// A small share at most doubles in one step. Buffers on the way can make a slow lane look fast while it has little
    /// to carry, and too large a share would hold everything up.
    fn step_toward(&self, ideal: ByLane<u32>) -> ByLane<u32> {
        let mut units: ByLane<u32> =
            std::array::from_fn(|lane| ideal[lane].min(2 * self.units[lane]));
        let largest =
            (0..MAX_MEMBERS).max_by_key(|&lane| (self.units[lane], ideal[lane])).unwrap_or(0);
        units[largest] += UNITS - units.iter().sum::<u32>();
        units
    }

    /// Changes the stripes, while nothing is in flight. Lanes start with equal ones. If none works, the first takes all.
    pub fn deal(&mut self, working: ByLane<bool>, now: Instant) {
        let proposal = self.proposal.filter(|_| working == self.working);
        let units = proposal.unwrap_or_else(|| divide(working.map(f64::from)));
        *self = Self { units, working, dealt: Some(now), ..Self::default() };
    }

    /// Returns the lanes' weights, if any lane is slow.
    pub fn weights(&self) -> Option<ByLane<u32>> {
        (0..MAX_MEMBERS).find_map(|lane| self.slowness(lane)).map(|_| self.units)
    }

    /// Returns a working lane's part of the best one's speed, if it is slow.
    pub fn slowness(&self, lane: usize) -> Option<f64> {
        let part = f64::from(self.units[lane]) / f64::from(*self.units.iter().max()?);
        (self.working[lane] && part < SLOW).then_some(part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A model of two lanes with these speeds in bytes a second. Returns the speed of transfers of 4 MiB, one at a
    /// time, in the last of `seconds`.
    fn speed_after(shares: &mut Shares, now: &mut Instant, speeds: [f64; 2], seconds: u64) -> f64 {
        const LENGTH: u64 = 4 << 20;
        let (end, working) =
            (*now + Duration::from_secs(seconds), std::array::from_fn(|lane| lane < 2));
        loop {
            if shares.is_stale(working, *now) {
                shares.deal(working, *now);
            }
            let (mut bytes, mut offset) = ([0; 2], 0);
            while offset < LENGTH {
                let (lane, length) = shares.locate(offset);
                let length = length.min(LENGTH - offset);
                (bytes[lane], offset) = (bytes[lane] + length, offset + length);
            }
            let times =
                [0, 1].map(|lane| Duration::from_secs_f64(bytes[lane] as f64 / speeds[lane]));
            (0..2).for_each(|lane| shares.record(lane, times[lane], bytes[lane]));
            *now += times[0].max(times[1]);
            if *now >= end {
                return LENGTH as f64 / times[0].max(times[1]).as_secs_f64();
            }
        }
    }

    #[test]
    fn lanes_add_their_speeds_and_a_slow_one_costs_nothing() {
        for speeds in [[1e9, 1e9], [1e9, 5e8], [2e7, 1e9], [1e9, 1e6]] {
            let speed = speed_after(&mut Shares::default(), &mut Instant::now(), speeds, 5);
            let (best, sum) = (speeds[0].max(speeds[1]), speeds[0] + speeds[1]);
            assert!(speed >= best.max(0.95 * sum) - 1e3, "{speed} on {speeds:?}");
        }
    }

    #[test]
    fn a_lane_that_was_left_idle_gets_its_share_back_when_it_is_fast() {
        let (mut shares, mut now) = (Shares::default(), Instant::now());
        speed_after(&mut shares, &mut now, [1e9, 1e6], 5);
        assert_eq!((shares.slowness(0), shares.slowness(1)), (None, Some(0.0)));
        assert!(speed_after(&mut shares, &mut now, [1e9, 1e9], 12) > 1.9e9);
        assert_eq!(shares.slowness(1), None);
    }

    #[test]
    fn one_flattering_measurement_only_doubles_a_slow_lane_s_share() {
        let (working, now) = (std::array::from_fn(|lane| lane < 2), Instant::now());
        let mut shares = Shares { working, ..Shares::default() };
        shares.units[..2].copy_from_slice(&[126, 2]);
        (0..2).for_each(|lane| shares.record(lane, MEASUREMENT, 1 << 20));
        assert!(shares.is_stale(working, now));
        shares.deal(working, now);
        assert_eq!(shares.units[..2], [124, 4]);
    }

    #[test]
    fn a_lane_that_does_not_work_gets_no_bytes() {
        let mut shares = Shares::default();
        shares.deal(std::array::from_fn(|lane| lane == 1 || lane == 3), Instant::now());
        assert_eq!(
            [0, 256 << 10, 513 << 10].map(|at| shares.locate(at)),
            [(1, 256 << 10), (3, 256 << 10), (1, 255 << 10)]
        );
        shares.deal([false; _], Instant::now());
        assert_eq!(shares.locate(300 << 10), (0, u64::MAX));
    }
}

//! Measuring a communicator against NCCL's, within about a second and once for each kind of job.
//!
//! The ranks agree through NCCL, which must stay in step whatever becomes of Genever's link. So a rank that fails
//! still makes NCCL's calls, and tells the others at the next exchange.

use std::time::{Duration, Instant};

use genever_kernels::Stream;
use genever_transport::{Buffer, Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Cache, DataPath, Entry, Gains, Placement, Sample, Table};
use crate::{Call, Collective, Communicator, Datatype};

/// The lengths of the longer buffer.
const SIZES: [usize; 7] = [1 << 10, 8 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, MAX_BYTES];
const MAX_BYTES: usize = 16 << 20;
/// Each checked call reads its input from so many elements further on, so that stale data is wrong.
const SHIFT: usize = 128;
const INPUT_COUNT: usize = MAX_BYTES / 4 + SHIFT * SIZES.len() * Collective::ALL.len();
/// A collective gets no further size that would take it beyond this many microseconds.
const BUDGET_US: f64 = 200_000.0;
/// Runs of the two sides alternate, and the medians count.
const RUNS: usize = 3;
/// About how many microseconds a run of short calls takes.
const RUN_US: f64 = 1000.0;
/// Beyond this many ranks all-to-all is left out, since NCCL would connect every pair for it.
const MAX_ALL_TO_ALL_RANKS: usize = 8;
/// A run of Genever's that takes this long has failed.
const PATIENCE: Duration = Duration::from_secs(10);

/// NCCL's communicator of the same ranks.
pub trait Reference {
    /// Returns true if this release of NCCL has the collective.
    fn has(&self, collective: Collective) -> bool;

    /// Runs `call` so many `times` on `stream`, and waits for that.
    ///
    /// # Safety
    /// The call's buffers must have the lengths that it implies, and no other user.
    unsafe fn run(&self, call: &Call, times: usize, stream: &Stream) -> Result<()>;

    /// Returns every rank's bytes, one after the other.
    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>>;

    /// Returns true if the other ranks are in a call that this one has not finished.
    fn is_out_of_step(&self) -> bool;

    /// Returns `mine` if every rank has succeeded in `step`, and otherwise fails on all.
    fn agree<T>(&self, step: &str, mine: Result<T>) -> Result<T> {
        let all = self.all_gather(&[mine.is_err().into()])?;
        let value = mine?;
        match all.iter().position(|&has_failed| has_failed != 0) {
            Some(rank) => Err(Error::Remote(format!("rank {rank} has failed in {step}"))),
            None => Ok(value),
        }
    }
}

/// What a job gains from, and how that is known.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// `None` if NCCL is as fast in everything.
    pub gains: Option<Gains>,
    /// How long the measurement took, unless it was remembered.
    pub measured_in: Option<Duration>,
}

/// Returns what rank 0's `cache` says of the job, after measuring if it says nothing. Every rank must call this,
/// and all get the same gains, or all fail.
pub fn calibrate_once(
    communicator: &mut Communicator,
    nccl: &impl Reference,
    placement: &Placement,
    cache: &Cache,
) -> Result<Verdict> {
    let group = communicator.group().clone();
    let route = nccl.agree("comparing links", DataPath::of(communicator))?;
    // Another communicator may store its calibration first. That one then counts, as it will in later runs.
    let recall = |new: Vec<Entry>| {
        let mine = (group.rank() == 0).then(|| {
            let mut table = cache.load();
            if table.fitting(placement, &route).next().is_none() && !new.is_empty() {
                table.entries.extend(new);
                cache.store(&table);
            }
            table.to_json()
        });
        let table = group.all_gather("sharing the calibration", mine).and_then(|all| {
            Table::from_json(all[0].as_deref().unwrap_or_default()).map_err(Error::Internal)
        });
        nccl.agree("sharing the calibration", table)
    };
    let (mut table, mut measured_in) = (recall(Vec::new())?, None);
    if table.fitting(placement, &route).next().is_none() {
        let start = Instant::now();
        let mut bench = nccl.agree("allocating buffers to measure on", Bench::new(communicator))?;
        let is_wanted = |&it: &Collective| {
            it != Collective::AllToAll || group.ranks() <= MAX_ALL_TO_ALL_RANKS && nccl.has(it)
        };
        let measure = |collective| {
            let samples = bench.sweep(nccl, collective)?;
            Ok(Entry { collective, placement: placement.clone(), route: route.clone(), samples })
        };
        let entries =
            Collective::ALL.into_iter().filter(is_wanted).map(measure).collect::<Result<_>>();
        if entries.is_err() && nccl.is_out_of_step() {
            // NCCL's kernel may never end, and dropping the stream would wait for it.
            std::mem::forget(bench);
        }
        table = recall(entries?)?;
        measured_in = Some(start.elapsed());
    }
    let gains = Gains::of(placement.ranks, table.fitting(placement, &route), true);
    Ok(Verdict { gains, measured_in })
}

/// What a rank tells the others after each size.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
struct Report {
    genever_us: f64,
    nccl_us: f64,
    has_failed: u8,
}

struct Bench<'a> {
    communicator: &'a mut Communicator,
    stream: Stream,
    input: Buffer,
    output: Buffer,
    /// The element at which the input of the latest calls starts.
    start: usize,
}

impl<'a> Bench<'a> {
    fn new(communicator: &'a mut Communicator) -> Result<Self> {
        let (space, rank) = (communicator.group().space(), communicator.group().rank());
        let context =
            space.context().ok_or_else(|| Error::Usage("a calibration needs a GPU".to_owned()))?;
        let (input, output) = (space.allocate(4 * INPUT_COUNT)?, space.allocate(MAX_BYTES)?);
        let values: Vec<_> = (0..INPUT_COUNT).map(|index| factor(index) * weight(rank)).collect();
        input.write(0, values.as_bytes())?;
        Ok(Self { stream: Stream::new(context)?, communicator, input, output, start: 0 })
    }

    fn sweep(&mut self, nccl: &impl Reference, collective: Collective) -> Result<Vec<Sample>> {
        let parts = collective.parts(self.communicator.group().ranks());
        let (mut samples, mut spent_us) = (Vec::<Sample>::new(), 0.0);
        for count in SIZES.map(|bytes| bytes / 4 / parts).into_iter().filter(|&count| count > 0) {
            let bytes = 4 * count * parts;
            // The calls take about as long as those of the last size, or up to four times as long.
            let last_us = samples.last().map_or(RUN_US / 8.0, |it| it.genever_us + it.nccl_us);
            let times = ((RUN_US / last_us) as usize).clamp(1, 32);
            let calls = (1 + RUNS * times) as f64;
            if spent_us + 4.0 * last_us * calls > BUDGET_US {
                break;
            }
            let (genever_us, nccl_us) = self.compare(nccl, collective, count, times)?;
            spent_us += (genever_us + nccl_us) * calls;
            samples.push(Sample { bytes, genever_us, nccl_us });
        }
        Ok(samples)
    }

    /// Checks a call of `count` floats, and returns the slowest rank's times for one of Genever's and one of NCCL's.
    fn compare(
        &mut self,
        nccl: &impl Reference,
        collective: Collective,
        count: usize,
        times: usize,
    ) -> Result<(f64, f64)> {
        self.start += SHIFT;
        let input = self.input.address() + 4 * self.start as u64;
        let checked = Call::new(collective, input, self.output.address(), count, Datatype::F32);
        // 16-bit floats are the dearer case, since their partial sums cross between hosts in 32 bits.
        let timed = Call { count: 2 * count, datatype: Datatype::BF16, ..checked };
        let mut outcome = self.run(&checked, 1).and_then(|()| self.check(&checked));
        // NCCL's first call may connect. Its own waits also bring the ranks together again after the check.
        // SAFETY: here and below, the buffers are long enough, and Genever's calls on them have ended.
        unsafe { nccl.run(&timed, 1, &self.stream)? };
        let (mut ours, mut theirs) = ([0.0; RUNS], [0.0; RUNS]);
        for (ours, theirs) in ours.iter_mut().zip(&mut theirs) {
            let start = Instant::now();
            outcome = outcome.and_then(|()| self.run(&timed, times));
            *ours = start.elapsed().as_secs_f64();
            let start = Instant::now();
            // SAFETY: see above.
            unsafe { nccl.run(&timed, times, &self.stream)? };
            *theirs = start.elapsed().as_secs_f64();
        }
        let [genever_us, nccl_us] = [ours, theirs].map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            1e6 * seconds[RUNS / 2] / times as f64
        });
        let mine = Report { genever_us, nccl_us, has_failed: outcome.is_err().into() };
        let all = nccl.all_gather(mine.as_bytes())?;
        outcome?;
        let all = <[Report]>::ref_from_bytes(&all).map_err(|it| Error::Internal(it.to_string()))?;
        if let Some(rank) = all.iter().position(|report| report.has_failed != 0) {
            return Err(Error::Remote(format!("a test of {collective} has failed on rank {rank}")));
        }
        Ok(all.iter().fold((0.0, 0.0), |(a, b), it| (it.genever_us.max(a), it.nccl_us.max(b))))
    }

    /// Runs Genever's calls, and waits for them. After a failure, their kernels end by themselves.
    fn run(&mut self, call: &Call, times: usize) -> Result<()> {
        let Self { communicator, stream, .. } = self;
        let (start, patience) =
            (Instant::now(), PATIENCE.min(communicator.group().settings().timeout));
        let mut run = || {
            // SAFETY: the buffers are long enough, and outlive the calls, since dropping the stream waits.
            (0..times).try_for_each(|_| unsafe { communicator.enqueue(call, stream.raw()) })?;
            while !stream.is_idle()? {
                communicator.check()?;
                if start.elapsed() > patience {
                    let collective = call.collective;
                    return Err(Error::Remote(format!(
                        "a test of {collective} did not end within {patience:?}"
                    )));
                }
                std::thread::yield_now();
            }
            communicator.check()
        };
        run().inspect_err(|_| self.communicator.monitor().abort())
    }

    /// Compares every element of the output with plain arithmetic.
    fn check(&self, call: &Call) -> Result<()> {
        let (rank, ranks) = (self.communicator.group().rank(), self.communicator.group().ranks());
        let mut output = vec![0f32; call.collective.multiples(ranks).1 * call.count];
        self.output.read(0, output.as_mut_bytes())?;
        match count_wrong(call, self.start, (rank, ranks), &output) {
            0 => Ok(()),
            wrong => Err(Error::Remote(format!(
                "a test of {} got {wrong} of {} elements wrong on rank {rank}",
                call.collective,
                output.len()
            ))),
        }
    }
}

/// The call's input starts at the element `start`.
fn count_wrong(call: &Call, start: usize, (rank, ranks): (usize, usize), output: &[f32]) -> usize {
    let start = start + if call.collective.multiples(ranks).0 > 1 { rank * call.count } else { 0 };
    let wrong_in = |(sender, part): (usize, &[f32])| {
        let weight =
            if call.collective.reduces() { (0..ranks).map(weight).sum() } else { weight(sender) };
        (start..).zip(part).filter(|&(index, &got)| got != factor(index) * weight).count()
    };
    output.chunks(call.count).enumerate().map(wrong_in).sum()
}

/// An input element is the product of this and its rank's [`weight`]. Sums are exact up to 16,000 ranks.
fn factor(index: usize) -> f32 {
    let mixed = (index as u32).wrapping_mul(0x9e37_79b9);
    (((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 27) + 1) as f32
}

fn weight(rank: usize) -> f32 {
    (rank % 61 + 1) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_finds_missing_terms_stale_data_and_misplaced_parts() {
        let input = |rank, start| (start..start + 1000).map(move |at| factor(at) * weight(rank));
        let wrong = |collective, output: Vec<f32>| {
            count_wrong(&Call::new(collective, 0, 0, 1000, Datatype::F32), SHIFT, (1, 2), &output)
        };
        let sum = |start| input(0, start).zip(input(1, start)).map(|(a, b)| a + b).collect();
        assert_eq!(wrong(Collective::AllReduce, sum(SHIFT)), 0);
        assert_eq!(wrong(Collective::AllReduce, input(1, SHIFT).collect()), 1000);
        assert!(wrong(Collective::AllReduce, sum(0)) > 900);
        assert_eq!(wrong(Collective::ReduceScatter, sum(SHIFT + 1000)), 0);
        assert!(wrong(Collective::ReduceScatter, sum(SHIFT)) > 900);
        let parts = |[a, b]: [usize; 2]| input(a, SHIFT).chain(input(b, SHIFT)).collect();
        assert_eq!([[0, 1], [1, 0]].map(|it| wrong(Collective::AllGather, parts(it))), [0, 2000]);
    }
}

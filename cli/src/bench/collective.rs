//! Timing and checking a collective.

use std::time::{Duration, Instant};

use anyhow::Result;
use genever_collectives::{Algorithm, Call, Collective, Communicator, Datatype};
use genever_kernels::Stream;
use genever_transport::{Buffer, Group};
use serde::Serialize;
use zerocopy::IntoBytes;

use super::nccl::Nccl;
use super::report::Tabular;
use super::{BUDGET, slowest_and_sum};

const WARM_UP: usize = 2;
const MAX_ITERATIONS: usize = 200;

/// What to measure.
#[derive(Clone, Copy)]
pub struct Work {
    pub collective: Collective,
    pub algorithm: Option<Algorithm>,
    pub registered: bool,
}

/// One size's result.
#[derive(Serialize)]
pub struct Row {
    bytes: usize,
    /// The slowest rank's time for one call.
    time_us: f64,
    busbw_gb_s: f64,
    /// The number of wrong elements, summed over all ranks.
    wrong: usize,
    /// The payload that one call's schedule sends from host to host, summed over all ranks.
    bytes_between_hosts: u64,
    /// How often the call ran, the warm-up included.
    calls: usize,
}

/// As in nccl-tests: each rank sends and receives this share of the vector.
fn bus_share(collective: Collective, ranks: usize) -> f64 {
    let others = (ranks - 1) as f64 / ranks as f64;
    match collective {
        Collective::AllReduce => 2.0 * others,
        Collective::Broadcast => 1.0,
        _ => others,
    }
}

impl Tabular for Row {
    const COLUMNS: &[(&str, &str)] = &[
        ("size", "(B)"),
        ("count", "(elements)"),
        ("time", "(us)"),
        ("algbw", "(GB/s)"),
        ("busbw", "(GB/s)"),
        ("#wrong", ""),
        ("inter-host", "(B)"),
    ];
    const FOR_HOSTS: usize = 1;

    fn cells(&self) -> Vec<String> {
        let Self { bytes, time_us, busbw_gb_s, wrong, bytes_between_hosts, .. } = *self;
        let sizes = [bytes, bytes / size_of::<f32>()].map(|it| it.to_string());
        let figures =
            [time_us, bytes as f64 / time_us / 1e3, busbw_gb_s].map(|it| format!("{it:.2}"));
        sizes
            .into_iter()
            .chain(figures)
            .chain([wrong.to_string(), bytes_between_hosts.to_string()])
            .collect()
    }

    fn wrong(&self) -> usize {
        self.wrong
    }
}

/// Returns the element counts that come closest to `sizes`, which are ascending sizes of the longer
/// buffer in bytes.
pub fn counts(collective: Collective, ranks: usize, sizes: &[usize]) -> Vec<usize> {
    let count = |bytes: usize| (bytes / size_of::<f32>() / collective.parts(ranks)).max(1);
    let mut counts: Vec<_> = sizes.iter().copied().map(count).collect();
    counts.dedup();
    counts
}

/// Measures each of `counts`, which must be ascending. Every rank gets the same rows.
pub fn measure(
    group: &Group,
    work: Work,
    counts: &[usize],
    mut report: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    let mut bench = Bench::new(group, work, counts.last().copied().unwrap_or(0))?;
    for &count in counts {
        let (estimate, wrong_in_warm_up) = bench.phase(None, count, WARM_UP)?;
        let iterations = (BUDGET.div_duration_f64(estimate) as usize).clamp(2, MAX_ITERATIONS);
        let (time, wrong) = bench.phase(None, count, iterations)?;
        let (bytes, time_us) = (bench.bytes(count), time.as_nanos().max(1) as f64 / 1e3);
        let sent = bench.communicator.bytes_between_hosts(&bench.call(count))?;
        report(Row {
            bytes,
            time_us,
            busbw_gb_s: bus_share(work.collective, group.ranks()) * bytes as f64 / time_us / 1e3,
            wrong: wrong_in_warm_up + wrong,
            bytes_between_hosts: group.all_gather("adding up bytes", sent)?.into_iter().sum(),
            calls: WARM_UP + iterations,
        })?;
    }
    Ok(())
}

/// A pair of buffers on which to time calls: Genever's, or NCCL's if a method is given an [`Nccl`].
pub struct Bench {
    /// Declared first, to be dropped before the buffers: it may have them registered, and waits for
    /// its calls.
    communicator: Communicator,
    stream: Option<Stream>,
    input: Buffer,
    output: Buffer,
    work: Work,
    seeds: fastrand::Rng,
}

impl Bench {
    pub fn new(group: &Group, work: Work, most: usize) -> Result<Self> {
        let (inputs, outputs) = work.collective.multiples(group.ranks());
        let allocate = |multiple: usize| {
            group.agree(
                "allocating a vector",
                group.space().allocate(multiple * most * size_of::<f32>()),
            )
        };
        let (input, output) = (allocate(inputs)?, allocate(outputs)?);
        let mut communicator = Communicator::new(group, group.settings().timeout)?;
        // A phase holds a copy of the input, and then one of the output beside what that should be.
        let copies = inputs.max(2 * outputs) * most;
        let room = Vec::<f32>::new().try_reserve_exact(copies).map_err(|error| {
            let bytes = copies * size_of::<f32>();
            genever_transport::Error::System(format!(
                "checking the results needs {bytes} more bytes: {error}"
            ))
        });
        group.agree("allocating a vector", room)?;
        for buffer in [&input, &output].into_iter().filter(|_| work.registered) {
            // SAFETY: the buffers are dropped after the communicator.
            unsafe { communicator.register(buffer.address(), buffer.length() as u64)? };
        }
        let stream = group.space().context().map(Stream::new).transpose()?;
        let seeds =
            fastrand::Rng::with_seed(group.all_gather("drawing a seed", fastrand::u64(..))?[0]);
        Ok(Self { communicator, stream, input, output, work, seeds })
    }

    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// The length of the longer buffer in a call of `count`.
    pub fn bytes(&self, count: usize) -> usize {
        count * self.work.collective.parts(self.communicator.group().ranks()) * size_of::<f32>()
    }

    fn call(&self, count: usize) -> Call {
        let Work { collective, algorithm, .. } = self.work;
        let (input, output) = (self.input.address(), self.output.address());
        Call { algorithm, ..Call::new(collective, input, output, count, Datatype::F32) }
    }

    /// Returns the slowest rank's time for one call, and the number of wrong elements on all ranks.
    /// Each phase has new inputs, so a result left over from the previous phase counts as wrong.
    pub fn phase(
        &mut self,
        nccl: Option<&Nccl>,
        count: usize,
        iterations: usize,
    ) -> Result<(Duration, usize)> {
        let group = self.communicator.group().clone();
        let collective = self.work.collective;
        let data = Data { collective, count, ranks: group.ranks(), seed: self.seeds.u64(..) };
        self.input.write(0, data.input(group.rank()).collect::<Vec<_>>().as_bytes())?;
        let time = self.time(nccl, count, iterations)?;
        let mut output = vec![f32::NAN; count * collective.multiples(group.ranks()).1];
        self.output.read(0, output.as_mut_bytes())?;
        slowest_and_sum(&group, time, data.count_wrong(&output, group.rank()))
    }

    /// The slowest rank's time for one call, on the inputs of the last phase.
    pub fn time(
        &mut self,
        nccl: Option<&Nccl>,
        count: usize,
        iterations: usize,
    ) -> Result<Duration> {
        let group = self.communicator.group().clone();
        let call = self.call(count);
        let raw = self.stream.as_ref().map(Stream::raw).unwrap_or_default();
        let nccl = nccl.zip(self.stream.as_ref());
        group.all_gather(&format!("timing {count} elements"), ())?;

        let start = Instant::now();
        for _ in 0..iterations {
            // SAFETY: the buffers have room for the largest count, and only these calls use them now.
            unsafe {
                match nccl {
                    Some((nccl, stream)) => nccl.enqueue(&call, stream)?,
                    None => self.communicator.enqueue(&call, raw)?,
                }
            }
        }
        match nccl {
            Some((nccl, stream)) => nccl.wait(stream)?,
            None => self.communicator.wait()?,
        }
        Ok(slowest_and_sum(&group, start.elapsed() / iterations as u32, 0)?.0)
    }
}

/// The inputs of one phase.
#[derive(Clone, Copy)]
struct Data {
    collective: Collective,
    count: usize,
    ranks: usize,
    seed: u64,
}

impl Data {
    /// `count` random multiples of 2^-8 below 16 in magnitude, and never 0. Their sums are exact in any
    /// order, for up to 4,096 ranks.
    fn part(self, rank: usize, part: usize) -> impl Iterator<Item = f32> {
        let place = (rank * self.ranks + part) as u64;
        let mut random =
            fastrand::Rng::with_seed(self.seed ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        std::iter::repeat_with(move || (random.i32(-2048..2048) * 2 + 1) as f32 / 256.0)
            .take(self.count)
    }

    fn input(self, rank: usize) -> impl Iterator<Item = f32> {
        (0..self.collective.multiples(self.ranks).0).flat_map(move |part| self.part(rank, part))
    }

    /// Compares every element of `rank`'s output with a plain sum or copy of the inputs.
    fn count_wrong(self, output: &[f32], rank: usize) -> usize {
        let part = if self.collective.multiples(self.ranks).0 > 1 { rank } else { 0 };
        let senders = if self.collective == Collective::Broadcast { 1 } else { self.ranks };
        let mut expected = vec![0.0; output.len()];
        for sender in 0..senders {
            let first = if self.collective.reduces() { 0 } else { sender * self.count };
            expected[first..]
                .iter_mut()
                .zip(self.part(sender, part))
                .for_each(|(sum, term)| *sum += term);
        }
        output.iter().zip(expected).filter(|&(&got, expected)| got != expected).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_counts_missing_terms_and_unwritten_elements() {
        let data = Data { collective: Collective::AllReduce, count: 100, ranks: 2, seed: 9 };
        let mut output: Vec<f32> = data.input(0).zip(data.input(1)).map(|(a, b)| a + b).collect();
        assert_eq!(data.count_wrong(&output, 0), 0);
        assert_eq!(data.count_wrong(&data.input(0).collect::<Vec<_>>(), 0), 100);
        output[7] = f32::NAN;
        assert_eq!(data.count_wrong(&output, 0), 1);
    }

    #[test]
    fn the_check_counts_parts_that_went_to_the_wrong_rank() {
        let data = Data { collective: Collective::AllToAll, count: 10, ranks: 2, seed: 9 };
        let output: Vec<f32> = data.input(0).skip(10).chain(data.input(1).skip(10)).collect();
        assert_eq!((data.count_wrong(&output, 1), data.count_wrong(&output, 0)), (0, 20));
    }
}

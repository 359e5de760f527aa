//! The calls that a job gains from.

use std::fmt;
use std::ops::RangeInclusive;

use super::{Entry, Sample};
use crate::{Call, Collective, Datatype, Operation};

/// The speed-up over NCCL from which a size counts as a gain. A smaller one could be noise, because
/// short calls vary by a tenth from one job to the next.
const MARGIN: f64 = 1.15;

fn is_gain(sample: &Sample) -> bool {
    sample.genever_us * MARGIN <= sample.nccl_us
}

impl Entry {
    /// The ranges of sizes in which every sample is a gain.
    pub(super) fn gains(&self) -> impl Iterator<Item = RangeInclusive<usize>> {
        let runs = self.samples.split(|sample| !is_gain(sample));
        runs.filter_map(|run| Some(run.first()?.bytes..=run.last()?.bytes))
    }

    /// As [`Entry::gains`], but two ranges are joined if Genever is no slower at any sample between them.
    fn joined_gains(&self) -> Vec<RangeInclusive<usize>> {
        let runs = self.samples.split(|sample| sample.genever_us > sample.nccl_us);
        let span = |run: &[Sample]| {
            let mut gains = run.iter().filter(|sample| is_gain(sample)).map(|sample| sample.bytes);
            let first = gains.next()?;
            Some(first..=gains.next_back().unwrap_or(first))
        };
        runs.filter_map(span).collect()
    }

    /// Extends a range of gains beyond the samples. Below the first, times hardly change. Above the last they grow
    /// as between the last two, if those are long enough to show the bandwidth.
    fn extended(&self, sizes: RangeInclusive<usize>) -> RangeInclusive<usize> {
        let (start, end) = sizes.into_inner();
        let is_first = self.samples.first().is_some_and(|first| first.bytes == start);
        let keeps_gaining = |[a, b]: &[Sample; 2]| {
            let (ours, theirs) = (b.genever_us - a.genever_us, b.nccl_us - a.nccl_us);
            b.bytes == end && b.nccl_us >= 2.0 * a.nccl_us && ours * MARGIN <= theirs
        };
        let is_open = self.samples.last_chunk().is_some_and(keeps_gaining);
        (if is_first { 0 } else { start })..=(if is_open { usize::MAX } else { end })
    }
}

/// The calls that one job gains from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gains {
    ranks: usize,
    sizes: Vec<(Collective, RangeInclusive<usize>)>,
}

impl Gains {
    /// Returns `None` if the entries have no gain.
    pub(super) fn of<'a>(
        ranks: usize,
        entries: impl Iterator<Item = &'a Entry>,
        extends: bool,
    ) -> Option<Self> {
        let of_entry = |entry: &'a Entry| {
            let sizes: Vec<_> = match extends {
                true => {
                    entry.joined_gains().into_iter().map(|sizes| entry.extended(sizes)).collect()
                }
                false => entry.gains().collect(),
            };
            sizes.into_iter().map(|sizes| (entry.collective, sizes))
        };
        let sizes: Vec<_> = entries.flat_map(of_entry).collect();
        (!sizes.is_empty()).then_some(Self { ranks, sizes })
    }

    /// Returns true if Genever is faster than NCCL for `call`. A reduction counts only if it runs
    /// the code that was measured, which is a sum or an average of 16-bit or 32-bit floats.
    pub fn covers(&self, call: &Call) -> bool {
        let is_float_sum = matches!(call.operation, Operation::Sum | Operation::Average)
            && matches!(call.datatype, Datatype::F32 | Datatype::F16 | Datatype::BF16);
        let bytes = call.size(self.ranks) as usize;
        (is_float_sum || !call.collective.reduces())
            && self
                .sizes
                .iter()
                .any(|(collective, sizes)| *collective == call.collective && sizes.contains(&bytes))
    }
}

/// Lists the calls, as in `all-reduce up to 4 MiB, broadcast from 64 KiB`.
impl fmt::Display for Gains {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let size = |bytes: usize| match bytes {
            1_000_000.. => format!("{:.0} MiB", bytes as f64 / f64::from(1 << 20)),
            1_000.. => format!("{:.0} KiB", bytes as f64 / 1024.0),
            _ => format!("{bytes} B"),
        };
        let describe = |(collective, sizes): &(Collective, RangeInclusive<usize>)| match sizes
            .clone()
            .into_inner()
        {
            (0, usize::MAX) => format!("{collective} of any size"),
            (0, end) => format!("{collective} up to {}", size(end)),
            (start, usize::MAX) => format!("{collective} from {}", size(start)),
            (start, end) => format!("{collective} from {} to {}", size(start), size(end)),
        };
        formatter.write_str(&Vec::from_iter(self.sizes.iter().map(describe)).join(", "))
    }
}

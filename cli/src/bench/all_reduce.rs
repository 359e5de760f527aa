//! Timing and checking the all-reduce.

use std::time::{Duration, Instant};

use anyhow::Result;
use genever_collectives::AllReduce;
use genever_transport::Group;

use super::report::Row;

/// About how long each size is timed.
const BUDGET: Duration = Duration::from_millis(100);
const MAX_ITERATIONS: usize = 200;

/// Measures each of `counts`, which rise. Every rank gets the same rows.
pub fn measure(
    group: &Group,
    counts: &[usize],
    mut report: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    let ranks = group.ranks();
    let mut all_reduce = AllReduce::new(group, counts.last().copied().unwrap_or(0))?;
    let mut seeds =
        fastrand::Rng::with_seed(group.all_gather("drawing a seed", fastrand::u64(..))?[0]);
    for &count in counts {
        // Each phase has inputs of its own, so that a result left by the one before cannot pass.
        let mut phase = |iterations: usize| -> Result<(Duration, usize)> {
            let seed = seeds.u64(..);
            all_reduce.write_input(&input(seed, group.rank()).take(count).collect::<Vec<_>>())?;
            group.all_gather(&format!("timing {count} elements"), ())?;
            let start = Instant::now();
            all_reduce.run(count, iterations)?;
            let time = start.elapsed() / iterations as u32;
            let mut output = vec![f32::NAN; count];
            all_reduce.read_output(&mut output)?;
            let results =
                group.all_gather("comparing results", (time, count_wrong(&output, seed, ranks)))?;
            Ok(results.into_iter().fold((Duration::ZERO, 0), |(slowest, sum), (time, wrong)| {
                (slowest.max(time), sum + wrong)
            }))
        };
        let (estimate, wrong_in_warm_up) = phase(2)?;
        let (time, wrong) =
            phase((BUDGET.div_duration_f64(estimate) as usize).clamp(2, MAX_ITERATIONS))?;
        report(Row::new(count * size_of::<f32>(), ranks, time, wrong_in_warm_up + wrong))?;
    }
    Ok(())
}

/// A rank's input: random multiples of 2^-8 below 16 in magnitude, and never 0. Their sums are exact
/// in any order, for up to 4,096 ranks.
fn input(seed: u64, rank: usize) -> impl Iterator<Item = f32> {
    let mut random =
        fastrand::Rng::with_seed(seed ^ (rank as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    std::iter::repeat_with(move || (random.i32(-2048..2048) * 2 + 1) as f32 / 256.0)
}

/// Compares every element with a plain sum of all ranks' inputs.
fn count_wrong(output: &[f32], seed: u64, ranks: usize) -> usize {
    let mut expected = vec![0.0; output.len()];
    for rank in 0..ranks {
        expected.iter_mut().zip(input(seed, rank)).for_each(|(sum, term)| *sum += term);
    }
    output.iter().zip(expected).filter(|&(&got, expected)| got != expected).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_counts_missing_terms_and_unwritten_elements() {
        let mut output: Vec<f32> =
            input(9, 0).zip(input(9, 1)).map(|(a, b)| a + b).take(100).collect();
        assert_eq!(count_wrong(&output, 9, 2), 0);
        assert_eq!(count_wrong(&output, 9, 3), 100);
        output[7] = f32::NAN;
        assert_eq!(count_wrong(&output, 9, 2), 1);
    }
}

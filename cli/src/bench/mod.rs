//! `genever bench`.

mod all_reduce;
mod job;
mod report;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use job::{Job, JobOptions};
use report::Report;

/// Each vector exists three times on every rank, and twice more for checking.
const MAX_BYTES: u64 = 16 << 30;

#[derive(Subcommand)]
pub enum Benchmark {
    /// Sum float vectors with puts, signals and waits: in GPU kernels if there is a GPU, else in CPU threads
    #[command(after_help = "Examples:
  genever bench all-reduce
  genever bench all-reduce --ranks 4 --link tcp --max-bytes 64M --json

One rank on each of two hosts:
  genever bench all-reduce --rank 0 --root host0:7700
  genever bench all-reduce --rank 1 --root host0:7700")]
    AllReduce(Options),
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    job: JobOptions,
    /// The smallest vector, such as 8, 4K or 1MiB. Sizes double from here
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    min_bytes: Option<usize>,
    /// The largest vector [default: 16M; the smallest is 8 by default]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max_bytes: Option<usize>,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

/// Suffixes are powers of 1024, as in nccl-tests.
fn parse_bytes(text: &str) -> Result<usize, String> {
    let config = parse_size::Config::new().with_binary();
    let bytes = config
        .parse_size(text.trim())
        .map_err(|_| "expected a size such as 4096, 64K or 1GiB".to_owned())?;
    if !(size_of::<f32>() as u64..=MAX_BYTES).contains(&bytes) {
        return Err(format!(
            "the range is 4 bytes, which is one float, to {} GiB",
            MAX_BYTES >> 30
        ));
    }
    Ok(bytes as usize)
}

impl Options {
    /// The element counts to measure. A default gives way to the bound that is given.
    fn counts(&self) -> Result<Vec<usize>> {
        let most = self.max_bytes.unwrap_or(self.min_bytes.unwrap_or(0).max(16 << 20));
        let least = self.min_bytes.unwrap_or(most.min(8));
        ensure!(least <= most, "--min-bytes ({least}) is above --max-bytes ({most})");
        let sizes = std::iter::successors(Some(least), |bytes| Some(2 * bytes))
            .take_while(|&bytes| bytes <= most);
        Ok(sizes.map(|bytes| bytes / size_of::<f32>()).collect())
    }
}

impl Benchmark {
    pub fn run(self) -> Result<()> {
        let Self::AllReduce(options) = self;
        let counts = options.counts()?;
        let job = Job::start(&options.job)?;
        let mut report = Report::new(&job, options.json)?;
        all_reduce::measure(job.group(), &counts, |row| report.add(row))?;
        job.finish()?;
        report.finish()
    }
}

//! `genever bench`.

mod collective;
mod job;
mod report;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use collective::Work;
use genever_collectives::{Algorithm, Collective};
use job::{Job, JobOptions};
use report::Report;

/// Each vector exists twice on every rank, and twice more for checking.
const MAX_BYTES: u64 = 16 << 30;

/// The commands that measure.
#[derive(Subcommand)]
pub enum Command {
    /// Measure Genever's queues or a collective on them, and check the results
    #[command(subcommand)]
    Bench(Benchmark),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Bench(benchmark) => benchmark.run(),
        }
    }
}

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
    /// Give every rank every rank's vector. Sizes are those of the output
    AllGather(Options),
    /// Sum float vectors, and give each rank one part. Sizes are those of the input
    ReduceScatter(Options),
    /// Give each rank one part of every rank's vector
    #[command(alias = "alltoall")]
    AllToAll(Options),
    /// Give every rank the vector of rank 0
    Broadcast(Options),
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
    /// Use this algorithm at every size [default: the library's choice]
    #[arg(long, ignore_case = true, value_parser = algorithm_parser())]
    algorithm: Option<Algorithm>,
    /// Register the vectors as windows, which saves the staging copies
    #[arg(long)]
    registered: bool,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

fn algorithm_parser() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(Algorithm::ALL.map(Algorithm::name)).try_map(|typed| {
        Algorithm::ALL
            .into_iter()
            .find(|it| it.name().eq_ignore_ascii_case(&typed))
            .ok_or("not an algorithm")
    })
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
        let (collective, options) = match self {
            Self::AllReduce(options) => (Collective::AllReduce, options),
            Self::AllGather(options) => (Collective::AllGather, options),
            Self::ReduceScatter(options) => (Collective::ReduceScatter, options),
            Self::AllToAll(options) => (Collective::AllToAll, options),
            Self::Broadcast(options) => (Collective::Broadcast, options),
        };
        let Options { algorithm, registered, .. } = options;
        if let Some(algorithm) = algorithm {
            ensure!(algorithm.serves(collective), "{collective} has no {algorithm} algorithm");
        }
        let counts = options.counts()?;
        let job = Job::start(&options.job)?;
        let mut report = Report::new(&job, collective, options.json)?;
        let work = Work { collective, algorithm, registered };
        collective::measure(job.group(), work, &counts, |row| report.add(row))?;
        job.finish()?;
        report.finish()
    }
}

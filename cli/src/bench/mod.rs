//! `genever bench` and `genever tune`.

mod bootstrap;
mod collective;
mod hosts;
mod job;
mod launcher;
mod nccl;
mod packets;
mod report;
mod transfer;
mod tune;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use collective::Work;
use genever_collectives::{Algorithm, Collective};
use genever_transport::Group;
use hosts::Hosts;
use job::{Job, JobOptions};
use report::Report;
use transfer::{MAX_PUT_BYTES, Pattern};

/// The largest size. Every rank holds each vector twice, and twice more for checking.
const MAX_BYTES: u64 = 16 << 30;
/// About how long each size is timed.
const BUDGET: Duration = Duration::from_millis(100);

/// The commands that measure.
#[derive(Subcommand)]
pub enum Command {
    /// Measure Genever's queues or a collective on them, and check the results
    #[command(subcommand)]
    Bench(Benchmark),
    /// Measure where Genever's collectives beat NCCL's on this cluster, for GENEVER_TUNING
    Tune(tune::Tune),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Bench(benchmark) => benchmark.run(),
            Self::Tune(tune) => tune.run(),
        }
    }
}

#[derive(Subcommand)]
pub enum Benchmark {
    /// Sum float vectors with puts, signals and waits: in GPU kernels if there is a GPU, else in CPU threads [sizes: 8 to 16M]
    #[command(after_help = "Examples:
  genever bench all-reduce
  genever bench all-reduce --ranks 4 --link tcp --max-bytes 64M --json
  genever bench all-reduce --hosts 2 --ranks 8

Under a launcher, which gives each process its rank:
  srun genever bench all-reduce
  torchrun --nproc-per-node 8 --no-python genever bench all-reduce
  mpirun --host host0,host1 genever bench all-reduce --root host0:7700

One rank on each of two hosts, by hand:
  genever bench all-reduce --rank 0 --root host0:7700
  genever bench all-reduce --rank 1 --root host0:7700")]
    AllReduce(CollectiveOptions),
    /// Give every rank every rank's vector. Sizes are those of the output
    AllGather(CollectiveOptions),
    /// Sum float vectors, and give each rank one part. Sizes are those of the input
    ReduceScatter(CollectiveOptions),
    /// Give each rank one part of every rank's vector
    #[command(alias = "alltoall")]
    AllToAll(CollectiveOptions),
    /// Give every rank the vector of rank 0
    Broadcast(CollectiveOptions),
    /// Time the round trip of a put with a signal, between pairs of ranks [sizes: 8 to 64K]
    #[command(after_help = "Rank r pairs with rank r + N/2, and the slowest pair is shown.

Example:
  genever bench latency --link tcp --max-bytes 8")]
    Latency(Options),
    /// Count short puts a second, between pairs of ranks [sizes: 8 to 256]
    #[command(after_help = "A lone rank puts to itself.

Example:
  genever bench rate --contexts 8 --json")]
    Rate {
        #[command(flatten)]
        options: Options,
        /// How many queues each pair uses at once. On a GPU each has a warp
        #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=1024))]
        contexts: u16,
    },
    /// Time long puts on one queue, between pairs of ranks [sizes: 4K to 64M]
    #[command(after_help = "Example:
  genever bench bandwidth --min-bytes 1M --max-bytes 1G")]
    Bandwidth(Options),
    /// Send numbered datagrams over loopback to a packet port, and check them in a kernel or, with no GPU, in CPU threads
    #[command(after_help = "A plain socket takes the same datagrams, for comparison.

Examples:
  genever bench packets --json
  genever bench packets --bytes 8000 --queues 4 --gbit-s 25")]
    Packets(packets::Packets),
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    sizes: Sizes,
    /// Lay the ranks out as H hosts on this machine, or as hosts of so many ranks, such as 3+1+4. Unless
    /// another link is named, tcp joins the hosts. Without --ranks, each of H hosts has two
    #[arg(long, value_name = "H", value_parser = Hosts::parse)]
    hosts: Option<Hosts>,
    /// Measure each size this many times, in a row each
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    repeat: u8,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct CollectiveOptions {
    #[command(flatten)]
    options: Options,
    /// Use this algorithm at every size [default: the library's choice]
    #[arg(long, ignore_case = true, value_parser = named(&Algorithm::ALL, |it| it.name()))]
    algorithm: Option<Algorithm>,
    /// Register the vectors as windows, which saves the staging copies
    #[arg(long)]
    registered: bool,
}

#[derive(Args)]
struct Sizes {
    /// The smallest size, such as 8, 4K or 1MiB. Sizes double from here
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    min_bytes: Option<usize>,
    /// The largest size
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max_bytes: Option<usize>,
}

/// A parser that accepts one of `all`, by its name.
fn named<T: Clone + Send + Sync>(
    all: &'static [T],
    name: fn(&T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(name)).try_map(move |typed| {
        all.iter().find(|it| name(it).eq_ignore_ascii_case(&typed)).cloned().ok_or("no such name")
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

impl Sizes {
    /// The sizes to measure. `least` and `most` are the defaults, and each is moved if the user's
    /// other bound excludes it.
    fn list(&self, least: usize, most: usize) -> Result<Vec<usize>> {
        let most = self.max_bytes.unwrap_or(self.min_bytes.unwrap_or(0).max(most));
        let least = self.min_bytes.unwrap_or(most.min(least));
        ensure!(least <= most, "--min-bytes ({least}) is above --max-bytes ({most})");
        Ok(std::iter::successors(Some(least), |bytes| Some(2 * bytes))
            .take_while(|&bytes| bytes <= most)
            .collect())
    }
}

impl Benchmark {
    fn run(self) -> Result<()> {
        match self {
            Self::AllReduce(options) => options.run(Collective::AllReduce),
            Self::AllGather(options) => options.run(Collective::AllGather),
            Self::ReduceScatter(options) => options.run(Collective::ReduceScatter),
            Self::AllToAll(options) => options.run(Collective::AllToAll),
            Self::Broadcast(options) => options.run(Collective::Broadcast),
            Self::Latency(options) => {
                options.run("round trips of a put with a signal", Pattern::PingPong, 8, 64 << 10)
            }
            Self::Rate { options, contexts } => options.run(
                &format!("puts on {contexts} contexts"),
                Pattern::Stream { contexts: contexts.into() },
                8,
                256,
            ),
            Self::Bandwidth(options) => options.run(
                "puts on one context",
                Pattern::Stream { contexts: 1 },
                4 << 10,
                64 << 20,
            ),
            Self::Packets(packets) => packets.run(),
        }
    }
}

impl Options {
    fn repeated(&self, sizes: Vec<usize>) -> Vec<usize> {
        sizes.into_iter().flat_map(|size| std::iter::repeat_n(size, self.repeat.into())).collect()
    }

    fn run(&self, title: &str, pattern: Pattern, least: usize, most: usize) -> Result<()> {
        let sizes = self.repeated(self.sizes.list(least, most)?);
        ensure!(
            sizes.iter().all(|&bytes| bytes <= MAX_PUT_BYTES),
            "a put has at most {} GiB",
            MAX_PUT_BYTES >> 30
        );
        let report = Job::start(&self.job, self.hosts.as_ref())?.run(|group| {
            let ranks = group.ranks();
            ensure!(
                ranks % 2 == 0 || ranks == 1 && pattern != Pattern::PingPong,
                "ranks work in pairs, so there cannot be {ranks}"
            );
            let mut report = Report::new(group, title, sizes.len(), self.json)?;
            transfer::measure(group, pattern, &sizes, |row| report.add(row))?;
            Ok(report)
        })?;
        report.finish()
    }
}

impl CollectiveOptions {
    fn run(self, collective: Collective) -> Result<()> {
        let Self { options, algorithm, registered } = self;
        if let Some(algorithm) = algorithm {
            ensure!(algorithm.serves(collective), "{collective} has no {algorithm} algorithm");
        }
        let sizes = options.sizes.list(8, 16 << 20)?;
        let title =
            format!("{collective} (float{})", if collective.reduces() { ", sum" } else { "" });
        let report = Job::start(&options.job, options.hosts.as_ref())?.run(|group| {
            let counts = options.repeated(collective::counts(collective, group.ranks(), &sizes));
            let mut report = Report::new(group, &title, counts.len(), options.json)?;
            let work = Work { collective, algorithm, registered };
            collective::measure(group, work, &counts, |row| report.add(row))?;
            Ok(report)
        })?;
        report.finish()
    }
}

/// The longest of the ranks' times, and the sum of their wrong elements.
fn slowest_and_sum(group: &Group, time: Duration, wrong: usize) -> Result<(Duration, usize)> {
    let all = group.all_gather("comparing results", (time, wrong))?.into_iter();
    Ok(all.fold((Duration::ZERO, 0), |(slowest, sum), (time, wrong)| {
        (slowest.max(time), sum + wrong)
    }))
}

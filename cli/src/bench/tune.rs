//! `genever tune`: measuring Genever's collectives beside NCCL's, for `GENEVER_COLLECTIVES=auto`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use genever_collectives::Collective;
use genever_collectives::tuning::{DataPath, Entry, Placement, Sample, Table};
use genever_transport::Group;

use super::collective::{Bench, Work, counts};
use super::job::{Job, JobOptions};
use super::nccl::Nccl;
use super::{Sizes, named, report};

/// How often Genever and NCCL are each timed at each size. Their runs alternate, and the median is
/// kept.
const RUNS: usize = 5;
/// About how long a run takes.
const RUN_TIME: Duration = Duration::from_millis(5);

#[derive(Args)]
#[command(after_help = "Sizes go from 8 to 256M unless they are given.
Run it as the real job runs: with the same launcher, hosts, ranks and variables.

Examples:
  srun --nodes 2 --ntasks-per-node 8 genever tune --output tuning.json
  GENEVER_TUNING=tuning.json srun ... genever run -- python train.py")]
pub struct Tune {
    #[command(flatten)]
    job: JobOptions,
    /// The table to write. If it exists, what it holds of other jobs and collectives is kept
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Measure only these [default: all that this NCCL has]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = named(&Collective::ALL, |it| it.name()))]
    collective: Vec<Collective>,
    #[command(flatten)]
    sizes: Sizes,
}

impl Tune {
    pub fn run(self) -> Result<()> {
        let sizes = self.sizes.list(8, 256 << 20)?;
        let (table, entries) = Job::start(&self.job, None)?.run(|group| {
            // Open the table first, so that a file that cannot be written fails before the
            // measurement.
            let old = (group.rank() == 0).then(|| self.open()).transpose();
            let old = old.map_err(|error| genever_transport::Error::Usage(format!("{error:#}")));
            let table = group.agree("opening the table", old)?;
            Ok((table, self.measure(group, &sizes)?))
        })?;
        let Some(mut table) = table else { return Ok(()) };
        entries.into_iter().for_each(|entry| table.insert(entry));
        table.store(&self.output).with_context(|| self.cannot_write())?;
        Ok(writeln!(
            stdout(),
            "# To use it, set GENEVER_TUNING={} on all ranks",
            std::path::absolute(&self.output)?.display()
        )?)
    }

    fn open(&self) -> Result<Table> {
        Table::check_storing(&self.output).with_context(|| self.cannot_write())?;
        Ok(if self.output.exists() { Table::load(&self.output)? } else { Table::default() })
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.output.display())
    }

    fn measure(&self, group: &Group, sizes: &[usize]) -> Result<Vec<Entry>> {
        let context =
            group.space().context().context("tuning compares with NCCL, and so needs a GPU")?;
        let all_gather =
            |mine: &[u8]| Ok(group.all_gather("describing the job", mine.to_vec())?.concat());
        let placement = Placement::of(context.gpu(), 0, all_gather)?;
        let placement =
            placement.context("the ranks' GPUs are not all of one model, or not all under MPS")?;
        let nccl = Nccl::new(group, context)?;
        let wanted = |it: &Collective| match &self.collective[..] {
            [] => nccl.has(*it),
            named => named.contains(it),
        };
        let collectives: Vec<_> = Collective::ALL.into_iter().filter(wanted).collect();
        let counts = |collective| counts(collective, group.ranks(), sizes);
        let progress =
            report::progress(group, collectives.iter().map(|&it| counts(it).len()).sum())?;
        let print = |line: String| match group.rank() {
            0 => progress.suspend(|| writeln!(stdout(), "{line}")),
            _ => Ok(()),
        };

        let mut entries = Vec::new();
        for collective in collectives {
            let counts = counts(collective);
            let work = Work { collective, algorithm: None, registered: false };
            let mut bench = Bench::new(group, work, counts.last().copied().unwrap_or(0))?;
            let route = DataPath::of(bench.communicator())?;
            print(format!("# {collective}, ranks: {}, link: {}", group.ranks(), route.link))?;
            print(report::line(true, ["size (B)", "ours (us)", "NCCL (us)", "speed-up"]))?;
            let mut samples = Vec::new();
            for count in counts {
                let sample = compare(&mut bench, &nccl, count)?;
                let Sample { bytes, genever_us, nccl_us } = sample;
                let figures =
                    [genever_us, nccl_us, nccl_us / genever_us].map(|it| format!("{it:.2}"));
                print(report::line(false, [bytes.to_string()].into_iter().chain(figures)))?;
                progress.inc(1);
                samples.push(sample);
            }
            entries.push(Entry { collective, placement: placement.clone(), route, samples });
        }
        Ok(entries)
    }
}

fn compare(bench: &mut Bench, nccl: &Nccl, count: usize) -> Result<Sample> {
    let sides = [("Genever", None), ("NCCL", Some(nccl))];
    let mut iterations = [0; 2];
    for ((name, side), iterations) in sides.into_iter().zip(&mut iterations) {
        let (_, wrong) = bench.phase(side, count, 1)?;
        ensure!(wrong == 0, "{name} got {wrong} of {count} elements wrong");
        *iterations =
            (RUN_TIME.div_duration_f64(bench.time(side, count, 4)?) as usize).clamp(2, 200);
    }
    let mut times = [[Duration::ZERO; RUNS]; 2];
    for run in 0..RUNS {
        for ((times, (_, side)), iterations) in times.iter_mut().zip(sides).zip(iterations) {
            times[run] = bench.time(side, count, iterations)?;
        }
    }
    let [genever_us, nccl_us] = times.map(|mut times| {
        times.sort();
        times[RUNS / 2].as_nanos() as f64 / 1e3
    });
    Ok(Sample { bytes: bench.bytes(count), genever_us, nccl_us })
}

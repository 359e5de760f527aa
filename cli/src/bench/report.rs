//! Printing results, as a table in the manner of nccl-tests or as JSON.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Result, ensure};
use genever_collectives::Collective;
use genever_transport::MemoryKind;
use serde::Serialize;

use super::job::Job;

/// One size's result.
#[derive(Clone, Copy, Serialize)]
pub struct Row {
    bytes: usize,
    /// Of the slowest rank.
    time_us: f64,
    busbw_gb_s: f64,
    /// Elements, over all ranks.
    wrong: usize,
}

impl Row {
    pub fn new(
        collective: Collective,
        bytes: usize,
        ranks: usize,
        time: Duration,
        wrong: usize,
    ) -> Self {
        let time_us = time.as_nanos().max(1) as f64 / 1e3;
        // As in nccl-tests: each rank sends and receives this share of the vector.
        let others = (ranks - 1) as f64 / ranks as f64;
        let share = match collective {
            Collective::AllReduce => 2.0 * others,
            Collective::Broadcast => 1.0,
            _ => others,
        };
        Self { bytes, time_us, busbw_gb_s: share * bytes as f64 / time_us / 1e3, wrong }
    }
}

#[derive(Serialize)]
pub struct Report {
    link: String,
    memory: &'static str,
    ranks: usize,
    rows: Vec<Row>,
    #[serde(skip)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Table,
    Json,
    /// Only rank 0 prints.
    Silent,
}

impl Report {
    /// Every rank must call this.
    pub fn new(job: &Job, collective: Collective, json: bool) -> Result<Self> {
        let group = job.group();
        let links: Vec<_> = group.links().map(|link| link.to_string()).collect();
        let gpu = group.space().context().map(|context| context.gpu());
        let everyone = group
            .all_gather("describing the job", (links, gpu.map(|gpu| gpu.uuid()).transpose()?))?;
        let mut links: Vec<_> = everyone.iter().flat_map(|(links, _)| links.clone()).collect();
        let mut gpus: Vec<_> = everyone.iter().filter_map(|&(_, gpu)| gpu).collect();
        links.sort();
        links.dedup();
        gpus.sort();
        gpus.dedup();

        let memory = if group.space().kind() == MemoryKind::Gpu { "gpu" } else { "host" };
        let format = if group.rank() != 0 {
            Format::Silent
        } else if json {
            Format::Json
        } else {
            Format::Table
        };
        let (link, ranks) = (links.join("+"), group.ranks());
        if format == Format::Table {
            let mut out = stdout().lock();
            let what = if collective.reduces() { "float, sum" } else { "float" };
            writeln!(out, "# {collective} ({what}), ranks: {ranks}, link: {link}")?;
            match gpu {
                Some(gpu) => {
                    writeln!(out, "# Runs in GPU kernels, on {} x {}", gpus.len(), gpu.name()?)?
                }
                None => writeln!(out, "# Runs in CPU threads, on host memory")?,
            }
            if (1..ranks).contains(&gpus.len()) {
                writeln!(
                    out,
                    "# Ranks share a GPU: without MPS they take turns, and each step costs milliseconds"
                )?;
            }
            writeln!(
                out,
                "#\n# {:>10} {:>12} {:>11} {:>8} {:>8} {:>7}",
                "size", "count", "time", "algbw", "busbw", "#wrong"
            )?;
            writeln!(
                out,
                "# {:>10} {:>12} {:>11} {:>8} {:>8}",
                "(B)", "(elements)", "(us)", "(GB/s)", "(GB/s)"
            )?;
        }
        Ok(Self { link, memory, ranks, rows: Vec::new(), format })
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.format == Format::Table {
            let Row { bytes, time_us, busbw_gb_s, wrong } = row;
            let (count, algbw) = (bytes / size_of::<f32>(), bytes as f64 / time_us / 1e3);
            writeln!(
                stdout(),
                "{bytes:>12} {count:>12} {time_us:>11.2} {algbw:>8.2} {busbw_gb_s:>8.2} {wrong:>7}"
            )?;
        }
        self.rows.push(row);
        Ok(())
    }

    /// Fails if any element was wrong.
    pub fn finish(self) -> Result<()> {
        let wrong: usize = self.rows.iter().map(|row| row.wrong).sum();
        match self.format {
            Format::Table => writeln!(
                stdout(),
                "# Wrong elements: {wrong} {}",
                if wrong == 0 { "OK" } else { "FAILED" }
            )?,
            Format::Json => writeln!(stdout(), "{}", serde_json::to_string(&self)?)?,
            Format::Silent => {}
        }
        ensure!(wrong == 0, "{wrong} elements were wrong");
        Ok(())
    }
}

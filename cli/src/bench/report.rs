//! Printing results, as a table in the manner of nccl-tests or as JSON.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use genever_transport::{Group, MemoryKind};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// One size's result.
pub trait Tabular: Serialize {
    /// Each column's name and unit.
    const COLUMNS: &[(&str, &str)];
    /// How many of the last columns are shown only for a job on several hosts.
    const FOR_HOSTS: usize = 0;

    fn cells(&self) -> Vec<String>;
    fn wrong(&self) -> usize;
}

#[derive(Serialize)]
pub struct Report<Row> {
    link: String,
    memory: &'static str,
    ranks: usize,
    hosts: usize,
    rows: Vec<Row>,
    #[serde(skip)]
    format: Format,
    #[serde(skip)]
    progress: ProgressBar,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Table,
    Json,
    /// Only rank 0 prints.
    Silent,
}

/// A bar of so many steps, which rank 0 draws if its standard error is a terminal.
pub fn progress(group: &Group, steps: usize) -> Result<ProgressBar> {
    if group.rank() != 0 {
        return Ok(ProgressBar::hidden());
    }
    let style = ProgressStyle::with_template("{bar:40} {pos} of {len} sizes, {elapsed}")?;
    let bar =
        ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.tick();
    Ok(bar)
}

/// A line of a table. A comment starts with `#`.
pub fn line(comment: bool, cells: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let cells: String = cells.into_iter().map(|cell| format!("{cell:>12}")).collect();
    format!("{}{}", if comment { '#' } else { ' ' }, cells.trim_end())
}

impl<Row: Tabular> Report<Row> {
    /// Every rank must call this.
    pub fn new(group: &Group, title: &str, sizes: usize, json: bool) -> Result<Self> {
        let gpu = group.space().context().map(|context| context.gpu());
        let uuid = gpu.map(|gpu| gpu.uuid()).transpose()?;
        let mut gpus: Vec<_> =
            group.all_gather("counting GPUs", uuid)?.into_iter().flatten().collect();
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
        let link = genever_collectives::tuning::links(group)?;
        let ranks = group.ranks();
        let hosts = group.locations().iter().map(|location| location.host + 1).max().unwrap_or(1);
        let columns = &Row::COLUMNS[..Self::columns(hosts)];
        if format == Format::Table {
            let mut out = stdout().lock();
            let hosts = if hosts > 1 { format!("hosts: {hosts}, ") } else { String::new() };
            writeln!(out, "# {title}, ranks: {ranks}, {hosts}link: {link}")?;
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
            writeln!(out, "#\n{}", line(true, columns.iter().map(|(name, _)| name)))?;
            writeln!(out, "{}", line(true, columns.iter().map(|(_, unit)| unit)))?;
        }
        Ok(Self {
            link,
            memory,
            ranks,
            hosts,
            rows: Vec::new(),
            format,
            progress: progress(group, sizes)?,
        })
    }

    fn columns(hosts: usize) -> usize {
        Row::COLUMNS.len() - if hosts > 1 { 0 } else { Row::FOR_HOSTS }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.format == Format::Table {
            let cells = &row.cells()[..Self::columns(self.hosts)];
            self.progress.suspend(|| writeln!(stdout(), "{}", line(false, cells)))?;
        }
        self.progress.inc(1);
        self.rows.push(row);
        Ok(())
    }

    /// Fails if any element was wrong.
    pub fn finish(self) -> Result<()> {
        self.progress.finish_and_clear();
        let wrong: usize = self.rows.iter().map(Row::wrong).sum();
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

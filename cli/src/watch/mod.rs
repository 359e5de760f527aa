//! `genever top` and `genever metrics`.

mod metrics;
mod ports;
mod table;
mod top;

use std::io::Write;

use anyhow::{Context, Result};
use genever_telemetry::status::{self, Survey};

/// The commands that look at running jobs.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the traffic of your running jobs on this host, live
    #[command(after_help = "Examples:
  genever top
  genever top --once --queues --pid 4242
  genever top --json | jq '.processes[].net'")]
    Top(top::Top),
    /// Print the counters of your running jobs on this host, as Prometheus text
    #[command(after_help = "Example, for the textfile collector of node_exporter:
  genever metrics > genever.new && mv genever.new genever.prom")]
    Metrics(Selection),
}

/// What to ask, and whom.
#[derive(clap::Args)]
pub struct Selection {
    /// Also list each queue and each connection
    #[arg(long)]
    queues: bool,
    /// Only these processes
    #[arg(long, short, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
}

impl Selection {
    fn survey(&self) -> Result<Survey> {
        let wanted = |pid| self.pid.is_empty() || self.pid.contains(&pid);
        let mut survey =
            status::survey(self.queues, wanted).context("looking for jobs in /proc/net/unix")?;
        survey.processes.retain(|process| self.job.as_ref().is_none_or(|job| *job == process.job));
        Ok(survey)
    }
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Top(top) => top.run(),
            Self::Metrics(selection) => print(&metrics::render(&selection.survey()?)),
        }
    }
}

fn print(text: &str) -> Result<()> {
    let mut output = std::io::stdout().lock();
    output.write_all(text.as_bytes())?;
    Ok(output.flush()?)
}

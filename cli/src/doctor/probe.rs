//! The checks that `genever doctor` runs in a child process, which is a copy of itself.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use genever_kernels::DriverFacts;
use genever_transport::{Variables, survey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::environment::settings;
use super::process::Process;
use super::{host_traffic, libraries, transfer};

/// Starts the line that holds the answer, because libraries may print to standard output too.
const ANSWER_PREFIX: &str = "answer: ";

#[derive(Clone, Serialize, Deserialize)]
pub enum Probe {
    Gpus,
    Network,
    Aside,
    /// With the PCI addresses of the visible GPUs.
    NicMap(Vec<String>),
    Library(PathBuf),
    Transfer(transfer::Rank),
}

/// A probe that has been started.
pub struct Pending(Process);

impl Probe {
    pub fn start(&self, input: impl Into<Stdio>) -> Result<Pending> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["doctor", "--probe", &serde_json::to_string(self)?]);
        command.env_remove("NCCL_DEBUG").env_remove("GENEVER_TRACE").env("RUST_BACKTRACE", "0");
        Process::start(command, input).map(Pending)
    }

    pub fn ask<T: DeserializeOwned>(&self, limit: Duration) -> Result<T> {
        Ok(self.start(Stdio::null())?.finish(limit)?.0)
    }

    /// Runs a probe in the child process, and prints its answer.
    pub fn answer(question: &str) -> Result<()> {
        match serde_json::from_str(question)? {
            Self::Gpus => reply(DriverFacts::read().map_err(Into::into)),
            Self::Network => {
                reply(survey::Network::read(&settings(&Variables::read())).map_err(Into::into))
            }
            Self::Aside => {
                let variables = Variables::read();
                reply(Ok(host_traffic::notice(&settings(&variables), &variables)))
            }
            Self::NicMap(gpus) => reply(
                survey::NicMap::read(&settings(&Variables::read()), &gpus).map_err(Into::into),
            ),
            Self::Library(name) => reply(libraries::Loaded::load(&name)),
            Self::Transfer(rank) => reply(rank.run(settings(&Variables::read()))),
        }
    }
}

fn reply(answer: Result<impl Serialize>) -> Result<()> {
    let answer = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
    Ok(writeln!(std::io::stdout(), "\n{ANSWER_PREFIX}{answer}")?)
}

impl Pending {
    /// The answer, and the warnings that Genever logged on the way.
    pub fn finish<T: DeserializeOwned>(self, limit: Duration) -> Result<(T, Vec<String>)> {
        let output = self.0.finish(limit)?;
        let answer = output.text.lines().find_map(|line| line.strip_prefix(ANSWER_PREFIX));
        let answer: Result<T, String> = serde_json::from_str(answer.context("it gave no answer")?)?;
        let warnings = output.errors.lines().filter_map(|line| line.strip_prefix("genever: "));
        Ok((answer.map_err(|error| anyhow!(error))?, warnings.map(str::to_owned).collect()))
    }
}

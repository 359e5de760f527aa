//! The status of all of this user's processes.

use std::io;

use serde::Serialize;

use super::Process;
use crate::socket::{Answers, ask_all};

/// This user's processes that use Genever, in this network namespace.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// Those that answered, by job and rank.
    pub processes: Vec<Process>,
    /// The others.
    pub silent: Vec<Silent>,
}

/// A process that gave no usable answer.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Silent {
    /// As in [`Process::pid`].
    pub pid: u32,
    /// As in [`Process::pid_namespace`].
    pub pid_namespace: u64,
    /// What was wrong.
    pub reason: String,
}

/// Asks the processes whose id is `wanted` for their counts: with `detailed`, also for those of each
/// queue and connection.
pub fn survey(detailed: bool, wanted: impl Fn(u32) -> bool) -> io::Result<Survey> {
    let Answers::<Process> { mut processes, silent } = ask_all(detailed, wanted)?;
    processes.sort_by_key(|it| (it.job.clone(), it.rank, it.pid, it.pid_namespace));
    Ok(Survey { processes, silent })
}

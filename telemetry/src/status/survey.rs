//! The status of all of this user's processes.

use std::io;

use super::Process;
use crate::socket::{Answers, Silent, ask_all};

/// This user's processes that use Genever, in this network namespace.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// Those that answered, by job and rank.
    pub processes: Vec<Process>,
    /// The others.
    pub silent: Vec<Silent>,
}

/// Asks the processes whose id is `wanted` for their counts: with `detailed`, also for those of each
/// queue and connection.
pub fn survey(detailed: bool, wanted: impl Fn(u32) -> bool) -> io::Result<Survey> {
    let Answers::<Process> { mut processes, silent } = ask_all(detailed, wanted)?;
    processes.sort_by(|a, b| (&a.job, a.rank, a.pid).cmp(&(&b.job, b.rank, b.pid)));
    Ok(Survey { processes, silent })
}

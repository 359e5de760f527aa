//! Which job and rank this process is.

use std::os::unix::fs::MetadataExt;

use crate::status::Process;

/// The innermost launcher comes first: torchrun may run under mpirun or srun.
const RANK_VARIABLES: [&str; 5] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The inode number of the PID namespace of `process`, which names a folder in `/proc`, or 0 if it is not known.
pub fn pid_namespace(process: &str) -> u64 {
    std::fs::metadata(format!("/proc/{process}/ns/pid")).map_or(0, |namespace| namespace.ino())
}

/// A snapshot with no counts. Call it on the application's thread, which may change the environment.
pub fn identity() -> Process {
    let master = || Some(format!("{}:{}", variable("MASTER_ADDR")?, variable("MASTER_PORT")?));
    let job = variable("SLURM_JOB_ID").or_else(master).or_else(|| variable("PMIX_NAMESPACE"));
    let command = std::fs::read("/proc/self/comm").unwrap_or_default();
    // SAFETY: the function has no preconditions. It returns 0 if the group's leader is in another
    // PID namespace.
    let process_group = unsafe { libc::getpgrp() };
    Process {
        pid: std::process::id(),
        pid_namespace: pid_namespace("self"),
        host: host(),
        command: String::from_utf8_lossy(&command).trim_end().to_owned(),
        job: job.unwrap_or_else(|| format!("pgid-{process_group}")),
        rank: RANK_VARIABLES.iter().find_map(|name| variable(name)?.parse().ok()),
        ..Process::default()
    }
}

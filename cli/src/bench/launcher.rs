//! What mpirun, srun and torchrun tell a process about its job.

use anyhow::{Context, Result};

/// This process's place in a job that a launcher has started.
#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    pub launcher: &'static str,
    pub rank: usize,
    pub ranks: usize,
    /// Its number among the ranks of this host.
    pub local_rank: Option<usize>,
    /// Whether the launcher says that there is more than one host.
    pub spans_hosts: bool,
    /// Where rank 0 can listen, if the launcher says enough.
    pub root: Option<String>,
}

/// The variables of one launcher. The launcher is taken to have started this process if `marker`,
/// `rank` and `ranks` are set.
struct Names {
    launcher: &'static str,
    marker: &'static str,
    rank: &'static str,
    ranks: &'static str,
    local_rank: &'static str,
    local_ranks: &'static str,
    /// Variables whose values distinguish this job from others. The port is derived from them.
    identity: &'static [&'static str],
}

/// Inner launchers come first: under Slurm, torchrun and mpirun leave srun's variables set.
const LAUNCHERS: &[Names] = &[
    Names {
        launcher: "torchrun",
        marker: "MASTER_ADDR",
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_ranks: "LOCAL_WORLD_SIZE",
        identity: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    },
    Names {
        launcher: "mpirun",
        marker: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        identity: &["PMIX_NAMESPACE"],
    },
    Names {
        launcher: "mpirun",
        marker: "MPI_LOCALNRANKS",
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_ranks: "MPI_LOCALNRANKS",
        identity: &[],
    },
    // A batch script also has a rank, but is not a job step. The shell of `salloc` is a step of one
    // task.
    Names {
        launcher: "srun",
        marker: "SLURM_STEP_NODELIST",
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launch {
    /// `None` unless a launcher has started several ranks.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_active = |names: &&Names| {
            [names.marker, names.rank, names.ranks].iter().all(|name| variable(name).is_some())
        };
        let Some(names) = LAUNCHERS.iter().find(is_active) else { return Ok(None) };
        let number = |name: &str| -> Result<usize> {
            let value = variable(name).unwrap_or_default();
            value
                .trim()
                .parse()
                .with_context(|| format!("{}'s {name} is {value:?}", names.launcher))
        };
        let (rank, ranks) = (number(names.rank)?, number(names.ranks)?);
        let on_one_host = number(names.local_ranks).is_ok_and(|local| local == ranks);
        let host = match names.launcher {
            _ if on_one_host => Some("127.0.0.1".to_owned()),
            "torchrun" => variable(names.marker),
            "srun" => variable(names.marker).map(|list| first_host(&list)),
            _ => None,
        };
        let port =
            port(&names.identity.iter().filter_map(|name| variable(name)).collect::<String>());
        let root = host.map(|host| match host.contains(':') && !host.starts_with('[') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        });
        let launcher = names.launcher;
        let local_rank = number(names.local_rank).ok();
        Ok((ranks > 1).then_some(Self {
            launcher,
            rank,
            ranks,
            local_rank,
            spans_hosts: !on_one_host,
            root,
        }))
    }
}

/// A port below those that Linux hands out by itself, and below torchrun's.
fn port(identity: &str) -> u32 {
    20_000 + identity.bytes().fold(0, |sum, byte| (sum * 31 + u32::from(byte)) % 8999)
}

/// The first name in a Slurm host list, such as `rack[1-2]-gpu[07,09-12],other`.
fn first_host(list: &str) -> String {
    let mut name = String::new();
    let mut rest = list;
    while let Some((before, after)) =
        rest.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        let (range, after) = after.split_once(']').unwrap_or((after, ""));
        name.extend([before].into_iter().chain(range.split([',', '-']).take(1)));
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Option<Launch>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::find(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    fn summary(variables: &str) -> (usize, usize, Option<usize>, Option<String>) {
        let launch = find(variables).unwrap().unwrap();
        let host = launch.root.map(|root| root.rsplit_once(':').unwrap().0.to_owned());
        (launch.rank, launch.ranks, launch.local_rank, host)
    }

    const SRUN: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 \
                        SLURM_STEP_NODELIST=gpu[07-08] SLURM_STEP_TASKS_PER_NODE=8(x2)";

    #[test]
    fn each_launcher_names_the_rank_and_where_to_meet() {
        assert_eq!(summary(SRUN), (9, 16, Some(1), Some("gpu07".to_owned())));
        // Batch scripts export these for PyTorch.
        assert_eq!(summary(&format!("{SRUN} MASTER_ADDR=a WORLD_SIZE=16")), summary(SRUN));
        let torchrun = format!(
            "{SRUN} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=fd00::1"
        );
        assert_eq!(summary(&torchrun), (3, 4, Some(1), Some("[fd00::1]".to_owned())));
        let mpirun = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE";
        assert_eq!(summary(&format!("{mpirun}=2")), (1, 2, None, Some("127.0.0.1".to_owned())));
        assert_eq!(summary(&format!("{mpirun}=1")), (1, 2, None, None));
    }

    #[test]
    fn a_batch_script_or_an_interactive_shell_is_no_launched_job() {
        assert_eq!(find("SLURM_PROCID=0 SLURM_NTASKS=16").unwrap(), None);
        assert_eq!(
            find("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=a").unwrap(),
            None
        );
    }

    #[test]
    fn a_bad_number_is_named() {
        let error = find("MASTER_ADDR=a WORLD_SIZE=2 RANK=first").unwrap_err();
        assert_eq!(error.to_string(), "torchrun's RANK is \"first\"");
    }

    #[test]
    fn host_lists_start_as_scontrol_expands_them() {
        for (list, first) in
            [("a,b[1-2]", "a"), ("n[003,007-009],m", "n003"), ("r[1-2]-n[4-5]x", "r1-n4x")]
        {
            assert_eq!(first_host(list), first);
        }
    }
}

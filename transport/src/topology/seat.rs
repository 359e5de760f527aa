//! A rank's place on its host, from which its NIC follows. Its rank in a group plays no part.

use genever_kernels::{Gpu, gpu_count};

use crate::error::Result;

/// Inner launchers come first: under Slurm, torchrun and mpirun leave srun's variables set.
const LOCAL_RANK_VARIABLES: &[&str] = &[
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
];

#[derive(Clone, Debug)]
pub(super) struct Seat {
    pub gpu: Option<VisibleGpu>,
    /// Its number among the job's ranks on this host, if that is known.
    pub local_rank: Option<usize>,
}

/// A GPU as CUDA shows it to this process.
#[derive(Clone, Debug)]
pub(super) struct VisibleGpu {
    pub pci_address: String,
    pub index: usize,
    /// How many GPUs the process sees.
    pub count: usize,
}

impl VisibleGpu {
    pub fn read(gpu: Gpu) -> Result<Self> {
        let count = gpu_count()?;
        let index = (0..count).take_while(|&index| !Gpu::new(index).is_ok_and(|it| it == gpu));
        Ok(Self { pci_address: gpu.pci_address()?, index: index.count(), count })
    }
}

/// Returns this process's number among the ranks of its host, if torchrun, mpirun or srun has set it.
pub fn launcher_local_rank() -> Option<usize> {
    find_local_rank(|name| std::env::var(name).ok())
}

fn find_local_rank(variable: impl Fn(&str) -> Option<String>) -> Option<usize> {
    for name in LOCAL_RANK_VARIABLES {
        let value = variable(name).unwrap_or_default();
        match value.trim().parse() {
            Ok(local_rank) => return Some(local_rank),
            // Training scripts set -1 to say that they have no launcher.
            Err(_) if matches!(value.trim(), "" | "-1") => {}
            // The variable is not Genever's, so its value must not end the job.
            Err(_) => tracing::warn!("{name}={value:?} is not a local rank, and is ignored"),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_with_a_number_gives_the_local_rank() {
        for (variables, expected) in [
            ("RANK=9", None),
            ("SLURM_LOCALID=5", Some(5)),
            ("SLURM_LOCALID=0 OMPI_COMM_WORLD_LOCAL_RANK=2", Some(2)),
            ("SLURM_LOCALID=0 OMPI_COMM_WORLD_LOCAL_RANK=0 LOCAL_RANK=3", Some(3)),
            ("LOCAL_RANK=-1 MPI_LOCALRANKID=4", Some(4)),
            ("LOCAL_RANK=first", None),
        ] {
            let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
            let variable = |name: &str| pairs().find(|it| it.0 == name).map(|it| it.1.to_owned());
            assert_eq!(find_local_rank(variable), expected, "{variables}");
        }
    }
}

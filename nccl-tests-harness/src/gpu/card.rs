//! Running a job on the virtual ConnectX, and reading what that has recorded.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::run::{Job, Site};

/// What the virtual ConnectX of one job has recorded.
pub(super) struct NicRecords {
    records: PathBuf,
}

/// Puts a job on a virtual ConnectX whose `link` is `infiniband` or `roce`.
pub(super) fn on_virtual_connectx<'a>(
    site: &Site,
    job: Job<'a>,
    link: &str,
) -> Result<(Job<'a>, NicRecords)> {
    let libraries = site.options.build.join("virtual-connectx");
    ensure!(
        libraries.join("libibverbs.so.1").exists(),
        "the virtual ConnectX is missing: run ci/virtual-connectx/build {}",
        libraries.display()
    );
    let records = job.folder().to_owned();
    let job = job
        .finding_libraries_in(libraries)?
        .with("VIRTUAL_CONNECTX_LINK", link)
        .with("VIRTUAL_CONNECTX_RECORD", &records)
        // Without a sysfs of the device's, NCCL learns neither GID types nor its distance to the GPU.
        .with("NCCL_NET_GDR_LEVEL", "SYS");
    let job = if link == "roce" { job.with("NCCL_IB_GID_INDEX", "3") } else { job };
    Ok((job, NicRecords { records }))
}

impl NicRecords {
    /// One of the counts that docs/virtual-connectx.md lists, summed over the job's processes.
    pub(super) fn count(&self, name: &str) -> Result<u64> {
        let mut counts = Vec::new();
        for entry in std::fs::read_dir(&self.records)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "counts") {
                let text = std::fs::read_to_string(&path)?;
                let mut lines = text.lines().filter_map(|line| line.split_once(' '));
                let (_, count) = lines
                    .find(|(its, _)| *its == name)
                    .with_context(|| format!("{} has no {name}", path.display()))?;
                counts.push(count.trim().parse::<u64>()?);
            }
        }
        ensure!(!counts.is_empty(), "no process used the virtual ConnectX");
        Ok(counts.iter().sum())
    }

    /// Requires a clean run in which the card moved at least `bytes` for `link`. Returns how many it moved.
    pub(super) fn require_carried(&self, link: &str, bytes: u64) -> Result<u64> {
        self.require_clean()?;
        let carried = self.count(if link == "mlx5" { "wqe_bytes" } else { "request_bytes" })?;
        ensure!(
            carried >= bytes,
            "the card carried {carried} bytes, and the job must have moved {bytes}"
        );
        Ok(carried)
    }

    /// Requires that no rule was broken and no queue pair failed.
    pub(super) fn require_clean(&self) -> Result<()> {
        for name in ["violations", "errors"] {
            let count = self.count(name)?;
            ensure!(count == 0, "the virtual ConnectX counted {count} {name}");
        }
        Ok(())
    }
}

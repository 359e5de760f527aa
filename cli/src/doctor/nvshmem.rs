//! The NVSHMEM that a job would load, and whether Genever would serve it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use genever_gin_abi::nvshmem::{HOST_LIBRARY, Release, SUPPORTED};

use super::finding::{Finding, State};
use super::libraries::{Loaded, find_pytorch, loaded_by_pytorch};

/// Checks the loader's NVSHMEM and PyTorch's. `aside` says why NVSHMEM would keep its own transport, if it would.
pub fn findings(aside: Option<&str>, limit: Duration) -> Vec<Finding> {
    const TOPIC: &str = "NVSHMEM";
    let of_system = match Loaded::ask(HOST_LIBRARY, limit) {
        Err(error) if error.to_string().starts_with(&format!("{HOST_LIBRARY}: cannot open")) => {
            State::Note.of(
                TOPIC,
                format!("the loader finds no {HOST_LIBRARY}; programs may bring their own"),
            )
        }
        loaded => judge(TOPIC, Path::new(HOST_LIBRARY), loaded, aside),
    };
    let of_pytorch = pytorch_nvshmem(limit)
        .map(|path| judge("PyTorch's NVSHMEM", &path, Loaded::ask(&path, limit), aside));
    [of_system].into_iter().chain(of_pytorch).collect()
}

/// The finding about PyTorch's NCCL says why, if there is no PyTorch to ask.
fn pytorch_nvshmem(limit: Duration) -> Option<PathBuf> {
    let torch = find_pytorch(limit).ok()?;
    let user = Some(torch.join("lib/libtorch_nvshmem.so")).filter(|user| user.is_file())?;
    loaded_by_pytorch(&torch, &user, ("nvshmem", HOST_LIBRARY), limit).ok()?
}

/// Nothing here is worse than a note, since only `--nvshmem` depends on it.
fn judge(topic: &str, name: &Path, loaded: Result<Loaded>, aside: Option<&str>) -> Finding {
    let (path, release) = match loaded {
        Ok(Loaded { path, nvshmem_release: Some(release), .. }) => (path, Release(release)),
        Ok(Loaded { path, .. }) => {
            return State::Note.of(topic, format!("{} gives no release", path.display()));
        }
        Err(error) => {
            return State::Note.of(topic, format!("{} cannot be used: {error:#}", name.display()));
        }
    };
    let found = format!("{release} at {}", path.display());
    match (aside, release.supported_major()) {
        (Some(aside), _) => State::Ok.of(topic, format!("{found}. {aside}")),
        (None, Some(major)) => State::Ok.of(
            topic,
            format!(
                "{found} takes Genever's transport, version {major}, under `genever run --nvshmem`"
            ),
        ),
        (None, None) => State::Note
            .of(topic, format!("{found} is not supported by `genever run --nvshmem`"))
            .remedy(format!("install one of {SUPPORTED} to use it")),
    }
}

#[cfg(test)]
mod tests {
    use genever_transport::LinkChoice;
    use genever_transport::survey::RdmaPort;

    use crate::doctor::System;
    use crate::doctor::roce::tests::port;
    use crate::nvshmem::aside;

    #[test]
    fn nvshmem_keeps_its_own_transport_only_where_that_can_work() {
        let overridden =
            ("/proc/driver/nvidia/params", "RegistryDwords: \"PeerMappingOverride=1;\"\n");
        let gdrcopy = ("/dev/gdrdrv", "");
        for (link, device, dma_buf, files, expected) in [
            (LinkChoice::Auto, "mlx5_0", true, &[overridden][..], true),
            (LinkChoice::Auto, "mlx5_0", true, &[gdrcopy], true),
            (LinkChoice::Auto, "mlx5_0", true, &[], false),
            (LinkChoice::Auto, "mlx5_0", false, &[overridden], false),
            (LinkChoice::Auto, "bnxt_re0", true, &[overridden], false),
            (LinkChoice::Verbs, "mlx5_0", true, &[overridden], false),
            (LinkChoice::Mlx5, "mlx5_0", false, &[], true),
        ] {
            let (system, _folder) = System::with(files);
            let ports =
                [RdmaPort { device: device.to_owned(), dma_buf, peer_memory: false, ..port(0) }];
            assert_eq!(
                aside(link, &ports, &system).is_some(),
                expected,
                "{link:?} {device} {files:?}"
            );
        }
    }
}

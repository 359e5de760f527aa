//! Choosing checks: by a named set, and by parts of their names.

use anyhow::{Result, ensure};

use super::Check;

/// A named set of checks.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Set {
    /// Every table, the drop-in and the device header on every link, in a few minutes. It needs NCCL
    /// 2.32.7 with all_reduce_perf, alltoall_perf and reduce_scatter_perf, and no PyTorch
    Quick,
}

/// `ci/pack-gpu-checks` requires the files that these checks need.
const QUICK: &[&str] = &[
    // The GIN table.
    "operations 2.32.7 local",
    "operations 2.32.7 tcp",
    "operations 2.32.7 owner adds",
    "alltoall 2.32.7 local 2 ranks",
    "gin plugin alone 2.32.7",
    "mlx5 operations gpu",
    "mlx5 alltoall 2.32.7 cpu",
    "mlx5 alltoall 2.32.7 recordless",
    "verbs alltoall 2.32.7 roce",
    "hosts 2x2 local",
    "hosts 2x2 tcp",
    // The RMA table.
    "put-signal 2.32.7 local",
    "put-signal 2.32.7 tcp",
    "mlx5 put-signal gpu",
    "verbs put-signal roce",
    "proxy backend 2.32.7 local",
    // The net table.
    "net table 2.32.7 tcp",
    "verbs net table roce",
    // The drop-in.
    "collectives all_reduce local 2 ranks graphs",
    "collectives all_reduce tcp 2 ranks plain",
    "collectives reduce_scatter local 3 ranks plain",
    "collectives alltoall tcp 3 ranks plain",
    "collectives windows local",
    "collectives contract tcp",
    "mlx5 all-reduce gpu",
    "verbs all-reduce roce",
    "cluster all_reduce tcp 2x2 graphs",
    "cluster reduce_scatter verbs 2x2 plain",
    "cluster alltoall mlx5 2x2 plain",
    // The device header.
    "device api local",
    "device api tcp",
    "mlx5 device api gpu",
    "mlx5 device api blueflame",
    "verbs device api roce",
    // What only a real GPU shows: memory ordering, a blocked context, and kernels that hold every SM.
    "faults ordering local",
    "faults ordering tcp",
    "faults exit tcp",
    "blocking 2.32.7 local",
    "patterns words held local",
    "patterns words held tcp",
    "patterns epilogue with mps local",
    "patterns memory local",
    "patterns segments host mlx5",
    "patterns segments gpu verbs",
];

/// Keeps the checks that are in `set`, and whose names contain one of `parts`. Without a set or
/// without parts, that condition is dropped. A part that matches no check is an error.
pub(super) fn select(
    mut checks: Vec<Check>,
    set: Option<Set>,
    parts: &[String],
) -> Result<Vec<Check>> {
    if let Some(Set::Quick) = set {
        checks.retain(|check| QUICK.contains(&check.name.as_str()));
    }
    for part in parts {
        let is_used = checks.iter().any(|check| check.name.contains(part));
        ensure!(is_used, "--only {part:?} selects no check");
    }
    if !parts.is_empty() {
        checks.retain(|check| parts.iter().any(|part| check.name.contains(part)));
    }
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::all_checks;

    fn names(set: Option<Set>, parts: &[&str]) -> Result<Vec<String>> {
        let parts: Vec<_> = parts.iter().map(|&part| part.to_owned()).collect();
        Ok(select(all_checks(), set, &parts)?.into_iter().map(|check| check.name).collect())
    }

    #[test]
    fn each_name_in_the_quick_set_is_one_check() {
        let mut selected = names(Some(Set::Quick), &[]).unwrap();
        let mut listed = QUICK.to_vec();
        selected.sort();
        listed.sort();
        assert_eq!(selected, listed);
    }

    /// A check's name holds its program and its link, and the check fails if another link carries the bytes.
    #[test]
    fn the_quick_set_covers_every_interface_on_every_link() {
        const LINKS: &[&str] = &["local", "tcp", "verbs", "mlx5"];
        let interfaces: [(&str, &[&str], &[&str]); 5] = [
            ("the GIN table", &["operations", "verbs alltoall"], LINKS),
            ("the RMA table", &["put-signal"], LINKS),
            // The net table uses TCP on `local`, and verbs on `mlx5`.
            ("the net table", &["net table"], &["tcp", "verbs"]),
            ("the drop-in", &["collectives all_reduce", "all-reduce"], LINKS),
            ("the device header", &["device api"], LINKS),
        ];
        for (interface, programs, links) in interfaces {
            let checks = names(Some(Set::Quick), programs).unwrap();
            for link in links {
                let is_on_link = |name: &String| name.split(' ').any(|word| word == *link);
                assert!(checks.iter().any(is_on_link), "no check has {interface} on {link}");
            }
        }
    }

    #[test]
    fn each_part_of_a_selection_must_match() {
        assert_eq!(names(None, &["faults idle"]).unwrap(), ["faults idle"]);
        assert!(names(None, &["faults idle", "renamed"]).is_err());
        assert!(names(Some(Set::Quick), &["faults idle"]).is_err());
    }
}

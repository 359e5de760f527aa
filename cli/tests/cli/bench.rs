//! The main job on one host.

use serde_json::Value;

use crate::support::{check_report, failed, genever, memory, succeeded};

fn run(arguments: &str) -> String {
    succeeded(genever(&format!("bench all-reduce {arguments}")).output().unwrap())
}

/// Vectors with fewer elements than ranks, and ones that no number of ranks divides.
fn sums_are_right(link: &str) {
    for ranks in [1, 2, 3, 8] {
        for sizes in [&[4, 8][..], &[1_200_004]] {
            let (least, most) = (sizes[0], sizes[sizes.len() - 1]);
            let report = run(&format!(
                "--ranks {ranks} --link {link} --min-bytes {least} --max-bytes {most} --json"
            ));
            check_report(&report, link, ranks, sizes);
        }
    }
}

#[test]
fn sums_are_right_on_local() {
    sums_are_right("local");
}

#[test]
fn sums_are_right_on_tcp() {
    sums_are_right("tcp");
}

#[test]
fn the_default_is_a_table_of_two_local_ranks() {
    let table = run("");
    let (comments, rows): (Vec<_>, Vec<_>) = table.lines().partition(|line| line.starts_with('#'));
    assert!(comments[0].ends_with("ranks: 2, link: local"), "{table}");
    assert!(comments[1].contains(if memory() == "gpu" { "GPU kernels" } else { "CPU threads" }));
    assert!(table.ends_with("# Wrong elements: 0 OK\n"), "{table}");
    assert_eq!(rows.len(), 22, "sizes double from 8 B to 16 MiB:\n{table}");
    for (index, row) in rows.iter().enumerate() {
        let cells: Vec<f64> = row.split_whitespace().map(|cell| cell.parse().unwrap()).collect();
        let [size, count, _time, _algbw, _busbw, wrong] = cells[..] else { panic!("{row}") };
        assert_eq!([size, count, wrong], [8 << index, 2 << index, 0].map(f64::from));
    }
}

#[test]
fn puts_are_measured_and_right_on_each_link() {
    for link in ["local", "tcp"] {
        for (benchmark, bytes) in
            [("latency", 12), ("rate --contexts 3 --ranks 1", 8), ("bandwidth --ranks 4", 20_001)]
        {
            let arguments = format!(
                "bench {benchmark} --link {link} --min-bytes {bytes} --max-bytes {bytes} --json"
            );
            let report: Value =
                serde_json::from_str(&succeeded(genever(&arguments).output().unwrap())).unwrap();
            let [row] = &report["rows"].as_array().unwrap()[..] else { panic!("{report}") };
            assert_eq!(
                (&report["link"], &row["bytes"], &row["wrong"]),
                (&link.into(), &bytes.into(), &0.into())
            );
            let [time, rate, bandwidth] =
                ["time_us", "million_per_s", "gb_s"].map(|key| row[key].as_f64().unwrap());
            assert!((time * rate - 1.0).abs() < 1e-9, "{row}");
            assert!((bandwidth * 1e3 / rate / f64::from(bytes) - 1.0).abs() < 1e-9, "{row}");
        }
    }
    failed(genever("bench latency --ranks 3").output().unwrap(), &["pairs", "3"]);
}

#[test]
fn ranks_that_a_launcher_starts_form_one_job() {
    let start = |rank: usize| {
        let job = [("MASTER_ADDR", "localhost"), ("WORLD_SIZE", "3"), ("LOCAL_WORLD_SIZE", "3")];
        let mut command = genever("bench all-reduce --max-bytes 8 --json");
        command
            .envs(job)
            .env("RANK", rank.to_string())
            .env("MASTER_PORT", std::process::id().to_string());
        command.spawn().unwrap()
    };
    let [first, second, third] =
        [0, 1, 2].map(start).map(|rank| succeeded(rank.wait_with_output().unwrap()));
    check_report(&first, "local", 3, &[8]);
    assert_eq!(second + &third, "");
}

#[test]
fn a_launcher_that_does_not_name_the_first_host_needs_a_root() {
    let job = [
        ("OMPI_COMM_WORLD_RANK", "1"),
        ("OMPI_COMM_WORLD_SIZE", "2"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "1"),
    ];
    failed(genever("bench latency").envs(job).output().unwrap(), &["mpirun", "--root HOST:PORT"]);
    failed(
        genever("bench latency --ranks 4").envs(job).output().unwrap(),
        &["has started 2 ranks"],
    );
}

#[test]
fn tuning_leaves_a_file_that_is_no_table_alone() {
    let path = format!("{}/no-table-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&path, "notes").unwrap();
    failed(
        genever(&format!("tune --ranks 1 --output {path}")).output().unwrap(),
        &[&path, "cannot be used"],
    );
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "notes");
    std::fs::remove_file(path).unwrap();
}

#[test]
fn sizes_take_suffixes() {
    check_report(&run("--min-bytes 1K --max-bytes 5KiB --json"), "local", 2, &[1024, 2048, 4096]);
}

#[test]
fn the_link_comes_from_the_option_or_else_the_environment() {
    for (option, link) in [("", "tcp"), ("--link LOCAL", "local")] {
        let mut command = genever(&format!("bench all-reduce --max-bytes 8 --json {option}"));
        let report = succeeded(command.env("GENEVER_LINK", " TCP ").output().unwrap());
        check_report(&report, link, 2, &[8]);
    }
}

//! The main job on one host.

use crate::support::{check_report, genever, memory, succeeded};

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

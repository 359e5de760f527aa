//! The figures that the seeded test prints. The ranks of all its jobs append them to one file.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

/// Adds to a figure. One whose name starts with `slowest` keeps its highest value instead.
pub fn record(name: &str, value: u128) {
    let path = std::env::var_os("FAULT_REPORT").unwrap();
    let mut file = std::fs::OpenOptions::new().append(true).open(path).unwrap();
    file.write_all(format!("{name}\t{value}\n").as_bytes()).unwrap();
}

/// Returns the figures in `report`, and removes that file.
pub fn take(report: &Path) -> BTreeMap<String, u128> {
    let mut figures = BTreeMap::<String, u128>::new();
    for line in std::fs::read_to_string(report).unwrap().lines() {
        let (name, value) = line.split_once('\t').unwrap();
        let (figure, value) =
            (figures.entry(name.to_owned()).or_default(), value.parse::<u128>().unwrap());
        *figure = if name.starts_with("slowest") { value.max(*figure) } else { *figure + value };
    }
    std::fs::remove_file(report).unwrap();
    figures
}

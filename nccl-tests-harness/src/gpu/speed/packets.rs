//! `genever bench packets`, which measures a plain socket beside the port in each run.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::record::{Record, median};
use crate::gpu::run::Site;

/// Each case's name and arguments. The first offers a little more than 25 Gbit/s, whether or not the port keeps up.
const CASES: [(&str, &str); 4] = [
    ("8000 B offered at 26 Gbit/s to 4 queues", "--bytes 8000 --queues 4 --gbit-s 26 --seconds 2"),
    ("8000 B to 4 queues", "--bytes 8000 --queues 4"),
    ("1000 B", "--bytes 1000"),
    ("1000 B without GRO", "--bytes 1000 --no-gro"),
];

#[derive(Deserialize)]
struct Report {
    memory: String,
    rows: [Row; 1],
    round_trip_us: f64,
    plain_round_trip_us: f64,
}

#[derive(Deserialize)]
struct Row {
    sent: u64,
    received: u64,
    dropped: u64,
    wrong: u64,
    gbit_s: f64,
    million_per_s: f64,
    plain_million_per_s: f64,
}

fn run(site: &Site, name: &str, arguments: &str) -> Result<Report> {
    let words = ["bench", "packets", "--json"].into_iter().chain(arguments.split(' '));
    let words: Vec<_> = words.map(OsString::from).collect();
    let output = site.stock_job(name, 1).each_rank(&site.options.build.join("genever"), &words)?;
    let json = output.text.lines().find(|line| line.starts_with('{'));
    let report: Report = serde_json::from_str(json.context("there is no report")?)?;
    let [Row { sent, received, dropped, wrong, .. }] = report.rows;
    ensure!(report.memory == "gpu", "the packets went to {} memory", report.memory);
    ensure!(
        wrong == 0 && received > 0 && received + dropped == sent,
        "of {sent} datagrams, {received} were received, {dropped} dropped and {wrong} wrong"
    );
    Ok(report)
}

pub fn beside_plain_sockets(site: &Site) -> Result<String> {
    let mut record = Record::default();
    let mut all = Vec::new();
    for (case, (name, arguments)) in CASES.into_iter().enumerate() {
        let runs = (0..site.options.runs).map(|at| run(site, &format!("{case}-{at}"), arguments));
        let reports = runs.collect::<Result<Vec<_>>>()?;
        let rows = || reports.iter().map(|report| &report.rows[0]);
        let ratios = rows().map(|row| row.million_per_s / row.plain_million_per_s);
        let figures = [
            ("Gbit/s", median(rows().map(|row| row.gbit_s))),
            ("times the plain loop", median(ratios)),
            ("dropped in all runs", rows().map(|row| row.dropped as f64).sum()),
        ];
        record.figures.extend(figures.map(|(unit, value)| (format!("{name}, {unit}"), value)));
        all.extend(reports);
    }
    let round_trips = [
        ("round trip to a kernel, us", median(all.iter().map(|it| it.round_trip_us))),
        ("round trip to a CPU echo, us", median(all.iter().map(|it| it.plain_round_trip_us))),
    ];
    record.figures.extend(round_trips.map(|(name, value)| (name.to_owned(), value)));
    record.keep(site, "packets")
}

//! `genever bench packets`.

use serde_json::Value;

use crate::command::{failed, genever, memory};
use crate::support::assert_holds;

/// The output of a run, whose only warnings may be of this machine's limit on socket buffers or of its load.
fn bench(arguments: &str) -> String {
    let output = genever(&format!("bench packets --seconds 0.05 {arguments}")).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    let is_of_machine = |it: &str| it.contains("net.core.rmem_max") || it.contains("that late");
    assert!(output.status.success() && errors.lines().all(is_of_machine), "{errors}");
    String::from_utf8(output.stdout).unwrap()
}

/// Checks a report's rows, and returns how many datagrams were dropped.
fn dropped(arguments: &str, sizes: &[u64]) -> u64 {
    let report: Value = serde_json::from_str(&bench(&format!("--json {arguments}"))).unwrap();
    assert_eq!(report["memory"], memory());
    let is_positive = |value: &Value| value.as_f64().unwrap() > 0.0;
    assert!(is_positive(&report["round_trip_us"]) && is_positive(&report["plain_round_trip_us"]));
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), sizes.len());
    let check = |(row, &size): (&Value, &u64)| {
        let [bytes, sent, received, dropped, wrong] =
            ["bytes", "sent", "received", "dropped", "wrong"].map(|key| row[key].as_u64().unwrap());
        assert_eq!((bytes, received + dropped, wrong), (size, sent, 0), "{row}");
        let [gbits, millions] = ["gbit_s", "million_per_s"].map(|key| row[key].as_f64().unwrap());
        assert!((gbits * 1e9 / (millions * 1e6) - 8.0 * bytes as f64).abs() < 1e-3, "{row}");
        assert!(received > 0 && is_positive(&row["plain_million_per_s"]), "{row}");
        dropped
    };
    rows.iter().zip(sizes).map(check).sum()
}

#[test]
fn by_default_nothing_is_dropped() {
    assert_eq!(dropped("", &[64, 1000, 8000]), 0);
    assert_eq!(dropped("--queues 2 --no-gro --bytes 8,1003", &[8, 1003]), 0);
}

#[test]
fn at_an_offered_rate_every_datagram_is_accounted_for() {
    dropped("--bytes 1000 --gbit-s 1000", &[1000]);
}

#[test]
fn the_table_says_where_it_ran() {
    let text = bench("--bytes 100");
    assert_holds(&text, if memory() == "gpu" { "by a kernel, on " } else { "on host memory" });
    assert_holds(&text, "# Wrong datagrams: 0 OK\n");
}

#[test]
fn bad_arguments_are_refused() {
    for (arguments, part) in [("--bytes 7", "8..=65507"), ("--gbit-s nan", "expected a number")] {
        failed(genever(&format!("bench packets {arguments}")).output().unwrap(), &[part]);
    }
}

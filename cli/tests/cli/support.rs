//! Starting the command, and reading its report.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

/// What the report must say of the memory.
pub fn memory() -> &'static str {
    let is_emulated = std::env::var("HARNESS_MEMORY").is_ok_and(|value| value == "emulated-gpu");
    if is_emulated { "gpu" } else { "host" }
}

/// A program with a time limit and none of the caller's settings, behind the command `prefix`.
pub fn behind(prefix: &[String], program: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", "300"]).args(prefix).arg(program);
    for (name, _) in std::env::vars_os() {
        if ["GENEVER_", "NCCL_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    command.env("GENEVER_MEMORY", if memory() == "gpu" { "auto" } else { "host" });
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn genever_behind(prefix: &[String], arguments: &str) -> Command {
    let mut command = behind(prefix, env!("CARGO_BIN_EXE_genever"));
    command.args(arguments.split_whitespace());
    command
}

pub fn genever(arguments: &str) -> Command {
    genever_behind(&[], arguments)
}

/// The standard output of a run that succeeded without a warning.
#[track_caller]
pub fn succeeded(output: Output) -> String {
    let errors = String::from_utf8_lossy(&output.stderr);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && errors.is_empty(), "{}\n{text}{errors}", output.status);
    text
}

/// Asserts that a run ended in an error, and not a crash, whose message holds all of `parts`.
#[track_caller]
pub fn failed(output: Output, parts: &[&str]) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}\n{errors}", output.status);
    assert!(parts.iter().all(|part| errors.contains(part)), "{parts:?} is not in:\n{errors}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "");
}

/// Checks the whole of a JSON report, whose sizes must be `sizes`.
#[track_caller]
pub fn check_report(text: &str, link: &str, ranks: usize, sizes: &[u64]) {
    let keys = |value: &Value| {
        let mut keys: Vec<_> = value.as_object().unwrap().keys().cloned().collect();
        keys.sort();
        keys
    };
    let report: Value = serde_json::from_str(text).unwrap();
    assert_eq!(keys(&report), ["hosts", "link", "memory", "ranks", "rows"]);
    assert_eq!((report["link"].as_str(), report["memory"].as_str()), (Some(link), Some(memory())));
    assert_eq!(report["ranks"], ranks);
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect::<Vec<_>>(), sizes);
    for row in rows {
        assert_eq!(
            keys(row),
            ["busbw_gb_s", "bytes", "bytes_between_hosts", "calls", "time_us", "wrong"]
        );
        assert_eq!(row["wrong"], 0, "{row}");
        let [bytes, time, bandwidth] =
            ["bytes", "time_us", "busbw_gb_s"].map(|key| row[key].as_f64().unwrap());
        // The definition in nccl-tests' PERFORMANCE.md.
        let expected = bytes / (time * 1e3) * (2 * (ranks - 1)) as f64 / ranks as f64;
        assert!(time > 0.0 && (bandwidth - expected).abs() <= 1e-6 * expected, "{row}");
    }
}

/// Builds a shared library from C source.
pub fn compile(library: &Path, source: &str, options: &[&str]) {
    std::fs::create_dir_all(library.parent().unwrap()).unwrap();
    let file = library.with_extension("c");
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([library, &file]).args(options);
    assert!(compiler.status().unwrap().success());
}

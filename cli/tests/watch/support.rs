//! What several scenarios share.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use genever_harness::tables::{Rank, log, wait_for};
use serde_json::Value;

/// `genever` with a time limit.
pub fn genever(arguments: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", "120", env!("CARGO_BIN_EXE_genever")]);
    command.args(arguments.split_whitespace()).env("GENEVER_MEMORY", "host");
    command.env_remove("NCCL_DEBUG").stdin(Stdio::null());
    command
}

/// The standard output of a command that succeeds without a warning.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{}\n{errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// What `genever top --json` says of one process.
pub fn report_on(pid: u32) -> Value {
    let text = output_of(&mut genever(&format!("top --json --queues --pid {pid}")));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["version"], 1);
    report
}

/// The counters of this process. On a crowded machine it may take several tries to answer in time.
pub fn own_counters() -> Value {
    let answer = || report_on(std::process::id())["processes"].get(0).cloned();
    wait_for("this process to answer", answer)
}

/// The numbers that an object has under these keys.
#[track_caller]
pub fn numbers<const N: usize>(object: &Value, keys: [&str; N]) -> [u64; N] {
    keys.map(|key| object[key].as_u64().unwrap_or_else(|| panic!("no {key} in {object}")))
}

/// The one element of an array that has this value under this key.
#[track_caller]
pub fn find(array: &Value, key: &str, value: impl Into<Value>) -> Value {
    let value = value.into();
    let found: Vec<_> = array.as_array().unwrap().iter().filter(|it| it[key] == value).collect();
    assert_eq!(found.len(), 1, "{key} {value} in {array}");
    found[0].clone()
}

/// Waits for this many warnings, and takes them.
#[track_caller]
pub fn await_warnings<const N: usize>() -> [String; N] {
    let mut warnings = Vec::new();
    wait_for("warnings", || {
        warnings.extend(log::take_warnings());
        (warnings.len() >= N).then_some(())
    });
    warnings.try_into().unwrap()
}

#[track_caller]
pub fn assert_holds(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} is not in:\n{text}");
}

/// Every rank's process id.
pub fn pids(rank: &Rank) -> Vec<u32> {
    let all = rank.all_gather(&std::process::id().to_ne_bytes());
    all.into_iter().map(|bytes| u32::from_ne_bytes(bytes.try_into().unwrap())).collect()
}

/// Keeps a process of the job stopped until this is dropped.
pub struct Stopped(u32);

impl Stopped {
    pub fn new(pid: u32) -> Self {
        signal(pid, libc::SIGSTOP);
        let is_stopped = |task: std::io::Result<std::fs::DirEntry>| {
            std::fs::read_to_string(task.unwrap().path().join("status"))
                .map_or(true, |status| status.contains("T (stopped)"))
        };
        let tasks = || std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        wait_for("a process to stop", || tasks().all(is_stopped).then_some(()));
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        signal(self.0, libc::SIGCONT);
    }
}

pub fn signal(pid: u32, signal: i32) {
    // SAFETY: this touches no memory.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

/// A folder of the current test, which its first process empties.
pub fn folder() -> PathBuf {
    let test = std::thread::current().name().unwrap().replace("::", "-");
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(test);
    if is_first_process() {
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(&folder).unwrap();
    }
    folder
}

/// Whether this is the test's own process, and not one of its ranks.
pub fn is_first_process() -> bool {
    std::env::var_os("HARNESS_ROLE").is_none()
}

//! What a site's settings, limits and neighbours do to a job.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use genever_harness::skip_outside_ci;

use crate::support::{check_report, failed, genever, genever_behind, succeeded};

fn behind(prefix: &str, arguments: &str) -> Command {
    genever_behind(&prefix.split(' ').map(str::to_owned).collect::<Vec<_>>(), arguments)
}

#[test]
fn the_environment_beats_the_named_file_which_replaces_the_users() {
    let home = tempfile::tempdir().unwrap();
    let named = home.path().join("job.conf");
    std::fs::write(home.path().join(".nccl.conf"), "# Mine.\r\nGENEVER_LINK=tcp\r\n").unwrap();
    std::fs::write(&named, "GENEVER_TIMEOUT=60\n").unwrap();
    let run = |variable: Option<(&str, &str)>, link| {
        let mut command = genever("bench all-reduce --min-bytes 8 --max-bytes 8 --json");
        let output = command.env("HOME", home.path()).envs(variable).output().unwrap();
        check_report(&succeeded(output), link, 2, &[8]);
    };
    run(None, "tcp");
    run(Some(("GENEVER_LINK", "local")), "local");
    run(Some(("NCCL_CONF_FILE", named.to_str().unwrap())), "local");
}

#[test]
fn a_setting_for_a_link_that_is_not_in_use_stops_nothing() {
    let mut command = genever("bench all-reduce --min-bytes 8 --max-bytes 8 --json");
    command.envs([("NCCL_IB_DISABLE", "1"), ("NCCL_IB_TIMEOUT", "60"), ("NCCL_IB_TC", "high")]);
    check_report(&succeeded(command.output().unwrap()), "local", 2, &[8]);
}

#[test]
fn port_checks_at_the_root_are_passed_over() {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let rank = |rank| {
        let options = format!("--min-bytes 8 --max-bytes 8 --json --root {root} --rank {rank}");
        let mut command = genever(&format!("bench all-reduce {options}"));
        command.env("NCCL_SOCKET_IFNAME", "=lo").spawn().unwrap()
    };
    let first = rank(0);
    let connect = || {
        let pause = |_: &_| std::thread::sleep(Duration::from_millis(20));
        (0..3000).inspect(pause).find_map(|_| TcpStream::connect(root).ok()).unwrap()
    };
    drop(connect());
    connect().write_all(b"GET /healthz HTTP/1.1\r\n\r\n").unwrap();
    let _silent = connect();
    assert_eq!(succeeded(rank(1).wait_with_output().unwrap()), "");
    check_report(&succeeded(first.wait_with_output().unwrap()), "local", 2, &[8]);
}

#[test]
fn vectors_that_fit_only_once_are_refused() {
    let mut command =
        behind("prlimit --as=2500000000", "bench all-reduce --ranks 1 --min-bytes 640M --json");
    command.envs([("GENEVER_MEMORY", "host"), ("MALLOC_ARENA_MAX", "1")]);
    failed(command.output().unwrap(), &["checking the results needs 1342177280 more bytes"]);
}

#[test]
fn a_trace_ends_whole_at_the_limit_on_file_sizes() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    let mut command =
        behind("prlimit --fsize=3000", "bench all-reduce --ranks 1 --link tcp --max-bytes 1K");
    let output =
        command.env("GENEVER_MEMORY", "host").env("GENEVER_TRACE", &file).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.contains("it has reached `ulimit -f`"), "{output:?}");
    let events: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert!(events.is_array());
}

#[test]
fn shared_memory_beyond_the_limit_on_file_sizes_is_an_error_and_no_signal() {
    let mut command =
        behind("prlimit --fsize=3000", "bench all-reduce --link local --max-bytes 8 --json");
    failed(command.env("GENEVER_MEMORY", "host").output().unwrap(), &["beyond `ulimit -f`"]);
}

/// In a user namespace even root has an ordinary user's limit on descriptors in flight. These ranks pass 1,560
/// at once, and 128 ranks pass 16,256.
#[test]
fn an_ordinary_user_runs_more_local_ranks_than_fit_in_flight() {
    if !Command::new("unshare").args(["--user", "true"]).status().is_ok_and(|it| it.success()) {
        return skip_outside_ci("it needs user namespaces");
    }
    let mut command = behind(
        "unshare --map-root-user prlimit --nofile=256",
        "bench all-reduce --ranks 40 --min-bytes 160 --max-bytes 160 --json",
    );
    command.envs([("GENEVER_MEMORY", "host"), ("NCCL_SOCKET_IFNAME", "=lo")]);
    let report = succeeded(command.output().unwrap());
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!((&report["link"], &report["rows"][0]["wrong"]), (&"local".into(), &0.into()));
}

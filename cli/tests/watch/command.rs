//! How `genever top` and `genever metrics` print.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

use genever_harness::skip;
use genever_harness::tables::{Contexts, Group, Job, Table, Wqe, wait_for};
use serde_json::{Value, json};

use crate::support::{assert_holds, genever, output_of, own_counters, signal};

const AWKWARD_NAME: &str = "a \"b\" \\ c\nd\x1b[31m";

/// Runs `look`, which gets its process id, in a job that has made three puts of 4,000 bytes.
fn with_traffic(look: impl Fn(u32)) {
    Job::new(1).once().env("SLURM_JOB_ID", AWKWARD_NAME).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(8000));
        let put = |_| Wqe::write(window.local(0), window.remote(0, 4000), 4000);
        contexts.gin(0).queue(0).post(&[0; 3].map(put));
        contexts.gin(0).flush();
        own_counters();
        look(std::process::id());
    });
}

#[test]
fn piped_output_is_plain_and_ends_with_its_reader() {
    with_traffic(|pid| {
        let table = output_of(&mut genever(&format!("top --once --queues -d 0.1 --pid {pid}")));
        assert!(!table.contains(|it: char| it.is_control() && it != '\n'), "{table:?}");
        let words: Vec<_> = table.split_whitespace().collect();
        let parts = ["group 1 to 0, local 0 0 3 12.0k 0 0 0 0", "context 0 queue", "rank 0, pid"];
        assert_holds(&words.join(" "), &parts);
        let other = output_of(&mut genever(&format!("top --once --job other --pid {pid}")));
        assert_holds(&other, &["No such process"]);

        let mut top = genever(&format!("top -d 0.1 --pid {pid}"));
        let mut top = top.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(top.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.filter(|line| line.starts_with("job ")).take(3).count(), 3);
        let ended = top.wait_with_output().unwrap();
        assert!(matches!(ended.status.code(), Some(0 | 1)) && ended.stderr.is_empty(), "{ended:?}");
    });
}

#[test]
fn on_a_terminal_it_redraws_within_the_screen_and_changes_no_mode() {
    with_traffic(|pid| {
        let (mut ours, mut theirs) = (0, 0);
        let size = libc::winsize { ws_row: 4, ws_col: 50, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the outputs are locals, and get new descriptors.
        let (mut screen, terminal) = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), &size), 0);
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let modes = || format!("{:?}", rustix::termios::tcgetattr(&terminal).unwrap());
        let before = modes();
        // A job in a shell's background inherits that Ctrl-C is ignored.
        let mut top = Command::new("env");
        top.args(["--default-signal=INT", env!("CARGO_BIN_EXE_genever")]);
        top.args(["top", "-d", "0.1", "--pid", &pid.to_string()]).env("TERM", "xterm");
        let mut top = top
            .stdin(terminal.try_clone().unwrap())
            .stdout(terminal.try_clone().unwrap())
            .spawn()
            .unwrap();
        let mut text = String::new();
        while text.matches("\x1b[J").count() < 3 {
            let mut bytes = [0; 4096];
            let length = screen.read(&mut bytes).unwrap();
            text += std::str::from_utf8(&bytes[..length]).unwrap();
        }
        signal(top.id(), libc::SIGINT);
        assert_eq!(top.wait().unwrap().signal(), Some(libc::SIGINT));
        assert_eq!(modes(), before);

        let frame =
            text.split("\x1b[H").nth(2).unwrap().replace("\x1b[K", "").replace("\x1b[J", "");
        assert!(!frame.contains('\x1b'), "{frame:?}");
        assert!(frame.lines().count() < 4 && frame.lines().all(|it| it.len() < 50), "{frame}");
        assert_holds(&frame, &["rank 0", "more lines"]);
    });
}

#[test]
fn prometheus_s_own_parser_reads_the_metrics() {
    const PARSE: &str = "
import json, sys
from prometheus_client.parser import text_string_to_metric_families as parse
print(json.dumps([[f.type, s.name, s.labels, s.value] for f in parse(sys.stdin.read()) for s in f.samples]))";
    let python = |script| {
        let mut command = Command::new("/usr/bin/python3");
        command.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    };
    if !python("import prometheus_client").output().is_ok_and(|it| it.status.success()) {
        return skip("it needs the package python3-prometheus-client");
    }
    with_traffic(|pid| {
        let text = output_of(&mut genever(&format!("metrics --queues --pid {pid}")));
        let mut parser = python(PARSE).spawn().unwrap();
        parser.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        let samples: Vec<Value> =
            serde_json::from_slice(&parser.wait_with_output().unwrap().stdout).unwrap();
        let labels = json!({
            "pid": pid.to_string(), "job_id": AWKWARD_NAME, "rank": "0", "group": "1", "peer": "0", "link": "local",
        });
        for sample in [
            json!(["counter", "genever_peer_bytes_total", labels, 12_000.0]),
            json!(["counter", "genever_peer_operations_total", labels, 3.0]),
            json!(["gauge", "genever_peer_in_flight", labels, 0.0]),
            json!(["gauge", "genever_processes", {}, 1.0]),
        ] {
            assert!(samples.contains(&sample), "{sample} is not in:\n{text}");
        }
        assert!(samples.iter().any(|it| it[1] == "genever_queue_bytes_total" && it[3] == 12_000.0));
    });
}

#[test]
fn on_mlx5_no_byte_count_is_shown() {
    Job::new(1).on("mlx5").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(8000));
        contexts.gin(0).queue(0).post(&[Wqe::write(window.local(0), window.remote(0, 4000), 4000)]);
        contexts.gin(0).flush();
        let peer = wait_for("the counts", || own_counters()["groups"][0]["peers"].get(0).cloned());
        assert_eq!((&peer["operations"], &peer["bytes_unmeasured"]), (&json!(1), &json!(true)));
        let options = format!("--queues --pid {}", std::process::id());
        let table = output_of(&mut genever(&format!("top --once -d 0.1 {options}")));
        let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(words.matches(" 0 - 1 - 0 0 0 0").count(), 2, "{table}");
        let metrics = output_of(&mut genever(&format!("metrics {options}")));
        assert!(metrics.contains("peer_operations_total") && !metrics.contains("bytes_total"));
    });
}

#[test]
fn a_bad_interval_is_refused_with_the_range() {
    for interval in ["0", "nan", "soon", "1e9"] {
        let output = genever(&format!("top --interval {interval}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_holds(&String::from_utf8_lossy(&output.stderr), &[interval, "from 0.1 to 3600"]);
    }
}

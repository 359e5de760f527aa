//! Finding processes and asking them, when one side is stopped, slow, foreign or dead.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use genever_harness::skip;
use genever_harness::tables::{Group, Job, Table, wait_until};
use serde_json::json;

use crate::support::{
    Stopped, assert_holds, genever, output_of, own_counters, pids, report_on, signal,
};

const NOBODY: u32 = 65_534;

fn prefix(pid: u32) -> String {
    format!("genever-watch-{}-{pid}-", rustix::process::geteuid().as_raw())
}

/// The name on which a process listens.
fn socket_of(pid: u32) -> Option<String> {
    let table = std::fs::read("/proc/net/unix").unwrap();
    let table = String::from_utf8_lossy(&table);
    let mut names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    names.find(|name| name.starts_with(&prefix(pid))).map(str::to_owned)
}

fn address(name: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(name).unwrap()
}

#[test]
fn a_process_is_listed_while_it_has_a_communicator() {
    Job::new(1).once().env("SLURM_JOB_ID", "4711").env("RANK", "12").run(|rank| {
        let pid = std::process::id();
        let nothing = json!({"version": 1, "processes": [], "silent": []});
        for _ in 0..2 {
            assert_eq!(report_on(pid), nothing);
            let _group = Group::connect(rank, Table::LATEST);
            let shown = own_counters();
            assert_eq!(
                [&shown["pid"], &shown["job"], &shown["rank"]],
                [&json!(pid), &json!("4711"), &json!(12)]
            );
        }
        assert_eq!(socket_of(pid), None);
    });
}

#[test]
fn a_stopped_process_is_named_and_hides_no_other() {
    Job::new(2).once().run(|rank| {
        let (_group, pids) = (Group::connect(rank, Table::LATEST), pids(rank));
        if rank.me == 0 {
            let _stopped = Stopped::new(pids[1]);
            let both = format!("--pid {},{}", pids[0], pids[1]);
            let up = |pid, up| format!("genever_process_up{{pid=\"{pid}\"}} {up}\n");
            let metrics = output_of(&mut genever(&format!("metrics {both}")));
            assert_holds(&metrics, &[&up(pids[0], 1), &up(pids[1], 0)]);
            let table = output_of(&mut genever(&format!("top --once -d 0.1 {both}")));
            assert_holds(&table, &["rank 0", &format!("pid {}: it does not answer", pids[1])]);
        }
        rank.barrier();
    });
}

#[test]
fn clients_that_dawdle_or_talk_nonsense_cost_little_and_are_dropped() {
    Job::new(1).once().run(|rank| {
        let _group = Group::connect(rank, Table::LATEST);
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (start, name) = (descriptors(), socket_of(std::process::id()).unwrap());
        let mut clients: Vec<_> =
            (0..100).map(|_| UnixStream::connect_addr(&address(&name)).unwrap()).collect();
        for client in clients.iter_mut().step_by(3) {
            // It may have been dropped already.
            let _ = client.write(b"GET / HTTP/1.0\r\n\r\n");
        }
        own_counters();
        assert!(descriptors() <= start + clients.len() + 17);
        for client in &mut clients {
            assert_eq!(client.read(&mut [0]).unwrap_or(0), 0);
        }
        wait_until("descriptors to close", || descriptors() == start + clients.len());
    });
}

#[test]
fn an_answer_that_is_endless_garbled_or_newer_is_refused() {
    // No process has these ids.
    let first = (1 << 23) + 4 * std::process::id();
    for (pid, answer, repeats, reason) in [
        (first, "x".repeat(1 << 20), 1000, "too long"),
        (first + 1, "[1, 2\n".to_owned(), 1, "cannot be read"),
        (first + 2, "{\"version\": 2, \"process\": 5}\n".to_owned(), 1, "format 2"),
    ] {
        let listener = UnixListener::bind_addr(&address(&format!("{}0", prefix(pid)))).unwrap();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let _ = client.read(&mut [0]);
                let _ = (0..repeats).try_for_each(|_| client.write_all(answer.as_bytes()));
            }
        });
        wait_until(reason, || {
            report_on(pid)["silent"][0]["reason"].as_str().unwrap().contains(reason)
        });
    }
}

#[test]
fn another_user_can_neither_ask_nor_answer() {
    const ASK: &str = "
import socket, sys
s = socket.socket(socket.AF_UNIX); s.connect('\\0' + sys.argv[1])
try: s.send(b's'); print(len(s.recv(9)))
except OSError: print(0)";
    const ANSWER: &str = "
import socket, sys
s = socket.socket(socket.AF_UNIX); s.bind('\\0' + sys.argv[1]); s.listen(); print(flush=True)
c = s.accept()[0]; print(len(c.recv(1)))";
    if !rustix::process::geteuid().is_root() {
        return skip("only root can start a process as another user");
    }
    Job::new(1).once().run(|rank| {
        let python = |user, script: &str, name: &str| {
            let mut command = Command::new("timeout");
            command.args(["60", "/usr/bin/python3", "-c", script, name]).uid(user).current_dir("/");
            command
        };
        let _group = Group::connect(rank, Table::LATEST);
        let name = socket_of(std::process::id()).unwrap();
        assert_eq!(output_of(&mut python(0, ASK, &name)), "9\n");
        assert_eq!(output_of(&mut python(NOBODY, ASK, &name)), "0\n");

        let pid = (1 << 23) + 4 * std::process::id();
        let mut impostor = python(NOBODY, ANSWER, &format!("{}0", prefix(pid)));
        let mut impostor = impostor.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(impostor.stdout.take().unwrap()).lines();
        lines.next();
        assert_eq!(report_on(pid), json!({"version": 1, "processes": [], "silent": []}));
        assert_eq!(lines.next().unwrap().unwrap(), "0", "it was asked");
        impostor.wait().unwrap();
    });
}

#[test]
fn a_killed_process_leaves_no_name_though_its_child_lives() {
    Job::new(2).once().victim(1).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        group.expect_faults();
        // SAFETY: the child makes only system calls.
        let child = unsafe {
            let child = if rank.me == 1 { libc::fork() } else { -1 };
            if child == 0 {
                for standard in 0..3 {
                    libc::close(standard);
                }
                libc::sleep(100);
                libc::_exit(0);
            }
            child
        };
        let child =
            u32::from_ne_bytes(rank.all_gather(&child.to_ne_bytes())[1][..].try_into().unwrap());
        let victim = pids(rank)[1];
        assert!(socket_of(victim).is_some());
        own_counters();
        rank.barrier();
        if rank.me == 1 {
            rank.die();
        }
        wait_until("the name to go", || socket_of(victim).is_none());
        signal(child, libc::SIGKILL);
        drop(group);
        genever_harness::tables::log::take_warnings();
    });
}

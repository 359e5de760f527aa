//! `GENEVER_TRACE`.

use std::collections::BTreeSet;
use std::path::Path;

use genever_harness::tables::{
    Contexts, Group, Job, Kind, Net, NetTable, Request, Table, Wqe, log, wait_until,
};
use serde_json::Value;

use crate::support::{assert_holds, folder, genever, is_first_process, output_of};

const BENCH: &str = "bench all-reduce --ranks 3 --min-bytes 4K --max-bytes 4K";

/// `None` while the file is being written.
fn events(file: &Path) -> Option<Vec<Value>> {
    serde_json::from_slice(&std::fs::read(file).unwrap()).ok()
}

fn traces(folder: &Path) -> Vec<Vec<Value>> {
    let files = std::fs::read_dir(folder).unwrap();
    files.map(|file| events(&file.unwrap().path()).unwrap()).collect()
}

fn named<'a>(events: &'a [Value], phase: &str, name: &str) -> Vec<&'a Value> {
    let fits = |it: &&Value| it["ph"] == phase && it["name"].as_str().unwrap_or("").contains(name);
    events.iter().filter(fits).collect()
}

#[test]
fn ranks_that_are_given_one_name_each_write_a_whole_trace() {
    let folder = folder();
    std::fs::write(folder.join("trace.json"), "left by an earlier run".repeat(100_000)).unwrap();
    // Counters are sampled ten times a second, and each repeat takes about as long.
    let mut bench = genever(&format!("{BENCH} --repeat 10"));
    output_of(bench.env("GENEVER_TRACE", folder.join("trace.json")));
    let traces = traces(&folder);
    let pids: BTreeSet<_> = traces.iter().flatten().map(|it| it["pid"].as_u64().unwrap()).collect();
    assert_eq!((traces.len(), pids.len()), (3, 3));
    for events in &traces {
        assert_eq!(named(events, "B", "").len(), named(events, "E", "").len());
        assert_eq!(named(events, "B", "all ranks: connect").len(), 1);
        assert!(!named(events, "C", "group 1 peer").is_empty());
        let calls = named(events, "X", "all-reduce");
        assert_eq!(calls.len(), named(&traces[0], "X", "all-reduce").len());
        assert!(!calls.is_empty() && calls.iter().all(|it| it["args"]["bytes"] == 4096));
    }
}

#[test]
fn a_name_can_hold_the_host_and_the_process() {
    let folder = folder();
    output_of(genever(BENCH).env("GENEVER_TRACE", folder.join("%h-%p-100%%.json")));
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let traces = traces(&folder);
    assert_eq!(traces.len(), 3);
    for events in traces {
        let pid = &events[0]["args"]["pid"];
        assert!(folder.join(format!("{}-{pid}-100%.json", host.trim())).exists());
    }
}

#[test]
fn a_file_that_cannot_be_written_is_refused_by_name() {
    let folder = folder();
    for (path, cause) in [
        (folder.join("missing/trace.json"), "No such file or directory"),
        (folder, "Is a directory"),
        ("/dev/null".into(), "not a regular file"),
    ] {
        let output = genever(BENCH).env("GENEVER_TRACE", &path).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        let parts = ["GENEVER_TRACE", path.to_str().unwrap(), cause];
        assert_holds(&String::from_utf8_lossy(&output.stderr), &parts);
    }
}

#[test]
fn a_killed_process_leaves_a_trace_with_its_messages_faults_and_reports() {
    let file = folder().join("trace.json");
    Job::new(1).once().victim(0).env("GENEVER_TRACE", &file).run(|rank| {
        let (net, group) = (Net::new(rank, NetTable::V12), Group::connect(rank, Table::LATEST));
        let (sender, receiver) = net.ring();
        let [message, room] = [&sender, &receiver].map(|end| end.buffer(Kind::Heap, &[0; 321]));
        Request::wait_all([receiver.receive(&room), sender.send(&message, 0)]);

        let (contexts, window) = (Contexts::small(&group), group.window(1000));
        group.expect_faults();
        Contexts::small(&group).gin(0).count(0, 5, 0);
        contexts.gin(0).queue(0).post(&[Wqe::write(window.local(0), window.remote(0, 0), 1001)]);
        let track = format!("context 0 queue {:#x}", contexts.gin(0).queue(0).number());
        for (phase, name) in [("i", "fault"), ("C", &track)] {
            wait_until(name, || {
                events(&file).is_some_and(|it| !named(&it, phase, name).is_empty())
            });
        }
        log::take_warnings();
        rank.die();
    });
    if is_first_process() {
        let events = events(&file).unwrap();
        let text = |name| named(&events, "i", name)[0]["args"]["text"].as_str().unwrap();
        assert_holds(text("fault"), &["put of 1001 bytes"]);
        assert_holds(text("stall"), &["closed with work incomplete", "WAIT for WQE 5"]);
        assert_eq!(named(&events, "B", "registering 1000 bytes").len(), 1);
        for name in ["net send", "net receive"] {
            assert_eq!(named(&events, "b", name)[0]["args"]["bytes"], 321);
        }
    }
}

//! Processes in containers with host networking, which all have pid 1.

use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};

use genever_harness::skip_outside_ci;
use genever_harness::tables::wait_for;
use serde_json::Value;

use crate::support::{Stopped, assert_holds, folder, genever, output_of};

/// A job of one rank in a PID namespace of its own, until this is dropped.
struct Container(Child);

impl Container {
    fn unshare() -> Command {
        let mut command = Command::new("unshare");
        command.args(["--map-current-user", "--pid", "--fork", "--kill-child"]);
        command
    }

    fn start(job: &str, trace: &std::path::Path) -> Self {
        let mut command = Self::unshare();
        command.arg(env!("CARGO_BIN_EXE_genever"));
        command.args("bench all-reduce --ranks 1 --max-bytes 4K --repeat 255".split(' '));
        command.envs([("SLURM_JOB_ID", job), ("GENEVER_MEMORY", "host")]);
        command.env("GENEVER_TRACE", trace).stdin(Stdio::null()).stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    /// The rank's process id outside of the container.
    fn outer_pid(&self) -> u32 {
        let children = format!("/proc/{0}/task/{0}/children", self.0.id());
        std::fs::read_to_string(children).unwrap().trim().parse().unwrap()
    }

    fn namespace(&self) -> u64 {
        let link = std::fs::read_link(format!("/proc/{}/ns/pid", self.outer_pid())).unwrap();
        link.to_str().unwrap().trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn equal_pids_are_told_apart_in_top_the_metrics_and_traces() {
    if !Container::unshare().arg("true").status().is_ok_and(|status| status.success()) {
        return skip_outside_ci("it needs PID namespaces");
    }
    let (job, folder) = (format!("containers-{}", std::process::id()), folder());
    let containers = [(); 2].map(|()| Container::start(&job, &folder.join("trace.json")));
    let ask = |command: &str| output_of(&mut genever(&format!("{command} --pid 1 --job {job}")));
    let shown = wait_for("both processes", || {
        let report: Value = serde_json::from_str(&ask("top --json")).unwrap();
        report["processes"].as_array().filter(|all| all.len() == 2).cloned()
    });
    let [first, second] = containers.each_ref().map(Container::namespace);
    let namespaces = shown.iter().map(|it| it["pid_namespace"].as_u64().unwrap());
    assert_eq!(BTreeSet::from_iter(namespaces), [first, second].into());

    let names = [first, second].map(|namespace| format!("1@{namespace}"));
    assert_holds(&ask("top --once -d 0.1"), &[&names[0], &names[1]]);
    let infos = names.map(|name| format!("genever_process_info{{pid=\"{name}\",job_id=\"{job}\""));
    assert_holds(&ask("metrics"), &[&infos[0], &infos[1]]);

    let stopped = Stopped::new(containers[0].outer_pid());
    let answered = "genever_process_answered{pid=\"1\",pid_namespace=";
    let silent = format!("{answered}\"{first}\",job_id=\"\",rank=\"\"}} 0\n");
    let running = format!("{answered}\"{second}\",job_id=\"{job}\",rank=\"0\"}} 1\n");
    assert_holds(&ask("metrics"), &[&silent, &running, "genever_process_up{pid=\"1\"} 0\n"]);
    drop(stopped);

    let trace_pid = |file: std::io::Result<std::fs::DirEntry>| {
        let path = file.unwrap().path();
        let events = wait_for("a whole trace", || {
            serde_json::from_slice::<Value>(&std::fs::read(&path).unwrap()).ok()
        });
        events[0]["pid"].as_u64().unwrap()
    };
    assert_eq!(BTreeSet::from_iter(std::fs::read_dir(folder).unwrap().map(trace_pid)).len(), 2);
}

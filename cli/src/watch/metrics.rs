//! `genever metrics`: a survey in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;

use genever_telemetry::status::{Counts, Net, Process, Survey};

/// By name: the help text, and the values by their labels.
#[derive(Default)]
struct Families(BTreeMap<String, (String, BTreeMap<String, String>)>);

#[derive(Clone, Default)]
struct Labels(Vec<String>);

impl Labels {
    fn with(&self, name: &str, value: impl Display) -> Self {
        let value =
            value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self([self.0.clone(), vec![format!("{name}=\"{value}\"")]].concat())
    }

    fn of_net(&self, net: &Net) -> Self {
        self.with("peer", &net.peer).with("link", &net.link).with("direction", &net.direction)
    }
}

impl Families {
    fn add(&mut self, name: &str, help: &str, labels: &Labels, value: impl Display) {
        let family = self.0.entry(format!("genever_{name}"));
        let (_, values) = family.or_insert_with(|| (help.to_owned(), BTreeMap::new()));
        values.insert(labels.0.join(","), value.to_string());
    }

    fn add_counts(
        &mut self,
        subject: &str,
        scope: &str,
        labels: &Labels,
        counts: Counts,
        bytes_unmeasured: bool,
    ) {
        for (name, what, value) in [
            ("operations_total", "Work requests or messages completed", counts.operations),
            ("bytes_total", "Payload carried", counts.bytes),
            ("in_flight", "Work requests or messages posted and not completed", counts.in_flight),
            ("errors_total", "Queues or connections that failed", counts.errors),
            ("reconnects_total", "Broken connections that were made again", counts.reconnects),
            ("stalls_total", "Times that work stood still for 10 s", counts.stalls),
            ("stalled", "Queues or connections that are stalled now", counts.stalled),
        ] {
            if name == "bytes_total" && value == 0 && bytes_unmeasured {
                continue;
            }
            self.add(&format!("{subject}_{name}"), &format!("{what}, {scope}."), labels, value);
        }
    }

    /// `has_twin` says that another process has the same pid, job and rank.
    fn add_process(&mut self, process: &Process, has_twin: bool) {
        let Process { pid, pid_namespace, ref job, rank, .. } = *process;
        let rank = rank.map(|rank| rank.to_string()).unwrap_or_default();
        self.add_answered((pid, pid_namespace), (job, &rank), true);
        // The series of twins would be the same, and a released metric gains no label.
        let pid = if has_twin { format!("{pid}@{pid_namespace}") } else { pid.to_string() };
        // Prometheus sets `job` itself.
        let own = Labels::default().with("pid", pid).with("job_id", job).with("rank", rank);
        let info = own.with("host", &process.host).with("command", &process.command);
        self.add("process_info", "Names a process that uses Genever.", &info, 1);
        for group in &process.groups {
            let toward = |peer| own.with("group", group.id).with("peer", peer);
            for it in &group.peers {
                let labels = toward(it.peer).with("link", &it.link);
                self.add_counts(
                    "peer",
                    "by peer of a group",
                    &labels,
                    it.counts,
                    it.bytes_unmeasured,
                );
            }
            for it in &group.queues {
                let labels = toward(it.peer).with("context", it.context);
                let labels = labels.with("queue", format_args!("{:#x}", it.number));
                self.add_counts(
                    "queue",
                    "by queue",
                    &labels.with("companion", it.companion),
                    it.counts,
                    it.bytes_unmeasured,
                );
            }
        }
        for it in &process.net {
            self.add_counts("net", "by peer of the net table", &own.of_net(it), it.counts, false);
        }
        for it in &process.connections {
            let labels = own.of_net(it).with("connection", it.number.unwrap_or(0));
            self.add_counts(
                "connection",
                "by connection of the net table",
                &labels,
                it.counts,
                false,
            );
        }
        for it in &process.paths {
            let labels = own.with("interface", &it.interface).with("peer", &it.peer);
            for (name, help, value) in [
                ("path_up", "Whether a TCP path works.", u64::from(it.up)),
                ("path_connections", "Connections that are on a path now.", it.connections),
                ("path_bytes_total", "Bytes that a path has carried.", it.bytes),
                ("path_moves_total", "Times that traffic has moved to a path.", it.moves),
            ] {
                self.add(name, help, &labels, value);
            }
        }
        for it in &process.ports {
            let labels = own.with("port_id", it.id).with("port", &it.port).with("queue", it.queue);
            for (name, help, value) in super::ports::counters(&it.counts) {
                self.add(&format!("port_{name}_total"), help, &labels, value);
            }
        }
        for it in &process.collectives {
            for (outcome, calls, bytes) in [
                ("served", it.served, it.served_bytes),
                ("passed_on", it.passed_on, it.passed_on_bytes),
            ] {
                let labels = own.with("collective", &it.name).with("outcome", outcome);
                let help = "Collectives that Genever served, or passed on to NCCL.";
                self.add("collective_calls_total", help, &labels, calls);
                let help = "The sizes of those collectives' longer buffers.";
                self.add("collective_bytes_total", help, &labels, bytes);
            }
        }
        for it in &process.engines {
            let labels = own.with("gpu", &it.gpu);
            for (context, count) in [("application", it.launches), ("private", it.private_launches)]
            {
                let help = "Launches of the engine kernel, by CUDA context.";
                self.add("engine_launches_total", help, &labels.with("context", context), count);
            }
            let help = "Times that the engine kernel could not start for 10 s.";
            self.add("engine_stalls_total", help, &labels, it.stalls);
            self.add("engine_stalled", "Whether it cannot start now.", &labels, it.stalled);
            for (path, seconds) in
                [("cpu", it.cpu_seconds), ("private_kernel", it.private_kernel_seconds)]
            {
                let help = "Time that the engine has spent on a slow path.";
                let labels = labels.with("path", path);
                self.add("engine_slow_path_seconds_total", help, &labels, seconds);
            }
        }
    }

    /// Of processes with equal pids, the last one that is added decides `process_up`.
    fn add_answered(&mut self, (pid, namespace): (u32, u64), (job, rank): (&str, &str), has: bool) {
        let labels = Labels::default().with("pid", pid);
        let help = "Whether every process with this id has answered.";
        self.add("process_up", help, &labels, u8::from(has));
        let labels = labels.with("pid_namespace", namespace).with("job_id", job).with("rank", rank);
        self.add("process_answered", "Whether a process has answered.", &labels, u8::from(has));
    }
}

pub fn render(survey: &Survey) -> String {
    let mut families = Families::default();
    let count = survey.processes.len() + survey.silent.len();
    families.add("processes", "Processes that use Genever.", &Labels::default(), count);
    for process in &survey.processes {
        let is_alike =
            |it: &&Process| (it.pid, &it.job, it.rank) == (process.pid, &process.job, process.rank);
        families.add_process(process, survey.processes.iter().filter(is_alike).count() > 1);
    }
    for silent in &survey.silent {
        families.add_answered((silent.pid, silent.pid_namespace), ("", ""), false);
    }
    let mut text = String::new();
    for (name, (help, values)) in families.0 {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        for (labels, value) in values {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            text += &format!("{name}{labels} {value}\n");
        }
    }
    text
}

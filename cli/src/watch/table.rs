//! The table of `genever top`.

use std::collections::HashMap;

use genever_telemetry::status::{Counts, Net, Path, Process, Survey};

use super::ports;

const HEADINGS: [&str; 8] =
    ["OPS/S", "BYTES/S", "OPS", "BYTES", "FLIGHT", "ERRORS", "RECONN", "STALLS"];

/// One row of a process's table. Its label is unique within the process.
struct Row {
    label: String,
    counts: Counts,
    /// Whether it is a queue or a connection, or their sum. Others have no errors or work in flight.
    is_traffic: bool,
    /// Whether it may have carried more bytes than are counted.
    bytes_unmeasured: bool,
}

fn rows(process: &Process) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut traffic = |label, counts, bytes_unmeasured| {
        rows.push(Row { label, counts, is_traffic: true, bytes_unmeasured })
    };
    for group in &process.groups {
        for peer in &group.peers {
            let label = format!("group {} to {}, {}", group.id, peer.peer, peer.link);
            traffic(label, peer.counts, peer.bytes_unmeasured);
            for queue in group.queues.iter().filter(|queue| queue.peer == peer.peer) {
                let role = if queue.companion { "companion" } else { "queue" };
                let label = format!("  context {} {role} {:#x}", queue.context, queue.number);
                traffic(label, queue.counts, queue.bytes_unmeasured);
            }
        }
    }
    for net in &process.net {
        let way = if net.direction == "send" { "to" } else { "from" };
        let peer = if net.peer.is_empty() { "peers" } else { &net.peer };
        traffic(format!("net {way} {peer}, {}", net.link), net.counts, false);
        let belongs = |it: &&Net| {
            (&it.peer, &it.link, &it.direction) == (&net.peer, &net.link, &net.direction)
        };
        for connection in process.connections.iter().filter(belongs) {
            let label = format!("  connection {}", connection.number.unwrap_or(0));
            traffic(label, connection.counts, false);
        }
    }
    let mut calls = |label, counts: Counts| {
        if counts != Counts::default() {
            rows.push(Row { label, counts, is_traffic: false, bytes_unmeasured: false });
        }
    };
    let counts = |operations, bytes| Counts { operations, bytes, ..Counts::default() };
    for it in &process.collectives {
        calls(format!("{} served", it.name), counts(it.served, it.served_bytes));
        calls(format!("{} to NCCL", it.name), counts(it.passed_on, it.passed_on_bytes));
    }
    for it in &process.engines {
        let launches = Counts { stalls: it.stalls, stalled: it.stalled, ..counts(it.launches, 0) };
        calls(format!("launches, {:.8}", it.gpu), launches);
        calls(format!("private launches, {:.8}", it.gpu), counts(it.private_launches, 0));
    }
    rows
}

/// The label and total seconds of each slow path that a GPU has taken.
fn slow_paths(process: &Process) -> Vec<(String, f64)> {
    let mut paths = Vec::new();
    for it in &process.engines {
        paths.push((format!("slow path cpu, {:.8}", it.gpu), it.cpu_seconds));
        paths.push((format!("slow path private kernel, {:.8}", it.gpu), it.private_kernel_seconds));
    }
    paths.retain(|&(_, total)| total > 0.0);
    paths
}

/// Times fit none of the columns, so each slow path gets a line of text.
fn slow_path_lines(earlier: Option<&Process>, process: &Process) -> Vec<String> {
    let old: HashMap<_, _> = earlier.into_iter().flat_map(slow_paths).collect();
    let line = |(label, total): (String, f64)| {
        let mut line = format!("  {label}: {total:.3} s in all");
        if let Some(earlier) = earlier {
            let added = (total - old.get(&label).unwrap_or(&0.0)).max(0.0);
            let percent = 100.0 * added / (process.seconds - earlier.seconds);
            line += &format!(", {percent:.1}% of the last interval");
        }
        line
    };
    slow_paths(process).into_iter().map(line).collect()
}

/// A path's state fits none of the columns either.
fn path_line(earlier: Option<&Process>, process: &Process, path: &Path) -> String {
    let Path { interface, peer, state, reason, connections, bytes, moves, .. } = path;
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    let mut line = format!(
        "  path {interface} to {peer}: {state}{reason}, connections {connections}, moves {moves}, bytes {}",
        short(*bytes as f64)
    );
    if let Some(earlier) = earlier {
        let old = earlier.paths.iter().find(|it| (&it.interface, &it.peer) == (interface, peer));
        let added = bytes.saturating_sub(old.map_or(0, |it| it.bytes));
        line += &format!(", {}/s", short(added as f64 / (process.seconds - earlier.seconds)));
    }
    line
}

/// At most four characters and a decimal prefix.
pub fn short(value: f64) -> String {
    let mut value = value;
    let mut prefixes = ["", "k", "M", "G", "T", "P", "E"].as_slice();
    while value >= 999.5 && prefixes.len() > 1 {
        (value, prefixes) = (value / 1000.0, &prefixes[1..]);
    }
    let decimals = usize::from(value < 99.95 && (value.fract() != 0.0 || !prefixes[0].is_empty()));
    format!("{value:.decimals$}{}", prefixes[0])
}

impl Row {
    /// `before` holds its earlier counts, and how many seconds earlier they were taken.
    fn cells(&self, before: Option<(Counts, f64)>) -> [String; 8] {
        let Counts { operations, bytes, in_flight, errors, reconnects, stalls, stalled } =
            self.counts;
        let rate = |count: fn(&Counts) -> u64| {
            before.map(|(old, seconds)| {
                count(&self.counts).saturating_sub(count(&old)) as f64 / seconds
            })
        };
        let has_bytes = self.is_traffic || bytes > 0;
        let is_known = |value: &f64| has_bytes && (*value > 0.0 || !self.bytes_unmeasured);
        let total = |count: u64, applies: bool| applies.then_some(count as f64);
        let mut cells = [
            rate(|counts| counts.operations),
            rate(|counts| counts.bytes).filter(is_known),
            total(operations, true),
            Some(bytes as f64).filter(is_known),
            total(in_flight, self.is_traffic),
            total(errors, self.is_traffic),
            total(reconnects, self.is_traffic),
            total(stalls, self.is_traffic || stalls > 0),
        ]
        .map(|value| value.map_or("-".to_owned(), short));
        if stalled > 0 {
            cells[7] += " now";
        }
        cells
    }
}

/// Names a process by its id, and also by its PID namespace if another has the same id.
fn name(survey: &Survey, pid: u32, namespace: u64) -> String {
    let pids =
        survey.processes.iter().map(|it| it.pid).chain(survey.silent.iter().map(|it| it.pid));
    match pids.filter(|&other| other == pid).count() {
        1 => format!("pid {pid}"),
        _ => format!("pid {pid}@{namespace}"),
    }
}

/// The lines that show `now`, with rates since `before`.
pub fn render(before: &[Process], now: &Survey) -> Vec<String> {
    let mut lines: Vec<(String, Option<[String; 8]>)> = Vec::new();
    for job in now.processes.chunk_by(|a, b| a.job == b.job) {
        lines.push((
            format!("job {} on {}", job[0].job, job[0].host),
            Some(HEADINGS.map(Into::into)),
        ));
        for process in job {
            let Process { pid, pid_namespace, rank, command, seconds, omitted, .. } = process;
            let rank = rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
            let name = name(now, *pid, *pid_namespace);
            lines.push((format!(" {rank}{name}, {command}, {seconds:.0} s"), None));
            // A process of an older release names no namespace, so its rank and job must match too.
            let is_same = |it: &&Process| {
                (it.pid, it.pid_namespace, it.rank, &it.job)
                    == (*pid, *pid_namespace, process.rank, &process.job)
            };
            let earlier = before.iter().filter(is_same).find(|it| it.seconds < *seconds);
            let old: HashMap<_, _> =
                earlier.into_iter().flat_map(rows).map(|row| (row.label, row.counts)).collect();
            let rows = rows(process);
            for row in &rows {
                let counts = old.get(&row.label).copied().unwrap_or_default();
                let cells = row.cells(earlier.map(|earlier| (counts, seconds - earlier.seconds)));
                lines.push((format!("  {}", row.label), Some(cells)));
            }
            let slow = slow_path_lines(earlier, process);
            let is_idle = rows.is_empty() && slow.is_empty() && process.ports.is_empty();
            lines.extend(slow.into_iter().map(|line| (line, None)));
            lines.extend(process.paths.iter().map(|it| (path_line(earlier, process, it), None)));
            lines.extend(process.ports.iter().map(|it| (ports::line(earlier, process, it), None)));
            lines.extend(process.verdicts.iter().map(|it| (format!("  {it}"), None)));
            if is_idle {
                lines.push(("  no traffic yet".to_owned(), None));
            } else if *omitted > 0 {
                lines.push((format!("  {omitted} more queues and connections are left out"), None));
            }
        }
    }
    for it in &now.silent {
        lines.push((format!("{}: {}", name(now, it.pid, it.pid_namespace), it.reason), None));
    }
    if lines.is_empty() {
        return vec!["No such process of this user has a Genever communicator open.".to_owned()];
    }
    align(&lines)
}

fn align(lines: &[(String, Option<[String; 8]>)]) -> Vec<String> {
    let with_cells = || lines.iter().filter_map(|(label, cells)| Some((label, cells.as_ref()?)));
    let label_width = with_cells().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
    let widths: [usize; 8] = std::array::from_fn(|column| {
        with_cells().map(|(_, cells)| cells[column].len()).max().unwrap_or(0).max(5)
    });
    let line = |(label, cells): &(String, Option<[String; 8]>)| {
        // Names come from other processes, and must not send control codes to the terminal.
        let label = label.replace(char::is_control, "?");
        let Some(cells) = cells else { return label };
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!(" {cell:>width$}"));
        format!("{label:label_width$}{}", cells.collect::<String>())
    };
    lines.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn survey_of(process: Value) -> Survey {
        let mut survey = Survey::default();
        survey.processes.push(serde_json::from_value(process).unwrap());
        survey
    }

    #[test]
    fn numbers_are_short() {
        let shown =
            [0.0, 0.5, 7.0, 999.4, 999.5, 1234.0, 99_960.0, 2.5e9, u64::MAX as f64].map(short);
        assert_eq!(shown, ["0", "0.5", "7", "999", "1.0k", "1.2k", "100k", "2.5G", "18.4E"]);
    }

    #[test]
    fn rates_go_by_the_process_s_own_clock() {
        let at = |seconds: f64, served: u64, bytes: u64| {
            let collective = json!({"name": "broadcast", "served": served, "served_bytes": bytes});
            survey_of(json!({"seconds": seconds, "collectives": [collective]}))
        };
        let now = at(7.0, 50, 9000);
        let cells = |before: &Survey| {
            render(&before.processes, &now)[2].split_whitespace().collect::<Vec<_>>().join(" ")
        };
        assert_eq!(cells(&at(5.0, 10, 1000)), "broadcast served 20 4.0k 50 9.0k - - - -");
        // It has closed its last communicator meanwhile, and begun to count anew.
        assert_eq!(cells(&at(9.0, 10, 1000)), "broadcast served - - 50 9.0k - - - -");
    }

    #[test]
    fn ranks_with_equal_pids_have_rates_of_their_own() {
        let at = |seconds: f64, rank: u64, served: u64| {
            let collective = json!({"name": "broadcast", "served": served});
            survey_of(
                json!({"pid": 1, "rank": rank, "seconds": seconds, "collectives": [collective]}),
            )
        };
        let before = [at(5.0, 0, 0).processes, at(5.0, 1, 40).processes].concat();
        assert_eq!(render(&before, &at(7.0, 1, 50))[2].split_whitespace().nth(2), Some("5"));
    }

    #[test]
    fn unmeasured_bytes_are_never_shown_as_zero() {
        let cells = |bytes: u64, is_unmeasured: bool| {
            let at = |seconds: f64| {
                let peer =
                    json!({"operations": 4, "bytes": bytes, "bytes_unmeasured": is_unmeasured});
                survey_of(json!({"seconds": seconds, "groups": [{"peers": [peer]}]}))
            };
            let line = render(&at(1.0).processes, &at(2.0)).remove(2);
            line.split_whitespace().skip(4).take(4).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(cells(0, false), "0 0 4 0");
        assert_eq!(cells(0, true), "0 - 4 -");
        assert_eq!(cells(70, true), "0 - 4 70");
    }

    #[test]
    fn a_slow_path_shows_its_total_and_its_share_of_the_interval() {
        let before = survey_of(json!({"seconds": 5.0, "engines": [
            {"gpu": "GPU-aaaa1111", "cpu_seconds": 1.0, "private_kernel_seconds": 0.25},
        ]}));
        let now = survey_of(json!({"seconds": 7.0, "engines": [
            {"gpu": "GPU-aaaa1111", "cpu_seconds": 2.5, "private_kernel_seconds": 0.25},
            {"gpu": "GPU-bbbb2222", "cpu_seconds": 0.0, "private_kernel_seconds": 0.004},
        ]}));
        assert_eq!(
            render(&before.processes, &now)[2..],
            [
                "  slow path cpu, GPU-aaaa: 2.500 s in all, 75.0% of the last interval",
                "  slow path private kernel, GPU-aaaa: 0.250 s in all, 0.0% of the last interval",
                "  slow path private kernel, GPU-bbbb: 0.004 s in all, 0.2% of the last interval",
            ]
        );
        assert_eq!(render(&[], &now)[2], "  slow path cpu, GPU-aaaa: 2.500 s in all");
    }

    #[test]
    fn a_path_shows_its_state_its_moves_and_its_rate() {
        let at = |seconds: f64, bytes: u64| {
            survey_of(json!({"seconds": seconds, "paths": [
                {"interface": "eth0", "peer": "192.0.2.2", "state": "down", "reason": "nothing answers"},
                {"interface": "eth1", "peer": "198.51.100.2", "state": "active", "up": true,
                 "connections": 3, "moves": 1, "bytes": bytes},
            ]}))
        };
        assert_eq!(
            render(&at(1.0, 1000).processes, &at(3.0, 9000))[2..4],
            [
                "  path eth0 to 192.0.2.2: down (nothing answers), connections 0, moves 0, bytes 0, 0/s",
                "  path eth1 to 198.51.100.2: active, connections 3, moves 1, bytes 9.0k, 4.0k/s",
            ]
        );
        let metrics = crate::watch::metrics::render(&at(3.0, 9000));
        let labels = r#"{pid="0",job_id="",rank="",interface="eth1",peer="198.51.100.2"}"#;
        for (name, value) in
            [("up", 1), ("connections", 3), ("moves_total", 1), ("bytes_total", 9000)]
        {
            assert!(
                metrics.contains(&format!("genever_path_{name}{labels} {value}\n")),
                "{metrics}"
            );
        }
    }

    #[test]
    fn an_engine_of_a_release_without_slow_paths_shows_only_its_launches() {
        let now = survey_of(json!({"engines": [
            {"gpu": "GPU-aaaa1111", "launches": 3, "private_launches": 0, "stalls": 0, "stalled": 0},
        ]}));
        let words = render(&[], &now)[2..].join(" ");
        let words: Vec<_> = words.split_whitespace().collect();
        assert_eq!(words.join(" "), "launches, GPU-aaaa - - 3 - - - - -");
    }
}

//! What is made of queues that misbehave in ways for which no real link can be arranged.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use genever_telemetry::{
    QueueState, Queues, count_reconnect, report_abort, survey, watch_group, watch_queues,
};
use parking_lot::Mutex;

struct Log(Mutex<Vec<String>>);

static LOG: Log = Log(Mutex::new(Vec::new()));

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().push(record.args().to_string());
    }

    fn flush(&self) {}
}

/// Each test has a rank of its own.
fn lines_of(rank: usize) -> Vec<String> {
    if log::set_logger(&LOG).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    let start = format!("rank {rank}");
    LOG.0.lock().iter().filter(|line| line.starts_with(&start)).cloned().collect()
}

fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn shown(group: u32) -> genever_telemetry::snapshot::Group {
    let own = || survey(true, |pid| pid == std::process::id()).unwrap().processes.pop();
    wait_for(own).groups.into_iter().find(|it| it.id == group).unwrap()
}

/// Queues to rank 1 that never complete their third WQE. A refresh lasts until the sender is dropped.
struct Stuck(usize, Option<Mutex<mpsc::Receiver<()>>>);

impl Queues for Stuck {
    fn count(&self) -> usize {
        self.0
    }

    fn state(&self, context: usize) -> QueueState {
        QueueState { peer: 1, context, number: 9, posted: 3, completed: 2, ..QueueState::default() }
    }

    fn describe(&self, _: usize, _: u64) -> Option<String> {
        Some("a put".to_owned())
    }

    fn is_stale(&self) -> bool {
        self.1.is_some()
    }

    fn refresh(&self) {
        self.1.iter().for_each(|end| _ = end.lock().recv());
    }
}

#[test]
fn a_read_that_never_ends_holds_up_neither_answers_nor_closing() {
    assert!(lines_of(1).is_empty());
    let (_never_ends, end) = mpsc::channel();
    let _group = watch_group(1, 1, vec!["tcp"; 2]);
    let queues = watch_queues(1, Arc::new(Stuck(1, Some(Mutex::new(end)))));
    assert_eq!(shown(1).peers[0].counts.in_flight, 1);
    drop(queues);
    assert_eq!(
        lines_of(1).last().unwrap(),
        "rank 1, peer 1 (tcp), context 0, queue 0x9: closed with work incomplete: \
         3 posted, 2 completed; the oldest is WQE 2: a put"
    );
    count_reconnect(1, 1);
    let counts = shown(1).peers[0].counts;
    assert_eq!((counts.operations, counts.in_flight, counts.reconnects), (2, 0, 1));
}

#[test]
fn an_abort_of_very_many_queues_is_reported_in_short_and_once() {
    assert!(lines_of(2).is_empty());
    let _group = watch_group(2, 2, vec!["verbs"; 3]);
    let queues = watch_queues(2, Arc::new(Stuck(100_000, None)));
    report_abort(2);
    let lines = wait_for(|| Some(lines_of(2)).filter(|lines| lines.len() > 32));
    assert!(lines[..32].iter().all(|line| line.contains("aborted with work incomplete")));
    assert_eq!(lines[32], "rank 2: the same goes for 99968 more queues");
    let group = shown(2);
    assert_eq!(group.peers[0].counts.operations, 200_000);
    assert!((1..=4096).contains(&group.queues.len()));
    drop(queues);
    assert!(lines_of(2).iter().all(|line| !line.contains("closed")));
}

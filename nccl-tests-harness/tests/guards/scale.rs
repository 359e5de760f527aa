//! What a rank costs as its group grows. `figures` prints the figures of docs/scale.md.

use std::cell::OnceCell;
use std::time::{SystemTime, UNIX_EPOCH};

use genever_harness::tables::{
    Contexts, Group, Job, Kind, Listening, Rank, Shape, Table, wait_until,
};

use crate::sockets;
use crate::usage::{Usage, idle_share};

const SHAPE: Shape = Shape { contexts: 4, signals: 64, counters: 0, depth: 0 };
const ROUNDS: usize = 5;

fn largest(rank: &Rank, value: f64) -> f64 {
    let all = rank.all_gather(&value.to_ne_bytes()).into_iter();
    all.map(|bytes| f64::from_ne_bytes(bytes.try_into().unwrap())).fold(f64::MIN, f64::max)
}

/// Notes the milliseconds from the last rank's start to the last rank's end.
fn timed<T>(rank: &Rank, times: &mut Vec<f64>, step: impl FnOnce() -> T) -> T {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() * 1e3;
    let (start, result, end) = (now(), step(), now());
    times.push(largest(rank, end) - largest(rank, start));
    result
}

fn connected_sockets() -> usize {
    sockets::all().iter().filter(|socket| socket.peer_addr().is_ok()).count()
}

/// Sets a group up, and notes how long each step takes.
fn with_group(rank: &Rank, times: &mut [Vec<f64>; 3], scenario: impl FnOnce(&Contexts)) {
    let listening = Listening::new(rank, Table::LATEST);
    let group: Group = timed(rank, &mut times[0], || listening.connect().unwrap());
    let contexts = timed(rank, &mut times[1], || Contexts::create(&group, SHAPE).unwrap());
    let _window = timed(rank, &mut times[2], || group.window_in(Kind::Heap, 4096));
    scenario(&contexts);
}

#[test]
fn a_rank_holds_connections_only_to_its_neighbours_and_the_peers_in_use() {
    Job::new(8).run(|rank| {
        let unrelated = connected_sockets();
        with_group(rank, &mut Default::default(), |contexts| {
            let neighbours = [2, 3, 3, 2, 1, 1, 1, 1][rank.me];
            let has =
                |count| wait_until("the sockets", || connected_sockets() == unrelated + count);
            has(neighbours);
            rank.barrier();
            let gin = contexts.gin(0);
            gin.queue(rank.next()).post(&[gin.signal_add(rank.next(), 0, 1)]);
            gin.wait_signal(0, 1);
            gin.flush();
            // The engine kernel adds to mapped memory without a connection.
            if rank.kinds()[0] == Kind::Heap {
                has(neighbours + 2);
            }
        });
    });
}

/// The sorted names of the library's threads, without the one that telemetry starts for a single read.
fn threads() -> Vec<String> {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
    let names = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    let mut names: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    names.retain(|name| name.starts_with("genever-") && name != "genever-read");
    names.sort();
    names
}

#[test]
fn twenty_communicators_have_the_threads_of_one() {
    Job::new(2).run(|rank| {
        let groups: Vec<_> = (0..20).map(|_| OnceCell::new()).collect();
        let mut open = Vec::new();
        let mut seen = Vec::new();
        for group in &groups {
            let contexts =
                Contexts::small(group.get_or_init(|| Group::connect(rank, Table::LATEST)));
            let gin = contexts.gin(0);
            gin.queue(rank.next()).post(&[gin.signal_add(rank.next(), 0, 1)]);
            gin.wait_signal(0, 1);
            gin.flush();
            open.push(contexts);
            seen.push(threads());
        }
        rank.announce(&format!("{} threads with twenty communicators", seen[19].len()));
        // A thread takes its name only once it runs, so the first list may lack one.
        assert_eq!(seen[19], seen[4]);
        assert_eq!(seen[19].iter().filter(|name| *name == "genever-control").count(), 1);
        assert_eq!(seen[19].contains(&"genever-engine".to_owned()), rank.link() != "mlx5");
        rank.barrier();
    });
}

#[test]
fn sixteen_thousand_idle_queues_take_under_two_percent_of_a_core() {
    Job::new(2).once().run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let shape = Shape { contexts: 4096, signals: 1, counters: 1, depth: 16 };
        let _contexts = Contexts::create(&group, shape).unwrap();
        // Whatever else the machine does can only add to a measurement.
        let mut shares = Vec::new();
        let is_low = |_| {
            shares.push(idle_share());
            shares.iter().any(|&share| share < 0.02)
        };
        assert!((0..3).any(is_low), "{shares:?}");
        rank.announce(&format!("16,384 idle queues take {shares:.4?} of a core"));
    });
}

fn measure(rank: &Rank) {
    let (start, mut times) = (Usage::now(), Default::default());
    with_group(rank, &mut times, |_| {
        let usage = Usage::now();
        let descriptors = largest(rank, (usage.descriptors - start.descriptors) as f64);
        let threads = largest(rank, (usage.threads - start.threads) as f64);
        let memory = largest(rank, (usage.resident - start.resident) as f64 / 1024.0);
        let idle = largest(rank, 100.0 * idle_share());
        rank.announce(&format!(
            "{descriptors} descriptors, {threads} threads, {memory} KiB, {idle:.2}% of a core when idle"
        ));
    });
    (1..ROUNDS).for_each(|_| with_group(rank, &mut times, |_| ()));
    let [connect, contexts, window] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    rank.announce(&format!(
        "connect {connect:.1} ms, createContext {contexts:.1} ms, regMrSym {window:.1} ms"
    ));
}

#[test]
#[ignore = "measures, and needs a quiet machine with many cores"]
fn figures() {
    [8, 80].into_iter().for_each(|ranks| Job::new(ranks).run(measure));
}

//! How many cores a job's ranks keep busy.

use std::collections::BTreeMap;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(250);
/// `/proc` gives CPU time in clock ticks.
const TICKS_PER_SECOND: f64 = 100.0;

/// Runs `job`. Also returns the most cores that one of our descendants used in any window.
pub fn watch<T>(job: impl FnOnce() -> T) -> (T, f64) {
    let (running, ended) = channel::<()>();
    std::thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            let (mut before, mut since, mut most) = (BTreeMap::new(), Instant::now(), 0f64);
            while ended.recv_timeout(WINDOW) == Err(RecvTimeoutError::Timeout) {
                let (now, seconds) = (ticks_of_descendants(), since.elapsed().as_secs_f64());
                let used = now
                    .iter()
                    .filter_map(|(process, ticks)| ticks.checked_sub(*before.get(process)?));
                most = most.max(used.max().unwrap_or(0) as f64 / TICKS_PER_SECOND / seconds);
                (before, since) = (now, Instant::now());
            }
            most
        });
        let result = job();
        drop(running);
        (result, watcher.join().unwrap_or(f64::NAN))
    })
}

/// The CPU time of our children and grandchildren. mpirun's ranks are grandchildren.
fn ticks_of_descendants() -> BTreeMap<u64, u64> {
    let read = |entry: std::fs::DirEntry| {
        let process: u64 = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let field = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some((process, (field(1)?, field(11)? + field(12)?)))
    };
    let all: BTreeMap<_, _> =
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect();
    let me = u64::from(std::process::id());
    let is_ours = |parent: u64| parent == me || all.get(&parent).is_some_and(|&(its, _)| its == me);
    all.iter()
        .filter(|(_, it)| is_ours(it.0))
        .map(|(&process, &(_, ticks))| (process, ticks))
        .collect()
}

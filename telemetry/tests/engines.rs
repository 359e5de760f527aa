//! What a survey shows of engines. Each test has a GPU name of its own.

use std::time::Duration;

use genever_telemetry::{Engine, Launches, SlowPaths, snapshot, status, survey, watch_engine};

/// An engine that leaves `slow_paths` to the trait.
struct Plain;

impl Engine for Plain {
    fn launches(&self) -> Launches {
        Launches { primary: 3, private: 1, awaited: false }
    }

    fn obstacle(&self) -> String {
        String::new()
    }
}

/// An engine with these milliseconds on the CPU and in the private kernel.
struct Slow(u64, u64);

impl Engine for Slow {
    fn launches(&self) -> Launches {
        Plain.launches()
    }

    fn obstacle(&self) -> String {
        Plain.obstacle()
    }

    fn slow_paths(&self) -> SlowPaths {
        let mut times = SlowPaths::default();
        times.cpu = Duration::from_millis(self.0);
        times.private_kernel = Duration::from_millis(self.1);
        times
    }
}

fn is_own(pid: u32) -> bool {
    pid == std::process::id()
}

/// On a crowded machine the process may need several tries to answer in time.
fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    (0..30).find_map(|_| attempt()).expect("this process does not answer")
}

fn shown(gpu: &str) -> (u64, f64, f64) {
    let process = retry(|| status::survey(false, is_own).unwrap().processes.pop());
    let engine = process.engines.iter().find(|it| it.gpu == gpu).unwrap();
    (engine.launches, engine.cpu_seconds, engine.private_kernel_seconds)
}

#[test]
fn times_add_up_by_gpu_and_outlast_their_engines() {
    let _plain = watch_engine("GPU-b".to_owned(), Plain);
    let first = watch_engine("GPU-a".to_owned(), Slow(100, 2000));
    // As floats, 0.1 and 0.2 do not add up to 0.3.
    let second = watch_engine("GPU-a".to_owned(), Slow(200, 500));
    assert_eq!(shown("GPU-a"), (6, 0.3, 2.5));
    assert_eq!(shown("GPU-b"), (3, 0.0, 0.0));
    for engine in [second, first] {
        drop(engine);
        assert_eq!(shown("GPU-a"), (6, 0.3, 2.5));
    }
}

#[test]
fn a_reader_that_knows_no_slow_paths_reads_the_other_fields() {
    let _engine = watch_engine("GPU-c".to_owned(), Slow(100, 200));
    let process = retry(|| survey(false, is_own).unwrap().processes.pop());
    let gpu = "GPU-c".to_owned();
    let engine = snapshot::Engine { gpu, launches: 3, private_launches: 1, stalls: 0, stalled: 0 };
    assert!(process.engines.contains(&engine), "{process:?}");
}

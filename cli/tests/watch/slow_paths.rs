//! How the commands show the slow paths of an engine that the test's own process watches.

use std::time::Duration;

use genever_harness::tables::wait_for;
use genever_telemetry::{Engine, Launches, SlowPaths, watch_engine};
use serde_json::json;

use crate::support::{genever, output_of, own_counters};

struct Slow;

impl Engine for Slow {
    fn launches(&self) -> Launches {
        Launches { primary: 3, private: 1, awaited: false }
    }

    fn obstacle(&self) -> String {
        String::new()
    }

    fn slow_paths(&self) -> SlowPaths {
        let mut times = SlowPaths::default();
        times.cpu = Duration::from_millis(1500);
        times.private_kernel = Duration::from_millis(250);
        times
    }
}

#[test]
fn both_times_show_in_the_json_the_table_and_the_metrics() {
    let _engine = watch_engine("GPU-aaaa1111".to_owned(), Slow);
    let (pid, process) = (std::process::id(), own_counters());
    let engine = json!({
        "gpu": "GPU-aaaa1111", "launches": 3, "private_launches": 1, "stalls": 0, "stalled": 0,
        "cpu_seconds": 1.5, "private_kernel_seconds": 0.25,
    });
    assert_eq!(process["engines"], json!([engine]));

    // On a crowded machine the process may need several tries to answer in time.
    let output_with = |command: &str, part: &str| {
        wait_for(part, || {
            let text = output_of(&mut genever(&format!("{command} --pid {pid}")));
            text.contains(part).then_some(text)
        })
    };
    let table = output_with("top --once -d 0.1", "interval");
    assert_eq!(
        Vec::from_iter(table.lines().filter(|line| line.contains("slow path"))),
        [
            "  slow path cpu, GPU-aaaa: 1.500 s in all, 0.0% of the last interval",
            "  slow path private kernel, GPU-aaaa: 0.250 s in all, 0.0% of the last interval",
        ]
    );

    let rank = process["rank"].as_u64().map(|rank| rank.to_string()).unwrap_or_default();
    let own = format!(r#"pid="{pid}",job_id={},rank="{rank}""#, process["job"]);
    let metrics = output_with("metrics", "genever_engine").replace(&own, "OWN");
    assert_eq!(
        Vec::from_iter(metrics.lines().filter(|line| line.contains("slow_path"))),
        [
            "# HELP genever_engine_slow_path_seconds_total Time that the engine has spent on a slow path.",
            "# TYPE genever_engine_slow_path_seconds_total counter",
            r#"genever_engine_slow_path_seconds_total{OWN,gpu="GPU-aaaa1111",path="cpu"} 1.5"#,
            r#"genever_engine_slow_path_seconds_total{OWN,gpu="GPU-aaaa1111",path="private_kernel"} 0.25"#,
        ]
    );
}

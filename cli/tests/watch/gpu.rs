//! A GPU that does not cooperate. These need `HARNESS_MEMORY=emulated-gpu`.

use std::time::{Duration, Instant};

use genever_harness::tables::{
    Contexts, Group, Hold, Job, Kind, Rank, Table, Wqe, log, wait_until,
};

use crate::support::{
    Stopped, assert_holds, await_warnings, find, folder, numbers, own_counters, pids,
};

fn on_emulated_gpu(job: Job, scenario: impl Fn(&Rank)) {
    job.on_a_gpu().once().env("EMULATED_CUDA_HOLD", folder()).run(scenario);
}

fn engine<const N: usize>(keys: [&str; N]) -> [u64; N] {
    numbers(&own_counters()["engines"][0], keys)
}

#[test]
fn an_engine_kernel_that_cannot_start_is_reported_with_its_remedy() {
    on_emulated_gpu(Job::new(1).env("EMULATED_CUDA_WORDS", "refused"), |rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window(1000));
        let (hold, start) = (Hold::new("kernels"), Instant::now());
        let queue = contexts.gin(0).queue(0);
        queue.post(&[Wqe::write(window.local(0), window.remote(0, 500), 24)]);

        let [no_cpu] = await_warnings();
        assert_holds(&no_cpu, &["CPU cannot serve the queues", "cuStreamBatchMemOp"]);
        let [cause, stall] = await_warnings();
        assert!(start.elapsed() >= Duration::from_secs(10));
        assert_holds(
            &cause,
            &[
                "engine kernel cannot start",
                "every SM",
                "this driver",
                "fewer blocks",
                "GENEVER_SMS",
            ],
        );
        assert_holds(&stall, &["1 posted, 0 completed; the oldest is WQE 0: put of 24 bytes"]);
        assert_eq!(engine(["launches", "private_launches", "stalls", "stalled"]), [0, 0, 1, 1]);
        drop(hold);
        queue.flush();
        wait_until("the stall to end", || engine(["stalls", "stalled"]) == [1, 0]);
    });
}

#[test]
fn a_private_kernel_serves_where_the_cpu_cannot() {
    let job = Job::new(1).env("EMULATED_CUDA_STUCK_MS", "3000");
    on_emulated_gpu(job.env("EMULATED_CUDA_WORDS", "refused"), |rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        contexts.gin(0).queue(0).post(&[Wqe::nop()]);
        contexts.gin(0).flush();
        assert_eq!(engine(["private_launches", "stalls"]), [1, 0]);
        log::expect_warning(&["CPU cannot serve the queues"]);
    });
}

#[test]
fn time_on_the_cpu_is_counted_and_reported_once_with_its_remedy() {
    on_emulated_gpu(Job::new(1), |rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, _hold) = (Contexts::small(&group), Hold::new("kernels"));
        let start = Instant::now();
        wait_until("two seconds on the CPU", || {
            for _ in 0..100 {
                contexts.gin(0).queue(0).post(&[Wqe::nop()]);
                contexts.gin(0).flush();
            }
            own_counters()["engines"][0]["cpu_seconds"].as_f64().unwrap() > 2.0
        });
        assert!(start.elapsed() > Duration::from_secs(2));
        let [warning] = await_warnings();
        assert_holds(&warning, &["the CPU has served", "half an SM", "GENEVER_SMS", "genever top"]);
        assert_eq!(engine(["launches", "private_launches", "stalls"]), [0, 0, 0]);
    });
}

#[test]
fn the_kernel_stays_for_as_long_as_it_is_told() {
    for (linger, stays) in [("0", false), ("250 ms", true)] {
        on_emulated_gpu(Job::new(1).env("GENEVER_KERNEL_LINGER", linger), |rank| {
            let group = Group::connect(rank, Table::LATEST);
            let contexts = Contexts::small(&group);
            // A busy host can stretch a pause or delay a kernel's leaving, but not every time.
            wait_until("five steps with one launch, or with one each", || {
                let [before] = engine(["launches"]);
                for _ in 0..5 {
                    contexts.gin(0).queue(0).post(&[Wqe::nop()]);
                    contexts.gin(0).flush();
                    std::thread::sleep(Duration::from_millis(20));
                }
                let launches = engine(["launches"])[0] - before;
                if stays { launches <= 1 } else { launches >= 5 }
            });
        });
    }
}

/// As when the application sits in `cudaFree`, and the CPU serves the queues.
#[test]
fn blocked_copies_neither_hide_a_stall_nor_make_one() {
    on_emulated_gpu(Job::new(2), |rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (contexts, window) = (Contexts::small(&group), group.window_in(Kind::Heap, 1000));
        let (gin, pids) = (contexts.gin(0), pids(rank));
        if rank.me == 0 {
            // The last copy shows work in flight on a queue that then completes it.
            gin.count(0, 0, 0);
            let companion = || find(&own_counters()["groups"][0]["queues"], "companion", true);
            wait_until("a copy", || own_counters()["groups"][0]["queues"][0].is_object());
            let (_hold, _stopped) = (Hold::new("copies"), Stopped::new(pids[1]));
            gin.queue(0).post(&[Wqe::nop()]);
            gin.wait_counter(0, 1);
            gin.queue(1).post(&[Wqe::write(window.local(0), window.remote(1, 0), 56)]);

            let [report] = await_warnings();
            assert_holds(&report, &["rank 0, peer 1", "1 posted, 0 completed", "put of 56 bytes"]);
            std::thread::sleep(Duration::from_secs(2));
            assert_eq!(numbers(&companion(), ["in_flight", "stalls"]), [2, 0]);
            assert_eq!(log::take_warnings(), [""; 0]);
        }
        rank.barrier();
        gin.flush();
    });
}

/// A read that began would never end, and its thread would stay.
#[test]
fn an_idle_gpu_is_not_read() {
    on_emulated_gpu(Job::new(1), |rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        let post = || {
            contexts.gin(0).queue(0).post(&[Wqe::nop()]);
            contexts.gin(0).flush();
        };
        let is_reading = || {
            own_counters();
            let name = |task: std::fs::DirEntry| std::fs::read(task.path().join("comm")).ok();
            let tasks = std::fs::read_dir("/proc/self/task").unwrap();
            tasks.flatten().filter_map(name).any(|name| name == b"genever-read\n")
        };
        post();
        wait_until("the GPU to be left alone", || {
            own_counters();
            let _hold = Hold::new("copies");
            !is_reading()
        });
        let _hold = Hold::new("copies");
        post();
        wait_until("a read", is_reading);
    });
}

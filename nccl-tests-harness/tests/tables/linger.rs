//! How long the engine stays ready after its last work. This needs the emulated GPU.

use std::time::Duration;

use genever_harness::tables::{Contexts, Group, Job, Table, Wqe, wait_until};

fn step(contexts: &Contexts) {
    contexts.gin(0).queue(0).post(&[Wqe::nop()]);
    contexts.gin(0).flush();
}

/// How many nanoseconds the thread that launches the engine kernel runs in the next fifth of a second.
fn launcher_time() -> u64 {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let is_it = |task: &std::path::PathBuf| {
        std::fs::read(task.join("comm")).is_ok_and(|name| name == b"genever-launch\n")
    };
    let task = tasks.map(|task| task.unwrap().path()).find(is_it).unwrap();
    let so_far = || -> u64 {
        let text = std::fs::read_to_string(task.join("schedstat")).unwrap();
        text.split(' ').next().unwrap().parse().unwrap()
    };
    let before = so_far();
    std::thread::sleep(Duration::from_millis(200));
    so_far() - before
}

#[test]
fn a_thread_spins_between_the_steps_of_a_busy_job_only() {
    Job::new(1).on_a_gpu().once().env("GENEVER_LINGER", "3 s").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        wait_until("the thread to spin", || {
            step(&contexts);
            launcher_time();
            launcher_time() > 10_000_000
        });
        wait_until("the thread to sleep", || launcher_time() == 0);
        step(&contexts);
        let spun: u64 = (0..5).map(|_| launcher_time()).sum();
        assert!(spun < 100_000_000, "it has spun for {spun} ns after a lone step");
    });
}

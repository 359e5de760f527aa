//! Running a scenario in several processes.
//!
//! A test calls [`Job::run`], which starts the test binary again for each rank. There the same test
//! runs, skips its earlier jobs, and acts as its rank in the job that it was started for.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use super::library::library_path;
use super::rank::{self, Rank};
use super::setup::Setup;
use crate::skip;

/// The exit code of a rank that reached its scenario's end. libtest never exits with it.
const FINISHED: i32 = 77;
const JOB_TIMEOUT: Duration = Duration::from_secs(400);

thread_local! {
    /// How many times the current test has started ranks.
    static STARTS: Cell<usize> = const { Cell::new(0) };
}

/// A scenario's processes.
pub struct Job {
    ranks: usize,
    setups: usize,
    /// The links that the scenario can run on. `None` stands for all.
    links: Option<Vec<&'static str>>,
    needs_gpu: bool,
    variables: Vec<(&'static str, OsString)>,
    /// The ranks that do not reach the scenario's end, and how they end.
    endings: Vec<(usize, ExitStatus)>,
}

impl Job {
    /// A job of `ranks` processes.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            setups: usize::MAX,
            links: None,
            needs_gpu: false,
            variables: Vec::new(),
            endings: Vec::new(),
        }
    }

    /// Sets an environment variable in every rank.
    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// Declares that `rank` will end in [`Rank::die`].
    pub fn victim(mut self, rank: usize) -> Self {
        self.endings.push((rank, ExitStatus::from_raw(libc::SIGKILL)));
        self
    }

    /// Declares that `rank` will call `exit` with `code`.
    pub fn exits(mut self, rank: usize, code: i32) -> Self {
        self.endings.push((rank, ExitStatus::from_raw(code << 8)));
        self
    }

    /// Runs with the first set-up only, for a scenario in which links play no part.
    pub fn once(self) -> Self {
        Self { setups: 1, ..self }
    }

    /// Runs on this link only. The test is skipped if `HARNESS_LINKS` lacks it.
    pub fn on(self, link: &'static str) -> Self {
        self.on_any(&[link])
    }

    /// Runs on these links only. The test is skipped if `HARNESS_LINKS` has none of them.
    pub fn on_any(self, links: &[&'static str]) -> Self {
        Self { links: Some(links.to_vec()), ..self }
    }

    /// Runs on the links that connect hosts, which are all but `local`.
    pub fn on_a_network(self) -> Self {
        self.on_any(&["tcp", "verbs", "mlx5"])
    }

    /// Runs on the emulated GPU only. The test is skipped on host memory.
    pub fn on_a_gpu(self) -> Self {
        Self { needs_gpu: true, ..self }
    }

    /// Runs `scenario` on every rank, once for each set-up.
    pub fn run(&self, scenario: impl Fn(&Rank)) {
        let mut setups = Setup::all();
        if self.needs_gpu && !setups.iter().any(|setup| setup.emulated_gpu) {
            return skip("it needs HARNESS_MEMORY=emulated-gpu");
        }
        if let Some(links) = &self.links {
            setups.retain(|setup| links.contains(&setup.link.as_str()));
            if setups.is_empty() {
                return skip(&format!("it needs {} in HARNESS_LINKS", links.join(" or ")));
            }
        }
        for setup in setups.into_iter().take(self.setups) {
            let start = STARTS.replace(STARTS.get() + 1);
            let Ok(role) = std::env::var("HARNESS_ROLE") else {
                self.supervise(start, &setup);
                continue;
            };
            let (its_start, rank) = role.split_once(':').unwrap();
            if its_start.parse() == Ok(start) {
                // Rust programs ignore SIGPIPE, but most programs that load NCCL do not.
                // SAFETY: no handler is installed.
                unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
                Rank::run(rank.parse().unwrap(), self.ranks, setup, &scenario);
                std::process::exit(FINISHED);
            }
        }
    }

    fn supervise(&self, start: usize, setup: &Setup) {
        let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
        let (mut output, sink) = std::io::pipe().unwrap();
        let spawn = |rank| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let child = Command::new(std::env::current_exe().unwrap())
                .args([&test, "--exact", "--include-ignored", "--nocapture"])
                .env("HARNESS_ROLE", format!("{start}:{rank}"))
                .env("HARNESS_LIBRARY", library_path())
                .env("NCCL_DEBUG", "INFO")
                .envs(setup.variables())
                .envs(self.variables.iter().cloned())
                .stdin(OwnedFd::from(theirs))
                .stdout(std::process::Stdio::null())
                .stderr(sink.try_clone().unwrap())
                .spawn();
            (child.unwrap(), ours)
        };
        let (mut children, sockets): (Vec<_>, Vec<_>) = (0..self.ranks).map(spawn).unzip();
        drop(sink);
        let mut transcript = Vec::new();
        let verdict = std::thread::scope(|scope| {
            scope.spawn(|| rank::relay(sockets));
            scope.spawn(|| output.read_to_end(&mut transcript));
            let verdict = self.watch(&mut children);
            for child in &mut children {
                child.kill().and_then(|()| child.wait()).unwrap();
            }
            verdict
        });
        let transcript = String::from_utf8_lossy(&transcript);
        for (_, text) in transcript.lines().filter_map(|line| line.split_once(rank::FIGURE_PREFIX))
        {
            println!("{text}");
        }
        if let Err(failure) = verdict {
            panic!("job {start} of this test, with {setup:?}: {failure}\n{transcript}");
        }
    }

    /// Waits until all ranks have ended as they should, or one has not.
    fn watch(&self, children: &mut [Child]) -> Result<(), String> {
        let start = Instant::now();
        while start.elapsed() < JOB_TIMEOUT {
            let mut running = false;
            for (rank, child) in children.iter_mut().enumerate() {
                let ending = self.endings.iter().find(|(its_rank, _)| *its_rank == rank);
                let expected = ending.map_or(ExitStatus::from_raw(FINISHED << 8), |(_, it)| *it);
                match child.try_wait().unwrap() {
                    None => running = true,
                    Some(status) if status == expected => {}
                    Some(status) => return Err(format!("rank {rank} ended with {status}")),
                }
            }
            if !running {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Err(format!("it did not end within {JOB_TIMEOUT:?}"))
    }
}

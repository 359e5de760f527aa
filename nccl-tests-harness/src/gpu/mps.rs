//! A private MPS daemon, under which processes share a GPU without taking turns.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// The folder in which clients look for an MPS daemon, and the daemon if one is started.
pub struct Mps {
    pipes: PathBuf,
    logs: PathBuf,
    running: bool,
    needs_restart: AtomicBool,
}

impl Mps {
    /// Without `start`, clients find no daemon even if the host has one.
    pub fn new(logs: &Path, start: bool) -> Result<Self> {
        // A socket's path must be short.
        let pipes = std::env::temp_dir().join(format!("genever-mps-{}", std::process::id()));
        std::fs::create_dir(&pipes).with_context(|| format!("creating {}", pipes.display()))?;
        let mut mps =
            Self { pipes, logs: logs.to_owned(), running: false, needs_restart: false.into() };
        if start {
            mps.start()?;
            mps.running = true;
        }
        Ok(mps)
    }

    fn start(&self) -> Result<()> {
        let status =
            self.control().arg("-d").status().context("running nvidia-cuda-mps-control")?;
        ensure!(status.success(), "the MPS daemon did not start: {status}");
        Ok(())
    }

    /// Call this when a client may have been killed, which leaves the server in an undefined state.
    pub fn request_restart(&self) {
        self.needs_restart.store(true, Ordering::Relaxed);
    }

    pub fn restart_if_requested(&self) -> Result<()> {
        if !self.running || !self.needs_restart.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        self.quit().context("stopping the MPS daemon")?;
        // A new daemon refuses to start until the old one has left.
        let since = Instant::now();
        loop {
            std::thread::sleep(Duration::from_millis(200));
            let started = self.start();
            if started.is_ok() || since.elapsed() > Duration::from_secs(10) {
                return started;
            }
        }
    }

    /// The variable that directs a client here.
    pub fn variable(&self) -> (&'static str, &Path) {
        ("CUDA_MPS_PIPE_DIRECTORY", &self.pipes)
    }

    fn control(&self) -> Command {
        let mut command = Command::new("nvidia-cuda-mps-control");
        command
            .envs([self.variable(), ("CUDA_MPS_LOG_DIRECTORY", &self.logs)])
            .stdout(Stdio::null());
        command
    }

    fn quit(&self) -> std::io::Result<()> {
        let mut control = self.control().stdin(Stdio::piped()).spawn()?;
        // After a killed client, the server may not leave by itself.
        control.stdin.take().map_or(Ok(()), |mut input| input.write_all(b"quit -t 5\n"))?;
        control.wait().map(drop)
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.running.then(|| self.quit()) {
            eprintln!("the MPS daemon in {} could not be stopped: {error}", self.pipes.display());
            return;
        }
        let _ = std::fs::remove_dir_all(&self.pipes);
    }
}

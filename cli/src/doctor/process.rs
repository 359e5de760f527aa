//! Running child processes with a timeout.
//!
//! Whatever touches a driver or loads a library runs in a child process, so that a hang or a crash
//! becomes a finding.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

const POLL: Duration = Duration::from_millis(2);

/// A child process, which is killed when this is dropped or when the thread that started it ends.
pub struct Process {
    child: Child,
    streams: [Receiver<String>; 2],
    start: Instant,
}

pub struct Output {
    pub text: String,
    pub errors: String,
}

impl Process {
    pub fn start(mut command: Command, input: impl Into<Stdio>) -> Result<Self> {
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("{} cannot be run", command.get_program().display()))?;
        let streams = [collect(child.stdout.take()), collect(child.stderr.take())];
        Ok(Self { child, streams, start: Instant::now() })
    }

    /// Fails unless the process has succeeded within `limit` of its start.
    pub fn finish(mut self, limit: Duration) -> Result<Output> {
        let late = || anyhow!("it did not finish within {} s (--timeout)", limit.as_secs());
        let read = |stream: &Receiver<_>| {
            stream.recv_timeout(limit.saturating_sub(self.start.elapsed())).map_err(|_| late())
        };
        let (text, errors) = (read(&self.streams[0])?, read(&self.streams[1])?);
        let status = loop {
            match self.child.try_wait()? {
                Some(status) => break status,
                None if self.start.elapsed() > limit => return Err(late()),
                None => std::thread::sleep(POLL),
            }
        };
        let last_error = errors.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        ensure!(status.success(), "its process ended with {status}{last_error}");
        Ok(Output { text, errors })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Do not wait for it: a process that is stuck in a driver does not exit even when it is
        // killed.
        let _ = self.child.kill();
    }
}

fn collect(stream: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        // After an error, the exit status tells more than the error would.
        let _ = stream.map(|mut stream| stream.read_to_end(&mut bytes));
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    receiver
}

/// What a command prints.
pub fn output_of(command: Command, limit: Duration) -> Result<String> {
    Ok(Process::start(command, Stdio::null())?.finish(limit)?.text)
}

//! Steps that wait for a peer or a driver, taken on a service thread for whoever cannot wait.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use super::ConnectError;
use crate::bootstrap::Setup;
use crate::error::Result;
use crate::runtime::{ServiceName, Task, TaskHandle, Waker};

/// How often jobs are polled while one of them is new. Old ones wait for a peer that is stopped or out of reach.
const SHORTEST_PERIOD: Duration = Duration::from_micros(100);
const LONGEST_PERIOD: Duration = Duration::from_millis(10);

/// Returns when to poll again what has been under way since `start`.
pub(crate) fn next_poll(start: Instant) -> Instant {
    Instant::now() + (start.elapsed() / 64).clamp(SHORTEST_PERIOD, LONGEST_PERIOD)
}

/// Takes a step, and returns true if more are needed.
type Job = Box<dyn FnMut() -> bool + Send>;

/// The outcome of a job that is under way. Dropping it ends the job.
#[derive(Debug)]
pub(crate) struct Pending<T> {
    outcome: Receiver<Result<T, ConnectError>>,
    _interest: Arc<()>,
}

impl<T> Pending<T> {
    /// Returns the outcome, once. It never blocks.
    pub fn poll(&self) -> Option<Result<T, ConnectError>> {
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Err(ConnectError::Closing)),
        }
    }
}

/// Gives jobs to one service thread, from any other.
#[derive(Clone, Debug)]
pub(super) struct Jobs {
    sender: Sender<Job>,
    waker: Waker,
}

impl Jobs {
    /// The jobs run until the task is dropped.
    pub fn new(thread: ServiceName, setup: &Setup) -> Result<(Self, TaskHandle)> {
        let task =
            TaskHandle::new(thread, setup.abort_handle().fault().clone(), setup.span.clone())?;
        let (sender, new_jobs) = channel();
        task.start(RunJobs { new_jobs, jobs: Vec::new(), latest: Instant::now() });
        Ok((Self { sender, waker: task.waker() }, task))
    }

    /// Calls `step` for as long as it returns true.
    pub fn spawn(&self, step: impl FnMut() -> bool + Send + 'static) {
        // If the task has stopped, whoever waits for the job is told so.
        let _ = self.sender.send(Box::new(step));
        self.waker.wake();
    }

    /// Calls `poll` until it has an outcome.
    pub fn start<T: Send + 'static>(
        &self,
        mut poll: impl FnMut() -> Result<Option<T>, ConnectError> + Send + 'static,
    ) -> Pending<T> {
        let ((sender, outcome), interest) = (channel(), Arc::new(()));
        let is_wanted = Arc::downgrade(&interest);
        self.spawn(move || {
            if is_wanted.strong_count() == 0 {
                return false;
            }
            let Some(ended) = poll().transpose() else { return true };
            // The receiver may have lost interest.
            let _ = sender.send(ended);
            false
        });
        Pending { outcome, _interest: interest }
    }
}

struct RunJobs {
    new_jobs: Receiver<Job>,
    jobs: Vec<Job>,
    /// When the latest job came.
    latest: Instant,
}

impl Task for RunJobs {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        for job in self.new_jobs.try_iter() {
            self.jobs.push(job);
            self.latest = now;
        }
        self.jobs.retain_mut(|job| job());
        Ok((!self.jobs.is_empty()).then(|| next_poll(self.latest)))
    }
}

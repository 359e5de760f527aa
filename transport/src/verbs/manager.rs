//! A group's RDMA connections, made on the RDMA thread. Making one calls into Linux and can take seconds,
//! which the dispatcher cannot spare.

use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use genever_rdma::{ConnectOptions, Endpoint, OneSided, RdmaStream, TrafficClass};

use super::{ConnectError, Exchange, PortMonitor};
use crate::bootstrap::Setup;
use crate::error::Result;
use crate::runtime::{RDMA, Task, TaskHandle, Waker};
use crate::socket::{Accepted, DialTarget, Handle, Purpose};
use crate::topology::Port;

/// How often connections that are being made are polled.
const POLL_PERIOD: Duration = Duration::from_micros(100);
/// A probe that takes longer than this has met a path that drops data.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

/// A kind of connection that a group makes.
pub(crate) trait Role: Endpoint + 'static {
    const PURPOSE: Purpose;
}

impl Role for OneSided {
    const PURPOSE: Purpose = Purpose::RdmaQueue;
}

impl Role for RdmaStream {
    const PURPOSE: Purpose = Purpose::RdmaStream;
}

/// Takes a step toward one connection, and returns true if more are needed. It is given the group's passive
/// ends, which only have to stay alive while peers use them.
type Job = Box<dyn FnMut(&mut Vec<OneSided>) -> bool + Send>;

/// A connection that is being made.
#[derive(Debug)]
pub(crate) struct Pending<T>(Receiver<Result<T, ConnectError>>);

impl<T> Pending<T> {
    /// Returns the outcome, once. It never blocks.
    pub fn poll(&self) -> Option<Result<T, ConnectError>> {
        match self.0.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Err(ConnectError::Closing)),
        }
    }
}

/// Asks the connection manager for connections, from any thread.
#[derive(Clone, Debug)]
pub(crate) struct Connector {
    pub port: Port,
    rank: usize,
    timeout: Duration,
    jobs: Sender<Job>,
    waker: Waker,
}

impl Connector {
    /// Starts to connect to the peer that has `handle`.
    pub fn dial<T: Role>(&self, handle: Handle, traffic_class: TrafficClass) -> Pending<T> {
        self.start(self.exchange(handle, traffic_class))
    }

    /// As [`dial`](Self::dial), but it gives up on an address soon enough for the group to try another link.
    pub fn probe(&self, handle: Handle, traffic_class: TrafficClass) -> Pending<OneSided> {
        self.start(self.exchange(handle, traffic_class).with_patience(self.timeout / 4))
    }

    fn exchange<T: Role>(&self, handle: Handle, traffic_class: TrafficClass) -> Exchange<T> {
        let target = DialTarget { handle, purpose: T::PURPOSE, from: self.rank, number: 0 };
        let options = ConnectOptions { traffic_class, ..self.options() };
        Exchange::dial(&self.port.nic, options, target, self.timeout)
    }

    fn start<T: Role>(&self, mut exchange: Exchange<T>) -> Pending<T> {
        let (outcome, pending) = channel();
        self.submit(Box::new(move |_| {
            let Some(ended) = exchange.poll().transpose() else { return true };
            // The receiver may have lost interest.
            let _ = outcome.send(ended);
            false
        }));
        Pending(pending)
    }

    /// Answers a peer that asks for an RDMA byte stream, and passes the stream to `connected`.
    pub fn answer_stream(
        &self,
        accepted: Accepted,
        connected: impl Fn(RdmaStream) + Send + 'static,
    ) {
        self.answer(accepted, move |stream, _| connected(stream));
    }

    fn answer<T: Role>(
        &self,
        accepted: Accepted,
        connected: impl Fn(T, &mut Vec<OneSided>) + Send + 'static,
    ) {
        let peer = accepted.hello.from.get();
        let mut exchange = Exchange::answer(&self.port.nic, self.options(), accepted, self.timeout);
        self.submit(Box::new(move |passive_ends| {
            match exchange.poll() {
                Ok(None) => return true,
                Ok(Some(end)) => connected(end, passive_ends),
                // The peer meets the same error, and reports it.
                Err(error) => tracing::info!(peer, "an incoming RDMA connection failed: {error}"),
            }
            false
        }));
    }

    /// The probe gives up before the other ranks do, so that they learn the cause.
    fn options(&self) -> ConnectOptions {
        ConnectOptions {
            deadline: PROBE_TIMEOUT.min(self.timeout / 2),
            ..ConnectOptions::default()
        }
    }

    fn submit(&self, job: Job) {
        // If the manager has stopped, a pending connection says so.
        let _ = self.jobs.send(job);
        self.waker.wake();
    }
}

/// Makes a group's connections and watches its port. Dropping it closes the passive ends.
pub(crate) struct ConnectionManager {
    pub connector: Connector,
    _task: TaskHandle,
    _monitor: PortMonitor,
}

impl ConnectionManager {
    /// Starts to answer the peers that connect for one-sided operations. `timeout` is `GENEVER_TIMEOUT`.
    pub fn start(port: &Port, setup: &Setup, timeout: Duration) -> Result<Self> {
        let task = TaskHandle::new(RDMA, setup.abort_handle().fault().clone(), setup.span.clone())?;
        let (jobs, new_jobs) = channel();
        task.start(RunJobs { new_jobs, jobs: Vec::new(), passive_ends: Vec::new() });
        let connector =
            Connector { port: port.clone(), rank: setup.rank, timeout, jobs, waker: task.waker() };
        let answerer = connector.clone();
        setup.bootstrap.accept(OneSided::PURPOSE, move |accepted| {
            answerer.answer(accepted, |end, passive_ends| passive_ends.push(end));
        });
        Ok(Self { connector, _task: task, _monitor: PortMonitor::start(&port.nic, setup)? })
    }
}

struct RunJobs {
    new_jobs: Receiver<Job>,
    jobs: Vec<Job>,
    passive_ends: Vec<OneSided>,
}

impl Task for RunJobs {
    fn run(&mut self, _: Instant) -> Result<Option<Instant>> {
        self.jobs.extend(self.new_jobs.try_iter());
        self.jobs.retain_mut(|job| job(&mut self.passive_ends));
        Ok((!self.jobs.is_empty()).then(|| Instant::now() + POLL_PERIOD))
    }
}

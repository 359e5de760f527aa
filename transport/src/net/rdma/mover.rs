//! The sending end, with its task: choosing a path when the leg is in trouble, making a leg there, and returning.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::{Buffer, ConnectOptions, Nic, Sender};
use genever_telemetry::Watch;
use parking_lot::Mutex;
use tracing::Span;

use super::sends::Sends;
use super::{Condition, Confirmation, is_down, lasting, nics_of_paths};
use crate::error::Result;
use crate::runtime::{PerProcess, RDMA, Task, TaskHandle};
use crate::settings::Settings;
use crate::socket::{DialTarget, Handle, ListenerSlot, Purpose};
use crate::topology::{Port, nic_name};
use crate::verbs::{
    ConnectError, Exchange, Ledger, Outage, PathNames, Patience, Progress, Request, Trouble,
    next_poll,
};

/// How often the paths are looked at while the leg is in trouble or not on the first.
const PERIOD: Duration = Duration::from_millis(250);

/// The paths between two NICs. All connections between those share this, so each move is logged once.
struct SharedLedger(Arc<Ledger>, #[expect(dead_code, reason = "only held")] Watch);

impl SharedLedger {
    fn get(names: PathNames) -> Result<Arc<Self>> {
        static LEDGERS: PerProcess<SharedLedger> = PerProcess::new();
        let new = || {
            let ledger = Ledger::new(names.clone(), 1, Span::none());
            let shown = ledger.clone();
            Ok(Self(ledger, genever_telemetry::watch_paths(move || shown.status())))
        };
        LEDGERS.get(|it| it.0.names == names, new)
    }
}

/// The sending end of a connection over RDMA.
pub(in crate::net) struct Sending {
    /// Dropped first, so that no leg arrives afterwards.
    _task: TaskHandle,
    sends: Arc<Mutex<Sends>>,
    /// The NIC with which memory must be registered.
    pub nic: Arc<Nic>,
}

impl Sending {
    /// Takes the first leg to the listener `peer`. The connection fails over only if it has a `listener` of its own.
    pub fn start(
        (leg, confirmation): (Sender, Confirmation),
        (listener, port): (Option<ListenerSlot>, &Port),
        (peer, options): (Handle, ConnectOptions),
        settings: &Settings,
    ) -> Result<Self> {
        let task = TaskHandle::new(RDMA, Arc::default(), Span::none())?;
        let nic = leg.nic().clone();
        let mut nics = nics_of_paths(&nic, port);
        let name =
            |bytes: &[u8; _]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        let theirs: Vec<_> =
            confirmation.nics.iter().map(name).take_while(|it| !it.is_empty()).collect();
        // The end that has fewer NICs uses its last one for the remaining paths.
        nics.resize(nics.len().max(theirs.len()), nics[nics.len() - 1].clone());
        let pair = |(path, own)| {
            [nic_name(own), theirs.get(path).or(theirs.last()).cloned().unwrap_or_default()]
        };
        let ports = nics.iter().enumerate().map(pair).collect();
        let ledger = SharedLedger::get(PathNames { ports, host: peer.address().ip(), rank: None })?;
        let listener = listener.filter(|_| confirmation.fails_over != 0);
        let condition = Condition::new(listener.is_some(), task.waker());
        let sends = Arc::new(Mutex::new(Sends::new(leg, condition, ledger.0.occupy(0))));
        listener.iter().for_each(|listener| listener.subscribe(task.waker()));
        task.start(Mover {
            sends: sends.clone(),
            listener,
            peer,
            options,
            timeout: settings.timeout,
            eager_paths: if settings.moves_net_early() {
                nics.len()
            } else {
                1 + nic.members().len()
            },
            nics,
            ledger,
            path: 0,
            leg: confirmation.leg.get(),
            reported: Arc::default(),
            answers: Vec::new(),
            attempt: None,
            is_leaving: false,
            broken_since: None,
            began: Instant::now(),
        });
        Ok(Self { _task: task, sends, nic })
    }

    pub fn send(&self, message: Buffer) -> Result<Option<usize>> {
        self.sends.lock().send(message)
    }

    pub fn test(&self, request: usize) -> Result<Option<usize>> {
        self.sends.lock().test(request)
    }
}

/// The receiver's latest report: the number of its leg, its trouble, and when it came.
type Reported = Mutex<Option<(u32, Trouble, Instant)>>;

struct Mover {
    sends: Arc<Mutex<Sends>>,
    /// It is closed once the connection has failed, which is how the receiver learns of that.
    listener: Option<ListenerSlot>,
    peer: Handle,
    options: ConnectOptions,
    /// `GENEVER_TIMEOUT`.
    timeout: Duration,
    /// By path.
    nics: Vec<Arc<Nic>>,
    /// The paths from this index on are taken only when the leg is broken. NCCL has not chosen their ports, which may be
    /// unable to reach the GPU, and so could end a job that the NIC's retries would have saved.
    eager_paths: usize,
    ledger: Arc<SharedLedger>,
    /// The path and the number of the current leg.
    path: usize,
    leg: u32,
    reported: Arc<Reported>,
    answers: Vec<Box<dyn FnMut() -> bool + Send>>,
    attempt: Option<(usize, Exchange<Sender>)>,
    /// Whether the ledger has been told of the current leg's trouble.
    is_leaving: bool,
    broken_since: Option<Instant>,
    /// When the latest attempt or answer began.
    began: Instant,
}

impl Mover {
    fn answer_reports(&mut self, now: Instant) {
        let arrivals = self.listener.iter().flat_map(ListenerSlot::poll).flatten();
        for accepted in arrivals.filter(|it| it.hello.purpose == Purpose::RdmaFailover) {
            let reported = self.reported.clone();
            self.answers.push(Box::new(Request::answer(accepted, self.timeout, move |request| {
                if let Request::Move(leg, trouble) = request {
                    *reported.lock() = Some((leg, trouble, Instant::now()));
                }
                Some(Progress::Unknown)
            })));
            self.began = now;
        }
        self.answers.retain_mut(|answer| answer());
    }

    /// Returns the worse of both ends' troubles, and tells the ledger when that begins or ends.
    fn trouble(&mut self, now: Instant) -> Option<Trouble> {
        let (sends, ledger) = (&mut *self.sends.lock(), &self.ledger.0);
        let reported = self.reported.lock().filter(|&(leg, ..)| leg >= self.leg);
        let theirs = lasting(reported.map(|(_, trouble, at)| (trouble, at)), now);
        let own = sends
            .condition
            .broken
            .as_ref()
            .map(|_| Trouble::Broken)
            .or(lasting(sends.condition.trouble, now));
        let worst = own.max(theirs);
        match (std::mem::replace(&mut self.is_leaving, worst.is_some()), worst) {
            (false, Some(_)) => {
                let outage = match (&sends.condition.broken, own, theirs) {
                    (Some(error), ..) => Outage::of(error),
                    (_, Some(Trouble::PortDown), _) => Outage::OwnPort,
                    (.., Some(Trouble::PortDown)) => Outage::PeerPort,
                    _ => Outage::Silence,
                };
                ledger.fail(self.path, outage);
            }
            (true, None) => sends.tenancy = ledger.occupy(self.path),
            _ => {}
        }
        self.broken_since =
            (worst == Some(Trouble::Broken)).then(|| self.broken_since.unwrap_or(now));
        worst
    }

    /// Starts a leg on the best path that is worth trying, if there is one.
    fn dial(&mut self, trouble: Option<Trouble>, now: Instant) {
        let end = match trouble {
            None => self.path,
            Some(Trouble::Broken) => self.nics.len(),
            Some(_) if self.path >= self.eager_paths => self.nics.len(),
            Some(_) => self.eager_paths.min(self.nics.len()),
        };
        let ledger = &self.ledger.0;
        let is_worth_trying = |&path: &usize| {
            let has_link = !is_down(&self.nics[path]);
            if !has_link {
                ledger.fail(path, Outage::OwnPort);
            }
            has_link && ledger.may_try(path)
        };
        let Some(path) = (0..end).find(is_worth_trying) else { return };
        let (purpose, number) = (Purpose::RdmaMessages, Patience::Hasty.call(path));
        let target = DialTarget { handle: self.peer, purpose, from: 0, number };
        let exchange = Exchange::dial(&self.nics[path], self.options, target, self.timeout);
        (self.attempt, self.began) = (Some((path, exchange.with_patience(Patience::Hasty))), now);
    }

    /// Takes a step with the attempt. Returns true if it has ended.
    fn advance(&mut self) -> bool {
        let Some((path, exchange)) = &mut self.attempt else { return false };
        let (path, ledger) = (*path, &self.ledger.0);
        match exchange.poll_confirmed::<Confirmation>() {
            Ok(None) => return false,
            Ok(Some((leg, Confirmation { leg: number, empty_count, empty, .. }))) => {
                let empty = &empty[..empty.len().min(empty_count.get() as usize)];
                let mut sends = self.sends.lock();
                let old = sends.turn_to(leg, |number| empty.contains(&number.into()));
                sends.tenancy = ledger.occupy(path);
                drop((sends, old));
                (self.path, self.leg, self.is_leaving) = (path, number.get(), false);
            }
            Err(error @ ConnectError::Socket { .. }) if self.broken_since.is_some() => {
                self.sends.lock().condition.give_up(&error);
            }
            Err(ConnectError::PeerPort(_)) => ledger.fail_to_connect(path, Outage::PeerPort),
            Err(error) => ledger.fail_to_connect(path, Outage::of(&error)),
        }
        self.attempt = None;
        true
    }
}

impl Task for Mover {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        self.answer_reports(now);
        let (trouble, limit) = (self.trouble(now), self.timeout / 3);
        if self.attempt.is_none() && self.broken_since.is_some_and(|since| now > since + limit) {
            self.sends.lock().condition.give_up(&format_args!("none has worked for {limit:.0?}"));
        }
        if self.sends.lock().condition.failure.is_some() {
            (self.listener, self.attempt) = (None, None);
            self.answers.clear();
            return Ok(None);
        }
        if self.attempt.is_none() {
            self.dial(trouble, now);
        }
        let is_busy = self.advance() || self.attempt.is_some() || !self.answers.is_empty();
        let is_settled = trouble.is_none() && self.path == 0;
        Ok(if is_busy { Some(next_poll(self.began)) } else { (!is_settled).then(|| now + PERIOD) })
    }
}

//! The receiving end, with its task: taking the legs that the sender makes, and asking for one when its own is in trouble.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use genever_rdma::{Buffer, ConnectOptions, MAX_GROUP, Nic, Receiver};
use parking_lot::Mutex;
use tracing::Span;
use zerocopy::FromZeros;

use super::receives::Receives;
use super::{Condition, Confirmation, lasting, nics_of_paths};
use crate::error::Result;
use crate::runtime::{RDMA, Task, TaskHandle};
use crate::settings::Settings;
use crate::socket::{Accepted, DialTarget, Handle, ListenerSlot, Purpose};
use crate::topology::{Port, nic_name};
use crate::verbs::{ConnectError, Exchange, Patience, Progress, Request, Trouble, next_poll};

/// The pause between two reports of the same trouble.
const REMINDER: Duration = Duration::from_secs(1);

type Report = Box<dyn FnMut() -> Result<Option<Progress>, ConnectError> + Send>;

/// The receiving end of a connection over RDMA.
pub(in crate::net) struct Receiving {
    /// Dropped first, so that no leg arrives afterwards.
    _task: TaskHandle,
    receives: Arc<Mutex<Receives>>,
    /// The NIC with which memory must be registered.
    pub nic: Arc<Nic>,
}

impl Receiving {
    /// Takes the first leg, which `exchange` has made, and confirms it.
    pub fn start(
        (leg, mut exchange): (Receiver, Exchange<Receiver>),
        (listener, port): (ListenerSlot, &Port),
        settings: &Settings,
    ) -> Result<Self> {
        let task = TaskHandle::new(RDMA, Arc::default(), Span::none())?;
        // A sender that does not fail over names no listener.
        let sender = Handle::from_bytes(exchange.token()).ok().filter(|_| settings.fails_over());
        let nic = leg.nic().clone();
        let receives = Receives::new(leg, Condition::new(sender.is_some(), task.waker()));
        let receives = Arc::new(Mutex::new(receives));
        listener.subscribe(task.waker());
        let follower = Follower {
            receives: receives.clone(),
            listener: Some(listener),
            nics: nics_of_paths(&nic, port),
            sender,
            timeout: settings.timeout,
            leg: 0,
            attempt: None,
            report: None,
            reported: None,
            began: Instant::now(),
        };
        exchange.confirm(&follower.confirmation(&[]));
        task.start(follower);
        Ok(Self { _task: task, receives, nic })
    }

    pub fn receive(&self, buffers: &[Buffer]) -> Result<Option<usize>> {
        self.receives.lock().receive(buffers)
    }

    pub fn flush(&self, buffers: &[Buffer]) -> Result<Option<usize>> {
        self.receives.lock().flush(buffers)
    }

    pub fn test(&self, request: usize) -> Result<Option<ArrayVec<usize, MAX_GROUP>>> {
        self.receives.lock().test(request)
    }
}

struct Follower {
    receives: Arc<Mutex<Receives>>,
    /// It is closed once the connection has failed, which is how the sender learns of that.
    listener: Option<ListenerSlot>,
    /// By path.
    nics: Vec<Arc<Nic>>,
    /// The sender's listener, if the connection fails over.
    sender: Option<Handle>,
    /// `GENEVER_TIMEOUT`.
    timeout: Duration,
    /// The number of the current leg.
    leg: u32,
    attempt: Option<Exchange<Receiver>>,
    report: Option<Report>,
    /// What the sender was last told of this leg, and when.
    reported: Option<(Trouble, Instant)>,
    /// When the latest attempt or report began.
    began: Instant,
}

impl Follower {
    fn confirmation(&self, empty: &[u32]) -> Confirmation {
        let mut confirmation = Confirmation::new_zeroed();
        (confirmation.leg, confirmation.fails_over) =
            (self.leg.into(), self.sender.is_some().into());
        for (room, nic) in confirmation.nics.iter_mut().zip(&self.nics) {
            room.iter_mut().zip(nic_name(nic).bytes()).for_each(|(to, from)| *to = from);
        }
        confirmation.empty_count = (empty.len() as u32).into();
        confirmation.empty.iter_mut().zip(empty).for_each(|(to, &from)| *to = from.into());
        confirmation
    }

    /// The sender makes one attempt at a time, so a new one replaces the last.
    fn admit(&mut self, accepted: Accepted, now: Instant) {
        let (path, patience) = Patience::of_call(&accepted.hello);
        let nic = &self.nics[path.min(self.nics.len() - 1)];
        let exchange = Exchange::answer(nic, ConnectOptions::default(), accepted, self.timeout);
        (self.attempt, self.began) = (Some(exchange.with_patience(patience)), now);
    }

    fn take_leg(&mut self, now: Instant) -> Result<()> {
        let arrivals = self.listener.as_ref().map_or(Ok(Vec::new()), ListenerSlot::poll)?;
        let calls = arrivals.into_iter().filter(|it| it.hello.purpose == Purpose::RdmaMessages);
        calls.for_each(|accepted| self.admit(accepted, now));
        let Some(mut attempt) = self.attempt.take() else { return Ok(()) };
        match attempt.poll() {
            Ok(None) => self.attempt = Some(attempt),
            Ok(Some(leg)) => {
                let empty = self.receives.lock().turn_to(leg)?;
                (self.leg, self.report, self.reported) = (self.leg + 1, None, None);
                attempt.confirm(&self.confirmation(&empty));
            }
            // The sender meets the same error, and reports it.
            Err(error) => tracing::info!("an incoming RDMA connection failed: {error}"),
        }
        Ok(())
    }

    /// Tells the sender of the leg's trouble. Returns true while there is any.
    fn report(&mut self, now: Instant) -> bool {
        let trouble = lasting(self.receives.lock().condition.trouble, now);
        let is_due = |&trouble: &Trouble| {
            self.reported.is_none_or(|(told, at)| told < trouble || now >= at + REMINDER)
        };
        if let Some((trouble, handle)) =
            trouble.filter(is_due).zip(self.sender).filter(|_| self.report.is_none())
        {
            let target = DialTarget { handle, purpose: Purpose::RdmaFailover, from: 0, number: 0 };
            self.report =
                Some(Box::new(Request::Move(self.leg, trouble).send(target, self.timeout)));
            (self.reported, self.began) = (Some((trouble, now)), now);
        }
        if let Some(outcome) = self.report.as_mut().and_then(|report| report().transpose()) {
            self.report = None;
            let condition = &mut self.receives.lock().condition;
            // While the leg is not broken, the NIC's retries decide.
            if let (Err(error), Some(_)) = (outcome, &condition.broken) {
                condition.give_up(&error);
            }
        }
        trouble.is_some()
    }
}

impl Task for Follower {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        if let Err(error) = self.take_leg(now) {
            self.receives.lock().condition.failure.get_or_insert(error);
        }
        let is_troubled = self.report(now);
        if self.receives.lock().condition.failure.is_some() {
            (self.listener, self.attempt, self.report) = (None, None, None);
            return Ok(None);
        }
        let is_busy = self.attempt.is_some() || self.report.is_some();
        Ok(if is_busy {
            Some(next_poll(self.began))
        } else {
            is_troubled.then(|| now + REMINDER / 4)
        })
    }
}

//! A group's thread for RDMA connections. Making one calls into the kernel and can take seconds, which
//! the dispatcher cannot spare. The thread also keeps the passive ends alive, and watches the port.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::time::Duration;

use genever_rdma::{ConnectOptions, Endpoint, OneSided, Pipe, TrafficClass};

use super::{Exchange, Port};
use crate::error::{Error, Result};
use crate::rendezvous::{Alert, Arrival, Handle, Purpose};
use crate::threads::Thread;

/// How often connections that are being made are polled.
const BUSY_POLL: Duration = Duration::from_micros(100);
/// How often the port is looked at otherwise.
const IDLE_POLL: Duration = Duration::from_millis(200);
/// A probe that takes longer than this has met a path that drops data.
const PROBE_DEADLINE: Duration = Duration::from_secs(20);

/// A kind of connection that a group makes.
pub(crate) trait Role: Endpoint + 'static {
    const PURPOSE: Purpose;
}

impl Role for OneSided {
    const PURPOSE: Purpose = Purpose::RdmaQueue;
}

impl Role for Pipe {
    const PURPOSE: Purpose = Purpose::RdmaPipe;
}

/// Takes a step, and returns whether more are needed.
type Task = Box<dyn FnMut() -> bool + Send>;

pub(crate) enum Order {
    Dial(Task),
    Answer(Arrival),
    Stop,
}

/// A connection that the broker is making.
#[derive(Debug)]
pub(crate) struct Pending<T>(Receiver<Result<T>>);

impl<T> Pending<T> {
    /// The outcome, once. Never blocks.
    pub fn poll(&self) -> Option<Result<T>> {
        match self.0.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => {
                Some(Err(Error::Remote("the group is closing".to_owned())))
            }
        }
    }
}

/// Gives the broker work.
#[derive(Clone, Debug)]
pub(crate) struct Dialler {
    pub port: Port,
    rank: usize,
    deadline: Duration,
    orders: Sender<Order>,
}

impl Dialler {
    /// Orders wait in the receiver until a broker is started on it. The probe gives up before the other
    /// ranks do, so that they learn the cause.
    pub fn new(port: &Port, rank: usize, timeout: Duration) -> (Self, Receiver<Order>) {
        let (orders, inbox) = channel();
        (
            Self { port: port.clone(), rank, deadline: PROBE_DEADLINE.min(timeout / 2), orders },
            inbox,
        )
    }

    pub fn dial<T: Role>(&self, handle: Handle, traffic_class: TrafficClass) -> Pending<T> {
        let (nic, options) =
            (self.port.nic.clone(), ConnectOptions { traffic_class, deadline: self.deadline });
        let (hello, (outcome, pending)) = (handle.hello(T::PURPOSE, self.rank, 0), channel());
        let mut exchange = None;
        let task = move || {
            let exchange =
                exchange.get_or_insert_with(|| Exchange::dial(&nic, options, &handle, hello));
            let polled = exchange.as_mut().map_err(|error| error.clone()).and_then(Exchange::poll);
            polled.transpose().map(|ended| outcome.send(ended)).is_none()
        };
        // If the broker has stopped, the pending connection says so.
        let _ = self.orders.send(Order::Dial(Box::new(task)));
        Pending(pending)
    }

    /// Hands over a connection on which a peer offers its address.
    pub fn answer(&self, arrival: Arrival) {
        let _ = self.orders.send(Order::Answer(arrival));
    }
}

/// The thread. Dropping it closes the passive ends.
#[derive(Debug)]
pub(crate) struct Broker {
    orders: Sender<Order>,
    _thread: Thread,
}

impl Broker {
    /// `adopt` gets the pipes that peers open, with the peer's rank.
    pub fn start(
        dialler: &Dialler,
        inbox: Receiver<Order>,
        alert: Alert,
        adopt: impl Fn(usize, Pipe) + Send + 'static,
    ) -> Result<Self> {
        let (nic, options) = (
            dialler.port.nic.clone(),
            ConnectOptions { deadline: dialler.deadline, ..ConnectOptions::default() },
        );
        let (rank, fault) = (dialler.rank, alert.fault());
        let work = move || {
            let (mut tasks, mut queues, mut pipes) = (Vec::<Task>::new(), Vec::new(), Vec::new());
            let mut passive_ends = Vec::<OneSided>::new();
            loop {
                let busy = tasks.len() + queues.len() + pipes.len() > 0;
                match inbox.recv_timeout(if busy { BUSY_POLL } else { IDLE_POLL }) {
                    Ok(Order::Dial(task)) => tasks.push(task),
                    Ok(Order::Answer(Arrival { hello, socket, .. })) => {
                        match hello.purpose {
                            Purpose::RdmaPipe => pipes
                                .push((hello.from.get(), Exchange::answer(&nic, options, socket))),
                            _ => queues
                                .push((hello.from.get(), Exchange::answer(&nic, options, socket))),
                        }
                    }
                    Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                tasks.retain_mut(|task| task());
                answer(&mut queues, |_, end| passive_ends.push(end));
                answer(&mut pipes, &adopt);
                if let Some(error) = nic.fault() {
                    alert.raise(format!("rank {rank} has lost its RDMA port: {error}"));
                }
            }
        };
        Ok(Self {
            orders: dialler.orders.clone(),
            _thread: Thread::spawn("genever-verbs", fault, work)?,
        })
    }
}

/// Polls the connections that peers have asked for. The peer meets the same errors, and reports them.
fn answer<T: Role>(exchanges: &mut Vec<(u32, Exchange<T>)>, mut connected: impl FnMut(usize, T)) {
    exchanges.retain_mut(|(peer, exchange)| match exchange.poll() {
        Ok(end) => end.map(|end| connected(*peer as usize, end)).is_none(),
        Err(error) => {
            tracing::info!("an RDMA connection from rank {peer} failed: {error}");
            false
        }
    });
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.orders.send(Order::Stop);
    }
}

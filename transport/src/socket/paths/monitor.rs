//! The process's paths, and the two tasks of the control thread that look after them.
//!
//! A monitor exists while a listener on a host with several interfaces does. All sockets to one set of a peer's
//! addresses share its paths, whichever group or connection they belong to.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use socket2::Socket;
use tracing::Span;

use super::Route;
use super::addresses::PeerInterface;
use super::carrier::CarrierWatch;
use super::pairing::pair;
use super::peer::{Host, PeerPaths};
use super::probe::{HeldProbe, TICK};
use super::speed::SAMPLE_PERIOD;
use crate::error::Result;
use crate::runtime::{
    CONTROL, Interest, PerProcess, Subscription, Task, TaskHandle, is_forked, next_tick,
};
use crate::socket::Handle;
use crate::topology::PathInterface;

/// Sampling takes at most this part of the control thread's time, however many connections there are.
const SAMPLING_SHARE: u32 = 20;

static MONITORS: PerProcess<Monitor> = PerProcess::new();

#[derive(Default)]
struct Paths {
    interfaces: Vec<PathInterface>,
    peers: HashMap<Vec<PeerInterface>, PeerPaths>,
    /// The probes that peers have dialled.
    held: Vec<HeldProbe>,
    host: Host,
}

pub(crate) struct Monitor {
    probing: TaskHandle,
    sampling: TaskHandle,
    _watch: genever_telemetry::Watch,
    paths: Arc<Mutex<Paths>>,
}

impl Monitor {
    /// Returns the process's monitor, whose paths may from now on start at `interfaces`.
    pub fn shared(interfaces: &[PathInterface]) -> Result<Arc<Self>> {
        let monitor = MONITORS.get(|_| true, Self::start)?;
        let mut paths = monitor.paths.lock();
        paths.interfaces.retain(|old| interfaces.iter().all(|new| new.name != old.name));
        paths.interfaces.extend_from_slice(interfaces);
        drop(paths);
        Ok(monitor)
    }

    fn start() -> Result<Self> {
        let task = || TaskHandle::new(CONTROL, Arc::default(), Span::none());
        let (probing, sampling, paths) = (task()?, task()?, Arc::<Mutex<Paths>>::default());
        let subscription = probing.waker().subscription(Interest::Changes);
        let carrier = match CarrierWatch::new() {
            Ok(carrier) => subscription.add(&carrier.socket).map(|()| Some(carrier))?,
            Err(error) => {
                tracing::info!("a lost carrier will be noticed only by its silence: {error}");
                None
            }
        };
        let due = Instant::now();
        probing.start(Probing { paths: paths.clone(), subscription, carrier, due });
        sampling.start(Sampling { paths: paths.clone(), due });
        let shown = paths.clone();
        let read = move || shown.lock().peers.values().flat_map(PeerPaths::status).collect();
        Ok(Self { probing, sampling, _watch: genever_telemetry::watch_paths(read), paths })
    }

    /// Returns the monitor and the peer's interfaces, if both hosts have several.
    fn toward(handle: &Handle) -> Option<(Arc<Self>, Vec<PeerInterface>)> {
        let theirs = handle.paths.interfaces(handle.address().ip());
        let monitor = (theirs.len() > 1 && !is_forked()).then(|| MONITORS.find())??;
        Some((monitor, theirs))
    }

    /// Answers a peer's probe, and keeps it open.
    pub fn hold(&self, socket: Socket) {
        let caller = socket.peer_addr().ok().and_then(|it| it.as_socket());
        let mut paths = self.paths.lock();
        paths.host.callers.extend(caller.map(|it| it.ip()));
        paths.held.extend(HeldProbe::answer(socket));
        self.probing.waker().wake();
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // A forked child shares its parent's epoll instance, and must leave the probes in it.
        if is_forked() {
            std::mem::forget(self.paths.clone());
        }
    }
}

/// Returns how many paths may share the traffic to the listener of `handle`. A transfer needs as many
/// connections to use them all.
pub(crate) fn shared_paths(handle: &Handle) -> usize {
    let Some((monitor, theirs)) = Monitor::toward(handle) else { return 1 };
    let routes = pair(&monitor.paths.lock().interfaces, &theirs);
    routes.iter().filter(|route| route.shares).count().max(1)
}

/// A socket's place among the users of a peer's paths.
pub(crate) struct Placement {
    monitor: Arc<Monitor>,
    peer: Vec<PeerInterface>,
    user: usize,
    /// The path that [`Placement::choose`] has chosen last.
    path: Option<usize>,
    awaits_data: Arc<AtomicBool>,
}

impl Placement {
    /// Returns `None` unless several paths lead to the listener of `handle`. The socket carries share number
    /// `lane` of its transfers.
    pub fn new(handle: &Handle, lane: usize) -> Option<Self> {
        let (monitor, peer) = Monitor::toward(handle)?;
        let mut paths = monitor.paths.lock();
        if !paths.peers.contains_key(&peer) {
            let routes = Some(pair(&paths.interfaces, &peer)).filter(|all| !all.is_empty())?;
            paths.peers.insert(peer.clone(), PeerPaths::new(routes, Instant::now()));
            monitor.probing.waker().wake();
            monitor.sampling.waker().wake();
        }
        let awaits_data = Arc::<AtomicBool>::default();
        let user = paths.peers.get_mut(&peer)?.add_user(*handle, lane, awaits_data.clone());
        drop(paths);
        Some(Self { monitor, peer, user, path: None, awaits_data })
    }

    fn with<T>(&self, work: impl FnOnce(&mut PeerPaths) -> T) -> T {
        let mut paths = self.monitor.paths.lock();
        work(paths.peers.get_mut(&self.peer).expect("a peer's paths last while they have a user"))
    }

    /// Returns true while the socket should wait before it dials.
    pub fn is_undecided(&self, now: Instant) -> bool {
        self.with(|peer| peer.is_undecided(now))
    }

    /// Chooses the path of the next connection. Without a route, it goes where the routing table leads.
    pub fn choose(&mut self) -> Option<Route> {
        let route;
        (self.path, route) = self.with(|peer| peer.path_of(self.user));
        route
    }

    /// Has the connection on the chosen path measured, and shut down for reading when it must move.
    ///
    /// # Safety
    /// The socket must stay open until [`Placement::detach`] is called or the placement is dropped.
    pub unsafe fn attach(&self, socket: &Socket, now: Instant) {
        // SAFETY: passed on to the caller.
        if self.with(|peer| unsafe { peer.attach(self.user, socket.as_raw_fd(), self.path, now) }) {
            self.monitor.sampling.waker().wake();
        }
    }

    pub fn set_awaits_data(&self, awaits_data: bool) {
        self.awaits_data.store(awaits_data, Ordering::Relaxed);
    }

    /// Returns true if the connection was ended so that the socket would move.
    pub fn detach(&self) -> bool {
        // A forked child may have inherited the lock in any state.
        !is_forked() && self.with(|peer| peer.detach(self.user))
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        if is_forked() {
            return;
        }
        let mut paths = self.monitor.paths.lock();
        if paths.peers.get_mut(&self.peer).is_some_and(|peer| peer.remove_user(self.user)) {
            paths.peers.remove(&self.peer);
        }
    }
}

/// The task that finds out which paths work.
struct Probing {
    paths: Arc<Mutex<Paths>>,
    subscription: Subscription,
    carrier: Option<CarrierWatch>,
    due: Instant,
}

impl Task for Probing {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        let with_carrier = self.carrier.as_ref().and_then(CarrierWatch::poll);
        let Paths { interfaces, peers, held, host } = &mut *self.paths.lock();
        if let Some(names) = with_carrier {
            let without = interfaces.iter().filter(|it| !names.contains(&it.name));
            let without: Vec<_> = without.map(PathInterface::address).collect();
            for &address in without.iter().filter(|it| !host.without_carrier.contains(it)) {
                held.retain(|probe| probe.report_loss(address));
            }
            host.without_carrier = without;
        }
        let is_tick = now >= self.due;
        if is_tick {
            // A late tick must not be followed by the next at once, or a heartbeat would have no time.
            self.due = next_tick(now + TICK / 2, TICK);
            held.retain(HeldProbe::read_heartbeats);
        }
        for peer in peers.values_mut() {
            peer.probe(is_tick, host, &self.subscription, now);
        }
        Ok((!peers.is_empty() || !held.is_empty()).then_some(self.due))
    }
}

/// The task that measures the paths.
struct Sampling {
    paths: Arc<Mutex<Paths>>,
    /// When the peers that are not being measured are looked at next.
    due: Instant,
}

impl Task for Sampling {
    fn run(&mut self, now: Instant) -> Result<Option<Instant>> {
        let (peers, is_tick) = (&mut self.paths.lock().peers, now >= self.due);
        if is_tick {
            self.due = next_tick(now, TICK);
        }
        let wanted = peers.values_mut().filter(|peer| is_tick || peer.is_measuring());
        wanted.for_each(|peer| peer.sample(now));
        if peers.values().any(PeerPaths::is_measuring) {
            return Ok(Some(now + (SAMPLING_SHARE * now.elapsed()).clamp(SAMPLE_PERIOD, TICK)));
        }
        Ok((!peers.is_empty()).then_some(self.due))
    }
}

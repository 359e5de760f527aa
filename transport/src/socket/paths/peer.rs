//! The paths to one set of a peer's addresses, and the connections that are on them.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genever_telemetry::status;
use slab::Slab;

use super::health::{Health, Outage, State, choose};
use super::probe::{Probe, ProbeEnd, SILENT_TICKS};
use super::speed::{Sample, Speeds};
use super::{MAX_PATHS, Route};
use crate::runtime::Subscription;
use crate::socket::Handle;
use crate::socket::tcp_info::TcpInfo;

/// The first connections wait this long for the paths to answer, so that they need not move at once.
const FIRST_ANSWER: Duration = Duration::from_millis(100);
/// The longest pause between the probes of a path that has never worked, in ticks.
const LONGEST_PAUSE: u32 = 64;

/// What the process knows beyond one peer's paths.
#[derive(Default)]
pub(super) struct Host {
    /// Its own addresses that have no carrier.
    pub without_carrier: Vec<IpAddr>,
    /// The addresses from which probes have come with a secret, and which are therefore those of peers.
    pub callers: HashSet<IpAddr>,
}

struct Path {
    route: Route,
    /// False if the first path has been left to the routing table, since it does not work when bound.
    is_bound: bool,
    health: Health,
    probe: Option<Probe>,
    /// The ticks until the next probe starts.
    pause: u32,
    /// How many probes have ended.
    probes: u32,
    /// Whether the log has said that it is slow.
    is_known_slow: bool,
    bytes: u64,
    moves: u64,
}

/// A socket that dials the peer.
struct User {
    handle: Handle,
    lane: usize,
    connection: Option<Connection>,
    /// Whether its connection has been ended for a move.
    is_moving: bool,
    /// Set by its owner while data that it has asked for is on its way.
    awaits_data: Arc<AtomicBool>,
}

struct Connection {
    /// It stays open until [`PeerPaths::detach`].
    descriptor: RawFd,
    /// `None` if it goes where the routing table leads.
    path: Option<usize>,
    /// What it had carried, both ways, at the last sample.
    bytes: u64,
}

impl Connection {
    fn socket(&self) -> BorrowedFd<'_> {
        // SAFETY: the caller of `attach` keeps it open while this exists.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

/// A change of a path, for the log.
struct News {
    text: String,
    /// Whether it is a warning even if no traffic moves.
    is_fault: bool,
}

pub(super) struct PeerPaths {
    paths: Vec<Path>,
    users: Slab<User>,
    speeds: Speeds,
    created: Instant,
    news: Vec<News>,
}

impl Path {
    fn route(&self) -> Option<&Route> {
        self.is_bound.then_some(&self.route)
    }

    fn fail(&mut self, outage: Outage, now: Instant) -> Option<News> {
        let is_mtu = matches!(outage, Outage::Mtu(_));
        let is_news = !matches!(&self.health.state, State::Down(old) if !is_mtu || *old == outage);
        let what = if self.health.has_ever_worked() { "is down" } else { "is left out" };
        let text = format!("{} {what} ({outage})", self.route);
        let is_fault = is_mtu || self.health.works();
        self.health.fail(outage, now);
        self.probe = None;
        is_news.then_some(News { text, is_fault })
    }

    fn confirm(&mut self, now: Instant) -> Option<News> {
        let before = self.health.state.clone();
        self.health.confirm(now);
        let what = match (before, &self.health.state) {
            (State::Down(_), _) => "answers again",
            (State::Healing(_), State::Up) => "is back",
            _ => return None,
        };
        Some(News { text: format!("{} {what}", self.route), is_fault: false })
    }

    /// Deals with the end of the path's probe. `is_first` is true for the path to the handle's own address.
    fn end_probe(&mut self, end: ProbeEnd, is_first: bool, now: Instant) -> Option<News> {
        (self.probe, self.probes) = (None, self.probes.saturating_add(1));
        // Without a pause, a probe that fails at once would be started again by every event.
        self.pause = 1;
        let outage = match end {
            // The process that held the probe has closed, and another one of that host may take it.
            ProbeEnd::Closed(_) if self.health.works() => {
                self.pause = SILENT_TICKS;
                return None;
            }
            ProbeEnd::Closed(error) => Outage::Error(error.to_string()),
            ProbeEnd::Failed(outage) => outage,
        };
        if !self.health.has_ever_worked() {
            self.pause = LONGEST_PAUSE.min(self.probes.saturating_mul(self.probes));
            // Routes may be asymmetric. What works on a host with one interface must work here too.
            self.is_bound ^= is_first && !matches!(outage, Outage::Mtu(_));
            if !self.is_bound && self.probes == 1 {
                self.pause = 0;
                return None;
            }
        }
        self.fail(outage, now)
    }
}

impl PeerPaths {
    pub fn new(routes: Vec<Route>, now: Instant) -> Self {
        let path = |route| Path {
            route,
            is_bound: true,
            health: Health::default(),
            probe: None,
            pause: 0,
            probes: 0,
            is_known_slow: false,
            bytes: 0,
            moves: 0,
        };
        let paths = routes.into_iter().map(path).collect();
        Self { paths, users: Slab::new(), speeds: Speeds::new(now), created: now, news: Vec::new() }
    }

    /// Adds a socket that carries share number `lane` of its transfers. Returns its key.
    pub fn add_user(&mut self, handle: Handle, lane: usize, awaits_data: Arc<AtomicBool>) -> usize {
        self.users.insert(User { handle, lane, connection: None, is_moving: false, awaits_data })
    }

    /// Returns true if that was the last.
    pub fn remove_user(&mut self, user: usize) -> bool {
        self.users.remove(user);
        self.users.is_empty()
    }

    fn chosen(&self) -> Vec<usize> {
        let paths = self.paths.iter().map(|path| (&path.health.state, path.route.shares));
        choose(&paths.collect::<Vec<_>>())
    }

    /// Returns true while a new connection should wait for the paths' first answers.
    pub fn is_undecided(&self, now: Instant) -> bool {
        let is_awaited = |path: &Path| path.route.shares && path.health.state == State::Untested;
        now < self.created + FIRST_ANSWER && self.paths.iter().any(is_awaited)
    }

    /// Returns the path that a user's next connection takes, and its route if it is bound to one.
    pub fn path_of(&self, user: usize) -> (Option<usize>, Option<Route>) {
        let path = self.speeds.deal(&self.chosen(), self.users[user].lane);
        (path, path.and_then(|path| self.paths[path].route().cloned()))
    }

    /// Records a user's new connection. Returns true if a measurement has begun.
    ///
    /// # Safety
    /// The descriptor must stay open until the user is detached or removed.
    pub unsafe fn attach(
        &mut self,
        user: usize,
        descriptor: RawFd,
        path: Option<usize>,
        now: Instant,
    ) -> bool {
        self.users[user].connection = Some(Connection { descriptor, path, bytes: 0 });
        // The paths may have changed since the user asked.
        self.move_users(user..user + 1);
        let was_measuring = self.speeds.is_measuring();
        if self.users[user].lane > 0 && self.is_spread() {
            self.speeds.measure(now);
        }
        self.speeds.is_measuring() && !was_measuring
    }

    /// Forgets a user's connection. Returns true if it was ended for a move.
    pub fn detach(&mut self, user: usize) -> bool {
        self.users[user].connection = None;
        std::mem::take(&mut self.users[user].is_moving)
    }

    fn connections_on(&self, path: usize) -> usize {
        let connections = self.users.iter().filter_map(|(_, user)| user.connection.as_ref());
        connections.filter(|it| it.path == Some(path)).count()
    }

    fn is_spread(&self) -> bool {
        (0..self.paths.len()).filter(|&path| self.connections_on(path) > 0).count() > 1
    }

    /// Advances the probes, and moves the connections if a path has changed.
    pub fn probe(&mut self, is_tick: bool, host: &Host, subscription: &Subscription, now: Instant) {
        let (before, mut lost) = (self.chosen(), Vec::new());
        for (index, path) in self.paths.iter_mut().enumerate() {
            if path.is_bound && host.without_carrier.contains(&path.route.source) {
                self.news.extend(path.fail(Outage::OwnCarrier, now));
                continue;
            }
            path.pause = path.pause.saturating_sub(is_tick.into());
            let outcome = match &mut path.probe {
                Some(probe) => {
                    probe.poll(&mut lost).and_then(|()| if is_tick { probe.tick() } else { Ok(()) })
                }
                None if path.pause > 0 => Ok(()),
                None => {
                    // Any of the users' listeners serves, and some may have closed.
                    let turn = path.probes as usize % self.users.len().max(1);
                    let Some((_, user)) = self.users.iter().nth(turn) else { return };
                    let probe = Probe::start(&user.handle, path.route(), subscription);
                    probe.map(|probe| path.probe = Some(probe)).map_err(ProbeEnd::from)
                }
            };
            let has_crossed = path.probe.as_ref().is_some_and(Probe::has_crossed);
            // A process that is stopped or gone gives no answer. If no path works, sockets still need one that
            // reaches its host, to find out which it is.
            let is_reached = match &outcome {
                Ok(()) => path.probe.as_ref().is_some_and(Probe::has_delivered),
                Err(end) => matches!(end, ProbeEnd::Closed(_)),
            };
            let is_peers =
                path.health.has_ever_worked() || host.callers.contains(&path.route.destination);
            if before.is_empty() && is_reached && is_peers {
                self.news.extend(path.confirm(now));
            }
            self.news.extend(match outcome {
                Ok(()) if has_crossed => path.confirm(now),
                Ok(()) => None,
                Err(end) => path.end_probe(end, index == 0, now),
            });
        }
        for (index, path) in self.paths.iter_mut().enumerate() {
            if lost.contains(&path.route.destination) {
                self.news.extend(path.fail(Outage::PeerCarrier, now));
            }
            if !path.health.works() && self.speeds.slowness(index).is_some() {
                self.speeds.forget(index);
                path.is_known_slow = false;
            }
        }
        if !self.news.is_empty() || self.chosen() != before {
            self.rebalance();
        }
    }

    pub fn is_measuring(&self) -> bool {
        self.speeds.is_measuring()
    }

    /// Counts what the paths have carried, and moves the connections if their speeds have changed.
    pub fn sample(&mut self, now: Instant) {
        let mut samples = [Sample::default(); MAX_PATHS];
        for (_, User { connection, awaits_data, .. }) in &mut self.users {
            let Some(connection) = connection else { continue };
            let Some(path) = connection.path else { continue };
            let info = TcpInfo::read(connection.socket());
            let bytes = (info.acknowledged + info.received).saturating_sub(connection.bytes);
            connection.bytes += bytes;
            self.paths[path].bytes += bytes;
            samples[path].bytes += bytes;
            samples[path].is_busy |= info.is_busy || awaits_data.load(Ordering::Relaxed);
        }
        if self.speeds.record(samples, now) {
            for (index, path) in self.paths.iter_mut().enumerate() {
                let slowness = self.speeds.slowness(index);
                if std::mem::replace(&mut path.is_known_slow, slowness.is_some())
                    != slowness.is_some()
                {
                    let what = slowness
                        .map_or("is as fast as the others again".to_owned(), |part| {
                            format!("is slow ({})", describe_slowness(part))
                        });
                    self.news
                        .push(News { text: format!("{} {what}", path.route), is_fault: false });
                }
            }
            self.rebalance();
        } else if samples.iter().any(Sample::is_worth_measuring) && self.is_spread() {
            self.speeds.measure(now);
        }
    }

    /// Ends the connections of these users that are not on their path. Returns the paths that they will take.
    fn move_users(&mut self, users: std::ops::Range<usize>) -> Vec<usize> {
        let (chosen, mut targets) = (self.chosen(), Vec::new());
        for key in users {
            let Some(user) = self.users.get_mut(key) else { continue };
            let Some(path) = self.speeds.deal(&chosen, user.lane) else { break };
            if let Some(connection) = user.connection.take_if(|it| it.path != Some(path)) {
                // Its owner gets an event, reads what has arrived, finds the end, and dials again.
                let _ = rustix::net::shutdown(connection.socket(), rustix::net::Shutdown::Read);
                user.is_moving = true;
                targets.push(path);
            }
        }
        targets.sort_unstable();
        targets.dedup();
        targets
    }

    /// Moves the connections, and logs the news with that. Without news a move only tries a path out.
    fn rebalance(&mut self) {
        let targets = self.move_users(0..self.users.capacity());
        let news = std::mem::take(&mut self.news);
        if news.is_empty() {
            return;
        }
        let causes = news.iter().map(|it| it.text.as_str()).collect::<Vec<_>>().join(", and ");
        let mut names = Vec::new();
        for path in targets {
            self.paths[path].moves += 1;
            names.push(self.paths[path].route.to_string());
        }
        if !names.is_empty() {
            tracing::warn!("{causes}: traffic moves to {}", names.join(" and "));
        } else if news.iter().any(|it| it.is_fault) {
            tracing::warn!("{causes}");
        } else {
            tracing::info!("{causes}");
        }
    }

    pub fn status(&self) -> Vec<status::Path> {
        let chosen = self.chosen();
        let describe = |(index, path): (usize, &Path)| {
            let (state, reason) = match (&path.health.state, self.speeds.slowness(index)) {
                (State::Untested, _) => ("untested", String::new()),
                (State::Down(why), _) if path.health.has_ever_worked() => ("down", why.to_string()),
                (State::Down(why), _) => ("left out", why.to_string()),
                (_, Some(part)) => ("slow", describe_slowness(part)),
                _ if chosen.contains(&index) => ("active", String::new()),
                _ => ("standby", String::new()),
            };
            let mut shown = status::Path::default();
            shown.interface.clone_from(&path.route.interface);
            shown.peer = path.route.destination.to_string();
            (shown.state, shown.reason, shown.up) = (state.to_owned(), reason, path.health.works());
            shown.connections = self.connections_on(index) as u64;
            (shown.bytes, shown.moves) = (path.bytes, path.moves);
            shown
        };
        self.paths.iter().enumerate().map(describe).collect()
    }
}

pub(crate) fn describe_slowness(part: f64) -> String {
    format!("{:.0}% of the best path's speed", 100.0 * part)
}

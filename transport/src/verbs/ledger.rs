//! Which of the RDMA paths to one peer work, and saying so. Nothing here runs by itself: connections report what
//! becomes of them, and ask what to try.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Instant;

use genever_telemetry::status;
use parking_lot::Mutex;
use tracing::Span;

use super::Outage;
use super::health::Health;
use crate::socket::describe_slowness;
use crate::topology::MAX_PORTS;

/// What the paths to one peer are called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PathNames {
    /// By RDMA path, the best first: this host's port and the peer's. The path after them is TCP.
    pub ports: Vec<[String; 2]>,
    pub host: IpAddr,
    pub rank: Option<usize>,
}

impl PathNames {
    fn of(&self, path: usize) -> String {
        let Some([from, to]) = self.ports.get(path) else { return "TCP".to_owned() };
        let peer = self.rank.map_or_else(|| self.host.to_string(), |rank| format!("rank {rank}"));
        format!("the path from {from} to {to} of {peer}")
    }
}

#[derive(Debug, Default)]
struct Path {
    health: Health,
    /// When its latest connection was made.
    connected: Option<Instant>,
    /// Its part of the best path's speed, if that is small.
    slowness: Option<f64>,
    connections: u64,
    moves: u64,
}

#[derive(Debug, Default)]
struct State {
    paths: [Path; MAX_PORTS + 1],
    /// The path that was last said to carry the traffic.
    carrier: usize,
    /// What has not been logged, because the traffic has no path yet. If the peer is gone, it never will.
    news: Vec<String>,
}

/// The state of the paths to one peer. All connections to it share this.
#[derive(Debug)]
pub(crate) struct Ledger {
    pub names: PathNames,
    /// The number of paths, from the first on, that share the traffic.
    pub shared: usize,
    /// A bit for each path that is down.
    down: AtomicU8,
    bytes: [AtomicU64; MAX_PORTS + 1],
    state: Mutex<State>,
    span: Span,
}

/// Counts a connection on its path, until it is dropped.
#[derive(Debug)]
pub(crate) struct Tenancy(Arc<Ledger>, usize);

impl Tenancy {
    pub fn count_bytes(&self, bytes: u64) {
        self.0.bytes[self.1].fetch_add(bytes, Relaxed);
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.0.state.lock().paths[self.1].connections -= 1;
    }
}

impl Ledger {
    pub fn new(names: PathNames, shared: usize, span: Span) -> Arc<Self> {
        let (down, bytes, state) = Default::default();
        Arc::new(Self { names, shared, down, bytes, state, span })
    }

    /// The index of the TCP path, which is the number of RDMA paths.
    pub fn tcp(&self) -> usize {
        self.names.ports.len()
    }

    #[inline(always)]
    pub fn is_down(&self, path: usize) -> bool {
        self.down.load(Relaxed) >> path & 1 != 0
    }

    pub fn has_ever_worked(&self, path: usize) -> bool {
        self.state.lock().paths[path].health.has_ever_worked()
    }

    pub fn has_connected_since(&self, path: usize, time: Instant) -> bool {
        self.state.lock().paths[path].connected.is_some_and(|connected| connected >= time)
    }

    /// Returns true if the caller may connect over a path: it is not down, or its time has come.
    pub fn may_try(&self, path: usize) -> bool {
        let health = &mut self.state.lock().paths[path].health;
        health.outage().is_none() || health.claim_retry(Instant::now())
    }

    /// Records that an RDMA path does not work.
    pub fn fail(&self, path: usize, outage: Outage) {
        let state = &mut *self.state.lock();
        let health = &mut state.paths[path].health;
        let what = if path == 0 || health.has_ever_worked() { "is down" } else { "is left out" };
        let news = format!("{} {what} ({outage})", self.names.of(path));
        if health.fail(outage, Instant::now()) {
            self.down.fetch_or(1 << path, Relaxed);
            state.news.push(news);
            self.log_news(state);
        }
    }

    /// As [`fail`](Self::fail), for an attempt to connect. If the path was down, the next one comes later.
    pub fn fail_to_connect(&self, path: usize, outage: Outage) {
        if self.is_down(path) {
            self.state.lock().paths[path].health.fail_again(Instant::now());
        } else {
            self.fail(path, outage);
        }
    }

    /// Records a new connection, which shows that its path works.
    pub fn occupy(self: &Arc<Self>, path: usize) -> Tenancy {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.paths[path].connections += 1;
        state.paths[path].connected = Some(now);
        if state.paths[path].health.confirm(now) {
            self.down.fetch_and(!(1 << path), Relaxed);
            state.news.push(format!("{} is back", self.names.of(path)));
        }
        self.log_news(state);
        Tenancy(self.clone(), path)
    }

    pub fn set_slowness(&self, path: usize, slowness: Option<f64>) {
        self.state.lock().paths[path].slowness = slowness;
    }

    fn best(&self) -> usize {
        self.down.load(Relaxed).trailing_ones() as usize
    }

    fn log_news(&self, state: &mut State) {
        let best = self.best();
        if state.news.is_empty() || state.paths[best].connections == 0 {
            return;
        }
        let causes = std::mem::take(&mut state.news).join(", and ");
        if std::mem::replace(&mut state.carrier, best) == best {
            tracing::warn!(parent: &self.span, "{causes}");
        } else {
            state.paths[best].moves += 1;
            tracing::warn!(parent: &self.span, "{causes}: traffic moves to {}", self.names.of(best));
        }
    }

    /// Describes the paths that have been tried, unless that is only the first and it works.
    pub fn status(&self) -> Vec<status::Path> {
        let (state, host) = (self.state.lock(), self.names.host);
        let describe = |(index, path): (usize, &Path)| {
            let has_worked = path.health.has_ever_worked();
            let (name, reason) = match (path.health.outage(), path.slowness) {
                (Some(why), _) if index == 0 || has_worked => ("down", why.to_string()),
                (Some(why), _) => ("left out", why.to_string()),
                _ if !has_worked => return None,
                (_, Some(part)) => ("slow", describe_slowness(part)),
                _ if index < self.shared || index == self.best() => ("active", String::new()),
                _ => ("standby", String::new()),
            };
            let mut shown = status::Path::default();
            (shown.interface, shown.peer) = match self.names.ports.get(index) {
                Some([from, to]) => (from.clone(), format!("{to}@{host}")),
                None => ("tcp".to_owned(), host.to_string()),
            };
            (shown.state, shown.reason, shown.up) = (name.to_owned(), reason, !self.is_down(index));
            (shown.connections, shown.moves) = (path.connections, path.moves);
            shown.bytes = self.bytes[index].load(Relaxed);
            Some(shown)
        };
        let is_tried =
            |path: &Path| path.health.has_ever_worked() || path.health.outage().is_some();
        if !self.is_down(0) && !state.paths[1..].iter().any(is_tried) {
            return Vec::new();
        }
        state.paths.iter().enumerate().filter_map(describe).collect()
    }
}

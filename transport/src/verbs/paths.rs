//! The paths from a rank's RDMA ports to one peer's: which of them work, and saying so. See `docs/paths.md`.
//!
//! Path 0 joins the two ranks' own ports. The next ones may share its traffic, and the rest stand by. The last is
//! TCP. Nothing here runs by itself: connections report what becomes of them, and ask what to try.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use genever_rdma::TrafficClass;
use genever_telemetry::{Watch, status};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::Span;

use super::health::Health;
use super::manager::Role;
use super::{ConnectError, Connector, Dialled, Outage, Patience, Pending};
use crate::socket::describe_slowness;
use crate::topology::{MAX_PORTS, Port};

/// For how long a peer's word that its port is down is believed. After that, silence shows it.
const ALARM: Duration = Duration::from_secs(2);

/// What a rank tells the others of one of its ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PortInfo {
    name: String,
    rail: usize,
    crosses_rails: bool,
    /// Whether windows are registered with it.
    shares: bool,
}

impl PortInfo {
    /// Describes a rank's own port, and then its spares.
    pub fn all(ports: &[Port]) -> Vec<Self> {
        let describe = |(index, port): (usize, &Port)| Self {
            name: port.name(),
            rail: port.rail,
            crosses_rails: port.crosses_rails,
            shares: index <= ports[0].partners,
        };
        ports.iter().enumerate().map(describe).collect()
    }
}

/// Returns the indices of the two ports of each path. Spares are paired in order, so that two paths have a port in
/// common only if one rank has fewer. Where rails do not meet, a spare is paired with the peer's port on its rail.
fn pair(own: &[PortInfo], theirs: &[PortInfo]) -> Vec<(usize, usize)> {
    let rails_meet = own[0].crosses_rails && theirs[0].crosses_rails;
    let spares = (1..own.len().max(theirs.len())).filter_map(|index| {
        if rails_meet {
            return Some((index.min(own.len() - 1), index.min(theirs.len() - 1)));
        }
        let rail = own.get(index)?.rail;
        Some((index, theirs.iter().position(|port| port.rail == rail)?))
    });
    std::iter::once((0, 0)).chain(spares).collect()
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

/// The paths to one peer. All connections to it share this.
#[derive(Debug)]
pub(crate) struct PeerPaths {
    pub connector: Arc<Connector>,
    pub peer: usize,
    /// Whether connections leave a path that fails. Otherwise there is only path 0.
    pub fails_over: bool,
    /// By RDMA path: the index of this rank's port, and of the peer's.
    ports: Vec<(usize, usize)>,
    peer_ports: Vec<PortInfo>,
    shared: usize,
    /// A bit for each path that is down.
    down: AtomicU8,
    bytes: [AtomicU64; MAX_PORTS + 1],
    state: Mutex<State>,
    span: Span,
}

/// Counts a connection on its path, until it is dropped.
#[derive(Debug)]
pub(crate) struct Tenancy(Arc<PeerPaths>, usize);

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

impl PeerPaths {
    pub fn new(
        connector: &Arc<Connector>,
        peer: usize,
        peer_ports: Vec<PortInfo>,
        fails_over: bool,
        span: &Span,
    ) -> Arc<Self> {
        let own = PortInfo::all(&connector.ports);
        let ports = if fails_over { pair(&own, &peer_ports) } else { vec![(0, 0)] };
        let shares = |&(path, &(from, to)): &(usize, &(usize, usize))| {
            (from, to) == (path, path) && own[from].shares && peer_ports[to].shares
        };
        Arc::new(Self {
            connector: connector.clone(),
            peer,
            fails_over,
            shared: ports.iter().enumerate().take_while(shares).count(),
            ports,
            peer_ports,
            down: AtomicU8::new(0),
            bytes: Default::default(),
            state: Mutex::default(),
            span: span.clone(),
        })
    }

    /// The number of paths that share the traffic. Each of them joins the ports that have its index.
    pub fn shared(&self) -> usize {
        self.shared
    }

    /// The index of the TCP path, which is the number of RDMA paths.
    pub fn tcp(&self) -> usize {
        self.ports.len()
    }

    #[inline(always)]
    pub fn is_down(&self, path: usize) -> bool {
        self.down.load(Relaxed) >> path & 1 != 0
    }

    pub fn has_ever_worked(&self, path: usize) -> bool {
        self.state.lock().paths[path].health.has_ever_worked()
    }

    fn is_own_port_down(&self, path: usize) -> bool {
        self.connector.ports[self.ports[path].0].nic.fault().is_some()
    }

    /// Returns why a connection should leave an RDMA path, if either port is known to be down.
    pub fn port_outage(&self, path: usize, now: Instant) -> Option<Outage> {
        if !self.fails_over {
            return None;
        } else if self.is_own_port_down(path) {
            self.connector.announce_outages();
            return Some(Outage::OwnPort);
        }
        let alarm = self.connector.alarms.lock().get(&(self.peer, self.ports[path].1)).copied();
        let is_standing = |raised| {
            now < raised + ALARM
                && self.state.lock().paths[path].connected.is_none_or(|it| it < raised)
        };
        alarm.is_some_and(is_standing).then_some(Outage::PeerPort)
    }

    /// Starts to connect over an RDMA path, unless that is down and its time has not come.
    pub fn dial<T: Role>(&self, path: usize, class: TrafficClass) -> Option<Pending<Dialled<T>>> {
        let health = &mut self.state.lock().paths[path].health;
        let is_down = health.outage().is_some();
        if is_down && (self.is_own_port_down(path) || !health.claim_retry(Instant::now())) {
            return None;
        }
        let patience = match self.fails_over {
            false => Patience::Full,
            true if path == 0 && !is_down && !health.has_ever_worked() => Patience::ForAddress,
            true => Patience::Hasty,
        };
        Some(self.connector.dial(self.peer, self.ports[path], class, patience))
    }

    /// Records that connecting has failed. The error is returned if no other path is to be tried: a first
    /// connection between the ranks' own ports that fails without an outage points to their settings.
    pub fn fail_to_connect(&self, path: usize, error: ConnectError) -> Result<(), ConnectError> {
        if self.is_down(path) {
            self.state.lock().paths[path].health.fail_again(Instant::now());
        } else if self.fails_over && (path > 0 || error.is_outage() || self.has_ever_worked(0)) {
            let outage = self.port_outage(path, Instant::now());
            self.fail(path, outage.unwrap_or_else(|| Outage::of(&error)));
        } else {
            return Err(error);
        }
        Ok(())
    }

    /// Records that an RDMA path does not work.
    pub fn fail(&self, path: usize, outage: Outage) {
        let state = &mut *self.state.lock();
        let health = &mut state.paths[path].health;
        let what = if path == 0 || health.has_ever_worked() { "is down" } else { "is left out" };
        let news = format!("{} {what} ({outage})", self.name(path));
        if health.fail(outage, Instant::now()) {
            self.down.fetch_or(1 << path, Relaxed);
            state.news.push(news);
            self.log_news(state);
        }
    }

    /// Records a new connection, which shows that its path works.
    pub fn occupy(self: &Arc<Self>, path: usize) -> Tenancy {
        let state = &mut *self.state.lock();
        state.paths[path].connections += 1;
        state.paths[path].connected = Some(Instant::now());
        if state.paths[path].health.confirm(Instant::now()) {
            self.down.fetch_and(!(1 << path), Relaxed);
            state.news.push(format!("{} is back", self.name(path)));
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
            tracing::warn!(parent: &self.span, "{causes}: traffic moves to {}", self.name(best));
        }
    }

    fn name(&self, path: usize) -> String {
        let Some(&(from, to)) = self.ports.get(path) else { return "TCP".to_owned() };
        let (from, to) = (self.connector.ports[from].name(), &self.peer_ports[to].name);
        format!("the path from {from} to {to} of rank {}", self.peer)
    }

    /// Describes the paths that have been tried, unless that is only the first and it works.
    fn status(&self) -> Vec<status::Path> {
        let (state, host) = (self.state.lock(), self.connector.handle(self.peer).address().ip());
        let describe = |(index, path): (usize, &Path)| {
            let mut shown = status::Path::default();
            (shown.interface, shown.peer) = match self.ports.get(index) {
                Some(&(from, to)) => (
                    self.connector.ports[from].name(),
                    format!("{}@{host}", self.peer_ports[to].name),
                ),
                None => ("tcp".to_owned(), host.to_string()),
            };
            let (name, reason) = match (path.health.outage(), path.slowness) {
                (Some(why), _) if index == 0 || path.health.has_ever_worked() => {
                    ("down", why.to_string())
                }
                (Some(why), _) => ("left out", why.to_string()),
                _ if !path.health.has_ever_worked() => return None,
                (_, Some(part)) => ("slow", describe_slowness(part)),
                _ if index < self.shared || index == self.best() => ("active", String::new()),
                _ => ("standby", String::new()),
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

/// Shows the paths to these peers until the result is dropped.
pub(crate) fn watch_peers(peers: &[Arc<PeerPaths>]) -> Watch {
    let shown = peers.to_vec();
    genever_telemetry::watch_paths(move || shown.iter().flat_map(|it| it.status()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(own: &[usize], theirs: &[usize], crosses_rails: bool) -> Vec<(usize, usize)> {
        let port = |rail| PortInfo { name: String::new(), rail, crosses_rails, shares: false };
        let ports = |rails: &[usize]| rails.iter().copied().map(port).collect::<Vec<_>>();
        pair(&ports(own), &ports(theirs))
    }

    #[test]
    fn a_spare_path_avoids_both_ports_of_the_first_where_it_can() {
        assert_eq!(paired(&[0, 1], &[1, 0], true), [(0, 0), (1, 1)]);
        assert_eq!(paired(&[0], &[0, 1, 2], true), [(0, 0), (0, 1), (0, 2)]);
        assert_eq!(paired(&[0, 1], &[0], true), [(0, 0), (1, 0)]);
    }

    #[test]
    fn no_path_leaves_its_rail_where_rails_do_not_meet() {
        assert_eq!(paired(&[0, 1, 2, 3], &[0, 3, 1], false), [(0, 0), (1, 2), (3, 1)]);
        assert_eq!(paired(&[0], &[0, 1], false), [(0, 0)]);
    }
}

//! The paths from a rank's RDMA ports to those of one peer in its group. See `docs/failover.md`.
//!
//! Path 0 joins the two ranks' own ports. The next ones may share its traffic, and the rest stand by. The last is
//! TCP.

use std::sync::Arc;
use std::time::{Duration, Instant};

use genever_rdma::TrafficClass;
use genever_telemetry::Watch;
use serde::{Deserialize, Serialize};
use tracing::Span;

use super::manager::Role;
use super::{ConnectError, Connector, Dialled, Ledger, Outage, PathNames, Patience, Pending};
use crate::topology::Port;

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

/// The paths to one peer. All connections to it share this.
#[derive(Debug)]
pub(crate) struct PeerPaths {
    pub connector: Arc<Connector>,
    pub peer: usize,
    /// Whether connections leave a path that fails. Otherwise there is only path 0.
    pub fails_over: bool,
    /// Each of its paths that share the traffic joins the ports that have its index.
    pub ledger: Arc<Ledger>,
    /// By RDMA path: the index of this rank's port, and of the peer's.
    ports: Vec<(usize, usize)>,
}

impl PeerPaths {
    pub fn new(
        connector: &Arc<Connector>,
        peer: usize,
        [own, theirs]: [&[PortInfo]; 2],
        fails_over: bool,
        span: &Span,
    ) -> Arc<Self> {
        let ports = if fails_over { pair(own, theirs) } else { vec![(0, 0)] };
        let shares = |&(path, &(from, to)): &(usize, &(usize, usize))| {
            (from, to) == (path, path) && own[from].shares && theirs[to].shares
        };
        let names = PathNames {
            ports: ports
                .iter()
                .map(|&(from, to)| [&own[from], &theirs[to]].map(|it| it.name.clone()))
                .collect(),
            host: connector.handle(peer).address().ip(),
            rank: Some(peer),
        };
        let ledger =
            Ledger::new(names, ports.iter().enumerate().take_while(shares).count(), span.clone());
        Arc::new(Self { connector: connector.clone(), peer, fails_over, ledger, ports })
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
        let is_standing =
            |raised| now < raised + ALARM && !self.ledger.has_connected_since(path, raised);
        alarm.is_some_and(is_standing).then_some(Outage::PeerPort)
    }

    /// Starts to connect over an RDMA path, unless that is down and its time has not come.
    pub fn dial<T: Role>(&self, path: usize, class: TrafficClass) -> Option<Pending<Dialled<T>>> {
        let is_down = self.ledger.is_down(path);
        if is_down && (self.is_own_port_down(path) || !self.ledger.may_try(path)) {
            return None;
        }
        let patience = match self.fails_over {
            false => Patience::Full,
            true if path == 0 && !is_down && !self.ledger.has_ever_worked(0) => {
                Patience::ForAddress
            }
            true => Patience::Hasty,
        };
        Some(self.connector.dial(self.peer, self.ports[path], class, patience))
    }

    /// Records that connecting has failed. The error is returned if no other path is to be tried: a first
    /// connection between the ranks' own ports that fails without an outage points to their settings.
    pub fn fail_to_connect(&self, path: usize, error: ConnectError) -> Result<(), ConnectError> {
        let is_first = path == 0 && !self.ledger.is_down(0) && !self.ledger.has_ever_worked(0);
        if !self.fails_over || is_first && !error.is_outage() {
            return Err(error);
        }
        let outage = self.port_outage(path, Instant::now());
        self.ledger.fail_to_connect(path, outage.unwrap_or_else(|| Outage::of(&error)));
        Ok(())
    }
}

/// Shows the paths to these peers until the result is dropped.
pub(crate) fn watch_peers(peers: &[Arc<PeerPaths>]) -> Watch {
    let ledgers: Vec<_> = peers.iter().map(|paths| paths.ledger.clone()).collect();
    genever_telemetry::watch_paths(move || ledgers.iter().flat_map(|it| it.status()).collect())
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

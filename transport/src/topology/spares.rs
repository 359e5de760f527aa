//! The further RDMA ports of a rank: those that share its traffic, and those that stand by.

use std::collections::BTreeSet;

use super::host::Host;
use super::seat::Seat;

/// The most RDMA ports that one rank of a group uses, its own included.
pub(crate) const MAX_PORTS: usize = 4;

impl Host {
    /// Returns the ports that may take the place of `own`, the nearest to its GPU first. Equally near ones follow
    /// it in turn, so that the ranks of a host do not all choose the same.
    pub fn standbys(&self, own: usize) -> Vec<usize> {
        let gpu = self.gpus.iter().min_by_key(|gpu| self.ports[own].distance(Some(gpu)));
        let is_alike = |&port: &usize| {
            port != own && self.ports[port].is_infiniband == self.ports[own].is_infiniband
        };
        let mut ports: Vec<_> = self.usable_compute_ports().filter(is_alike).collect();
        ports.sort_by_key(|&port| (self.cost(gpu, port), port < own, port));
        ports
    }

    /// Returns the ports that may share the traffic of the rank that has `own`: those that are as near and as
    /// fast, and that remain for its GPU when every GPU has been given one. Where the neighbours are unknown,
    /// any port may be theirs, so there are none.
    pub fn partners(&self, seat: &Seat, own: usize) -> Vec<usize> {
        let is_alone = self.gpus.is_empty() && seat.gpu.is_none() && seat.local_rank.is_none();
        let (gpus, position) = match self.position_of_gpu(seat) {
            Some(position) => (self.gpus.iter().map(Some).collect(), position),
            None if is_alone => (vec![None], 0),
            None => return Vec::new(),
        };
        let (mut taken, mut partners) = (BTreeSet::new(), Vec::new());
        for round in 0..MAX_PORTS {
            let ports: Vec<_> = self.assign_round(&gpus, round).iter().map(|it| it.port).collect();
            let port = ports[position];
            if round == 0 && port != own {
                break;
            }
            if round > 0 && !taken.contains(&port) && !ports[..position].contains(&port) {
                partners.push(port);
            }
            taken.extend(ports);
        }
        partners
    }
}

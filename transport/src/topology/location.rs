//! Where the ranks of a group are, and which of them probe each other.

use std::collections::HashMap;

/// Where one rank of a group is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// Its host. Hosts are numbered from 0, in the order of their lowest ranks.
    pub host: usize,
    /// The rail of its NIC. Ranks of different hosts with the same rail reach each other best. It is 0 without
    /// an RDMA port.
    pub rail: usize,
}

impl Location {
    /// The location on `rail` of `host`.
    pub fn new(host: usize, rail: usize) -> Self {
        Self { host, rail }
    }
}

/// A rank's neighbours in the ring along which a group probes an RDMA link. Both may be the rank itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ProbePeers {
    /// The rank that it sends to.
    pub next: usize,
    /// The rank that sends to it.
    pub previous: usize,
}

impl ProbePeers {
    /// The ranks of each rail form a ring, which goes from host to host.
    ///
    /// A rail that has ranks of only one host would get no test of its cable that way. If there is such a
    /// rail and rails meet, all ranks form one ring.
    pub fn new(locations: &[Location], rails_meet: bool, rank: usize) -> Self {
        let is_one_ring = rails_meet && has_rail_within_one_host(locations);
        let shares_ring =
            |&peer: &usize| is_one_ring || locations[peer].rail == locations[rank].rail;
        let mut ranks_of_host = HashMap::new();
        let with_turn = |peer: usize| {
            let host = locations[peer].host;
            (*ranks_of_host.entry(host).and_modify(|turn| *turn += 1).or_insert(0), host, peer)
        };
        let mut ring: Vec<_> = (0..locations.len()).filter(shares_ring).map(with_turn).collect();
        ring.sort_unstable();
        let own = ring.iter().take_while(|&&(.., peer)| peer != rank).count();
        let after = |steps: usize| ring[(own + steps) % ring.len()].2;
        Self { next: after(1), previous: after(ring.len() - 1) }
    }
}

fn has_rail_within_one_host(locations: &[Location]) -> bool {
    let mut sole_hosts = HashMap::new();
    for &Location { host, rail } in locations {
        sole_hosts.entry(rail).or_insert(Some(host)).take_if(|sole| *sole != host);
    }
    sole_hosts.values().any(Option::is_some)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the rank that each rank sends to, given the ranks' hosts and rails.
    fn targets(ranks: &[(usize, usize)], rails_meet: bool) -> Vec<usize> {
        let locations: Vec<_> =
            ranks.iter().map(|&(host, rail)| Location::new(host, rail)).collect();
        let peers = |rank| ProbePeers::new(&locations, rails_meet, rank);
        for rank in 0..ranks.len() {
            assert_eq!(peers(peers(rank).next).previous, rank);
        }
        (0..ranks.len()).map(|rank| peers(rank).next).collect()
    }

    #[test]
    fn probes_go_to_the_next_host_of_the_rail() {
        let three_hosts = [(0, 0), (0, 1), (1, 1), (1, 0), (2, 0), (2, 1)];
        for rails_meet in [false, true] {
            assert_eq!(targets(&three_hosts, rails_meet), [3, 2, 5, 4, 0, 1]);
        }
        assert_eq!(targets(&[(0, 0), (0, 0), (1, 0), (1, 0)], false), [2, 3, 1, 0]);
    }

    #[test]
    fn a_rank_alone_on_its_rail_crosses_rails_only_if_they_meet() {
        let uneven = [(0, 0), (0, 1), (1, 0)];
        assert_eq!(targets(&uneven, false), [2, 1, 0]);
        assert_eq!(targets(&uneven, true), [2, 0, 1]);
    }
}

//! Which ranks share a host, and which rank of each host handles which part.

use genever_transport::{Error, Location, Result};

/// With this many hosts, the parts spread evenly over a host's ranks without taking turns.
const MANY_HOSTS: usize = 16;
/// The most turns. Each is one more variant of a schedule.
const MAX_TURNS: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
struct Place {
    host: usize,
    rail: usize,
    /// Its index among the ranks of its host.
    position: u32,
    /// Its index among all ranks, when they are listed host by host.
    sequence: usize,
}

/// The hosts of a communicator. It is the same on every rank.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The ranks of each host, by rail and then by number.
    hosts: Vec<Vec<u32>>,
    /// By rank.
    places: Vec<Place>,
    /// Where rails do not meet: those that every host has. Only they carry traffic.
    shared_rails: Option<Vec<usize>>,
    /// The host with the most ranks.
    widest: usize,
    seats: u32,
    turns: u32,
    /// Whether every rank can store to the scratch memory of all ranks of its host.
    pub stores: bool,
}

impl Cluster {
    /// Fails if the rails do not meet and no rail reaches every host.
    pub fn new(locations: &[Location], rails_meet: bool) -> Result<Self> {
        let count = locations.iter().map(|location| location.host + 1).max().unwrap_or(0);
        let mut hosts = vec![Vec::new(); count];
        for (rank, location) in (0..).zip(locations) {
            hosts[location.host].push(rank);
        }
        let rail = |&rank: &u32| locations[rank as usize].rail;
        let mut places = vec![Place::default(); locations.len()];
        let mut sequence = 0;
        for (host, ranks) in hosts.iter_mut().enumerate() {
            ranks.sort_by_key(rail);
            for (position, rank) in (0..).zip(&*ranks) {
                places[*rank as usize] = Place { host, rail: rail(rank), position, sequence };
                sequence += 1;
            }
        }
        let rails: Vec<Vec<_>> =
            hosts.iter().map(|ranks| ranks.iter().map(rail).collect()).collect();
        let shared_rails = (!rails_meet).then(|| shared_rails(&hosts, &rails)).transpose()?;

        let sizes = || hosts.iter().map(Vec::len);
        let (least, most) = (sizes().min().unwrap_or(1), sizes().max().unwrap_or(1));
        let are_alike =
            if rails_meet { least == most } else { rails.iter().all(|it| *it == rails[0]) };
        let seats = if are_alike || rails_meet { most.div_ceil(least) } else { most };
        // After this many turns, each rank of every host has had each part equally often.
        let is_cycle = |turns: &usize| sizes().all(|size| turns.is_multiple_of(size));
        let turns = if are_alike || count >= MANY_HOSTS {
            1
        } else {
            (1..MAX_TURNS).find(is_cycle).unwrap_or(MAX_TURNS)
        };
        let widest = sizes().position(|size| size == most).unwrap_or(0);
        let (seats, turns) = (seats as u32, turns as u32);
        Ok(Self { hosts, places, shared_rails, widest, seats, turns, stores: false })
    }

    pub fn ranks(&self) -> usize {
        self.places.len()
    }

    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    pub fn host_of(&self, rank: u32) -> usize {
        self.places[rank as usize].host
    }

    /// The index of `rank` in [`Cluster::ranks_of`] its host.
    pub fn position(&self, rank: u32) -> u32 {
        self.places[rank as usize].position
    }

    pub fn ranks_of(&self, host: usize) -> &[u32] {
        &self.hosts[host]
    }

    /// The ranks of the host that has the most.
    pub fn widest(&self) -> &[u32] {
        &self.hosts[self.widest]
    }

    /// A bound on how many ranks of one host have the same [agent](Cluster::agent) on any host.
    pub fn seats(&self) -> u32 {
        self.seats
    }

    /// How many different turns [`Cluster::agent`] should be given, to load all NICs of a host alike.
    pub fn turns(&self) -> u32 {
        self.turns
    }

    /// Returns true if some rank is on a rail that not every host has, and so needs an agent on its
    /// own host.
    pub fn has_relays(&self) -> bool {
        let is_off = |shared: &Vec<usize>| self.places.iter().any(|it| !shared.contains(&it.rail));
        self.shared_rails.as_ref().is_some_and(is_off)
    }

    /// Returns the rank of `host` that sends and receives the part of `owner` between hosts.
    ///
    /// Between hosts that are alike it is the rank in the owner's position, and so on its rail.
    /// Otherwise the ranks of `host` take the parts in rotation, which `turn` advances. Where rails
    /// do not meet, all agents of a part are on one rail.
    pub fn agent(&self, host: usize, owner: u32, turn: u32) -> u32 {
        let Place { host: home, rail, sequence, .. } = self.places[owner as usize];
        let rotation = sequence + turn as usize;
        let rail = self.shared_rails.as_ref().map(|shared| {
            if shared.contains(&rail) { rail } else { shared[rotation % shared.len()] }
        });
        let (at_home, candidates) = (self.on_rail(home, rail), self.on_rail(host, rail));
        match at_home.iter().position(|&rank| rank == owner) {
            Some(index) if at_home.len() == candidates.len() => candidates[index],
            _ => candidates[rotation % candidates.len()],
        }
    }

    /// The ranks of `host` on `rail`, or on any rail.
    fn on_rail(&self, host: usize, rail: Option<usize>) -> &[u32] {
        let ranks = self.ranks_of(host);
        let Some(rail) = rail else { return ranks };
        let before = |rail| ranks.partition_point(|&rank| self.places[rank as usize].rail < rail);
        &ranks[before(rail)..before(rail + 1)]
    }
}

/// Returns the rails that every host has. `rails` lists those of each host's ranks.
fn shared_rails(hosts: &[Vec<u32>], rails: &[Vec<usize>]) -> Result<Vec<usize>> {
    let mut shared = rails[0].clone();
    shared.dedup();
    for (ranks, theirs) in hosts.iter().zip(rails) {
        if !shared.iter().any(|rail| theirs.contains(rail)) {
            return Err(Error::Usage(format!(
                "the rails do not meet, and none of them reaches every host: the host of rank {} has ranks \
                 on rails {theirs:?}, and the hosts before it share rails {shared:?}",
                ranks[0]
            )));
        }
        shared.retain(|rail| theirs.contains(rail));
    }
    Ok(shared)
}

#[cfg(test)]
impl Cluster {
    /// Hosts of these sizes with the ranks in order, each on the rail of its position.
    pub fn of_sizes(sizes: &[usize], rails_meet: bool, stores: bool) -> Self {
        let on_host = |(host, &size)| (0..size).map(move |rail| Location::new(host, rail));
        let locations: Vec<_> = sizes.iter().enumerate().flat_map(on_host).collect();
        Self { stores, ..Self::new(&locations, rails_meet).unwrap() }
    }
}

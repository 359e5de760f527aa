//! Schedules with a part for each rail. `owners` lists one rank for each part, whose agents carry it.

use super::builder::{Builder, Duty, contribution, like};
use crate::schedule::Span::{Output, Slot};
use crate::schedule::{Move, Span};

/// How many hosts one host sends a short broadcast to.
const SHORT_FAN_OUT: usize = 16;

/// A host's neighbours in a tree of hosts.
struct Family {
    parent: Option<usize>,
    children: Vec<usize>,
}

impl Family {
    /// The family of `place` in a heap of `count` places. `host` names the host in a place.
    fn in_heap(place: usize, count: usize, fan_out: usize, host: impl Fn(usize) -> usize) -> Self {
        let children = place * fan_out + 1..count.min((place + 1) * fan_out + 1);
        let parent = place.checked_sub(1).map(|place| host(place / fan_out));
        Self { parent, children: children.map(&host).collect() }
    }
}

/// A binary heap's leaves are its later half. So a heap and its mirror image share no inner node, and with
/// pieces taking them in turn, every host sends and receives as much as in a ring.
fn mirror(place: usize, count: usize, is_mirrored: bool) -> usize {
    if is_mirrored { count - 1 - place } else { place }
}

impl Builder<'_> {
    /// Returns how `host` handles the parts, by their number.
    fn rails_of(&self, host: usize, owners: &[u32]) -> Vec<Duty> {
        self.duties(host, (0..).zip(owners.iter().copied()))
    }

    fn seats_for(&self, owners: &[u32]) -> u32 {
        self.cluster.seats().min(owners.len() as u32)
    }

    /// This rank's duties.
    fn own_rails(&self, owners: &[u32]) -> Vec<Duty> {
        let mut duties = self.rails_of(self.host, owners);
        duties.retain(|duty| duty.agent == self.me);
        duties
    }

    /// Waits for the agents on `hosts` of this rank's parts.
    fn wait_for_hosts(&mut self, hosts: &[usize], owners: &[u32]) {
        let (mine, mut agents) = (self.own_rails(owners), Vec::new());
        for &host in hosts {
            let there = self.rails_of(host, owners);
            agents.extend(mine.iter().map(|duty| there[duty.part as usize].agent));
        }
        self.wait(agents);
    }

    /// Sends this rank's parts, which lie in `sources`, to their agents on `hosts`. They land in the slot
    /// `first` plus the receiver's seat.
    fn send_to_hosts(&mut self, hosts: &[usize], owners: &[u32], sources: &[Span], first: u32) {
        let (mine, mut data) = (self.own_rails(owners), Vec::new());
        for &host in hosts {
            let there = self.rails_of(host, owners);
            for (duty, &from) in mine.iter().zip(sources) {
                let Duty { part, agent, seat } = there[duty.part as usize];
                data.push((agent, Move { part, from, to: like(from, first + seat) }));
            }
        }
        self.send(data);
    }

    /// Collects each part at its agent. Returns this rank's duties, each with the inputs of its host.
    fn collect_rails(&mut self, owners: &[u32]) -> Vec<(Duty, Vec<Span>)> {
        let duties = self.rails_of(self.host, owners);
        let collected = self.collect(&duties, self.seats_for(owners), owners.len() as u32);
        collected.into_iter().map(|(index, inputs)| (duties[index], inputs)).collect()
    }

    fn share_rails(&mut self, owners: &[u32], source: impl Fn(&Duty) -> Span) {
        let duties = self.rails_of(self.host, owners);
        self.share(&duties, owners.len() as u32, |index| source(&duties[index]));
    }

    /// Every host adds the sums of all hosts in the same order, and so gets the same bits.
    pub fn one_shot(&mut self, owners: &[u32]) {
        let (cluster, host, seats) = (self.cluster, self.host, self.seats_for(owners));
        let hosts = cluster.hosts();
        let first = self.reserve_for_queues(hosts as u32 * seats);
        let row = |host: usize| first + host as u32 * seats;
        let item = |(duty, inputs): (Duty, _)| (duty.part, inputs, row(host) + duty.seat);
        let items = self.collect_rails(owners).into_iter().map(item).collect();
        let sums = self.contribute(items);

        let others: Vec<_> = (1..hosts).map(|distance| (host + distance) % hosts).collect();
        self.send_to_hosts(&others, owners, &sums, row(host));
        self.wait_for_hosts(&others, owners);
        for Duty { part, seat, .. } in self.own_rails(owners) {
            let sum = |host| contribution(cluster.ranks_of(host).len(), row(host) + seat);
            self.reduce(part, (0..hosts).map(sum).collect(), Output(part));
        }
        self.share_rails(owners, |duty| Output(duty.part));
    }

    pub fn tree(&mut self, owners: &[u32], is_mirrored: bool) {
        let (cluster, seats) = (self.cluster, self.seats_for(owners));
        let hosts = cluster.hosts();
        // Mirroring twice changes nothing, so this maps hosts to places, and places to hosts.
        let swap = |it| mirror(it, hosts, is_mirrored);
        let family = |host| Family::in_heap(swap(host), hosts, 2, swap);
        let Family { parent, children } = family(self.host);
        let (inbox, up) = (self.reserve_for_queues(2 * seats), self.reserve_for_queues(seats));
        let row = |child: usize| inbox + (swap(child) as u32 - 1) % 2 * seats;

        let mut mine = self.collect_rails(owners);
        self.wait_for_hosts(&children, owners);
        for (duty, terms) in &mut mine {
            let count = |child| cluster.ranks_of(child).len() + family(child).children.len();
            terms.extend(
                children.iter().map(|&child| contribution(count(child), row(child) + duty.seat)),
            );
        }
        if let Some(parent) = parent {
            let item = |(duty, terms): (Duty, _)| (duty.part, terms, up + duty.seat);
            let sums = self.contribute(mine.into_iter().map(item).collect());
            self.send_to_hosts(&[parent], owners, &sums, row(self.host));
        } else {
            for (Duty { part, .. }, terms) in mine {
                self.reduce(part, terms, Output(part));
            }
        }
        self.pass_down(owners, &Family { parent, children }, |duty| Output(duty.part));
    }

    /// Brings each part from the tree's root, where `at_root` says where it lies, to all outputs.
    fn pass_down(&mut self, owners: &[u32], family: &Family, at_root: impl Fn(&Duty) -> Span) {
        let first = self.reserve_for_queues(self.seats_for(owners));
        let slot = |duty: &Duty| Slot(first + duty.seat);
        let source = |duty: &Duty| if family.parent.is_some() { slot(duty) } else { at_root(duty) };
        let mine = self.own_rails(owners);
        self.wait_for_hosts(family.parent.as_slice(), owners);
        self.copy(mine.iter().map(|duty| Move {
            part: duty.part,
            from: source(duty),
            to: slot(duty),
        }));
        self.send_to_hosts(&family.children, owners, &Vec::from_iter(mine.iter().map(slot)), first);
        self.share_rails(owners, source);
    }

    /// A shallow tree on the root's rail.
    pub fn short_broadcast(&mut self, root: u32) {
        let (hosts, top) = (self.cluster.hosts(), self.cluster.host_of(root));
        let place = (self.host + hosts - top) % hosts;
        let family = Family::in_heap(place, hosts, SHORT_FAN_OUT, |place| (place + top) % hosts);
        self.broadcast(root, &[root], &family);
    }

    /// The root's host sends each piece once, to the top of a binary tree of the other hosts.
    pub fn long_broadcast(&mut self, root: u32, owners: &[u32], is_mirrored: bool) {
        let (hosts, top) = (self.cluster.hosts(), self.cluster.host_of(root));
        let swap = |it| mirror(it, hosts - 1, is_mirrored);
        let host_in = |place| (top + 1 + swap(place)) % hosts;
        let family = match ((self.host + hosts - top) % hosts).checked_sub(1) {
            None => Family { parent: None, children: vec![host_in(0)] },
            Some(other) => {
                let family = Family::in_heap(swap(other), hosts - 1, 2, host_in);
                Family { parent: family.parent.or(Some(top)), ..family }
            }
        };
        self.broadcast(root, owners, &family);
    }

    /// Signals go up the first part's tree to the root, which thus learns that all ranks have begun. The
    /// data then goes down.
    fn broadcast(&mut self, root: u32, owners: &[u32], family: &Family) {
        let leader = |host| self.rails_of(host, &owners[..1])[0].agent;
        let (here, above) = (leader(self.host), family.parent.map_or(root, leader));
        let below: Vec<_> = family.children.iter().copied().map(leader).collect();
        if self.me == here {
            let neighbours = self.neighbours().into_iter().filter(|&rank| rank != root);
            self.wait(neighbours.chain(below));
            self.signal((above != here).then_some(above));
        } else if self.me == root {
            self.wait([here]);
        } else {
            self.signal([here]);
        }

        let duties =
            if family.parent.is_none() { self.rails_of(self.host, owners) } else { Vec::new() };
        let seats = if self.cluster.widest().len() > 1 { self.seats_for(owners) } else { 0 };
        let held = self.hand_to_agents(&duties, (seats, owners.len() as u32), |_| root);
        self.pass_down(owners, family, held);
    }
}

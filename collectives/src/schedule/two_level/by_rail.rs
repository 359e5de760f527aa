//! Schedules with a part for each rail. `owners` lists one rank for each part, whose agents carry it.

use super::builder::{Builder, Duty, contribution, like};
use super::tree::{Family, Tree};
use crate::schedule::Span::{Output, Slot};
use crate::schedule::{Move, Span};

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

    /// Sends the sums up a tree in which no host has more than two children. On the top host, returns this rank's
    /// duties with all their terms.
    fn sum_up(&mut self, owners: &[u32], tree: Tree) -> Vec<(Duty, Vec<Span>)> {
        let (cluster, seats) = (self.cluster, self.seats_for(owners));
        let family = |host| tree.family(host, cluster.hosts());
        let Family { parent, children } = family(self.host);
        let between_hosts = if cluster.hosts() > 1 { seats } else { 0 };
        let (inbox, up) =
            (self.reserve_for_queues(2 * between_hosts), self.reserve_for_queues(between_hosts));

        let mut mine = self.collect_rails(owners);
        self.wait_for_hosts(&children, owners);
        for (row, &child) in (0..).zip(&children) {
            let count = cluster.ranks_of(child).len() + family(child).children.len();
            mine.iter_mut().for_each(|(duty, terms)| {
                terms.push(contribution(count, inbox + row * seats + duty.seat))
            });
        }
        let Some(parent) = parent else { return mine };
        let item = |(duty, terms): (Duty, _)| (duty.part, terms, up + duty.seat);
        let sums = self.contribute(mine.into_iter().map(item).collect());
        let row = u32::from(family(parent).children[0] != self.host);
        self.send_to_hosts(&[parent], owners, &sums, inbox + row * seats);
        Vec::new()
    }

    pub fn tree(&mut self, owners: &[u32], tree: Tree) {
        for (Duty { part, .. }, terms) in self.sum_up(owners, tree) {
            self.reduce(part, terms, Output(part));
        }
        self.pass_down(owners, &tree.family(self.host, self.cluster.hosts()), |duty| {
            Output(duty.part)
        });
    }

    /// The sums go up to the root, which thus learns that all ranks have begun. Signals then go down the first
    /// part's tree, and tell the others.
    pub fn reduce_to(&mut self, root: u32, owners: &[u32], tree: Tree) {
        let relayed = if self.cluster.widest().len() > 1 { owners.len() as u32 } else { 0 };
        let (outbox, inbox) = (
            self.reserve_for_queues(relayed.min(self.seats_for(owners))),
            self.reserve_within_host(relayed),
        );
        let mut data = Vec::new();
        for (Duty { part, seat, .. }, terms) in self.sum_up(owners, tree) {
            let result = if self.me == root { Output(part) } else { Slot(outbox + seat) };
            self.reduce(part, terms, result);
            data.extend(
                (self.me != root)
                    .then_some((root, Move { part, from: result, to: Slot(inbox + part) })),
            );
        }
        self.send(data);
        if self.me == root {
            let theirs: Vec<_> = self
                .rails_of(self.host, owners)
                .into_iter()
                .filter(|duty| duty.agent != root)
                .collect();
            self.wait(theirs.iter().map(|duty| duty.agent));
            self.copy(theirs.iter().map(|&Duty { part, .. }| Move {
                part,
                from: Slot(inbox + part),
                to: Output(part),
            }));
        }
        let (nearer, farther) =
            self.signal_tree(root, owners, &tree.family(self.host, self.cluster.hosts()));
        self.wait(nearer);
        self.signal(farther);
    }

    /// This rank's parent and children in a tree of all ranks, whose root is `root`. On each host the first
    /// part's agent stands for the others.
    fn signal_tree(&self, root: u32, owners: &[u32], family: &Family) -> (Option<u32>, Vec<u32>) {
        let leader = |host| self.rails_of(host, &owners[..1])[0].agent;
        let here = leader(self.host);
        if self.me != here {
            return if self.me == root { (None, vec![here]) } else { (Some(here), Vec::new()) };
        }
        let above = Some(family.parent.map_or(root, leader)).filter(|&above| above != here);
        let neighbours = self.neighbours().into_iter().filter(|&rank| rank != root);
        (above, neighbours.chain(family.children.iter().copied().map(leader)).collect())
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

    /// Signals go up the first part's tree to the root, which thus learns that all ranks have begun. The
    /// data then goes down.
    pub fn broadcast(&mut self, root: u32, owners: &[u32], tree: Tree) {
        let family = &tree.family(self.host, self.cluster.hosts());
        let (nearer, farther) = self.signal_tree(root, owners, family);
        self.wait(farther);
        self.signal(nearer);

        let duties =
            if family.parent.is_none() { self.rails_of(self.host, owners) } else { Vec::new() };
        let seats = if self.cluster.widest().len() > 1 { self.seats_for(owners) } else { 0 };
        let held = self.hand_to_agents(&duties, (seats, owners.len() as u32), |_| root);
        self.pass_down(owners, family, held);
    }
}

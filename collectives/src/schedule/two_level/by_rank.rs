//! Schedules with a part for each rank. An agent exchanges its parts directly with the agents of all other
//! hosts, which sends as few bytes as a ring does, in one hop.
//!
//! Hosts are named by their distance from this one, so that at any moment they send to different
//! hosts. The steps within a host take a few distances at a time, a *wave*, so that their slots do
//! not grow with the job.

use super::builder::{Builder, Duty, contribution, like};
use crate::schedule::Span::{Input, Output, Slot};
use crate::schedule::{Move, Span};

/// The most distances in a wave.
const WAVE: usize = 8;

/// One part of a wave that this rank is the agent of, with the inputs of all ranks of its host.
struct Collected {
    distance: usize,
    /// The position of the part's owner on its host.
    position: usize,
    duty: Duty,
    inputs: Vec<Span>,
}

impl Builder<'_> {
    fn ahead(&self, distance: usize) -> usize {
        (self.host + distance) % self.cluster.hosts()
    }

    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.cluster.hosts() - distance)
    }

    /// Returns how `host` handles the parts of the ranks of `home`, by their position.
    fn duties_for(&self, host: usize, home: usize) -> Vec<Duty> {
        self.duties(host, self.cluster.ranks_of(home).iter().map(|&rank| (rank, rank)))
    }

    /// The parts of this host's ranks that this rank is the agent of, each with its position. That is
    /// its own part, unless rails do not meet.
    fn home_duties(&self) -> Vec<(usize, Duty)> {
        let duties = self.duties_for(self.host, self.host).into_iter().enumerate();
        duties.filter(|(_, duty)| duty.agent == self.me).collect()
    }

    /// Returns this rank's agent on its own host, if that is another rank.
    fn relay(&self) -> Option<u32> {
        let position = self.cluster.position(self.me) as usize;
        Some(self.duties_for(self.host, self.host)[position].agent).filter(|&it| it != self.me)
    }

    /// Reserves `width` queue slots for each other host and seat. Returns the first slot of a distance
    /// and a seat.
    fn reserve_by_distance(&mut self, width: u32) -> impl Fn(usize, u32) -> u32 + use<> {
        let seats = self.cluster.seats();
        let first = self.reserve_for_queues((self.cluster.hosts() as u32 - 1) * seats * width);
        move |distance, seat| first + ((distance as u32 - 1) * seats + seat) * width
    }

    /// Cuts `distances` into waves. Also returns how many distances a wave has at most.
    fn waves(&mut self, distances: impl Iterator<Item = usize>) -> (Vec<Vec<usize>>, u32) {
        let distances: Vec<_> = distances.collect();
        self.reuses_sets = distances.len() > WAVE;
        (distances.chunks(WAVE).map(<[usize]>::to_vec).collect(), distances.len().min(WAVE) as u32)
    }

    /// Collects every part at its agent, wave by wave, and has `send` pass on those of other hosts.
    /// `at_home` are the duties for this host's own parts, which come last and are returned.
    fn collect_in_waves(
        &mut self,
        at_home: &[Duty],
        mut send: impl FnMut(&mut Self, Vec<Collected>),
    ) -> Vec<Collected> {
        let (hosts, seats) = (self.cluster.hosts(), self.cluster.seats());
        let (waves, length) = self.waves(1..=hosts);
        let mut kept = Vec::new();
        for wave in waves {
            let (mut listed, mut duties) = (Vec::new(), Vec::new());
            for (row, distance) in (0..).zip(wave) {
                let theirs = match distance == hosts {
                    true => at_home.to_vec(),
                    false => self.duties_for(self.host, self.ahead(distance)),
                };
                duties.extend(
                    theirs.iter().map(|&duty| Duty { seat: row * seats + duty.seat, ..duty }),
                );
                listed.extend(
                    theirs
                        .into_iter()
                        .enumerate()
                        .map(|(position, duty)| (distance, position, duty)),
                );
            }
            let most_parts = length * self.cluster.widest().len() as u32;
            let describe = |(index, inputs): (usize, _)| {
                let (distance, position, duty) = listed[index];
                Collected { distance, position, duty, inputs }
            };
            let collected =
                self.collect(&duties, length * seats, most_parts).into_iter().map(describe);
            let leaving;
            (kept, leaving) = collected.partition(|it| it.distance == hosts);
            send(self, leaving);
        }
        kept
    }

    /// Returns how the owner's host handles a collected part.
    fn at_owner(&self, collected: &Collected) -> Duty {
        let home = self.ahead(collected.distance);
        self.duties_for(home, home)[collected.position]
    }

    /// Returns the agent at `distance` behind this host of the part of the rank in `position` here.
    fn sender(&self, distance: usize, position: usize) -> u32 {
        self.duties_for(self.behind(distance), self.host)[position].agent
    }

    /// Brings each part's contributions to its agent on its owner's host. Returns this rank's duties there,
    /// each with all the terms.
    fn scatter_sums(&mut self) -> Vec<(Duty, Vec<Span>)> {
        let (outbox, inbox) = (self.reserve_by_distance(1), self.reserve_by_distance(1));
        let at_home = self.duties_for(self.host, self.host);
        let kept = self.collect_in_waves(&at_home, |builder, leaving| {
            let item = |it: &Collected| {
                (it.duty.part, it.inputs.clone(), outbox(it.distance, it.duty.seat))
            };
            let sums = builder.contribute(leaving.iter().map(item).collect());
            let message = |(it, from): (&Collected, Span)| {
                let Duty { part, agent, seat } = builder.at_owner(it);
                (agent, Move { part, from, to: like(from, inbox(it.distance, seat)) })
            };
            builder.send(leaving.iter().zip(sums).map(message).collect());
        });
        let (mut senders, mut complete) = (Vec::new(), Vec::new());
        for Collected { position, duty, inputs: mut terms, .. } in kept {
            for distance in 1..self.cluster.hosts() {
                let ranks = self.cluster.ranks_of(self.behind(distance)).len();
                terms.push(contribution(ranks, inbox(distance, duty.seat)));
                senders.push(self.sender(distance, position));
            }
            complete.push((duty, terms));
        }
        self.wait(senders);
        complete
    }

    /// Brings every part to every output. `held` says where this rank holds the part of a home duty.
    fn gather(&mut self, held: impl Fn(&Duty) -> Span) {
        let hosts = self.cluster.hosts();
        let (outbox, inbox) =
            (self.reserve_for_queues(self.cluster.seats()), self.reserve_by_distance(1));
        let mine = self.home_duties();
        let stage = |(_, duty): &(_, Duty)| Move {
            part: duty.part,
            from: held(duty),
            to: Slot(outbox + duty.seat),
        };
        self.copy(mine.iter().map(stage));
        let mut data = Vec::new();
        for distance in 1..hosts {
            let there = self.duties_for(self.ahead(distance), self.host);
            for &(position, Duty { part, seat, .. }) in &mine {
                let to = Slot(inbox(distance, there[position].seat));
                data.push((there[position].agent, Move { part, from: Slot(outbox + seat), to }));
            }
        }
        self.send(data);

        let (waves, length) = self.waves(0..hosts);
        for wave in waves {
            let (mut distances, mut duties, mut senders) = (Vec::new(), Vec::new(), Vec::new());
            for distance in wave {
                let home = self.behind(distance);
                for (duty, at_home) in
                    self.duties_for(self.host, home).into_iter().zip(self.duties_for(home, home))
                {
                    if distance > 0 && duty.agent == self.me {
                        senders.push(at_home.agent);
                    }
                    distances.push(distance);
                    duties.push(duty);
                }
            }
            self.wait(senders);
            let source = |index: usize| match distances[index] {
                0 => held(&duties[index]),
                distance => Slot(inbox(distance, duties[index].seat)),
            };
            self.share(&duties, length * self.cluster.widest().len() as u32, source);
        }
    }

    pub fn all_gather(&mut self) {
        if !self.cluster.has_relays() {
            return self.gather(|duty| Input(duty.part));
        }
        let at_home = self.duties_for(self.host, self.host);
        let held = self.hand_to_agents(&at_home, (self.cluster.seats(), 1), |duty| duty.part);
        self.gather(held);
    }

    pub fn two_shot(&mut self) {
        for (Duty { part, .. }, terms) in self.scatter_sums() {
            self.reduce(part, terms, Output(part));
        }
        self.gather(|duty| Output(duty.part));
    }

    pub fn reduce_scatter(&mut self) {
        let relays = u32::from(self.cluster.has_relays());
        let outbox = self.reserve_for_queues(relays * self.cluster.seats());
        let inbox = Slot(self.reserve_within_host(relays));
        let mut relayed = Vec::new();
        for (Duty { part, seat, .. }, terms) in self.scatter_sums() {
            let result = if part == self.me { Output(part) } else { Slot(outbox + seat) };
            self.reduce(part, terms, result);
            if part != self.me {
                relayed.push((part, Move { part, from: result, to: inbox }));
            }
        }
        self.send(relayed);
        if let Some(agent) = self.relay() {
            self.wait([agent]);
            self.copy([Move { part: self.me, from: inbox, to: Output(self.me) }]);
        }
    }

    /// What the ranks of a host have for one rank elsewhere is collected on that rank's rail, and crosses
    /// under one signal.
    pub fn all_to_all(&mut self) {
        let (cluster, me) = (self.cluster, self.me);
        let width = cluster.widest().len() as u32;
        let (outbox, inbox) = (self.reserve_by_distance(width), self.reserve_by_distance(width));
        let relay_slots = u32::from(cluster.has_relays()) * (cluster.hosts() as u32 - 1) * width;
        let relay_inbox = self.reserve_within_host(relay_slots);
        let relayed = |distance: usize, position: u32| {
            Slot(relay_inbox + (distance as u32 - 1) * width + position)
        };

        // Within the host, a piece goes straight to its receiver.
        let here = cluster.ranks_of(self.host);
        let at_home: Vec<_> =
            here.iter().map(|&rank| Duty { part: rank, agent: rank, seat: 0 }).collect();
        let kept = self.collect_in_waves(&at_home, |builder, leaving| {
            let (mut copies, mut data) = (Vec::new(), Vec::new());
            for it in &leaving {
                let Duty { part, agent, seat } = builder.at_owner(it);
                for (position, &from) in (0..).zip(&it.inputs) {
                    let staged = Slot(outbox(it.distance, it.duty.seat) + position);
                    copies.push(Move { part, from, to: staged });
                    data.push((
                        agent,
                        Move { part, from: staged, to: Slot(inbox(it.distance, seat) + position) },
                    ));
                }
            }
            builder.copy(copies);
            builder.send(data);
        });
        let keep = |from, &sender: &u32| Move { part: me, from, to: Output(sender) };
        self.copy(
            kept.iter()
                .flat_map(|it| it.inputs.iter().zip(here).map(|(&from, rank)| keep(from, rank))),
        );

        let remote_ranks: Vec<_> = (1..cluster.hosts())
            .flat_map(|distance| {
                (0..).zip(cluster.ranks_of(self.behind(distance))).map(move |it| (distance, it))
            })
            .collect();
        let (mut senders, mut copies, mut data) = (Vec::new(), Vec::new(), Vec::new());
        for (position, Duty { part, seat, .. }) in self.home_duties() {
            senders.extend((1..cluster.hosts()).map(|distance| self.sender(distance, position)));
            for &(distance, (position, sender)) in &remote_ranks {
                let from = Slot(inbox(distance, seat) + position);
                match part == me {
                    true => copies.push(keep(from, sender)),
                    false => {
                        data.push((part, Move { part, from, to: relayed(distance, position) }))
                    }
                }
            }
        }
        self.wait(senders);
        self.copy(copies);
        self.send(data);
        if let Some(agent) = self.relay() {
            self.wait([agent]);
            self.copy(
                remote_ranks.iter().map(|&(distance, (position, sender))| {
                    keep(relayed(distance, position), sender)
                }),
            );
        }
    }
}

//! The steps within a host.
//!
//! Successive steps alternate between two sets of slots. If there are more than two, every rank signals
//! all its neighbours in every step, and only after it has used what the step before brought. So a rank
//! that has the signals of one step may write to the slots of the step before it.

use super::builder::{Builder, Duty};
use crate::schedule::Span::{Input, Output, Slot};
use crate::schedule::{Move, Span};

/// The first slots of one step.
#[derive(Clone, Copy)]
pub struct SlotSet {
    inbox: u32,
    /// Where neighbours are reached by queues, sources are staged here, since they must lie in a window.
    staging: u32,
}

impl Builder<'_> {
    /// The other ranks of this host, starting after this one, so that they do not all store to the same
    /// GPU at once.
    pub fn neighbours(&self) -> Vec<u32> {
        let (before, from_me) =
            self.cluster.ranks_of(self.host).split_at(self.cluster.position(self.me) as usize);
        [&from_me[1..], before].concat()
    }

    /// Returns the slots for the next step, in which a rank receives at most `inbox` pieces and sends
    /// at most `sources` different ones. A later step must not need more than the one whose set it takes.
    pub fn next_set(&mut self, inbox: u32, sources: u32) -> SlotSet {
        if self.sets.len() < 2 {
            let has_neighbours = self.cluster.widest().len() > 1;
            let staged = if has_neighbours && !self.cluster.stores { sources } else { 0 };
            let set = SlotSet {
                inbox: self.reserve_within_host(if has_neighbours { inbox } else { 0 }),
                staging: self.reserve_for_queues(staged),
            };
            self.sets.push(set);
        }
        self.steps_within_host += 1;
        self.sets[(self.steps_within_host - 1) % 2]
    }

    /// Sends `data` to neighbours. Messages with the same source must be adjacent.
    fn store(&mut self, mut data: Vec<(u32, Move)>, set: SlotSet) {
        let mut staged: Vec<Move> = Vec::new();
        for (_, message) in data.iter_mut().filter(|_| !self.cluster.stores) {
            if matches!(message.from, Input(_) | Output(_)) {
                if staged.last().is_none_or(|last| last.from != message.from) {
                    staged.push(Move { to: Slot(set.staging + staged.len() as u32), ..*message });
                }
                message.from = Slot(set.staging + staged.len() as u32 - 1);
            }
        }
        self.copy(staged);
        self.send_and_signal(data, self.everyone_if_sets_are_reused());
    }

    fn everyone_if_sets_are_reused(&self) -> Vec<u32> {
        if self.reuses_sets { self.neighbours() } else { Vec::new() }
    }

    /// Every rank hands its input of each part to the part's agent. The seats are below `seats`, and no
    /// host has more than `most_parts` duties here.
    ///
    /// Returns this rank's duties, by their index, each with the inputs of all ranks of the host.
    pub fn collect(
        &mut self,
        duties: &[Duty],
        seats: u32,
        most_parts: u32,
    ) -> Vec<(usize, Vec<Span>)> {
        let (cluster, me) = (self.cluster, self.me);
        let row = cluster.widest().len() as u32 - 1;
        // A step that shares as many parts may take the set later.
        let set = self
            .next_set((seats * row).max(if self.reuses_sets { most_parts } else { 0 }), most_parts);
        let inbox = |duty: &Duty, sender: u32| {
            let position = cluster.position(sender);
            let column = position - u32::from(position > cluster.position(duty.agent));
            Slot(set.inbox + duty.seat * row + column)
        };
        let hand_over = |duty: &Duty| {
            (duty.agent, Move { part: duty.part, from: Input(duty.part), to: inbox(duty, me) })
        };
        let mut data: Vec<_> =
            duties.iter().filter(|duty| duty.agent != me).map(hand_over).collect();
        data.sort_by_key(|&(agent, _)| cluster.position(agent).wrapping_sub(cluster.position(me)));
        self.store(data, set);

        let inputs = |duty: &Duty| {
            let input = |&rank: &u32| if rank == me { Input(duty.part) } else { inbox(duty, rank) };
            cluster.ranks_of(self.host).iter().map(input).collect()
        };
        let mine = duties.iter().enumerate().filter(|(_, duty)| duty.agent == me);
        let collected: Vec<_> = mine.map(|(index, duty)| (index, inputs(duty))).collect();
        if self.reuses_sets || !collected.is_empty() {
            self.wait(self.neighbours());
        }
        collected
    }

    /// Each part goes from its agent to the outputs of all ranks of the host. `source` says where this
    /// rank holds the part of a duty, by its index. No host has more than `most_parts` duties here.
    pub fn share(&mut self, duties: &[Duty], most_parts: u32, source: impl Fn(usize) -> Span) {
        let set = self.next_set(most_parts, most_parts);
        let inbox = |index: usize| Slot(set.inbox + index as u32);
        let (mine, theirs): (Vec<_>, Vec<_>) =
            duties.iter().enumerate().partition(|(_, duty)| duty.agent == self.me);
        let keep = |duty: &Duty, from| Move { part: duty.part, from, to: Output(duty.part) };
        self.copy(mine.iter().map(|&(index, duty)| keep(duty, source(index))));

        let (neighbours, mut data) = (self.neighbours(), Vec::new());
        for &(index, &Duty { part, .. }) in &mine {
            // A queue slot may lie in pinned memory, so stores read the copy in the output.
            let from = if self.cluster.stores { Output(part) } else { source(index) };
            data.extend(
                neighbours.iter().map(|&peer| (peer, Move { part, from, to: inbox(index) })),
            );
        }
        self.store(data, set);
        let agents = theirs.iter().map(|(_, duty)| duty.agent);
        self.wait(agents.chain(self.everyone_if_sets_are_reused()));
        self.copy(theirs.iter().map(|&(index, duty)| keep(duty, inbox(index))));
    }

    /// The input of each part goes from `holder`, a function of the duty, to the part's agent. The seats
    /// are below `seats`, and a rank holds at most `most_parts` parts.
    ///
    /// Returns where the agent of a duty then finds its part.
    pub fn hand_to_agents<F: Fn(&Duty) -> u32>(
        &mut self,
        duties: &[Duty],
        (seats, most_parts): (u32, u32),
        holder: F,
    ) -> impl Fn(&Duty) -> Span + use<F> {
        let me = self.me;
        let set = SlotSet {
            inbox: self.reserve_within_host(seats),
            staging: self.reserve_for_queues(if self.cluster.stores { 0 } else { most_parts }),
        };
        let inbox = move |duty: &Duty| Slot(set.inbox + duty.seat);
        let moving = || duties.iter().filter(|duty| holder(duty) != duty.agent);
        let hand_over = |duty: &Duty| {
            (duty.agent, Move { part: duty.part, from: Input(duty.part), to: inbox(duty) })
        };
        // These slots are used once, so only the agents need a signal.
        let reuses_sets = std::mem::take(&mut self.reuses_sets);
        self.store(moving().filter(|duty| holder(duty) == me).map(hand_over).collect(), set);
        self.reuses_sets = reuses_sets;
        self.wait(moving().filter(|duty| duty.agent == me).map(&holder));
        move |duty| if holder(duty) == duty.agent { Input(duty.part) } else { inbox(duty) }
    }
}

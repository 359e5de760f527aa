//! What a seed stands for. Every rank works all of it out for itself.

use std::time::Duration;

use fastrand::Rng;

use crate::fabric::Direction;

/// Rank 3 reaches the others only through rank 1 in the bootstrap tree.
pub const RANKS: usize = 4;
/// The faults of one job.
pub const ROUNDS: u64 = 20;
/// `GENEVER_TIMEOUT`.
pub const TIMEOUT: Duration = Duration::from_secs(9);
/// The bytes that every transfer takes a part of.
pub const SOURCE_BYTES: usize = 2 << 20;
/// The most that one rank puts to another, or gets from it, in a round.
pub const INBOX_BYTES: usize = 2 << 20;

/// How one of a host's two links fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Carrier,
    Silence,
    BlackHole(Direction),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The actor resets some of its connections, and does so again as they resume.
    Reset { repeats: u32 },
    /// The actor stops the next rank's process.
    Stall { lasting: Duration, with_reset: bool },
    /// The actor's host loses every packet.
    Partition { lasting: Duration, with_reset: bool },
    /// Every link of the actor's host loses its carrier.
    Flap { lasting: Duration, with_reset: bool },
    /// One of the two links of the actor's host fails. It returns in the next round, unless that is the last.
    LostPath { wire: usize, loss: Loss },
    /// The actor posts a bad WQE to a queue of the GIN table, or of the RMA table.
    BadWqe { on_rma: bool },
    /// The actor is killed.
    Kill,
    /// The actor's host loses every packet from now on.
    Silence,
    /// The actor is stopped, and the others go on to register a window.
    Freeze,
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reset { .. } => "reset",
            Self::Stall { lasting, .. } if lasting > TIMEOUT => "stall beyond the timeout",
            Self::Stall { .. } => "stall",
            Self::Partition { .. } => "partition",
            Self::Flap { .. } => "flap",
            Self::LostPath { loss: Loss::Carrier, .. } => "lost carrier on one path",
            Self::LostPath { loss: Loss::Silence, .. } => "silent loss on one path",
            Self::LostPath { loss: Loss::BlackHole(_), .. } => "black hole on one path",
            Self::BadWqe { .. } => "bad WQE",
            Self::Kill => "kill",
            Self::Silence => "lasting partition",
            Self::Freeze => "freeze",
        }
    }

    pub fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::Silence | Self::Freeze)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub fault: Fault,
    pub actor: usize,
    seed: u64,
}

/// One set of processes. Its last round's fault is fatal, and no other.
pub struct Plan {
    pub link: &'static str,
    /// How many links each rank's host has. On `local` the ranks share a host, which has none.
    pub wires: usize,
    pub rounds: Vec<Round>,
}

impl Plan {
    /// Eight seeds in a row give every number of links with every fatal fault that it can have.
    pub fn new(seed: u64) -> Self {
        let (wires, fatal) = [
            (1, Fault::Kill),
            (0, Fault::Kill),
            (1, Fault::Silence),
            (1, Fault::Freeze),
            (2, Fault::Kill),
            (0, Fault::Freeze),
            (2, Fault::Silence),
            (2, Fault::Freeze),
        ][seed as usize % 8];
        let mut random = Rng::with_seed(seed);
        let mut faults: Vec<_> = (1..ROUNDS).map(|_| passing(&mut random, wires)).collect();
        faults.push(fatal);
        let round = |fault| Round { fault, actor: random.usize(..RANKS), seed: random.u64(..) };
        let link = if wires == 0 { "local" } else { "tcp" };
        let mut rounds: Vec<_> = faults.into_iter().map(round).collect();
        spare_distrusted_paths(&mut rounds);
        Self { link, wires, rounds }
    }

    /// Names a fault together with the job's links.
    pub fn describe(&self, fault: Fault) -> String {
        format!("{}: {}", ["local", "tcp, one link", "tcp, two links"][self.wires], fault.name())
    }
}

/// A path must be in use again before it is lost, and the library's wait for that doubles with each outage. To
/// keep that to 4 s, a loss passes to the other link or gives way to a reset.
fn spare_distrusted_paths(rounds: &mut [Round]) {
    const MOST_OUTAGES: u32 = 3;
    let mut outages = [[0; RANKS]; 2];
    for Round { fault, actor, .. } in rounds {
        let is_trusted = |&wire: &usize| {
            let mut peers = (0..RANKS).filter(|peer| peer != actor);
            peers.all(|peer| outages[wire][*actor] + outages[wire][peer] <= MOST_OUTAGES)
        };
        match *fault {
            Fault::Flap { .. } => outages.iter_mut().for_each(|of_wire| of_wire[*actor] += 1),
            Fault::LostPath { wire, loss } => match [wire, 1 - wire].into_iter().find(is_trusted) {
                Some(wire) => {
                    outages[wire][*actor] += 1;
                    *fault = Fault::LostPath { wire, loss };
                }
                None => *fault = Fault::Reset { repeats: 1 },
            },
            _ => {}
        }
    }
}

fn passing(random: &mut Rng, wires: usize) -> Fault {
    let (lasting, with_reset) = (Duration::from_millis(random.u64(1..120)), random.bool());
    let lose = |random: &mut Rng, loss| Fault::LostPath { wire: random.usize(..2), loss };
    match random.u32(..300) {
        0 => Fault::Stall { lasting: lasting + TIMEOUT, with_reset },
        1..50 => Fault::Stall { lasting, with_reset },
        50..90 => Fault::BadWqe { on_rma: random.bool() },
        90..120 if wires > 0 => Fault::Partition { lasting, with_reset },
        120..150 if wires > 0 => Fault::Flap { lasting, with_reset },
        150..185 if wires == 2 => lose(random, Loss::Carrier),
        185..210 if wires == 2 => lose(random, Loss::Silence),
        210..235 if wires == 2 => {
            let direction =
                random.choice([Direction::ToHost, Direction::FromHost, Direction::Both]);
            lose(random, Loss::BlackHole(direction.unwrap()))
        }
        _ => Fault::Reset { repeats: random.u32(1..5) },
    }
}

/// Bytes of a rank's source, and their place in an inbox.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    pub length: usize,
}

/// What a list of transfers is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Put { table: usize },
    Get { table: usize },
    Message,
}

impl Round {
    /// Numbers that depend on the round and on `parts` alone.
    pub fn random(&self, parts: &[usize]) -> Rng {
        let mix = |seed, &part| Rng::with_seed(seed ^ part as u64).u64(..);
        Rng::with_seed(parts.iter().fold(self.seed, mix))
    }

    /// The transfers of bytes from `source` to `target`, in order.
    pub fn transfers(&self, purpose: Purpose, source: usize, target: usize) -> Vec<Transfer> {
        let (kind, most) = match purpose {
            Purpose::Put { table } => (table, 8),
            Purpose::Get { table } => (2 + table, 3),
            Purpose::Message => (4, 12),
        };
        let (mut random, mut end) = (self.random(&[kind, source, target]), 0);
        let count = random.usize(1..=most);
        let transfer = |_| {
            // Inline, short, staged in several blocks, and striped.
            let length = random.choice([
                1..13,
                1..200,
                1..20_000,
                1..20_000,
                1..300_000,
                512 << 10..900_000,
            ]);
            let (length, to) = (random.usize(length?), end + random.usize(..9));
            end = to + length;
            let from = random.usize(..=SOURCE_BYTES - length);
            (end <= INBOX_BYTES).then_some(Transfer { from, to, length })
        };
        (0..count).map_while(transfer).collect()
    }
}

//! What a seed stands for. Every rank works all of it out for itself.

use std::time::Duration;

use fastrand::Rng;

/// Rank 3 reaches the others only through rank 1 in the bootstrap tree.
pub const RANKS: usize = 4;
/// `GENEVER_TIMEOUT`.
pub const TIMEOUT: Duration = Duration::from_secs(9);
/// The bytes that every transfer takes a part of.
pub const SOURCE_BYTES: usize = 2 << 20;
/// The most that one rank puts to another, or gets from it, in a round.
pub const INBOX_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The actor resets some of its connections, and does so again as they resume.
    Reset { repeats: u32 },
    /// The actor stops the next rank's process.
    Stall { lasting: Duration, with_reset: bool },
    /// The actor's host loses every packet.
    Partition { lasting: Duration, with_reset: bool },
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
            Self::BadWqe { .. } => "bad WQE",
            Self::Kill => "kill",
            Self::Silence => "lasting partition",
            Self::Freeze => "freeze",
        }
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
    pub rounds: Vec<Round>,
}

impl Plan {
    /// Four seeds in a row give every link and every fatal fault.
    pub fn new(seed: u64) -> Self {
        const ROUNDS: usize = 20;
        let (link, fatal) = [
            ("tcp", Fault::Kill),
            ("local", Fault::Kill),
            ("tcp", Fault::Silence),
            ("tcp", Fault::Freeze),
        ][seed as usize % 4];
        let mut random = Rng::with_seed(seed);
        let mut faults: Vec<_> = (1..ROUNDS).map(|_| passing(&mut random, link)).collect();
        faults.push(fatal);
        let round = |fault| Round { fault, actor: random.usize(..RANKS), seed: random.u64(..) };
        Self { link, rounds: faults.into_iter().map(round).collect() }
    }
}

fn passing(random: &mut Rng, link: &str) -> Fault {
    let (lasting, with_reset) = (Duration::from_millis(random.u64(1..120)), random.bool());
    match random.u32(..300) {
        0 => Fault::Stall { lasting: lasting + TIMEOUT, with_reset },
        1..50 => Fault::Stall { lasting, with_reset },
        50..90 => Fault::BadWqe { on_rma: random.bool() },
        90..135 if link == "tcp" => Fault::Partition { lasting, with_reset },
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

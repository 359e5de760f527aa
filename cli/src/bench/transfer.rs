//! Timing and checking puts between pairs of ranks. Each rank of the first half pairs with one of the second.

use std::time::{Duration, Instant};

use anyhow::Result;
use genever_kernels::traffic::{Launcher, MAX_WIDTH, Traffic};
use genever_transport::{Endpoint, EndpointOptions, Group, OwnedWindow, Poster, QueueOptions};
use serde::Serialize;

use super::report::Tabular;
use super::{BUDGET, slowest_and_sum};

/// The longest put that a lane of a warp can post.
pub const MAX_PUT_BYTES: usize = 1 << 30;
/// The memory that one round may use, unless a single put is longer. Fewer long puts are therefore
/// in flight.
const ROUND_BYTES: usize = 64 << 20;

/// What the ranks of a pair do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// Each answers the other's put and signal with its own.
    PingPong,
    /// The first puts to the second, on so many contexts at once.
    Stream { contexts: usize },
}

impl Pattern {
    fn contexts(self) -> usize {
        if let Self::Stream { contexts } = self { contexts } else { 1 }
    }

    /// How many puts of `bytes` each context posts in a round.
    fn width(self, bytes: usize) -> usize {
        match self {
            Self::PingPong => 1,
            Self::Stream { contexts } => (ROUND_BYTES / contexts / bytes).clamp(1, MAX_WIDTH),
        }
    }

    fn puts_in_a_round(self, bytes: usize) -> usize {
        self.contexts() * self.width(bytes)
    }
}

/// One size's result, of the slowest pair.
#[derive(Serialize)]
pub struct Row {
    bytes: usize,
    /// The time of a round trip, or the interval between puts.
    time_us: f64,
    /// The rate of puts in one direction.
    million_per_s: f64,
    gb_s: f64,
    /// The number of wrong bytes, summed over all ranks.
    wrong: usize,
}

impl Tabular for Row {
    const COLUMNS: &[(&str, &str)] = &[
        ("size", "(B)"),
        ("time", "(us)"),
        ("rate", "(M/s)"),
        ("bandwidth", "(GB/s)"),
        ("#wrong", ""),
    ];

    fn cells(&self) -> Vec<String> {
        let figures = [self.time_us, self.million_per_s, self.gb_s].map(|it| format!("{it:.3}"));
        [self.bytes.to_string()]
            .into_iter()
            .chain(figures)
            .chain([self.wrong.to_string()])
            .collect()
    }

    fn wrong(&self) -> usize {
        self.wrong
    }
}

/// Measures each of `sizes`. Every rank gets the same rows.
pub fn measure(
    group: &Group,
    pattern: Pattern,
    sizes: &[usize],
    mut report: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    let most = sizes.iter().map(|&bytes| bytes * pattern.puts_in_a_round(bytes)).max();
    let mut pair = Pair::new(group, pattern, most.unwrap_or(1))?;
    for &bytes in sizes {
        let mut rounds = 1;
        let mut wrong = 0;
        // The first rounds open connections and start kernels, so the estimate grows in steps.
        let time = loop {
            let (time, wrong_now) = pair.phase(bytes, rounds)?;
            wrong += wrong_now;
            if rounds > 1 && time > BUDGET / 2 {
                break time;
            }
            rounds = ((rounds as f64 * BUDGET.div_duration_f64(time).min(100.0)) as u64).max(2);
        };
        let time_us =
            time.as_secs_f64() * 1e6 / (rounds as f64 * pattern.puts_in_a_round(bytes) as f64);
        let (million_per_s, gb_s) = (1.0 / time_us, bytes as f64 / time_us / 1e3);
        report(Row { bytes, time_us, million_per_s, gb_s, wrong })?;
    }
    Ok(())
}

/// What posts the puts: a CPU thread, or GPU kernels.
#[allow(clippy::large_enum_variant, reason = "there is one, and it stays in place")]
enum Driver {
    Thread(Poster),
    /// The launcher is first, since it waits for its kernels.
    Kernels(Launcher, Endpoint),
}

struct Pair<'a> {
    /// Declared first, so that posting has stopped before the memory is freed.
    driver: Driver,
    /// Holds the sources of the puts and, from the offset `target` on, their targets.
    memory: OwnedWindow,
    target: usize,
    group: &'a Group,
    pattern: Pattern,
    peer: usize,
    leads: bool,
    signalled: u64,
}

impl<'a> Pair<'a> {
    fn new(group: &'a Group, pattern: Pattern, most: usize) -> Result<Self> {
        let rank = group.rank();
        let ranks = group.ranks();
        let contexts = pattern.contexts();
        let target = most.next_multiple_of(4096);
        let memory = group.allocate_window(2 * target)?;
        let driver = match group.space().context() {
            None => {
                let options = QueueOptions { contexts, signals: 1, ..QueueOptions::default() };
                Driver::Thread(Poster::new(group, &options)?)
            }
            Some(context) => {
                let launcher =
                    group.agree("loading kernels", Launcher::new(context).map_err(Into::into))?;
                let options = EndpointOptions { contexts, signals: 1, timeout: None };
                Driver::Kernels(launcher, Endpoint::new(group, &options)?)
            }
        };
        let peer = (rank + ranks / 2) % ranks;
        let leads = rank < ranks.div_ceil(2);
        Ok(Self { driver, memory, target, group, pattern, peer, leads, signalled: 0 })
    }

    /// The slowest rank's time for all rounds, and all ranks' wrong bytes. Each phase sends bytes of its own.
    fn phase(&mut self, bytes: usize, rounds: u64) -> Result<(Duration, usize)> {
        let group = self.group;
        let ping_pong = self.pattern == Pattern::PingPong;
        let length = bytes * self.pattern.puts_in_a_round(bytes);
        let seeds = group.all_gather("drawing seeds", fastrand::u64(..))?;
        self.memory.memory().write(0, &payload(seeds[group.rank()], length))?;
        group.all_gather(&format!("timing puts of {bytes} bytes"), ())?;

        let start = Instant::now();
        if ping_pong || self.leads {
            match &self.driver {
                Driver::Thread(poster) => self.post(poster, bytes, rounds)?,
                Driver::Kernels(launcher, endpoint) => {
                    self.launch(launcher, endpoint, bytes, rounds)?
                }
            }
        }
        let time = start.elapsed();
        self.signalled += rounds;
        group.all_gather("ending the puts", ())?;

        let mut arrived =
            vec![0; if ping_pong || self.peer < group.ranks().div_ceil(2) { length } else { 0 }];
        self.memory.memory().read(self.target, &mut arrived)?;
        let expected = payload(seeds[self.peer], arrived.len());
        let wrong =
            arrived.iter().zip(expected).filter(|&(&got, expected)| got != expected).count();
        slowest_and_sum(group, time, wrong)
    }

    /// Posts from the CPU the same traffic as the kernels of `traffic.cu`.
    fn post(&self, poster: &Poster, bytes: usize, rounds: u64) -> Result<()> {
        let window = self.memory.window();
        let peer = self.peer;
        let contexts = self.pattern.contexts();
        let width = self.pattern.width(bytes);
        let transfer = |slot: usize| {
            let at = (slot * bytes) as u64;
            (window.at(at), window.at(self.target as u64 + at), bytes as u64)
        };
        let flush =
            || (0..contexts).try_for_each(|context| poster.wait(poster.flush(context, peer)?));
        let signal = poster.signal(0, 0)?;
        for round in self.signalled + 1..=self.signalled + rounds {
            if self.pattern == Pattern::PingPong {
                poster.wait_signal(0, 0, if self.leads { 0 } else { round })?;
                poster.put(0, peer, transfer(0), Some((signal, 1)))?;
                poster.wait_signal(0, 0, round)?;
                continue;
            }
            for context in 0..contexts {
                for slot in context * width..(context + 1) * width {
                    poster.put(context, peer, transfer(slot), None)?;
                }
            }
            if width < MAX_WIDTH {
                flush()?;
            }
        }
        Ok(flush()?)
    }

    fn launch(
        &self,
        launcher: &Launcher,
        endpoint: &Endpoint,
        bytes: usize,
        rounds: u64,
    ) -> Result<()> {
        let traffic = Traffic {
            device: endpoint.device_handle(),
            window: self.memory.window().device_handle(),
            target: self.target as u64,
            bytes: bytes as u64,
            rounds,
            signalled: self.signalled,
            peer: self.peer as u32,
            leads: self.leads.into(),
            width: self.pattern.width(bytes) as u32,
            unused: 0,
        };
        // SAFETY: the launcher, which waits for its kernels, is dropped before the queues and the window.
        unsafe {
            match self.pattern {
                Pattern::PingPong => launcher.ping_pong(&traffic)?,
                Pattern::Stream { .. } => launcher.stream(&traffic)?,
            }
        }
        Ok(endpoint.supervise(|| Ok(launcher.is_idle()?))?)
    }
}

/// Random bytes, none of them 0.
fn payload(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte = 1.max(*byte));
    bytes
}

//! An initiator and a target whose stream breaks at any byte, and may also lie.

use std::sync::{Arc, LazyLock};

use super::super::connection::Role;
use super::super::frame::Position;
use super::super::roles::{Initiator, Target};
use super::super::{Connection, OperationSender};
use super::{Directions, GROUP, Side, Stripes, carried};
use crate::fuzzing::{Arena, Input};
use crate::runtime::Poller;
use crate::wqe::{Atomic, AtomicOperation, Operation, Place, Width};

/// Every transfer goes from a rank's first window to the other's second. No two have a target byte in
/// common, and each byte is wiped as it lands, so one that lands twice shows.
struct Pair {
    arena: Arena,
    pristine: Vec<u8>,
    directions: Directions,
    sides: [Side; 2],
    channel: OperationSender,
    stripes: Stripes,
    /// By rank: how much of its second window is taken.
    taken: [u64; 2],
    /// For each operation, the bytes that have yet to land, and the signal's value after it.
    operations: Vec<(Vec<(usize, u8)>, u64)>,
    is_honest: bool,
}

const SOURCE: u32 = Arena::KEYS[0];
const SINK: u32 = Arena::KEYS[1];
/// In the target's second window, where it is aligned. Transfers land after it.
const SIGNAL: Place = Place { key: SINK, offset: 4 };
const ROOM: u64 = 800;

impl Pair {
    fn new(stripes: Stripes, is_staging: bool) -> Self {
        static POLLER: LazyLock<Arc<Poller>> = LazyLock::new(|| Arc::new(Poller::new().unwrap()));
        let (mut arena, directions) =
            (Arena::with_staging(GROUP, is_staging), Directions::default());
        for rank in 0..2 {
            let start = arena.find(rank, SINK.into(), 0, ROOM).unwrap();
            arena.bytes()[start..][..ROOM as usize].fill(0);
        }
        let (channel, operations) = OperationSender::new(POLLER.clone(), POLLER.clone(), false);
        let sides = [
            Side::new(0, &directions, |_| Role::Initiator(Initiator::new(operations))),
            Side::new(1, &directions, |member| {
                Role::Target(Target::new(member, 0, tracing::Span::none()))
            }),
        ];
        let (pristine, operations) = (arena.bytes().to_vec(), Vec::new());
        let (taken, is_honest) = ([0, 12], true);
        Self { arena, pristine, directions, sides, channel, stripes, taken, operations, is_honest }
    }

    fn find(&self, rank: usize, place: Place) -> usize {
        self.arena.find(rank, place.key.into(), place.offset, 0).unwrap()
    }

    fn submit(&mut self, input: &mut Input) {
        let (kind, from, length) =
            (input.below(4), input.below(256) as u64, input.below(256) as u64);
        // Inline puts are never striped, and a connection carries whole operations among the striped.
        let is_inline = kind == 1;
        let stripes = if is_inline || from % 3 == 0 { Stripes::ALL } else { self.stripes };
        let (owner, length) =
            (usize::from(kind != 2), if is_inline { length % 28 } else { length } + 1);
        if !self.channel.has_room(self.operations.len() as u64) || self.taken[owner] + length > ROOM
        {
            return;
        }
        let (source, sink) =
            (Place { key: SOURCE, offset: from }, Place { key: SINK, offset: self.taken[owner] });
        let (from, to) = (self.find(1 - owner, source), self.find(owner, sink));
        let remote = if owner == 1 { sink } else { source };
        let mut bytes: Vec<_> = carried(remote.offset, length, stripes)
            .map(|at| (to + at, self.pristine[from + at]))
            .collect();
        let mut signal = self.operations.last().map_or(0, |(_, signal)| *signal);
        let operation = match (kind, length as u32) {
            (3, addend) if source.offset % 2 == 1 => {
                let Some((operation, result)) =
                    self.atomic(source.offset / 2, signal, addend.into())
                else {
                    return;
                };
                (bytes, signal) = (result, signal + u64::from(addend));
                operation
            }
            (3, addend) => {
                (bytes, signal) = (Vec::new(), signal + u64::from(addend));
                Operation::Add { remote: SIGNAL, addend: addend.into() }
            }
            (2, length) => Operation::Get { local: sink, remote, length },
            (_, length) if is_inline => Operation::PutInline {
                bytes: *self.pristine[from..].first_chunk().unwrap(),
                remote,
                length,
            },
            (_, length) => Operation::Put { local: source, remote, length },
        };
        self.taken[owner] += if kind == 3 { 0 } else { length };
        self.channel.push(operation, stripes, false);
        self.operations.push((bytes, signal));
    }

    /// Returns an atomic that raises the signal from `old` by `addend`, and the bytes of its result, if those have
    /// room. Were it applied twice, or its result fetched again, the signal or the result would be wrong.
    fn atomic(
        &mut self,
        choice: u64,
        old: u64,
        addend: u64,
    ) -> Option<(Operation, Vec<(usize, u8)>)> {
        let (width, result) = match choice % 2 {
            0 => (Width::U64, old.to_ne_bytes().to_vec()),
            _ => (Width::U32, (old as u32).to_be_bytes().to_vec()),
        };
        let atomic = match choice / 2 % 4 {
            0 => Atomic::add(width, addend),
            1 => Atomic::xor(width, old ^ (old + addend)),
            2 => Atomic::swap(width, old + addend),
            _ => Atomic::compare_swap(width, old, old + addend),
        };
        let place =
            (!(choice / 8).is_multiple_of(4)).then_some(Place { key: SINK, offset: self.taken[0] });
        let operation = Operation::Atomic(AtomicOperation::new(atomic, SIGNAL, place));
        let Some(place) = place else { return Some((operation, Vec::new())) };
        if place.offset + 8 > ROOM {
            return None;
        }
        self.taken[0] += result.len() as u64;
        // A zero cannot be told from a byte that has not landed.
        let bytes = (self.find(0, place)..).zip(result).filter(|&(_, byte)| byte != 0);
        Some((operation, bytes.collect()))
    }

    fn poll(&mut self, side: usize, chunk: usize) -> bool {
        self.directions.lock().iter_mut().for_each(|direction| direction.chunk = chunk);
        let moved = self.sides[side].poll(&self.arena);
        self.check();
        moved
    }

    /// Loses all that is on the stream. `lie` may change what the ends then tell each other.
    fn break_and_resume(&mut self, lie: impl FnOnce(&mut [Position; 2])) {
        self.directions.lock().iter_mut().for_each(|direction| direction.bytes.clear());
        let stop = |side: &mut Side| side.with_resources(&self.arena, Connection::stop).unwrap();
        let mut positions = self.sides.each_mut().map(stop).map(|it| Position::decode(it.encode()));
        lie(&mut positions);
        for (side, theirs) in self.sides.iter_mut().zip(positions.into_iter().rev()) {
            let outcome = side.connection.go_on(theirs);
            assert!(outcome.is_ok() || !self.is_honest, "{outcome:?}");
        }
    }

    fn check(&mut self) {
        let (completed, at) = (self.channel.completed() as usize, self.find(1, SIGNAL));
        assert!(completed <= self.operations.len());
        let (ours, theirs) = (
            self.find(0, Place { key: SINK, offset: 0 }),
            self.find(1, Place { key: SOURCE, offset: 0 }),
        );
        let memory = self.arena.bytes();
        if !self.is_honest {
            // A peer may write to its windows, but the initiator's memory takes only what it asked for.
            let end = ours + self.taken[0] as usize;
            for range in [0..theirs, theirs + 800..ours, end..at - 4, at - 4 + 1001..Arena::BYTES] {
                assert!(memory[range.clone()] == self.pristine[range]);
            }
            return;
        }
        let signal = u64::from_ne_bytes(*memory[at..].first_chunk().unwrap());
        let mut vouched_for = true;
        for (index, (bytes, its_signal)) in self.operations.iter_mut().enumerate() {
            bytes.retain(|&(at, byte)| memory[at] != byte || std::mem::take(&mut memory[at]) == 0);
            vouched_for &= *its_signal < signal;
            let is_put = bytes.first().is_some_and(|&(to, _)| to > at);
            assert!(!(vouched_for && is_put), "a signal has overtaken a put");
            assert!(
                index >= completed || bytes.is_empty() && signal >= *its_signal,
                "completed early"
            );
        }
        assert!(
            signal == 0 || self.operations.iter().any(|(_, it)| *it == signal),
            "a wrong signal"
        );
        self.pristine[at..][..8].copy_from_slice(&signal.to_ne_bytes());
        assert!(memory == self.pristine, "a byte is wrong, or has landed twice");
    }
}

pub(crate) fn both_ends_outlive_breaks(input: Input) {
    [false, true].into_iter().for_each(|is_staging| run(Input(input.0), is_staging));
}

fn run(mut input: Input, is_staging: bool) {
    let count = 1 + input.below(3);
    let mut pair =
        Pair::new(Stripes { index: input.below(count) as u8, count: count as u8 }, is_staging);
    while !input.is_empty() {
        match input.below(32) {
            0..10 => pair.submit(&mut input),
            action @ 10..26 => drop(pair.poll(action % 2, 1 + 2 * input.below(256))),
            26..30 => pair.break_and_resume(|_| ()),
            30 => {
                pair.is_honest = false;
                let (side, lie) = (
                    input.below(2),
                    Position::decode(std::array::from_fn({
                        let start: [u8; 16] = input.array();
                        move |at| start.get(at).copied().unwrap_or(0)
                    })),
                );
                pair.break_and_resume(|positions| positions[side] = lie);
            }
            _ => {
                pair.is_honest = false;
                let (side, length) = (input.below(2), input.below(100));
                pair.directions.lock()[side].bytes.extend(input.take(length));
            }
        }
    }
    while pair.poll(0, usize::MAX) | pair.poll(1, usize::MAX) {}
    if pair.is_honest {
        assert_eq!(pair.channel.completed(), pair.operations.len() as u64, "it hangs");
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 2000, ..ProptestConfig::default() })]

        /// No byte here asks for a lie, so every run is compared with the model to its end.
        #[test]
        fn honest_ends_lose_nothing_in_any_chunks(bytes in vec((0u8..8, 0u8..30).prop_map(|(high, low)| 32 * high + low), 200)) {
            both_ends_outlive_breaks(Input(&bytes));
        }
    }
}

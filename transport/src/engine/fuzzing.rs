//! WQEs from the fuzzer, beside a model that reads them at the offsets of rdma-core's `mlx5dv.h`.

use std::sync::Arc;

use super::CopyQueue;
use super::check::{Checked, Path};
use super::extended::{Work, WqeReader};
use super::link::{Destination, EngineLink};
use super::route::execute;
use crate::fuzzing::{Arena, Input, masked_add, masked_swap, number, update};
use crate::ranks::Member;
use crate::socket::Handle;
use crate::wqe::{Dialect, Operation, Place, Request, WqeResult};

const QUEUE: u32 = 0x41;
const MEMBER: Member = Member { group: 1, rank: 0 };

pub(crate) fn copy_queue() -> CopyQueue {
    CopyQueue::new(None, 0, Arc::default())
}

/// The sink of a raw queue is the start of this window.
const SINK_WINDOW: u32 = Arena::KEYS[0];

/// The first byte gives the peer, and whether the queue is raw or takes only WQEs of one slot.
pub(crate) fn wqes(mut input: Input) {
    let mut copy_queue = copy_queue();
    let mut arena = Arena::new(MEMBER.group);
    let mut expected = arena.bytes().to_vec();
    let handle = Handle::new(([127, 0, 0, 1], 1).into()).unwrap();
    let choice = input.below(8);
    let model = Model { peer: choice % 2, is_raw: choice / 2 == 1, has_long_wqes: choice < 6 };
    let to = Destination::new(model.peer, handle, EngineLink::Local, 0).loopback();
    let index = u64::from_le_bytes(input.array());
    while !input.is_empty() {
        // A WQE's later slots are also tried as WQEs of their own.
        let wqe: [u8; 320] = Input(input.0).array();
        input.take(64);
        let ring = if model.is_raw { with_addresses(wqe, model.peer, &arena) } else { wqe };
        let raw_sink = Place { key: SINK_WINDOW, offset: arena.origin(0, SINK_WINDOW.into()) };
        let dialect = Dialect {
            has_long_wqes: model.has_long_wqes,
            raw_sink: model.is_raw.then_some(raw_sink),
        };
        let (windows, peer) = (&arena.windows, model.peer);
        let reader = WqeReader { windows, member: MEMBER, peer, number: QUEUE, dialect };
        let outcome = run(reader, &ring, index, |operation| {
            let checked = Checked::new(operation, windows, MEMBER, &to)?;
            assert_eq!(checked.path, Path::Memory);
            execute(&checked, &mut copy_queue).unwrap();
            Ok(())
        });
        let is_valid = model.execute(&wqe, index, &arena, &mut expected).is_some();
        match outcome {
            Err(refusal) => assert!(!is_valid && refusal.syndrome() != 0, "{refusal:?}"),
            Ok(request @ Request::Wait { number: queue, index }) => {
                let named = (number(&wqe[28..32]), number(&wqe[24..28]));
                assert!(is_valid && named == (queue.into(), index.into()), "{request:?}");
            }
            Ok(request) => assert!(is_valid, "{request:?}"),
        }
        assert!(arena.bytes() == expected);
    }
}

/// Reads a WQE and starts its operations, as an executor does. Returns its last request.
fn run(
    reader: WqeReader,
    wqe: &[u8],
    index: u64,
    mut start: impl FnMut(Operation) -> WqeResult<()>,
) -> WqeResult<Request> {
    let (all, slots) = (wqe.as_chunks().0, u32::from(wqe[7]).div_ceil(4));
    let read = |posted| reader.read(index, |at| (at < posted).then(|| all[at as usize]));
    let (work, taken) = read(slots.max(1))?.expect("all its slots are posted");
    assert!(taken == slots && matches!(read(slots - 1), Ok(None)));
    match work {
        Work::Request(request @ Request::Operation(operation)) => {
            start(operation).map(|()| request)
        }
        Work::Request(request) => Ok(request),
        Work::LongInline(mut put) => loop {
            let (piece, is_last) = put.piece();
            start(piece).expect("the whole put has been checked");
            if is_last {
                return Ok(Request::Operation(piece));
            }
            let Place { key, offset } = piece.remote();
            let origin = reader.windows.origin(MEMBER.group, reader.peer, key).unwrap();
            assert!((origin + offset + piece.length()).is_multiple_of(8), "a word is cut");
            put.advance();
        },
    }
}

/// Turns the offsets in a WQE into addresses, which a fuzzer could not guess.
fn with_addresses(mut wqe: [u8; 320], peer: usize, arena: &Arena) -> [u8; 320] {
    let (opcode, is_inline) = (wqe[3], wqe[3] == 0x08 && wqe[32] >= 0x80);
    let last = 16 * usize::from(wqe[7].clamp(2, 5) - 1);
    let has_remote = matches!(opcode, 0x08 | 0x10..=0x15);
    let has_local = (has_remote || opcode == 0x23) && !is_inline;
    let ends = [(has_remote, peer, 24, 16), (has_local, 0, last + 4, last + 8)];
    for (_, rank, key, at) in ends.into_iter().filter(|&(is_there, ..)| is_there) {
        let origin = arena.origin(rank, number(&wqe[key..][..4]));
        let address = number(&wqe[at..][..8]).wrapping_add(origin);
        wqe[at..][..8].copy_from_slice(&address.to_be_bytes());
    }
    wqe
}

struct Model {
    peer: usize,
    is_raw: bool,
    has_long_wqes: bool,
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

impl Model {
    /// Executes the WQE on `memory` if it is valid.
    fn execute(&self, wqe: &[u8], index: u64, arena: &Arena, memory: &mut [u8]) -> Option<()> {
        let field = |at: usize, bytes| number(&wqe[at..][..bytes]);
        require(field(1, 2) == index % 65_536 && field(4, 3) == u64::from(QUEUE))?;
        let remote = |length| arena.find(self.peer, field(24, 4), field(16, 8), length);
        let local = |at, length| arena.find(0, field(at + 4, 4), field(at + 8, 8), length);
        let is_sink = |at, least| {
            let has_key = field(at + 4, 4) == 0xffff
                || self.is_raw && field(at + 4, 4) == u64::from(SINK_WINDOW);
            (least..=8).contains(&field(at, 4)) && has_key && field(at + 8, 8) == 0
        };
        let (length, segments) = (field(32, 4), wqe[7]);
        require(segments <= 4 || self.has_long_wqes)?;
        match (wqe[3], wqe[0]) {
            (0x00, 0) => require(matches!(segments, 1 | 2)),
            (0x0f, 0) => require(segments == 2),
            (0x23, 0) => {
                require(segments == 2 && (1..=8).contains(&field(16, 4)))?;
                require(is_sink(16, 1) || local(16, field(16, 4)).is_some())
            }
            (opcode @ (0x11 | 0x12), modifier @ 0)
            | (opcode @ (0x14 | 0x15), modifier @ (8 | 9)) => {
                let bytes = if modifier == 8 { 4 } else { 8 };
                let data = if (opcode, modifier) == (0x14, 9) { 64 } else { 48 };
                require(usize::from(segments) == data / 16 + 1)?;
                let is_aligned = |at: &usize| at.is_multiple_of(bytes);
                let word = remote(bytes as u64).filter(is_aligned)?;
                let result = match is_sink(data, bytes as u64) {
                    true => None,
                    false if field(data, 4) != bytes as u64 => return None,
                    false => Some(local(data, bytes as u64).filter(is_aligned)?),
                };
                let [a, b, c, d] = std::array::from_fn(|index| field(32 + index * bytes, bytes));
                let old = update(memory, word, bytes, |old| match opcode {
                    0x11 => masked_swap(old, [a, b, u64::MAX, u64::MAX]),
                    0x12 => old.wrapping_add(a),
                    0x14 => masked_swap(old, [a, b, c, d]),
                    _ => masked_add(old, a, b),
                });
                if let Some(result) = result {
                    memory[result..][..bytes].copy_from_slice(&old);
                }
                Some(())
            }
            (0x08, 0) if length >= 1 << 31 => {
                let length = length - (1 << 31);
                require((1..=if self.is_raw { 256 } else { 28 }).contains(&length))?;
                require(u64::from(segments) == (36 + length).div_ceil(16))?;
                let (to, length) = (remote(length)?, length as usize);
                memory[to..][..length].copy_from_slice(&wqe[36..][..length]);
                Some(())
            }
            (opcode @ (0x08 | 0x10), 0) => {
                require(segments == 3 && length > 0)?;
                let ends = (local(32, length)?, remote(length)?);
                let (from, to) = if opcode == 0x08 { ends } else { (ends.1, ends.0) };
                memory.copy_within(from..from + length as usize, to);
                Some(())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The opcodes, modifiers, segments and lengths of what NVSHMEM and DeepEP write.
    const FORMS: [(u8, u8, u8, u32); 15] = [
        (0x00, 0, 2, 0),
        (0x23, 0, 2, 1),
        (0x08, 0, 3, 100),
        (0x10, 0, 3, 100),
        (0x11, 0, 4, 8),
        (0x12, 0, 4, 8),
        (0x14, 8, 4, 4),
        (0x14, 9, 5, 8),
        (0x15, 8, 4, 4),
        (0x15, 9, 4, 8),
        (0x08, 0, 3, 1 << 31 | 8),
        (0x08, 0, 5, 1 << 31 | 32),
        (0x08, 0, 7, 1 << 31 | 64),
        (0x08, 0, 11, 1 << 31 | 128),
        (0x08, 0, 19, 1 << 31 | 256),
    ];

    fn place() -> impl Strategy<Value = (u32, u64)> {
        let aligned = (0u64..260).prop_map(|word| 4 * word);
        let offset =
            prop_oneof![2 => Just(0), 6 => aligned, 1 => 0u64..1100, 1 => u64::MAX - 300..];
        (prop_oneof![6 => select(&Arena::KEYS), 1 => Just(0xffff)], offset)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 6000, ..ProptestConfig::default() })]

        #[test]
        fn wqes_of_nvshmem_do_what_the_model_does_even_with_a_wrong_byte(
            choice in 0u8..8, form in select(&FORMS), remote in place(), local in place(),
            noise in prop::array::uniform32(prop_oneof![Just(0u8), any::<u8>()]), compares: bool,
            damage in prop::option::weighted(0.3, (0usize..80, 0u8..24)),
        ) {
            let (opcode, modifier, segments, length) = form;
            let mut wqe: [u8; 320] = std::array::from_fn(|at| noise[at % 32] ^ (at / 64) as u8);
            let mut set = |at: usize, bytes: &[u8]| wqe[at..][..bytes.len()].copy_from_slice(bytes);
            set(0, &[modifier, 0, 7, opcode, 0, 0, QUEUE as u8, segments]);
            set(16, &remote.1.to_be_bytes());
            set(24, &remote.0.to_be_bytes());
            if opcode == 0x14 && !compares {
                set(if modifier == 8 { 44 } else { 56 }, &[0; 8][..length as usize]);
            }
            if length >= 1 << 31 {
                set(32, &length.to_be_bytes());
            } else {
                let data = [&length.to_be_bytes()[..], &local.0.to_be_bytes(), &local.1.to_be_bytes()];
                set(16 * usize::from(segments - 1), &data.concat());
            }
            if let Some((at, byte)) = damage {
                wqe[at] = byte;
            }
            wqes(Input(&[&[choice][..], &7u64.to_le_bytes(), &wqe].concat()));
        }
    }
}

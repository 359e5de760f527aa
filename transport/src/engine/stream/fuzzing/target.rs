//! A target that is sent any bytes, beside a model that reads them all at once.

use std::collections::HashMap;

use super::super::connection::Role;
use super::super::operations::WINDOW;
use super::super::roles::Target;
use super::{Directions, GROUP, Side, Stripes, carried};
use crate::fuzzing::{Arena, Input, masked_add, masked_swap, number, update};

/// What the model makes of a stream.
#[derive(Default)]
struct Expected {
    memory: Vec<u8>,
    /// After each operation that was applied, and before the first.
    history: Vec<Vec<u8>>,
    /// Each get's place among the operations, and the bytes that it reads.
    gets: Vec<(usize, Vec<usize>)>,
    /// The results of the atomics that fetch, by their place. They are among the gets, and read no bytes there.
    results: HashMap<usize, Vec<u8>>,
    is_refused: bool,
    is_garbled: bool,
}

fn model(stream: &[u8], arena: &Arena, memory: Vec<u8>) -> Expected {
    let mut it = Expected { history: vec![memory.clone()], memory, ..Expected::default() };
    // Only whole units of 16 bytes are used.
    let mut input = Input(&stream[..stream.len() / 16 * 16]);
    let mut masks = (0, 0);
    while let header @ [kind, index, count, form, ..] = input.take(32)
        && header.len() == 32
    {
        let field = |at: usize, bytes| number(header[at..][..bytes].iter().rev());
        let (key, offset, amount) = (field(4, 4), field(8, 8), field(16, 8));
        it.is_garbled = index >= count || !matches!(kind, 1..=3 | 7..=9);
        if it.is_garbled {
            break;
        } else if *kind == 7 {
            masks = (amount, field(24, 8));
            continue;
        }
        let width = (*kind >= 3).then_some(if *kind == 3 || form & 2 != 0 { 8 } else { 4 });
        let start = arena.find(1, key, offset, width.map_or(amount, |width| width as u64));
        let Some(start) = start.filter(|start| start % width.unwrap_or(1) == 0) else {
            it.is_refused = true;
            break;
        };
        let places = || {
            carried(offset, amount, Stripes { index: *index, count: *count }).map(|at| start + at)
        };
        match kind {
            1 => {
                let padded = places().count().next_multiple_of(16);
                let payload = input.take(padded);
                // A word of which only a part has come waits for its rest.
                let last = places().take(payload.len()).last().filter(|_| payload.len() < padded);
                let has_come =
                    |&(at, _): &(usize, _)| last.is_none_or(|last| at / 8 != (last + 1) / 8);
                places().zip(payload).filter(has_come).for_each(|(at, &byte)| it.memory[at] = byte);
                if payload.len() < padded {
                    break;
                }
            }
            2 => it.gets.push((it.history.len() - 1, places().collect())),
            _ => {
                let bytes = width.unwrap();
                let compared = masks.1 & u64::MAX >> (64 - 8 * bytes);
                let result = update(&mut it.memory, start, bytes, |old| match (kind, form & 1) {
                    (3, _) => old.wrapping_add(amount),
                    (_, 0) => masked_add(old, amount, masks.0),
                    _ => masked_swap(old, [amount, field(24, 8), masks.0, compared]),
                });
                if *kind == 9 {
                    it.gets.push((it.history.len() - 1, Vec::new()));
                    it.results.insert(it.history.len() - 1, result);
                }
            }
        }
        it.history.push(it.memory.clone());
    }
    it
}

pub(crate) fn target_hears_anything(mut input: Input) {
    let (mut arena, directions) = (Arena::new(GROUP), Directions::default());
    let mut target = Side::new(1, &directions, |member| {
        Role::Target(Target::new(member, 0, tracing::Span::none()))
    });
    let gulps: [u8; 4] = input.array();
    let memory = arena.bytes().to_vec();
    let expected = model(input.0, &arena, memory);
    directions.lock()[1].bytes.extend(input.0);
    for turn in 0.. {
        for (side, direction) in directions.lock().iter_mut().enumerate() {
            direction.chunk = 1 + 2 * usize::from(gulps[turn % 2 * 2 + side]);
        }
        if !target.poll(&arena) {
            break;
        }
    }
    let is_closed = target.connection.is_finished();
    if is_closed && expected.gets.len() >= WINDOW {
        // It may have had more gets at once than any initiator sends, and have stopped there.
        assert!(
            arena.bytes() == expected.memory
                || expected.history.iter().any(|it| it == arena.bytes())
        );
        return;
    }
    assert_eq!(is_closed, expected.is_garbled);
    assert!(arena.bytes() == expected.memory);
    if !is_closed {
        check_replies(directions.lock()[0].bytes.make_contiguous(), &expected);
    }
}

fn check_replies(replies: &[u8], expected: &Expected) {
    let (mut replies, mut gets) = (Input(replies), expected.gets.iter().peekable());
    let (mut completed, mut is_refused) = (0, false);
    while !replies.is_empty() {
        assert!(!is_refused, "something follows a refusal");
        let header = replies.take(32);
        match header[0] {
            4 => {
                let (operation, places) = gets.next().expect("data that nobody asked for");
                let result = expected.results.get(operation);
                let length = result.map_or(places.len(), Vec::len);
                let (data, padding) = replies.take(length.next_multiple_of(16)).split_at(length);
                assert!(result.is_none_or(|result| result == data), "a wrong old value");
                // Memory is read as the reply is made, which later puts may overtake.
                let later = || expected.history[*operation..].iter().chain([&expected.memory]);
                assert!(
                    places.iter().zip(data).all(|(&at, byte)| later().any(|it| it[at] == *byte))
                );
                assert!(padding.iter().all(|&byte| byte == 0));
            }
            5 => {
                let count = number(header[16..24].iter().rev()) as usize;
                assert!(count > completed && gets.peek().is_none_or(|(get, _)| *get >= count));
                completed = count;
            }
            6 => is_refused = true,
            kind => panic!("a target sent a frame of kind {kind}"),
        }
    }
    assert_eq!((completed, is_refused), (expected.history.len() - 1, expected.is_refused));
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7), ..Default::default()
    })]

    #[test]
    fn atomics_on_the_wire_do_what_the_model_does(frames: [(u8, u8, u8, [u8; 16]); 6], gulps: [u8; 4]) {
        let mut stream = gulps.to_vec();
        for (kind, form, word, operands) in frames {
            // One offset in eight may be unaligned or out of range.
            let offset = if word < 224 { 8 * u64::from(word % 4) } else { 545 + u64::from(word) };
            stream.extend([7 + kind % 3, 0, 1, form]);
            stream.extend(Arena::KEYS[0].to_le_bytes());
            stream.extend(offset.to_le_bytes());
            stream.extend(operands.map(|byte| if kind % 2 == 0 { byte } else { 0 }));
        }
        target_hears_anything(Input(&stream));
    }
}

#[test]
fn a_put_that_breaks_off_within_a_word_leaves_that_word_alone() {
    use super::super::frame::{Frame, Span};

    for (offset, come) in (0..16).flat_map(|offset| [16, 32].map(|come| (offset, come))) {
        let place = crate::Place { key: Arena::KEYS[1], offset };
        let put = Span { place, length: 40, stripes: Stripes::ALL };
        let header = Frame::Put(put).encode();
        target_hears_anything(Input(&[&[9; 4], &header[..], &vec![0; come]].concat()));
    }
}

//! The tree's messages from the fuzzer.

use std::time::{Duration, Instant};

use super::replay::ReplayBuffer;
use super::tree::{Message, Tree};
use crate::fuzzing::Input;

pub(crate) fn tree_hears_anything(mut input: Input) {
    let (ranks, chunk) = (2 + input.below(6), 1 + input.below(40));
    let (rank, timeout) = (input.below(ranks), Duration::from_secs(4));
    let parse = |chunk| {
        let (mut replay, mut messages) = (ReplayBuffer::default(), Vec::new());
        replay.send(&Message::Leaving);
        let outcome =
            input.0.chunks(chunk).try_for_each(|bytes| replay.receive(bytes, &mut messages));
        (messages, outcome.is_ok())
    };
    let (messages, is_sound) = parse(chunk);
    assert_eq!(parse(usize::MAX), (messages.clone(), is_sound), "the pieces' sizes matter");

    let (mut tree, mut now) = (Tree::new(rank, ranks, timeout), Instant::now());
    let (neighbours, mut has_failed): (Vec<_>, _) = (tree.neighbours().collect(), false);
    for (turn, message) in messages.into_iter().enumerate() {
        tree.receive(neighbours[turn % neighbours.len()], message, now);
        now += Duration::from_millis(700);
        tree.check_time(now);
        let goes_on = tree.outbox.iter().any(|(_, message)| *message != Message::Informed);
        assert!(!(has_failed && goes_on), "a failed tree goes on");
        assert!(tree.take_notices().iter().all(|&(to, _)| to != rank && to < ranks));
        for (to, message) in tree.outbox.drain(..) {
            assert!(to == rank || neighbours.contains(&to));
            has_failed |= matches!(message, Message::Failed(_));
        }
    }
}

//! Handles, greetings and the tree's messages from the fuzzer.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use super::journal::Journal;
use super::tree::{Message, Tree};
use super::{Handle, Listener, Purpose};
use crate::fuzzing::{Input, loopback};
use zerocopy::{IntoBytes, TryFromBytes};

pub(crate) fn listener_hears_anything(mut input: Input) {
    let mut listener = Listener::new(&loopback().0).unwrap();
    let ours = listener.handle();
    // The fuzzer cannot guess a secret, so it says how its bytes differ from the right ones.
    let spoil = |right: &[u8], changes: &[u8]| -> Vec<u8> {
        changes.iter().zip(right.iter().chain(std::iter::repeat(&0))).map(|(a, b)| a ^ b).collect()
    };
    let (gulp, length) = (1 + input.below(40), input.below(140));
    let bytes = spoil(&ours.to_bytes(), input.take(length));
    let is_ours = bytes.len() >= size_of::<Handle>() && bytes[..12] == ours.to_bytes()[..12];
    match Handle::from_bytes(&bytes) {
        Ok(handle) => assert!(is_ours && bytes.starts_with(handle.as_bytes()), "{handle:?}"),
        Err(error) => assert!(!is_ours, "{error}"),
    }

    let hello = ours.hello(Purpose::Tree, 0, 0);
    let (greeting, length) = (spoil(hello.as_bytes(), input.take(100)), size_of_val(&hello));
    let (mut socket, mut arrivals) = (ours.reach_locally().unwrap(), Vec::new());
    for piece in greeting.chunks(gulp) {
        // The listener may have hung up.
        let _ = socket.send_with_flags(piece, libc::MSG_NOSIGNAL);
        arrivals.extend(listener.poll().unwrap());
    }
    let is_valid = greeting.len() >= length
        && greeting[..16] == ours.secret
        && Purpose::try_read_from_bytes(&greeting[16..17]).is_ok();
    assert_eq!(arrivals.len(), usize::from(is_valid));
    if let Some(mut arrival) = arrivals.pop() {
        socket.write_all(b"end").unwrap();
        drop(socket);
        let mut heard = arrival.hello.as_bytes().to_vec();
        arrival.socket.read_to_end(&mut heard).unwrap();
        assert_eq!(heard, [&greeting[..], b"end"].concat());
    }
}

pub(crate) fn tree_hears_anything(mut input: Input) {
    let (ranks, gulp) = (2 + input.below(6), 1 + input.below(40));
    let (rank, timeout) = (input.below(ranks), Duration::from_secs(4));
    let parse = |gulp| {
        let (mut journal, mut messages) = (Journal::default(), Vec::new());
        journal.send(&Message::Leaving);
        let outcome =
            input.0.chunks(gulp).try_for_each(|bytes| journal.receive(bytes, &mut messages));
        (messages, outcome.is_ok())
    };
    let (messages, is_sound) = parse(gulp);
    assert_eq!(parse(usize::MAX), (messages.clone(), is_sound), "the pieces' sizes matter");

    let (mut tree, mut now) = (Tree::new(rank, ranks, timeout), Instant::now());
    let (neighbours, mut has_failed): (Vec<_>, _) = (tree.neighbours().collect(), false);
    for (turn, message) in messages.into_iter().enumerate() {
        tree.receive(neighbours[turn % neighbours.len()], message, now);
        now += Duration::from_millis(700);
        tree.check_time(now);
        assert!(tree.outbox.is_empty() || !has_failed, "a failed tree goes on");
        for (to, message) in tree.outbox.drain(..) {
            assert!(to == rank || neighbours.contains(&to));
            has_failed |= matches!(message, Message::Failed(_));
        }
    }
}
